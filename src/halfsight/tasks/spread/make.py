"""Builds a spread task from its name."""

from halfsight.tasks.spread.classic import ClassicSpread
from halfsight.tasks.spread.noisy import BroadcastSpread, UnicastSpread
from halfsight.tasks.spread.scattered import ScatteredSpread
from halfsight.tasks.spread.settings import (
    BroadcastSettings,
    ClassicSettings,
    NoisySettings,
)
from halfsight.tasks.spread.task import Spread


def make(name: str, settings: ClassicSettings | NoisySettings) -> Spread:
    """Return the task `spread/NAME`, given `get_settings_class(name)`'s settings."""
    if isinstance(settings, ClassicSettings):
        return ClassicSpread(settings)
    if name == "scattered":
        return ScatteredSpread(settings)
    schedule = name.partition("-")[2]
    if isinstance(settings, BroadcastSettings):
        return BroadcastSpread(schedule, settings)
    return UnicastSpread(schedule, settings)
