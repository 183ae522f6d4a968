"""The forward pass of all agents in training: one step, or a replayed sequence."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from halfsight.core.actions import NO_ACTION
from halfsight.core.learner import SequenceBatch, Transitions
from halfsight.core.types import Carry, Spec, View
from halfsight.networks.agent_state import AgentOutput, AgentState, encode_last_action
from halfsight.networks.agents import (
    Agent,
    Architecture,
    embed_inputs,
    make_initial_state,
    step_agents,
)
from halfsight.networks.auxiliary_loss import PluginAuxiliaryLoss
from halfsight.networks.communication.channel import (
    Channel,
    ChannelNoise,
    NoChannel,
    mask_off_channel,
)
from halfsight.networks.communication.presence import Obs
from halfsight.networks.layers import Dense, norm_relu
from halfsight.networks.normalisation import InputNormalisers
from halfsight.utils.plugins import PluginFactory
from halfsight.utils.trees import batch_apply, count_bytes, tree_repeat, tree_where


class MultiAgentNetwork(eqx.Module):
    """Q_i(τ_i, ·) for every agent or, if it uses the state, Q_i(s, τ_i, ·).

    The outputs also serve as policy logits or, with one output, as a critic's values.

    Args:
        spec: The task's sizes.
        architecture: The agent network.
        uses_state: Whether the global state is an input, for centralised training.
        channel: The agents' channel. None selects no communication.
        outputs: The output size. None selects `spec.actions`.
        auxiliary_loss: Constructs a loss that is trained with the network.
        key: The key for weight initialisation.
    """

    agent: Agent
    state_encoder: Dense | None
    """It adds the state to the built-in network's embeddings. A user's network gets the
    state at the end of its observation instead."""
    channel: Channel
    auxiliary_loss: PluginAuxiliaryLoss | None
    architecture: Architecture = eqx.field(static=True)
    uses_state: bool = eqx.field(static=True)

    def __init__(
        self,
        spec: Spec,
        architecture: Architecture,
        *,
        uses_state: bool = False,
        channel: Channel | None = None,
        outputs: int | None = None,
        auxiliary_loss: PluginFactory | None = None,
        key: PRNGKeyArray,
    ) -> None:
        agent_key, state_key = jax.random.split(key)
        self.architecture, self.uses_state = architecture, uses_state
        self.channel = channel or NoChannel()
        self.state_encoder, agent_spec = None, spec
        if uses_state and isinstance(architecture.network, str):
            self.state_encoder = Dense(
                spec.state_size, architecture.width, key=state_key
            )
        elif uses_state:
            agent_spec = spec.extend_obs(spec.state_size)
        self.agent = architecture.build(
            agent_spec, outputs or spec.actions, self.channel, agent_key
        )
        self.auxiliary_loss = auxiliary_loss and PluginAuxiliaryLoss(
            auxiliary_loss, spec, self.agent.feature_size, jax.random.fold_in(key, 4)
        )

    def initial_state(self) -> AgentState:
        """Return the agents' state at the start of an episode."""
        return make_initial_state(self.agent, self.channel)

    def __call__(
        self, view: View, agent_state: AgentState, channel_noise: ChannelNoise = None
    ) -> AgentOutput:
        """Run one step on a normalised `view`, whose `alive` masks the channel."""
        obs, state_embedding = self._make_inputs(view)
        return step_agents(
            self.agent,
            self.channel,
            obs,
            view.alive,
            agent_state,
            state_embedding,
            channel_noise,
        )

    def unroll(
        self, view: View, transitions: Transitions, initial_state: AgentState
    ) -> AgentOutput:
        """Run a batch of sequences, resetting the state at each episode boundary.

        Args:
            view: Normalised views, [time + 1, batch, ...].
            transitions: The steps between them, [time, batch, ...]. If the channel has
                noise, `extras` is the noise that was sampled in the rollout.
            initial_state: The agents' state before the first view, [batch, ...].

        Returns:
            The outputs for every view, [time + 1, batch, agent, ...].
        """
        agent, channel, alive = self.agent, self.channel, view.alive
        actions = encode_last_action(agent.spec, transitions.actions)
        actions = tree_where(transitions.restarts, jnp.int32(NO_ACTION), actions)
        last_action = jnp.concatenate([initial_state.last_action[None], actions])
        is_first_step = last_action[..., 0] == NO_ACTION
        channel_noise = None
        if channel.has_noise:
            # No noise was sampled for the last view, and any sample is valid for it.
            extras = transitions.extras
            channel_noise = jnp.concatenate([extras, extras[:1]])
        reset_state = tree_repeat(self.initial_state(), is_first_step.shape[1])

        # Each stage that has no recurrence runs on all steps at once.
        obs, state_embedding = self._make_inputs(view)
        obs = _scan_episodes(
            lambda carry, obs, present: channel.append_messages(obs, present, carry)[
                ::-1
            ],
            (initial_state.channel_carry, reset_state.channel_carry),
            is_first_step,
            (obs, alive),
        )
        embeddings = embed_inputs(
            agent, channel, obs, alive, last_action, state_embedding, channel_noise
        )
        if initial_state.messages is None:
            embeddings = norm_relu(channel.receive_messages(embeddings, None, alive))

        def step_core(
            carry: Carry,
            embeddings: Array,
            obs: Array,
            last_action: Array,
            present: Array,
            channel_noise: ChannelNoise,
        ) -> tuple[Carry, AgentOutput]:
            hidden, messages = carry
            if messages is not None:
                embeddings = channel.receive_messages(embeddings, messages, present)
                embeddings = norm_relu(embeddings)
            output = agent.apply_core(embeddings, hidden, obs, last_action)
            messages = channel.send_messages(output.features, present, channel_noise)
            return (output.hidden, messages), output

        output = _scan_episodes(
            step_core,
            tuple((x.hidden, x.messages) for x in (initial_state, reset_state)),
            is_first_step,
            (embeddings, obs, last_action, alive, channel_noise),
        )
        return agent.apply_head(output, obs)

    def compute_auxiliary_loss(
        self, output: AgentOutput, view: View, transitions: Transitions
    ) -> Float[Array, "time batch"] | None:
        """Return each transition's auxiliary loss, given the result of `unroll`."""
        if self.auxiliary_loss is None:
            return None
        return self.auxiliary_loss(
            output.features[:-1], output.outputs[:-1], view, transitions
        )

    def _make_inputs(
        self, view: View
    ) -> tuple[Obs, Float[Array, "*batch width"] | None]:
        if self.state_encoder is not None:
            # The state is the same for all agents, so it is encoded once.
            encode = batch_apply(self.state_encoder, view.state.shape[:-1])
            return view.obs, encode(view.state)
        if not self.uses_state:
            return view.obs, None
        state = jnp.repeat(view.state[..., None, :], view.obs.shape[-2], -2)
        return jnp.concatenate([view.obs, state], -1), None


