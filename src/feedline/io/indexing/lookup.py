"""Reading the records that a stream of indices names: one by one, from blocks, or many at a time on threads.

To read ahead, the stage opens its indices a second time. They are pure arithmetic, so the stream that gives the
stage its position never runs ahead, and checkpoints know nothing of the requests that are under way.
"""

from __future__ import annotations

import warnings
from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any

from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.indices import Indices, Shift, Within
from feedline.core.stream import Cursor, Following, Stream
from feedline.core.terminal import printable
from feedline.core.traces import blame, locate
from feedline.io.formats.file_index import RandomFile, RecordBlock
from feedline.io.indexing.block_order import BlockOrder
from feedline.io.indexing.files import FileCaches, OpenFiles
from feedline.io.indexing.recent import Recent
from feedline.io.indexing.table import RecordTable
from feedline.io.reading.opening import Storage
from feedline.io.remote import is_url
from feedline.stages.maps import Map

if TYPE_CHECKING:
    from concurrent.futures import Future

URL_CONCURRENCY = 32
BLOCK_BYTES = 1 << 30
"""The memory for blocks that are read in no particular order."""
_CHEAP_BLOCK_BYTES = 1 << 16


def threads_for(paths: Iterable[str], storage: Storage) -> int:
    return storage.concurrency or (URL_CONCURRENCY if any(map(is_url, paths)) else 1)


def lookup(indices: Indices, table: RecordTable) -> Lookup:
    threads = threads_for((file.path for file in table.files), table.storage)
    orders = [move for move in indices.moves if not isinstance(move, Shift | Within)]
    in_use = 1 if not orders else orders[0].window if len(orders) == 1 and isinstance(orders[0], BlockOrder) else None
    # Blocks and requests are shared between records, so workers that were each sent some would repeat the work.
    on_workers = threads == 1 and all(index.parses and index.blocks is None for index in table.indexes)
    return Lookup(replace(indices, records=table), table, light=not on_workers, threads=threads, blocks_in_use=in_use)


@dataclass(frozen=True, eq=False, repr=False)
class Lookup(Map):
    """A map from numbers to records that keeps files open, where the table itself would open one for each record."""

    fn: RecordTable
    threads: int = 1
    blocks_in_use: int | None = None
    """How many blocks the indices move among at a time, if they keep to a few."""

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream, reading = ctx.open(self.source, mark), _Reading(self, ctx)
        # Reading scattered blocks ahead would hold one block for each record on its way.
        scattered = self.blocks_in_use is None and any(index.blocks is not None for index in self.fn.indexes)
        if self.threads == 1 or scattered:
            return Following(stream, reading.in_turn(stream))
        return Following(stream, reading.ahead(stream, ctx.open(self.source)))


