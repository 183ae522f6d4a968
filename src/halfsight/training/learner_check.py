"""Checks a learner and its plug-ins, by training for a few updates."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, PRNGKeyArray

from halfsight.core.learner import Learner, LearnerState
from halfsight.core.task import Task
from halfsight.core.types import Spec
from halfsight.errors import TrainingError, UsageError
from halfsight.methods.base_settings import MethodSettings
from halfsight.methods.optimisers.optimiser import TrainState
from halfsight.networks.mixers import Mixer, MixerContext
from halfsight.networks.plugin_module import PluginModule
from halfsight.training import devices
from halfsight.training.evaluator import Evaluator
from halfsight.training.trainer import Trainer

# More than one, since a layer initialised to zero blocks the first gradient.
_UPDATE_COUNT = 8
_MIXER_SAMPLE_COUNT = 256
# Standard deviations of the noise that simulates the training of a mixer's parameters.
_MIXER_NOISE_SCALES = (0.0, 0.1, 1.0)
_MIXER_TOLERANCE = 1e-4


def check_learner(
    task: Task, learner: Learner, settings: MethodSettings, learner_name: str | None
) -> dict[str, str]:
    """Train briefly, and check that the plug-ins' parameters all get finite gradients.

    Args:
        task: The task to train on.
        learner: The method, built for `task` with `settings`.
        settings: The method's settings.
        learner_name: The class name of a custom method, or None for a built-in one.

    Returns:
        A description of each plug-in's result, by role.

    Raises:
        UsageError: If a plug-in fails, returns the wrong shape, gives a NaN, has a
            parameter that no gradient reaches, or is a mixer that is not monotone.
    """
    initial, trained = _train_briefly(task, learner, settings, learner_name)
    results = {}
    parts = (_iterate_parts(state, learner_name) for state in (initial, trained))
    for (role, name, before), (_, _, after) in zip(*parts, strict=True):
        _check_parameters_changed(name, before, after)
        count = sum(leaf.size for leaf in jax.tree.leaves(after))
        description = f"{count:,} parameters, all with finite gradients"
        if isinstance(after, PluginModule) and issubclass(after.factory.cls, Mixer):
            _check_monotone(after, task.spec)
            description += "; monotone"
        results.setdefault(role, []).append(f"{name}: {description}")
    return {role.replace("_", " "): "\n".join(lines) for role, lines in results.items()}


def _train_briefly(
    task: Task, learner: Learner, settings: MethodSettings, learner_name: str | None
) -> tuple[LearnerState, LearnerState]:
    rollout_steps = settings.envs * settings.get_sequence_length(task.spec.limit)
    steps = max(_UPDATE_COUNT * settings.update_every, 2 * rollout_steps)
    changes: dict[str, Any] = {"quick_start": True}
    if not settings.is_on_policy:
        changes["replay"] = min(settings.replay, 2 * steps)
    mesh = devices.make_mesh(devices.configure_devices()[:1])
    trainer = Trainer(task, learner, settings.model_copy(update=changes), mesh)
    with contextlib.closing(trainer):
        state = trainer.init(0)
        initial = jax.tree.map(np.array, state.learner_state)
        try:
            trained = trainer.advance(state, steps).learner_state
        except TrainingError as error:
            references = (learner_name, *settings.get_plugin_references().values())
            raise UsageError(
                f"{error}\nWith {', '.join(filter(None, references))}. A norm, square "
                "root or logarithm of 0 has no finite gradient, and a dead agent's "
                "observation can be all zeros."
            ) from None
    with contextlib.closing(Evaluator(task, 1, mesh)) as evaluator:
        evaluator.evaluate([learner.get_controller(trained)], 0)
    return initial, trained


def _iterate_parts(
    learner_state: LearnerState, learner_name: str | None
) -> Iterator[tuple[str, str, Any]]:
    """Yield the role, name and parameters of each trained part that a user wrote."""
    for path, train_state in _find_instances(learner_state, TrainState):
        if learner_name is not None:
            yield "method", f"{learner_name}'s learner_state{path}", train_state.online
        for _, module in _find_instances(train_state.online, PluginModule):
            yield module.factory.role, module.factory.class_name, module


def _find_instances(tree: Any, cls: type) -> list[tuple[str, Any]]:
    nodes = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, cls))
    return [(jax.tree_util.keystr(path), x) for path, x in nodes if isinstance(x, cls)]


def _check_parameters_changed(name: str, before: Any, after: Any) -> None:
    pairs = zip(jax.tree.leaves_with_path(before), jax.tree.leaves(after), strict=True)
    unchanged = [
        jax.tree_util.keystr(path).lstrip(".")
        for (path, old), new in pairs
        if old.size and np.array_equal(old, new)
    ]
    if unchanged:
        raise UsageError(
            f"No gradient reaches these parameters of {name}: {', '.join(unchanged)}.\n"
            "They are unused on this task, or lie behind an argmax, a comparison or "
            "stop_gradient. Store a constant as a tuple, not as an array."
        )


def _check_monotone(mixer: PluginModule, spec: Spec) -> None:
    """Check ∂Q_tot/∂q ≥ 0 on random inputs, with the parameters perturbed too."""

    def sample_derivatives(scale: Array, key: PRNGKeyArray) -> Float[Array, " agent"]:
        leaves, treedef = jax.tree.flatten(mixer)
        keys = iter(jax.random.split(key, len(leaves) + 5))

        def sample(*shape: int) -> Array:
            return jax.random.normal(next(keys), shape)

        noisy_mixer = treedef.unflatten(x + scale * sample(*x.shape) for x in leaves)
        q = sample(spec.agents)
        context = MixerContext(
            sample(spec.state_size),
            sample(spec.agents, spec.obs_size),
            jax.random.randint(next(keys), q.shape, 0, spec.actions),
            q + jnp.abs(sample(spec.agents)),
        )
        return jax.jacobian(lambda q: noisy_mixer(q, context).reshape(-1))(q).min(0)

    keys = jax.random.split(jax.random.key(0), _MIXER_SAMPLE_COUNT)
    sample_batch = jax.jit(jax.vmap(sample_derivatives, (None, 0)))
    for scale in _MIXER_NOISE_SCALES:
        derivatives = np.asarray(sample_batch(jnp.float32(scale), keys)).min(0)
        if derivatives.min() < -_MIXER_TOLERANCE:
            condition = "after its parameters were perturbed" if scale else "as it is"
            raise UsageError(
                f"{mixer.format_method()} is not monotone: its derivative by "
                f"q[{derivatives.argmin()}] was {derivatives.min():.3g}, {condition}.\n"
                "Greedy agents then do not maximise the joint value. Constrain its "
                "weights on q to be non-negative, with abs or softplus."
            )
