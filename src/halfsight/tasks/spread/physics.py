"""MPE's particle physics: discs on an unbounded plane, with soft contacts."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

COLLISION_DISTANCE = 0.3
"""The distance below which two agents collide: twice an agent's radius."""
TIME_STEP = 0.1
_VELOCITY_DECAY = 0.75
_CONTROL_GAIN = 5.0
_CONTACT_STIFFNESS = 100.0
_CONTACT_MARGIN = 1e-3

Points = Float[Array, "agent 2"]


def compute_distances(
    a: Float[Array, "a 2"], b: Float[Array, "b 2"]
) -> Float[Array, "a b"]:
    """Return the Euclidean distance between each point of `a` and each of `b`."""
    return compute_norm(a[:, None] - b[None])


def compute_norm(vectors: Float[Array, "*batch 2"]) -> Float[Array, "*batch"]:
    """Return the Euclidean norm of each vector."""
    # Unrolled, because XLA is slow to reduce an axis of size 2.
    return jnp.sqrt(vectors[..., 0] ** 2 + vectors[..., 1] ** 2)


def count_collisions(position: Points) -> Float[Array, " agent"]:
    """Return the number of other agents that each agent collides with."""
    is_other_agent = ~np.eye(len(position), dtype=bool)
    return (
        (compute_distances(position, position) < COLLISION_DISTANCE) & is_other_agent
    ).sum(1, dtype=float)


def integrate_step(
    position: Points, velocity: Points, control: Points, *, is_semi_implicit: bool
) -> tuple[Points, Points]:
    """Advance the agents by `TIME_STEP`.

    Args:
        position: The agents' positions.
        velocity: Their velocities.
        control: The force of their actions, before `_CONTROL_GAIN` is applied.
        is_semi_implicit: Whether the position is updated with the new velocity
            (semi-implicit Euler). Otherwise a force moves an agent one step later.

    Returns:
        The next positions and velocities.
    """
    force = _CONTROL_GAIN * control + _compute_contact_forces(position)
    next_velocity = _VELOCITY_DECAY * velocity + TIME_STEP * force
    return position + TIME_STEP * (
        next_velocity if is_semi_implicit else velocity
    ), next_velocity


def _compute_contact_forces(position: Points) -> Points:
    offset = position[:, None] - position[None]
    distance = compute_norm(offset)
    magnitude = (
        _CONTACT_STIFFNESS
        * _CONTACT_MARGIN
        * jax.nn.softplus((COLLISION_DISTANCE - distance) / _CONTACT_MARGIN)
    )
    # A zero offset gives no force, as between an agent and itself or a coincident one.
    return (offset * (magnitude / jnp.maximum(distance, 1e-12))[..., None]).sum(1)
