"""Calls a user's environment factory. It loads without JAX."""

import dataclasses
import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any

from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.base import EnvAdapter
from halfsight.tasks.adapters.settings import PythonEnvSettings
from halfsight.utils import imports

FactorySource = str | Callable[..., Any]
"""A factory, or its import path as SOURCE:NAME."""

_UNEXPECTED_KEYWORD = re.compile(r"unexpected keyword argument '(\w+)'")


@dataclasses.dataclass(frozen=True)
class EnvFactory:
    """Makes adapted environments. It is pickled and sent to the worker processes."""

    adapter_class: Callable[["EnvFactory", int], EnvAdapter]
    source: FactorySource
    settings: PythonEnvSettings
    overrides: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    """Keyword arguments that take precedence over `settings.options`."""

    def __call__(self, seed: int) -> EnvAdapter:
        return self.adapter_class(self, seed)

    def make_env(self, **defaults: Any) -> Any:
        """Return a new, unadapted environment. The options override `defaults`."""
        options = {**defaults, **self.settings.options, **self.overrides}
        return call_factory(self.source, options)

    def make_env_with_defaults(self, **defaults: Any) -> Any:
        """Make the environment with those of `defaults` that its factory accepts."""
        parameters = inspect.signature(_load_factory(self.source)).parameters
        if not any(x.kind is x.VAR_KEYWORD for x in parameters.values()):
            accepted = {name: x for name, x in defaults.items() if name in parameters}
            return self.make_env(**accepted)
        # Only a call shows what the function behind `**kwargs` accepts.
        while True:
            try:
                return self.make_env(**defaults)
            except Exception as error:
                rejected = [
                    x for x in defaults if x in str(error) and x not in parameters
                ]
                if not rejected:
                    raise
                # An error may list every argument after naming the invalid one.
                del defaults[min(rejected, key=str(error).index)]


def call_factory(source: FactorySource, options: Mapping[str, Any]) -> Any:
    """Return the result of calling the factory with `options` as keyword arguments.

    Raises:
        UsageError: If `source` is not callable, or an option is unknown or missing.
    """
    factory = _load_factory(source)
    try:
        return factory(**options)
    except TypeError as error:
        match = _UNEXPECTED_KEYWORD.search(str(error))
        if match and match[1] in options:
            raise UsageError(f"The task has no option {match[1]!r}: {error}") from None
        # With no frame below this one, the arguments could not be bound.
        if not error.__traceback__ or not error.__traceback__.tb_next:
            raise UsageError(f"{error}. Pass it as --task.NAME VALUE.") from None
        raise


def _load_factory(source: FactorySource) -> Callable[..., Any]:
    factory = imports.import_object(source) if isinstance(source, str) else source
    if not callable(factory):
        raise UsageError(
            f"{source} is a {type(factory).__name__}, which is not callable. Name a "
            "function or a class that returns a new environment on each call."
        )
    return factory
