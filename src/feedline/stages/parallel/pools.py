"""Which pool a stage runs on, and how much work it may have there."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Literal

from feedline.core import checks

if TYPE_CHECKING:
    from feedline.workers.pool import Pool, PoolSpec

StartMethod = Literal["spawn", "fork"]


@dataclass(frozen=True)
class Threads:
    size: int | None

    def create(self, timeout: float | None) -> Pool:
        from feedline.workers.cpus import usable_cpus
        from feedline.workers.threads import ThreadPool

        return ThreadPool(self.size or min(32, usable_cpus() + 4), timeout)


@dataclass(frozen=True)
class Processes:
    size: int | None
    start_method: StartMethod = "spawn"

    def create(self, timeout: float | None) -> Pool:
        from feedline.workers.cpus import usable_cpus
        from feedline.workers.processes import ProcessPool

        return ProcessPool(self.size or usable_cpus(), timeout, self.start_method)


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


def own_pool(
    kind: Literal["threads", "processes", "coroutines"],
    scheduled_tasks: int,
    max_workers: int | Literal["auto"] | None,
    start_method: StartMethod = "spawn",
) -> Placement:
    """Check the arguments of `threadpool_map`, `processpool_map` or `async_map`."""
    scheduled_tasks = checks.positive("scheduled_tasks", scheduled_tasks)
    size = None if max_workers is None else checks.positive("max_workers", max_workers)
    if kind == "threads":
        return Placement(Threads(size), scheduled_tasks)
    if kind == "coroutines":
        return Placement(Coroutines(size or scheduled_tasks), scheduled_tasks)
    return Placement(Processes(size, checks.one_of("start_method", start_method, ("spawn", "fork"))), scheduled_tasks)


def loader_pool(workers: int | Literal["auto"] | PoolSpec, start_method: StartMethod) -> Placement | None:
    """Check a loader's `workers`. `None` means that there are none."""
    checks.one_of("start_method", start_method, ("spawn", "fork"))
    if hasattr(workers, "create"):
        return Placement(workers)  # type: ignore[arg-type]
    size = checks.non_negative("workers", workers)
    return Placement(Processes(size, start_method)) if size else None
