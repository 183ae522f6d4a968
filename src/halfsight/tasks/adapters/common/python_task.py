"""The `Task` of an environment that runs in Python."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Num, PRNGKeyArray

from halfsight.core.layout import ObservationLayout
from halfsight.core.task import MAX_EPISODE_STEPS, Task, make_endless_episode_error
from halfsight.core.types import Outcome, Spec, View
from halfsight.errors import UsageError
from halfsight.tasks.adapters.common.base import EnvAdapter
from halfsight.tasks.adapters.common.env_factory import EnvFactory
from halfsight.tasks.adapters.common.episode_runner import EnvInfo, EpisodeRunner
from halfsight.tasks.adapters.common.optional_methods import attach_optional_methods
from halfsight.tasks.adapters.common.probe import probe_env, probe_rewards
from halfsight.tasks.adapters.common.properties import describe_properties
from halfsight.tasks.adapters.common.user_errors import DeferredErrors, wrap_user_errors
from halfsight.tasks.vector.pool import pickle_env_factory
from halfsight.tasks.vector.subprocess_env import (
    Rows,
    SubprocessVectorEnv,
    derive_seed,
    request_stop,
)
from halfsight.utils.stalls import report_stall


@contextlib.contextmanager
def _open_probe_env(env_factory: EnvFactory) -> Iterator[EnvAdapter]:
    with (
        report_stall("The environment's probe episode"),
        wrap_user_errors(),
        contextlib.closing(env_factory(0)) as adapter,
    ):
        yield adapter


class PythonEnvTask(Task):
    """A PettingZoo, Gymnasium or PyMARL environment, which is probed on construction.

    Its `env_state` is only the latest encoded step: the rest is inside the environment
    object. So `reset` and `step` run one episode at a time, and cannot be compiled.

    Args:
        env_factory: Makes instances of the environment.
        max_eval_envs: Maximum parallel evaluation environments per device.

    Raises:
        UsageError: If the environment violates its interface, or `env_factory` cannot
            be pickled.
        TrainingError: If the environment raises an exception during the probe.
    """

    pure = False

    def __init__(self, env_factory: EnvFactory, max_eval_envs: int = 16) -> None:
        self.env_factory = env_factory
        self.max_eval_envs = max_eval_envs
        with _open_probe_env(env_factory) as adapter:
            self._probe = probe_env(adapter)
        self.step_seconds = self._probe.step_seconds
        self.pickled_factory = pickle_env_factory(env_factory)
        self.deferred_errors = DeferredErrors()
        # It is closed, and kept for its names, spaces and optional methods.
        self._adapter = adapter
        self._runner: EpisodeRunner | None = None
        self._latest_row: Rows | None = None
        self._set_env_info(self._probe.env_info)

    @property
    def names(self) -> list[str]:
        return self._adapter.agent_names

    @functools.cached_property
    def setup_warnings(self) -> tuple[str, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Computed on first use, because the reward probe runs more episodes."""
        warnings = [*self._probe.warnings, *self.env_info.structure.warnings]
        if self._probe.has_agent_rewards and not self._probe.endless_step_count:
            with _open_probe_env(self.env_factory) as adapter:
                warnings += probe_rewards(adapter, self.env_info)
        return tuple(dict.fromkeys(warnings))

    @property
    def observation_layout(self) -> ObservationLayout:
        pairs = zip(self.names, self._adapter.encoders, strict=True)
        return {name: encoder.fields for name, encoder in pairs}

    @property
    def runner(self) -> EpisodeRunner:
        """The environment in this process, which the first `start` creates."""
        if self._runner is None:
            raise UsageError("No episode has started. Call reset() first.")
        return self._runner

    def drop_state(self) -> None:
        layout = self.env_info.row_layout._replace(state_size=1)
        self._set_env_info(
            self.env_info._replace(
                row_layout=layout, has_state=False, state_offsets=(), drops_state=True
            )
        )

    def adopt_inputs(self, spec: Spec) -> None:
        structure = self.env_info.structure
        if spec.has_aligned_fields != self.spec.has_aligned_fields:
            structure = self._adapter.read_structure(align=spec.has_aligned_fields)
            self.env_info = self.env_info._replace(obs_offsets=())
        structure = structure.restrict_uint8(lambda grid: grid in spec.grids)
        self._set_env_info(self.env_info.with_structure(structure))
        if (spec.agents, spec.obs_size) == (self.spec.agents, self.spec.obs_size):
            self._set_env_info(self.env_info._replace(obs_offsets=spec.obs_offsets))
        if spec.state_size == self.spec.state_size:
            self._set_env_info(self.env_info._replace(state_offsets=spec.state_offsets))

    def check_episodes_end(self) -> None:
        """Raise `UsageError` if the probe's episode had no limit and did not end."""
        if self._probe.endless_step_count:
            raise make_endless_episode_error(self._probe.endless_step_count)

    def get_properties(self) -> dict[str, str]:
        adapter = self._adapter
        rows = zip(
            self.names, adapter.encoders, adapter.action_space.spaces, strict=True
        )
        spaces = "\n".join(f"{name}: {obs} -> {action}" for name, obs, action in rows)
        reduction = None if adapter.has_team_reward else adapter.reward_reduction
        overrides = describe_properties(self.env_info.has_state, reduction)
        fields = self.env_info.structure.get_properties()
        return {"spaces": spaces} | fields | super().get_properties() | overrides

    def get_warnings(self) -> Iterator[str]:
        return self.runner.get_warnings()

    def start(self, key: PRNGKeyArray) -> Rows:
        seed = int(derive_seed(key))
        with wrap_user_errors():
            if self._runner is None:
                row = np.zeros(self.env_info.row_layout.width, np.float32)
                self._runner = EpisodeRunner(self.env_factory(seed), self.env_info, row)
            self._runner.reset(seed)
        self._latest_row = self._runner.row.copy()
        return self._latest_row

    def advance(
        self, env_state: Rows, actions: Num[Array, " agent ..."], key: PRNGKeyArray
    ) -> tuple[Rows, Outcome]:
        if env_state is not self._latest_row:
            raise UsageError(
                "A Python environment can only be stepped from its latest state, and "
                "not under jit or vmap. For parallel environments, use task.batched."
            )
        with wrap_user_errors():
            self.runner.step(np.asarray(actions))
        self._latest_row = self.runner.row.copy()
        return self._latest_row, self.decode_outcome(self._latest_row)

    def observe(self, env_state: Rows) -> View:
        fields = self.env_info.row_layout.split(jnp.asarray(env_state))
        return View(fields.obs, fields.state, fields.legal > 0, fields.alive > 0)

    def decode_outcome(self, env_state: Rows) -> Outcome:
        """Return the outcome that is encoded in one row, or in a batch of rows."""
        outcome = self.env_info.row_layout.split(jnp.asarray(env_state)).outcome
        terminated, truncated, won = (outcome[..., index] > 0 for index in (1, 2, 3))
        return Outcome(
            outcome[..., 0], terminated, truncated, won if self.can_win else None
        )

    def batched(self, size: int) -> SubprocessVectorEnv:
        return SubprocessVectorEnv(self, size, None)

    def make_sharded_env(self, size: int, mesh: Mesh) -> SubprocessVectorEnv:
        self.check_episodes_end()
        return SubprocessVectorEnv(self, size, mesh)

    def with_rendering(self) -> "PythonEnvTask":
        """Return a copy with `render_mode="rgb_array"`, or self if that is rejected."""
        overrides = {**self.env_factory.overrides, "render_mode": "rgb_array"}
        env_factory = dataclasses.replace(self.env_factory, overrides=overrides)
        try:
            task = PythonEnvTask(env_factory)
        except UsageError:
            return self
        task.adopt_inputs(self.spec)
        return task

    def draw(self, before: Rows, env_state: Rows, links: np.ndarray) -> Any:
        with wrap_user_errors(), contextlib.suppress(NotImplementedError):
            return self.runner.adapter.render()
        return None

    def request_stop(self) -> None:
        request_stop(self)

    def close(self) -> None:
        if self._runner is not None:
            self._runner.adapter.close()
        self._runner = self._latest_row = None

    def _set_env_info(self, env_info: EnvInfo) -> None:
        self.close()
        self.env_info = env_info
        self.can_win, self.has_limit = env_info.can_win, env_info.step_limit is not None
        self.has_joined_state = not (env_info.has_state or env_info.drops_state)
        self.spec = Spec(
            **env_info.structure.get_spec_fields(),
            **env_info.row_layout._asdict(),
            limit=env_info.step_limit or MAX_EPISODE_STEPS,
            bounds=self._adapter.action_space.bounds,
            obs_offsets=env_info.obs_offsets,
            state_offsets=env_info.state_offsets,
        )
        attach_optional_methods(self, self._adapter.env, self.deferred_errors)
