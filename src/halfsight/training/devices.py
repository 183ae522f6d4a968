"""Device configuration and meshes. Each CPU core or accelerator is one JAX device."""

import contextlib
import importlib
import math
import os
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import jax
import platformdirs
import threadpoolctl
from jax.flatten_util import ravel_pytree
from jax.sharding import Mesh
from jaxtyping import PyTree

from halfsight.methods.base_settings import MethodSettings
from halfsight.utils.processes import count_usable_cores, get_available_memory

# `jax.Device`, which type checkers do not accept in annotations.
Device: TypeAlias = Any

DEVICE_AXIS = "devices"
"""The name of a mesh's only axis."""
# With fewer sequences per device, synchronisation takes longer than computation.
_MIN_SHARD_SIZE = 4
_CACHE_THRESHOLD_OPTION = "jax_persistent_cache_min_compile_time_secs"
_JAX_DEFAULT_CACHE_THRESHOLD = 1.0


def configure_devices(min_device_count: int = 1) -> list[Device]:
    """Enable the compilation cache, and expose each CPU core as a JAX device.

    Options that the user has already set in JAX are left unchanged.

    Args:
        min_device_count: The minimum number of CPU devices, which may share cores.

    Returns:
        The local devices.
    """
    options = jax.config.values
    if options["jax_compilation_cache_dir"] is None:
        cache_directory = platformdirs.user_cache_path("halfsight") / "compiled"
        jax.config.update("jax_compilation_cache_dir", str(cache_directory))
    if options[_CACHE_THRESHOLD_OPTION] == _JAX_DEFAULT_CACHE_THRESHOLD:
        jax.config.update(_CACHE_THRESHOLD_OPTION, 0.1)
    has_device_count_flag = "device_count" in os.environ.get("XLA_FLAGS", "")
    if options["jax_num_cpu_devices"] < 0 and not has_device_count_flag:
        # XLA barely uses a second core within one small program. The count is fixed
        # once JAX has initialised, in which case the existing devices are used.
        device_count = max(count_usable_cores(), min_device_count)
        with contextlib.suppress(RuntimeError):
            jax.config.update("jax_num_cpu_devices", device_count)
    return list(jax.local_devices())


def is_cpu(mesh: Mesh) -> bool:
    """Return whether the devices of `mesh` are CPU devices."""
    return mesh.devices.flat[0].platform == "cpu"


def get_compiler_options(
    mesh: Mesh, duration: Literal["once", "briefly", "long"]
) -> dict[str, Any]:
    """Return XLA options that balance compilation time against throughput.

    Args:
        mesh: The devices that will run the program. Accelerators need no options.
        duration: How long the program will run.
    """
    if not is_cpu(mesh):
        return {}
    is_disabled = jax.config.read("jax_disable_most_optimizations")
    should_optimise = duration != "once" and not is_disabled
    # Levels above 1 take 50% longer to compile, and run no faster.
    options: dict[str, Any] = {"xla_backend_optimization_level": int(should_optimise)}
    # Every core is already a device, so a kernel split across cores can be far slower.
    options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    # XLA rejects options that it has removed, so each has an upper version bound.
    if jax.__version_info__ < (0, 13):
        # YNNPACK is fast for matrix products, and slow for reductions over short axes.
        dot_fusion_only = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT"
        options["xla_cpu_experimental_ynn_fusion_type"] = dot_fusion_only
    if jax.__version_info__ < (0, 11) and duration != "long":
        # The older emitters compile in two thirds of the time, and run 10% slower.
        options["xla_cpu_use_fusion_emitters"] = False
    return options


def limit_lapack_threads() -> contextlib.AbstractContextManager[Any]:
    """Limit LAPACK to one thread, since idle ones spin on the devices' cores."""
    # The limit applies only to loaded libraries, and JAX loads SciPy's LAPACK lazily.
    importlib.import_module("scipy.linalg")
    return threadpoolctl.threadpool_limits(1, "blas")


def select_mesh(settings: MethodSettings, devices: Sequence[Device]) -> Mesh:
    """Return the largest mesh of `devices` over which training shards efficiently.

    Its size divides `settings.envs` and `settings.batch`.
    """
    group_count = math.gcd(settings.envs, settings.batch)
    max_size = max(1, min(len(devices), settings.batch // _MIN_SHARD_SIZE))
    size = max(n for n in range(1, max_size + 1) if group_count % n == 0)
    return make_mesh(devices[:size])


def make_mesh(devices: Sequence[Device]) -> Mesh:
    """Return a one-dimensional mesh of `devices`."""
    return Mesh(list(devices), (DEVICE_AXIS,))


def all_reduce_sum(tree: PyTree) -> PyTree:
    """Sum a pytree of floats over the mesh, with a single `psum`."""
    vector, unravel = ravel_pytree(tree)
    return unravel(jax.lax.psum(vector, DEVICE_AXIS))


def get_free_bytes(devices: Sequence[Device]) -> int:
    """Return the total free memory of `devices`."""
    if devices[0].platform == "cpu":
        return get_available_memory()
    memory_stats = [device.memory_stats() for device in devices]
    return sum(stats["bytes_limit"] - stats["bytes_in_use"] for stats in memory_stats)
