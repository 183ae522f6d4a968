"""A study's `[slurm]` table: the resources of each run. It loads without JAX."""

import math
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from halfsight.utils.settings import (
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    Settings,
)

# These are written into a batch script, so whitespace and quoting are not allowed.
SbatchValue = Annotated[str, Field(pattern=r"^[\w.,:&|*+\[\]-]*$")]
_TIME_PATTERN = re.compile(r"(?:(\d+)-)?(\d+)(?::(\d+))?(?::(\d+))?")

# sbatch options that a setting controls, by the name of the setting.
_OPTION_SETTINGS = {
    **{name: name for name in ("partition", "time", "account", "qos", "constraint")},
    "gpus-per-node": "gpus",
    "cpus-per-task": "cpus",
    "mem": "memory",
    "array": "array_size",
}
# sbatch options that would break submitting, monitoring or requeuing the jobs.
_RESERVED_OPTIONS = (
    *("job-name", "output", "error", "open-mode", "signal", "requeue", "no-requeue"),
    *("nodes", "ntasks-per-node", "cpus-per-gpu", "clusters"),
    *("wrap", "wait", "quiet", "parsable", "test-only"),
)


def _validate_sbatch_options(options: dict[str, Any]) -> dict[str, Any]:
    """Return the options under sbatch's own names, without those that are false."""
    validated = {}
    for key, value in options.items():
        name = key.replace("_", "-")
        if not re.fullmatch(r"[a-z][a-z0-9-]*", name):
            raise ValueError(f"expected a long option without dashes, got {key!r}")
        # sbatch accepts any unambiguous prefix. --gpus is an option in its own right.
        for option in (*_OPTION_SETTINGS, *_RESERVED_OPTIONS):
            if option.startswith(name) and name != "gpus":
                setting = _OPTION_SETTINGS.get(option)
                remedy = f"set slurm.{setting}" if setting else "Halfsight reserves it"
                raise ValueError(f"--{option} cannot be passed here: {remedy}")
        # A line break would start a command, and sbatch parses quotes unlike a shell.
        is_safe = str(value).isprintable() and not set(str(value)) & set("'\"\\")
        if not (isinstance(value, str | int | float) and is_safe):
            raise ValueError(
                f"{key} must be a boolean, a number, or one line of text without "
                "quotes or backslashes"
            )
        if value is not False:
            validated[name] = value
    return validated


SbatchOptions = Annotated[dict[str, Any], AfterValidator(_validate_sbatch_options)]


def _parse_minutes(value: object) -> int | float:
    """Convert Slurm's time formats to minutes: M, M:S, H:M:S, D-H, D-H:M, D-H:M:S."""
    if not isinstance(value, int | float):
        if not (match := _TIME_PATTERN.fullmatch(str(value).strip())):
            raise ValueError(
                "expected minutes, or a time such as 4:00:00 or 2-00:00:00"
            )
        days, *groups = match.groups()
        parts = [int(part) for part in groups if part is not None]
        if days is None and len(parts) < 3:
            parts.insert(0, 0)
        hours, minutes, seconds = [*parts, 0, 0][:3]
        return (int(days or 0) * 24 + hours) * 60 + minutes + math.ceil(seconds / 60)
    return value


class SlurmSettings(Settings):
    """The Slurm resources that a study requests for each run."""

    partition: SbatchValue = ""
    """The partition. An empty string selects the cluster's default."""
    time: Annotated[PositiveInt, Field(ge=3), BeforeValidator(_parse_minutes)] = 240
    """The time limit in minutes. An unfinished run is requeued 90 seconds before it."""
    gpus: NonNegativeInt = 0
    """GPUs per run."""
    cpus: PositiveInt = 1
    """CPU cores per run."""
    memory: Annotated[PositiveFloat, Field(le=100_000)] | None = None
    """Gigabytes per run; by default, 1.5 times the largest run's estimate."""
    account: SbatchValue = ""
    """The value of sbatch's --account."""
    qos: SbatchValue = ""
    """The value of sbatch's --qos."""
    constraint: SbatchValue = ""
    """The value of sbatch's --constraint."""
    at_once: PositiveInt = 256
    """The maximum number of concurrent runs in one job array."""
    array_size: PositiveInt = 1000
    """The maximum runs in one job array. It must not exceed Slurm's MaxArraySize."""
    sbatch: SbatchOptions = Field(default_factory=dict)
    """Further long options of sbatch, such as `gres`. A flag's value is true."""

    @property
    def has_sbatch_memory(self) -> bool:
        """Whether `sbatch` has an option that Slurm refuses together with --mem."""
        return not self.sbatch.keys().isdisjoint({"mem-per-cpu", "mem-per-gpu"})

    @model_validator(mode="after")
    def _check_memory_is_set_once(self) -> "SlurmSettings":
        if self.memory and self.has_sbatch_memory:
            raise ValueError(
                "Set either slurm.memory or sbatch's mem-per-cpu or mem-per-gpu"
            )
        return self
