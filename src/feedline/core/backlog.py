"""The items that a stage has read and not yet given on, and how they come back after a restart."""

from __future__ import annotations

import base64
import copy
import sys
import zlib
from collections import deque
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from feedline.core import portable
from feedline.core.buffers import BufferSpec, size_of
from feedline.core.marks import Deferred, Position
from feedline.core.stage import Stage
from feedline.core.stream import Stream
from feedline.core.traces import Trace, replay_check

if TYPE_CHECKING:
    from feedline.core.context import Context

MAX_AGE = 4
"""The buffer lengths for which a stage that is free to choose may hold an item. It bounds the cost of a restore."""

_END = object()


class Trail:
    """Positions of a stream, taken now and then, from which any later one can be named."""

    def __init__(self, stream: Stream, spec: BufferSpec) -> None:
        self._stream = stream
        self._spacing = max(16, min(256, (spec.buffer_size or sys.maxsize) // 16))
        self._positions: deque[Position] = deque()
        self.due = 0
        """Call `extend` before reading the item at this index, or any later one."""

    def extend(self, oldest: int) -> None:
        """Note where the stream stands, and forget what lies before the item at `oldest`."""
        position = self._stream.position()
        self._positions.append(position)
        self.due = position.count + self._spacing
        while len(self._positions) > 1 and self._positions[1].count <= oldest:
            self._positions.popleft()

    def before(self, index: int) -> Position:
        """The position just before the item at `index`."""
        positions = self._positions
        # Positions lie at least `_spacing` apart, so this is the one sought or a later one.
        found = min((index - positions[0].count) // self._spacing, len(positions) - 1)
        while positions[found].count > index:
            found -= 1
        return positions[found].at(index)


class Backlog:
    """Reads a stage's input and holds the items, by their index in it, until the stage releases them.

    Its mark says which items were held, not what they were: a restore reopens the input at the oldest and takes those
    back. With `store=True` the mark holds the items instead. `held` is complete once `ctx`'s restores have run.
    """

    def __init__(self, ctx: Context, source: Stage, spec: BufferSpec, mark: Any, *, store: bool = False) -> None:
        self._ctx = ctx
        self._store = store
        ctx.run.exact |= store
        self._max_items = spec.buffer_size or sys.maxsize
        self._max_bytes = spec.max_bytes
        self._sizes: dict[int, int] = {}
        self.input = ctx.open(source, None if mark is None else mark["input"])
        self._items = self.input.items
        self._trail = Trail(self.input, spec)
        self.held: dict[int, Any] = {}
        """Oldest first. Change it only through `pull` and `release`."""
        self.nbytes = 0
        """Counted only under a limit in bytes."""
        self.read = self._oldest = 0
        self.ended = False
        # Copying `held` for each mark would cost as much as the buffer is long. A mark shares an earlier copy, and a
        # log of the changes since.
        self._copy: Any = {}
        self._copied_at = 0
        self._released: list[int] = []
        self._admitted: list[Any] = []
        self._originals: dict[int, Any] = {}
        if mark is not None:
            self.read, self.ended = int(mark["read"]), bool(mark["ended"])
            self._oldest = int(mark["oldest"])
            indices = _unpack(mark["held"], self._oldest)
            if store:
                for index, item in zip(indices, mark["items"], strict=True):
                    self._hold(index, portable.unpack(item))
                self._take_copy()
            else:
                expected = mark["trace"]
                ctx.on_restore(lambda: self._replay(indices, expected))
        ctx.holding.append(self.held)
        ctx.on_close(self.held.clear)

    @property
    def full(self) -> bool:
        return len(self.held) >= self._max_items or (self._max_bytes is not None and self.nbytes >= self._max_bytes)

    @property
    def oldest(self) -> int:
        """The index of the oldest item held, or `read` if there is none."""
        index, held, read = self._oldest, self.held, self.read
        while index < read and index not in held:
            index += 1
        self._oldest = index
        return index

    def pull(self) -> int | None:
        """Read and hold the next item, and return its index, or `None` at the end."""
        if self.ended:
            return None
        index = self.read
        if index >= self._trail.due:
            self._trail.extend(self.oldest)
            if len(self._released) > len(self.held) + 64:
                self._take_copy()
        item = next(self._items, _END)
        if item is _END:
            self.ended = True
            return None
        self.read = index + 1
        if self._max_bytes is None and not self._store:
            self.held[index] = item
        else:
            self._hold(index, item)
        return index

    def release(self, index: int) -> Any:
        """Stop holding an item, and return it."""
        self._released.append(index)
        if self._max_bytes is not None:
            self.nbytes -= self._sizes.pop(index)
        if self._store:
            del self._originals[index]
        return self.held.pop(index)

    def trace(self) -> Trace | None:
        """For the `origin` of a stage that gives on only items that it held."""
        return None if self.ended or self._store else self.input.trace()

    def mark(self) -> dict[str, Any]:
        oldest, replayed = self.oldest, bool(self.held) and not self._store
        changes = (self._copy, range(self._copied_at, self.read), self._released, len(self._released))
        mark = {
            "input": self._trail.before(oldest) if replayed else self.input.position(),
            "read": self.read,
            "ended": self.ended,
            "oldest": oldest,
            "held": Deferred(_pack, oldest, *changes),
        }
        if self._store:
            return mark | {"items": Deferred(_stored, self._admitted, *changes)}
        return mark | {"trace": Deferred(replay_check, self.input.trace()) if replayed and not self.ended else None}

    def _hold(self, index: int, item: Any) -> None:
        self.held[index] = item
        if self._store:
            # A later stage may change the item in place while a mark that holds it is still waiting to be saved.
            self._originals[index] = original = copy.deepcopy(item)
            self._admitted.append(original)
        if self._max_bytes is not None:
            self._sizes[index] = size = size_of(item)
            self.nbytes += size

    def _take_copy(self) -> None:
        self._copy = dict(self._originals) if self._store else list(self.held)
        self._copied_at, self._released, self._admitted = self.read, [], []

    def _replay(self, indices: list[int], expected: list[int] | None) -> None:
        if indices:
            at, kept = self._oldest, set(indices)
            # The last item is read even if it is not held, since its trace shows whether the replay was faithful.
            for index in indices if indices[-1] == self.read - 1 else [*indices, self.read - 1]:
                if at >= self._trail.due:
                    self._trail.extend(self._oldest)
                if self.input.skip(index - at) < index - at or (item := next(self._items, _END)) is _END:
                    raise self._ctx.diverged(f"its input ended before item {index:,}, which it had given before")
                if index in kept:
                    self._hold(index, item)
                at = index + 1
            if self.ended and next(self._items, _END) is not _END:
                raise self._ctx.diverged(f"its input goes on past the {self.read:,} items that it gave before")
            if expected is not None and (found := replay_check(self.input.trace())) != expected:
                raise self._ctx.diverged(f"the replay of its input arrived at {found}, and not at {expected}")
        self._take_copy()


def _pack(oldest: int, start: Iterable[int], admitted: range, released: Sequence[int], upto: int) -> str:
    """The indices held at a mark, as a compressed bitmap that starts at `oldest`."""
    import numpy as np

    flags = np.zeros(admitted.stop - oldest, dtype=bool)
    flags[max(0, admitted.start - oldest) :] = True
    for indices, flag in ((start, True), (released[:upto], False)):
        offsets = np.fromiter(indices, dtype=np.int64) - oldest
        flags[offsets[offsets >= 0]] = flag
    return base64.b64encode(zlib.compress(np.packbits(flags).tobytes(), 1)).decode()


def _unpack(text: str, oldest: int) -> list[int]:
    import numpy as np

    try:
        bitmap = zlib.decompress(base64.b64decode(text))
    except zlib.error as error:
        raise ValueError(f"unreadable list of held items: {error}") from error
    indices: list[int] = (np.unpackbits(np.frombuffer(bitmap, dtype=np.uint8)).nonzero()[0] + oldest).tolist()
    return indices


def _stored(items: list[Any], start: dict[int, Any], admitted: range, released: Sequence[int], upto: int) -> list[Any]:
    held = start | dict(zip(admitted, items, strict=False))
    for index in released[:upto]:
        del held[index]
    return [portable.pack(item) for item in held.values()]
