"""The interface of the policy that a custom method returns."""

import abc

import equinox as eqx
from jaxtyping import Array, Bool, Float, Num

from halfsight.core.types import Carry


class TeamPolicy(eqx.Module):
    """The base class of the policies that `Learner.get_controller` returns.

    It is what is evaluated, saved and exported. Every leaf must be an array.
    """

    def initial_carry(self) -> Carry:
        """Return the recurrent state at the start of an episode; None by default."""
        return None

    @abc.abstractmethod
    def __call__(
        self,
        obs: Float[Array, "agent feature"],
        legal: Bool[Array, "agent action"],
        carry: Carry,
    ) -> tuple[Num[Array, " agent ..."], Carry]:
        """Select every agent's action in one environment, without exploration.

        Args:
            obs: The observations, which are not normalised, [agent, feature].
            legal: The action mask, [agent, action].
            carry: The recurrent state from the previous step.

        Returns:
            The actions, int32 [agent] or float32 [agent, action], and the next carry.
        """
