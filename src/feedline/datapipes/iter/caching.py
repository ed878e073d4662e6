"""The datapipes that cache."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

from feedline.core import checks
from feedline.core.buffers import BufferSpec
from feedline.datapipes.base import T_co
from feedline.datapipes.iter.files import writing_mode
from feedline.datapipes.planning import DryPlanner, Input, Nominal, Planned, Planner, datapipe
from feedline.loader import Loader
from feedline.pipe import Pipe
from feedline.pipe.sources import items


@datapipe("on_disk_cache")
class OnDiskCacheHolder(Nominal[Any]):
    """`Pipe.on_disk_cache`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> block = IterableWrapper([2, 3]).on_disk_cache("{}.txt".format).map(lambda n: (n, str(n * n)))
    >>> list(block.end_caching("w", same_filepath_fn=True))
    ['2.txt', '3.txt']
    """

    source_datapipe: Input
    filepath_fn: Callable[[Any], Any] | None = None
    hash_dict: Mapping[str, str] | None = None
    hash_type: str = "sha256"
    extra_check_fn: Callable[[str], object] | None = None

    _opens_block = 1

    def _plan(self, plan: Planner) -> Pipe[Any]:
        pipe = plan(self.source_datapipe)
        return pipe.on_disk_cache(self.filepath_fn, self.hash_dict, self.hash_type, self.extra_check_fn)


@datapipe("end_caching")
class EndOnDiskCacheHolder(Nominal[str]):
    """`Pipe.end_caching`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper(["a"]).on_disk_cache().end_caching())
    ['a']
    """

    datapipe: Input
    mode: Any = "wb"
    filepath_fn: Callable[[Any], Any] | None = None
    _: KW_ONLY
    same_filepath_fn: bool = False
    skip_read: bool = False
    timeout: float = 300

    _opens_block = -1
    _reads_streams, _gives_streams = True, False

    def __post_init__(self) -> None:
        DryPlanner()(self.datapipe)
        self._plan(Planner(self, "check"))

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.datapipe).end_caching(
            writing_mode(self.mode),
            self.filepath_fn,
            same_filepath_fn=self.same_filepath_fn,
            skip_read=self.skip_read,
            timeout=self.timeout,
        )


@datapipe("in_memory_cache")
class InMemoryCacheHolder(Planned[T_co]):
    """`Pipe.in_memory_cache` within `size` megabytes, which also serves the later passes of a `for` loop.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> cached = IterableWrapper("ab").map(print).in_memory_cache()
    >>> passes = list(cached), list(cached)
    a
    b
    """

    source_dp: Input
    size: int | None = None

    _runs_own_inputs = True

    def _cached(self, pipe: Pipe[Any]) -> Pipe[Any]:
        limit = None if self.size is None else checks.positive("size", self.size) * 2**20
        return pipe.in_memory_cache(BufferSpec(None, limit))

    def _plan(self, plan: Planner) -> Pipe[Any]:
        if plan.purpose != "loop":
            return self._cached(plan(self.source_dp))
        return items(self._passes())

    def _passes(self) -> _CachedPasses:
        return self._keep(lambda: _CachedPasses(self._cached(items(partial(iter, self.source_dp)))), self.source_dp)

    def __len__(self) -> int:
        try:
            return len(self.source_dp)
        except TypeError:
            if (length := self._passes().length) is None:
                raise TypeError(f"{self!r} has no len() until a pass has filled it.") from None
            return length


class _CachedPasses:
    """Call it for a pass over a cached pipe. The cache lives as long as the loader here does."""

    def __init__(self, cached: Pipe[Any]) -> None:
        self.__name__ = "in_memory_cache"
        self._loader = Loader(cached, rank=0, world_size=1)
        self.length: int | None = None

    def __call__(self) -> Iterator[Any]:
        count = 0
        for count, item in enumerate(self._loader, 1):  # noqa: B007 - it is used after the loop
            yield item
        self.length = count
