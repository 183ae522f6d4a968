"""Detects opposed rewards in a JaxMARL environment: from its class, or by sampling."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Key

from halfsight.core.actions import sample_legal_actions
from halfsight.core.task import Task
from halfsight.tasks.adapters.common.opposition import describe_opposed_rewards
from halfsight.tasks.adapters.common.user_errors import wrap_user_errors
from halfsight.tasks.adapters.jaxmarl.rules import is_library_code
from halfsight.tasks.adapters.jaxmarl.wrappers import Passthrough, WrapperChain

_PROBE_EPISODES = 128
_PROBE_STEPS = 64


def describe_opposition(
    task: Task,
    step_env: Callable[..., Any],
    chain: WrapperChain,
    passthrough: Passthrough,
) -> str | None:
    """Return a warning that names the agents whose rewards are opposed, or None.

    The teams of JaxMARL's own classes are known. Other rewards are sampled.

    Args:
        task: The adapted environment.
        step_env: Like `task.advance`, but returns the next state, each agent's reward,
            `terminated` and `truncated`.
        chain: The environment's wrappers.
        passthrough: The outputs that they leave unchanged.
    """
    if task.spec.agents == 1:
        return None
    list_teams = chain.rules and chain.rules.list_teams
    if not (list_teams and passthrough.rewards and is_library_code(type(chain.base))):
        with wrap_user_errors():
            rewards = np.asarray(jax.jit(lambda: _sample_rewards(task, step_env))())
        return describe_opposed_rewards(task.names, rewards)
    agents = list(chain.layers[0].agents)
    teams = [[a for a in team if a in agents] for team in list_teams(chain.base)]
    if len(teams) == 1 or not all(teams):
        return None
    return (
        "The rewards of this environment's two teams are opposed: "
        f"{' against '.join(map(', '.join, teams))}. Training puts both on one "
        "team reward."
    )


def _sample_rewards(
    task: Task, step_env: Callable[..., Any]
) -> Float[Array, "step agent"]:
    """Return each agent's rewards under random actions, and NaN where it is absent."""
    spec = task.spec

    def take_random_step(carry: Any, keys: Key[Array, " 2"]) -> Any:
        env_state, is_running = carry
        view = task.observe(env_state)
        if spec.bounds is None:
            actions = sample_legal_actions(view.legal, keys[0])
        else:
            actions = jax.random.uniform(keys[0], view.legal.shape, float, *spec.box)
        env_state, rewards, *done_flags = step_env(env_state, actions, keys[1])
        rewards = jnp.where(is_running & view.alive, rewards, jnp.nan)
        return (env_state, is_running & ~jnp.logical_or(*done_flags)), rewards

    def run_episode(keys: Key[Array, "time 2"]) -> Any:
        carry = (task.start(keys[0, 0]), jnp.array(True))
        return jax.lax.scan(take_random_step, carry, keys[1:])[1]

    shape = (_PROBE_EPISODES, min(spec.limit, _PROBE_STEPS) + 1, 2)
    rewards = jax.vmap(run_episode)(jax.random.split(jax.random.key(0), shape))
    return rewards.reshape(-1, spec.agents)
