"""One seed's state on the host, and the operations that the host loop applies to it."""

import contextlib
import json
import logging
from collections.abc import Callable, Iterator
from typing import cast

import jax

from halfsight.config.experiment import Experiment
from halfsight.errors import TrainingError, UsageError
from halfsight.runner.signals import StopRequest
from halfsight.storage import checkpoint
from halfsight.storage.checkpoint import Checkpoint, Checkpointer
from halfsight.storage.logger import RunLogger
from halfsight.storage.policy_config import PolicyController
from halfsight.storage.policy_file import load_controller_like
from halfsight.storage.run_directory import Row, Run, TrainingStatus
from halfsight.training.evaluation import compute_absolute_scores, compute_log_row
from halfsight.training.evaluator import Evaluator
from halfsight.training.state import TrainingState, reset_loss_sums
from halfsight.training.trainer import Trainer
from halfsight.utils.files import write_text

RUN_ERRORS = (TrainingError, UsageError, OSError)
"""The errors that fail one run only. Any other exception stops all runs."""


class SeedRunner:
    """Holds one seed's training state, evaluation schedule, log and checkpoints.

    Args:
        experiment: The settings.
        run: The seed's run directory, which the caller has locked.
        trainer: The trainer of the seed's mesh.
        evaluator: The evaluator of the seed's mesh.
        progress: Called with each status report.
        stop: The stop request of the seed's host loop.
        start_time: The `time.perf_counter()` value from which time is counted.

    Attributes:
        step: The number of environment steps trained.
        error: The exception that ended the run, if any.
    """

    def __init__(
        self,
        experiment: Experiment,
        run: Run,
        trainer: Trainer,
        evaluator: Evaluator,
        progress: Callable[[TrainingStatus], object],
        stop: StopRequest,
        start_time: float,
    ) -> None:
        self.run = run
        self.step = 0
        self.error: BaseException | None = None
        self._experiment = experiment
        self._seed = run.config["seed"]
        self._trainer = trainer
        self._evaluator = evaluator
        self._progress = progress
        self._stop = stop
        self._start_time = start_time
        self._resources = contextlib.ExitStack()
        self._is_finished = False
        self._updates_logged = 0
        self._are_losses_logged = False

    @property
    def is_active(self) -> bool:
        """Whether the run has neither finished nor failed."""
        return not self._is_finished and self.error is None

    @property
    def is_evaluation_due(self) -> bool:
        """Whether the run must be evaluated before it trains further."""
        return self.step >= self._get_next_evaluation_step()

    @contextlib.contextmanager
    def capture_error(self) -> Iterator[None]:
        """Store an exception in `error` and close the run, so that others continue."""
        try:
            yield
        except BaseException as error:
            self.error = self.error or error
            if not isinstance(error, RUN_ERRORS):
                self._stop.request()
            self.close()

    def open(self) -> None:
        """Load the latest checkpoint or initialise the state, and open the log."""
        experiment, run, trainer = self._experiment, self.run, self._trainer
        # A killed process leaves its temporary files behind.
        for path in (*run.path.glob(".*.partial"), *run.path.glob(".tmp*")):
            path.unlink()
        saved = checkpoint.load_latest(run, trainer)
        checkpoint_step = int(saved.state.progress.steps) if saved else -1
        self.step = max(checkpoint_step, 0)
        self.report_progress(is_initial=True)
        title = f"{experiment.method_name} on {experiment.task_name}, seed {self._seed}"
        self._logger = logger = RunLogger(
            run, title, self._start_time, checkpoint_step, saved.seconds if saved else 0
        )
        self._resources.callback(lambda: logger.close(is_finished=self._is_finished))
        self._warn_about_missing_rows(checkpoint_step)
        self._checkpointer = Checkpointer(run)
        self._resources.callback(self._checkpointer.close)
        if experiment.train_settings.tensorboard:
            logger.open_tensorboard()
        if saved:
            self._state = trainer.restore_envs(saved.state)
            self._updates_logged = saved.updates_logged
            self._are_losses_logged = any(r["step"] == self.step for r in logger.rows)
        else:
            self._state = trainer.init(self._seed)

    def get_target_step(self, max_steps: int) -> int:
        """Return the step of the next evaluation, or `step + max_steps` if sooner."""
        return min(self._get_next_evaluation_step(), self.step + max_steps)

    def release_state(self) -> TrainingState:
        """Return the state for the trainer to consume. `accept_state` must follow."""
        # Logged losses are reset only now, so that a checkpoint at the step of a row
        # can recompute that row.
        if self._are_losses_logged:
            self._state = reset_loss_sums(self._state)
            self._updates_logged = int(self._state.progress.updates)
            self._are_losses_logged = False
        return self._state

    def accept_state(self, state: TrainingState) -> None:
        """Store the trainer's output, or raise the error that it records."""
        self._trainer.check_state(state)
        self._state, self.step = state, int(state.progress.steps)

    def evaluate(self) -> Row:
        """Return the step, the current policy's metrics and the mean losses."""
        return compute_log_row(
            self._evaluator,
            self._trainer.learner,
            self._state,
            seed=self._seed,
            updates_logged=self._updates_logged,
            meets_goals=self._experiment.meets_goals,
        )

    def log_scores(self, scores: Row) -> Row:
        """Save the policy, and log and return the row. It may finish the run."""
        learner, learner_state = self._trainer.learner, self._state.learner_state
        controller = cast(PolicyController, learner.get_controller(learner_state))
        if is_final := self._experiment.is_finished([scores]):
            # Saved first, so a final policy without a checkpoint means it was deleted.
            self.save_checkpoint()
        row = self._logger.save_policies(controller, scores)
        if is_final and self._experiment.eval.absolute:
            self._write_absolute_scores(controller)
        self._logger.append_row(row, is_final=is_final)
        if is_final:
            self.run.previous_checkpoint_file.unlink(missing_ok=True)
        self._is_finished, self._are_losses_logged = is_final, True
        return row

    def checkpoint_if_due(self) -> None:
        """Start a background checkpoint of an unfinished run, if one is due."""
        if not self._is_finished:
            self._checkpointer.save_if_due(self._make_checkpoint())

    def save_checkpoint(self) -> None:
        """Write a checkpoint, and wait until it is on disk."""
        self._checkpointer.save(self._make_checkpoint())

    def report_progress(self, row: Row | None = None, is_initial: bool = False) -> None:
        """Call `progress`, with the `row` that has just been logged, if any."""
        budget = self._experiment.train_settings.steps
        self._progress(
            TrainingStatus(self.run, self._seed, self.step, budget, row, is_initial)
        )

    def close(self) -> None:
        """Wait for any checkpoint write, and close the log. This is idempotent."""
        # Free the device memory, which the remaining seeds may need.
        vars(self).pop("_state", None)
        try:
            self._resources.close()
        except RUN_ERRORS as error:
            self.error = self.error or error

    def _get_next_evaluation_step(self) -> int:
        """Evaluations are at step 0, each multiple of `eval.every`, and the budget."""
        return min(
            self._get_next_periodic_step(), self._experiment.train_settings.steps
        )

    def _get_next_periodic_step(self) -> int:
        rows, interval = self._logger.rows, self._experiment.eval.every
        return (int(rows[-1]["step"]) // interval + 1) * interval if rows else 0

    def _warn_about_missing_rows(self, checkpoint_step: int) -> None:
        """Warn if an evaluation was due before the checkpoint's last rollout."""
        due_step = self._get_next_periodic_step()
        rollout_steps = self._experiment.method.envs * self._trainer.rollout_length
        if due_step <= checkpoint_step - (rollout_steps if self._logger.rows else 1):
            logging.getLogger("halfsight").warning(
                "%s lacks the rows from step %d up to the checkpoint at step %d. Only "
                "the row at the checkpoint's step can be recomputed.",
                *(self.run.metrics_file, due_step, checkpoint_step),
            )

    def _make_checkpoint(self) -> Checkpoint:
        seconds = self._logger.elapsed_seconds
        return Checkpoint(self._state, self._updates_logged, seconds)

    def _write_absolute_scores(self, template: PolicyController) -> None:
        """Evaluate the best policy, loaded with the structure of `template`."""
        best_controller = jax.tree.map(
            lambda loaded, current: jax.device_put(loaded, current.sharding),
            load_controller_like(template, self.run.policy_file(best=True)),
            template,
        )
        learner = self._trainer.learner
        scores = compute_absolute_scores(
            self._evaluator, learner, self._state, best_controller, self._seed
        )
        write_text(self.run.absolute_file, json.dumps(scores) + "\n")
