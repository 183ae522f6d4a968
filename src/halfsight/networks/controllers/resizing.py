"""Moves a trained controller to a task with other numbers of agents and entities."""

import dataclasses

import equinox as eqx
import jax

from halfsight.core.types import Spec
from halfsight.networks.controllers.base import NetworkPolicyConfig, PolicyController
from halfsight.networks.user_code import UserCode


def resize_controller(
    controller: PolicyController, spec: Spec, user_code: UserCode
) -> PolicyController | None:
    """Return a controller for `spec` that has the weights of `controller`.

    Returns:
        None, unless the two specs differ only in their counts of agents and entities,
        and neither the weights nor the input statistics depend on those.
    """
    config, source = controller.to_config(), controller.spec
    if (
        not isinstance(config, NetworkPolicyConfig)
        or not source.sets
        or config.shared_blocks != source.sets
        or source.obs_offsets
        or _describe_layout(source) != _describe_layout(spec)
    ):
        return None
    spec = dataclasses.replace(spec, obs_offsets=(), state_offsets=())
    config = config.model_copy(update={"spec": spec, "shared_blocks": spec.sets})
    shapes, structure = jax.tree.flatten(
        jax.eval_shape(lambda: config.build(user_code))
    )
    weights = jax.tree.leaves(
        eqx.tree_at(
            lambda x: x.normaliser,
            controller,
            replace_fn=lambda normaliser: normaliser.pool_blocks(spec.sets),
        )
    )
    if [x.shape for x in weights] != [x.shape for x in shapes]:
        return None
    return structure.unflatten(weights)


def _describe_layout(spec: Spec) -> tuple[object, ...]:
    """Return the layout of observations and actions, without any count of entities."""
    sets, end = [], 0
    for start, count, size in spec.sets:
        sets.append((start - end, size))
        end = start + count * size
    starts = [start for start, _, _ in spec.sets]
    target_sets = [starts.index(x) if x in starts else x for _, x, _, _ in spec.targets]
    return sets, spec.obs_size - end, target_sets, spec.bounds
