"""Converts the tensors of a format 1 file to those of the current format.

It walks the expected pytree, so the fields of a user's own classes are never renamed.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import jax
import numpy as np

from halfsight.core.types import View
from halfsight.methods.optimisers.optimiser import TrainState
from halfsight.methods.optimisers.soap import Side, SoapState
from halfsight.methods.ppo.state import PpoCarry
from halfsight.networks.normalisation import RELATIVE_STD_FLOOR, Normaliser
from halfsight.storage.migrations.fields import FORMAT_1_FIELDS
from halfsight.storage.optimiser_state import split_by_parameter
from halfsight.storage.tensors import Arrays, flatten_by_key, format_key
from halfsight.training.rollout import CollectorState


class _Node(NamedTuple):
    """A node or leaf of the expected pytree, with its key prefix in both formats."""

    value: Any
    prefix: str
    old_prefix: str


def migrate_tensors(shapes: Any, old_arrays: Mapping[str, np.ndarray]) -> Arrays:
    """Return the format 1 `old_arrays` of the pytree `shapes` under their current keys.

    Tensors that are missing or unexpected are left for `tensors.fill` to report.
    """
    unused, arrays = dict(old_arrays), {}
    nodes = list(_walk(_Node(shapes, "", "")))
    for node in nodes:
        if isinstance(node.value, TrainState):
            arrays |= _migrate_optimiser_state(node, unused)
    for _, prefix, old_prefix in nodes:
        if old_prefix[:-1] in unused:
            arrays[prefix[:-1]] = unused.pop(old_prefix[:-1])
    for value, prefix, old_prefix in nodes:
        if isinstance(value, Normaliser):
            arrays |= _migrate_normaliser(value, prefix, arrays)
        elif isinstance(value, CollectorState):
            arrays |= _restart_incomplete_episodes(value, prefix, arrays)
        elif isinstance(value, PpoCarry):
            # The carry of ELP-PPO's built-in guide is empty, and was not stored.
            arrays |= _make_zeros(f"{prefix}guide", value.guide)
        elif isinstance(value, View) and value.state is None:
            # Replay held the state even for methods that never read it.
            unused.pop(f"{old_prefix}state", None)
    return arrays | {f"{key} (format 1)": array for key, array in unused.items()}


def _walk(node: _Node) -> Iterator[_Node]:
    """Yield `node` and its descendants, in format 1's leaf order."""
    yield node
    cls = type(node.value)
    fields = FORMAT_1_FIELDS.get(f"{cls.__module__}.{cls.__name__}", {})
    flattened = jax.tree.leaves_with_path(node.value, lambda x: x is not node.value)
    children = {format_key(path): child for path, child in flattened if path}
    for name in {**fields, **children}:
        if children.get(name) is not None:
            old_prefix = f"{node.old_prefix}{fields.get(name, name)}."
            yield from _walk(_Node(children[name], f"{node.prefix}{name}.", old_prefix))


def _migrate_optimiser_state(node: _Node, unused: Arrays) -> Arrays:
    """Take one optimiser's tensors out of `unused`, and key them by parameter name."""
    parameters = {
        prefix[:-1]: value
        for value, prefix, _ in _walk(_Node(node.value.online, "", ""))
        if hasattr(value, "shape")
    }
    # The optimiser is the second transformation of a chain, after clipping.
    prefix, old_prefix = f"{node.prefix}opt_state.1.", f"{node.old_prefix}moments.1."
    arrays = {}
    if not isinstance(state := node.value.opt_state[1], SoapState):
        size = sum(math.prod(leaf.shape) for leaf in parameters.values())
        for moment in ("mu", "nu"):
            if np.shape(unused.get(old_prefix + moment, ())) == (size,):
                parts = split_by_parameter(unused.pop(old_prefix + moment), parameters)
                arrays |= flatten_by_key({prefix + moment: parts})
        return arrays
    sides = dict(zip(flatten_by_key(node.value.online), state.sides, strict=True))
    for index, key in enumerate(parameters):
        # SOAP skipped matrices whose names did not end in "weight". Adam's stored
        # moments for them are already in the identity basis.
        initial = {axis: Side.init(x.basis.shape) for axis, x in sides[key].items()}
        arrays |= flatten_by_key({f"{prefix}sides.{key}": jax.device_get(initial)})
        suffixes = [("adam.mu", ""), ("adam.nu", "")]
        suffixes += [("sides", f".{suffix}") for suffix in flatten_by_key(initial)]
        for field, suffix in suffixes:
            if (old_key := f"{old_prefix}{field}.{index}{suffix}") in unused:
                arrays[f"{prefix}{field}.{key}{suffix}"] = unused.pop(old_key)
    return arrays


def _migrate_normaliser(normaliser: Normaliser, prefix: str, arrays: Arrays) -> Arrays:
    mean, variance = (arrays.get(prefix + field) for field in ("mean", "variance"))
    if mean is None or variance is None or mean.shape != variance.shape:
        return {}
    # The floor was added to the standard deviation, and is now its minimum. Networks
    # were trained on that scale, so it moves into the variance.
    std = np.sqrt(variance) + RELATIVE_STD_FLOOR * np.abs(mean)
    residuals = _make_zeros(f"{prefix}residuals", normaliser.residuals)
    return residuals | {f"{prefix}variance": std**2}


def _restart_incomplete_episodes(
    state: CollectorState, prefix: str, arrays: Arrays
) -> Arrays:
    """SMAX stored no observations, which a wrapper that changes them now needs."""
    observations = getattr(state.env_states, "obs", None)
    zeros = _make_zeros(f"{prefix}env_states.obs", observations)
    if zeros.keys() <= arrays.keys():
        return {}
    mask = np.ones(state.awaiting_final_obs.shape, bool)
    return zeros | {f"{prefix}awaiting_final_obs": mask}


def _make_zeros(key: str, shapes: Any) -> Arrays:
    leaves = flatten_by_key({key: shapes})
    return {key: np.zeros(leaf.shape, leaf.dtype) for key, leaf in leaves.items()}
