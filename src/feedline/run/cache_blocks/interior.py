"""The stages inside a cache block, which run afresh for each item that has to be made.

That is what keeps a hit from running them, tells which files belong to which item, and lets whoever makes an item hold
one lock only, and only while it works. Where the interior has pools, several items are made at once on threads.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from feedline.core.context import Context
from feedline.core.events import reading
from feedline.core.run_state import Resources, RunState
from feedline.core.stage import Stage, Trait, Unary, rewrite
from feedline.core.stream import Cursor, Following, Stream
from feedline.run.parallel.fused_map import FusedMap
from feedline.run.parallel.fusing import place, start_pools
from feedline.stages.maps import Map
from feedline.workers.cpus import usable_cpus
from feedline.workers.placement import Placement
from feedline.workers.pool import Job, Ticket
from feedline.workers.threads import ThreadPool

_END = object()
_AUTO_SIZE = 32


class _Thread(threading.local):
    resources: Resources | None = None
    """What the threads that make one block's items share: the interior's pools, and a lock."""


_thread = _Thread()


class _ItemRun(RunState):
    """The run that makes one item. It may be in a worker, so its skips go back with the item's paths."""

    def __init__(self, item: Any, resources: Resources) -> None:
        super().__init__(resources=resources, shared={_Item: item})
        self.messages: list[str] = []

    def count_skip(self, message: str) -> None:
        self.messages.append(message)


class Interior:
    def __init__(self, stages: Sequence[Stage]) -> None:
        plan: Stage = _Item()
        for number, stage in enumerate(stages):
            plan = replace(stage.over(plan), node=f"{stage.name}#{number}")
        pools = tuple(stage.pool for stage in stages if isinstance(stage, Map) and stage.pool is not None)
        self.placement: Placement | None = None
        """Where the items are made, if several are made at once."""
        if pools:
            self.placement = Placement(_Makers(pools), max(pool.scheduled_tasks or 128 for pool in pools))
            plan = _Serialized(rewrite(place(plan, None), _unlocked), True)
        self._plan = plan

    def run(self, item: Any, consume: Callable[[Any], object]) -> list[str]:
        """Pass each output for `item` to `consume`. Return a message for each error that was skipped on the way."""
        shared = _thread.resources if self.placement is not None else None
        run = _ItemRun(item, shared or Resources())
        root = Context(run, self._plan)
        # Skips have to be known when the item is committed, however far ahead of the consumer that is.
        outer, reading.effects = reading.effects, None
        try:
            if shared is not None:
                shared.get("started", lambda: start_pools(self._plan, run))
            for output in root.open(self._plan).items:
                consume(output)
        finally:
            reading.effects = outer
            root.close()
            if shared is None:
                run.resources.close()
        return run.messages


@dataclass(frozen=True, eq=False, repr=False)
class _Item(Stage):
    name = "on_disk_cache"

    def open(self, ctx: Context, mark: Any) -> Cursor:
        return Cursor([ctx.run.shared[_Item]])


def _unlocked(stage: Stage) -> Stage:
    return _Serialized(stage.over(_Serialized(stage.source, True)), False) if isinstance(stage, FusedMap) else stage


@dataclass(frozen=True, eq=False, repr=False)
class _Serialized(Unary):
    """Holds the block's lock while its input works, or lets it go. Only functions on a pool run at once."""

    takes: bool

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source)
        return Following(stream, self._items(stream, ctx.run.resources.get(_Serialized, threading.Lock)))

    def _items(self, stream: Stream, lock: threading.Lock) -> Iterator[Any]:
        before, after = (lock.acquire, lock.release) if self.takes else (lock.release, lock.acquire)
        while True:
            before()
            try:
                item = next(stream.items, _END)
            finally:
                after()
            if item is _END:
                return
            yield item


@dataclass(frozen=True)
class _Makers:
    """As many threads as it takes to keep the interior's pools busy."""

    pools: tuple[Placement, ...]

    def create(self, timeout: float | None) -> _MakerPool:
        sizes = (getattr(pool.spec, "size", None) or usable_cpus() + 4 for pool in self.pools)
        return _MakerPool(sum(_AUTO_SIZE if size == "auto" else size for size in sizes), timeout)


class _MakerPool(ThreadPool):
    """It owns the interior's pools, so that they last as long as it does."""

    def __init__(self, size: int, timeout: float | None) -> None:
        super().__init__(size, timeout)
        self._resources = Resources()

    def submit(self, job: Job, payload: Any) -> Ticket:
        resources = self._resources

        def with_resources(payload: Any, beacon: Any) -> Any:
            _thread.resources = resources
            return job.fn(payload, beacon)

        return super().submit(resources.get(job, lambda: Job(with_resources, job.label)), payload)

    def close(self) -> None:
        # First to end the threads' waits, and again for a pool that one of them started meanwhile.
        self._resources.close()
        super().close()
        self._resources.close()
