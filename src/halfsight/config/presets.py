"""Named changes to a recipe, for hardware unlike the CPUs that it was tuned on."""

from typing import Literal

from halfsight.errors import UsageError
from halfsight.tasks.registry import runs_in_python

Preset = Literal["none", "gpu"]

# A GPU takes about as long on a large batch as on a small one. So each rollout and
# update is 8 times as large, and there are half as many of them.
_BATCH_FACTOR, _STEP_FACTOR = 8, 4
_GPU_FACTORS = {
    "train": {"steps": _STEP_FACTOR},
    "eval": {"every": _STEP_FACTOR},
    "method": dict.fromkeys(("envs", "batch", "update_every"), _BATCH_FACTOR)
    | dict.fromkeys(("replay", "anneal_steps", "epsilon_steps"), _STEP_FACTOR),
}


def get_preset_factors(preset: Preset, task: str) -> dict[str, dict[str, int]]:
    """Return the multiplier of each recipe setting, by group."""
    if preset == "none":
        return {}
    if runs_in_python(task):
        raise UsageError(
            f"The {preset} preset is for tasks that run on the GPU too, and {task} "
            "runs in Python. Leave the preset out: a GPU is used without it."
        )
    return _GPU_FACTORS
