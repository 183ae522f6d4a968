"""`Policy`, and the file that stores it."""

import contextlib
import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Num

from halfsight.core.capabilities import SupportsOracleRoute
from halfsight.core.offsets import shift_nonzero
from halfsight.core.task import Task
from halfsight.core.types import Carry, Spec
from halfsight.errors import UsageError
from halfsight.networks.controllers.base import PolicyConfig, PolicyController
from halfsight.networks.controllers.resizing import resize_controller
from halfsight.networks.user_code import OracleRoute
from halfsight.storage import policy_config, tensors
from halfsight.storage.migrations.policy_config import migrate_policy_config
from halfsight.storage.migrations.tensors import migrate_tensors
from halfsight.storage.run_directory import Row, Run, is_row
from halfsight.utils.plugins import (
    Plugin,
    PluginConfig,
    PluginFactory,
    get_class_name,
    make_missing_plugin_error,
)


class Policy:
    """A trained decentralised policy. It acts greedily, and never sees the state.

    Attributes:
        spec: The `Spec` of the task that it was trained on.
    """

    def __init__(self, controller: PolicyController) -> None:
        self.controller = controller
        self.spec = controller.spec
        self._obs_shift = None
        if self.spec.obs_offsets:
            self._obs_shift = -self.spec.dense_obs_offsets
        # Closing over the weights keeps them out of every call's dispatch.
        self._act = jax.jit(self._validate_and_act)

    def reset(self) -> Carry:
        """Return the memory (recurrent state) with which each episode starts."""
        return self.controller.reset()

    def act(
        self, obs: Any, legal: Any, memory: Carry
    ) -> tuple[Num[Array, " agent ..."], Carry]:
        """Select each agent's greedy action.

        Args:
            obs: Observations [agent, feature], as the environment gives them.
            legal: The action mask [agent, action], or None if all actions are legal.
            memory: The recurrent state, from `reset` or the previous call.

        Returns:
            The actions, as [agent] or continuous [agent, action], and the next memory.

        Raises:
            UsageError: If `obs` or `legal` has the wrong shape.
        """
        if legal is None:
            legal = np.ones((self.spec.agents, self.spec.actions), bool)
        obs = _as_array(obs)
        if self._obs_shift is not None and obs.shape == self._obs_shift.shape:
            obs = shift_nonzero(np.asarray(obs), self._obs_shift)
        return self._act(obs, _as_array(legal), memory)

    def _validate_and_act(
        self, obs: Array, legal: Array, memory: Carry
    ) -> tuple[Num[Array, " agent ..."], Carry]:
        spec = self.spec
        for name, array, size in (
            ("obs", obs, spec.obs_size),
            ("legal", legal, spec.actions),
        ):
            if array.shape != (spec.agents, size):
                raise UsageError(
                    f"This policy takes {name} of shape {(spec.agents, size)}, "
                    f"a row for each agent, not {array.shape}."
                )
        return self.controller.act(obs.astype(jnp.float32), legal.astype(bool), memory)


def _as_array(value: Any) -> Any:
    return value if isinstance(value, jax.Array) else np.asarray(value)


def save_policy(
    path: Path, controller: PolicyController, scores: Row | None = None
) -> None:
    """Write a policy file, with the `scores` of the evaluation that it was saved at."""
    metadata = {
        "controller": policy_config.serialise_controller(controller),
        "scores": json.dumps(scores),
    }
    tensors.save(path, controller, metadata)


def read_saved_scores(path: Path) -> list[Row]:
    """Return the scores in a policy file as a log of one row, or of none."""
    with contextlib.suppress(ValueError, RecursionError):
        if is_row(scores := json.loads(tensors.load(path).metadata.get("scores", ""))):
            return [scores]
    return []


def read_policy_spec(path: Path) -> Spec:
    """Return the spec of the task that the policy in `path` was trained on."""
    return _read_policy_file(path)[1].spec


def _read_policy_file(path: Path) -> tuple[tensors.TensorFile, PolicyConfig]:
    file = tensors.load(path)
    try:
        if file.format == 1:
            text = json.dumps(migrate_policy_config(json.loads(file.metadata["team"])))
        else:
            text = file.metadata["controller"]
        return file, policy_config.parse_policy_config(text)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise UsageError(f"{path} does not hold a Halfsight policy.") from None


@dataclasses.dataclass
class _SuppliedCode:
    """The task and plug-ins that the user gave for the policy in `path`."""

    path: Path
    task: Any
    plugins: Mapping[str, Plugin]

    def get_oracle_route(self) -> OracleRoute:
        task = self.task
        if not isinstance(task, Task):
            task = Run.open(self.path.parent).make_task(task)
        if not isinstance(task, SupportsOracleRoute):
            raise UsageError(
                f"The policy in {self.path} needs a task with an oracle route."
            )
        return task.oracle_route

    def get_factory(self, role: str, config: PluginConfig) -> PluginFactory:
        plugin = self.plugins[role]
        if get_class_name(plugin) != config.class_name:
            raise UsageError(
                f"{self.path} was trained with the {role} {config.class_name}, not "
                f"{plugin}."
            )
        return PluginFactory.create(role, plugin, config.options)


def load_controller(
    path: Path, task: Any = None, plugins: Mapping[str, Plugin] | None = None
) -> PolicyController:
    """Load the controller in a policy file. No code that it names is imported.

    Args:
        path: The policy file.
        task: The source of an oracle route, if the controller needs one. It defaults
            to the task of the run that holds `path`.
        plugins: The loaded plug-ins, by role.

    Raises:
        UsageError: If the file is not an intact policy, or a plug-in is missing.
    """
    file, config = _read_policy_file(path)
    plugins, run = plugins or {}, Run(path.parent)
    if roles := [x for x in config.plugin_configs if x not in plugins]:
        recorded = run.plugin_references if run.config_file.exists() else {}
        references = {
            role: recorded.get(
                role, f"FILE.py:{config.plugin_configs[role].class_name}"
            )
            for role in roles
        }
        raise make_missing_plugin_error(references, str(path))
    shapes = jax.eval_shape(lambda: config.build(_SuppliedCode(path, task, plugins)))
    return jax.device_put(_fill_controller(shapes, file, path))


def load_resized_controller(
    path: Path, task: Task, plugins: Mapping[str, Plugin]
) -> tuple[PolicyController, bool]:
    """Load a controller as `load_controller` does, for the team size of `task`.

    Returns:
        The controller, and whether it was resized. It is unchanged if it has the sets
        of `task` already, or if its weights depend on their sizes.
    """
    controller = load_controller(path, task, plugins)
    source, spec = controller.spec, task.spec
    if (source.agents, source.sets) == (spec.agents, spec.sets):
        return controller, False
    resized = resize_controller(controller, spec, _SuppliedCode(path, task, plugins))
    return (controller, False) if resized is None else (resized, True)


def load_controller_like(controller: PolicyController, path: Path) -> PolicyController:
    """Return the controller in `path`, which has the structure of `controller`."""
    return _fill_controller(controller, tensors.load(path), path)


def _fill_controller(shapes: Any, file: tensors.TensorFile, path: Path) -> Any:
    arrays = migrate_tensors(shapes, file.arrays) if file.format == 1 else file.arrays
    return tensors.fill(shapes, arrays, path)
