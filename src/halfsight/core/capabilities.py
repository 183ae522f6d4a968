"""Optional capabilities of a task, each declared by implementing a method."""

from typing import Any, Protocol, runtime_checkable

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from halfsight.core.types import Controller, EnvState, View


@runtime_checkable
class SupportsIntrinsicReward(Protocol):
    def intrinsic_reward(
        self, view: View, medium: Float[Array, "agent message_features"]
    ) -> Float[Array, " agent"]:
        """Return each agent's reward for `view`, taking its messages to be true.

        Row i of `medium` holds the observations that agent i received, concatenated.
        They may be several steps old.
        """
        ...


@runtime_checkable
class SupportsOracleRoute(Protocol):
    def oracle_route(
        self, obs: Float[Array, "agent feature"]
    ) -> Int[Array, "agent *message"]:
        """Return the index of each agent's correct sender, or senders."""
        ...


@runtime_checkable
class SupportsExactReturn(Protocol):
    def exact_return(self, controller: Controller | None) -> float | None:
        """Return the expected return of `controller` or, for None, of random actions.

        It is None if there are too many histories to enumerate.
        """
        ...


@runtime_checkable
class SupportsDraw(Protocol):
    def draw(
        self,
        before: EnvState,
        env_state: EnvState,
        links: Bool[np.ndarray, "receiver sender"],
    ) -> Any:
        """Render `env_state` as an image, a pixel array or text, or return None.

        `before` is the previous state, and `links` marks the messages delivered.
        """
        ...
