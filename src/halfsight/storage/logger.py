"""Writes a run's metrics log, policy files, learning curve and TensorBoard events."""

import contextlib
import time
from collections.abc import Mapping
from typing import Any

from halfsight.metrics import get_ranking_key
from halfsight.storage.policy_config import PolicyController
from halfsight.storage.policy_file import read_saved_scores, save_policy
from halfsight.storage.run_directory import Row, Run
from halfsight.utils.imports import import_extra


class RunLogger:
    """Records the evaluations of one run in its directory.

    Args:
        run: The run, which the caller has locked.
        title: The title of the learning curve.
        start_time: The `time.perf_counter()` value from which time is counted.
        checkpoint_step: The step from which training resumes, or -1 for a new run.
            Later rows are removed from the log, since they will be recomputed.
        checkpoint_seconds: The elapsed time that the checkpoint records.

    Attributes:
        rows: The rows of the log.
    """

    def __init__(
        self,
        run: Run,
        title: str,
        start_time: float,
        checkpoint_step: int = -1,
        checkpoint_seconds: float = 0.0,
    ) -> None:
        self._run = run
        self._title = title
        stored_rows = run.metrics
        # The best policy on disk may belong to a removed row. It is still the best.
        best_rows = read_saved_scores(run.policy_file(best=True))
        ranking_keys = map(get_ranking_key, stored_rows + best_rows)
        self._best_ranking_key = max(ranking_keys, default=None)
        self.rows = [row for row in stored_rows if row["step"] <= checkpoint_step]
        if run.metrics_file.exists():
            run.rewrite_log(self.rows)
        logged_seconds = [row.get("seconds", 0) for row in self.rows]
        self._start_time = start_time - max([checkpoint_seconds, *logged_seconds])
        self._tensorboard_writer: Any = None

    @property
    def elapsed_seconds(self) -> float:
        """The run's wall-clock time, including that before it was resumed."""
        return round(time.perf_counter() - self._start_time, 2)

    def open_tensorboard(self) -> None:
        """Write all later rows as TensorBoard events too."""
        tensorboard = import_extra("tensorboardX", "tensorboard", "--tensorboard")
        # TensorBoard hides the events of earlier files from this step on.
        purge_step = int(self.rows[-1]["step"]) + 1 if self.rows else 0
        self._tensorboard_writer = tensorboard.SummaryWriter(
            str(self._run.path / "tensorboard"),
            purge_step=purge_step,
            filename_suffix=f".{time.time_ns()}",
        )

    def save_policies(
        self, controller: PolicyController, scores: Mapping[str, int | float]
    ) -> Row:
        """Save `controller` as the latest policy and, if it ranks so, as the best.

        Args:
            controller: The policy that was evaluated.
            scores: Its step and metrics.

        Returns:
            `scores` with the elapsed time, to pass to `append_row`.
        """
        row = {"step": scores["step"], "seconds": self.elapsed_seconds, **scores}
        save_policy(self._run.policy_file(), controller, dict(scores))
        ranking_key = get_ranking_key(row)
        if self._best_ranking_key is None or ranking_key >= self._best_ranking_key:
            save_policy(self._run.policy_file(best=True), controller, dict(scores))
            self._best_ranking_key = ranking_key
        return row

    def append_row(self, row: Row, *, is_final: bool = False) -> None:
        """Log `row`. A final row marks the run as finished, so it is written last."""
        if is_final:
            self._draw_curve([*self.rows, row])
        if self._tensorboard_writer is not None:
            for key in row.keys() - {"step"}:
                self._tensorboard_writer.add_scalar(key, row[key], row["step"])
            self._tensorboard_writer.flush()
        self._run.log(row)
        self.rows.append(row)

    def close(self, *, is_finished: bool) -> None:
        """Close the TensorBoard writer, and draw the curve of an unfinished run."""
        if self._tensorboard_writer is not None:
            self._tensorboard_writer.close()
        if self.rows and not is_finished:
            # A write error here must not mask the error that stopped the run.
            with contextlib.suppress(OSError):
                self._draw_curve(self.rows)

    def _draw_curve(self, rows: list[Row]) -> None:
        # Matplotlib takes half a second to import, which would delay startup.
        from halfsight.storage import curve

        curve.plot_learning_curve(rows, self._title, self._run.curve_file)
