"""Which pool a stage runs on, and how much work it may have there."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal, cast

from feedline.core import checks
from feedline.workers.cpus import usable_cpus
from feedline.workers.pool import Division
from feedline.workers.tuning import ThreadTuner, Tuner

if TYPE_CHECKING:
    from feedline.workers.pool import Pool, PoolSpec

StartMethod = Literal["spawn", "fork"]
Size = int | Literal["auto"] | None

MaxBytes = int | Literal["auto"] | None

DEFAULT_MAX_BYTES: MaxBytes = "auto"
BYTES_PER_WORKER = 256 * 2**20

TOLERATED_IMBALANCE = 0.15
"""The share of a worker, or of a cluster's workers, that may go unused when they do not divide among the lanes."""

_FIRST_AUTO_SIZE = 4


def _first_size(size: Size, default: int) -> int:
    return min(_FIRST_AUTO_SIZE, usable_cpus()) if size == "auto" else size or default


@dataclass(frozen=True)
class Threads:
    size: Size

    def create(self, timeout: float | None) -> Pool:
        from feedline.workers.threads import ThreadPool

        return ThreadPool(_first_size(self.size, min(32, usable_cpus() + 4)), timeout)


@dataclass(frozen=True)
class Processes:
    size: Size
    start_method: StartMethod = "spawn"

    def create(self, timeout: float | None) -> Pool:
        from feedline.workers.processes import ProcessPool

        return ProcessPool(_first_size(self.size, usable_cpus()), timeout, self.start_method)

    def _divide(self, lanes: int) -> Division:
        size = most_workers(self)
        hosts = min(size, lanes)
        # The cores that the busiest host's lanes are due.
        helpers = math.ceil(math.ceil(lanes / hosts) * size / lanes - TOLERATED_IMBALANCE)
        return Division(replace(self, size=hosts), self if lanes == 1 else replace(self, size=helpers), helpers)


@dataclass(frozen=True)
class Coroutines:
    size: int

    def create(self, timeout: float | None) -> Pool:
        from feedline.workers.eventloop import AsyncPool

        return AsyncPool(self.size, timeout)


@dataclass(frozen=True, eq=False)
class Placement:
    """Stages with the same placement share one pool."""

    spec: PoolSpec
    scheduled_tasks: int | None = None
    """The most items in flight. With `None`, a few chunks for each worker."""
    max_bytes: int | None = None
    """The most bytes in flight."""
    timed: bool = False
    """Each call has a timeout."""

    def tuner(self, pool: Pool) -> Tuner | None:
        """What adjusts the pool's size, if that is "auto"."""
        if not isinstance(self.spec, Threads | Processes) or self.spec.size != "auto":
            return None
        cpus = usable_cpus()
        if isinstance(self.spec, Threads):
            return ThreadTuner(pool, self.scheduled_tasks or cpus, cpus)
        return Tuner(pool, min(cpus, self.scheduled_tasks or cpus))


def own_pool(
    kind: Literal["threads", "processes", "coroutines"],
    scheduled_tasks: int,
    max_workers: Size,
    start_method: StartMethod = "spawn",
) -> Placement:
    """Check the arguments of `threadpool_map`, `processpool_map` or `async_map`."""
    scheduled_tasks = checks.positive("scheduled_tasks", scheduled_tasks)
    size = max_workers
    if size is not None and not _is_auto("max_workers", size):
        size = checks.positive("max_workers", size)
    if kind == "threads":
        return Placement(Threads(size), scheduled_tasks)
    if kind == "coroutines":
        return Placement(Coroutines(size if isinstance(size, int) else scheduled_tasks), scheduled_tasks)
    return Placement(Processes(size, checks.one_of("start_method", start_method, ("spawn", "fork"))), scheduled_tasks)


def loader_pool(
    workers: int | Literal["auto"] | PoolSpec, start_method: StartMethod, max_bytes: MaxBytes, *, timed: bool = False
) -> Placement | None:
    """Check a loader's `workers`. `None` means that there are none."""
    checks.one_of("start_method", start_method, ("spawn", "fork"))
    if max_bytes is not None and not _is_auto("max_bytes", max_bytes):
        max_bytes = checks.positive("max_bytes", max_bytes)
    if hasattr(workers, "create"):
        spec: Any = workers
    elif size := "auto" if _is_auto("workers", workers) else checks.non_negative("workers", workers):
        spec = Processes(cast(Size, size), start_method)
    else:
        return None
    budget = BYTES_PER_WORKER * most_workers(spec) if max_bytes == "auto" else max_bytes
    return Placement(spec, max_bytes=budget, timed=timed)


def most_workers(spec: PoolSpec) -> int:
    """How many workers a pool can come to have. Unless its recipe says, that is the usable CPUs."""
    size = getattr(spec, "size", None)
    return size if isinstance(size, int) else usable_cpus()


def _is_auto(name: str, value: object) -> bool:
    if isinstance(value, str) and value != "auto":
        raise ValueError(f'{name} must be an integer or "auto", not {value!r}.')
    return isinstance(value, str)
