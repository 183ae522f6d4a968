import numpy as np
from toys import count_pixels

from halfsight.tasks.battle import drawing


def test_frame_shows_health_shields_and_attacks(make_arena):
    arena = make_arena(marine=(10, 16), enemy_stalker=(15, 16))
    before = arena.env_state
    arena.advance(marine="enemy_stalker")
    units, no_links = arena.task.simulator.units, np.zeros((1, 1), bool)
    assert drawing._list_attacks(units, before, arena.env_state) == [
        (0, arena.env_state.target[0])
    ]
    full_health_image = arena.task.draw(before, before, no_links)
    arena.set_fields("enemy_stalker", health=1, shield=0)
    damaged_image = arena.task.draw(arena.env_state, arena.env_state, no_links)
    assert (
        count_pixels(full_health_image, drawing._SHIELD_COLOUR)
        > 20
        > 0
        == count_pixels(damaged_image, drawing._SHIELD_COLOUR)
    )
    assert (
        0
        < count_pixels(damaged_image, drawing._HEALTH_COLOUR)
        < count_pixels(full_health_image, drawing._HEALTH_COLOUR)
    )
