"""Tiny tasks with known answers, and helpers that run components on them."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from PIL import ImageColor

import halfsight as hs
from halfsight.api.plugins import import_plugins
from halfsight.config.experiment import resolve_experiment
from halfsight.core.learner import SequenceBatch, Transitions
from halfsight.methods.registry import find_method
from halfsight.training import devices
from halfsight.training.evaluator import Evaluator
from halfsight.training.replay import ReplaySampler, add_rollout, init_replay
from halfsight.training.rollout import collect_rollout, init_collector
from halfsight.training.trainer import Trainer
from halfsight.utils.trees import tree_repeat

EXAMPLES = Path(__file__).parents[1] / "examples"
KEY = jax.random.key(0)
SMALL = {"width": 8, "envs": 8, "batch": 8, "chunk": 6, "replay": 480}
# SOAP takes longer to compile, and has tests of its own.
SMALL["optimiser"] = "adam"


def identity_all_reduce(tree):
    """`all_reduce_sum` on a single device."""
    return tree


def bool_array(*values):
    return jnp.array(values, bool)


class Clock(hs.Task):
    """Every agent observes the step index, and the reward is 1 on each step."""

    def __init__(self, limit=3, *, terminates=False, agents=2, bounds=None):
        self.terminates = terminates
        self.spec = hs.Spec(
            agents=agents,
            obs_size=1,
            state_size=1,
            actions=2,
            limit=limit,
            bounds=bounds,
        )

    def start(self, key):
        return jnp.zeros(())

    def advance(self, time, actions, key):
        is_done = time + 1 >= self.spec.limit
        endings = (is_done & self.terminates, is_done & (not self.terminates))
        return time + 1, hs.Outcome(self.reward(time), *endings)

    def reward(self, time):
        return jnp.ones(())

    def observe(self, time):
        agents = self.spec.agents
        legal = jnp.ones((agents, 2), bool)
        return hs.View(jnp.full((agents, 1), time), time[None], legal, legal[:, 0])


class Cue(hs.Task):
    """Each of two agents observes a bit on step 0, and must repeat it last."""

    can_win = True

    def __init__(self, delay=5, offset=0.0, scale=1.0):
        self.delay, self.offset, self.scale = delay, offset, scale
        self.spec = hs.Spec(
            agents=2, obs_size=2, state_size=3, actions=2, limit=delay + 1
        )

    def start(self, key):
        return jax.random.randint(key, 2, 0, 2), jnp.zeros(())

    def advance(self, env_state, actions, key):
        bits, time = env_state
        is_last = time == self.delay
        is_correct = is_last & (actions == bits)
        outcome = hs.Outcome(
            is_correct.sum(dtype=float), is_last, bool_array(0)[0], is_correct.all()
        )
        return (bits, time + 1), outcome

    def observe(self, env_state):
        bits, time = env_state
        signs = 2 * bits.astype(float) - 1
        obs = jnp.stack([jnp.where(time == 0, signs, 0), jnp.full(2, time)], 1)
        obs, state = (
            self.offset + self.scale * x for x in (obs, jnp.append(signs, time))
        )
        return hs.View(obs, state, jnp.ones((2, 2), bool), bool_array(1, 1))


class Gamble(hs.Task):
    """One step. Action 0 gives 1 with probability 0.9 and else -20; 1 gives 0."""

    spec = hs.Spec(agents=1, obs_size=1, state_size=1, actions=2, limit=1)

    def start(self, key):
        return jax.random.bernoulli(key, 0.1)

    def advance(self, is_penalised, actions, key):
        reward = jnp.where(actions[0] == 0, jnp.where(is_penalised, -20.0, 1.0), 0.0)
        return is_penalised, hs.Outcome(reward, *bool_array(1, 0))

    def observe(self, is_penalised):
        state = is_penalised.astype(float)[None]
        return hs.View(jnp.zeros((1, 1)), state, bool_array([1, 1]), bool_array(1))


def make_learner(method, task, **settings):
    plugins = import_plugins(method, {"method": settings})
    fields = find_method(plugins.get("method", method)).settings.model_fields
    defaults = {name: value for name, value in SMALL.items() if name in fields}
    layers = ({"method": defaults}, {"method": settings})
    return resolve_experiment(
        method, "custom/toy", *layers, plugins=plugins
    ).make_learner(task)


def require_devices(count):
    if jax.device_count() < count:
        pytest.skip(f"needs {count} devices")
    return jax.devices()


def make_trainer(method, task, device_count=1, **settings):
    learner = make_learner(method, task, **settings)
    mesh = devices.make_mesh(require_devices(device_count)[:device_count])
    return Trainer(task, learner, learner.settings, mesh)


def trace_programs(method, task, **settings):
    """Trace a run's programs. Compiling them all would take ten times as long."""
    trainer = make_trainer(method, task, **settings)
    state = trainer.get_state_shapes()
    next_state = jax.eval_shape(
        trainer._jitted_train, state, np.int32(1), trainer._get_traced_values()
    )
    assert jax.tree.structure(next_state) == jax.tree.structure(state)
    learner = trainer.learner
    controllers = (
        learner.get_controller(next_state.learner_state),
        *learner.get_reference_controllers(next_state.learner_state).values(),
    )
    episodes = np.zeros(2, np.uint32)
    run_episodes = Evaluator(task, len(episodes), trainer.mesh)._jitted_run_round
    metric_sums = jax.eval_shape(
        run_episodes, controllers, np.int32(0), episodes, episodes
    )
    assert metric_sums["return"].shape == episodes.shape


