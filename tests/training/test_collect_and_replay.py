import jax.numpy as jnp
import numpy as np
import pytest
from toys import (
    Clock,
    Cue,
    collect_rollouts,
    flatten_tree,
    init_learner_state,
    make_learner,
    make_sampler,
    to_sequence_batch,
)

import halfsight as hs


def collect_vdn_rollouts(task, length, count=1, envs=1, **settings):
    learner = make_learner("vdn", task, **settings)
    return collect_rollouts(
        task, learner, init_learner_state(learner), length, count, envs
    )


def test_truncation_stores_the_final_observation_before_the_reset():
    class ExpiringAction(Clock):
        def observe(self, time):
            view = super().observe(time)
            return view._replace(legal=view.legal.at[:, 1].set(time < 3))

    view, transitions, _ = collect_vdn_rollouts(ExpiringAction(limit=3), length=6)[0]
    assert view.obs[:, 0, 0, 0].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert view.state[:, 0, 0].tolist() == [0, 1, 2, 3, 0, 1, 2]
    assert view.legal[:, 0, 0, 1].tolist() == [1, 1, 1, 0, 1, 1, 1]
    assert transitions.truncated[:, 0].tolist() == [0, 0, 1, 0, 0, 0]
    assert transitions.valid[:, 0].tolist() == [1, 1, 1, 0, 1, 1]
    assert transitions.reward[:, 0].tolist() == [1, 1, 1, 0, 1, 1]


def test_terminated_episodes_are_packed_with_no_padding():
    view, transitions, _ = collect_vdn_rollouts(
        Clock(limit=3, terminates=True), length=6
    )[0]
    assert view.obs[:, 0, 0, 0].tolist() == [0, 1, 2, 0, 1, 2, 0]
    assert transitions.valid.all()


@pytest.mark.parametrize(("terminates", "episode_length"), [(True, 3), (False, 4)])
def test_hidden_state_and_last_action_reset_with_the_episode(
    terminates, episode_length
):
    task = Clock(limit=3, terminates=terminates)
    carries = [
        rollout.carry
        for rollout in collect_vdn_rollouts(task, length=1, count=episode_length + 1)
    ]
    assert (carries[episode_length - 1].hidden != 0).any()
    assert (carries[episode_length - 1].last_action >= 0).all()
    np.testing.assert_array_equal(
        flatten_tree(carries[episode_length]), flatten_tree(carries[0])
    )


def test_agent_death_does_not_end_the_episode():
    class DyingAgent(Clock):
        def reward(self, time):
            return jnp.where(time == 5, 10.0, 0.0)

        def observe(self, time):
            view = super().observe(time)
            alive = view.alive.at[0].set(time < 2)
            legal = view.legal.at[:, 1].set(alive)
            return hs.View(
                jnp.where(alive[:, None], view.obs, 0), view.state, legal, alive
            )

    task = DyingAgent(limit=6, terminates=True)
    learner = make_learner("vdn", task, td_lambda=1.0, discount=1.0, epsilon_end=1.0)
    learner_state = init_learner_state(learner)
    sequences = to_sequence_batch(
        collect_rollouts(task, learner, learner_state, length=6, envs=8)[0]
    )
    assert not sequences.transitions.actions[2:, :, 0].any()
    unrolled = learner.factorisation.unroll(learner_state.model.online, sequences)
    targets = learner.factorisation.compute_targets(
        unrolled, unrolled, sequences.view, sequences.transitions
    )
    np.testing.assert_allclose(targets, 10, atol=1e-5)


def test_parallel_envs_and_successive_episodes_differ():
    state = collect_vdn_rollouts(Cue(delay=0), length=12, envs=4)[0].snapshots.state[
        ..., :2
    ]
    assert len({tuple(x.ravel().tolist()) for x in state.swapaxes(0, 1)}) == 4
    assert len({tuple(episode.tolist()) for episode in state[:, 0]}) > 1


@pytest.mark.parametrize(
    ("rollout_count", "expected"), [(2, {1, 2}), (6, {3, 4, 5, 6})]
)
def test_replay_samples_neither_empty_nor_overwritten_entries(rollout_count, expected):
    task = Clock(limit=100)
    sampler = make_sampler(
        task, collect_vdn_rollouts(task, 1, count=rollout_count), size=200, slots=4
    )
    assert set(sampler.sequences().view.state[1, :, 0].tolist()) == expected


def test_windows_cover_all_allowed_starts_and_end_with_the_sequence():
    task = Clock(limit=3)
    sampler = make_sampler(task, collect_vdn_rollouts(task, 6), size=200)
    view, transitions, _ = sampler.windows(2, lambda transitions: transitions.valid)
    pairs = np.column_stack(
        [view.state[0, :, 0], view.state[1, :, 0], transitions.valid[1]]
    )
    # The times are 0 1 2 (3) 0 1, so no valid step follows 2 or the second 1.
    expected = {(0, 1, 1), (1, 2, 1), (2, 3, 0), (1, 2, 0)}
    assert {tuple(pair) for pair in pairs.tolist()} == expected


def test_thinned_batch_does_not_depend_on_the_device_count():
    task = Clock(limit=100)
    rollout = collect_vdn_rollouts(task, 50, envs=2)

    def sample_times(rollout, **shard):
        sampler = make_sampler(task, rollout, size=10, **shard)
        view, transitions, _ = sampler.windows(
            1, lambda transitions: transitions.valid, thinning=4
        )
        return view.state[0, :, 0][transitions.valid[0]].tolist()

    single_env_rollout = collect_vdn_rollouts(task, 50)
    shards = [
        sample_times(single_env_rollout, device_index=index, device_count=2)
        for index in (0, 1)
    ]
    assert [len(shard) for shard in shards] == [2, 1]
    assert shards[0] + shards[1] == sample_times(rollout)
