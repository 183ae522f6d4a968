"""The host loop of every method: train, evaluate, log, checkpoint."""

import contextlib
import math
import time
from collections.abc import Iterator, Sequence

from halfsight.runner.seed_runner import SeedRunner
from halfsight.runner.signals import StopRequest
from halfsight.storage.run_directory import Run
from halfsight.training.evaluator import Evaluator
from halfsight.training.trainer import Trainer

# The target duration of one compiled call, and so the latency of progress reports and
# stop requests. Each call page-faults its working memory, so shorter calls are slower.
_SECONDS_PER_CALL = 1.0


def run_host_loop(
    runners: Sequence[SeedRunner],
    trainer: Trainer,
    evaluator: Evaluator,
    stop: StopRequest,
) -> dict[Run, BaseException]:
    """Train the seeds that share a mesh, until each has finished, failed or stopped.

    Args:
        runners: One for each seed. More than one needs a `MultiSeedTrainer`.
        trainer: The runners' trainer.
        evaluator: The runners' evaluator.
        stop: When this is requested, the loop saves checkpoints and returns.

    Returns:
        The error of each run that failed. One failure does not end the other runs.
    """
    with contextlib.ExitStack() as stack:
        for resource in (*runners, evaluator, trainer):
            stack.callback(resource.close)
        trainer.start_compilation()
        for runner in _iterate_active(runners, stop):
            with runner.capture_error():
                runner.open()

        steps_per_call = 1
        while batch := list(_iterate_active(runners, stop)):
            # Train, at most until the next evaluation of any seed.
            if not any(runner.is_evaluation_due for runner in batch):
                start_time, start_step = time.perf_counter(), batch[0].step
                states = trainer.advance_seeds(
                    [runner.release_state() for runner in batch],
                    [runner.get_target_step(steps_per_call) for runner in batch],
                )
                for runner, state in zip(batch, states, strict=True):
                    with runner.capture_error():
                        runner.accept_state(state)
                stop.record_progress()
                rate = (batch[0].step - start_step) / (time.perf_counter() - start_time)
                steps_per_call = max(math.ceil(rate * _SECONDS_PER_CALL), 1)

            for runner in _iterate_active(batch, stop):
                with runner.capture_error():
                    # Evaluate.
                    scores = runner.evaluate() if runner.is_evaluation_due else None
                    if stop.is_abandoned:
                        break
                    # Log.
                    row = runner.log_scores(scores) if scores else None
                    # Checkpoint.
                    runner.checkpoint_if_due()
                    runner.report_progress(row)
                if not runner.is_active:
                    runner.close()

        # A run that is still active has been stopped.
        for runner in runners:
            if runner.is_active and not stop.is_abandoned:
                with runner.capture_error():
                    runner.save_checkpoint()
    return {runner.run: runner.error for runner in runners if runner.error is not None}


def _iterate_active(
    runners: Sequence[SeedRunner], stop: StopRequest
) -> Iterator[SeedRunner]:
    """Yield the runners that have neither finished nor failed, until a stop request."""
    return (runner for runner in runners if runner.is_active and not stop.is_requested)
