"""Auxiliary losses, which train an agent network's features beside its main loss."""

import abc
from typing import ClassVar, NamedTuple

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Num, PRNGKeyArray

from halfsight.core.learner import Transitions
from halfsight.core.types import Spec, View
from halfsight.networks.plugin_module import PluginModule, make_float_shape
from halfsight.utils.plugin_errors import check_arrays
from halfsight.utils.plugins import PluginFactory
from halfsight.utils.trees import batch_apply, tree_index, tree_where


class AuxiliaryContext(NamedTuple):
    """One transition of one environment. Observations and states are normalised."""

    obs: Float[Array, "*batch agent feature"]
    """Each agent's observation."""
    state: Float[Array, "*batch state"]
    """The global state."""
    legal: Bool[Array, "*batch agent action"]
    """The action mask."""
    alive: Bool[Array, "*batch agent"]
    """Which agents are present."""
    outputs: Float[Array, "*batch agent output"]
    """The network's Q-values or logits."""
    actions: Num[Array, "..."]
    """The actions that were taken, [agent] or continuous [agent, action]."""
    reward: Float[Array, "*batch"]
    """The team's reward. With `scale_rewards`, Q-learning methods have scaled it."""
    terminated: Bool[Array, "*batch"]
    """Whether the episode ended in a terminal state."""
    next_obs: Float[Array, "*batch agent feature"]
    """The next observations, or zeros if `terminated` is true."""
    next_state: Float[Array, "*batch state"]
    """The next state, or zeros if `terminated` is true."""


class AuxiliaryLoss(eqx.Module):
    """The base class of auxiliary losses. Pass a subclass as `--method.auxiliary-loss`.

    It is constructed as `CLASS(spec, feature_size, key, **options)`, from the task's
    `Spec`, the size of the agent network's features and a random key. Its keyword
    arguments are the settings `method.auxiliary_loss_options`. Its arrays are trained
    with the network, and are not part of the saved policy.
    """

    positional_parameters: ClassVar[tuple[str, ...]] = ("spec", "feature_size", "key")

    @abc.abstractmethod
    def __call__(
        self, features: Float[Array, "agent width"], context: AuxiliaryContext
    ) -> Float[Array, "*value"]:
        """Return the loss of one transition of one environment.

        It is multiplied by `method.auxiliary_weight`, and added to the network's loss.

        Args:
            features: Each agent's features, [agent, feature_size].
            context: The transition.

        Returns:
            A scalar, or one value for each agent, [agent], which is averaged over the
            agents that are present.
        """


class PluginAuxiliaryLoss(eqx.Module):
    """Applies a user's `AuxiliaryLoss` to a batch of sequences."""

    loss: PluginModule

    def __init__(
        self, factory: PluginFactory, spec: Spec, feature_size: int, key: PRNGKeyArray
    ) -> None:
        self.loss = PluginModule.create(factory, spec, feature_size, key=key)

    def __call__(
        self,
        features: Float[Array, "time batch agent width"],
        outputs: Float[Array, "time batch agent output"],
        view: View,
        transitions: Transitions,
    ) -> Float[Array, "time batch"]:
        """Return each transition's loss. `view` has one more time step."""
        # The view after a termination belongs to the next episode.
        next_inputs = [
            tree_where(transitions.terminated, jnp.zeros(()), x[1:])
            for x in (view.obs, view.state)
        ]
        context = AuxiliaryContext(
            *tree_index(view, slice(None, -1)),
            outputs,
            transitions.actions,
            transitions.reward,
            transitions.terminated,
            *next_inputs,
        )
        if transitions.alive is not None:
            context = context._replace(alive=transitions.alive)
        return batch_apply(self._compute_loss, features.shape[:2])(features, context)

    def _compute_loss(
        self, features: Float[Array, "agent width"], context: AuxiliaryContext
    ) -> Float[Array, ""]:
        loss, alive = self.loss(features, context), context.alive
        shapes = (make_float_shape(), make_float_shape(len(alive)))
        check_arrays(self.loss.format_method(), "the loss", loss, *shapes)
        if loss.ndim == 0:
            return loss
        return jnp.where(alive, loss, 0.0).sum() / jnp.maximum(
            alive.sum(dtype=float), 1
        )
