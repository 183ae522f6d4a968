"""Runs a user's `Learner`: checks what it returns, and makes its policy storable."""

import json
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, Num, PRNGKeyArray

from halfsight.core.learner import (
    ActorOutput,
    AllReduce,
    Learner,
    LearnerState,
    Losses,
    Sampler,
)
from halfsight.core.task import Task
from halfsight.core.types import Carry, Spec, View
from halfsight.errors import UsageError
from halfsight.methods.plugin_settings import (
    PluginMethodSettings,
    get_learner_settings_class,
)
from halfsight.networks.communication.channel import NoChannelConfig
from halfsight.networks.controllers.base import PolicyConfig, PolicyController
from halfsight.networks.controllers.team_policy import TeamPolicy
from halfsight.networks.user_code import UserCode
from halfsight.utils.plugin_errors import (
    attribute_errors,
    check_arrays,
    check_tuple,
)
from halfsight.utils.plugin_options import get_option_fields
from halfsight.utils.plugins import METHOD_ROLE, PluginConfig


class PluginLearner(Learner):
    """Delegates to the learner whose class `settings` was derived from.

    Its methods raise `UsageError` if the user's fail or return the wrong shapes.
    """

    def __init__(self, task: Task, settings: PluginMethodSettings) -> None:
        self.spec, self.settings = task.spec, settings
        cls = settings.learner_class
        self._name = cls.__name__
        options = {name: getattr(settings, name) for name in get_option_fields(cls)}
        with attribute_errors(f"{self._name}.__init__"):
            self._learner = cls(task, settings, **options)
        self.is_on_policy = settings.is_on_policy
        self.needs_final_obs = self._learner.needs_final_obs
        self.losses = tuple(getattr(self._learner, "losses", ()))
        if not self.losses:
            raise UsageError(
                f"{self._name} must set `losses` to the keys of the losses that its "
                "`update` returns."
            )

    def init(self, key: PRNGKeyArray) -> LearnerState:
        learner_state = self._call("init", key)
        self._check_leaves("init", learner_state)
        return learner_state

    def reset(self) -> Carry:
        return self._call("reset")

    def select_actions(
        self,
        learner_state: LearnerState,
        view: View,
        carry: Carry,
        step: Int[Array, ""],
        key: PRNGKeyArray,
    ) -> ActorOutput:
        output = self._call("select_actions", learner_state, view, carry, step, key)
        name = f"{self._name}.select_actions"
        check_tuple(name, output, *ActorOutput._fields)
        _check_actions_and_carry(name, self.spec, output, carry)
        return ActorOutput(*output)

    def update_normaliser(
        self, learner_state: LearnerState, view: View, all_reduce_sum: AllReduce
    ) -> LearnerState:
        result = self._call("update_normaliser", learner_state, view, all_reduce_sum)
        self._check_state("update_normaliser", result, learner_state)
        return result

    def update(
        self,
        learner_state: LearnerState,
        sampler: Sampler,
        all_reduce_sum: AllReduce,
        key: PRNGKeyArray,
    ) -> tuple[LearnerState, Losses]:
        result = self._call("update", learner_state, sampler, all_reduce_sum, key)
        name = f"{self._name}.update"
        check_tuple(name, result, "learner_state", "losses")
        self._check_state("update", result[0], learner_state)
        check_arrays(
            name, "losses", result[1], dict.fromkeys(self.losses, jnp.zeros(()))
        )
        return result

    def get_controller(self, learner_state: LearnerState) -> "PluginController":
        policy = self._call("get_controller", learner_state)
        if not isinstance(policy, TeamPolicy):
            raise UsageError(
                f"{self._name}.get_controller must return a halfsight.TeamPolicy, not "
                f"{type(policy).__name__}."
            )
        self._check_leaves("get_controller", policy)
        # Traced settings cannot shape a network, and would make evaluation recompile.
        traced = set(self.settings.get_traced_values())
        options = json.dumps(self.settings.model_dump(exclude=traced))
        return PluginController(policy, self.spec, self._name, options)

    def _call(self, method_name: str, *arguments: Any) -> Any:
        with attribute_errors(f"{self._name}.{method_name}"):
            return getattr(self._learner, method_name)(*arguments)

    def _check_leaves(self, method_name: str, tree: Any) -> None:
        for path, leaf in jax.tree.leaves_with_path(tree):
            if not hasattr(leaf, "dtype"):
                raise UsageError(
                    f"{self._name}.{method_name} must return a pytree of arrays, but "
                    f"{jax.tree_util.keystr(path)} is a {type(leaf).__name__}. Use "
                    "halfsight.Mlp, or remove such leaves with equinox.partition."
                )

    def _check_state(self, method_name: str, actual: Any, expected: Any) -> None:
        actual_leaves, expected_leaves = (
            {
                jax.tree_util.keystr(path): x
                for path, x in jax.tree.leaves_with_path(tree)
            }
            for tree in (actual, expected)
        )
        for key in expected_leaves | actual_leaves:
            check_arrays(
                f"{self._name}.{method_name}",
                f"learner_state{key}",
                actual_leaves.get(key),
                expected_leaves.get(key),
            )


