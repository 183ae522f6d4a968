"""The chain of wrappers around a JaxMARL environment."""

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from halfsight.errors import UsageError
from halfsight.tasks.adapters.jaxmarl.rules import (
    find_rules,
    is_library_code,
    list_library_classes,
)
from halfsight.utils.trees import eval_shapes

ALL_AGENTS_KEY = "__all__"


class Passthrough(NamedTuple):
    """Which outputs of JaxMARL's code no wrapper or subclass changes."""

    observations: bool = False
    rewards: bool = False
    dones: bool = False
    calls_step: bool = False
    """Whether they may go through JaxMARL's `step`, which resets when done."""


class WrapperChain:
    """An environment and those that it wraps, from the outermost inwards."""

    def __init__(self, env: Any) -> None:
        self.layers = [env]
        while not find_rules(self.base) and (inner := self._find_inner(self.base)):
            self.layers.append(inner)
        self._state_shapes = {id(x): eval_shapes(x.reset)[1] for x in self.layers}
        self.state_shapes = self._state_shapes[id(env)]
        has_base_state = len(self._match_states(self.base, self.state_shapes)) == 1
        self.rules = find_rules(self.base) if has_base_state else None
        """The rules of `base`, if it is JaxMARL's and its state can be read."""
        step_owner = self.find_owner("step", "step_env")
        self.has_custom_step = _has_static_attribute(step_owner, "step") and not (
            _has_static_attribute(step_owner, "step_env")
            and is_library_code(step_owner.step)
        )
        """If not, `step` is only `step_env` and a reset, so `step_env` is called."""
        self._step_name = "step" if self.has_custom_step else "step_env"

    @property
    def base(self) -> Any:
        """The unwrapped environment."""
        return self.layers[-1]

    def step(self, key: Any, state: Any, actions: Any) -> Any:
        """Step the outermost environment. A custom `step` may reset when done."""
        return getattr(self.layers[0], self._step_name)(key, state, actions)

    def step_without_reset(self, key: Any, state: Any, actions: Any) -> Any:
        """Step through the same wrappers, as if the episode were to continue.

        `done` is cleared where `step_env` returns it, so that neither JaxMARL nor a
        stateful wrapper, such as a frame stack, resets. It is still set in the result
        if a wrapper ends the episode itself.
        """
        return getattr(self._continuing_env, self._step_name)(key, state, actions)

    def find_owner(self, *names: str) -> Any:
        """Return the outermost layer that defines one of `names`, or None."""
        owners = (
            layer
            for layer in self.layers
            if any(_has_static_attribute(layer, name) for name in names)
        )
        return next(owners, None)

    def find_state_method(self, *names: str) -> Callable[[Any], Any] | None:
        """Return the outermost implementation, as a function of the outermost state."""
        for layer in self.layers:
            for name in names:
                if _has_static_attribute(layer, name):
                    layer_state = self._state_shapes[id(layer)]
                    with contextlib.suppress(NotImplementedError):
                        jax.eval_shape(getattr(layer, name), layer_state)
                        return functools.partial(self._call_on_layer_state, layer, name)
        return None

    def get_layer_state(self, layer: Any, state: Any) -> Any:
        """Return the state of `layer`, which is a subtree of the outermost `state`.

        Raises:
            UsageError: Unless exactly one subtree has the structure of that state.
        """
        matches = self._match_states(layer, state)
        if len(matches) != 1:
            raise UsageError(
                f"The state of {type(self.layers[0]).__name__} must hold one state of "
                f"the {type(layer).__name__} that it wraps, got {len(matches)}. Keep "
                "it in a field named env_state, as JaxMARL's LogWrapper does."
            )
        return matches[0]

    def _match_states(self, layer: Any, state: Any) -> list[Any]:
        """Return the subtrees of `state` that are shaped like the state of `layer`."""
        expected = _describe_tree(self._state_shapes[id(layer)])

        def is_match(node: Any) -> bool:
            return _describe_tree(node) == expected

        nodes = jax.tree.leaves_with_path(state, is_leaf=is_match)
        matches = {jax.tree_util.keystr(p): n for p, n in nodes if is_match(n)}
        named = [node for path, node in matches.items() if path.endswith(".env_state")]
        return named or list(matches.values())

    def trace_passthrough(self, actions: Any) -> Passthrough:
        """Trace a reset and a step, given the shapes of `actions`, without compiling.

        With `jit` disabled, a value that is passed on unchanged is the same tracer.
        """
        if not self.rules:
            return Passthrough(calls_step=len(self.layers) > 1)
        methods = (self.base.reset, self.base.step, self.base.step_env)
        if len(self.layers) == 1 and all(map(is_library_code, methods)):
            return Passthrough(True, True, True)
        results, step_calls = [], []

        def compare_outputs(key: Any, state: Any, actions: Any) -> None:
            reset = self._compare_call("reset", lambda: self.layers[0].reset(key))
            step = self._compare_call(
                "step_env", lambda: self.step(key, state, actions)
            )
            results.extend([reset(0) and step(0), step(2), step(3)])

        def skip_reset(
            env: Any, key: Any, state: Any, actions: Any, reset_state: Any = None
        ) -> Any:
            step_calls.append(env)
            return env.step_env(key, state, actions)

        with mock.patch.object(list_library_classes(self.base)[0], "step", skip_reset):
            key = eval_shapes(lambda key: key)
            jax.eval_shape(compare_outputs, key, self.state_shapes, actions)
        return Passthrough(*results, calls_step=bool(step_calls))

    def _compare_call(
        self, name: str, call_outermost: Callable[[], Any]
    ) -> Callable[[int], bool]:
        """Return a test of whether an output, by index, is that of JaxMARL's `name`."""
        # CoinGame and STORM define their methods on the instance.
        on_instance = is_library_code(vars(self.base).get(name))
        owner = self.base if on_instance else list_library_classes(self.base)[0]
        original, inner_outputs = getattr(owner, name), []

        def record_outputs(*args: Any, **kwargs: Any) -> Any:
            with jax.disable_jit(False):
                outputs = original(*args, **kwargs)
            inner_outputs.append(list(map(_get_leaves_by_path, outputs)))
            return outputs

        with mock.patch.object(owner, name, record_outputs), jax.disable_jit():
            outer_outputs = list(map(_get_leaves_by_path, call_outermost()))

        def is_unchanged(index: int) -> bool:
            return len(inner_outputs) == 1 and all(
                inner_outputs[0][index].get(path) is leaf
                for path, leaf in outer_outputs[index].items()
            )

        return is_unchanged

    def _call_on_layer_state(self, layer: Any, name: str, state: Any) -> Any:
        return getattr(layer, name)(self.get_layer_state(layer, state))

    def _find_inner(self, layer: Any) -> Any:
        """Return the only environment among the attributes of `layer`, or None."""
        inner = {
            name: value
            for name, value in vars(layer).items()
            if is_jaxmarl_env(value) and not any(value is x for x in self.layers)
        }
        return next(iter(inner.values())) if len(inner) == 1 else inner.get("_env")

    @functools.cached_property
    def _continuing_env(self) -> Any:
        # Copies leave the user's objects and their `jit` caches unchanged.
        inner = inner_copy = None
        for layer in reversed(self.layers):
            # `copy.copy` recurses infinitely in JaxMARL's wrappers' `__getattr__`.
            copy = object.__new__(type(layer))
            for name, value in vars(layer).items():
                vars(copy)[name] = inner_copy if value is inner else value
            if _has_static_attribute(layer, "step_env"):
                step_env = (copy if inner else layer).step_env
                vars(copy)["step_env"] = _clear_done(step_env)
            inner, inner_copy = layer, copy
        return inner_copy


