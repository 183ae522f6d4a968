"""The enemy AI's target selection."""

import pytest

from halfsight.tasks.battle.actions import MOVE_WEST


def test_enemy_acquires_nearest_ally_and_keeps_it(make_arena):
    arena = make_arena(
        enemy_ai=True, marine=(10, 15), marine1=(11, 17), enemy_marine=(15, 16)
    )
    arena.advance()
    assert arena.get_target("enemy_marine") == "marine1"
    arena.set_fields("marine", x=13)
    arena.advance(6)
    assert arena.get_field("marine", "health") == 45

    arena.set_fields("marine1", health=0)
    arena.advance()
    assert arena.get_target("enemy_marine") == "marine"


def test_enemy_retargets_to_attacker_in_range(make_arena):
    arena = make_arena(
        enemy_ai=True, marine=(10, 15), marine1=(11, 17), enemy_marine=(15, 16)
    )
    arena.advance()
    arena.advance(2, marine="enemy_marine")
    assert arena.get_target("enemy_marine") == "marine"


def test_enemy_does_not_retarget_to_attacker_out_of_range(make_arena):
    arena = make_arena(
        enemy_ai=True, marine=(11, 16), zealot=(16, 16), enemy_zealot=(15, 16)
    )
    arena.advance()
    arena.advance(4, marine="enemy_zealot")
    assert arena.get_target("enemy_zealot") == "zealot"


@pytest.mark.parametrize(
    ("enemy", "scan_distance"),
    [("enemy_marine", 5.5 + 0.75), ("enemy_zealot", 5 + 0.875)],
)
def test_enemy_acquires_targets_only_in_scan_range(make_arena, enemy, scan_distance):
    for offset, expected in ((-0.01, "marine"), (0.01, None)):
        arena = make_arena(
            enemy_ai=True, marine=(10, 16), **{enemy: (10 + scan_distance + offset, 16)}
        )
        arena.advance(3)
        assert arena.get_target(enemy) == expected


def test_enemy_pursues_retreating_target(make_arena):
    arena = make_arena(enemy_ai=True, stalker=(20, 16), enemy_zealot=(25, 16))
    arena.advance(8, stalker=MOVE_WEST)
    assert arena.get_field("enemy_zealot", "x") == pytest.approx(
        25 - 8 * 1.125, abs=1e-3
    )


def test_enemy_retaliates_and_alerts_teammates_within_four_cells(make_arena):
    arena = make_arena(
        marine=(10, 16),
        enemy_marine=(15.5, 16),
        enemy_marine1=(15.5, 19.9),
        enemy_marine2=(15.5, 11.9),
    )
    arena.advance(marine="enemy_marine")
    targets = [arena.get_target(f"enemy_marine{i}") for i in ("", 1, 2)]
    assert targets == ["marine", "marine", None]


def test_only_anti_air_enemies_target_medivac(make_arena):
    arena = make_arena(
        enemy_ai=True, medivac=(10, 16), enemy_marine=(13, 15), enemy_marauder=(13, 17)
    )
    arena.advance()
    assert arena.get_target("enemy_marine") == "medivac"
    assert arena.get_target("enemy_marauder") is None


@pytest.mark.parametrize(
    ("health", "energy", "heal_target"),
    [
        ((30, 50), 50, "enemy_marauder"),
        ((9, 50), 50, "enemy_marine"),
        ((9, 25), 50, "enemy_marauder"),
        ((45, 125), 50, None),
        ((9, 50), 4, None),
    ],
)
def test_enemy_medivac_heals_lowest_health_fraction_then_nearest(
    make_arena, health, energy, heal_target
):
    arena = make_arena(
        enemy_medivac=(20, 16),
        enemy_marine=(23, 16),
        enemy_marauder=(18, 16),
        enemy_marine1=(10, 16),
    )
    arena.set_fields("enemy_marine", health=health[0])
    arena.set_fields("enemy_marauder", health=health[1])
    arena.set_fields("enemy_marine1", health=1)
    arena.set_fields("enemy_medivac", energy=energy)
    arena.advance()
    assert arena.get_target("enemy_medivac") == heal_target
