"""Builds a game from its name."""

from halfsight.core.task import Task
from halfsight.tasks.dpomdp.settings import HorizonSettings
from halfsight.tasks.dpomdp.task import DecPomdp
from halfsight.tasks.games.communication import LeverGame, SwitchRiddle
from halfsight.tasks.games.dec_tiger import make_dec_tiger_model
from halfsight.tasks.games.predator_prey import PredatorPrey
from halfsight.tasks.games.settings import PredatorPreySettings, SwitchRiddleSettings
from halfsight.tasks.games.short_games import MatrixGame, PeekGame, TwoStepGame
from halfsight.utils.settings import Settings


def make(name: str, settings: Settings) -> Task:
    """Return the task `game/NAME`, given `get_settings_class(name)`'s settings."""
    if isinstance(settings, PredatorPreySettings):
        return PredatorPrey(settings.penalty)
    if isinstance(settings, SwitchRiddleSettings):
        return SwitchRiddle(settings.agents)
    if isinstance(settings, HorizonSettings):
        return DecPomdp(make_dec_tiger_model(), settings.horizon)
    return {
        "qtran-matrix": lambda: MatrixGame(local_optimum=0),
        "qplex-matrix": lambda: MatrixGame(local_optimum=6),
        "two-step": TwoStepGame,
        "peek": PeekGame,
        "levers": LeverGame,
    }[name]()
