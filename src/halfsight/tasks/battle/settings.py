"""The settings of battle tasks. It loads without JAX."""

from typing import Annotated

from pydantic import Field

from halfsight.utils.settings import NonNegativeInt, PositiveFloat, Settings


class BattleSettings(Settings):
    """The settings of every `battle/MAP` task."""

    sight_range: Annotated[PositiveFloat, Field(le=1000)] = 9.0
    """Each agent's sight range, in map cells. Below 6 it also limits attack masks."""
    step_limit: Annotated[NonNegativeInt, Field(le=100_000)] = 0
    """Maximum steps per episode; 0 selects the map's limit."""
    pay_for_recovery: bool = False
    """Reward the absolute value of net enemy regeneration, as SMAC does."""
    terminal_timeout: bool = False
    """Also set `terminated` at the step limit, as SMAC does: no bootstrapping."""
