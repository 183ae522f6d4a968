"""The settings that follow a run's step budget. It loads without JAX."""

from collections.abc import Callable

EVALUATION_COUNT = 20

BUDGET_SCHEDULES: dict[str, Callable[[int, int], int]] = {
    "method.anneal_steps": lambda steps, _: steps,
    # Exploration is tuned to the task, and only has to end well within the budget.
    "method.epsilon_steps": lambda steps, tuned: min(tuned, steps // 2),
    "eval.every": lambda steps, _: max(steps // EVALUATION_COUNT, 1),
}
"""Each setting's value, from the step budget and the value in the recipe."""
