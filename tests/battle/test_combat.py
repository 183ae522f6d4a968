"""Weapons, healing and regeneration, against values computed from the unit data."""

import numpy as np
import pytest

from halfsight.tasks.battle.actions import MOVE_EAST, MOVE_WEST


@pytest.mark.parametrize(
    ("attacker", "target", "health"),
    [
        ("marine", "marine", 45 - 6),
        ("marine", "marauder", 125 - (6 - 1)),
        ("marine", "medivac", 150 - (6 - 1)),
        ("marauder", "marine", 45 - 10),
        ("marauder", "marauder", 125 - (10 + 10 - 1)),
        ("stalker", "zealot", 100 - (10 - 1)),
        ("stalker", "stalker", 80 - (10 + 4 - 1)),
        ("zealot", "marauder", 125 - 2 * (8 - 1)),
        ("zergling", "marauder", 125 - (5 - 1)),
        ("colossus", "marauder", 125 - 2 * (20 - 1)),
    ],
)
def test_attack_deals_damage_plus_bonus_minus_armour(
    make_arena, attacker, target, health
):
    target = f"enemy_{target}"
    arena = make_arena(**{attacker: (10, 16), target: (11, 16)})
    arena.set_fields(target, shield=0, ticks_since_damage=0)
    arena.advance(**{attacker: target})
    arena.advance()
    assert arena.get_field(target, "health") == health


@pytest.mark.parametrize(
    ("shield", "expected"),
    # Two hits of 8. With shield 5, 3 and 8 reach health, and armour takes 1 from each.
    [(80, (80, 64)), (5, (80 - 2 - 7, 0)), (12, (80 - 3, 0))],
)
def test_shield_absorbs_damage_first_and_ignores_armour(make_arena, shield, expected):
    arena = make_arena(zealot=(10, 16), enemy_stalker=(11.15, 16))
    arena.set_fields("enemy_stalker", shield=shield, ticks_since_damage=0)
    arena.advance(zealot="enemy_stalker")
    assert (
        tuple(arena.get_field("enemy_stalker", field) for field in ("health", "shield"))
        == expected
    )


def test_armour_applies_to_each_simultaneous_hit(make_arena):
    arena = make_arena(marine=(10, 15), marine1=(10, 17), enemy_stalker=(14, 16))
    arena.set_fields("enemy_stalker", shield=2, ticks_since_damage=0)
    arena.advance(marine="enemy_stalker", marine1="enemy_stalker")
    assert arena.get_field("enemy_stalker", "health") == 80 - (4 - 1) - (6 - 1)


@pytest.mark.parametrize(
    ("unit", "max_distance"),
    [
        ("marine", 5 + 0.375 + 0.5625),
        ("marauder", 6 + 0.5625 + 0.5625),
        ("stalker", 6 + 0.625 + 0.5625),
        ("colossus", 6 + 1 + 0.5625),
        ("zealot", 0.1 + 0.5 + 0.5625),
    ],
)
def test_range_is_measured_from_edge_to_edge(make_arena, unit, max_distance):
    for offset, expect_move in ((-0.01, False), (0.01, True)):
        arena = make_arena(
            **{unit: (10, 16)}, enemy_marauder=(10 + max_distance + offset, 16)
        )
        arena.advance(**{unit: "enemy_marauder"})
        assert (arena.get_field(unit, "x") > 10) == expect_move
        assert arena.get_field(unit, "cooldown") > 0


def test_masked_attack_approaches_target_then_fires(make_arena):
    arena = make_arena(marine=(10, 16), enemy_marine=(19, 16))
    arena.advance(2, marine="enemy_marine")
    assert arena.get_field("marine", "x") == pytest.approx(10 + 2 * 1.125)
    assert arena.get_field("enemy_marine", "health") == 45
    arena.advance(2, marine="enemy_marine")
    # 3.25 cells take 24 ticks of 0.140625.
    assert arena.get_field("marine", "x") == pytest.approx(10 + 24 * 0.140625)
    assert arena.get_field("enemy_marine", "health") == 39


@pytest.mark.parametrize(
    ("unit", "period"),
    [
        ("marine", 0.8608),
        ("marauder", 1.5),
        ("stalker", 1.44),
        ("zealot", 1.2),
        ("colossus", 2.2),
        ("zergling", 0.696),
    ],
)
def test_attack_interval_is_period_plus_jitter(make_arena, unit, period):
    arena = make_arena(**{unit: (10, 16)}, enemy_marauder=(11, 16))
    arena.advance(**{unit: "enemy_marauder"})
    cooldowns = []
    for _ in range(300):
        arena.set_fields("enemy_marauder", health=125)
        cooldowns.append(arena.get_field(unit, "cooldown"))
        arena.advance(**{unit: "enemy_marauder"})
    cooldown_increase = np.diff(cooldowns) + 8
    jitter = cooldown_increase[cooldown_increase > 1] - 16 * period
    assert -1 <= jitter.min() < -0.7
    assert 1.7 < jitter.max() <= 2
    assert len(jitter) == pytest.approx(300 * 8 / (16 * period + 0.5), abs=2)


