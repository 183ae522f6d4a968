"""The settings of a Dec-POMDP task. It loads without JAX."""

from typing import Annotated

from pydantic import Field

from halfsight.utils.settings import PositiveInt, Settings


class HorizonSettings(Settings):
    """The settings of a finite-horizon Dec-POMDP."""

    horizon: Annotated[PositiveInt, Field(le=100_000)] = 3
    """The number of steps in an episode."""
