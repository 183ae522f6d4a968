"""A scripted controller that reads the true landmarks from the state."""

from typing import Protocol, runtime_checkable

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Num, PRNGKeyArray

from halfsight.core.types import Spec, View
from halfsight.tasks.spread.physics import Points, compute_distances

_PROPORTIONAL_GAIN = 15.0


@runtime_checkable
class _SpreadTask(Protocol):
    """The part of `Spread` that the controller uses. `Spread` imports this module."""

    spec: Spec
    directions: np.ndarray
    is_semi_implicit: bool
    has_assigned_goals: bool

    def decode_state(self, view: View) -> tuple[Points, Points, Points]: ...

    def compute_goals(self, landmarks: Points) -> Points: ...


class OracleController(eqx.Module):
    """Steers each agent to its goal with a PD controller.

    Where the task assigns no goals, the Hungarian algorithm assigns the landmarks so as
    to minimise the total distance.
    """

    task: _SpreadTask = eqx.field(static=True)

    def reset(self) -> None:
        return None

    def select_actions(
        self, view: View, carry: None, key: PRNGKeyArray
    ) -> tuple[Num[Array, " agent ..."], None]:
        position, velocity, landmarks = self.task.decode_state(view)
        goals = self.task.compute_goals(landmarks)
        if not self.task.has_assigned_goals:
            goals = _assign_landmarks(position, goals)
        # With explicit Euler a force acts one step later, so braking must start sooner.
        damping = 1.5 if self.task.is_semi_implicit else 3.0
        control = _PROPORTIONAL_GAIN * (goals - position) - damping * velocity
        directions = self.task.directions
        if self.task.spec.bounds is None:
            return compute_distances(control, jnp.asarray(directions)).argmin(1), carry
        return jnp.clip(control @ directions.T, 0, 1), carry


def _assign_landmarks(position: Points, landmarks: Points) -> Points:
    agent_indices, landmark_indices = optax.assignment.hungarian_algorithm(
        compute_distances(position, landmarks)
    )
    return position.at[agent_indices].set(landmarks[landmark_indices])
