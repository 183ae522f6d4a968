"""The pytrees of the PPO learners."""

from typing import NamedTuple

from jaxtyping import Array, Float, Num

from halfsight.core.types import Carry
from halfsight.methods.optimisers.optimiser import TrainState
from halfsight.networks.agent_state import AgentState
from halfsight.networks.distributions import Distribution
from halfsight.networks.multi_agent import MultiAgentNetwork
from halfsight.networks.normalisation import InputNormalisers, Normaliser


class Actor(NamedTuple):
    """The policy: a network, and the distribution that its outputs parametrise."""

    network: MultiAgentNetwork
    distribution: Distribution


class PpoState(NamedTuple):
    """The learner state of `PpoLearner`."""

    normalisers: InputNormalisers
    return_normaliser: Normaliser
    """Value normalisation: the critic predicts returns standardised by this."""
    actor: TrainState[Actor]
    critic: TrainState[MultiAgentNetwork]
    guide: TrainState[MultiAgentNetwork] | None = None
    """ELP-PPO's state-conditioned policy."""


class PpoCarry(NamedTuple):
    """The recurrent states during collection."""

    actor: AgentState
    critic: AgentState
    guide: Carry = None
    """The carry of the agent network of ELP-PPO's guide."""


class PpoExtras(NamedTuple):
    """What is recorded at collection, in `Transitions.extras`."""

    sample: Num[Array, "..."]
    """The sampled action, before a continuous one is squashed into its bounds."""
    log_prob: Float[Array, "*batch agent"]
    value: Float[Array, "*batch agent"]
    """The critic's value, in units of reward."""
    outputs: Float[Array, "*batch agent action"] | None = None
    """The behaviour policy's logits or means, for ELP-PPO's KL penalty."""
