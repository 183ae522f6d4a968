"""`needs_state` against the data dependencies of each learner's traced program."""

import jax
import jax.numpy as jnp
import pytest
from jax.interpreters.partial_eval import dce_jaxpr
from toys import EXAMPLES, KEY, Clock, FixedSampler, identity_all_reduce, make_learner

import halfsight as hs
from halfsight.core.learner import SequenceBatch
from halfsight.methods.registry import METHODS
from halfsight.training.rollout import collect_rollout, init_collector
from halfsight.utils.trees import tree_index

TEACHER_WITHOUT_STATE = {"teacher_sees_state": False}
ROUTE_CRITIC_WITHOUT_STATE = {"route_critic_sees_state": False}
VARIANTS = [
    ("vdn", {"mixer": f"{__file__}:StateBiasMixer"}),
    *(
        (method, {"auxiliary_loss": f"{EXAMPLES}/predict_state.py:PredictState"})
        for method in ("iql", "ippo", "ddpg")
    ),
    (
        "elp",
        {
            "mixer": "vdn",
            "teacher_auxiliary_loss": f"{EXAMPLES}/predict_state.py:PredictState",
            **TEACHER_WITHOUT_STATE,
        },
    ),
    ("qmix", {"mixer": "vdn", "slots": 1}),
    ("dial", {"mixer": "qmix"}),
    ("elp", TEACHER_WITHOUT_STATE),
    ("elp", {"mixer": "vdn"}),
    ("elp", {"mixer": "vdn", **TEACHER_WITHOUT_STATE}),
    ("elp-plus", {"mixer": "vdn", **TEACHER_WITHOUT_STATE}),
    ("elp-ppo", {"critic": "local"}),
    ("commnet", {"critic": "local"}),
    ("maddpg-m", ROUTE_CRITIC_WITHOUT_STATE),
    ("maddpg-m", {"intrinsic": False}),
    ("maddpg-m", {"intrinsic": False, **ROUTE_CRITIC_WITHOUT_STATE}),
]


class StateBiasMixer(hs.Mixer):
    def __init__(self, spec, key):
        pass

    def __call__(self, q, context):
        return q.sum() + context.state[0]


class PrefixSampler(FixedSampler):
    """A sampler whose windows are prefixes of its sequences."""

    def windows(self, span, starts, thinning=1):
        view, transitions, _ = self.sequences()
        return SequenceBatch(
            tree_index(view, slice(span + 1)),
            tree_index(transitions, slice(span)),
            None,
        )


class RoutedClock(Clock):
    def intrinsic_reward(self, view, medium):
        return view.state - medium[:, 0]

    def oracle_route(self, obs):
        return jnp.zeros(2, int)


@pytest.mark.parametrize(
    ("method", "settings"), [*((method, {}) for method in METHODS), *VARIANTS]
)
def test_needs_state_matches_state_dependency_of_update_and_acting(method, settings):
    task = RoutedClock()
    learner = make_learner(method, task, **settings)

    def make_inputs():
        learner_state, batch = learner.init(KEY), task.batched(1)
        keys, steps = jax.random.split(KEY, 1), jnp.zeros(5, int)
        collector_state = init_collector(batch, learner, keys)
        _, rollout, _ = collect_rollout(
            batch, learner, learner_state, collector_state, steps, keys
        )
        return learner_state, SequenceBatch(*rollout)

    def update_and_act(state, learner_state, sequences):
        view = sequences.view._replace(state=state)
        sampler = PrefixSampler(sequences._replace(view=view))
        first_view, carry = (
            tree_index(tree_index(view, 0), 0),
            tree_index(sequences.carry, 0),
        )
        return (
            learner.update(learner_state, sampler, identity_all_reduce, KEY),
            learner.select_actions(learner_state, first_view, carry, jnp.int32(0), KEY),
        )

    learner_state, sequences = jax.eval_shape(make_inputs)
    traced = jax.make_jaxpr(update_and_act)(
        sequences.view.state, learner_state, sequences
    )
    _, used_inputs = dce_jaxpr(traced.jaxpr, True)
    assert used_inputs[0] == learner.settings.needs_state
