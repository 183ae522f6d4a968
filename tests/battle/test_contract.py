"""SMAC's observations, global state, masks, reward and termination."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import halfsight as hs
from halfsight.tasks.battle import maps, reward, terrain
from halfsight.tasks.battle.settings import BattleSettings
from halfsight.tasks.battle.task import Battle

# Agents, observation size, state size, actions, episode limit, and max_reward.
SMAC_SIZES = {
    "3m": (3, 30, 48, 9, 60, 365),
    "8m": (8, 80, 168, 14, 120, 640),
    "2s3z": (5, 80, 120, 11, 120, 1020),
    "3s5z": (8, 128, 216, 14, 150, 1510),
    "5m_vs_6m": (5, 55, 98, 12, 70, 530),
    "2c_vs_64zg": (2, 332, 342, 70, 400, 3080),
    "MMM2": (10, 176, 322, 18, 180, 1205),
    "27m_vs_30m": (27, 285, 1170, 36, 180, 1850),
    "25m": (25, 250, 950, 31, 150, 1575),
    "8m_vs_9m": (8, 85, 179, 15, 120, 695),
    "10m_vs_11m": (10, 105, 243, 17, 150, 805),
    "MMM": (10, 160, 290, 16, 150, 1015),
    "3s5z_vs_3s6z": (8, 136, 230, 15, 170, 1670),
    "3s_vs_3z": (3, 36, 54, 9, 150, 680),
    "3s_vs_4z": (3, 42, 61, 10, 200, 840),
    "3s_vs_5z": (3, 48, 68, 11, 250, 1000),
    "1c3s5z": (9, 162, 270, 15, 180, 1870),
    "2m_vs_1z": (2, 16, 26, 7, 150, 360),
    "corridor": (6, 156, 282, 30, 400, 1280),
    "6h_vs_8z": (6, 78, 140, 14, 150, 1480),
    "2s_vs_1sc": (2, 17, 27, 7, 300, 510),
    "so_many_baneling": (7, 202, 397, 38, 100, 1480),
    "bane_vs_bane": (24, 336, 984, 30, 200, 1260),
}
# Health, shield, max_cooldown, and the type bits as an ally and as an enemy.
UNIT_DATA = {
    "2s3z": {
        "stalker": (80, 80, 35, [1, 0], [0, 1]),
        "zealot": (100, 50, 22, [0, 1], [1, 0]),
    },
    "MMM2": {
        "marauder": (125, 0, 25, [1, 0, 0], [1, 0, 0]),
        "marine": (45, 0, 15, [0, 1, 0], [0, 1, 0]),
        "medivac": (150, 0, 200, [0, 0, 1], [0, 0, 1]),
    },
    "2c_vs_64zg": {"colossus": (200, 150, 24, [], []), "zergling": (35, 0, 11, [], [])},
}
KEY = jax.random.key(0)


@functools.cache
def make_battle(name, **settings):
    return Battle(name, BattleSettings(**settings))


def make_random_state(task, seed):
    """Return a state with random field values, in which some units are dead."""
    rng = np.random.default_rng(seed)
    units, env_state = task.simulator.units, task.start(KEY)

    def sample_fractions():
        return rng.uniform(size=units.n_units)

    alive = sample_fractions() < 0.8
    fields = {
        "x": 2 + 13 * sample_fractions(),
        "y": 7 + 13 * sample_fractions(),
        "health": units.max_health[:, 0] * sample_fractions() * alive,
        "cooldown": 12 * sample_fractions() - 1,
        "shield": units.max_shield[:, 0] * sample_fractions() * alive,
        "energy": 200 * sample_fractions(),
    }
    return env_state._replace(
        action=jnp.asarray(rng.integers(task.spec.actions, size=task.spec.agents)),
        **{
            field: jnp.asarray(values, jnp.float32)
            for field, values in fields.items()
            if getattr(env_state, field) is not None
        },
    )


class SmacReference:
    """A scalar reference implementation of SMAC's observations, state and masks."""

    def __init__(self, name, task, env_state, sight_range):
        self.name, self.sight_range, self.spec = name, sight_range, task.spec
        self.env_state = jax.tree.map(np.asarray, env_state)
        self.types = [unit.name for unit in task.simulator.units.types]
        self.allies = range(task.spec.agents)
        self.enemies = range(task.spec.agents, len(self.types))

    def get_status_features(self, unit):
        health, shield, _, *bits = UNIT_DATA[self.name][self.types[unit]]
        shields = [self.env_state.shield[unit] / shield] if shield else []
        return [
            self.env_state.health[unit] / health,
            *shields,
            *bits[unit in self.enemies],
        ]

    def get_offset(self, agent, unit):
        x, y = self.env_state.x, self.env_state.y
        dx, dy = x[unit] - x[agent], y[unit] - y[agent]
        return math.hypot(dx, dy), dx, dy

    def is_visible(self, agent, unit):
        return (
            self.env_state.health[unit] > 0
            and self.get_offset(agent, unit)[0] < self.sight_range
        )

    def is_pathable(self, x, y):
        if self.name == "2c_vs_64zg":
            is_ground = (6 <= y <= 19 and 2 <= x <= 29) or (
                y in (5, 20) and 3 <= x <= 28
            )
            south_face = 4 <= x <= 27 and y in (12, 13)
            return (
                is_ground and not south_face and not (x in (5, 6, 25, 26) and y >= 18)
            )
        return 2 <= x <= 29 and 7 <= y <= 24

    def compute_mask(self, agent):
        if self.env_state.health[agent] == 0:
            return [True] + [False] * (self.spec.actions - 1)
        x, y = self.env_state.x[agent], self.env_state.y[agent]
        neighbours = [(x, y + 1), (x, y - 1), (x + 1, y), (x - 1, y)]
        is_healer = self.types[agent] == "medivac"
        targets = [
            self.is_visible(agent, unit)
            and self.get_offset(agent, unit)[0] <= 6
            and not (is_healer and self.types[unit] == "medivac")
            for unit in (self.allies if is_healer else self.enemies)
        ]
        mask = [False, True, *(self.is_pathable(int(a), int(b)) for a, b in neighbours)]
        return mask + targets + [False] * (len(self.enemies) - len(targets))

    def compute_obs(self, agent):
        if self.env_state.health[agent] == 0:
            return [0] * self.spec.obs_size
        legal = self.compute_mask(agent)
        flags = dict(zip(self.enemies, legal[6:], strict=True))
        flags |= {ally: 1 for ally in self.allies if ally != agent}
        obs = legal[2:6]
        for unit, flag in flags.items():
            position = [
                length / self.sight_range for length in self.get_offset(agent, unit)
            ]
            block = [flag, *position, *self.get_status_features(unit)]
            obs += block if self.is_visible(agent, unit) else [0] * len(block)
        return obs + self.get_status_features(agent)

    def compute_state(self):
        env_state, state = self.env_state, []
        for unit, type_name in enumerate(self.types):
            health, *other_features = self.get_status_features(unit)
            cooldown_or_energy = (
                env_state.energy
                if type_name == "medivac"
                else env_state.cooldown.clip(0)
            )
            ally_features = [
                cooldown_or_energy[unit] / UNIT_DATA[self.name][type_name][2]
            ] * (unit in self.allies)
            position = [(env_state.x[unit] - 16) / 28, (env_state.y[unit] - 16) / 28]
            block = [health, *ally_features, *position, *other_features]
            state += block if health else [0] * len(block)
        return state + np.eye(self.spec.actions)[env_state.action].ravel().tolist()