def prepare_sequences(
    spec: Spec, normalisers: InputNormalisers, sequences: SequenceBatch
) -> SequenceBatch:
    """Normalise `sequences` for `unroll`, and set `alive` to the channel's mask."""
    view, transitions, carry = sequences
    transitions = transitions._replace(alive=view.alive[:-1])
    return SequenceBatch(normalisers(mask_off_channel(spec, view)), transitions, carry)


def _scan_episodes(
    step: Any,
    carries: tuple[Carry, ...],
    is_first_step: Bool[Array, "time batch"],
    inputs: tuple[Any, ...],
) -> Any:
    """Return the stacked outputs of `step(carry, *inputs) -> (carry, output)`.

    `carries` holds the carry before the first time step, and the one that replaces it
    where an episode starts. If they are empty, `step` runs on all time steps at once.
    """
    initial_carry, reset_carry = carries
    if not count_bytes(initial_carry):
        return step(tree_repeat(initial_carry, len(is_first_step)), *inputs)[1]

    def scan_step(carry: Carry, step_inputs: tuple[Any, ...]) -> tuple[Carry, Any]:
        is_first, *arguments = step_inputs
        return step(tree_where(is_first, reset_carry, carry), *arguments)

    return jax.lax.scan(scan_step, initial_carry, (is_first_step, *inputs))[1]
