import math
import os

import pytest

from feedline.workers import cpus


@pytest.mark.parametrize(
    ("membership", "files", "quota"),
    [
        ("0::/job/step", {"job/cpu.max": "250000 100000", "job/step/cpu.max": "max 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, math.inf),
        ("3:cpu,cpuacct:/host/id", {"cpu,cpuacct/cpu.cfs_quota_us": "400", "cpu,cpuacct/cpu.cfs_period_us": "100"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
    ],
)
def test_the_tightest_quota_of_either_cgroup_version_is_found(tmp_path, membership, files, quota):
    for name, text in {"cgroup": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert cpus.cgroup_quota(tmp_path / "cgroup", tmp_path) == quota


@pytest.mark.parametrize(
    ("allowed", "quota", "ranks", "usable"),
    [(64, math.inf, "", 64), (64, math.inf, "8", 8), (64, 2.5, "", 3), (4, 16, "", 4), (2, 0.5, "8", 1)],
)
def test_affinity_and_quota_are_shared_among_local_ranks(monkeypatch, allowed, quota, ranks, usable):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(allowed), raising=False)
    monkeypatch.setattr(cpus, "cgroup_quota", lambda *_: quota)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", ranks)
    assert cpus.usable_cpus() == usable