@pytest.mark.parametrize(
    ("name", "sight_range"), [("2s3z", 9), ("MMM2", 9), ("2c_vs_64zg", 9), ("MMM2", 4)]
)
def test_views_match_smac_reference(name, sight_range):
    task = make_battle(name, sight_range=sight_range)
    for seed in range(12):
        env_state = make_random_state(task, seed)
        view, reference = (
            task.observe(env_state),
            SmacReference(name, task, env_state, sight_range),
        )
        assert view.legal.tolist() == [
            reference.compute_mask(agent) for agent in reference.allies
        ]
        obs = np.array(
            [reference.compute_obs(agent) for agent in reference.allies], float
        )
        np.testing.assert_allclose(view.obs, obs, atol=1e-6)
        np.testing.assert_allclose(view.state, reference.compute_state(), atol=1e-6)


@pytest.mark.parametrize("name", UNIT_DATA)
def test_load_state_reproduces_view(name):
    task = make_battle(name, sight_range=9)
    view = task.observe(make_random_state(task, 0))
    _, step = task.load_state(np.asarray(view.state), KEY)
    for loaded, original in zip(step[:4], view, strict=True):
        np.testing.assert_allclose(loaded, original, atol=1e-5)


def test_enemy_out_of_sight_affects_only_global_state():
    task = make_battle("2s3z", sight_range=9)
    env_state = task.start(KEY)
    before = task.observe(env_state)
    after = task.observe(env_state._replace(y=env_state.y.at[-1].add(3)))
    assert (before.obs == after.obs).all()
    assert (before.state != after.state).any()


