import jax
import jax.numpy as jnp
import numpy as np
import pytest

from halfsight.tasks.battle import maps
from halfsight.tasks.battle.actions import FIRST_TARGET_ACTION, STOP
from halfsight.tasks.battle.task import Battle

ARMY = {
    "marine": 3,
    "marauder": 1,
    "medivac": 1,
    "stalker": 1,
    "zealot": 1,
    "colossus": 1,
    "zergling": 12,
    "baneling": 2,
    "hydralisk": 1,
    "spine_crawler": 1,
}
ALLY_NAMES = [
    name + (str(i) if i else "") for name, count in ARMY.items() for i in range(count)
]
UNIT_NAMES = ALLY_NAMES + [f"enemy_{name}" for name in ALLY_NAMES]
LONG_DURATION = 10_000


class Arena:
    """Selected units on the `lane` layout. All mechanics tests share one compilation.

    Enemies neither move nor attack, unless `enemy_ai` is true.
    """

    def __init__(self, task, enemy_ai=False, **positions):
        self.task = task
        self.env_state = task.start(jax.random.key(0))
        self.env_state = self.env_state._replace(health=jnp.zeros(len(UNIT_NAMES)))
        for name, (x, y) in positions.items():
            health = task.simulator.units.max_health[UNIT_NAMES.index(name), 0]
            self.set_fields(name, x=x, y=y, health=health)
            if name.startswith("enemy_") and not enemy_ai:
                self.set_fields(name, cooldown=LONG_DURATION)
        enemies = task.simulator.units.enemies
        self.env_state = self.env_state._replace(
            goal_x=self.env_state.x[enemies],
            goal_y=self.env_state.y[enemies],
            can_explode=self.env_state.can_explode & (self.env_state.health > 0),
            ticks_to_scan=jnp.full(len(ALLY_NAMES), 0 if enemy_ai else LONG_DURATION),
        )

    def set_fields(self, name, **fields):
        for field, value in fields.items():
            array = np.array(getattr(self.env_state, field))
            array[UNIT_NAMES.index(name)] = value
            self.env_state = self.env_state._replace(**{field: jnp.asarray(array)})

    def advance(self, step_count=1, **orders):
        """Step `step_count` times. An order is an action or a target's name.

        Agents without an order get `STOP`.
        """
        actions = [STOP] * len(ALLY_NAMES)
        for name, order in orders.items():
            if isinstance(order, str):
                order = FIRST_TARGET_ACTION + ALLY_NAMES.index(
                    order.removeprefix("enemy_")
                )
            actions[ALLY_NAMES.index(name)] = order
        for _ in range(step_count):
            key = jax.random.key(0)
            self.env_state, outcome = self.task.advance(
                self.env_state, jnp.array(actions), key
            )
        return outcome

    def get_field(self, name, field):
        return float(getattr(self.env_state, field)[UNIT_NAMES.index(name)])

    def get_position(self, name):
        return self.get_field(name, "x"), self.get_field(name, "y")

    def get_distance(self, first, second):
        return np.linalg.norm(
            np.subtract(self.get_position(first), self.get_position(second))
        )

    def get_target(self, name):
        unit_index = int(self.get_field(name, "target"))
        return UNIT_NAMES[unit_index] if unit_index >= 0 else None


@pytest.fixture(scope="session")
def make_arena():
    lane = maps.load_layout("lane")
    task = Battle(
        maps.Map(
            description="", layout=lane, limit=LONG_DURATION, allies=ARMY, enemies=ARMY
        )
    )
    return lambda **positions: Arena(task, **positions)
