"""The ordered, bounded window between a stream and a pool."""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Iterator
from time import perf_counter
from typing import Any, Protocol

from feedline.core.errors import FeedlineError
from feedline.core.events import reading
from feedline.core.marks import Position
from feedline.core.read_ahead import ReadAheadChunk, may_read_ahead
from feedline.core.stream import Stream
from feedline.core.traces import Trace
from feedline.run.parallel.chunk_size import ChunkSizer
from feedline.workers.pool import Cancelled, Lost, Pool, Ticket
from feedline.workers.tuning import Tuner

CHUNKS_PER_WORKER = 3

_CLOSED = "The run was closed while it was being read."


class ChunkRunner(Protocol):
    """The work that a window has done, which it knows nothing about."""

    most_per_chunk: int

    @property
    def pool(self) -> Pool: ...

    @property
    def tuner(self) -> Tuner | None: ...

    def send(self, items: list[Any], traces: list[Trace], end: int, made: list[Any]) -> Ticket:
        """Submit some items. `end` is the stream's count after the last, and `made` gathers the results."""

    def receive(self, results: list[Any], items: list[Any], traces: list[Trace]) -> list[Any]: ...

    def explain(self, lost: Lost, item: Any, trace: Trace) -> Exception: ...


class _Chunk:
    __slots__ = ("ahead", "before", "given", "made", "results", "sent_from", "singly", "ticket")

    def __init__(self, ahead: ReadAheadChunk, before: Position) -> None:
        self.ahead, self.before = ahead, before
        self.given = self.sent_from = 0
        self.made: list[Any] = []
        """The results so far, on a pool in this process. There an item is never sent twice: the function may have
        changed it in place."""
        self.singly = False
        """Its items go one at a time, to find the one that a failure of the whole was due to."""
        self.ticket: Ticket | None = None
        self.results: deque[Any] = deque()


