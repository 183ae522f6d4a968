"""The CPU cores and memory that this process may use."""

import math
import os

from halfsight.utils import cgroups

CORE_IDS_VARIABLE = "HALFSIGHT_CORES"
"""The environment variable that assigns cores to a process, as comma-separated IDs."""
CORE_COUNT_VARIABLE = "HALFSIGHT_CORE_COUNT"
"""The environment variable that limits how many of those cores it keeps busy."""


def list_core_ids() -> list[int]:
    """Return the IDs of the assigned cores or, by default, of the CPU affinity."""
    if CORE_IDS_VARIABLE in os.environ:
        return [int(core_id) for core_id in os.environ[CORE_IDS_VARIABLE].split(",")]
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def count_usable_cores() -> int:
    """Return how many cores to keep busy, within the affinity and the cgroup quota."""
    max_count = float(os.environ.get(CORE_COUNT_VARIABLE, math.inf))
    return math.ceil(min(len(list_core_ids()), cgroups.read_cpu_quota(), max_count))


def get_available_memory() -> int:
    """Return the bytes that this process can allocate, within its cgroup's limit."""
    import psutil

    return int(min(psutil.virtual_memory().available, cgroups.read_available_memory()))


def set_cpu_affinity() -> None:
    """Pin this thread and its future threads to the assigned cores. Call it early."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, list_core_ids())
