"""CPU and memory limits, read from file trees with the kernel's layout."""

import jax
import psutil
import pytest

import halfsight as hs
from halfsight.studies import local
from halfsight.training import devices
from halfsight.utils import cgroups, processes

MB = 1_000_000
V1_UNLIMITED = 9223372036854771712
V2_MOUNT = "30 1 0:26 / {mount} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
V1_MOUNTS = (
    "31 1 0:27 {root} {mount}/cpuset rw - cgroup cgroup rw,cpuset\n"
    "32 1 0:28 {root} {mount}/cpu rw - cgroup cgroup rw,cpu,cpuacct\n"
    "33 1 0:29 {root} {mount}/memory rw - cgroup cgroup rw,memory\n"
    "34 1 0:30 / {mount}/unified rw - cgroup2 cgroup2 rw\n"
)
V1_GROUPS = "4:memory:/job/step\n3:cpu,cpuacct:/job/step\n2:cpuset:/\n0::/\n"


@pytest.fixture
def write_cgroups(tmp_path, monkeypatch):
    """Return a function that writes the cgroup files of a host with 64 cores."""
    monkeypatch.setattr(cgroups, "_PROCESS_DIRECTORY", tmp_path)
    monkeypatch.setenv(processes.CORE_IDS_VARIABLE, ",".join(map(str, range(64))))
    monkeypatch.delenv(processes.CORE_COUNT_VARIABLE, raising=False)

    def write(groups, mounts, files, root="/"):
        (tmp_path / "cgroup").write_text(groups)
        mounts = mounts.format(mount=f"{tmp_path}/sys\\040fs", root=root)
        (tmp_path / "mountinfo").write_text(mounts)
        for name, value in files.items():
            (file := tmp_path / "sys fs" / name).parent.mkdir(
                parents=True, exist_ok=True
            )
            file.write_text(f"{value}\n")

    return write


def test_v2_uses_the_tightest_ancestor_limit_and_excludes_page_cache(write_cgroups):
    files = {
        "job/cpu.max": "250000 100000",
        "job/memory.max": 100 * MB,
        "job/memory.current": 90 * MB,
        "job/memory.stat": f"shmem 1\nactive_file {20 * MB}\ninactive_file {30 * MB}",
        "job/step/cpu.max": "max 100000",
        "job/step/memory.max": "max",
        "job/step/memory.high": 80 * MB,
        "job/step/memory.current": 10 * MB,
        "other/cpu.max": "100000 100000",
    }
    write_cgroups("0::/job/step\n", V2_MOUNT, files)
    assert (processes.count_usable_cores(), processes.get_available_memory()) == (
        3,
        60 * MB,
    )
    write_cgroups("0::/job/step\n", V2_MOUNT, {"job/step/memory.high": 50 * MB})
    assert devices.get_free_bytes(jax.devices("cpu")) == 40 * MB


@pytest.mark.parametrize(("root", "job"), [("/", "job/"), ("/job", "")])
def test_v1_limits_are_read_on_a_host_and_in_a_container(write_cgroups, root, job):
    files = {
        f"cpu/{job}cpu.cfs_quota_us": 50_000,
        f"cpu/{job}cpu.cfs_period_us": 100_000,
        f"cpu/{job}step/cpu.cfs_quota_us": -1,
        f"cpu/{job}step/cpu.cfs_period_us": 100_000,
        f"memory/{job}memory.limit_in_bytes": 100 * MB,
        f"memory/{job}memory.usage_in_bytes": 90 * MB,
        f"memory/{job}memory.stat": f"inactive_file 0\ntotal_inactive_file {30 * MB}",
        f"memory/{job}step/memory.limit_in_bytes": V1_UNLIMITED,
    }
    write_cgroups(V1_GROUPS, V1_MOUNTS, files, root)
    assert (processes.count_usable_cores(), processes.get_available_memory()) == (
        1,
        40 * MB,
    )


def test_v1_uses_the_limit_of_an_unmounted_ancestor(write_cgroups):
    files = {
        "memory/memory.limit_in_bytes": V1_UNLIMITED,
        "memory/memory.stat": f"hierarchical_memory_limit {70 * MB}",
    }
    write_cgroups(V1_GROUPS, V1_MOUNTS, files, "/job/step")
    assert processes.get_available_memory() == 70 * MB


def test_host_limits_apply_without_cgroups(write_cgroups):
    assert processes.count_usable_cores() == 64
    assert 0 < processes.get_available_memory() <= psutil.virtual_memory().total


def test_training_is_rejected_above_the_cgroup_memory_limit(write_cgroups, tmp_path):
    write_cgroups("0::/\n", V2_MOUNT, {"memory.max": 1000})
    with pytest.raises(hs.UsageError, match=r"0\.0 GB is free"):
        hs.train("vdn", "game/two-step", out=tmp_path / "out")


def test_study_divides_the_cpu_quota_among_its_workers(
    write_cgroups, tmp_path, monkeypatch
):
    write_cgroups("0::/\n", V2_MOUNT, {"cpu.max": "400000 100000"})
    core_counts = []
    monkeypatch.setattr(local, "_list_gpu_ids", list)
    monkeypatch.setattr(
        local.WorkerPool, "run_worker", lambda *args: core_counts.append(args[-1])
    )
    for seeds, expected in (([0, 1], [2, 2]), (list(range(9)), [1, 1, 1, 1])):
        core_counts.clear()
        (file := tmp_path / "study.toml").write_text(
            f'methods = ["vdn"]\ntasks = ["game/two-step"]\nseeds = {seeds}'
        )
        hs.study(file, out=tmp_path / "out")
        assert core_counts == expected
    monkeypatch.setenv(processes.CORE_COUNT_VARIABLE, "2")
    assert processes.count_usable_cores() == 2
