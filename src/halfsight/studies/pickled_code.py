"""Sends the task and the plug-ins that the user named to the process of a job."""

import contextlib
import importlib.machinery
import pickle
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from halfsight.errors import UsageError
from halfsight.storage.code_identity import unwrap_task
from halfsight.utils.plugins import Plugin, is_importable


class PickledCode(NamedTuple):
    """A task and plug-ins, pickled so that the receiver decides when they load."""

    payload: bytes
    module_paths: list[str]
    """The sender's `sys.path`, which a Slurm job does not inherit."""

    @classmethod
    def pack(cls, task_source: Any, plugins: Mapping[str, Plugin]) -> "PickledCode":
        """Pickle the arguments, by value if another process could not import them.

        Raises:
            UsageError: If one refers to an object that cannot be pickled.
        """
        import cloudpickle

        sources = {
            role: str(plugin) if is_importable(plugin) else plugin.cls
            for role, plugin in plugins.items()
        }
        definitions = [x for x in sources.values() if not isinstance(x, str)]
        if not isinstance(task_source, str):
            definitions.append(unwrap_task(task_source)[0])
        module_names = {getattr(x, "__module__", "") for x in definitions}
        with contextlib.ExitStack() as stack:
            for name in filter(_needs_pickling_by_value, module_names):
                cloudpickle.register_pickle_by_value(module := sys.modules[name])
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                payload = cloudpickle.dumps((task_source, sources))
            except (TypeError, pickle.PicklingError) as error:
                raise UsageError(
                    f"The task or a plug-in cannot be sent to a worker process: "
                    f"{error}. Define it in a file, and name it as FILE.py:NAME."
                ) from None
        return cls(payload, [str(Path(path).absolute()) for path in sys.path])

    def unpack(self) -> tuple[Any, dict[str, Plugin]]:
        """Import and return the task's source and the plug-ins."""
        sys.path += [path for path in self.module_paths if path not in sys.path]
        task_source, sources = pickle.loads(self.payload)
        return task_source, {role: Plugin.load(x) for role, x in sources.items()}


def _needs_pickling_by_value(module_name: str) -> bool:
    package = module_name.partition(".")[0]
    return (
        module_name in sys.modules
        and package != "halfsight"
        and importlib.machinery.PathFinder.find_spec(package) is None
    )
