"""How many CPUs this process may really use."""

import math
import os
from collections.abc import Iterator
from pathlib import Path


def usable_cpus() -> int:
    """The CPUs within the affinity mask and the cgroup quota, shared out among the ranks on this machine."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    quota = cgroup_quota(Path("/proc/self/cgroup"), Path("/sys/fs/cgroup"))
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return share(allowed, quota, int(ranks) if ranks.isdecimal() else 1)


def share(allowed: int, quota: float, ranks: int) -> int:
    return max(1, math.ceil(min(allowed, quota)) // max(1, ranks))


def cgroup_quota(membership: Path, root: Path) -> float:
    """The tightest CPU quota of this process's cgroups and their ancestors, in CPUs. Infinite if there is none."""
    return min(map(_quota, _cgroup_folders(membership, root)), default=math.inf)


def _cgroup_folders(membership: Path, root: Path) -> Iterator[Path]:
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            group = Path(name.lstrip("/"))
            # A container may see its own group mounted as the root, under a name from the host.
            for folder in (group, *group.parents):
                yield root / controllers / folder


def _quota(folder: Path) -> float:
    for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
        try:
            quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
        except (OSError, ValueError):  # no such file, or "max"
            continue
        if quota > 0 and period > 0:
            return quota / period
    return math.inf
