"""`evaluate`: the scores of a trained or scripted policy on a task."""

import contextlib
import math
import signal
from collections.abc import Mapping
from typing import Any

from halfsight.api.controllers import SCRIPTS, load_controller_and_task
from halfsight.config.experiment import Episodes
from halfsight.errors import TrainingError
from halfsight.metrics import EXACT_RETURN, RETURN
from halfsight.utils.files import PathLike
from halfsight.utils.interrupts import has_default_handler, raise_on_signals
from halfsight.utils.settings import NonNegativeInt, Settings


class EvaluateOptions(Settings):
    episodes: Episodes = 500
    seed: NonNegativeInt = 0

    @classmethod
    def from_arguments(cls, **values: Any) -> "EvaluateOptions":
        """Validate `values`, among which None selects the default."""
        return cls.parse({name: x for name, x in values.items() if x is not None})


def evaluate(
    policy: PathLike,
    task: Any = None,
    *,
    episodes: int | float | str | None = None,
    seed: int | str | None = None,
    best: bool = False,
    task_options: Mapping[str, Any] | None = None,
    method: str | type | None = None,
    settings: Mapping[str, Any] | None = None,
) -> dict[str, int | float]:
    """Evaluate a trained or scripted policy, without exploration.

    Args:
        policy: A run directory, or the name of a scripted policy.
        task: A task name, a factory or a `Task`. It defaults to the run's own, unless
            that is user code.
        episodes: The number of episodes; 500 by default.
        seed: Determines the episodes; 0 by default.
        best: Use the run's best policy instead of its last.
        task_options: Overrides of the options that the run recorded.
        method: As for `load_policy`.
        settings: As for `load_policy`.

    Returns:
        The mean of each metric by key, and the number of `episodes`.

    Raises:
        UsageError: If an argument is invalid, or the policy does not fit the task.
        TrainingError: If the task raises an error or gives a non-finite reward.
    """
    options = EvaluateOptions.from_arguments(episodes=episodes, seed=seed)
    controller, task = load_controller_and_task(
        "eval", policy, task, best, task_options or {}, method, settings
    )

    from halfsight.core.capabilities import SupportsExactReturn
    from halfsight.training import devices
    from halfsight.training.evaluator import Evaluator

    mesh = devices.make_mesh(devices.configure_devices()[: options.episodes])
    with (
        raise_on_signals(*filter(has_default_handler, [signal.SIGINT])),
        contextlib.closing(Evaluator(task, options.episodes, mesh)) as evaluator,
    ):
        scores = evaluator.evaluate([controller], options.seed)[0]
    if not math.isfinite(scores[RETURN.key]):
        raise TrainingError("The task gave a reward that is NaN or infinite.")
    if isinstance(task, SupportsExactReturn):
        exact = task.exact_return(None if policy in SCRIPTS else controller)
        scores |= {} if exact is None else {EXACT_RETURN.key: exact}
    return scores | {"episodes": options.episodes}
