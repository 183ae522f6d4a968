"""Converts a budget in seconds to one in steps, by timing a short copy of a run."""

import shutil
import time

from halfsight.storage.run_directory import Run
from halfsight.utils.settings import MAX_COUNT

_MEASURED_FRACTION = 0.05
_MIN_MEASURED_SECONDS = 2.0
_MAX_MEASURED_SECONDS = 30.0


class ThroughputProbe:
    """Measures the steps per second of training, without compilation or evaluation.

    Args:
        original_run: A run that has not started.
        seconds: Its budget.

    Attributes:
        run: The copy to train, which is a subdirectory of `original_run`.
    """

    def __init__(self, original_run: Run, seconds: float) -> None:
        self.run = Run(original_run.path / ".probe")
        self._original_run, self._seconds = original_run, seconds
        self._measured_seconds = min(
            max(_MEASURED_FRACTION * seconds, _MIN_MEASURED_SECONDS),
            _MAX_MEASURED_SECONDS,
        )
        self._times: list[float] = []
        self._steps: list[int] = []

    @property
    def is_complete(self) -> bool:
        """Whether enough training has been timed."""
        times = self._times
        return bool(times) and times[-1] - times[0] >= self._measured_seconds

    def create_run(self) -> Run:
        """Create `run`, with the maximum budget and no evaluation after step 0."""
        shutil.rmtree(self.run.path, ignore_errors=True)
        self.run.path.mkdir()
        shutil.copy(self._original_run.config_file, self.run.config_file)
        evaluation = self.run.config["eval"] | {"every": MAX_COUNT}
        self.run.amend_config({"steps": MAX_COUNT, "eval": evaluation})
        return self.run

    def record_steps(self, steps: int) -> None:
        """Record that `run` has just reached `steps`."""
        # The first call of the program, which ends step 0, waits for its compilation.
        if steps > 0:
            self._times.append(time.perf_counter())
            self._steps.append(steps)

    def compute_steps(self) -> int:
        """Return the steps that fit in the budget, at the measured throughput."""
        rate = (self._steps[-1] - self._steps[0]) / (self._times[-1] - self._times[0])
        return min(max(round(rate * self._seconds), 1), MAX_COUNT)