def compute_health_outcome(name, before=(), after=(), step_count=1, **settings):
    """Return the outcome between two lists of (unit indices, health) assignments."""
    simulator = make_battle(name, **settings).simulator
    env_state = make_battle(name).start(KEY)
    env_state = jax.tree.map(lambda leaf: np.asarray(leaf)[..., None], env_state)

    def apply_changes(*changes):
        health = env_state.health.copy()
        for unit_indices, value in changes:
            health[unit_indices] = value
        shield = None if env_state.shield is None else env_state.shield * (health > 0)
        next_state = env_state._replace(
            health=health, shield=shield, step_count=env_state.step_count + step_count
        )
        return jax.tree.map(jnp.asarray, next_state)

    env_states = apply_changes(*before), apply_changes(*before, *after)
    outcome = reward.compute_outcome(
        simulator.units, simulator.settings, simulator.limit, *env_states
    )
    return jax.tree.map(lambda leaf: leaf.item(), outcome)


def test_every_map_is_described():
    assert list(maps.get_descriptions()) == list(SMAC_SIZES)


@pytest.mark.parametrize("name", SMAC_SIZES)
def test_sizes_and_reward_scale_match_smac(name):
    spec = make_battle(name).spec
    *sizes, max_reward = SMAC_SIZES[name]
    assert [
        spec.agents,
        spec.obs_size,
        spec.state_size,
        spec.actions,
        spec.limit,
    ] == sizes
    damage_outcome = compute_health_outcome(name, before=[(-1, 30)], after=[(-1, 24)])
    assert damage_outcome == (pytest.approx(6 * 20 / max_reward), False, False, False)
    win_outcome = compute_health_outcome(name, after=[(slice(spec.agents, None), 0)])
    assert win_outcome == (pytest.approx(20), True, False, True)


def test_kill_rewards_remaining_health_plus_ten_and_ignores_ally_losses():
    outcome = compute_health_outcome(
        "3m", before=[(3, 3)], after=[(3, 0), (0, 0), (1, 9)]
    )
    assert outcome == (pytest.approx(13 * 20 / 365), False, False, False)


@pytest.mark.parametrize(
    ("healed", "default_reward", "smac_reward"), [(40, 0, 10 - 6), (32, 6 - 2, 6 - 2)]
)
def test_enemy_regeneration_is_rewarded_only_with_pay_for_recovery(
    healed, default_reward, smac_reward
):
    change = {"before": [(10, 30)], "after": [(10, healed), (11, 45 - 6)]}
    scale = 20 / 1205
    assert compute_health_outcome("MMM2", **change).reward == pytest.approx(
        default_reward * scale
    )
    smac_outcome = compute_health_outcome("MMM2", **change, pay_for_recovery=True)
    assert smac_outcome.reward == pytest.approx(smac_reward * scale)


