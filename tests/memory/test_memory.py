import sys
from types import SimpleNamespace

import numpy as np
import pytest

from edge_tta.memory import system
from edge_tta.memory.ceiling import Ceiling
from edge_tta_runtime.sizes import MIB

UNLIMITED = 9223372036854771712


def available(tmp_path, monkeypatch, membership, kind=None, groups=(), root="/"):
    """On a machine with 1,000MiB available. Each group is (folder, limit, used, of which cache), in MiB."""
    files = {
        "proc/meminfo": f"MemTotal: {4 << 20} kB\nMemFree: 5 kB\nMemAvailable: {1000 << 10} kB\n",
        "proc/self/cgroup": membership,
        "proc/self/mountinfo": f"30 20 0:3 {root} {tmp_path}/groups rw shared:4 - {kind} none rw\n",
    }
    for folder, limit, used, cache in groups:
        v2 = kind == "cgroup2"
        names = ("max", "current") if v2 else ("limit_in_bytes", "usage_in_bytes")
        prefix = "" if v2 else "total_"
        files[f"groups/{folder}/memory.{names[0]}"] = limit * MIB if limit else "max" if v2 else UNLIMITED
        files[f"groups/{folder}/memory.{names[1]}"] = used * MIB
        files[f"groups/{folder}/memory.stat"] = f"{prefix}inactive_file {cache * MIB}\n{prefix}active_file 0\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n".replace("\n\n", "\n"))
    monkeypatch.setattr(system, "PROC", tmp_path / "proc")
    return system.available_bytes(system.cgroups()) / MIB


@pytest.mark.parametrize(("kind", "membership"), [("cgroup2", "0::/a/b"), ("cgroup", "5:cpu:/c\n4:memory:/a/b\n0::/")])
@pytest.mark.parametrize(
    ("groups", "expected"),
    [
        ([("a", None, 300, 0), ("a/b", 256, 100, 30)], 186),
        ([("a", 400, 350, 10), ("a/b", 256, 100, 0)], 60),
        ([("a", None, 300, 0), ("a/b", None, 100, 0)], 1000),
    ],
)
def test_the_tightest_of_a_group_and_its_parents_binds(tmp_path, monkeypatch, kind, membership, groups, expected):
    assert available(tmp_path, monkeypatch, membership, kind, groups) == expected


def test_a_container_that_sees_only_its_own_group_finds_its_limit(tmp_path, monkeypatch):
    found = available(tmp_path, monkeypatch, "4:memory:/docker/1f", "cgroup", [(".", 256, 56, 0)], root="/docker/1f")
    assert found == 200


def test_without_a_memory_cgroup_the_machine_binds(tmp_path, monkeypatch):
    assert available(tmp_path, monkeypatch, "0::/user.slice", "cgroup2") == 1000


def test_growth_counts_pages_that_were_touched_and_its_peak_outlives_them():
    ceiling = Ceiling(None)
    block = np.ones(64 * MIB, np.uint8)
    assert ceiling.usage().resident_bytes == pytest.approx(64 * MIB, abs=4 * MIB)
    del block
    assert ceiling.usage().resident_bytes < 4 * MIB
    assert ceiling.usage().peak_bytes == pytest.approx(64 * MIB, abs=4 * MIB)


@pytest.mark.parametrize(("integrated", "expected_mib"), [(False, 100), (True, 984)])
def test_the_free_memory_of_the_gpu_that_cuda_numbers_so_binds_unless_it_shares_the_machines(
    monkeypatch, integrated, expected_mib
):
    cuda = SimpleNamespace(
        memory_reserved=lambda index: 0,
        mem_get_info=lambda index: ([500 * MIB, 100 * MIB][index], 800 * MIB),
        get_device_properties=lambda index: SimpleNamespace(is_integrated=integrated),
    )
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(system, "available_bytes", lambda groups: 1000 * MIB)
    ceiling = Ceiling(None)
    ceiling.count_device("cuda:1")
    assert ceiling.machine_bytes(0) == expected_mib * MIB


@pytest.mark.parametrize(
    ("kind", "files", "expected"),
    [
        ("cgroup2", {"a/b/cpu.max": "max 100000", "a/cpu.max": "150000 100000"}, 2),
        ("cgroup2", {"a/b/cpu.max": "20000 100000"}, 1),
        ("cgroup2", {"a/b/cpu.max": "max 100000"}, 32),
        ("cgroup", {"a/b/cpu.cfs_quota_us": "300000", "a/b/cpu.cfs_period_us": "100000"}, 3),
        ("cgroup", {"a/b/cpu.cfs_quota_us": "-1", "a/b/cpu.cfs_period_us": "100000"}, 32),
    ],
)
def test_threads_respect_a_cgroups_cpu_quota(tmp_path, monkeypatch, kind, files, expected):
    available(tmp_path, monkeypatch, "0::/a/b" if kind == "cgroup2" else "3:cpu,cpuacct:/a/b", kind)
    (tmp_path / "groups/a/b").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "groups" / name).write_text(text + "\n")
    monkeypatch.setattr("os.sched_getaffinity", lambda process: range(32))
    assert system.cores() == expected


def test_a_cgroups_limit_is_reported_as_the_kernels(tmp_path, monkeypatch):
    available(tmp_path, monkeypatch, "0::/a/b", "cgroup2", [("a", 400, 350, 10), ("a/b", 256, 100, 0)])
    assert Ceiling(None, whole_process=True).kernel_limit_bytes() == 256 * MIB