class Window:
    def __init__(self, stream: Stream, runner: ChunkRunner, scheduled_tasks: int | None) -> None:
        self._input, self._errand = stream, runner
        self._limit = scheduled_tasks or sys.maxsize
        self._chunks: deque[_Chunk] = deque()
        self._current: _Chunk | None = None
        """The chunk that the last output came from, unless the input stands where the consumer does."""
        self._next_start: Position | None = None
        self._sizer = ChunkSizer(runner.most_per_chunk, self._limit)
        self._in_flight = 0
        self._exhausted = self._congested = self._stopped = False

    @property
    def given(self) -> int:
        """The number of outputs since the start of the pass."""
        if (chunk := self._current) is None:
            return self.position().count
        return chunk.before.count + chunk.given

    def position(self) -> Position:
        if (chunk := self._current) is None:
            return self._chunks[0].before if self._chunks else self._input.position()
        at_end = None if self._chunks else chunk.ahead.at_end
        return at_end or chunk.ahead.position(chunk.given) or chunk.before

    def trace(self) -> Trace:
        if (chunk := self._current) is None:
            return self._input.trace()
        return chunk.ahead.traces[chunk.given - 1 if self._chunks or not self._exhausted else -1]

    def _fill(self) -> None:
        chunks, pool = self._chunks, self._errand.pool
        added = 0
        while not self._exhausted:
            size = self._sizer.size
            if chunks:
                if self._in_flight + size > self._limit:
                    return
                enough = self._limit == sys.maxsize and len(chunks) >= CHUNKS_PER_WORKER * pool.size
                # With a slow input, a result that is ready should not wait for the whole window to fill.
                ready = added >= 2 and chunks[0].ticket is not None and chunks[0].ticket.done()
                if enough or ready or self._congested or not may_read_ahead(self._input):
                    return
            elif self._congested or not may_read_ahead(self._input):
                size = 1
            before = self._next_start or self._input.position()
            ahead = ReadAheadChunk(self._input, size, demanded=not chunks and not reading.ahead)
            self._next_start, self._exhausted, self._congested = ahead.after, ahead.after is None, ahead.congested
            chunk = _Chunk(ahead, before)
            chunks.append(chunk)
            self._in_flight += len(ahead.items)
            self._send(chunk)
            added += 1

    def _send(self, chunk: _Chunk) -> None:
        ahead, start = chunk.ahead, chunk.given
        chunk.ticket, chunk.sent_from, chunk.made = None, start, []
        if start < len(ahead.items):
            end = start + 1 if chunk.singly else len(ahead.items)
            items, traces = ahead.items[start:end], ahead.traces[start:end]
            chunk.ticket = self._errand.send(items, traces, chunk.before.count + end, chunk.made)
        if self._stopped:
            raise FeedlineError(_CLOSED)

    def _receive(self, chunk: _Chunk) -> None:
        if chunk.ticket is None and not chunk.results:
            self._send(chunk)
        while (ticket := chunk.ticket) is not None:
            began = perf_counter()
            try:
                results = ticket.result()
            except Lost as lost:
                self._salvage(chunk, lost)
            except Cancelled:
                raise FeedlineError(_CLOSED) from None
            else:
                self._sizer.observe(len(results), ticket, self._errand.pool)
                if (tuner := self._errand.tuner) is not None:
                    tuner.observe(len(results), ticket.seconds, perf_counter() - began)
                self._accept(chunk, results)

    def _accept(self, chunk: _Chunk, results: list[Any]) -> None:
        ahead, start = chunk.ahead, chunk.given
        chunk.ticket, chunk.made = None, []
        wanted = results[start - chunk.sent_from :]
        chunk.results.extend(self._errand.receive(wanted, ahead.items[start:], ahead.traces[start:]))

    def _salvage(self, chunk: _Chunk, lost: Lost) -> None:
        """Cut a chunk off at the item to blame. Those before it are as good as they would be with no workers."""
        ahead, remote = chunk.ahead, self._errand.pool.remote
        at = chunk.sent_from + (lost.element or 0)
        if lost.element is None and not (lost.timed_out or chunk.singly) and len(ahead.items) - at > 1:
            chunk.singly = True
        elif chunk.sent_from + len(chunk.made) >= chunk.given:  # otherwise a skipped item is to blame
            at = max(at, chunk.given)
            ahead.error = self._errand.explain(lost, ahead.items[at], ahead.traces[at])
            ahead.after = None
            self._in_flight -= len(ahead.items) - at
            del ahead.items[at:]
            if not remote:
                self._accept(chunk, chunk.made[: at - chunk.sent_from])
                return
        self._send(chunk)

    def _finish(self, chunk: _Chunk) -> None:
        """Take a chunk whose items have all been given out of the window, and meet what came after them."""
        self._chunks.popleft()
        self._in_flight -= len(chunk.ahead.items)
        if chunk.ahead.after is None:
            chunk.ahead.reach(chunk.given)
            if chunk.ahead.error is not None:
                raise chunk.ahead.error
            self._current = chunk

    def items(self) -> Iterator[Any]:
        chunks = self._chunks
        while True:
            if chunks and chunks[0].given == len(chunks[0].ahead.items):
                self._finish(chunks[0])
                continue
            self._fill()
            if not chunks:
                return
            chunk = chunks[0]
            self._receive(chunk)
            results, effects = chunk.results, chunk.ahead.effects
            while results:
                if effects:
                    chunk.ahead.reach(chunk.given)
                chunk.given += 1
                self._current = chunk
                yield results.popleft()

    def skip(self, n: int) -> int:
        done = 0
        while done < n and self._chunks:
            chunk = self._chunks[0]
            if chunk.given == len(chunk.ahead.items):
                self._finish(chunk)
                continue
            for _ in range(min(n - done, len(chunk.ahead.items) - chunk.given)):
                chunk.ahead.reach(chunk.given)
                chunk.given += 1
                done += 1
                if chunk.results:
                    chunk.results.popleft()
            self._current = chunk
            if chunk.ticket is not None and (self._errand.pool.remote or chunk.given == len(chunk.ahead.items)):
                # Sent again without the skipped items, any of which might be one that hangs or kills its worker.
                chunk.ticket.cancel()
                self._send(chunk)
        if done < n and not self._exhausted:
            done += self._input.skip(n - done)
            self._current = self._next_start = None
        return done

    def interrupt(self) -> None:
        self._stopped = True
        for chunk in list(self._chunks):
            if (ticket := chunk.ticket) is not None:
                ticket.cancel()

    def close(self) -> None:
        self.interrupt()
        for chunk in self._chunks:
            chunk.results.clear()
