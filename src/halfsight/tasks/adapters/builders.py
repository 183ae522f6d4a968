"""Builds the task of each external family. Optional packages load on demand."""

import functools
from collections.abc import Callable
from typing import Any

from halfsight.core.task import Task
from halfsight.core.validation import validate_task
from halfsight.errors import UsageError, make_unknown_name_error
from halfsight.tasks.adapters.common.env_factory import (
    EnvFactory,
    FactorySource,
    call_factory,
)
from halfsight.tasks.adapters.common.python_task import PythonEnvTask
from halfsight.tasks.adapters.common.user_errors import wrap_user_errors
from halfsight.tasks.adapters.jaxmarl.registry import (
    import_jaxmarl,
    make_registered_env,
)
from halfsight.tasks.adapters.jaxmarl.wrappers import is_jaxmarl_env
from halfsight.tasks.adapters.pymarl import PymarlAdapter, make_starcraft_env
from halfsight.tasks.adapters.settings import (
    ExternalSettings,
    FactorySettings,
    PythonEnvSettings,
    SmacSettings,
)
from halfsight.tasks.battle import maps
from halfsight.utils.imports import import_extra, is_import_path


def make_pettingzoo_task(source: FactorySource, settings: PythonEnvSettings) -> Task:
    """Return the task of a factory of PettingZoo environments."""
    import_extra("pettingzoo", "pettingzoo", "A PettingZoo environment")
    from halfsight.tasks.adapters.pettingzoo import PettingZooAdapter

    return PythonEnvTask(EnvFactory(PettingZooAdapter, source, settings))


def make_gym_task(source: FactorySource, settings: PythonEnvSettings) -> Task:
    """Return the task of a Gymnasium ID, or of a factory of its environments."""
    import_extra("gymnasium", "gym", "A Gymnasium environment")
    from halfsight.tasks.adapters.gym import GymAdapter, resolve_gym_factory

    with wrap_user_errors():
        source = resolve_gym_factory(source) if isinstance(source, str) else source
    return PythonEnvTask(EnvFactory(GymAdapter, source, settings))


def make_pymarl_task(source: FactorySource, settings: PythonEnvSettings) -> Task:
    """Return the task of a factory of PyMARL's `MultiAgentEnv`."""
    return PythonEnvTask(EnvFactory(PymarlAdapter, source, settings))


def make_smac_task(map_name: str, settings: SmacSettings) -> Task:
    """Return the task of a SMAC map, which runs in StarCraft II."""
    overrides = {"map_name": map_name, "difficulty": settings.difficulty}
    env_factory = EnvFactory(PymarlAdapter, make_starcraft_env, settings, overrides)
    try:
        # Each environment is a StarCraft II process, so evaluation uses few.
        return PythonEnvTask(env_factory, max_eval_envs=2)
    except Exception as error:
        cause = error.__cause__
        if isinstance(cause, KeyError) and cause.args == (map_name,):
            known_maps = maps.get_descriptions()
            raise make_unknown_name_error("map", map_name, known_maps) from None
        raise


def make_jaxmarl_task(source: FactorySource, settings: ExternalSettings) -> Task:
    """Return the task of a registered JaxMARL name, or of a factory."""
    import_jaxmarl()
    from halfsight.tasks.adapters.jaxmarl.adapter import adapt_env

    if isinstance(source, str) and not is_import_path(source):
        source = functools.partial(make_registered_env, source)
    with wrap_user_errors():
        return adapt_env(call_factory(source, settings.options), settings)


def make_smax_task(map_name: str, settings: ExternalSettings) -> Task:
    """Return the task of a SMAX map, against JaxMARL's heuristic enemy."""
    factory = functools.partial(
        make_registered_env, "HeuristicEnemySMAX", scenario=map_name
    )
    return make_jaxmarl_task(factory, settings)


def make_jax_task(source: FactorySource, settings: FactorySettings) -> Task:
    """Return the `Task` that a user's factory makes, after validating it."""
    with wrap_user_errors():
        return validate_task(call_factory(source, settings.options))


def make_task_from_factory(
    factory: Callable[..., Any], settings: PythonEnvSettings
) -> Task:
    """Return the task of `factory`, with the adapter for the interface of its result.

    Raises:
        UsageError: If the result has none of the supported interfaces.
    """
    with wrap_user_errors():
        env = call_factory(factory, settings.options)
    if isinstance(env, Task):
        return validate_task(env)
    for has_interface, build_task in (
        (hasattr(env, "possible_agents"), make_pettingzoo_task),
        (hasattr(env, "get_env_info"), make_pymarl_task),
        (is_jaxmarl_env(env), make_jaxmarl_task),
        (hasattr(env, "action_space"), make_gym_task),
    ):
        if has_interface:
            with wrap_user_errors():
                getattr(env, "close", lambda: None)()
            return build_task(factory, settings)
    raise UsageError(
        f"The factory returned a {type(env).__name__}, expected a halfsight.Task or an "
        "environment of PettingZoo, Gymnasium, PyMARL or JaxMARL."
    )
