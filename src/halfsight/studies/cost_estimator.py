"""Builds each cell's task and learner, to validate the cell and estimate its cost."""

import os
from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

from halfsight.config.experiment import Experiment
from halfsight.runner.training_task import check_task_compatibility
from halfsight.tasks.registry import resolve_task

if TYPE_CHECKING:
    from halfsight.core.task import Task


class CostEstimator:
    """Estimates experiments, caching tasks and checks because a grid may be large."""

    def __init__(self) -> None:
        self._tasks: dict[str, Task] = {}
        self._checked_goals: set[Hashable] = set()
        # The runs need the accelerators' memory, and this process does not.
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    def get_task(self, experiment: Experiment, task_source: Any) -> "Task":
        """Return the task of `experiment`, built from a name, a factory or a `Task`."""
        task_key = repr((experiment.task_name, experiment.task))
        if task_key not in self._tasks:
            options = experiment.task.model_dump()
            self._tasks[task_key] = resolve_task(task_source, options)
        return self._tasks[task_key]

    def estimate_cost(
        self, experiment: Experiment, task_source: Any
    ) -> tuple[float, int]:
        """Return the seconds on one core, and the bytes, that one seed needs.

        Raises:
            UsageError: If the method or `stop_at` is incompatible with the task.
        """
        from halfsight.training.costs import estimate_run_memory, estimate_run_seconds
        from halfsight.training.evaluation import check_goals

        task, settings = self.get_task(experiment, task_source), experiment.method
        check_task_compatibility(experiment, task)
        learner = experiment.make_learner(task)
        goals = experiment.train_settings.stop_at
        goal_key = (
            type(learner),
            *experiment.plugins.values(),
            task.can_win,
            task.capabilities,
            *goals.items(),
        )
        if goal_key not in self._checked_goals:
            check_goals(goals, task, learner)
            self._checked_goals.add(goal_key)
        return (
            estimate_run_seconds(
                task, learner, settings, experiment.train_settings.steps
            ),
            estimate_run_memory(task, learner, settings).total_bytes,
        )
