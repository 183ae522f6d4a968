"""The settings of external environments. It loads without JAX."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

import tomli_w
from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from halfsight.utils.imports import is_import_path
from halfsight.utils.parsing import parse_literal
from halfsight.utils.settings import (
    CommandLineValue,
    NonNegativeInt,
    PositiveFloat,
    Settings,
    normalise_keys,
)

_GYM_PACKAGES = {"Foraging-": "lbforaging", "rware-": "rware"}
"""The packages that register the Gymnasium IDs with these prefixes."""


class FactorySettings(Settings):
    """Passes each undeclared option to the task's factory, as a keyword argument."""

    model_config = ConfigDict(extra="allow")

    @classmethod
    def normalise_keys(cls, values: Mapping[str, Any]) -> dict[str, Any]:
        # A factory's arguments keep their case: mpe2 has an `N`.
        return normalise_keys(values, cls.model_fields)

    @model_validator(mode="before")
    @classmethod
    def _parse_options(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = dict(values)
        for name in values.keys() - cls.model_fields.keys():
            if isinstance(values[name], CommandLineValue):
                values[name] = parse_literal(values[name])
            try:
                tomli_w.dumps({name: values[name]})
            except TypeError:
                raise ValueError(
                    f"A run cannot record task.{name} = {values[name]!r}. Options are "
                    "numbers, strings, booleans, and lists or tables of them: set "
                    "any other value inside a custom factory"
                ) from None
        return values

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments for the factory."""
        return dict(self.model_extra or {})


class ExternalSettings(FactorySettings):
    """The settings of every adapter."""

    team_reward: Literal["mean", "sum"] = "mean"
    """Team reward: the agents' mean (a shared reward counts once) or their sum."""
    step_limit: Annotated[NonNegativeInt, Field(le=10_000_000)] = 0
    """Episodes are truncated after this many steps; 0 leaves it to the environment."""
    action_limit: PositiveFloat = 10.0
    """Maximum distance of an unbounded action from its other bound, or from 0."""
    grid_axes: Literal["auto", "hwc", "chw"] = "auto"
    """Axis order of observations of rank 3: channels last (hwc) or first (chw)."""
    align_fields: bool = True
    """Give each field of unequal Dict observations one position for all agents."""


class PythonEnvSettings(ExternalSettings):
    """The settings of an environment that runs in worker processes."""

    workers: Annotated[NonNegativeInt, Field(le=1024)] = 0
    """Worker processes that step the environments; 0 selects one per core."""
    win_key: str = ""
    """The info key that reports a win; by default won, battle_won or is_success."""
    joined_state: bool = False
    """Use the concatenated observations as the state, even if there is a state()."""


class AutoRewardSettings(PythonEnvSettings):
    """The settings of a factory, which may or may not make a gridworld."""

    team_reward: Literal["auto", "mean", "sum"] = "auto"  # pyright: ignore[reportIncompatibleVariableOverride]
    """Team reward: auto is the sum for lbforaging and rware, or else the mean."""


class GridworldSettings(PythonEnvSettings):
    """The settings of the registered IDs of lbforaging and rware."""

    team_reward: Literal["mean", "sum"] = "sum"
    """Team reward: the sum of the agents' rewards, or their mean."""


class SmacSettings(PythonEnvSettings):
    """The settings of a SMAC map."""

    difficulty: Annotated[str, BeforeValidator(str)] = "7"
    """Difficulty of StarCraft II's built-in AI."""


def find_gym_package(env_id: str) -> str | None:
    """Return the known package that registers `gym/<env_id>`, or None."""
    source, _, name = env_id.rpartition(":")
    for prefix, package in _GYM_PACKAGES.items():
        if name.startswith(prefix) and source in ("", package):
            return package
    return None


def get_gym_settings_class(env_id: str) -> type[Settings]:
    """Return the settings class of `gym/<env_id>`."""
    # These divide the team reward among the agents, and their papers report the sum.
    if find_gym_package(env_id):
        return GridworldSettings
    return AutoRewardSettings if is_import_path(env_id) else PythonEnvSettings


def gym_runs_user_code(env_id: str) -> bool:
    """Return whether making `gym/<env_id>` imports a user's module."""
    return is_import_path(env_id) and not find_gym_package(env_id)