class _Reading:
    def __init__(self, stage: Lookup, ctx: Context) -> None:
        self._stage, self._table, self._resources = stage, stage.fn, ctx.run.resources
        caches = self._resources.get(FileCaches, FileCaches)
        whole_copies = all(index.blocks is None for index in self._table.indexes)
        self._files = OpenFiles(self._table.storage, caches, whole_copies=whole_copies)
        self._open: dict[int, RandomFile] = {}
        self._block_starts: dict[int, list[int]] = {}
        if stage.blocks_in_use is None:
            self._blocks = self._resources.get((Recent, "blocks"), lambda: Recent(BLOCK_BYTES))
        else:
            self._blocks = Recent(stage.blocks_in_use)
        self._loaded_bytes = self._taken = 0
        self._warned = False
        ctx.on_interrupt(self._files.close)
        ctx.on_close(self._files.close)

    def in_turn(self, stream: Stream) -> Iterator[Any]:
        firsts = self._table.firsts
        readers: dict[int, Callable[[int], Any]] = {}
        for record in stream.items:
            at = bisect_right(firsts, record) - 1
            try:
                if at not in readers:
                    index = self._table.indexes[at]
                    alone = index.blocks is None
                    readers[at] = partial(index.record, self._file(at)) if alone else partial(self._from_block, at)
                item = readers[at](record - firsts[at])
            except Exception as error:
                raise self._located(error, stream)  # noqa: B904 - it is the same error
            yield item

    def _located(self, error: Exception, stream: Stream) -> BaseException:
        if isinstance(error, DataError) and "on_error" in str(error):
            error.add_note("An indexed pipe has promised its length, so it cannot skip this. Leave out indexed=True.")
        return blame(error, self._stage.label, locate(stream.trace()))

    def _file(self, at: int) -> RandomFile:
        if at not in self._open:
            self._open[at] = self._files.open(self._table.files[at])
        return self._open[at]

    def _place(self, at: int, number: int) -> tuple[int, int]:
        """The block of a file's record, and its number within that."""
        if at not in self._block_starts:
            self._block_starts[at] = list(accumulate(self._table.indexes[at].blocks or (), initial=0))
        starts = self._block_starts[at]
        block = bisect_right(starts, number) - 1
        return block, number - starts[block]

    def _from_block(self, at: int, number: int) -> Any:
        place, number = self._place(at, number)
        index = self._table.indexes[at]
        block: RecordBlock | None = self._blocks.get((index, place))
        self._taken += 1
        if block is None:
            block = index.block(self._file(at), place)
            if self._stage.blocks_in_use is None:
                self._blocks.put((index, place), block, max(block.nbytes, _CHEAP_BLOCK_BYTES))
                self._warn_if_thrashing(block)
            else:
                self._blocks.put((index, place), block)
        return block[number]

    def _warn_if_thrashing(self, block: RecordBlock) -> None:
        self._loaded_bytes += block.nbytes
        if not self._warned and self._blocks.dropped and self._loaded_bytes > _CHEAP_BLOCK_BYTES * self._taken:
            self._warned = True
            message = (
                f"{self._stage.label} reads a whole block for a single record again and again, because its blocks do "
                f"not fit in {BLOCK_BYTES >> 20:,} MiB. Use shuffle(blocks=16), which keeps to 16 of them at a time."
            )
            warnings.warn(printable(message), stacklevel=1)

    def ahead(self, stream: Stream, coming: Stream) -> Iterator[Any]:
        threads = self._stage.threads
        submit = self._resources.get((_Threads, threads), lambda: _Threads(threads)).submit
        pending: deque[tuple[Future[Any], int | None]] = deque()
        depth = 1
        try:
            for _ in stream.items:
                if (passed_over := stream.count() - 1 - (coming.count() - len(pending))) > 0:
                    coming.skip(passed_over - len(pending))
                    for _ in range(min(passed_over, len(pending))):
                        _cancel(*pending.popleft())
                pending.extend(self._request(record, submit) for record in islice(coming.items, depth - len(pending)))
                # Growing by steps keeps a mix of many sources from asking for far more than its first batch needs.
                depth = min(4 * depth, 2 * threads)
                future, number = pending.popleft()
                try:
                    item = future.result() if number is None else future.result()[number]
                except Exception as error:
                    raise self._located(error, stream)  # noqa: B904 - it is the same error
                yield item
        finally:
            for future, _ in pending:
                future.cancel()

    def _request(self, record: int, submit: Callable[..., Future[Any]]) -> tuple[Future[Any], int | None]:
        """Start reading a record, or its block. In that case also give its number within the block."""
        at = bisect_right(self._table.firsts, record) - 1
        index, number = self._table.indexes[at], record - self._table.firsts[at]
        if index.blocks is None:
            return submit(index.record, self._file(at), number), None
        place, number = self._place(at, number)
        if (future := self._blocks.get((index, place))) is None:
            self._blocks.put((index, place), future := submit(index.block, self._file(at), place))
        return future, number


def _cancel(future: Future[Any], number_in_block: int | None) -> None:
    if number_in_block is None:  # Later records may need a block.
        future.cancel()


class _Threads:
    """One pool for all the readers of a loader that have the same concurrency."""

    def __init__(self, count: int) -> None:
        from concurrent.futures import ThreadPoolExecutor

        self._pool = ThreadPoolExecutor(count, "feedline-ranges")
        self.submit = self._pool.submit

    def close(self) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)