def is_jaxmarl_env(env: Any) -> bool:
    """Return whether `env` has JaxMARL's interface: `action_space` is a method."""
    return (
        all(hasattr(env, name) for name in ("agents", "reset"))
        and callable(getattr(env, "action_space", None))
        and not hasattr(env, "possible_agents")
    )


def _has_static_attribute(layer: Any, name: str) -> bool:
    """Return whether `layer` has the attribute, ignoring `__getattr__`."""
    return inspect.getattr_static(layer, name, None) is not None


def _describe_tree(tree: Any) -> tuple[Any, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, list(map(np.shape, leaves))


def _get_leaves_by_path(tree: Any) -> dict[Any, Any]:
    return dict(jax.tree.leaves_with_path(tree))


def _clear_done(step_env: Callable[..., Any]) -> Callable[..., Any]:
    def step_and_continue(*args: Any, **kwargs: Any) -> Any:
        obs, state, rewards, dones, infos = step_env(*args, **kwargs)
        # An agent stays done unless the end of the episode has set every flag.
        all_set = jnp.stack([jnp.all(done) for done in dones.values()]).all()
        cleared = {name: jnp.logical_and(dones[name], ~all_set) for name in dones}
        cleared[ALL_AGENTS_KEY] = jnp.zeros_like(dones[ALL_AGENTS_KEY])
        return obs, state, rewards, cleared, infos

    return step_and_continue
