"""An open junction: it reads the input once, and queues each item for the branches that are to get it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from feedline.core.buffers import size_of
from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.events import Effect, reading, report
from feedline.core.lineage import SPARE
from feedline.core.marks import CheckedPosition, Deferred
from feedline.core.traces import astray, blame, locate, replay_check
from feedline.stages.branching.accounting import ForkAccounting
from feedline.stages.branching.junction import Junction
from feedline.stages.branching.limit import Limit
from feedline.stages.branching.lineage import PartialBranch, follow_input
from feedline.stages.branching.queues import ANCHOR, INDEX, ITEM, SIZE, TRACE, BranchQueue, Entry
from feedline.stages.branching.token_lock import TokenLock

_ANCHOR_EVERY = 128
_CLOSED = "The run was closed while it was being read."


class ForkBuffer:
    """Its life has three parts. Branches `join` while the plan opens, `start` runs the input's restores, and then each
    branch takes its `items` until it `leave`s.

    Each branch may be read from a thread of its own. One with items waiting never waits for another's read.

    Args:
        context: Makes the context in which the input is opened. That may happen several times, see `join`.
        on_done: Is called when the input has ended or failed. Items may still be waiting.
        on_unused: Is called when the last branch has left.
    """

    def __init__(
        self,
        junction: Junction,
        context: Callable[[], Context],
        on_done: Callable[[], object] | None = None,
        on_unused: Callable[[], object] | None = None,
    ) -> None:
        self._junction, self._context, self._on_done, self._on_unused = junction, context, on_done, on_unused
        self._classify, self._limit = junction.classifier(), Limit(junction)
        self._weighs = junction.buffer.max_bytes is not None
        self._ctx = context()
        self._run = self._ctx.run
        self._input_lock, self._readers_lock = TokenLock(), threading.RLock()
        self._opener: int | None = threading.get_ident()
        """The thread that is opening the plan, until the buffer starts."""
        self._readers: list[BranchQueue] = []
        """Replaced and never changed in place, since other threads go through it."""
        self._owners: dict[Any, Sequence[BranchQueue]] = {}
        """The readers that get an item, by its class."""
        self._accounting: ForkAccounting | None = None
        """It begins when a branch is first read ahead."""
        self._read = 0
        """The index of the input's next item."""
        self._last: Entry | None = None
        """The last entry that was read, once it is in all its queues."""
        self._anchor_due = 0
        self._fast_until = 0
        """The items before this index need only be queued: no anchor is due, and nothing has to be checked."""
        self._read_before = 0
        """How far the input had been read when the checkpoint was taken."""
        self._expected: dict[int, list[int | str]] = {}
        """By index, the traces that the checkpoint's marks hold, and that the replay has to arrive at."""
        self._error: BaseException | None = None
        self._done = False

    @property
    def joinable(self) -> bool:
        return self._opener == threading.get_ident()

    def join(self, branch: int, mark: Any) -> BranchQueue:
        """Add a branch at its own position. The input has to be open at the earliest of them."""
        position = None if mark is None else mark["input"]
        start = 0 if position is None else int(position["count"])
        reader = BranchQueue(branch, start, gets_all=self._junction.broadcasts)
        if mark is not None:
            self._read_before = max(self._read_before, reader.start, int(mark["read"]))
            if mark["trace"] is not None:
                self._expected[int(mark["read"]) - 1] = mark["trace"]
        if not self._readers or reader.start < self._read:
            # Waiting for `start` would save opening it again, but a junction further up has to know all its branches
            # before anything is restored.
            self._ctx.close()
            self._ctx = self._context()
            self._restores = self._ctx.postpone_restores()
            self._input, self._read = self._ctx.open(self._junction.source, position), reader.start
        self._readers = [*self._readers, reader]
        return reader

    def start(self) -> None:
        """Each branch calls this among its restores, and the first call counts."""
        if self._opener is None:
            return
        self._opener = None
        self._set_readers(self._readers)
        follow_input(self._input, lambda: [reader.lineage for reader in self._readers])
        for restore in self._restores:
            restore()
        self._first = self._anchor = self._input.position()
        if self._read < self._read_before:
            # The other stages' restores take items from the queues, so catching up after them holds the fewest. It has
            # to come before a `mix` further up takes on changed weights, which is also done after the replay.
            self._run.replay.afterwards(self._catch_up, first=True)

    def _set_readers(self, readers: list[BranchQueue]) -> None:
        owners: dict[Any, Sequence[BranchQueue]] = {None: readers}
        if not self._junction.broadcasts:
            owners = dict.fromkeys(self._junction.branches, ())
            for reader in readers:
                owners[reader.branch] = [*owners[reader.branch], reader]
        self._readers, self._owners = readers, owners

    def _catch_up(self) -> None:
        """Read the input as far as it had been read before the checkpoint."""
        with self._input_lock:
            while not self._done and self._read < self._read_before:
                self._pull(None)
        if self._accounting is not None:
            self._accounting.reach(None, self._read_before - 1)
        if self._error is not None and self._readers and self._read < self._read_before:
            raise self._error

    def items(self, reader: BranchQueue) -> Iterator[Any]:
        view, classify, waiting = self._junction.view(reader.branch), self._classify, reader.waiting
        source, trace, state, weighs = self._input.items, self._input.trace, reading, self._weighs
        owners: Sequence[BranchQueue]
        lock, unlock = self._input_lock.take, self._input_lock.give
        order = reader.lineage if isinstance(reader.lineage, PartialBranch) else None
        until_trim = 0
        while True:
            if state.effects is not None and self._accounting is None:
                self._start_accounting()
            while not waiting:
                lock()
                try:
                    if waiting:
                        break
                    if (index := self._read) >= self._fast_until:
                        if self._done:
                            return self._end(reader)
                        self._pull(reader)
                        continue
                    # `_pull` without its limits, anchors, sizes and replay checks. That halves the cost of an item.
                    try:
                        item = next(source)
                        entry = index, trace(), self._anchor, 0, item
                        if classify is None:
                            owners = self._readers
                        else:
                            try:
                                found = classify(item)
                            except Exception as error:
                                raise self._blame(error, entry)  # noqa: B904 - it is chained
                            owners = (type(found) is int and self._owners.get(found)) or self._owners_of(found, entry)
                        for owner in owners:
                            owner.waiting.append(entry)
                        self._read, self._last = index + 1, entry
                    except BaseException as error:
                        self._stop(error)
                finally:
                    unlock(None)
            reader.last = entry = waiting.popleft()
            if order is not None:
                if not until_trim:
                    log, until_trim = order.appender(), SPARE
                log(entry[INDEX])
                until_trim -= 1
            if weighs:
                reader.bytes_taken += entry[SIZE]
            if self._accounting is not None:
                report(partial(self._accounting.reach, reader, entry[INDEX]))
            yield entry[ITEM] if view is None else self._call(view, entry)

    def _call(self, fn: Callable[[Any], Any], entry: Entry) -> Any:
        try:
            return fn(entry[ITEM])
        except Exception as error:
            raise self._blame(error, entry)  # noqa: B904 - it is chained

    def _owners_of(self, found: Any, entry: Entry) -> Sequence[BranchQueue]:
        try:
            return self._owners.get(self._junction.branch_of(found), ())
        except Exception as error:
            raise self._blame(error, entry)  # noqa: B904 - it is chained

    def _blame(self, error: Exception, entry: Entry) -> BaseException:
        return blame(error, self._junction.label, locate(entry[TRACE], entry[ITEM]))

    def _start_accounting(self) -> None:
        with self._input_lock:
            self._accounting = self._accounting or ForkAccounting(self._junction, self._run, self._readers, self._last)
            self._fast_until = 0

    def _end(self, reader: BranchQueue) -> None:
        """A branch has had its last item. What came with the input's end is reported, and its error raised."""
        if self._accounting is not None:
            report(partial(self._accounting.reach, reader, self._read))
        if self._error is not None:
            raise self._error

    def _pull(self, leader: BranchQueue | None) -> None:
        """Read one item on behalf of `leader`, and queue it."""
        if leader is not None and leader.stopped:
            raise FeedlineError(_CLOSED)
        index, accounting, outer = self._read, self._accounting, reading.effects
        # A skip that comes with the item is reported when the consumer first meets the item, on whichever branch.
        effects: list[Effect] = []
        reading.effects = outer if accounting is None else effects
        entry: Entry | None = None
        owners: Sequence[BranchQueue] = ()
        try:
            entry, owners = self._next(index)
        except BaseException as error:
            self._stop(error)
        finally:
            reading.effects = outer
        if accounting is not None:
            accounting.note_read(index, entry, owners, effects)
        if entry is None:
            return
        overflow = self._overflow(leader, owners)
        for owner in owners:
            owner.put(entry)
        self._read, self._last = index + 1, entry
        if overflow is not None:
            if accounting is not None:
                report(partial(accounting.reach, leader, index))
            raise overflow
        if accounting is None and index >= self._read_before and not self._done:
            self._fast_until = self._read + self._limit.reserve(self._anchor_due - self._read)

    def _next(self, index: int) -> tuple[Entry, Sequence[BranchQueue]]:
        """The input's next item, and the readers that get it."""
        stream = self._input
        if index >= self._anchor_due:
            self._anchor = stream.position()
            self._anchor_due = index + (1 if self._run.marks_every_item else _ANCHOR_EVERY)
        item = next(stream.items)
        entry = index, stream.trace(), self._anchor, size_of(item) if self._weighs else 0, item
        owners = self._owners_of(self._classify and self._call(self._classify, entry), entry)
        if index < self._read_before:
            if how := astray(entry[TRACE], self._expected.get(index)):
                raise self._ctx.diverged(f"the replay of its input {how}")
            owners = [owner for owner in owners if owner.start <= index]
        return entry, owners

    def _overflow(self, leader: BranchQueue | None, owners: Sequence[BranchQueue]) -> BufferError | None:
        """The error for an item that does not fit. If nobody has asked for it yet, reading ahead pauses instead."""
        limit, readers = self._limit, self._readers
        if not limit.blocks(leader, owners, readers) or leader is None:
            return None
        if self._run.replay.active or (reading.ahead and not limit.far_exceeded(readers)):
            reading.congested = reading.effects is not None
            return None
        return limit.error(leader, readers)

    def mark(self, reader: BranchQueue) -> dict[str, Any]:
        """The position before the branch's next item, and how far the input had been read for the consumer."""
        reached = self._reached(reader)
        if reached is None:
            return {"input": self._first.at(reader.start), "read": 0, "trace": None}
        index, trace, anchor, *_ = reached
        if reader.waiting and (head := reader.waiting[0])[INDEX] <= index:
            position = head[ANCHOR].at(head[INDEX])
        elif reader.start > index + 1 or self._run.marks_every_item:
            position = anchor.at(max(index + 1, reader.start))
        else:  # A restore need not read the last item again, so its trace is checked on the way here.
            position = CheckedPosition(anchor.at(index + 1), trace)
        return {"input": position, "read": index + 1, "trace": Deferred(replay_check, trace)}

    def _reached(self, reader: BranchQueue) -> Entry | None:
        """The furthest entry that the consumer's demand, or this branch, has come to."""
        # `_read` will not do: another thread may be halfway through queueing an item.
        reached = self._last
        if self._accounting is not None and reached is not None:
            demanded = self._accounting.reached
            reached = reached if demanded is not None and demanded[INDEX] >= reached[INDEX] else demanded
        if reader.last is not None and (reached is None or reached[INDEX] < reader.last[INDEX]):
            return reader.last
        return reached

    def exhausted(self, reader: BranchQueue) -> bool:
        """Whether a branch that has not left has had all its items."""
        return self._done and self._error is None and not reader.waiting

    def interrupt(self, reader: BranchQueue) -> None:
        # A `prefetch` that closes interrupts its own branch, and the others must go on.
        reader.stopped = True
        if all(other.stopped for other in self._readers):
            self._ctx.interrupt()

    def leave(self, reader: BranchQueue) -> None:
        """From here on the branch holds nothing back. It waits for no read, since the garbage collector may call it."""
        self.interrupt(reader)
        with self._readers_lock:
            self._set_readers([other for other in self._readers if other is not reader])
        if self._accounting is not None:
            self._accounting.forget(reader)
        reader.waiting.clear()
        if not self._readers:
            if self._on_unused is not None:
                self._on_unused()
            self.close()

    def close(self) -> None:
        self._ctx.interrupt()
        self._stop(FeedlineError(_CLOSED))

    def _stop(self, why: BaseException) -> None:
        """Release the input. Each branch meets its end, or the error, after the items that are waiting for it."""
        if self._done:
            return
        if not isinstance(why, StopIteration):
            self._error = why
        elif self._read < self._read_before:
            self._error = self._ctx.diverged(f"its input ended before item {self._read:,}, which it had given before")
        self._done, self._opener, self._fast_until = True, None, 0
        try:
            self._ctx.close()
        finally:
            if self._on_done is not None:
                self._on_done()
