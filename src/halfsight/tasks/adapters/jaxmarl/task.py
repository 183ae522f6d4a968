"""The `Task` of a JaxMARL environment."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Num, PRNGKeyArray

from halfsight.core.layout import ObservationField, ObservationLayout
from halfsight.core.task import MAX_EPISODE_STEPS, Task, VectorEnv
from halfsight.core.types import Outcome, Spec, View
from halfsight.tasks.adapters.common.actions import JointActionSpace
from halfsight.tasks.adapters.common.arrangement import arrange_fields
from halfsight.tasks.adapters.common.entities import ENTITIES_ATTRIBUTE
from halfsight.tasks.adapters.common.optional_methods import attach_optional_methods
from halfsight.tasks.adapters.common.properties import describe_properties
from halfsight.tasks.adapters.common.structure import (
    ObservationStructure,
    derive_structure,
)
from halfsight.tasks.adapters.common.user_errors import DeferredErrors
from halfsight.tasks.adapters.jaxmarl import discovery
from halfsight.tasks.adapters.jaxmarl.arrays import (
    allow_implicit_promotion,
    count_elements,
    flatten_and_pad,
    list_by_agent,
    list_flat_fields,
    make_row,
    stack_by_agent,
)
from halfsight.tasks.adapters.jaxmarl.opposition import describe_opposition
from halfsight.tasks.adapters.jaxmarl.render import render_frame
from halfsight.tasks.adapters.jaxmarl.rules import EpisodeRules
from halfsight.tasks.adapters.jaxmarl.wrappers import ALL_AGENTS_KEY, WrapperChain
from halfsight.tasks.adapters.settings import ExternalSettings
from halfsight.utils.trees import eval_shapes, tree_where

STATE_KEY = "world_state"
"""The key of the global state in JaxMARL's dict of observations."""


class JaxMarlState(NamedTuple):
    """The `env_state` of a `JaxMarlTask`. Checkpoints store these fields by name."""

    inner: Any
    """The state of the outermost wrapper."""
    time: Int[Array, "*batch"]
    obs: Any
    """Flattened observations by agent, or None if they are recomputed from `inner`."""
    alive: Bool[Array, "*batch agent"]