class PluginController(eqx.Module):
    """A user's `TeamPolicy` as a `PolicyController`."""

    policy: TeamPolicy
    spec: Spec = eqx.field(static=True)
    learner_name: str = eqx.field(static=True)
    settings_json: str = eqx.field(static=True)

    def reset(self) -> Carry:
        with attribute_errors(f"{type(self.policy).__name__}.initial_carry"):
            return self.policy.initial_carry()

    def act(
        self,
        obs: Float[Array, "agent feature"],
        legal: Bool[Array, "agent action"],
        carry: Carry,
    ) -> tuple[Num[Array, " agent ..."], Carry]:
        with attribute_errors(name := f"{type(self.policy).__name__}.__call__"):
            output = self.policy(obs, legal, carry)
        check_tuple(name, output, "actions", "carry")
        _check_actions_and_carry(name, self.spec, output, carry)
        return output

    def select_actions(
        self, view: View, carry: Carry, key: PRNGKeyArray
    ) -> tuple[Num[Array, " agent ..."], Carry]:
        return self.act(view.obs, view.legal, carry)

    def to_config(self) -> PolicyConfig:
        options = json.loads(self.settings_json)
        method = PluginConfig(class_name=self.learner_name, options=options)
        return PluginPolicyConfig(
            spec=self.spec, channel=NoChannelConfig(), method=method
        )


class PluginPolicyConfig(PolicyConfig):
    """The stored config of a `PluginController`: the settings of its learner."""

    name: str = "plugin"
    method: PluginConfig

    def build(self, user_code: UserCode) -> PolicyController:
        learner_class = user_code.get_factory(METHOD_ROLE, self.method).cls
        settings_class = get_learner_settings_class(learner_class)
        settings = settings_class.parse(self.method.options, "method")
        learner = PluginLearner(_SpecTask(self.spec), settings)
        return learner.get_controller(learner.init(jax.random.key(0)))


class _SpecTask(Task):
    """Stands for the task of a stored policy, of which only the spec is known."""

    def __init__(self, spec: Spec) -> None:
        self.spec = spec

    def _refuse(self, *arguments: Any) -> Any:
        raise UsageError("To load a policy, a learner's init may read only task.spec.")

    start = advance = observe = _refuse  # pyright: ignore[reportAssignmentType]


def _check_actions_and_carry(
    method_name: str, spec: Spec, output: tuple, carry: Carry
) -> None:
    actions = jax.ShapeDtypeStruct((spec.agents,), jnp.int32)
    if spec.bounds is not None:
        actions = jax.ShapeDtypeStruct((spec.agents, spec.actions), jnp.float32)
    check_arrays(method_name, "actions", output[0], actions)
    check_arrays(method_name, "carry", output[1], carry)
