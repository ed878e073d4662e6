"""The chunks that a stage has read ahead of its consumer, and where the consumer stands among them.

Whatever reads ahead (a prefetching thread, the window before a pool, a lane in a worker) must not let it show: the
consumer's position is that of the last item it took, and a skipped or raised error reaches it only in its turn.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator
from itertools import repeat, starmap
from typing import Any, Generic, TypeVar

from feedline.core.marks import Position
from feedline.core.read_ahead import ReadAheadChunk
from feedline.core.traces import Trace


class QueuedChunk:
    """A chunk in a queue. `values` are what the consumer gets for its items: the items, or what was made of them."""

    __slots__ = ("ahead", "before", "filled", "nbytes", "size", "values")

    def __init__(self, ahead: ReadAheadChunk, before: Position) -> None:
        self.ahead, self.before = ahead, before
        self.size, self.nbytes = len(ahead.items), ahead.nbytes
        self.values: deque[Any] = deque()
        self.filled = 0
        """The index of the first item that has had no value yet."""

    @classmethod
    def as_read(cls, ahead: ReadAheadChunk, before: Position) -> QueuedChunk:
        """A chunk whose items go to the consumer as they are. It keeps none alive once they have been taken."""
        chunk = cls(ahead, before)
        chunk.fill(ahead.items)
        ahead.items.clear()
        return chunk

    def fill(self, values: list[Any]) -> None:
        self.values.extend(values)
        self.filled += len(values)

    @property
    def given(self) -> int:
        return self.filled - len(self.values)


Chunk = TypeVar("Chunk", bound=QueuedChunk)


class ReadAheadQueue(Generic[Chunk]):
    """One thread may `append` while another hands items on, if they share a lock."""

    def __init__(self) -> None:
        self.chunks: deque[Chunk] = deque()
        self.size = self.nbytes = 0
        """The items in `chunks`, given or not, and their bytes."""
        self.current: Chunk | None = None
        """The chunk that the consumer's last item came from. `None` when its owner has read past the queue."""
        self._ended = False
        self._run: Iterator[tuple[()]] = iter(())

    def append(self, chunk: Chunk) -> None:
        self.chunks.append(chunk)
        self.size += chunk.size
        self.nbytes += chunk.nbytes

    def position(self) -> Position | None:
        """A position at or before the consumer's. `None` if the consumer stands where the input does."""
        if (chunk := self.current) is None:
            return self.chunks[0].before if self.chunks else None
        ahead, given = chunk.ahead, chunk.given
        if self._ended:
            return ahead.at_end
        if 0 < given <= len(ahead.positions):
            return ahead.positions[given - 1]
        return (given == chunk.size and ahead.after) or chunk.before

    def trace(self) -> Trace | None:
        if (chunk := self.current) is None:
            return None
        return chunk.ahead.traces[-1 if self._ended else chunk.given - 1]

    def run(self) -> Iterator[Any]:
        """The first chunk's next values, up to one that brings an effect. Take the first of them at once.

        The iterator is built in, so an item costs no Python call.
        """
        chunk = self.current = self.chunks[0]
        given, stop = chunk.given, chunk.filled
        if chunk.ahead.effects:
            chunk.ahead.reach(given)
            stop = min(stop, min(chunk.ahead.effects, default=stop))
        self._run = repeat((), stop - given)
        return starmap(chunk.values.popleft, self._run)

    def pass_over(self, n: int) -> int:
        """Pass over up to `n` items of the first chunk, whether they have values or not."""
        deque(self._run, maxlen=0)  # Ends the run that the consumer is in, so that it asks for a new one.
        chunk = self.chunks[0]
        given = chunk.given
        stop = min(chunk.size, given + n)
        for index in sorted(index for index in chunk.ahead.effects if index < stop):
            chunk.ahead.reach(index)
        for _ in range(min(stop - given, len(chunk.values))):
            chunk.values.popleft()
        chunk.filled = max(chunk.filled, stop)
        if stop > given:
            self.current = chunk
        return stop - given

    @property
    def spent(self) -> bool:
        """Whether there is a first chunk, and all of its items have been given."""
        return bool(self.chunks) and self.chunks[0].given == self.chunks[0].size

    def pop(self) -> Chunk:
        """Take the first chunk out."""
        chunk = self.chunks.popleft()
        self.size -= chunk.size
        self.nbytes -= chunk.nbytes
        return chunk

    def finish(self, chunk: Chunk) -> None:
        """Let the consumer meet what came after a spent chunk's items: nothing, an error, or the end of the input."""
        if chunk.ahead.after is None:
            chunk.ahead.reach(chunk.size)
            if chunk.ahead.error is not None:
                raise chunk.ahead.error
            self.current, self._ended = chunk, True

    def clear(self) -> None:
        """Let go of the values. Reading on gives no more of them."""
        deque(self._run, maxlen=0)
        for chunk in list(self.chunks):
            chunk.filled = chunk.given
            chunk.values.clear()
