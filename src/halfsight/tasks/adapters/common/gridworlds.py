"""Properties of lbforaging and rware that Gymnasium's interface does not expose.

Both divide the team reward among the agents, and report their step limit as
`terminated`. They are detected by class, however they were made or wrapped.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from halfsight.tasks.adapters.common.wrappers import find_instance

LIMIT_ARGUMENTS = {"lbforaging": "max_episode_steps", "rware": "max_steps"}
"""The constructor argument that sets each package's step limit."""


class Gridworld(NamedTuple):
    """A step limit, and a test of whether it is what ended the episode."""

    step_limit: int | None
    has_timed_out: Callable[[], bool]


def find_gridworld(env: Any) -> Gridworld | None:
    """Return the limit of the gridworld that `env` is or wraps, or None."""
    foraging = find_instance(env, "lbforaging.foraging.environment", "ForagingEnv")
    if foraging is not None:
        # An episode also ends when no food is left, which is a termination.
        return Gridworld(
            foraging._max_episode_steps,
            lambda: bool(
                foraging.current_step >= foraging._max_episode_steps
                and foraging.field.any()
            ),
        )
    warehouse = find_instance(env, "rware.warehouse", "Warehouse")
    if warehouse is not None:
        return Gridworld(
            warehouse.max_steps,
            lambda: 0 < (warehouse.max_steps or 0) <= warehouse._cur_steps,
        )
    return None
