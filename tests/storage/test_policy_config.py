"""The config in a policy file: round trips, validation and the format 1 migration."""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import pytest
from safetensors import safe_open
from toys import KEY, Clock, make_learner

from halfsight.storage import policy_config
from halfsight.storage.migrations.policy_config import migrate_policy_config

FORMAT_1 = Path(__file__).with_name("stored") / "format-1"
POLICY_FILES = sorted(
    [*FORMAT_1.rglob("policy.safetensors"), *FORMAT_1.rglob("best.safetensors")]
)
SPEC = {"agents": 2, "obs_size": 1, "state_size": 1, "actions": 2, "limit": 3}
GREEDY_CONFIG = {
    "name": "greedy",
    "spec": SPEC,
    "channel": {"name": "none"},
    "width": 4,
    "recurrent": True,
    "aim": False,
}
CHANNEL_CLASS_NAMES = {
    "none": "NoChannel",
    "noisy": "DialChannel",
    "chosen": "RialChannel",
    "averaging": "CommNetChannel",
    "relay": "GumbelMedium",
    "silent": "NoChannel",
    "everything": "AllToAllChannel",
    "wired": "OracleMedium",
    "learnt": "LearnedMedium",
}


def route_from_first_agent(obs):
    return jnp.zeros(len(obs), int)


class OracleOnly:
    def get_oracle_route(self):
        return route_from_first_agent

    def get_factory(self, role, config):
        raise AssertionError("A built-in policy needs no plug-in.")


def build_shapes(config):
    return jax.eval_shape(lambda: config.build(OracleOnly()))


@pytest.mark.parametrize(
    ("method", "settings"),
    [
        ("vdn", {"recurrent": False}),
        ("vdn", {"slots": 2, "medium": "broadcast"}),
        ("commnet", {"exchanges": 3, "silent": True}),
        ("dial", {"bits": 3, "message_noise": 0}),
        ("rial", {"bits": 3}),
        ("ddpg", {"share_weights": False}),
        ("meta-agent", {}),
        ("ddpg-oc", {}),
        ("maddpg-m", {"slots": 2, "test_hold": 3, "share_weights": False}),
    ],
)
def test_config_rebuilds_the_controllers_structure_and_shapes(method, settings):
    task = Clock(agents=3)
    task.oracle_route = route_from_first_agent
    learner = make_learner(method, task, **settings)
    controller = jax.eval_shape(lambda: learner.get_controller(learner.init(KEY)))
    config = policy_config.parse_policy_config(
        policy_config.serialise_controller(controller)
    )
    assert config.spec == task.spec
    assert jax.tree.flatten(build_shapes(config)) == jax.tree.flatten(controller)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"name": "json:loads"}, "Expected a name among"),
        ({"name": ["greedy"]}, "Expected a name among"),
        ({"width": 0}, "width"),
        ({"depth": 1}, "depth"),
        ({"spec": SPEC | {"agents": 0}}, "at least 1"),
        ({"spec": SPEC | {"bounds": {"low": 0}}}, "spec"),
        ({"channel": "none"}, "Expected a name among"),
        ({"channel": {"name": "all_to_all"}}, "Expected a name among"),
        ({"channel": {"name": "dial"}}, "bits"),
        ({"channel": {"name": "dial", "bits": 8193}}, "8192"),
        ({"channel": {"name": "rial", "bits": 11}}, "equal to 10"),
        ({"channel": {"name": "commnet", "exchanges": 17, "silent": False}}, "to 16"),
        (
            {"channel": {"name": "gumbel_medium", "slots": 33, "receiver_count": 1}},
            "equal to 32",
        ),
    ],
)
def test_invalid_field_is_rejected(changes, message):
    assert policy_config.parse_policy_config(json.dumps(GREEDY_CONFIG)).width == 4
    with pytest.raises(ValueError, match=message):
        policy_config.parse_policy_config(json.dumps(GREEDY_CONFIG | changes))


@pytest.mark.parametrize("text", ["", "[]", "null", "[" * 2000], ids=len)
def test_text_that_is_not_a_json_object_is_rejected(text):
    with pytest.raises(ValueError, match="validation error"):
        policy_config.parse_policy_config(text)


@pytest.mark.parametrize(
    "path", POLICY_FILES, ids=lambda path: path.relative_to(FORMAT_1).as_posix()
)
def test_migrated_format_1_config_builds_the_stored_tensor_shapes(path):
    with safe_open(path, "numpy") as file:
        old_config = json.loads(file.metadata()["team"])
        stored_shapes = {
            name: tuple(file.get_slice(name).get_shape())
            for name in file.keys()  # noqa: SIM118
        }
    config = policy_config.parse_policy_config(
        json.dumps(migrate_policy_config(old_config))
    )
    controller = build_shapes(config)
    old_channel_name = old_config.get("talk", old_config.get("channel", "none"))
    assert type(controller.channel).__name__ == CHANNEL_CLASS_NAMES[old_channel_name]
    assert controller.to_config() == config
    # The release stored no rounding residuals for its normalisers.
    shapes = [
        leaf.shape
        for key_path, leaf in jax.tree.leaves_with_path(controller)
        if "residuals" not in jax.tree_util.keystr(key_path)
    ]
    assert sorted(shapes) == sorted(stored_shapes.values())


def test_migration_keeps_values_that_do_not_affect_shapes():
    common = {"spec": SPEC, "width": 4}
    commnet = {"kind": "greedy", "recurrent": True, "talk": "averaging", "silent": True}
    assert migrate_policy_config(common | commnet) == GREEDY_CONFIG | {
        "channel": {"name": "commnet", "exchanges": 1, "silent": True}
    }
    maddpg_m = {"kind": "actor", "shared": True, "channel": "learnt", "hold": 3}
    assert migrate_policy_config(common | maddpg_m)["channel"]["hold"] == 3


@pytest.mark.parametrize(
    "config", [{}, {"kind": ["greedy"]}, {"kind": "greedy"}, {"kind": "actor"}]
)
def test_migration_rejects_incomplete_format_1_config(config):
    with pytest.raises(ValueError, match="Invalid format 1 policy config"):
        migrate_policy_config(config)
