import os
import signal

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from toys import SMALL, Cue, flatten_tree, make_trainer, require_devices

import halfsight as hs
from halfsight.errors import TrainingError
from halfsight.training.multi_seed import MultiSeedTrainer

SETTINGS = {
    "method": SMALL | {"update_every": 16},
    "eval": {"every": 300, "episodes": 20},
}


def make_multi_seed_trainer(trainer, seed_count):
    arguments = (trainer.task, trainer.learner, trainer.settings, trainer.mesh)
    return MultiSeedTrainer(*arguments, seed_count)


def train_to_targets(trainer, states, target_steps):
    """Advance the batch until each seed has reached its target or failed."""
    states = list(states)
    while indices := [
        index
        for index, state in enumerate(states)
        if state.progress.should_continue(jnp.int32(target_steps[index]))
    ]:
        new_states = trainer.advance_seeds(
            [states[i] for i in indices], [target_steps[i] for i in indices]
        )
        for index, state in zip(indices, new_states, strict=True):
            states[index] = state
    return states


@pytest.mark.parametrize("settings", [{}, {"optimiser": "soap", "update_every": 8}])
def test_batched_seeds_match_unbatched_training(settings):
    single = make_trainer("vdn", Cue(), **({"update_every": 24} | settings))
    batched, target_steps = make_multi_seed_trainer(single, 3), (400, 100, 250)
    states = train_to_targets(batched, map(single.init, range(3)), target_steps)
    for seed, actual in enumerate(states):
        expected = single.advance(single.init(seed), target_steps[seed])
        np.testing.assert_array_equal(
            flatten_tree(actual.progress), flatten_tree(expected.progress)
        )
        np.testing.assert_array_equal(actual.key_data, expected.key_data)
        # SOAP's eigenbases amplify rounding errors.
        tolerance = 0.1 if settings else 1e-3
        np.testing.assert_allclose(actual.loss_sums, expected.loss_sums, rtol=tolerance)


def test_nan_in_one_seed_does_not_affect_the_rest_of_the_batch():
    single = make_trainer("vdn", Cue(), update_every=24)
    nan_state = eqx.tree_at(
        lambda state: state.learner_state.model.online,
        single.init(0),
        replace_fn=lambda model: jax.tree.map(lambda x: x * jnp.nan, model),
    )
    batched = make_multi_seed_trainer(single, 2)
    failed, finished = train_to_targets(
        batched, [nan_state, single.init(1)], (480, 480)
    )
    with pytest.raises(TrainingError, match="td_loss is NaN"):
        batched.check_state(failed)
    batched.check_state(finished)
    assert finished.progress.steps == 480


def test_seeds_that_share_devices_stop_resume_and_learn(tmp_path, monkeypatch):
    require_devices(2)
    batch_sizes, advance_seeds = [], MultiSeedTrainer.advance_seeds

    def record_batch_size(trainer, states, target_steps):
        batch_sizes.append(len(states))
        return advance_seeds(trainer, states, target_steps)

    def interrupt(run, row):
        if run.path.name == "seed-0" and 600 <= row["step"] < 900:
            os.kill(os.getpid(), signal.SIGTERM)

    monkeypatch.setattr(MultiSeedTrainer, "advance_seeds", record_batch_size)
    options = {"seeds": range(4), "seeds_per_device": 2, "settings": SETTINGS}
    with pytest.raises(hs.Interrupted):
        hs.train_seeds(
            "vdn", Cue(0), steps=6000, out=tmp_path, on_metrics=interrupt, **options
        )
    runs = hs.resume(tmp_path, task=Cue(0))
    assert max(batch_sizes) == 2
    assert len({run.metrics[1]["td_loss"] for run in runs}) == 4
    for run in runs:
        assert [row["step"] // 300 for row in run.metrics] == list(range(21))
        assert run.metrics[-1]["win_rate"] == 1
