"""Games of one or two steps, each of which exposes a limitation of some methods."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PRNGKeyArray

from halfsight.core.task import Task, make_unmasked_view
from halfsight.core.types import Outcome, Spec, View

Actions = Int[Array, " agent"]
StateIndex = Int[Array, ""]


class MatrixGame(Task):
    """The matrix games of QTRAN (Son et al., 2019) and QPLEX (Wang et al., 2021).

    Args:
        local_optimum: The payoff of the joint actions (1, 1) and (2, 2).
    """

    spec = Spec(agents=2, obs_size=1, state_size=1, actions=3, limit=1)

    def __init__(self, local_optimum: int) -> None:
        payoffs = [[8, -12, -12], [-12, local_optimum, 0], [-12, 0, local_optimum]]
        self._payoffs = np.array(payoffs, np.float32)

    def start(self, key: PRNGKeyArray) -> StateIndex:
        return jnp.int32(0)

    def advance(
        self, env_state: StateIndex, actions: Actions, key: PRNGKeyArray
    ) -> tuple[StateIndex, Outcome]:
        reward = jnp.asarray(self._payoffs)[actions[0], actions[1]]
        return env_state, Outcome(reward, jnp.array(True), jnp.array(False))

    def observe(self, env_state: StateIndex) -> View:
        return make_unmasked_view(self.spec, jnp.ones((2, 1)), jnp.ones(1))


class TwoStepGame(Task):
    """The two-step game of QMIX (Rashid et al., 2018).

    Agent 0's first action selects the payoff matrix of the second step.
    """

    spec = Spec(agents=2, obs_size=3, state_size=3, actions=2, limit=2)
    _PAYOFFS = np.array([[[0, 0], [0, 0]], [[7, 7], [7, 7]], [[0, 1], [1, 8]]])

    def start(self, key: PRNGKeyArray) -> StateIndex:
        return jnp.int32(0)

    def advance(
        self, env_state: StateIndex, actions: Actions, key: PRNGKeyArray
    ) -> tuple[StateIndex, Outcome]:
        reward = jnp.asarray(self._PAYOFFS, float)[env_state, actions[0], actions[1]]
        return 1 + actions[0], Outcome(reward, env_state > 0, jnp.array(False))

    def observe(self, env_state: StateIndex) -> View:
        state = jax.nn.one_hot(env_state, 3)
        return make_unmasked_view(self.spec, jnp.stack([state, state]), state)


class PeekGame(Task):
    """A single-agent game that rewards gathering information.

    The agent first skips (action 0) or pays 0.1 to observe a hidden bit (action 1). It
    then guesses the bit, for a reward of 1 or -1. The environment state is
    `[bit, step, has_peeked]`.
    """

    spec = Spec(agents=1, obs_size=3, state_size=3, actions=2, limit=2)

    def start(self, key: PRNGKeyArray) -> Int[Array, " 3"]:
        return jnp.array([jax.random.randint(key, (), 0, 2), 0, 0])

    def advance(
        self, env_state: Int[Array, " 3"], actions: Actions, key: PRNGKeyArray
    ) -> tuple[Int[Array, " 3"], Outcome]:
        bit, step, has_peeked = env_state
        is_guess_step, action = step > 0, actions[0]
        guess_reward = jnp.where(action == bit, 1.0, -1.0)
        reward = jnp.where(is_guess_step, guess_reward, -0.1 * action.astype(float))
        env_state = jnp.array([bit, 1, jnp.where(is_guess_step, has_peeked, action)])
        return env_state, Outcome(reward, is_guess_step, jnp.array(False))

    def observe(self, env_state: Int[Array, " 3"]) -> View:
        bit, step, has_peeked = state = env_state.astype(float)
        obs = jnp.stack([1 - step, step, has_peeked * (2 * bit - 1)])
        return make_unmasked_view(self.spec, obs[None], state)
