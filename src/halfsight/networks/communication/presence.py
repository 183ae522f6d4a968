"""Masks of the agents that can communicate.

A deployed policy gets no `alive` mask, so a row of zeros marks an absent agent.
"""

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from halfsight.core.types import View

Obs = Float[Array, "*batch agent feature"]
AgentMask = Bool[Array, "*batch agent"]


def is_present(obs: Obs) -> AgentMask:
    """Return whether each agent's unnormalised observation has a non-zero feature."""
    return (obs != 0).any(-1)


def mask_absent(view: View) -> Obs:
    """Return `view.obs` with zeros where `view.alive` is false."""
    return jnp.where(view.alive[..., None], view.obs, 0.0)
