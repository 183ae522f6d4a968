"""The CPU and memory limits of this process's Linux control groups, v1 and v2.

Containers and Slurm set limits at any level of the hierarchy, so every ancestor counts.
"""

import math
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

_PROCESS_DIRECTORY = Path("/proc/self")


def read_cpu_quota() -> float:
    """Return the CPU quota in cores, or infinity if there is no limit."""
    quotas = [math.inf]
    for directory in _find_directories("cpu"):
        names = ("cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        fields = [
            field for name in names for field in _read_text(directory / name).split()
        ]
        # No limit is "max" in v2, and -1 in v1.
        if len(fields) == 2 and fields[0].isdigit():
            quotas.append(int(fields[0]) / int(fields[1]))
    return min(quotas)


def read_available_memory() -> float:
    """Return the bytes free under the tightest limit, or infinity if there is none."""
    return min(map(_read_headroom, _find_directories("memory")), default=math.inf)


def _read_headroom(directory: Path) -> float:
    lines = _read_text(directory / "memory.stat").splitlines()
    stats = {name: int(value) for name, value in map(str.split, lines)}
    limits = _read_integers(directory, "memory.max", "memory.high")
    limits += _read_integers(directory, "memory.limit_in_bytes")
    # In v1, this includes ancestors that a container cannot see.
    limit = min([*limits, stats.get("hierarchical_memory_limit", math.inf)])
    usage = sum(_read_integers(directory, "memory.current", "memory.usage_in_bytes"))
    # Usage includes page cache, such as that of checkpoints, which the kernel reclaims.
    # Descendants are included in v2's counters, and in v1's that begin with "total_".
    page_cache = sum(
        stats.get(f"total_{name}", stats.get(name, 0))
        for name in ("active_file", "inactive_file")
    )
    return max(limit - max(usage - page_cache, 0), 0)


def _find_directories(controller: str) -> Iterator[Path]:
    """Yield the directories of this process's cgroup and of its mounted ancestors."""
    paths: dict[str, PurePosixPath] = {}
    for line in _read_text(_PROCESS_DIRECTORY / "cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        paths |= dict.fromkeys(controllers.split(","), PurePosixPath(path))
    # A controller that no v1 hierarchy holds is in v2's, whose controller list is "".
    is_v1 = controller in paths
    path = paths.get(controller if is_v1 else "")
    for line in _read_text(_PROCESS_DIRECTORY / "mountinfo").splitlines():
        fields = line.split(" ")
        root, mount_point = map(_unescape_field, fields[3:5])
        file_system, _, options = fields[-3:]
        is_v1_mount = file_system == "cgroup" and controller in options.split(",")
        has_controller = is_v1_mount if is_v1 else file_system == "cgroup2"
        if has_controller and path and path.is_relative_to(root):
            relative_path = path.relative_to(root)
            yield from (
                Path(mount_point, ancestor)
                for ancestor in (relative_path, *relative_path.parents)
            )


def _unescape_field(field: str) -> str:
    """Decode the octal escapes that mountinfo uses for whitespace and backslashes."""
    return re.sub(r"\\([0-7]{3})", lambda match: chr(int(match[1], 8)), field)


def _read_integers(directory: Path, *names: str) -> list[int]:
    values = (_read_text(directory / name).strip() for name in names)
    return [int(value) for value in values if value.isdigit()]


def _read_text(path: Path) -> str:
    """Return the file's text, or "" if this system or cgroup version lacks it."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
