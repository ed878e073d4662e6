"""How many CPUs this process may really use."""

import math
import os
from collections.abc import Iterator


def usable_cpus() -> int:
    """The CPUs within the affinity mask and the cgroup quota, shared out among the ranks on this machine."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cpus = math.ceil(min(allowed, cgroup_quota("/proc/self/cgroup", "/sys/fs/cgroup")))
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    return max(1, cpus // max(1, int(ranks) if ranks.isdecimal() else 1))


def cgroup_quota(membership: str, root: str) -> float:
    """The tightest CPU quota of this process's cgroups and their ancestors, in CPUs. Infinite if there is none."""
    return min(map(_quota, _cgroup_folders(membership, root)), default=math.inf)


def _read(path: str) -> str:
    try:
        with open(path) as file:
            return file.read()
    except OSError:
        return ""


def _cgroup_folders(membership: str, root: str) -> Iterator[str]:
    for line in _read(membership).splitlines():
        _, controllers, group = line.split(":", 2)
        if not controllers or "cpu" in controllers.split(","):
            # A container may see its own group mounted as the root, under a name from the host.
            names = group.split("/")
            yield from (os.path.join(root, controllers, *names[:depth]) for depth in range(1, len(names) + 1))


def _quota(folder: str) -> float:
    text = _read(f"{folder}/cpu.max") or f"{_read(f'{folder}/cpu.cfs_quota_us')} {_read(f'{folder}/cpu.cfs_period_us')}"
    try:
        quota, period = map(int, text.split())
    except ValueError:  # no such files, or "max"
        return math.inf
    return quota / period if quota > 0 and period > 0 else math.inf
