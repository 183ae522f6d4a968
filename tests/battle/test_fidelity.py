"""The simulator against held-out episodes recorded in StarCraft II."""

import runpy
import types
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "fidelity.py"
fidelity = types.SimpleNamespace(**runpy.run_path(str(SCRIPT)))


@pytest.fixture(scope="module")
def held_out(test_data):
    return fidelity.Recordings.load(test_data / "starcraft" / "3m.npz", "held-out")


@pytest.fixture(scope="module")
def simulator():
    return fidelity.ChunkedSimulator()


def test_observations_and_masks_match(simulator, held_out):
    metrics = fidelity.measure_view_error(simulator, held_out)
    assert metrics["observation error"] < 1e-5
    assert metrics["state error"] < 1e-5
    assert metrics["mask mismatches"] == 0


def test_rewards_and_terminations_match(simulator, held_out):
    metrics = fidelity.measure_outcome_error(simulator, held_out)
    assert metrics["reward error"] < 1e-5
    assert metrics["termination mismatches"] == 0


def test_one_step_prediction_matches_recordings(simulator, held_out):
    metrics = fidelity.measure_one_step_error(simulator, held_out)
    assert metrics["ally position error"] <= 0.03
    assert metrics["enemy position error"] <= 0.10
    assert metrics["enemy health exact"] >= 0.97
    assert metrics["enemy health error"] <= 0.2


def test_open_loop_replay_meets_thresholds(simulator, held_out):
    metrics = fidelity.evaluate_policy(
        simulator, held_out, fidelity.make_open_loop_policy(held_out)
    )
    assert metrics["win rate"] >= 0.25
    assert metrics["return"] >= 10
    assert metrics["first damage step"] == pytest.approx(7.5, abs=0.2)


def test_nearest_neighbour_policy_matches_recorded_results(simulator, held_out):
    metrics = fidelity.evaluate_policy(
        simulator, held_out, fidelity.make_nearest_neighbour_policy(held_out)
    )
    assert metrics["win rate"] == pytest.approx(0.54, abs=0.12)
    assert metrics["return"] == pytest.approx(14, abs=1.5)
    assert metrics["median length"] == pytest.approx(24, abs=2)
