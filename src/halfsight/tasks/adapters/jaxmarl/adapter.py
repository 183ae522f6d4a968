"""Selects the task class for a JaxMARL environment."""

from typing import Any

from halfsight.tasks.adapters.jaxmarl.arrays import allow_implicit_promotion
from halfsight.tasks.adapters.jaxmarl.rules import is_library_instance
from halfsight.tasks.adapters.jaxmarl.smax import SmaxTask
from halfsight.tasks.adapters.jaxmarl.task import JaxMarlTask
from halfsight.tasks.adapters.jaxmarl.wrappers import WrapperChain
from halfsight.tasks.adapters.settings import ExternalSettings


@allow_implicit_promotion()
def adapt_env(env: Any, settings: ExternalSettings) -> JaxMarlTask:
    """Return the task for `env`, a JaxMARL environment in any number of wrappers."""
    chain = WrapperChain(env)
    is_smax = chain.rules and is_library_instance(chain.base, "EnemySMAX")
    return (SmaxTask if is_smax else JaxMarlTask)(chain, settings)
