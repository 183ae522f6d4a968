"""Movement speed, collisions and terrain."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.ndimage

from halfsight.tasks.battle import terrain
from halfsight.tasks.battle.actions import (
    MOVE_EAST,
    MOVE_NORTH,
    MOVE_SOUTH,
    MOVE_WEST,
    STOP,
)
from halfsight.tasks.battle.task import Battle


@pytest.mark.parametrize(
    ("unit", "speed"),
    [("marine", 2.25), ("stalker", 2.9531), ("colossus", 2.25), ("zergling", 2.9531)],
)
def test_step_lasts_half_a_game_second(make_arena, unit, speed):
    arena = make_arena(**{unit: (10, 16)})
    distance = speed / 2
    corners = {
        MOVE_NORTH: (0, distance),
        MOVE_EAST: (distance, distance),
        MOVE_SOUTH: (distance, 0),
        MOVE_WEST: (0, 0),
    }
    for action, (dx, dy) in {**corners, STOP: (0, 0)}.items():
        arena.advance(**{unit: action})
        assert arena.get_position(unit) == pytest.approx((10 + dx, 16 + dy), abs=1e-4)


def test_medivac_accelerates_to_max_speed(make_arena):
    arena = make_arena(medivac=(10, 16))
    arena.advance(2, medivac=MOVE_EAST)
    # One second at acceleration 2.3125, in eight substeps: 9/16 of it instead of 1/2.
    assert arena.get_field("medivac", "x") == pytest.approx(
        10 + 2.3125 * 9 / 16, abs=1e-4
    )
    arena.advance(medivac=MOVE_EAST)
    previous_x = arena.get_field("medivac", "x")
    arena.advance(medivac=MOVE_EAST)
    assert arena.get_field("medivac", "x") - previous_x == pytest.approx(
        2.75 / 2, abs=1e-4
    )


def test_ground_unit_stops_one_collision_radius_from_edge(make_arena):
    arena = make_arena(marine=(10, 8.1))
    arena.advance(3, marine=MOVE_SOUTH)
    assert arena.get_position("marine") == (10, 7 + 0.6875 / 2)


def test_touching_units_move_together_at_full_speed(make_arena):
    positions = {"marine": (10, 16), "marine1": (10.6875, 16), "marine2": (11.375, 16)}
    arena = make_arena(**positions)
    arena.advance(2, **dict.fromkeys(positions, MOVE_EAST))
    for name, (x, y) in positions.items():
        assert arena.get_position(name) == pytest.approx((x + 2.25, y), abs=1e-3)


def test_units_that_meet_head_on_both_turn_right(make_arena):
    arena = make_arena(marine=(10, 16), marine1=(10.6875, 16))
    arena.advance(2, marine=MOVE_EAST, marine1=MOVE_WEST)
    (x, y), (other_x, other_y) = (
        arena.get_position("marine"),
        arena.get_position("marine1"),
    )
    assert x > other_x + 1
    assert y < 16 - 0.3
    assert other_y > 16 + 0.3


def test_ground_unit_steers_around_line_of_units(make_arena):
    blockers = {f"zergling{i + 1}": (12, 16 + 0.6875 * (i - 3)) for i in range(7)}
    arena = make_arena(marine=(10, 16.2), **blockers)
    for _ in range(9):
        arena.advance(marine=MOVE_EAST)
        assert min(arena.get_distance("marine", name) for name in blockers) > 0.58
    x, y = arena.get_position("marine")
    assert x > 13
    assert abs(y - 16) > 3 * 0.6875


@pytest.mark.parametrize("unit", ["colossus", "medivac"])
def test_colossi_and_medivacs_pass_over_ground_units(make_arena, unit):
    arena = make_arena(**{unit: (10, 16)}, enemy_marine=(12, 16))
    arena.advance(5, **{unit: MOVE_EAST})
    assert arena.get_field(unit, "x") > 14
    assert arena.get_field(unit, "y") == 16
    assert arena.get_position("enemy_marine") == (12, 16)


def test_colossi_block_each_other(make_arena):
    arena = make_arena(colossus=(10, 16), enemy_colossus=(13, 16))
    for _ in range(6):
        arena.advance(colossus=MOVE_EAST)
        assert arena.get_distance("colossus", "enemy_colossus") > 1.8


def test_melee_units_surround_target_without_overlap(make_arena):
    zerglings = {
        f"enemy_zergling{i or ''}": (14 + 0.7 * (i // 3), 15.3 + 0.7 * (i % 3))
        for i in range(12)
    }
    arena = make_arena(enemy_ai=True, colossus=(10, 16), **zerglings)
    for _ in range(16):
        arena.set_fields("colossus", health=200)
        arena.advance()
        assert (
            min(
                arena.get_distance(*pair)
                for pair in itertools.combinations(zerglings, 2)
            )
            > 0.5
        )
    # The circle at attack range, of radius 1.475, fits 13 Zerglings.
    in_range = [
        name for name in zerglings if arena.get_distance(name, "colossus") < 1.476
    ]
    assert len(in_range) >= 10
    assert min(arena.get_field(name, "x") for name in in_range) < 9


@pytest.fixture(scope="module")
def plateau_task():
    return Battle("2c_vs_64zg")


def test_zerglings_path_around_cliff_via_ramps(plateau_task):
    key = jax.random.key(0)
    env_state = plateau_task.start(key)
    for _ in range(40):
        env_state = env_state._replace(health=env_state.health.at[:2].set(200))
        env_state, _ = plateau_task.advance(env_state, jnp.array([STOP, STOP]), key)
        x, y = np.asarray(env_state.x[2:]), np.asarray(env_state.y[2:])
        assert terrain.is_pathable(plateau_task.simulator.layout, x, y).all()
        x_at_cliff_rows = x[(y >= 12) & (y < 14)]
        assert ((x_at_cliff_rows < 4) | (x_at_cliff_rows >= 28)).all()
        # The path around the cliff is over 22 cells long, and a step covers 1.48.
        assert env_state.step_count > 13 or (env_state.shield[:2] == 150).all()
    assert (y >= 14).all()
    assert (env_state.shield[:2] == 0).all()


def test_every_cliff_point_is_in_zergling_range(plateau_task):
    layout, (x, y) = plateau_task.simulator.layout, np.mgrid[0:32:0.05, 0:32:0.05]
    distance_to_pathable = scipy.ndimage.distance_transform_edt(
        ~terrain.is_pathable(layout, x, y), 0.05
    )
    # A Zergling stays 0.34 from a cliff, and attacks from 0.1 + 0.375 + 1.
    assert (
        distance_to_pathable[terrain.is_in_boxes(layout.ground, x, y)].max() + 0.34
        < 1.475
    )


def test_colossus_crosses_cliff_although_move_is_masked(plateau_task):
    key = jax.random.key(0)
    env_state, step = plateau_task.reset(key)
    # The cliff spans y = 12 to 14. The mask tests 1 cell south of 16, 14.9, 13.8, ...
    for expected_legal in (True, False, False, True, True):
        assert step.legal[:, MOVE_SOUTH].tolist() == [expected_legal] * 2
        env_state, step = plateau_task.step(env_state, [MOVE_SOUTH, MOVE_SOUTH], key)
    assert env_state.y[:2].tolist() == pytest.approx([16 - 5 * 1.125] * 2)
