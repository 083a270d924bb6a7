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


@pytest.mark.parametrize(("reported", "expected_mib"), [(True, 100), (False, 984)])
def test_a_gpus_free_memory_binds_only_where_nvml_reports_it(monkeypatch, reported, expected_mib):
    import pynvml

    def info(handle):
        if not reported:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)
        return SimpleNamespace(free=100 * MIB)

    for name in ("nvmlInit", "nvmlShutdown", "nvmlDeviceGetHandleByIndex"):
        monkeypatch.setattr(pynvml, name, lambda *arguments: None)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMemoryInfo", info)
    monkeypatch.setitem(sys.modules, "torch", SimpleNamespace(cuda=SimpleNamespace(memory_reserved=lambda index: 0)))
    monkeypatch.setattr(system, "available_bytes", lambda groups: 1000 * MIB)
    ceiling = Ceiling(None)
    ceiling.count_device("cuda:0")
    assert ceiling.machine_bytes(0) == expected_mib * MIB
