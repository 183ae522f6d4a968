"""Settings of the Q-learning methods."""

from typing import TYPE_CHECKING, Annotated, ClassVar

from pydantic import Field, model_validator

from halfsight.methods.base_settings import (
    MediumTopology,
    NonNegativeFloat,
    OnPolicySettings,
    ReplaySettings,
    Width,
    estimate_network_flops,
)
from halfsight.methods.component_settings import ComponentSettings
from halfsight.methods.plugin_roles import (
    NONE,
    MixerName,
    Options,
)
from halfsight.networks.communication.limits import MAX_RIAL_BITS, MAX_SLOTS
from halfsight.utils.settings import (
    TRACED,
    Fraction,
    NonNegativeInt,
    PositiveInt,
)

if TYPE_CHECKING:
    from halfsight.core.types import Spec

JOINT_MIXERS = ("cw-qmix", "ow-qmix", "qtran")
"""The mixers that also learn an unrestricted joint action-value function."""


class TdSettings(ComponentSettings):
    """Settings of every method that is trained by `TdLearner`."""

    mixer: MixerName = "qmix"
    """Value factorisation: iql, vdn, qmix, cw-qmix, ow-qmix, qtran, qplex, qatten, or
    FILE.py:CLASS for a custom mixer."""
    mixer_options: Options = Field(default_factory=dict)
    """Keyword arguments of a custom mixer."""
    mixer_width: Width = 32
    """Embedding size of QMIX's mixing network, and of Qatten's queries and keys."""
    hyper_width: Width = 64
    """Hidden size of the hypernetworks that compute mixing weights from the state."""
    heads: Annotated[PositiveInt, Field(le=256)] = 4
    """Number of attention heads in QPLEX and Qatten."""
    head_layers: Annotated[PositiveInt, Field(le=8)] = 1
    """Number of layers in each of QPLEX's attention heads."""
    joint_width: Width = 64
    """Hidden size of the unrestricted joint Q-network in weighted QMIX and QTRAN."""
    low_weight: Annotated[Fraction, TRACED] = 0.1
    """Weighted QMIX's α: the loss weight of joint actions that appear suboptimal."""
    shortfall_weight: Annotated[NonNegativeFloat, TRACED] = 0.1
    """Weight of QTRAN's nopt loss, on utilities that sum to less than the joint
    Q-value."""
    recurrent: bool = True
    """Use a GRU in the agent network. Without it, an agent's only history is its last
    action."""
    aim: bool = False
    """Add a term to each targeted action's Q-value, computed from that target's
    observed features with weights shared across targets."""
    td_lambda: Annotated[Fraction, TRACED] = 0.85
    """λ of the TD(λ) target; 0 is the one-step target."""
    scale_rewards: bool = False
    """Divide rewards by a running estimate of their magnitude."""
    double_q: bool = True
    """Double Q-learning: the online network selects the next action, and the target
    network evaluates it."""
    epsilon_start: Annotated[Fraction, TRACED] = 1.0
    """Initial ε of ε-greedy exploration: the probability of a random action."""
    epsilon_end: Annotated[Fraction, TRACED] = 0.02
    """Final ε of ε-greedy exploration."""
    epsilon_steps: Annotated[NonNegativeInt, TRACED] = 50_000
    """Environment steps over which ε is annealed linearly."""
    slots: Annotated[NonNegativeInt, Field(le=MAX_SLOTS)] = 0
    """Messages per agent: the observations that a learned medium routes to it; 0
    disables the medium."""
    medium: MediumTopology = "unicast"
    """Topology of the medium: the same senders for all agents (broadcast), or senders
    selected per receiver (unicast)."""

    @model_validator(mode="after")
    def _check_medium_or_channel(self) -> "TdSettings":
        if self.slots and self.channel != NONE:
            raise ValueError(
                f"method.slots must be 0 with a custom channel, got {self.slots}: the "
                "medium that it enables is a channel too"
            )
        return self

    @property
    def needs_state(self) -> bool:
        return self.mixer not in ("iql", "vdn") or self.has_auxiliary_loss

    def estimate_flops(self, spec: "Spec") -> tuple[int, int]:
        agent_flops = estimate_network_flops(
            spec,
            self.width,
            recurrent=self.recurrent,
            extra_inputs=spec.obs_size * self.slots,
        )
        step_count = self.batch * (self.get_sequence_length(spec.limit) + 1)
        return agent_flops, step_count * self._estimate_loss_flops(spec, agent_flops)

    def _estimate_loss_flops(self, spec: "Spec", agent_flops: int) -> int:
        """Estimate an update's operations per step: a gradient and a target pass."""
        network_count = 2 if self.mixer in JOINT_MIXERS else 1
        mixer_flops = 8 * spec.state_size * self.hyper_width
        return 4 * (network_count * agent_flops + mixer_flops)


class ValueSettings(TdSettings, ReplaySettings):
    """Settings of Q-learning with a replay buffer and target networks."""


class PqnSettings(TdSettings, OnPolicySettings):
    """Settings of PQN, which has neither a replay buffer nor target networks."""


class BitChannelSettings(ValueSettings):
    """Settings of Q-learning with binary messages between agents."""

    has_builtin_channel: ClassVar[bool] = True

    @model_validator(mode="after")
    def _check_medium_is_disabled(self) -> "BitChannelSettings":
        if self.slots:
            raise ValueError(
                f"method.slots must be 0, got {self.slots}: this method already has a "
                "communication channel. For a medium, use another value method, such "
                "as iql"
            )
        return self


class RialSettings(BitChannelSettings):
    """Settings of RIAL."""

    bits: Annotated[PositiveInt, Field(le=MAX_RIAL_BITS)] = 2
    """Bits per message. Each of the 2^bits messages has a Q-value."""


class DialSettings(BitChannelSettings):
    """Settings of DIAL."""

    bits: Width = 8
    """Bits per message."""
    message_noise: NonNegativeFloat = 2.0
    """Standard deviation σ of the noise added to message logits in training, which
    drives messages towards binary values."""