def test_stop_never_fires(make_arena):
    arena = make_arena(marine=(10, 16), enemy_marine=(13, 16))
    arena.advance(marine="enemy_marine")
    arena.advance(5)
    assert arena.get_field("enemy_marine", "health") == 39


def test_instant_weapons_do_not_overkill(make_arena):
    arena = make_arena(marine=(10, 15), marine1=(10, 17), enemy_marine=(14, 16))
    arena.set_fields("enemy_marine", health=3)
    arena.advance(marine="enemy_marine", marine1="enemy_marine")
    assert arena.get_field("enemy_marine", "health") == 0
    assert (
        sum(arena.get_field(name, "cooldown") > 0 for name in ("marine", "marine1"))
        == 1
    )


def test_missile_has_flight_time_and_lands_after_attacker_dies(make_arena):
    # A damage point of 2 ticks, then 7.1 cells at 18.75 cells per second: 6.06 ticks.
    arena = make_arena(stalker=(10, 16), enemy_marauder=(17.1, 16))
    arena.advance(stalker="enemy_marauder")
    assert arena.get_field("enemy_marauder", "health") == 125
    arena.set_fields("stalker", health=0)
    arena.advance()
    assert arena.get_field("enemy_marauder", "health") == 125 - 13


def test_zealot_death_cancels_second_hit(make_arena):
    arena = make_arena(zealot=(10, 16), enemy_marine=(10.9, 16))
    arena.set_fields("zealot", cooldown=6)
    arena.advance(zealot="enemy_marine")
    arena.set_fields("zealot", health=0)
    arena.advance()
    assert arena.get_field("enemy_marine", "health") == 45 - 8


def test_unit_cannot_move_before_damage_point(make_arena):
    arena = make_arena(stalker=(10, 16), enemy_marauder=(16, 16))
    arena.set_fields("stalker", cooldown=7)
    arena.advance(stalker="enemy_marauder")
    arena.advance(stalker=MOVE_WEST)
    # It fired on the last tick of the step, so one tick of the damage point remains.
    assert arena.get_field("stalker", "x") == pytest.approx(
        10 - 7 * 2.9531 / 16, abs=1e-4
    )


def test_invalid_attack_on_air_unit_keeps_previous_target(make_arena):
    arena = make_arena(marauder=(10, 16), enemy_medivac=(13, 16), enemy_zealot=(14, 19))
    arena.advance(marauder="enemy_zealot")
    arena.advance(4, marauder="enemy_medivac")
    assert arena.get_field("enemy_medivac", "health") == 150
    assert arena.get_field("enemy_zealot", "shield") == 50 - 2 * 10


def test_beams_hit_ground_enemies_on_a_line_across_the_target(make_arena):
    # The beam hits a Marine within 0.15 + 0.375 of a line that extends 1.25 each way.
    arena = make_arena(
        colossus=(10, 16),
        marine=(15, 15),
        enemy_marine=(15, 16),
        enemy_marine1=(15, 16 + 1.75),
        enemy_marine2=(15, 16 - 1.8),
        enemy_zergling=(15.5, 16.8),
        enemy_zergling1=(15.7, 16),
        enemy_medivac=(15, 16),
    )
    arena.set_fields("enemy_medivac", energy=0)
    arena.advance(colossus="enemy_marine")
    assert arena.get_field("enemy_marine", "health") == 45 - 20
    assert arena.get_field("enemy_marine1", "health") == 45 - 20
    assert arena.get_field("enemy_zergling", "health") == pytest.approx(
        35 - 20, abs=0.1
    )
    unhit_health = {"enemy_marine2": 45, "enemy_zergling1": 35, "enemy_medivac": 150}
    for name, health in {**unhit_health, "marine": 45}.items():
        assert arena.get_field(name, "health") == health


def test_shield_regenerates_two_per_second_after_ten_second_delay(make_arena):
    arena = make_arena(marine=(10, 16), enemy_stalker=(14, 16))
    arena.set_fields("enemy_stalker", health=50)
    arena.advance(marine="enemy_stalker")
    arena.advance(19)
    assert arena.get_field("enemy_stalker", "shield") == 74
    arena.advance(4)
    assert arena.get_field("enemy_stalker", "shield") == 74 + 4
    arena.advance(4)
    assert arena.get_field("enemy_stalker", "shield") == 80
    assert arena.get_field("enemy_stalker", "health") == 50


def test_only_living_zerg_regenerate_health(make_arena):
    arena = make_arena(zergling=(10, 16), marine=(12, 16))
    arena.set_fields("zergling", health=10)
    arena.set_fields("marine", health=10)
    arena.advance(10)
    assert arena.get_field("zergling", "health") == pytest.approx(
        10 + 5 * 0.2734, abs=1e-3
    )
    assert arena.get_field("marine", "health") == 10
    assert arena.get_field("zergling1", "health") == 0


