"""The names and settings of the games. It loads without JAX."""

from typing import Annotated

from pydantic import Field

from halfsight.tasks.dpomdp.settings import HorizonSettings
from halfsight.utils.settings import FiniteFloat, PositiveInt, Settings


class PredatorPreySettings(Settings):
    """The settings of `game/predator-prey`."""

    penalty: Annotated[FiniteFloat, Field(le=0)] = -2.0
    """The reward for each prey that exactly one agent tries to catch."""


class SwitchRiddleSettings(Settings):
    """The settings of `game/switch-riddle`."""

    agents: Annotated[PositiveInt, Field(ge=2, le=100)] = 3
    """The number of agents. The episode limit is 4 x agents - 6 steps."""


_GAMES: dict[str, tuple[str, type[Settings]]] = {
    "qtran-matrix": ("non-monotonic matrix game; optimum 8, penalty -12", Settings),
    "qplex-matrix": ("the same matrix game, with two local optima of 6", Settings),
    "two-step": ("QMIX's two-step game; safe return 7, optimum 8", Settings),
    "peek": ("pay 0.1 to observe a bit, then guess it; optimum 0.9", Settings),
    "predator-prey": (
        "catch prey in pairs, with a penalty for trying alone; optimum 40",
        PredatorPreySettings,
    ),
    "switch-riddle": (
        "use a 1-bit channel to learn when all agents have visited",
        SwitchRiddleSettings,
    ),
    "levers": ("five anonymous agents must pull five different levers", Settings),
    "dec-tiger": ("listen for the tiger, then open one door together", HorizonSettings),
}


def get_descriptions() -> dict[str, str]:
    """Return each game's one-line description, by name."""
    return {name: description for name, (description, _) in _GAMES.items()}


def get_settings_class(name: str) -> type[Settings]:
    """Return the settings class of `game/NAME`."""
    return _GAMES[name][1]