class JaxMarlTask(Task):
    """Steps a JaxMARL environment without its auto-reset, and detects truncation.

    Args:
        chain: The environment and its wrappers.
        settings: The task's settings.

    Raises:
        UsageError: If the environment's spaces or outputs are not supported.
    """

    @allow_implicit_promotion()
    def __init__(self, chain: WrapperChain, settings: ExternalSettings) -> None:
        self.env = chain.layers[0]
        self.deferred_errors = DeferredErrors()
        self._chain = chain
        self._rules = chain.rules or EpisodeRules()
        self._agents = list(self.env.agents)
        self._settings = settings
        self._obs_shapes = eval_shapes(self.env.reset)[0]
        self._agent_obs_shapes = list_by_agent(
            self.env, "observations", self._obs_shapes
        )
        self._action_space = space = JointActionSpace(
            self.names,
            [self.env.action_space(agent) for agent in self._agents],
            settings.action_limit,
        )
        agent_count = len(self._agents)
        actions = jax.ShapeDtypeStruct(
            (agent_count,) if space.is_discrete else (agent_count, space.max_size),
            jnp.int32 if space.is_discrete else jnp.float32,
        )
        self._passthrough = chain.trace_passthrough(
            jax.eval_shape(self._decode_actions, actions)
        )
        self._get_action_masks = discovery.find_action_mask_method(chain, space)
        self._get_state = self._find_state_method()
        state_shapes = self._obs_shapes.get(STATE_KEY)
        if self._get_state:
            state_shapes = jax.eval_shape(self._get_state, chain.state_shapes)
        self._has_state = state_shapes is not None
        self.has_joined_state = not self._has_state
        self._env_step_limit = discovery.find_step_limit(chain, self._passthrough)
        step_limit = settings.step_limit or self._env_step_limit
        self.has_limit = bool(step_limit)
        self._state_size = count_elements(state_shapes)
        self._step_limit = step_limit or MAX_EPISODE_STEPS
        self._set_structure(self._read_structure(align=settings.align_fields))

    @property
    def names(self) -> list[str]:
        return [str(agent) for agent in self._agents]

    @property
    def observation_layout(self) -> ObservationLayout:
        pairs = zip(self.names, self._structure.arrangement.fields, strict=True)
        return {
            name: tuple(ObservationField(x.name, x.shape) for x in fields)
            for name, fields in pairs
        }

    @functools.cached_property
    def setup_warnings(self) -> tuple[str, ...]:  # pyright: ignore[reportIncompatibleVariableOverride]
        """Computed on first use, because the reward probe has to be compiled."""
        warnings = [*self._action_space.warnings, *self._structure.warnings]
        if not self.has_limit:
            warnings.append(
                "The environment's step limit is unknown. If it times out after N "
                "steps, set --task.step-limit N, so that the timeout is a truncation."
            )
        opposition = describe_opposition(
            self, self._step_env, self._chain, self._passthrough
        )
        return (*warnings, opposition) if opposition else tuple(warnings)

    def get_properties(self) -> dict[str, str]:
        reduction = "sum" if self._settings.team_reward == "sum" else "mean"
        overrides = describe_properties(self._has_state, reduction)
        return self._structure.get_properties() | super().get_properties() | overrides

    def adopt_inputs(self, spec: Spec) -> None:
        structure = self._read_structure(align=spec.has_aligned_fields)
        self._set_structure(structure.restrict_uint8(lambda grid: grid in spec.grids))

    def batched(self, size: int) -> VectorEnv:
        return _JaxMarlVectorEnv(self, size)

    @allow_implicit_promotion()
    def start(self, key: PRNGKeyArray) -> JaxMarlState:
        obs, inner = self.env.reset(key)
        time, alive = jnp.int32(0), jnp.ones(self.spec.agents, bool)
        return self._make_state(inner, time, obs, alive)

    def advance(
        self,
        env_state: JaxMarlState,
        actions: Num[Array, " agent ..."],
        key: PRNGKeyArray,
    ) -> tuple[JaxMarlState, Outcome]:
        env_state, rewards, terminated, truncated = self._step_env(
            env_state, actions, key
        )
        is_sum = self._settings.team_reward == "sum"
        reward = rewards.sum() if is_sum else rewards.mean()
        won = self._has_won(env_state)
        return env_state, Outcome(reward, terminated, truncated, won)

    @allow_implicit_promotion()
    def observe(self, env_state: JaxMarlState) -> View:
        obs_by_agent, spec = self._get_obs(env_state), self.spec
        pairs = zip(self._agents, self._structure.arrangement.fields, strict=True)
        obs = jnp.stack(
            [make_row(obs_by_agent[a], fields, spec.obs_size) for a, fields in pairs]
        )
        if self._get_state:
            state = flatten_and_pad(self._get_state(env_state.inner), spec.state_size)
        else:
            state = obs_by_agent[STATE_KEY] if self._has_state else obs.ravel()
        legal = jnp.asarray(self._action_space.mask)
        if self._get_action_masks:
            masks = self._get_action_masks(env_state.inner)
            legal = self._stack_padded(masks, spec.actions) > 0
        return View(obs, state, legal, self._get_alive(env_state))

    @allow_implicit_promotion()
    def draw(
        self, before: JaxMarlState, env_state: JaxMarlState, links: np.ndarray
    ) -> Any:
        return render_frame(self._chain, env_state.inner)

    @allow_implicit_promotion()
    def _step_env(
        self, state: JaxMarlState, actions: Num[Array, " agent ..."], key: PRNGKeyArray
    ) -> tuple[JaxMarlState, Float[Array, " agent"], Bool[Array, ""], Bool[Array, ""]]:
        """Return the next state, each agent's reward, `terminated` and `truncated`."""
        chain, rules, passthrough = self._chain, self._rules, self._passthrough
        arguments = (key, state.inner, self._decode_actions(actions))
        obs, inner, rewards, dones, _ = chain.step(*arguments)
        done, time = _get_episode_done(dones), state.time + 1
        next_state = self._make_state(inner, time, obs, state.alive)
        may_have_reset = False
        if chain.has_custom_step or passthrough.calls_step:
            obs, inner, *rewards_and_dones, _ = chain.step_without_reset(*arguments)
            final_state = self._make_state(inner, time, obs, state.alive)
            may_have_reset = _get_episode_done(rewards_and_dones[1])
            # XLA eliminates whatever is unused of the first step, such as its reset.
            if passthrough.dones:
                next_state = final_state
            else:
                next_state = tree_where(done, final_state, next_state)
            if passthrough.dones and passthrough.rewards and rules.is_done:
                rewards, dones = rewards_and_dones
                done = rules.is_done(chain.base, self._get_base_state(next_state))
        alive = ~stack_by_agent(self.env, "dones", dones, bool)
        next_state = next_state._replace(alive=jnp.where(done, state.alive, alive))
        is_at_limit = self.has_limit & (time >= self.spec.limit)
        base_state = self._get_base_state(next_state)
        has_timed_out = jnp.asarray(rules.has_timed_out(chain.base, base_state))
        if not self._env_step_limit:
            has_timed_out |= is_at_limit
        can_bootstrap = has_timed_out & ~jnp.logical_or(
            rules.is_terminal(chain.base, base_state), may_have_reset
        )
        terminated = done & ~can_bootstrap
        truncated = ~terminated & (done | is_at_limit)
        rewards = stack_by_agent(self.env, "rewards", rewards, float)
        return next_state, rewards, terminated, truncated

    def _read_structure(self, *, align: bool) -> ObservationStructure:
        trees, grid_axes = self._agent_obs_shapes, self._settings.grid_axes
        arrangement = arrange_fields(
            list(map(list_flat_fields, trees)),
            align=align and all(isinstance(tree, Mapping) for tree in trees),
        )
        return derive_structure(
            arrangement,
            self._find_entity_declaration(),
            self._action_space,
            # JaxMARL follows Flax, whose convolutions take channels last.
            "hwc" if grid_axes == "auto" else grid_axes,
        )

    def _set_structure(self, structure: ObservationStructure) -> None:
        self._structure = structure
        agent_count, obs_size = len(self._agents), structure.arrangement.obs_size
        self.spec = Spec(
            **structure.get_spec_fields(),
            agents=agent_count,
            obs_size=obs_size,
            state_size=self._state_size or agent_count * obs_size,
            actions=self._action_space.max_size,
            limit=self._step_limit,
            bounds=self._action_space.bounds,
        )
        attach_optional_methods(self, self.env, self.deferred_errors)

    def _find_entity_declaration(self) -> Any:
        owner = self._chain.find_owner(ENTITIES_ATTRIBUTE)
        return None if owner is None else getattr(owner, ENTITIES_ATTRIBUTE)

    def _decode_actions(self, actions: Num[Array, " agent ..."]) -> dict[Any, Array]:
        return {
            agent: self._action_space.decode_action(index, actions[index])
            for index, agent in enumerate(self._agents)
        }

    def _stack_padded(self, trees: Any, size: int) -> Float[Array, "agent size"]:
        return jnp.stack([flatten_and_pad(trees[a], size) for a in self._agents])

    def _get_base_state(self, env_state: JaxMarlState) -> Any:
        """Return the unwrapped environment's state, or None if it has no rules."""
        chain = self._chain
        return chain.rules and chain.get_layer_state(chain.base, env_state.inner)

    def _make_state(
        self, inner: Any, time: Array, obs: Any, alive: Array
    ) -> JaxMarlState:
        # A scan needs every state to have the initial state's dtypes and shapes.
        inner = jax.tree.map(
            lambda x, like: jnp.asarray(x).astype(like.dtype).reshape(like.shape),
            inner,
            self._chain.state_shapes,
        )
        return JaxMarlState(inner, time, self._select_stored_obs(obs), alive)

    def _find_state_method(self) -> Callable[[Any], Any] | None:
        if STATE_KEY in self._obs_shapes:
            return None
        return discovery.find_custom_state_method(self._chain)

    def _select_stored_obs(self, obs: Any) -> dict[Any, Array] | None:
        stores_state = self._has_state and not self._get_state
        keys = [*self._agents, STATE_KEY] if stores_state else self._agents
        return {k: flatten_and_pad(obs[k], count_elements(obs[k])) for k in keys}

    def _get_obs(self, env_state: JaxMarlState) -> Any:
        return env_state.obs

    def _get_alive(self, env_state: JaxMarlState) -> Bool[Array, " agent"]:
        return env_state.alive

    def _has_won(self, env_state: JaxMarlState) -> Bool[Array, ""] | None:
        return None


class _JaxMarlVectorEnv(VectorEnv):
    """Raises the errors of an `intrinsic_reward` or `oracle_route` that uses NumPy."""

    def __init__(self, task: JaxMarlTask, size: int) -> None:
        super().__init__(task, size)
        self._errors = task.deferred_errors

    def raise_errors(self) -> None:
        self._errors.raise_first()


def _get_episode_done(dones: Mapping[Any, Any]) -> Bool[Array, ""]:
    return jnp.reshape(dones[ALL_AGENTS_KEY], ()).astype(bool)
