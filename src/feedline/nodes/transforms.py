"""The nodes that map, filter, batch and read ahead."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal

from feedline.core import checks
from feedline.core.buffers import BufferSize, buffer_spec
from feedline.nodes.base import T
from feedline.nodes.planned import PlannedNode, Planner, Source, check_source
from feedline.pipe import Pipe


class ParallelMapper(PlannedNode[T]):
    """Yields `map_fn(item)`, in order, from `num_workers` threads or processes, or with 0 from the caller's thread.

    >>> from feedline.nodes import IterableWrapper
    >>> list(ParallelMapper(IterableWrapper([1, 2]), str, num_workers=2))
    ['1', '2']

    Args:
        in_order: Accepted. The output is always in order.
        multiprocessing_context: Processes are forked with `"fork"`, and spawned otherwise.
        max_concurrent: The most items in flight. The default is twice `num_workers`.
        snapshot_frequency: Accepted. The state is exact after every item.
        prebatch: Multiplies the items in flight. They travel in chunks that are sized from measured time.
    """

    def __init__(
        self,
        source: Source[Any],
        map_fn: Callable[[Any], T],
        num_workers: int,
        in_order: bool = True,
        method: Literal["thread", "process"] = "thread",
        multiprocessing_context: str | None = None,
        max_concurrent: int | None = None,
        snapshot_frequency: int = 1,
        prebatch: int | None = None,
    ) -> None:
        self.source = check_source("source", source)
        self.map_fn = checks.function("map_fn", map_fn)
        self.num_workers = checks.non_negative("num_workers", num_workers)
        self.in_order = in_order
        self.method = checks.one_of("method", method, ("thread", "process"))
        contexts = (None, "fork", "forkserver", "spawn")
        self.multiprocessing_context = checks.one_of("multiprocessing_context", multiprocessing_context, contexts)
        self.max_concurrent = None if max_concurrent is None else checks.positive("max_concurrent", max_concurrent)
        self.snapshot_frequency = checks.non_negative("snapshot_frequency", snapshot_frequency)
        self.prebatch = None if prebatch is None else checks.positive("prebatch", prebatch)

    def _plan(self, plan: Planner) -> Pipe[T]:
        pipe, workers = plan(self.source), self.num_workers
        if not workers:
            return pipe.map(self.map_fn)
        in_flight = (self.max_concurrent or 2 * workers) * (self.prebatch or 1)
        if self.method == "thread":
            return pipe.threadpool_map(self.map_fn, scheduled_tasks=in_flight, max_workers=workers)
        start: Literal["fork", "spawn"] = "fork" if self.multiprocessing_context == "fork" else "spawn"
        return pipe.processpool_map(self.map_fn, scheduled_tasks=in_flight, max_workers=workers, start_method=start)


def Mapper(source: Source[Any], map_fn: Callable[[Any], T]) -> ParallelMapper[T]:
    """A `ParallelMapper` with no workers.

    >>> from feedline.nodes import IterableWrapper
    >>> list(Mapper(IterableWrapper([1, 2]), str))
    ['1', '2']
    """
    return ParallelMapper(source, map_fn, num_workers=0)


class Filter(PlannedNode[T]):
    """Yields the items for which `filter_fn` returns something true.

    >>> from feedline.nodes import IterableWrapper
    >>> list(Filter(IterableWrapper(range(5)), lambda x: x % 2))
    [1, 3]
    """

    def __init__(self, source_node: Source[T], filter_fn: Callable[[T], object]) -> None:
        self.source = check_source("source_node", source_node)
        self.filter_fn = checks.function("filter_fn", filter_fn)

    def _plan(self, plan: Planner) -> Pipe[T]:
        return plan(self.source).filter(self.filter_fn)


class Batcher(PlannedNode[list[T]]):
    """Yields lists of `batch_size` items. A shorter last one is left out, unless `drop_last` is false.

    >>> from feedline.nodes import IterableWrapper
    >>> list(Batcher(IterableWrapper(range(5)), 2))
    [[0, 1], [2, 3]]
    """

    def __init__(self, source: Source[T], batch_size: int, drop_last: bool = True) -> None:
        self.source = check_source("source", source)
        self.batch_size = checks.positive("batch_size", batch_size)
        self.drop_last = drop_last

    def _plan(self, plan: Planner) -> Pipe[list[T]]:
        return plan(self.source).batch(self.batch_size, self.drop_last)


class Unbatcher(PlannedNode[T]):
    """Yields the parts of each item.

    >>> from feedline.nodes import IterableWrapper
    >>> list(Unbatcher(IterableWrapper([[0, 1], [], [2]])))
    [0, 1, 2]
    """

    def __init__(self, source: Source[Iterable[T]]) -> None:
        self.source = check_source("source", source)

    def _plan(self, plan: Planner) -> Pipe[T]:
        return plan(self.source).flatmap()


class Prefetcher(PlannedNode[T]):
    """Reads up to `prefetch_factor` items ahead on a thread. The state is exact whatever `snapshot_frequency` is.

    >>> from feedline.nodes import IterableWrapper
    >>> list(Prefetcher(IterableWrapper("ab"), 2))
    ['a', 'b']
    """

    def __init__(self, source: Source[T], prefetch_factor: BufferSize, snapshot_frequency: int = 1) -> None:
        buffer_spec(prefetch_factor, "prefetch_factor")
        self.source = check_source("source", source)
        self.prefetch_factor = prefetch_factor
        self.snapshot_frequency = checks.non_negative("snapshot_frequency", snapshot_frequency)

    def _plan(self, plan: Planner) -> Pipe[T]:
        return plan(self.source).prefetch(self.prefetch_factor)


class PinMemory(PlannedNode[T]):
    """Moves the tensors in each item to pinned memory, on a thread. Without a GPU it passes items through.

    >>> from feedline.nodes import IterableWrapper
    >>> list(PinMemory(IterableWrapper("ab")))
    ['a', 'b']

    Args:
        pin_memory_device: Accepted. Memory is pinned for the current accelerator.
    """

    def __init__(self, source: Source[T], pin_memory_device: str = "", snapshot_frequency: int = 1) -> None:
        self.source = check_source("source", source)
        self.pin_memory_device = pin_memory_device
        self.snapshot_frequency = checks.non_negative("snapshot_frequency", snapshot_frequency)

    def _plan(self, plan: Planner) -> Pipe[T]:
        return plan(self.source).pin_memory()
