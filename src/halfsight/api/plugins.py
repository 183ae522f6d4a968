"""Imports the plug-ins that the user names. Nothing else imports one."""

from collections.abc import Mapping, Sequence
from typing import Any

from halfsight.errors import UsageError
from halfsight.methods.plugin_roles import PLUGIN_KINDS
from halfsight.storage.code_identity import identify_code
from halfsight.storage.provenance import warn_of_changed_code
from halfsight.storage.run_directory import Run
from halfsight.utils.imports import is_import_path
from halfsight.utils.plugins import METHOD_ROLE, Plugin
from halfsight.utils.settings import normalise_keys


def import_plugins(
    method: object, settings: Mapping[str, Any] | None, min_device_count: int = 1
) -> dict[str, Plugin]:
    """Import the classes and the FILE.py:CLASS paths among a user's own arguments.

    Args:
        method: A method's name, FILE.py:CLASS, a subclass of `Learner`, or None.
        settings: Settings in the layout of a config file, but not read from one.
        min_device_count: The minimum number of CPU devices.

    Returns:
        The plug-ins by role. JAX is imported only if there is one.

    Raises:
        UsageError: If a class cannot be imported, or has the wrong base class.
    """
    method_settings = normalise_keys(settings or {}).get("method")
    if not isinstance(method_settings, Mapping):
        method_settings = {}
    sources = {
        role: source
        for role, source in (
            normalise_keys(method_settings) | {METHOD_ROLE: method}
        ).items()
        if role in PLUGIN_KINDS
        and (
            isinstance(source, type)
            or (isinstance(source, str) and is_import_path(source))
        )
    }
    if sources:
        from halfsight.training.devices import configure_devices

        # Devices come first, because the user's code may initialise JAX.
        configure_devices(min_device_count)
    return {role: PLUGIN_KINDS[role].load(source) for role, source in sources.items()}


def import_run_plugins(
    runs: Sequence[Run],
    method: object,
    settings: Mapping[str, Any] | None,
    min_device_count: int = 1,
) -> dict[str, Plugin]:
    """Call `import_plugins` for stored `runs`, whose settings cannot be changed.

    Raises:
        UsageError: If `method` or `settings` holds anything but the runs' own choice
            of method or component.
    """
    choices = {} if method is None else {METHOD_ROLE: method}
    for table, values in normalise_keys(settings or {}).items():
        values = normalise_keys(values) if isinstance(values, Mapping) else {"": values}
        for name, choice in values.items():
            if table != "method" or name not in PLUGIN_KINDS:
                raise UsageError(
                    f"A stored run keeps its settings: {table}.{name} cannot be set. "
                    "Only its plug-ins are named again."
                )
            choices[name] = choice
    plugins = import_plugins(method, settings, min_device_count)
    for run in runs:
        run.check_same_choices(choices | plugins)
    return plugins


def import_policy_plugins(
    run: Run, method: object, settings: Mapping[str, Any] | None
) -> dict[str, Plugin]:
    """Call `import_run_plugins`, and warn of any whose code has changed since `run`."""
    plugins = import_run_plugins([run], method, settings)
    warn_of_changed_code(run, identify_code(None, plugins, run.plugin_references))
    return plugins
