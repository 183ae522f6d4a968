"""The adapter options that reproduce the inputs of a format 1 run."""

from typing import Any

from halfsight.core.types import Spec


def migrate_adapter_options(stored: Spec, current: Spec) -> dict[str, Any]:
    """Return the options that give an external task the `stored` spec of its run.

    Release 0.1.0 guessed step limits, and joined the observations in place of some
    states. Both decide the shapes in a checkpoint.
    """
    options: dict[str, Any] = {}
    if stored.limit != current.limit:
        options["step_limit"] = stored.limit
    if current.state_size != stored.state_size == stored.agents * stored.obs_size:
        options["joined_state"] = True
    return options
