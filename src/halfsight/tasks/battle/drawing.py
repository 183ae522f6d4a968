"""Renders a battle: terrain, sight ranges, attacks, units and their health bars."""

import numpy as np
from PIL.Image import Image

from halfsight.tasks.battle import terrain
from halfsight.tasks.battle.battle_state import IDLE_COOLDOWN, NO_TARGET, BattleState
from halfsight.tasks.battle.maps import Layout
from halfsight.tasks.battle.simulator import Simulator
from halfsight.tasks.battle.timing import TICKS_PER_STEP
from halfsight.tasks.battle.unit_table import UnitTable
from halfsight.tasks.canvas import Canvas

_BACKGROUND_COLOUR, _GROUND_COLOUR, _CLIFF_COLOUR = "#1d2229", "#cfc9b8", "#7d7362"
_ALLY_COLOUR, _ENEMY_COLOUR, _HEAL_COLOUR = "#1f66c1", "#c9372c", "#1a9850"
_HEALTH_COLOUR, _SHIELD_COLOUR, _EMPTY_BAR_COLOUR = "#2eb24a", "#35c4e8", "#30343b"
_SIGHT_COLOUR = "#ece8dc"


def draw_battle(
    simulator: Simulator, before: BattleState, env_state: BattleState
) -> Image:
    """Render one frame.

    Args:
        simulator: The map's simulator.
        before: The state one step earlier, from which attacks and deaths are inferred.
        env_state: The unbatched state to render.
    """
    units, layout = simulator.units, simulator.layout
    west, east, south, north = terrain.get_bounding_box(layout)
    canvas = Canvas(
        (west - 0.5, east + 0.5, south - 1.5, north + 0.5), 26, _GROUND_COLOUR
    )
    positions = np.stack([env_state.x, env_state.y], 1)
    alive = np.flatnonzero(env_state.health > 0).tolist()
    died = np.flatnonzero((before.health > 0) & (env_state.health == 0)).tolist()
    for index in alive:
        if index < units.n_allies:
            canvas.draw_circle(
                positions[index], simulator.settings.sight_range, _SIGHT_COLOUR
            )
    _draw_terrain(canvas, layout)
    for index, target in _list_attacks(units, before, env_state):
        is_heal = units.is_healer[index]
        colour = _HEAL_COLOUR if is_heal else _get_team_colour(units, index)
        canvas.draw_line(positions[index], positions[target], colour)
    for index in died:
        radius = max(units.explosion_radius[index, 0], units.radius[index, 0])
        canvas.draw_circle(
            positions[index], radius, _get_team_colour(units, index) + "30"
        )
    for index in sorted(alive, key=lambda index: not units.is_ground[index, 0]):
        # Air units and Colossi are translucent, so that units below stay visible.
        alpha = "" if units.is_ground[index, 0] else "90"
        fill = _get_team_colour(units, index) + alpha
        canvas.draw_circle(positions[index], units.radius[index, 0], fill, "white")
        canvas.draw_text(positions[index], units.types[index].code, "white", 10)
    for index in alive:
        _draw_bars(canvas, units, env_state, index)
    legend = dict.fromkeys(
        f"{unit.code} {unit.name.replace('_', ' ').title()}" for unit in units.types
    )
    canvas.draw_text(
        (west, south - 0.8), "    ".join([*legend, "pale: in sight"]), "white", 12, "lm"
    )
    return canvas.to_image()


def _draw_terrain(canvas: Canvas, layout: Layout) -> None:
    x, y = np.indices((34, 34)) - 1
    ground = terrain.is_in_boxes(layout.ground, x, y)
    for colour, cells in (
        (_CLIFF_COLOUR, ~terrain.is_pathable(layout, x, y) & ground),
        (_BACKGROUND_COLOUR, ~ground),
    ):
        for west, south in zip(x[cells], y[cells], strict=True):
            canvas.draw_box((west, west + 1, south, south + 1), colour)


def _list_attacks(
    units: UnitTable, before: BattleState, env_state: BattleState
) -> list[tuple[int, int]]:
    """List the (unit, target) indices of the attacks and heals since `before`."""
    fired = (
        env_state.cooldown
        > np.maximum(before.cooldown - TICKS_PER_STEP, IDLE_COOLDOWN) + 2.5
    )
    fired &= (before.health > 0) & (env_state.step_count > before.step_count)
    # An enemy that killed its target has already acquired the next one.
    killed = (before.target != NO_TARGET) & (env_state.health[before.target] == 0)
    killed &= (before.health[before.target] > 0) & (
        units.indices[:, 0] >= units.n_allies
    )
    target = np.where(killed, before.target, env_state.target)
    if env_state.energy is not None and before.energy is not None:
        fired |= env_state.energy < before.energy
    return [
        (int(index), int(target[index]))
        for index in np.flatnonzero(fired & (target != NO_TARGET))
    ]


def _draw_bars(
    canvas: Canvas, units: UnitTable, env_state: BattleState, index: int
) -> None:
    radius = float(units.radius[index, 0])
    west, south = (
        env_state.x[index] - radius,
        env_state.y[index] + radius - 0.04,
    )
    bars = [(env_state.health[index] / units.max_health[index, 0], _HEALTH_COLOUR)]
    if env_state.shield is not None and units.max_shield[index, 0]:
        bars.append(
            (env_state.shield[index] / units.max_shield[index, 0], _SHIELD_COLOUR)
        )
    for bar_index, (fraction, colour) in enumerate(bars):
        y_range = (south + 0.15 * bar_index, south + 0.15 * bar_index + 0.12)
        canvas.draw_box((west, west + 2 * radius, *y_range), _EMPTY_BAR_COLOUR)
        if fraction > 0:
            canvas.draw_box((west, west + 2 * radius * fraction, *y_range), colour)


def _get_team_colour(units: UnitTable, index: int) -> str:
    return _ALLY_COLOUR if index < units.n_allies else _ENEMY_COLOUR
