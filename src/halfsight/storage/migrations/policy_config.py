"""Migrates a policy file's config from format 1 to format 2."""

from typing import Any

# The values of the keys that format 1 files can lack.
_DEFAULTS = {
    "aim": False,
    "talk": "none",
    "bits": 1,
    "exchanges": 1,
    "silent": False,
    "set_width": 0,
    "hold": 1,
    "slots": 1,
    "receivers": 1,
}
_RENAMED_KEYS = {"shared": "share_weights", "receivers": "receiver_count"}
# By format 1 name: the format 2 name, and the format 1 keys that the component keeps.
_CONTROLLERS = {
    "greedy": ("greedy", ("spec", "width", "recurrent", "aim")),
    "actor": ("ddpg", ("spec", "width", "shared", "set_width")),
}
_CHANNELS = {
    "none": ("none", ()),
    "noisy": ("dial", ("bits",)),
    "chosen": ("rial", ("bits",)),
    "averaging": ("commnet", ("exchanges", "silent")),
    "relay": ("gumbel_medium", ("slots", "receivers")),
    "silent": ("none", ()),
    "everything": ("all_to_all", ()),
    "wired": ("oracle_medium", ()),
    "learnt": ("learned_medium", ("hold", "slots", "receivers")),
}


def migrate_policy_config(config: dict[str, Any]) -> dict[str, Any]:
    """Return the format 2 equivalent of `config`, whose values it does not validate.

    Args:
        config: The decoded `team` metadata of a format 1 policy file.

    Raises:
        ValueError: If `config` lacks a required key, or names an unknown controller or
            channel.
    """
    values = _DEFAULTS | config
    channel_key = "talk" if values.get("kind") == "greedy" else "channel"
    controller = _migrate_component(values, "kind", _CONTROLLERS)
    return controller | {"channel": _migrate_component(values, channel_key, _CHANNELS)}


def _migrate_component(
    values: dict[str, Any], name_key: str, table: dict[str, tuple[str, tuple[str, ...]]]
) -> dict[str, Any]:
    old_name = values.get(name_key)
    if not isinstance(old_name, str) or old_name not in table:
        raise ValueError(
            f"Invalid format 1 policy config: expected one of {sorted(table)} for "
            f"{name_key!r}, got {old_name!r}."
        )
    name, keys = table[old_name]
    if missing := [key for key in keys if key not in values]:
        raise ValueError(f"Invalid format 1 policy config: missing keys {missing}.")
    return {"name": name} | {_RENAMED_KEYS.get(key, key): values[key] for key in keys}
