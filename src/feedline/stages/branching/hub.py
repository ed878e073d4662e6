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
from feedline.core.marks import Deferred, Position
from feedline.core.traces import Trace, blame, locate, witness
from feedline.stages.branching.junction import Junction
from feedline.stages.branching.ledger import Ledger, Place
from feedline.stages.branching.limit import Limit, Queue

_ANCHOR_EVERY = 32
_END = object()


class Reader(Queue):
    """One open branch. It has `(place, item)` pairs waiting."""

    __slots__ = ("last", "start", "stopped")

    def __init__(self, branch: int, start: int) -> None:
        super().__init__(branch)
        self.start = start
        self.last: Place | None = None
        self.stopped = False

    def trace(self) -> Trace:
        return (-1, None) if self.last is None else self.last[1]


class Hub:
    """Branches `join` while the plan opens, each at its own position, and the input opens at the oldest.

    Each branch may be read from a thread of its own. One with items waiting never waits for another's read.
    """

    def __init__(
        self, junction: Junction, context: Callable[[], Context], on_done: Callable[[], object] | None = None
    ) -> None:
        self._junction, self._context, self._on_done = junction, context, on_done
        self._route, self._limit = junction.route(), Limit(junction)
        self._weighs = junction.buffer.max_bytes is not None
        self._lock = threading.Lock()
        self._opener: int | None = threading.get_ident()
        self._readers: Sequence[Reader] = ()
        self._by_branch: dict[int | None, Sequence[Reader]] = {}
        self._ledger: Ledger | None = None
        self._ctx: Context | None = None
        self._read = self._anchor_due = 0
        self._last: Place | None = None
        self._read_before = 0
        """How far the input had been read when the checkpoint was taken."""
        self._expected: dict[int, list[int]] = {}
        self._error: BaseException | None = None
        self._done = False

    @property
    def joinable(self) -> bool:
        return self._opener == threading.get_ident()

    def join(self, branch: int, mark: Any) -> Reader:
        position = None if mark is None else mark["input"]
        reader = Reader(branch, 0 if position is None else int(position["count"]))
        if mark is not None:
            self._read_before = max(self._read_before, reader.start, int(mark["read"]))
            if mark["trace"] is not None:
                self._expected[int(mark["read"]) - 1] = mark["trace"]
        if self._ctx is None or reader.start < self._read:
            # It opens now, and perhaps again, so that a junction further up knows all its readers before any restore.
            if self._ctx is not None:
                self._ctx.close()
            self._ctx = self._context()
            self._run, self._restores = self._ctx.run, self._ctx.postpone_restores()
            self._input, self._read = self._ctx.open(self._junction.source, position), reader.start
        self._seat([*self._readers, reader])
        return reader

    def _seat(self, readers: list[Reader]) -> None:
        by_branch: dict[int | None, Sequence[Reader]] = {}
        for reader in readers:
            by_branch[reader.branch] = [*by_branch.get(reader.branch, ()), reader]
        self._readers, self._by_branch = readers, by_branch

    def start(self) -> None:
        if self._opener is None:
            return
        self._opener = None
        for restore in self._restores:
            restore()
        self._first = self._anchor = self._input.position()
        if self._read < self._read_before:
            # Last, so that little has to be held; but before a `mix` further up takes on its new weights.
            self._run.after_replay.insert(0, self._catch_up)

    def _catch_up(self) -> None:
        with self._lock:
            if not self._done and self._read < self._read_before:
                self._pull(None)
        if self._ledger is not None:
            self._ledger.reach(None, self._read_before - 1)

    def items(self, reader: Reader) -> Iterator[Any]:
        view = self._junction.view(reader.branch)
        waiting, lock, weighs, state = reader.waiting, self._lock, self._weighs, reading
        while True:
            if state.effects is not None and self._ledger is None:
                with lock:
                    self._ledger = self._ledger or Ledger(self._junction, self._run, self._readers, self._last)
            if not waiting:
                with lock:
                    if not waiting and not self._done:
                        self._pull(reader)
                if not waiting:
                    return self._end(reader)
            place, item = waiting.popleft()
            if weighs:
                reader.bytes_taken += place[3]
            if self._ledger is not None:
                report(partial(self._ledger.reach, reader, place[0]))
            reader.last = place
            if view is not None:
                try:
                    item = view(item)
                except Exception as error:
                    raise blame(error, self._junction.label, locate(place[1], item))  # noqa: B904 - it is chained
            yield item

    def _end(self, reader: Reader) -> None:
        if self._ledger is not None:
            report(partial(self._ledger.reach, reader, self._read))
        if self._error is not None:
            raise self._error

    def _pull(self, leader: Reader | None) -> None:
        """Read until `leader` has an item waiting, or with no leader, as far as before the checkpoint."""
        stream, route, limit, ledger = self._input, self._route, self._limit, self._ledger
        owners: Sequence[Reader]
        while True:
            index = self._read
            if ledger is not None:
                # What comes with an item belongs to the first branch that the consumer meets it on.
                effects: list[Effect] = []
                outer, reading.effects = reading.effects, effects
            try:
                if index >= self._anchor_due:
                    self._anchor, self._anchor_due = stream.position(), index + _ANCHOR_EVERY
                item = next(stream.items, _END)
                if item is _END:
                    self._check_end()
                else:
                    trace, owners = stream.trace(), self._readers
                    if route is not None:
                        try:
                            branch = route(item)
                        except Exception as error:
                            raise blame(error, self._junction.label, locate(trace, item))  # noqa: B904 - it is chained
                        if not self._junction.broadcasts:
                            owners = self._by_branch.get(branch, ())
                    if index < self._read_before:
                        owners = self._replayed(index, trace, owners)
            except BaseException as error:
                self._error, item = error, _END
            finally:
                if ledger is not None:
                    reading.effects = outer
            if item is _END:
                if ledger is not None:
                    ledger.expect(index, None, (), effects)
                self._release()
                if leader is None and self._error is not None:
                    raise self._error
                return
            size = size_of(item) if self._weighs else 0
            place = index, trace, self._anchor, size
            limit.room -= 1
            overflow = self._overflow(leader, owners) if limit.room < 0 else None
            if ledger is not None:
                ledger.expect(index, place, owners, effects)
            entry = place, item
            for owner in owners:
                owner.waiting.append(entry)
                if size:
                    owner.bytes_put += size
            self._read, self._last = index + 1, place
            if leader is None:
                if self._read >= self._read_before:
                    return
            elif overflow is not None:
                if ledger is not None:
                    report(partial(ledger.reach, leader, index))
                raise overflow
            elif leader.waiting:
                return
            elif leader.stopped:
                raise FeedlineError("The run was closed while it was being read.")

    def _overflow(self, leader: Reader | None, owners: Sequence[Reader]) -> BufferError | None:
        limit, readers = self._limit, self._readers
        if not limit.blocks(leader, owners, readers) or leader is None:
            return None
        if self._run.replaying or (reading.ahead and not limit.far_exceeded(readers)):
            reading.congested = reading.effects is not None
            return None
        return limit.error(leader, readers)

    def _replayed(self, index: int, trace: Trace, owners: Sequence[Reader]) -> Sequence[Reader]:
        if index in self._expected and (found := witness(trace)) != (expected := self._expected[index]):
            raise self._diverged(f"the replay of its input arrived at {found}, and not at {expected}")
        return [owner for owner in owners if owner.start <= index]

    def _check_end(self) -> None:
        if self._read < self._read_before:
            raise self._diverged(f"its input ended before item {self._read:,}, which it had given before")

    def _diverged(self, how: str) -> FeedlineError:
        assert self._ctx is not None
        return self._ctx.diverged(how)

    def mark(self, reader: Reader) -> dict[str, Any]:
        """The position before the branch's next item, and how far the input had been read for the consumer."""
        reached = self._last if self._ledger is None else self._ledger.reached
        if reader.last is not None and (reached is None or reached[0] < reader.last[0]):
            reached = reader.last
        if reached is None:
            return {"input": self._first.at(reader.start), "read": 0, "trace": None}
        index, trace, anchor, _ = reached
        position: Position
        if reader.waiting and (head := reader.waiting[0][0])[0] <= index:
            position = head[2].at(head[0])
        else:
            position = anchor.at(max(index + 1, reader.start))
        return {"input": position, "read": index + 1, "trace": Deferred(witness, trace)}

    def exhausted(self, reader: Reader) -> bool:
        """Whether a branch that has not left has had all its items."""
        return self._done and self._error is None and not reader.waiting

    def interrupt(self, reader: Reader) -> None:
        # A `prefetch` that closes interrupts its own branch, and the others must go on.
        reader.stopped = True
        if self._ctx is not None and all(other.stopped for other in self._readers):
            self._ctx.interrupt()

    def leave(self, reader: Reader) -> None:
        """From here on the branch holds nothing back. It takes no lock, since the garbage collector may call it."""
        self.interrupt(reader)
        while reader in (readers := self._readers):
            self._seat([other for other in readers if other is not reader])
        if self._ledger is not None:
            self._ledger.forget(reader)
        reader.waiting.clear()
        if not self._readers:
            self.close()

    def close(self) -> None:
        if not self._done:
            self._error = FeedlineError("The run was closed while it was being read.")
            if self._ctx is not None:
                self._ctx.interrupt()
            self._release()

    def _release(self) -> None:
        self._done, self._opener = True, None
        on_done, self._on_done = self._on_done, None
        try:
            if self._ctx is not None:
                self._ctx.close()
        finally:
            if on_done is not None:
                on_done()
