import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats
from toys import (
    Clock,
    Cue,
    bool_array,
    collect_rollouts,
    flatten_tree,
    init_learner_state,
    make_learner,
    run_update,
    to_sequence_batch,
)

from halfsight.networks.distributions import Categorical, Gaussian

SMALL_WIDTHS = {"critic_width": 8, "guide_width": 8}


def test_kl_divergences_match_closed_forms():
    logits, other_logits = jnp.log(jnp.array([[1.0, 9, 3], [2, 5, 2]]))
    actual = Categorical().compute_kl(logits, other_logits, bool_array(1, 0, 1))
    assert actual == pytest.approx(stats.entropy([1, 3], [2, 2]), rel=1e-5)

    bounds = ((0.0, 1.0),) * 2
    distribution = Gaussian(jnp.log(jnp.array([2.0, 0.5])), Clock(bounds=bounds).spec)
    means = jnp.array([1.0, 1.0]), jnp.array([3.0, 0.0])
    assert distribution.compute_kl(*means, bool_array(1, 1)) == pytest.approx(0.5 + 2)
    gradient = jax.grad(
        lambda distribution: distribution.compute_kl(*means, bool_array(1, 1))
    )(distribution)
    assert not gradient.log_std.any()


def test_guide_and_actor_losses_match_hand_computed_values():
    task = Clock(agents=1)
    weights = {"guide_penalty": 2, "kl_weight": 3, "guide_clip": 1, "entropy_weight": 0}
    learner = make_learner("elp-ppo", task, **SMALL_WIDTHS, **weights)
    learner_state = init_learner_state(learner)
    view, transitions, carry = to_sequence_batch(
        collect_rollouts(task, learner, learner_state, 1)[0]
    )
    behaviour, guide, actor = [0.5, 0.5], [0.8, 0.2], [0.55, 0.45]
    extras = transitions.extras._replace(
        sample=jnp.zeros((1, 1, 1), int),
        log_prob=jnp.log(jnp.full((1, 1, 1), 0.5)),
        outputs=jnp.zeros((1, 1, 1, 2)),
    )
    sequences = to_sequence_batch(
        (view, transitions._replace(extras=extras), carry.actor)
    )

    def set_action_probabilities(probabilities, network, head):
        def fill_leaf(x):
            return (
                jnp.log(jnp.array(probabilities))
                if x is head.bias
                else jnp.zeros_like(x)
            )

        return jax.tree.map(fill_leaf, network)

    advantage = jnp.full((1, 1, 1), 2.0)
    network = set_action_probabilities(
        guide, learner_state.guide.online, learner_state.guide.online.agent.head
    )
    guide_sequences = sequences._replace(carry=carry.actor._replace(hidden=carry.guide))
    loss, guide_logits = learner.compute_guide_loss(
        network, Categorical(), advantage, guide_sequences
    )
    expected = -1.6 * 2 + 2 * stats.entropy(guide, behaviour)
    assert loss.main.item() == pytest.approx(expected, rel=1e-5)

    network = set_action_probabilities(
        actor, learner_state.actor.online, learner_state.actor.online.network.agent.head
    )
    loss = learner.compute_guided_actor_loss(
        network, guide_logits, advantage, sequences
    )
    expected = -1.1 * 2 + 3 * stats.entropy(actor, guide)
    assert loss.main.item() == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("task", [Cue(), Clock(bounds=((0.0, 1.0),) * 2)])
def test_actor_update_matches_mappo_when_kl_weight_is_zero(task):
    def update_actor(method, **settings):
        learner = make_learner(method, task, critic_width=8, **settings)
        learner_state = init_learner_state(learner)
        sequences = to_sequence_batch(
            collect_rollouts(task, learner, learner_state, 6, envs=3)[0]
        )
        return flatten_tree(run_update(learner, learner_state, sequences)[0].actor)

    mappo_actor = update_actor("mappo")
    np.testing.assert_allclose(
        update_actor("elp-ppo", kl_weight=0), mappo_actor, atol=1e-5
    )
    assert np.abs(update_actor("elp-ppo", kl_weight=1) - mappo_actor).max() > 1e-3
