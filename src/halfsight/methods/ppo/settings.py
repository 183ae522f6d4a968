"""Settings of IPPO, MAPPO and CommNet."""

from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from pydantic import Field

from halfsight.methods.base_settings import (
    NonNegativeFloat,
    OnPolicySettings,
    Width,
    estimate_network_flops,
)
from halfsight.methods.component_settings import ComponentSettings
from halfsight.methods.plugin_roles import (
    NetworkName,
    Options,
)
from halfsight.networks.communication.limits import MAX_EXCHANGES
from halfsight.networks.registry import DENSE
from halfsight.utils.settings import TRACED, Fraction, PositiveFloat, PositiveInt

if TYPE_CHECKING:
    from halfsight.core.types import Spec


class PpoSettings(ComponentSettings, OnPolicySettings):
    """Settings of IPPO and MAPPO. `learning_rate` applies to the actor."""

    recurrent: bool = True
    """Use a GRU in the agent network. Without it, an agent's only history is its last
    action."""
    critic: Literal["local", "central"] = "central"
    """Critic input: the agent's history (local, as in IPPO), or its observation and
    the state (central, as in MAPPO)."""
    critic_network: NetworkName = DENSE
    """The critic's network. See `network`."""
    critic_network_options: Options = Field(default_factory=dict)
    """Keyword arguments of a custom critic network."""
    critic_width: Width = 64
    """Hidden size of the critic."""
    central_critic_recurrent: bool = False
    """Use a GRU in a central critic, which it needs if the state is not Markov."""
    critic_learning_rate: Annotated[PositiveFloat, TRACED] = 2e-3
    """Initial learning rate of the critic."""
    gae_lambda: Annotated[Fraction, TRACED] = 0.9
    """λ of generalised advantage estimation (GAE)."""
    clip: Annotated[PositiveFloat, TRACED] = 0.2
    """PPO's ε: the probability ratio is clipped to [1 - ε, 1 + ε]."""
    value_clip: Annotated[NonNegativeFloat, TRACED] = 0.0
    """Clipping range of the value update, in standard deviations of the return; 0
    disables value clipping."""
    entropy_weight: Annotated[NonNegativeFloat, TRACED] = 0.01
    """Coefficient of the entropy bonus."""

    @property
    def needs_state(self) -> bool:
        return self.critic == "central" or self.has_auxiliary_loss

    def estimate_flops(self, spec: "Spec") -> tuple[int, int]:
        actor_flops = estimate_network_flops(spec, self.width, recurrent=self.recurrent)
        step_count = self.batch * (self.get_sequence_length(spec.limit) + 1)
        return actor_flops, step_count * self._estimate_loss_flops(spec, actor_flops)

    def _estimate_loss_flops(self, spec: "Spec", actor_flops: int) -> int:
        """Estimate an update's operations per step: a gradient for each network."""
        critic_flops = estimate_network_flops(
            spec, self.critic_width, recurrent=self.critic == "local"
        )
        return 3 * (actor_flops + critic_flops)


class CommNetSettings(PpoSettings):
    """Settings of CommNet."""

    has_builtin_channel: ClassVar[bool] = True

    exchanges: Annotated[PositiveInt, Field(le=MAX_EXCHANGES)] = 2
    """Communication rounds per environment step."""
    silent: bool = False
    """Disable communication but keep the same networks, as an ablation."""
