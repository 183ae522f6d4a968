"""Evaluation during training: the metrics of a log row, and the `stop_at` goals."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from halfsight.core.learner import Learner, LearnerState
from halfsight.core.task import Task
from halfsight.core.types import Controller
from halfsight.errors import (
    DIVERGENCE_PREFIX,
    TrainingError,
    UsageError,
    make_unknown_name_error,
)
from halfsight.metrics import METRICS, RETURN, WIN_RATE, Metric
from halfsight.training.evaluator import Evaluator, get_metric_keys
from halfsight.training.state import TrainingState
from halfsight.utils.trees import eval_shapes

Scores = dict[str, int | float]

# Logged for each reference controller, such as a teacher, in this order.
_REFERENCE_METRICS = (RETURN, WIN_RATE)
# The number of new evaluations that must confirm one that meets the goals.
_CONFIRMATION_EVALUATIONS = 4
_ABSOLUTE_EVALUATIONS = 10
# An evaluation's index selects its episodes. Periodic evaluations use their step,
# which is below 2**31, and absolute evaluations count down from the maximum.
_FIRST_CONFIRMATION_INDEX = 2**31
_MAX_EVALUATION_INDEX = 2**32 - 1


def compute_log_row(
    evaluator: Evaluator,
    learner: Learner,
    state: TrainingState,
    *,
    seed: int,
    updates_logged: int,
    meets_goals: Callable[[Scores], bool],
) -> Scores:
    """Evaluate the current policy, and average the losses since the previous row.

    Args:
        evaluator: Runs the evaluation episodes.
        learner: The method.
        state: The training state.
        seed: The run's seed, which with the step determines the episodes.
        updates_logged: The update count when `state.loss_sums` was last reset.
        meets_goals: Whether a row would end the run. If so, its scores are replaced
            with those of more episodes, all new, so that noise cannot end the run.

    Returns:
        The step, the evaluation metrics and, after any update, the mean losses.

    Raises:
        TrainingError: A metric is NaN or infinite.
    """
    step = int(state.progress.steps)
    row = {"step": step} | _evaluate_policy(evaluator, learner, state, seed, [step])
    if meets_goals(row):
        first_index = _FIRST_CONFIRMATION_INDEX + step
        indices = range(first_index, first_index + _CONFIRMATION_EVALUATIONS)
        row |= _evaluate_policy(evaluator, learner, state, seed, indices)
    if update_count := int(state.progress.updates) - updates_logged:
        mean_losses = np.asarray(state.loss_sums) / update_count
        row |= dict(zip(learner.losses, mean_losses.tolist(), strict=True))
    return row


def compute_absolute_scores(
    evaluator: Evaluator,
    learner: Learner,
    state: TrainingState,
    controller: Controller,
    seed: int,
) -> Scores:
    """Compute the absolute metric: scores on ten evaluations' worth of new episodes.

    Args:
        evaluator: Runs the evaluation episodes.
        learner: The method.
        state: The final training state.
        controller: The policy to evaluate, usually the run's best.
        seed: The run's seed.

    Returns:
        The step, the mean of each metric and the episode count.
    """
    # Including the references reuses the program compiled for periodic evaluations.
    references = learner.get_reference_controllers(state.learner_state)
    controllers = [controller, *references.values()]
    indices = [_MAX_EVALUATION_INDEX - i for i in range(_ABSOLUTE_EVALUATIONS)]
    return {
        "step": int(state.progress.steps),
        **_average_evaluations(evaluator, controllers, seed, indices)[0],
        "episodes": _ABSOLUTE_EVALUATIONS * evaluator.episodes,
    }


def check_goals(goals: Mapping[str, float], task: Task, learner: Learner) -> None:
    """Validate the `stop_at` setting.

    Args:
        goals: The threshold for each metric key.
        task: The task to train on.
        learner: The method.

    Raises:
        UsageError: A metric is not logged for this task and method, or a threshold is
            outside its metric's range.
    """
    if not goals:
        return
    logged_metrics = _list_logged_metrics(task, learner, eval_shapes(learner.init))
    for key, threshold in goals.items():
        if key not in logged_metrics:
            raise make_unknown_name_error("metric to stop at", key, logged_metrics)
        if logged_metrics[key].is_fraction and not 0 <= threshold <= 1:
            raise UsageError(
                f"stop_at: {key} must be between 0 and 1, got {threshold:g}."
            )


def _list_logged_metrics(
    task: Task, learner: Learner, learner_state: LearnerState
) -> dict[str, Metric]:
    keys = get_metric_keys(task, learner.get_controller(learner_state))
    reference_metrics = [
        metric.for_reference(name)
        for name in learner.get_reference_controllers(learner_state)
        for metric in _REFERENCE_METRICS
        if metric.key in keys
    ]
    return {key: METRICS[key] for key in keys} | {m.key: m for m in reference_metrics}


def _evaluate_policy(
    evaluator: Evaluator,
    learner: Learner,
    state: TrainingState,
    seed: int,
    indices: Sequence[int],
) -> dict[str, float]:
    references = learner.get_reference_controllers(state.learner_state)
    controllers = [learner.get_controller(state.learner_state), *references.values()]
    scores, *reference_scores = _average_evaluations(
        evaluator, controllers, seed, indices
    )
    for name, values in zip(references, reference_scores, strict=True):
        for metric in _REFERENCE_METRICS:
            if metric.key in values:
                scores[metric.for_reference(name).key] = values[metric.key]
    for key, value in scores.items():
        if not math.isfinite(value):
            raise TrainingError(
                f"{DIVERGENCE_PREFIX}{int(state.progress.steps)}: the evaluation "
                f"{key} is {value}. The task must return finite rewards."
            )
    return scores


def _average_evaluations(
    evaluator: Evaluator,
    controllers: list[Controller],
    seed: int,
    indices: Sequence[int],
) -> list[dict[str, float]]:
    """Return each controller's mean scores over the evaluations with these indices."""
    evaluations = [evaluator.evaluate(controllers, seed, index) for index in indices]
    return [
        {key: sum(row[key] for row in rows) / len(indices) for key in rows[0]}
        for rows in zip(*evaluations, strict=True)
    ]
