"""Adam or SOAP on a batch that is sharded over devices, with a target network."""

from collections.abc import Callable
from typing import Any, Generic, NamedTuple, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, Scalar

from halfsight.core.learner import AllReduce, Losses
from halfsight.methods.base_settings import MethodSettings
from halfsight.methods.optimisers.soap import scale_by_soap

Params = TypeVar("Params")


def interpolate_linearly(
    start: Any, end: Any, duration: Any, step: Int[Array, ""]
) -> Scalar:
    """Interpolate linearly from `start` to `end` over `duration` steps, then hold."""
    remaining = jnp.maximum(duration - step, 0).astype(float)
    return end + (start - end) * remaining / jnp.maximum(duration, 1).astype(float)


def get_annealing_factor(settings: MethodSettings, step: Int[Array, ""]) -> Scalar:
    """Return the learning-rate multiplier at environment step `step`."""
    return interpolate_linearly(1.0, settings.anneal_to, settings.anneal_steps, step)


class TrainState(eqx.Module, Generic[Params]):
    """A network, its target network if it has one, and its optimiser state."""

    online: Params
    target: Params
    opt_state: Any
    updates: Int[Array, ""]


class LossTerms(NamedTuple):
    """A loss with an optional auxiliary term, which is logged separately."""

    main: Float[Array, "..."]
    auxiliary: Float[Array, "..."] | None
    """Its axes are the leading axes of `main`."""


class Optimiser:
    """Adam or SOAP, with gradient clipping, annealing and a target network.

    Args:
        name: The prefix of the logged keys, NAME_loss and NAME_grad_norm.
        learning_rate: The initial learning rate.
        settings: The method's settings, which select the rest.
        auxiliary_weight: If not None, the coefficient of an auxiliary loss.

    Attributes:
        losses: The keys of the losses that `step` returns.
    """

    def __init__(
        self,
        name: str,
        learning_rate: float | Scalar,
        settings: MethodSettings,
        auxiliary_weight: float | Scalar | None = None,
    ) -> None:
        self.losses = (f"{name}_loss", f"{name}_grad_norm")
        if auxiliary_weight is not None:
            self.losses += (f"{name}_auxiliary_loss",)
        self._auxiliary_weight = 0.0 if auxiliary_weight is None else auxiliary_weight
        self._learning_rate = learning_rate
        self._settings = settings
        clip = optax.clip_by_global_norm(settings.max_grad_norm)
        if settings.optimiser == "soap":
            self._optimiser = optax.chain(clip, scale_by_soap())
        else:
            # On one flat vector, the update compiles to only a few kernels.
            self._optimiser = optax.flatten(optax.chain(clip, optax.scale_by_adam()))

    def init(self, params: Any, *, target: bool = True) -> TrainState[Any]:
        """Return the training state of `params`, a pytree of float32 arrays.

        Its `online` field holds them. For an off-policy method, `target` holds a copy
        that each step moves towards them, unless `target` is false.
        """
        opt_state = self._optimiser.init(params)
        # On-policy learning is stable without a target network.
        target = target and not self._settings.is_on_policy
        return TrainState(params, params if target else None, opt_state, jnp.int32(0))

    def step(
        self,
        loss_fn: Callable[[Any], tuple[Float[Array, "*step"] | LossTerms, Any]],
        mask: Bool[Array, "*step"],
        train_state: TrainState[Any],
        all_reduce_sum: AllReduce,
    ) -> tuple[TrainState[Any], Losses, Any]:
        """Take a gradient step on the mean loss where `mask` is true, on all devices.

        Args:
            loss_fn: Maps the parameters to a loss for each element of `mask`, and any
                other value.
            mask: The elements of the batch that count.
            train_state: The result of `init`, or of the previous step.
            all_reduce_sum: Sums a pytree over the devices.

        Returns:
            The next training state, the values of `losses` by name, and `loss_fn`'s
            other value.
        """

        def sum_masked(losses: Array) -> Scalar:
            losses = losses.reshape(*losses.shape, *[1] * (mask.ndim - losses.ndim))
            return jnp.where(mask, losses, 0.0).sum()

        def compute_loss_sum(params: Any) -> tuple[Scalar, tuple[list[Scalar], Any]]:
            losses, aux = loss_fn(params)
            terms = losses if isinstance(losses, LossTerms) else (losses,)
            total, *others = sums = [sum_masked(x) for x in terms if x is not None]
            for auxiliary_sum in others:
                total += auxiliary_sum * self._auxiliary_weight
            return total, (sums, aux)

        grads, (sums, aux) = jax.grad(compute_loss_sum, has_aux=True)(
            train_state.online
        )
        gradient, unravel = ravel_pytree(grads)
        sums, gradient, count = all_reduce_sum((sums, gradient, mask.sum(dtype=float)))
        count = jnp.maximum(count, 1)
        gradient /= count
        # Adam raises a float to an integer's power, which strict promotion forbids.
        with jax.numpy_dtype_promotion("standard"):
            direction, opt_state = self._optimiser.update(
                unravel(gradient), train_state.opt_state
            )
        rate = self._get_learning_rate(train_state.updates)
        online = jax.tree.map(
            lambda x, dx: x - rate * dx, train_state.online, direction
        )
        updates = train_state.updates + 1
        target = self._update_target(online, train_state.target, updates)
        loss, *auxiliary_losses = (total / count for total in sums)
        values = (loss, jnp.linalg.norm(gradient), *auxiliary_losses)
        metrics = zip(self.losses, values, strict=True)
        return TrainState(online, target, opt_state, updates), dict(metrics), aux

    def _get_learning_rate(self, updates: Int[Array, ""]) -> Scalar:
        step = updates * self._settings.update_every
        return self._learning_rate * get_annealing_factor(self._settings, step)

    def _update_target(self, online: Any, target: Any, updates: Int[Array, ""]) -> Any:
        if target is None:
            return None
        settings: Any = self._settings
        rate = jnp.where(updates % settings.target_period == 0, settings.target_rate, 0)
        return optax.incremental_update(online, target, rate)
