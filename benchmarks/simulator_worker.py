"""Times one simulator on one task, for `simulator.py`.

It imports only the simulator it is asked for, so it runs in the peer's interpreter too.
"""

import json
import sys
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

INTERVAL_COUNT = 5


class BatchStep(NamedTuple):
    """A batch of environment states, and every output that a learner would read."""

    env_states: Any
    legal: jax.Array
    outputs: Any


ResetFunction = Callable[[jax.Array], BatchStep]
StepFunction = Callable[[Any, jax.Array, jax.Array], BatchStep]


def make_halfsight_functions(
    task_name: str, env_count: int
) -> tuple[ResetFunction, StepFunction]:
    from halfsight import make_task

    vector_env = make_task(task_name).batched(env_count)

    def make_batch_step(env_states: Any, reward: jax.Array) -> BatchStep:
        view = vector_env.observe(env_states)
        return BatchStep(env_states, view.legal, (view.obs, view.state, reward))

    def reset(key: jax.Array) -> BatchStep:
        return make_batch_step(
            vector_env.start(jax.random.split(key, env_count)), jnp.zeros(env_count)
        )

    def advance(env_states: Any, actions: jax.Array, key: jax.Array) -> BatchStep:
        step_keys, start_keys = jax.random.split(key, (2, env_count))
        env_states, outcome = vector_env.advance(env_states, actions, step_keys)
        is_done = outcome.terminated | outcome.truncated
        return make_batch_step(
            vector_env.restart(env_states, is_done, start_keys), outcome.reward
        )

    return reset, advance


def make_jaxmarl_functions(
    task_name: str, env_count: int
) -> tuple[ResetFunction, StepFunction]:
    from jaxmarl.environments.mpe import SimpleSpreadMPE
    from jaxmarl.environments.smax import HeuristicEnemySMAX, map_name_to_scenario

    family, _, map_name = task_name.partition("/")
    if family == "battle":
        env = HeuristicEnemySMAX(scenario=map_name_to_scenario(map_name))
    else:
        env = SimpleSpreadMPE()

    def make_batch_step(env_states: Any, obs: dict, reward: jax.Array) -> BatchStep:
        if family != "battle":
            return BatchStep(
                env_states, jnp.ones((env_count, 3, 5), bool), (obs, reward)
            )
        legal = jax.vmap(env.get_avail_actions)(env_states)
        legal = jnp.stack([legal[agent] for agent in env.agents], 1) > 0
        return BatchStep(env_states, legal, (obs, reward))

    def reset(key: jax.Array) -> BatchStep:
        obs, env_states = jax.vmap(env.reset)(jax.random.split(key, env_count))
        return make_batch_step(env_states, obs, jnp.zeros(env_count))

    def advance(env_states: Any, actions: jax.Array, key: jax.Array) -> BatchStep:
        actions_by_agent = dict(zip(env.agents, actions.T, strict=True))
        # JaxMARL's step restarts an episode that has ended.
        keys = jax.random.split(key, env_count)
        obs, env_states, reward, _, _ = jax.vmap(env.step)(
            keys, env_states, actions_by_agent
        )
        return make_batch_step(env_states, obs, reward[env.agents[0]])

    return reset, advance


def sample_legal_actions(legal: jax.Array, key: jax.Array) -> jax.Array:
    """Sample uniformly by inverse CDF, which needs one random number per agent."""
    actions = legal.shape[-1]
    uniform_sample = jax.random.uniform(key, legal.shape[:-1])
    cumulative_counts = legal.astype(jnp.float32) @ jnp.triu(
        jnp.ones((actions, actions))
    )
    is_below_sample = (
        cumulative_counts <= uniform_sample[..., None] * cumulative_counts[..., -1:]
    ).astype(jnp.float32)
    return (is_below_sample @ jnp.ones(actions)).astype(jnp.int32)


def measure_step_rates(
    reset: ResetFunction, advance: StepFunction, env_count: int, seconds: float
) -> list[float]:
    """Time single steps that return all outputs, so XLA cannot eliminate any."""

    def step(carry: tuple[BatchStep, jax.Array]) -> tuple[BatchStep, jax.Array]:
        batch_step, key = carry
        key, action_key, step_key = jax.random.split(key, 3)
        actions = sample_legal_actions(batch_step.legal, action_key)
        return advance(batch_step.env_states, actions, step_key), key

    keys = jax.random.split(jax.random.key(0), jax.device_count())
    run_step = _map_over_devices(step)
    carry = _map_over_devices(lambda key: (reset(key), key))(keys)
    carry = jax.block_until_ready(run_step(run_step(carry)))

    speeds = []
    for _ in range(INTERVAL_COUNT):
        call_count, start_time = 0, time.perf_counter()
        while time.perf_counter() - start_time < seconds / INTERVAL_COUNT:
            carry = jax.block_until_ready(run_step(carry))
            call_count += 1
        speeds.append(call_count / (time.perf_counter() - start_time))
    return [speed * env_count * jax.device_count() for speed in speeds]


def _map_over_devices(function: Callable) -> Callable:
    """Map a function over a leading axis that has one entry for each device."""

    def apply_to_shard(tree: Any) -> Any:
        result = function(jax.tree.map(lambda leaf: leaf[0], tree))
        # Weak types would make the first step's input differ, and so compile it twice.
        return jax.tree.map(lambda leaf: jnp.array(leaf, leaf.dtype)[None], result)

    mesh = jax.sharding.Mesh(jax.devices(), "device")
    partition = PartitionSpec("device")
    mapped = jax.shard_map(
        apply_to_shard,
        mesh=mesh,
        in_specs=partition,
        out_specs=partition,
        check_vma=False,
    )
    return jax.jit(mapped, donate_argnums=0, keep_unused=True)


def main() -> None:
    simulator, task_name, devices, env_counts, seconds = json.loads(sys.argv[1])
    if devices:
        jax.config.update("jax_platforms", "cpu")
        jax.config.update("jax_num_cpu_devices", devices)
    make_functions = {
        "halfsight": make_halfsight_functions,
        "jaxmarl": make_jaxmarl_functions,
    }[simulator]
    timings = [
        (
            measure_step_rates(*make_functions(task_name, n), n, seconds),
            n,
            jax.device_count(),
        )
        for n in env_counts
    ]
    print(json.dumps(timings))


if __name__ == "__main__":
    main()
