"""Detects the old APIs of Gym and PettingZoo, and rejects them with a hint."""

from typing import Any

from halfsight.errors import UsageError

OLD_API_HINT = (
    "The old API of Gym (before 0.26) and PettingZoo (before 1.23) is not supported: "
    "update the environment, or wrap it with Shimmy."
)


def reset_with_seed(env: Any, seed: int) -> Any:
    """Return `env.reset(seed=seed)`, or raise `UsageError` if it takes no seed."""
    try:
        return env.reset(seed=seed)
    except TypeError as error:
        if "unexpected keyword argument 'seed'" not in str(error):
            raise
        raise UsageError(
            f"reset() must take `seed` and `options`: {error}. {OLD_API_HINT}"
        ) from None


def reject_legacy_space(space: Any, description: str) -> None:
    """Raise if `space`, or the first of a list of spaces, is from the `gym` package."""
    space_type = type(space[0] if isinstance(space, list) and space else space)
    if space_type.__module__.startswith("gym.spaces"):
        raise UsageError(
            f"{description} is a gym.spaces.{space_type.__name__}, from the old Gym "
            "API, which is not supported. Import it from gymnasium.spaces."
        )