@pytest.mark.parametrize(
    ("name", "dead", "won"),
    [
        ("3m", [slice(0, 3)], False),
        ("3m", [slice(0, 6)], False),
        ("MMM2", [slice(0, 9)], False),
        ("MMM2", [slice(10, 21)], True),
        ("MMM2", [slice(0, 9), slice(10, 22)], False),
    ],
    ids=[
        "defeat",
        "draw",
        "only ally Medivac",
        "only enemy Medivac",
        "only one Medivac",
    ],
)
def test_team_without_armed_unit_loses(name, dead, won):
    outcome = compute_health_outcome(
        name, after=[(unit_indices, 0) for unit_indices in dead], step_count=1000
    )
    assert outcome[1:] == (True, False, won)


def test_step_limit_truncates_and_terminates_only_with_terminal_timeout():
    assert compute_health_outcome("3m", step_count=59)[1:] == (False, False, False)
    assert compute_health_outcome("3m", step_count=60)[1:] == (False, True, False)
    assert compute_health_outcome("3m", step_count=60, terminal_timeout=True)[1:] == (
        True,
        True,
        False,
    )


@pytest.mark.parametrize("name", SMAC_SIZES)
def test_spawn_positions_are_sorted_disjoint_and_pathable(name):
    simulator = make_battle(name).simulator
    units, (x, y) = simulator.units, simulator.spawn_positions[..., 77]
    type_order = maps.load_map(name).ally_types or [units.types[0].name]
    allies = [
        (type_order.index(units.types[i].name), x[i], y[i])
        for i in range(units.n_allies)
    ]
    assert allies == sorted(allies)
    gaps = (
        np.hypot(x[:, None] - x, y[:, None] - y)
        - units.collision_radius
        - units.collision_radius.T
    )
    assert gaps[units.collides[..., 0]].min() > -1e-4
    assert terrain.is_pathable(simulator.layout, x, y).all()


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        # 4 + 2 x 5 + 4 x 5 + 1, and 5 x 4 + 2 x 3 + 5 x 8.
        ("5m_vs_2m", (5, 35, 66, 8)),
        ("4z", (4, 4 + 4 * 6 + 3 * 6 + 2, 4 * 5 + 4 * 4 + 4 * 10, 10)),
        # Four unit types give four type bits, and only the enemy has shields.
        ("2h1b_vs_3zg1s", (3, 4 + 4 * 10 + 2 * 9 + 5, 3 * 8 + 4 * 8 + 3 * 10, 10)),
    ],
)
def test_custom_map_sizes_match_smac_formulas(name, sizes):
    spec = hs.make_task(f"battle/{name}").spec
    assert (spec.agents, spec.obs_size, spec.state_size, spec.actions) == sizes


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("3q_vs_2m", "Unknown unit code 'q'"),
        ("3m_vs_2v", "at least one unit with a weapon"),
        ("0m_vs_2m", "at least one unit with a weapon"),
        ("999999999m", "at most 100"),
        ("100c", "no space"),
        ("5M_vs_2M", "Did you mean 'battle/5m_vs_2m'"),
    ],
)
def test_invalid_custom_map_is_rejected(name, message):
    with pytest.raises(hs.UsageError, match=message):
        hs.make_task(f"battle/{name}")


def test_2m_vs_1z_samples_enemy_goal_between_marines():
    task = make_battle("2m_vs_1z")
    env_states = task.batched(200).start(jax.random.split(KEY, 200))
    assert env_states.x[:2, 0].tolist() == [13, 19]
    assert 13 <= env_states.goal_x.min() < 13.5 < 18.5 < env_states.goal_x.max() <= 19


def test_corridor_choke_point_is_two_cells_wide():
    cells = terrain.make_pathing_grid(maps.load_layout("corridor"))
    assert np.flatnonzero(cells[:, 12] & cells[:, 13]).tolist() == [12, 13]
