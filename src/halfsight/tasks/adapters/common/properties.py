"""Describes how an adapter derives the state and the team reward, for `check`."""


def describe_properties(
    has_state: bool, reward_reduction: str | None
) -> dict[str, str]:
    """Return the entries that differ from those of `Task.get_properties`.

    Args:
        has_state: Whether the environment provides a global state.
        reward_reduction: "mean" or "sum", or None if there is only a team reward.
    """
    properties = {}
    if not has_state:
        properties["state"] = "the concatenated observations"
    if reward_reduction:
        properties["reward"] = (
            f"the {reward_reduction} of the agents' rewards (--task.team-reward)"
        )
    return properties
