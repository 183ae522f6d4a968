"""Games that require communication: the switch riddle and the lever game."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int, PRNGKeyArray

from halfsight.core.task import CompactVectorEnv, Task, make_unmasked_view
from halfsight.core.types import Outcome, Spec, View

Actions = Int[Array, " agent"]


class SwitchRiddleState(NamedTuple):
    """The state of the switch riddle, in which one step is one day."""

    visitor: Int[Array, "*batch"]
    """The index of the agent that is in the room."""
    visited: Bool[Array, "*batch agent"]
    """Which agents have been in the room, including the current visitor."""
    day: Int[Array, "*batch"]


class SwitchRiddle(Task):
    """The switch riddle of DIAL and RIAL (Foerster et al., 2016).

    Each step, one random agent visits the room. It may announce (action 1) that all
    agents have visited, which ends the episode with a reward of 1 if true and -1 if
    false. The switch is the channel, and only the visitor is connected to it.

    Args:
        agents: The number of agents. The episode limit is `4 * agents - 6`.
    """

    can_win = True

    def __init__(self, agents: int) -> None:
        self.spec = Spec(
            agents=agents,
            obs_size=1,
            state_size=2 * agents + 1,
            actions=2,
            limit=4 * agents - 6,
            talk_flag=0,
        )

    def start(self, key: PRNGKeyArray) -> SwitchRiddleState:
        return self._sample_visitor(
            jnp.zeros(self.spec.agents, bool), jnp.int32(0), key
        )

    def advance(
        self, env_state: SwitchRiddleState, actions: Actions, key: PRNGKeyArray
    ) -> tuple[SwitchRiddleState, Outcome]:
        has_announced, is_correct = (
            actions[env_state.visitor] == 1,
            env_state.visited.all(),
        )
        reward = jnp.where(has_announced, jnp.where(is_correct, 1.0, -1.0), 0.0)
        terminated = has_announced | (env_state.day + 1 >= self.spec.limit)
        outcome = Outcome(
            reward, terminated, jnp.array(False), has_announced & is_correct
        )
        return self._sample_visitor(env_state.visited, env_state.day + 1, key), outcome

    def observe(self, env_state: SwitchRiddleState) -> View:
        is_visitor = jnp.arange(self.spec.agents) == env_state.visitor
        time_fraction = env_state.day.astype(float)[None] / self.spec.limit
        state = jnp.append(
            jnp.append(is_visitor, env_state.visited).astype(float), time_fraction
        )
        view = make_unmasked_view(self.spec, is_visitor.astype(float)[:, None], state)
        return view._replace(legal=view.legal.at[:, 1].set(is_visitor))

    def _sample_visitor(
        self, visited: Array, day: Array, key: PRNGKeyArray
    ) -> SwitchRiddleState:
        visitor = jax.random.randint(key, (), 0, self.spec.agents)
        return SwitchRiddleState(
            visitor, visited | (jnp.arange(len(visited)) == visitor), day
        )


class LeverGame(Task):
    """The lever game of CommNet (Sukhbaatar et al., 2016).

    Five agents are sampled from 500. Each observes its own ID and pulls one of five
    levers. The reward is the fraction of the levers that are pulled.
    """

    spec = Spec(
        agents=5, obs_size=500, state_size=5, actions=5, limit=1, anonymous=True
    )

    def batched(self, size: int) -> CompactVectorEnv:
        return CompactVectorEnv(self, size)

    def start(self, key: PRNGKeyArray) -> Int[Array, " agent"]:
        population_size, agents = self.spec.obs_size, self.spec.agents
        # Sample without replacement by decoding a Lehmer code: sample i is an index
        # among the IDs that samples 0 to i - 1 have not taken.
        agent_ids = jax.random.randint(
            key, (agents,), 0, population_size - jnp.arange(agents)
        )
        for index in reversed(range(agents - 1)):
            increments = (jnp.arange(agents) > index) & (agent_ids >= agent_ids[index])
            agent_ids += increments.astype(jnp.int32)
        return agent_ids

    def advance(
        self, env_state: Int[Array, " agent"], actions: Actions, key: PRNGKeyArray
    ) -> tuple[Int[Array, " agent"], Outcome]:
        is_pulled = jax.nn.one_hot(actions, self.spec.actions).max(0)
        return env_state, Outcome(is_pulled.mean(), jnp.array(True), jnp.array(False))

    def observe(self, env_state: Int[Array, " agent"]) -> View:
        population_size = self.spec.obs_size
        return make_unmasked_view(
            self.spec,
            jax.nn.one_hot(env_state, population_size),
            env_state.astype(float) / population_size,
        )