def test_medivac_heal_rate_and_energy_cost(make_arena):
    arena = make_arena(medivac=(10, 16), marine=(10 + 4 + 0.75 + 0.37, 16))
    arena.set_fields("marine", health=30)
    arena.advance(2, medivac="marine")
    assert arena.get_field("marine", "health") == pytest.approx(39)
    assert arena.get_field("medivac", "energy") == pytest.approx(
        50 - 9 * 0.33 + 0.5625, abs=1e-3
    )
    assert arena.get_position("medivac") == (10, 16)
    arena.advance(4, medivac="marine")
    assert arena.get_field("marine", "health") == 45


def test_medivac_heal_rate_is_limited_by_energy(make_arena):
    arena = make_arena(medivac=(10, 16), marine=(12, 16))
    arena.set_fields("marine", health=10)
    arena.set_fields("medivac", energy=0)
    arena.advance(2, medivac="marine")
    assert arena.get_field("marine", "health") == pytest.approx(
        10 + 0.5625 / 0.33, abs=1e-3
    )


def test_medivac_skips_mechanical_units_and_caps_energy(make_arena):
    arena = make_arena(medivac=(10, 16), stalker=(12, 16))
    arena.set_fields("stalker", health=10)
    arena.set_fields("medivac", energy=199.9)
    arena.advance(2, medivac="stalker")
    assert arena.get_field("stalker", "health") == 10
    assert arena.get_field("medivac", "energy") == 200


def test_one_death_does_not_end_the_episode(make_arena):
    arena = make_arena(
        enemy_ai=True, marine=(10, 16), marine1=(3, 16), enemy_marine=(14, 16)
    )
    arena.set_fields("marine", health=1)
    outcome = arena.advance()
    view = arena.task.observe(arena.env_state)
    assert not outcome.terminated
    assert view.alive[:2].tolist() == [False, True]
    assert not view.obs[0].any()
    assert np.flatnonzero(view.legal[0]).tolist() == [0]

    arena.set_fields("enemy_marine", health=1, cooldown=1e4)
    outcomes = [
        arena.advance(marine=MOVE_EAST, marine1="enemy_marine") for _ in range(8)
    ]
    assert arena.get_position("marine") == (10, 16)
    # The win reward is given once, however often the terminal state is stepped.
    assert outcomes[-1].won
    assert sum(float(outcome.reward) > 0 for outcome in outcomes) == 1


def test_baneling_explosion_hits_ground_enemies_in_radius_once(make_arena):
    arena = make_arena(
        baneling=(10, 16),
        marine=(9, 16),
        enemy_marine=(10.9, 16),
        enemy_marauder=(10, 18),
        enemy_medivac=(10, 16.5),
        enemy_marine1=(10, 13),
    )
    arena.set_fields("enemy_medivac", energy=0)
    arena.advance(2, baneling="enemy_marine")
    names = [
        "enemy_marine",
        "enemy_marauder",
        "enemy_medivac",
        "enemy_marine1",
        "marine",
    ]
    # 20 + 15 against a light unit; 20 - 1 against the Marauder's armour.
    assert [arena.get_field(name, "health") for name in names] == [10, 106, 150, 45, 45]
    assert arena.get_field("baneling", "health") == 0


def test_killed_baneling_explodes_and_triggers_chain_reaction(make_arena):
    arena = make_arena(
        marine=(8.5, 16),
        baneling=(14, 16),
        enemy_baneling=(12, 16),
        enemy_marine=(16, 16),
    )
    arena.set_fields("enemy_baneling", health=3)
    arena.set_fields("baneling", health=3)
    arena.advance(marine="enemy_baneling")
    assert [arena.get_field(name, "health") for name in ("marine", "enemy_marine")] == [
        45,
        10,
    ]


def test_spine_crawler_is_immobile_and_outranges_stalker(make_arena):
    # Edge to edge, 8.4 - 0.875 - 0.625 = 6.9.
    arena = make_arena(enemy_ai=True, stalker=(10, 16), enemy_spine_crawler=(18.4, 16))
    arena.advance(2)
    assert arena.get_field("stalker", "shield") == 80 - 30
    arena.advance(8, stalker=MOVE_WEST)
    assert arena.get_field("stalker", "shield") == 80 - 30
    assert arena.get_position("enemy_spine_crawler") == pytest.approx((18.4, 16))


def test_hydralisk_deals_twelve_after_damage_point(make_arena):
    arena = make_arena(hydralisk=(10, 16), enemy_medivac=(15, 16))
    arena.advance(hydralisk="enemy_medivac")
    assert arena.get_field("enemy_medivac", "health") == 150 - 11
