"""Keeps a pool busy with a stream's next items, and hands on the results in order.

The window reads its input ahead in chunks, and sends each to the pool at once. It is bounded in chunks, in items and in
bytes. What is done with a chunk is up to a `ChunkRunner`.
"""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from time import perf_counter
from typing import Any, Protocol

from feedline.core.errors import FeedlineError
from feedline.core.events import demanded
from feedline.core.marks import Position
from feedline.core.read_ahead import ReadAheadChunk
from feedline.core.read_ahead_queue import QueuedChunk, ReadAheadQueue
from feedline.core.stream import Stream
from feedline.core.traces import Trace
from feedline.run.parallel.chunk_size import CHUNK_BYTES, ChunkSizer
from feedline.workers.placement import BYTES_PER_WORKER, Placement, most_workers
from feedline.workers.pool import Cancelled, Lost, Pool, Ticket

CHUNKS_PER_WORKER = 3
_CHUNKS_IN_SHARE = 16
"""A worker's share of the limit in bytes has room for this many chunks, which leaves room for their batches too."""

CLOSED = "The run was closed while it was being read."


class ChunkRunner(Protocol):
    """Runs one chunk of items on a pool. `Window` decides when to send a chunk; this decides what is done with it."""

    most_per_chunk: int
    taken_together: int
    """The size of the batches that the consumer makes of the results."""
    ran_dry: bool
    """Whether `call_here` has met the end of its stream."""
    own: range | None
    """The numbers of the items that it works on, if the consumer is going to skip all others."""

    @property
    def pool(self) -> Pool: ...

    @property
    def most_bytes(self) -> int:
        """A limit of its own on the bytes in flight, beside that of the pool."""

    @property
    def wants_pool(self) -> bool:
        """Whether the next items are worth sending. If not, they go to `call_here`."""

    def call_here(self, stream: Stream, n: int | None) -> Iterator[Any]:
        """The results for `n` items, or for as many as are not worth sending, each made here when it is asked for."""

    def skipped(self, items: int) -> None:
        """The stream has passed over some items, perhaps between two results of `call_here`."""

    def send(self, items: list[Any], traces: Sequence[Trace], end: int, made: list[Any]) -> Ticket:
        """Submit some items. `end` is the stream's count after the last, and `made` gathers the results."""

    def observe(self, items: int, ticket: Ticket, waited: float) -> None:
        """Take note of what a chunk cost, and for how long the consumer waited for it."""

    def receive(self, results: list[Any], items: list[Any], traces: Sequence[Trace]) -> bool:
        """Put the results into their final form, in place. Return whether they have to go through `checked`."""

    def checked(self, results: Iterator[Any]) -> Iterator[Any]: ...

    def explain(self, lost: Lost, item: Any, trace: Trace) -> Exception: ...


class _SentChunk(QueuedChunk):
    __slots__ = ("made", "needs_check", "sent_from", "singly", "ticket")

    def __init__(self, ahead: ReadAheadChunk, before: Position) -> None:
        super().__init__(ahead, before)
        self.ticket: Ticket | None = None
        self.sent_from = 0
        self.made: list[Any] = []
        """The results so far, on a pool in this process. There an item is never sent twice: the function may have
        changed it in place."""
        self.singly = False
        """Its items go one at a time, to find the one that a failure of the whole was due to."""
        self.needs_check = False


