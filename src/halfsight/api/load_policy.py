"""`load_policy`: a trained policy, for use in Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from halfsight.api.plugins import import_plugins, import_policy_plugins
from halfsight.storage.run_directory import Run
from halfsight.utils.files import PathLike

if TYPE_CHECKING:
    from halfsight.storage.policy_file import Policy


def load_policy(
    run: PathLike,
    *,
    best: bool = False,
    task: Any = None,
    method: str | type | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Policy":
    """Load a trained policy. No code that the run names is imported.

    Args:
        run: A run directory, or a policy file.
        best: Load the policy with the best evaluation instead of the last.
        task: A task name, a factory or a `Task`, used only by a policy that needs an
            oracle route (DDPG-OC). It defaults to the run's own.
        method: The run's method, which is required if it is a plug-in.
        settings: A custom network or channel, as given to `train`, such as
            `{"method": {"network": MyNetwork}}`. Their options come from the run.

    Returns:
        The decentralised policy.

    Raises:
        UsageError: If the file is missing, corrupt or not a policy, or if a plug-in is
            missing or is not the run's.
    """
    from halfsight.storage.policy_file import Policy, load_controller

    path = Path(run).expanduser()
    if path.suffix == ".safetensors":
        return Policy(load_controller(path, task, import_plugins(method, settings)))
    stored_run = Run.open(path)
    plugins = import_policy_plugins(stored_run, method, settings)
    return Policy(load_controller(stored_run.policy_file(best=best), task, plugins))
