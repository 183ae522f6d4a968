"""The options of a search, as opposed to those of its runs. It loads without JAX."""

import math
from typing import Annotated, Literal

from pydantic import Field

from halfsight.utils.settings import PositiveFloat, PositiveInt, Settings

FIRST_TUNING_SEED = 100
"""Lower seeds are reserved for reported results."""
# Each trial should be able to learn from at least this many earlier rounds, less one.
_MIN_ROUND_COUNT = 4


class TuneSettings(Settings):
    """The arguments of `tune` that are not settings of a run."""

    trials: Annotated[PositiveInt, Field(le=10_000)]
    """The total number of trials, including those of earlier invocations."""
    seconds: PositiveFloat | None = None
    """The training time of each run, instead of a budget in steps."""
    objective: Literal["final", "auc"] = "final"
    """The last evaluation, or the area under the curve divided by its steps."""
    metric: str | None = None
    """The metric's key; by default, the win rate if there is one, else the return."""
    minimise: bool = False
    """Whether lower values of the metric are better."""
    prune: bool = True
    """Whether to stop poor trials early."""
    parallel: PositiveInt | None = None
    """The maximum number of concurrent trials."""

    def get_concurrent_trial_count(self) -> int:
        """Return `parallel` or, by default, a quarter of the trials and at least 2."""
        default = max(math.ceil(self.trials / _MIN_ROUND_COUNT), 2)
        return min(self.parallel or default, self.trials)