def init_learner_state(learner):
    return jax.jit(learner.init)(KEY)


def collect_rollouts(task, learner, learner_state, length, count=1, envs=1):
    """Consecutive rollouts of the collector."""
    batch = task.batched(envs)
    collector_state = init_collector(batch, learner, jax.random.split(KEY, envs))
    jitted_collect = jax.jit(lambda *args: collect_rollout(batch, learner, *args))
    all_rollouts = []
    for index in range(count):
        keys = jax.random.split(jax.random.key(index + 1), envs)
        collector_state, rollout, _ = jitted_collect(
            learner_state, collector_state, jnp.zeros(length, int), keys
        )
        all_rollouts.append(rollout)
    return all_rollouts


def to_sequence_batch(rollout):
    return SequenceBatch(*rollout)


def make_sampler(task, all_rollouts, size, slots=None, **sharding):
    replay = init_replay(all_rollouts[0], slots or len(all_rollouts))
    for index, rollout in enumerate(all_rollouts):
        replay = add_rollout(replay, rollout, jnp.int32(index))
    batch = task.batched(all_rollouts[0].transitions.valid.shape[1])
    return ReplaySampler(
        replay, jnp.int32(len(all_rollouts)), batch, size, KEY, **sharding
    )


def make_random_sequences(learner, steps=4, size=3, seed=0):
    """Random sequences in which no episode ends and every action is legal."""
    rng, spec = np.random.default_rng(seed), learner.spec

    def sample_normal(*shape):
        return jnp.asarray(rng.normal(size=shape), float)

    rows, false = (steps + 1, size), jnp.zeros((steps, size), bool)
    legal = jnp.ones((*rows, spec.agents, spec.actions), bool)
    obs, state = (
        sample_normal(*rows, spec.agents, spec.obs_size),
        sample_normal(*rows, spec.state_size),
    )
    actions = jnp.asarray(rng.integers(spec.actions, size=(steps, size, spec.agents)))
    transitions = Transitions(
        actions, sample_normal(steps, size), false, false, ~false, false
    )
    view = hs.View(obs, state, legal, legal[..., 0])
    return SequenceBatch(view, transitions, tree_repeat(learner.reset(), size))


class FixedSampler:
    """A sampler that always gives the same batch."""

    def __init__(self, sequences):
        self._sequences = sequences

    def sequences(self):
        return self._sequences

    def windows(self, span, starts, thinning=1):
        return self._sequences

    def sample_gumbel(self, key, shape):
        return jax.random.gumbel(
            key, (self._sequences.transitions.valid.shape[1], *shape)
        )


@jax.jit(static_argnums=0)
def run_update(learner, learner_state, sequences):
    return learner.update(
        learner_state, FixedSampler(sequences), identity_all_reduce, KEY
    )


def flatten_tree(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def drop_seconds(rows):
    return [{k: v for k, v in row.items() if k != "seconds"} for row in rows]


def count_pixels(image, colour):
    """Return the number of pixels of `colour`."""
    return (np.asarray(image) == ImageColor.getrgb(colour)).all(-1).sum()
