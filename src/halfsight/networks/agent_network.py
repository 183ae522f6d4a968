"""The interface of an agent network."""

import abc
from typing import ClassVar

import equinox as eqx
from jaxtyping import Array, Float, Int

from halfsight.core.types import Blocks, Carry, Spec


class AgentNetwork(eqx.Module):
    """The base class of agent networks. Pass a subclass as `--method.network`.

    It is constructed as `CLASS(spec, output_size, key, **options)`, from a `Spec`, the
    size of its outputs and a random key. Its keyword arguments are the settings
    `method.network_options`. All agents share its weights, and each of its arrays is
    trained.

    `spec.obs_size` includes anything that the method appends to the observation, such
    as messages or, for a teacher, the state.
    """

    positional_parameters: ClassVar[tuple[str, ...]] = ("spec", "output_size", "key")

    @classmethod
    def get_shared_blocks(cls, spec: Spec) -> Blocks:
        """Return the blocks of the observation whose items share their statistics.

        By default there are none, and each feature is standardised separately. Within a
        block, such as one of `spec.sets`, a feature is only divided by its root mean
        square over all items. Items stay interchangeable, and absent ones stay zeros.
        """
        return ()

    def initial_carry(self) -> Carry:
        """Return one agent's recurrent state at the start of an episode.

        It is any pytree of arrays, and None by default. It may depend on the shapes of
        the parameters, but not on their values.
        """
        return None

    @abc.abstractmethod
    def __call__(
        self,
        obs: Float[Array, " feature"],
        last_action: Int[Array, ""],
        agent_index: Int[Array, ""],
        carry: Carry,
    ) -> tuple[Float[Array, " output"], Float[Array, " width"], Carry]:
        """Run one step of one agent. The library batches, unrolls and resets it.

        Args:
            obs: The normalised observation, [spec.obs_size].
            last_action: The agent's previous action, or -1 on an episode's first step.
                Any continuous action is 0.
            agent_index: The agent's index, or 0 for all if `spec.anonymous` is true.
            carry: The recurrent state from the previous step.

        Returns:
            The outputs [output_size], which are Q-values, logits or a value; a vector
            of features, which auxiliary losses and some methods read; and the next
            carry, with the shapes and dtypes of `carry`.
        """
