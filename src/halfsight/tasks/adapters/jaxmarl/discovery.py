"""Finds a wrapped JaxMARL environment's step limit, global state and action masks."""

from collections.abc import Callable
from typing import Any

import jax

from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.actions import JointActionSpace
from halfsight.tasks.adapters.jaxmarl.arrays import count_elements, list_by_agent
from halfsight.tasks.adapters.jaxmarl.rules import is_library_code
from halfsight.tasks.adapters.jaxmarl.wrappers import Passthrough, WrapperChain


def find_step_limit(chain: WrapperChain, passthrough: Passthrough) -> int | None:
    """Return JaxMARL's step limit, or None if custom code decides when episodes end."""
    get_step_limit = chain.rules and chain.rules.get_step_limit
    is_terminal = getattr(chain.base, "is_terminal", None)
    has_custom_termination = is_terminal and not is_library_code(is_terminal)
    if get_step_limit and passthrough.dones and not has_custom_termination:
        return int(get_step_limit(chain.base))
    return None


def find_custom_state_method(chain: WrapperChain) -> Callable[[Any], Any] | None:
    """Return a user's `get_world_state`, as a function of the outermost state."""
    owner = chain.find_owner("get_world_state")
    # In FACMAC and JaxNav, it is a helper that JaxMARL's `step` does not call.
    if not owner or is_library_code(owner.get_world_state):
        return None
    return chain.find_state_method("get_world_state")


def find_action_mask_method(
    chain: WrapperChain, action_space: JointActionSpace
) -> Callable[[Any], Any] | None:
    """Return the function from the outermost state to the masks by agent, or None.

    Raises:
        UsageError: If a mask's size does not match its agent's action space.
    """
    if not action_space.is_discrete:
        return None
    method = chain.find_state_method("get_legal_moves", "get_avail_actions")
    if method is None:
        return None
    env, masks = chain.layers[0], jax.eval_shape(method, chain.state_shapes)
    mask_sizes = map(count_elements, list_by_agent(env, "action masks", masks))
    for agent, mask_size, action_count in zip(
        env.agents, mask_sizes, action_space.sizes, strict=True
    ):
        if mask_size not in (action_count, action_space.max_size):
            raise UsageError(
                f"The action mask of {agent} has {mask_size} entries, but its action "
                f"space has {action_count}. A wrapper that changes the actions must "
                "define get_avail_actions."
            )
    return method
