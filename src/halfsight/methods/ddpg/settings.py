"""Settings of the DDPG family."""

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field, model_validator

from halfsight.methods.base_settings import (
    BoundedCount,
    MediumTopology,
    NonNegativeFloat,
    ReplaySettings,
    Slots,
    Width,
    estimate_network_flops,
)
from halfsight.methods.component_settings import ComponentSettings
from halfsight.utils.settings import TRACED, Fraction, NonNegativeInt, PositiveFloat

if TYPE_CHECKING:
    from halfsight.core.types import Spec


class DdpgSettings(ComponentSettings, ReplaySettings):
    """Settings of DDPG and MADDPG. `learning_rate` applies to the critics."""

    critic: Literal["local", "central"] = "local"
    """Critic input: one agent's observation and action (local), or those of all agents
    (central)."""
    pool_critics: bool = False
    """Fit the mean of the local critics to the TD target, instead of each critic
    separately."""
    critic_width: Width = 64
    """Size of the critics' two hidden layers."""
    share_weights: bool = True
    """Parameter sharing: one actor and one critic for all agents, conditioned on a
    one-hot agent ID."""
    actor_learning_rate: Annotated[PositiveFloat, TRACED] = 2e-3
    """Initial learning rate of the actors."""
    scale_rewards: bool = False
    """Divide rewards by a running estimate of their magnitude."""
    set_width: Annotated[NonNegativeInt, Field(le=8192)] = 0
    """Size of the permutation-invariant embedding of each entity set that the task
    declares in `Spec.sets`; 0 disables pooling."""
    logit_penalty: Annotated[NonNegativeFloat, TRACED] = 1e-3
    """Coefficient of the penalty on the actors' mean squared logits, which prevents
    saturation."""
    huber: Annotated[NonNegativeFloat, TRACED] = 0.0
    """Threshold δ of the critics' Huber loss; 0 selects the squared error. It grows as
    the learning rates are annealed."""
    noise: Annotated[NonNegativeFloat, TRACED] = 0.2
    """Scale of the exploration noise, as a fraction of a continuous action's range."""
    noise_chance: Annotated[Fraction, TRACED] = 1.0
    """Probability, per agent and step, of adding a new sample to the Ornstein-Uhlenbeck
    exploration noise."""
    noise_memory: Annotated[Fraction, TRACED] = 0.85
    """Factor by which the Ornstein-Uhlenbeck noise decays each step (1 - θ)."""
    noise_memory_to: Annotated[Fraction, TRACED] = 1.0
    """Final value of `noise_memory`, as a fraction of its initial value. It is annealed
    linearly over `anneal_steps`."""

    @property
    def needs_state(self) -> bool:
        return self.has_auxiliary_loss

    def estimate_flops(self, spec: "Spec") -> tuple[int, int]:
        message_size = spec.obs_size * self._message_count
        joint_obs_size = spec.agents * spec.obs_size if self.critic == "central" else 0
        actor_flops = estimate_network_flops(
            spec, self.width, extra_inputs=message_size
        )
        critic_flops = estimate_network_flops(
            spec, self.critic_width, extra_inputs=message_size + joint_obs_size
        )
        return actor_flops, self.batch * (4 * actor_flops + 6 * critic_flops)

    @property
    def _message_count(self) -> int:
        """Messages per agent that `estimate_flops` counts as network inputs."""
        return 0


class CommunicatingDdpgSettings(DdpgSettings):
    """Settings of the DDPG methods whose actors receive other agents' observations."""

    has_builtin_channel: ClassVar[bool] = True


class MaddpgMSettings(CommunicatingDdpgSettings):
    """Settings of MADDPG-M. The DDPG settings apply to the action policies."""

    slots: Slots = 1
    """Messages per agent: it receives the observations of this many top-ranked
    senders."""
    medium: MediumTopology = "unicast"
    """Topology of the medium: the same senders for all agents (broadcast), or senders
    selected per receiver (unicast)."""
    hold: BoundedCount = 5
    """Communication interval in training: steps between updates of the medium."""
    test_hold: BoundedCount = 1
    """Communication interval at execution."""
    intrinsic: bool = True
    """Train the action policies on the intrinsic reward, not the task's reward."""
    route_critic: Literal["route", "willingness"] = "route"
    """Action input of the communication critic: the selected senders (route), or each
    agent's continuous output, as in the paper (willingness)."""
    route_reward: Literal["sum", "rise"] = "sum"
    """Reward of a communication interval: the sum of its rewards (sum), or the last
    minus the first (rise)."""
    route_critic_sees_state: bool = True
    """Condition the communication critic on the state as well as the observations."""
    route_optimiser: Literal["adam", "soap"] = "adam"
    """`optimiser` for the communication policies and their critic."""
    route_pace: Annotated[PositiveFloat, TRACED] = 1.0
    """Multiplier of both learning rates, for the communication policies and their
    critic."""
    route_thinning: BoundedCount = 4
    """The communication policies' batch size is `batch` divided by this."""
    route_discount: Annotated[Fraction, TRACED] = 0.0
    """Discount factor γ per communication interval, for the communication policies."""
    route_epsilon: Annotated[Fraction, TRACED] = 0.3
    """With `route_critic` set to route, the probability that a receiver is assigned a
    random sender in training."""
    route_logit_penalty: Annotated[NonNegativeFloat, TRACED] = 1e-2
    """`logit_penalty` for the communication policies."""

    @property
    def needs_state(self) -> bool:
        # `Task.intrinsic_reward` receives the whole view, and may read its state.
        return self.intrinsic or self.route_critic_sees_state or super().needs_state

    @property
    def _message_count(self) -> int:
        return self.slots

    @model_validator(mode="after")
    def _check_communication_interval(self) -> "MaddpgMSettings":
        if self.hold > self.chunk and not self.whole_episodes:
            raise ValueError(
                f"method.hold is {self.hold} but method.chunk is {self.chunk}, so no "
                "stored sequence would contain a whole communication interval. Raise "
                "method.chunk"
            )
        if self.hold == 1 and self.route_reward == "rise":
            raise ValueError(
                "method.hold is 1, so method.route_reward rise would always be 0. "
                "Raise method.hold, or use --method.route-reward sum"
            )
        return self
