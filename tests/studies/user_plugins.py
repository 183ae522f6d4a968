"""Small plug-ins, which the tests of studies and tuning name by this file's path."""

import equinox as eqx
import jax
import jax.numpy as jnp

import halfsight as hs


class Mlp(hs.AgentNetwork):
    hidden: eqx.nn.Linear
    head: eqx.nn.Linear
    gain: float = eqx.field(static=True)

    def __init__(self, spec, output_size, key, *, hidden_size=4, gain: float = 1):
        hidden_key, head_key = jax.random.split(key)
        self.hidden = eqx.nn.Linear(spec.obs_size, hidden_size, key=hidden_key)
        self.head = eqx.nn.Linear(hidden_size, output_size, key=head_key)
        self.gain = gain

    def __call__(self, obs, last_action, agent_index, carry):
        features = jax.nn.relu(self.hidden(obs))
        return self.gain * self.head(features), features, carry


class ConstantPolicy(hs.TeamPolicy):
    actions: jax.Array

    def __call__(self, obs, legal, carry):
        return self.actions, carry


class Constant(hs.Learner):
    """Every agent always takes `action`."""

    is_on_policy = True
    losses = ("zero",)

    def __init__(self, task, settings, *, action: int = 0):
        self.agent_count, self.action = task.spec.agents, action

    def init(self, key):
        return jnp.full(self.agent_count, self.action, jnp.int32)

    def select_actions(self, learner_state, view, carry, step, key):
        return hs.ActorOutput(learner_state, carry, None)

    def update(self, learner_state, sampler, all_reduce_sum, key):
        return learner_state, {"zero": jnp.zeros(())}

    def get_controller(self, learner_state):
        return ConstantPolicy(learner_state)