class Window:
    def __init__(self, stream: Stream, runner: ChunkRunner, placement: Placement) -> None:
        self._input, self._runner = stream, runner
        self._max_items = placement.scheduled_tasks or sys.maxsize
        self._max_bytes = placement.max_bytes or sys.maxsize
        self._windows: set[Window] = stream.ctx.run.shared.setdefault((placement, Window), set())
        """Those of the run that have chunks on this pool. They share its limit in bytes."""
        self._queue = ReadAheadQueue[_SentChunk]()
        self._front: Position | None = None
        """Where the input stands, if that is known without asking it."""
        share = min(self._max_bytes // most_workers(placement.spec), BYTES_PER_WORKER) // _CHUNKS_IN_SHARE
        self._sizer = ChunkSizer(runner.most_per_chunk, self._max_items, runner.taken_together, share)
        self._sent = 0
        self.sending = True
        """Whether the items that are being read from the input will go to the pool."""
        self._bytes_each = 0.0
        """What an item weighed last, on its way to the pool or back."""
        self._input_ended = False
        """Whether the input has given its last item, or has failed."""
        self._congested = self._stopped = False

    @property
    def given(self) -> int:
        """The number of outputs since the start of the pass."""
        if (chunk := self._queue.current) is None:
            return self.position().count
        return chunk.before.count + chunk.given

    def position(self) -> Position:
        return self._queue.position() or self._input.position()

    def trace(self) -> Trace:
        return self._queue.trace() or self._input.trace()

    def _has_room(self, size: int) -> bool:
        queue, pool = self._queue, self._runner.pool
        if queue.size + size > self._max_items:
            return False
        if self._max_items == sys.maxsize and len(queue.chunks) >= CHUNKS_PER_WORKER * pool.size:
            return False
        # Until a result has shown how large results are, one chunk for each worker is all that can be risked.
        if pool.remote and not self._bytes_each and len(queue.chunks) >= pool.size:
            return False
        each = max(self._bytes_each, queue.nbytes / max(1, queue.size))
        return (queue.size + size) * each <= min(self._max_bytes / max(1, len(self._windows)), self._runner.most_bytes)

    def _fill(self) -> None:
        chunks, replay = self._queue.chunks, self._input.ctx.run.replay
        self._windows.add(self)
        added = 0
        while not self._input_ended:
            # The first results say little about the items after them, so a full window of single items comes first.
            size = self._sizer.size if self._sent >= CHUNKS_PER_WORKER * self._runner.pool.size else 1
            may_read_ahead = replay.allows_read_ahead and not self._congested
            if chunks:
                # With a slow input, a result that is ready should not wait for the whole window to fill.
                ready = added >= 2 and chunks[0].ticket is not None and chunks[0].ticket.done()
                if ready or not (may_read_ahead and self._runner.wants_pool and self._has_room(size)):
                    return
            before = self._front or self._input.position()
            ahead = ReadAheadChunk(
                self._input,
                size if may_read_ahead else 1,
                demanded=not chunks and demanded(),
                # Threads are given no copy, and weighing would cost more than their hand-over.
                max_bytes=min(CHUNK_BYTES, self._max_bytes) if self._runner.pool.remote else None,
            )
            self._front, self._input_ended, self._congested = ahead.after, ahead.after is None, ahead.congested
            self._queue.append(chunk := _SentChunk(ahead, before))
            self._send(chunk)
            added, self._sent = added + 1, self._sent + 1

    def _send(self, chunk: _SentChunk) -> None:
        ahead, start = chunk.ahead, chunk.filled
        chunk.ticket, chunk.sent_from, chunk.made = None, start, []
        if start < chunk.size:
            end = start + 1 if chunk.singly else chunk.size
            items, traces = ahead.items[start:end], ahead.traces[start:end]
            chunk.ticket = self._runner.send(items, traces, chunk.before.count + end, chunk.made)
        if self._stopped:
            raise FeedlineError(CLOSED)

    def _receive(self, chunk: _SentChunk) -> None:
        if chunk.ticket is None and not chunk.values:
            self._send(chunk)
        while (ticket := chunk.ticket) is not None:
            began = perf_counter()
            try:
                results = ticket.result()
            except Lost as lost:
                self._salvage(chunk, lost)
            except Cancelled:
                raise FeedlineError(CLOSED) from None
            else:
                self._bytes_each = ticket.nbytes / len(results)
                self._sizer.observe(len(results), ticket, self._runner.pool)
                self._runner.observe(len(results), ticket, perf_counter() - began)
                self._accept(chunk, results)

    def _accept(self, chunk: _SentChunk, results: list[Any]) -> None:
        start = chunk.filled
        chunk.ticket, chunk.made = None, []
        wanted = results[start - chunk.sent_from :]
        chunk.needs_check = self._runner.receive(wanted, chunk.ahead.items[start:], chunk.ahead.traces[start:])
        chunk.fill(wanted)

    def _salvage(self, chunk: _SentChunk, lost: Lost) -> None:
        """Cut a chunk off at the item to blame. Those before it are as good as they would be with no workers."""
        ahead = chunk.ahead
        at = chunk.sent_from + (lost.element or 0)
        if lost.element is None and not (lost.timed_out or chunk.singly) and chunk.size - at > 1:
            chunk.singly = True
        elif chunk.sent_from + len(chunk.made) >= chunk.given:  # otherwise a skipped item is to blame
            at = max(at, chunk.given)
            ahead.error, ahead.after = self._runner.explain(lost, ahead.items[at], ahead.traces[at]), None
            self._queue.size -= chunk.size - at
            chunk.size = at
            if not self._runner.pool.remote:
                self._accept(chunk, chunk.made[: at - chunk.sent_from])
                return
        self._send(chunk)

    def _finish_first(self) -> None:
        chunk = self._queue.pop()
        chunk.ahead.items.clear()
        self._queue.finish(chunk)

    def runs(self) -> Iterator[Iterator[Any]]:
        """The results, as a sequence of iterators."""
        queue = self._queue
        while True:
            if self._stopped:
                raise FeedlineError(CLOSED)
            if queue.spent:
                self._finish_first()
            elif not queue.chunks and self._input_ended:
                return
            elif not queue.chunks and not self._runner.wants_pool:
                queue.current = self._front = None
                self.sending = False
                yield self._runner.call_here(self._input, None)
                self.sending, self._input_ended = True, self._runner.ran_dry
            else:
                self._fill()
                self._receive(chunk := queue.chunks[0])
                if chunk.values:
                    yield self._runner.checked(queue.run()) if chunk.needs_check else queue.run()

    def skip(self, n: int) -> int:
        queue, done = self._queue, 0
        while done < n and queue.chunks:
            if queue.spent:
                self._finish_first()
                continue
            chunk = queue.chunks[0]
            first, own = chunk.before.count + chunk.given, self._runner.own
            done += (passed := queue.pass_over(n - done))
            worked_on = own is None or any(at in own for at in range(first, first + passed))
            if chunk.ticket is not None and ((worked_on and self._runner.pool.remote) or queue.spent):
                # Sent again without the skipped items, any of which might be one that hangs or kills its worker.
                chunk.ticket.cancel()
                self._send(chunk)
        if done < n and not self._input_ended:
            done += (passed := self._input.skip(n - done))
            self._runner.skipped(passed)
            queue.current = self._front = None
        return done

    def interrupt(self) -> None:
        self._stopped = True
        for chunk in list(self._queue.chunks):
            if (ticket := chunk.ticket) is not None:
                ticket.cancel()

    def close(self) -> None:
        self.interrupt()
        self._queue.clear()
        self._windows.discard(self)
