"""The names and settings of the spread tasks. It loads without JAX."""

from typing import Annotated, Literal

from pydantic import Field

from halfsight.utils.settings import Fraction, PositiveInt, Settings

_TOPOLOGIES = {
    "broadcast": "one agent observes the true landmarks",
    "unicast": "each agent observes one true landmark",
}
_SCHEDULES = {
    "fixed": "roles are constant",
    "alternating": "roles are sampled for each episode",
    "dynamic": "roles follow the distance to the origin",
}


class SpreadSettings(Settings):
    """The settings of every spread task."""

    agents: Annotated[PositiveInt, Field(le=1000)] = 3
    """The number of agents, which is also the number of landmarks."""
    team_reward: Literal["mean", "sum"] = "mean"
    """How agents' rewards are combined: mean (a shared reward counts once) or sum."""


class ClassicSettings(SpreadSettings):
    """The settings of `spread/classic`."""

    discrete: bool = True
    """Use five discrete actions (no-op, -x, +x, -y, +y), not five magnitudes."""
    local_ratio: Fraction = 0.5
    """The weight of an agent's collisions. Landmark distance gets 1 - local_ratio."""


class NoisySettings(SpreadSettings):
    """The settings of the scenarios with false landmarks."""

    discrete: bool = False
    """Use five discrete actions (no-op, +y, -x, -y, +x), not four magnitudes."""
    wrong_landmarks: Literal["uniform", "gaussian"] = "uniform"
    """False landmarks: uniform on the square, or the true ones plus N(0, 1) noise."""


class BroadcastSettings(NoisySettings):
    """The settings of the broadcast scenarios."""

    intrinsic_credit: Literal["team", "own"] = "team"
    """The intrinsic reward: the team's, or each agent's own difference reward."""


class ScatteredSettings(NoisySettings):
    """The settings of `spread/scattered`."""

    agents: Annotated[PositiveInt, Field(ge=3, le=1000)] = 5
    """The number of agents, which is also the number of landmarks."""


def get_descriptions() -> dict[str, str]:
    """Return each spread task's one-line description, by name."""
    noisy = {
        f"{topology}-{schedule}": f"{visibility}; {roles}"
        for topology, visibility in _TOPOLOGIES.items()
        for schedule, roles in _SCHEDULES.items()
    }
    return {
        "classic": "cover the landmarks, fully observed (mpe2's simple_spread)",
        **noisy,
        "scattered": "each goal is the midpoint of two landmarks that others observe",
    }


def get_settings_class(name: str) -> type[SpreadSettings]:
    """Return the settings class of `spread/NAME`."""
    settings_classes = {
        "classic": ClassicSettings,
        "broadcast": BroadcastSettings,
        "unicast": NoisySettings,
        "scattered": ScatteredSettings,
    }
    return settings_classes[name.partition("-")[0]]
