"""The termination conditions and teams of each JaxMARL class, from its source.

JaxMARL reports a timeout and a terminal state with the same `done` flag.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Bool


class EpisodeRules(NamedTuple):
    """Functions of the unwrapped environment and its state."""

    get_step_limit: Callable[[Any], int] | None = None
    """An upper bound on the length of an episode."""
    has_timed_out: Callable[[Any, Any], Any] = lambda env, state: False
    is_terminal: Callable[[Any, Any], Any] = lambda env, state: False
    """Whether `done` in this state is a termination even at the step limit."""
    list_teams: Callable[[Any], list[list[str]]] | None = None
    """The agents, in teams whose rewards are opposed. None if that is unknown."""
    is_done: Callable[[Any, Any], Any] | None = None
    """`done`, read from the state. It saves a second step where XLA cannot merge the
    two, because `step_env` has a loop."""


def get_surviving_teams(env: Any, battle_state: Any) -> Bool[Array, " 2"]:
    """Return whether any ally, and whether any enemy, is alive in a SMAX state."""
    teams = jnp.split(battle_state.unit_alive, [env.num_allies])
    return jnp.stack([team.any() for team in teams])


# MPE and SMAX set `done` one step after `max_steps`.
_MAX_STEPS = EpisodeRules(
    get_step_limit=lambda env: env.max_steps + 1,
    has_timed_out=lambda env, state: state.step >= env.max_steps,
)
_COOPERATIVE_MAX_STEPS = _MAX_STEPS._replace(list_teams=lambda env: [env.agents])
_COMPETITIVE_MPE = _MAX_STEPS._replace(
    list_teams=lambda env: [env.adversaries, env.good_agents]
)
_REPEATED_GAME = EpisodeRules(
    get_step_limit=lambda env: env.num_inner_steps * env.num_outer_steps,
    has_timed_out=lambda env, state: state.outer_t >= env.num_outer_steps,
)
_NO_BOOTSTRAP = EpisodeRules(
    is_terminal=lambda env, state: True, list_teams=lambda env: [env.agents]
)

_RULES_BY_CLASS = {
    "SimpleMPE": _MAX_STEPS,
    "SimpleSpreadMPE": _COOPERATIVE_MAX_STEPS,
    "SimpleReferenceMPE": _COOPERATIVE_MAX_STEPS,
    "SimpleSpeakerListenerMPE": _COOPERATIVE_MAX_STEPS,
    "SimpleAdversaryMPE": _COMPETITIVE_MPE,
    "SimpleCryptoMPE": _COMPETITIVE_MPE,
    "SimpleFacmacMPE": _COMPETITIVE_MPE,
    "SimplePushMPE": _COMPETITIVE_MPE,
    "SimpleTagMPE": _COMPETITIVE_MPE,
    "SimpleWorldCommMPE": _COMPETITIVE_MPE,
    "Overcooked": _COOPERATIVE_MAX_STEPS,
    "OvercookedV2": _COOPERATIVE_MAX_STEPS,
    "SMAX": _MAX_STEPS._replace(
        is_terminal=lambda env, state: ~get_surviving_teams(env, state).all(),
        list_teams=lambda env: [
            env.agents[: env.num_allies],
            env.agents[env.num_allies :],
        ],
    ),
    "EnemySMAX": _COOPERATIVE_MAX_STEPS._replace(
        has_timed_out=lambda env, state: state.state.step >= env.max_steps,
        is_terminal=lambda env, state: ~get_surviving_teams(env, state.state).all(),
        is_done=lambda env, state: state.state.done,
    ),
    "JaxNav": _COOPERATIVE_MAX_STEPS._replace(
        is_terminal=lambda env, state: jnp.all(
            state.move_term | state.goal_reached | state.term
        )
    ),
    "CoinGame": _REPEATED_GAME,
    "InTheGrid": _REPEATED_GAME,
    "InTheGrid_2p": _REPEATED_GAME,
    "InTheMatrix": _REPEATED_GAME,
    # The deadline is part of the riddle, so reaching it is a termination.
    "SwitchRiddle": _NO_BOOTSTRAP._replace(get_step_limit=_MAX_STEPS.get_step_limit),
    # A turn spends a card or a hint token, and a card returns at most one token.
    "HanabiEnv": _NO_BOOTSTRAP._replace(
        get_step_limit=lambda env: 2 * env.deck_size + env.max_info_tokens
    ),
    # Brax resets inside `step_env`, so the final observation is lost.
    "MABraxEnv": _NO_BOOTSTRAP._replace(
        get_step_limit=lambda env: math.ceil(env.episode_length / env.action_repeat)
    ),
}


def is_library_code(definition: Any) -> bool:
    """Return whether a class or a function was defined by JaxMARL."""
    return str(getattr(definition, "__module__", "")).startswith("jaxmarl.")


def list_library_classes(env: Any) -> list[type]:
    """Return the JaxMARL classes of which `env` is an instance, most derived first."""
    return list(filter(is_library_code, type(env).__mro__))


def is_library_instance(env: Any, class_name: str) -> bool:
    """Return whether `env` is an instance of the JaxMARL class `class_name`."""
    return any(base.__name__ == class_name for base in list_library_classes(env))


def find_rules(env: Any) -> EpisodeRules | None:
    """Return the rules of the most derived JaxMARL class of `env`, or None."""
    names = [base.__name__ for base in list_library_classes(env)]
    return next(filter(None, map(_RULES_BY_CLASS.get, names)), None)
