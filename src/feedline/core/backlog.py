"""The items that a stage has read and not yet given on, and how they come back after a restart."""

from __future__ import annotations

import base64
import copy
import sys
import zlib
from bisect import bisect_right
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import islice
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from feedline.core import portable
from feedline.core.buffers import BufferSize, BufferSpec, buffer_spec, size_of
from feedline.core.marks import Deferred, Position, SharedNumbers
from feedline.core.stage import Stage, Trait, anywhere
from feedline.core.stream import Stream
from feedline.core.traces import OTHER_ROWS, RunningChecksum, Summed, Trace, astray, replay_check

if TYPE_CHECKING:
    from feedline.core.context import Context

MAX_AGE = 4
"""The buffer lengths for which a stage that is free to choose may hold an item. It bounds the cost of a restore."""

MOST_SPACING = 256
"""The most items between two positions of a trail, and so the most that a restore passes over to reach its first."""
_LEAST_SPACING = 16

_END = object()
_COUNT = attrgetter("count")


class Trail:
    """Positions of a stream, taken every `spacing` items or so. Any later one is one of them and a number to skip."""

    def __init__(self, stream: Stream, spacing: int) -> None:
        self._stream, self._spacing = stream, spacing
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
        return self._positions[bisect_right(self._positions, index, key=_COUNT) - 1].at(index)


class Backlog:
    """Reads a stage's input and holds the items, by their index in it, until the stage releases them.

    Its mark says which items were held, not what they were: a restore reopens the input at the oldest and takes those
    back. With `store=True` the mark holds the items instead. `held` is complete once `ctx`'s restores have run.

    It reads an item only when the stage asks for it, so errors and skips in the input come in their turn.
    """

    def __init__(self, ctx: Context, source: Stage, spec: BufferSize, mark: Any, *, store: bool = False) -> None:
        self._ctx, spec = ctx, buffer_spec(spec)
        self._store = store
        ctx.run.marks_every_item |= store
        self._max_items = spec.buffer_size or sys.maxsize
        self._max_bytes = spec.max_bytes
        self._sizes: dict[int, int] = {}
        self.input = ctx.open(source, None if mark is None else mark["input"])
        self._items = self.input.items
        self._trail = Trail(self.input, max(_LEAST_SPACING, min(MOST_SPACING, self._max_items // 16)))
        self.held: dict[int, Any] = {}
        """Oldest first. Change it only through the methods here."""
        self.input.held = self.held
        self.incoming: Iterator[int] = self._read_on()
        """Each step reads and holds one more item, and gives its index. A loop over it is a faster `pull`."""
        self.nbytes = 0
        """Counted only under a limit in bytes."""
        self.read = self._oldest = 0
        self.ended = False
        # Copying `held` for each mark would cost as much as the buffer is long. A mark shares an earlier copy, and a
        # log of the changes since.
        self._copy: Any = {}
        self._copied_at = 0
        self._released = SharedNumbers()
        self._admitted: list[Any] = []
        self._originals: dict[int, Any] = {}
        first_sum, last_sum = (mark or {}).get("sums", (0, None))
        self.checksum = RunningChecksum(first_sum) if not store and anywhere(Trait.CHECKSUMS, source) else None
        self._sums_before: dict[int, int] = {}
        self._plain = self._max_bytes is None and not store and not self.checksum
        """Whether holding an item takes no more than putting it into `held`."""
        if mark is not None:
            self.read, self.ended = int(mark["read"]), bool(mark["ended"])
            self._oldest = int(mark["oldest"])
            indices = _unpack(mark["held"], self._oldest)
            if indices and indices[-1] >= self.read:
                raise ValueError(f"it holds items {self._oldest:,} to {indices[-1]:,}, and has read {self.read:,}")
            if store:
                for index, item in zip(indices, mark["items"], strict=True):
                    self._hold(index, portable.unpack(item))
                self._take_copy()
            else:
                expected = mark["trace"]
                ctx.on_restore(lambda: self._replay(indices, expected, last_sum))
        ctx.holding.append(self.held)
        ctx.on_close(self._close)

    @property
    def full(self) -> bool:
        return len(self.held) >= self._max_items or (self._max_bytes is not None and self.nbytes >= self._max_bytes)

    @property
    def oldest(self) -> int:
        """The index of the oldest item held, or `read` if there is none."""
        if self._oldest not in self.held:
            self._oldest = next(filter(self.held.__contains__, range(self._oldest, self.read)), self.read)
        return self._oldest

    def held_from(self) -> int:
        """An index at or before `oldest`. Unlike that, it is safe to ask for on any thread."""
        return self._oldest

    def _read_on(self) -> Iterator[int]:
        held, trail, plain = self.held, self._trail, self._plain
        if self.ended:
            return
        if self.read >= trail.due:
            self._extend_trail()
        for item in self._items:
            index = self.read
            self.read = index + 1
            if plain:
                held[index] = item
            else:
                self._hold(index, item)
            yield index
            if self.ended:
                return
            if self.read >= trail.due:
                self._extend_trail()
        self.ended = True

    def _extend_trail(self) -> None:
        self._trail.extend(self.oldest)
        if len(self._released) > len(self.held) + 64:
            self._take_copy()

    def pull(self) -> int | None:
        """Read and hold the next item, and return its index, or `None` at the end."""
        return next(self.incoming, None)

    def fill(self, n: int = sys.maxsize) -> None:
        """Read up to `n` items, and stop early at the end or when the buffer is full."""
        if self._max_bytes is None:
            deque(islice(self.incoming, max(0, min(n, self._max_items - len(self.held)))), maxlen=0)
            return
        for _ in range(n):
            if self.full or self.pull() is None:
                return

    def release(self, index: int) -> Any:
        """Stop holding an item, and return it."""
        self._released.append(index)
        if self._plain:
            return self.held.pop(index)
        if self._max_bytes is not None:
            self.nbytes -= self._sizes.pop(index)
        if self._store:
            del self._originals[index]
        if self.checksum:
            del self._sums_before[index]
        return self.held.pop(index)

    def release_all(self, indices: Sequence[int]) -> list[Any]:
        """Stop holding some items, and return them."""
        if not self._plain:
            return [*map(self.release, indices)]
        self._released.fromlist([*indices])
        return [*map(self.held.pop, indices)]

    def trace(self) -> Trace | Summed | None:
        """For the cursor of a stage that gives on only items that it held."""
        last = None if self.ended or self._store else self.input.trace()
        return Summed(last, self.checksum.total) if self.checksum else last

    def mark(self) -> dict[str, Any]:
        oldest = self.oldest
        replayed = oldest < self.read and not self._store
        changes = (self._copy, range(self._copied_at, self.read), self._released, self._releases())
        position = self._trail.before(oldest) if replayed else self.input.position()
        mark = _mark(position, self.read, self.ended, oldest, changes)
        if self._store:
            return mark | {"items": Deferred(_stored, self._admitted, *changes)}
        mark["trace"] = Deferred(replay_check, self.input.trace()) if replayed and not self.ended else None
        if self.checksum:
            mark["sums"] = self._sums_before.get(oldest, self.checksum.total), self.checksum.total
        return mark

    def _releases(self) -> int:
        """How many items have been released since the copy was taken."""
        return len(self._released)

    def _close(self) -> None:
        self.held.clear()
        self.incoming = iter(())  # It refers to the last item that it read.

    def _hold(self, index: int, item: Any) -> None:
        self.held[index] = item
        if self._store:
            # A later stage may change the item in place while a mark that holds it is still waiting to be saved.
            self._originals[index] = original = copy.deepcopy(item)
            self._admitted.append(original)
        if self._max_bytes is not None:
            self._sizes[index] = size = size_of(item)
            self.nbytes += size
        if self.checksum:
            self._sums_before[index] = self.checksum.total
            self.checksum.add(self.input)

    def _pass_over(self, n: int) -> int:
        return self.checksum.skip(self.input, n) if self.checksum else self.input.skip(n)

    def _take_copy(self) -> None:
        self._copy = dict(self._originals) if self._store else SharedNumbers(self.held)
        self._copied_at, self._released, self._admitted = self.read, SharedNumbers(), []

    def _replay(self, indices: list[int], expected: list[int | str] | None, last_sum: int | None) -> None:
        if indices:
            at, kept = self._oldest, set(indices)
            # The last item is read even if it is not held, since its trace shows whether the replay was faithful.
            for index in indices if indices[-1] == self.read - 1 else [*indices, self.read - 1]:
                if at >= self._trail.due:
                    self._trail.extend(self._oldest)
                if self._pass_over(index - at) < index - at or (item := next(self._items, _END)) is _END:
                    raise self._ctx.diverged(f"its input ended before item {index:,}, which it had given before")
                if index in kept:
                    self._hold(index, item)
                elif self.checksum:
                    self.checksum.add(self.input)
                at = index + 1
            if self.ended and next(self._items, _END) is not _END:
                raise self._ctx.diverged(f"its input goes on past the {self.read:,} items that it gave before")
            if expected is not None and (how := astray(self.input.trace(), expected)):
                raise self._ctx.diverged(f"the replay of its input {how}")
            if self.checksum and last_sum not in (None, self.checksum.total):
                raise self._ctx.diverged(f"the replay of its input {OTHER_ROWS}")
        self._take_copy()


class ShortBacklog:
    """A backlog for a stage that hands most items on at once, and holds at most the last one that it read.

    The stage reads `input.items` itself, calls `note` now and then, and says what it holds only when it takes a mark.
    The marks are those of a `Backlog`.
    """

    def __init__(self, ctx: Context, source: Stage, mark: Any) -> None:
        self._ctx = ctx
        self._restored = Backlog(ctx, source, BufferSpec(1), mark)
        self.input = self._restored.input
        self.ended = self._restored.ended
        """The stage sets it on meeting the end of the input."""
        self._earlier: Position | None = None
        self._latest: Position | None = None
        self.due = 0
        """Call `note` soon after this many items have been read."""

    @property
    def restored(self) -> list[Any]:
        """The item that was held at the checkpoint, if there was one, once the restores have run."""
        return list(self._restored.held.values())

    def note(self) -> None:
        """Take a position of the input, from which a restore can reach later items. Call it before the first read."""
        if self._latest is None and self._restored.held:
            self._latest = self._restored.mark()["input"]
            self._restored.release_all(list(self._restored.held))
        position = self.input.position()
        if self._latest is None or position.count > self._latest.count:
            self._earlier, self._latest = self._latest, position
        self.due = position.count + (_LEAST_SPACING if self._ctx.run.marks_every_item else MOST_SPACING)

    def trace(self) -> Trace | None:
        return None if self.ended else self.input.trace()

    def mark(self, holding: bool) -> dict[str, Any]:
        if self._latest is None:
            return self._restored.mark()
        read = self.input.count()
        oldest = read - holding
        before = self._latest if self._latest.count <= oldest else self._earlier
        position = before.at(oldest) if holding and before else self.input.position()
        mark = _mark(position, read, self.ended, oldest, ((), range(oldest, read), (), 0))
        mark["trace"] = Deferred(replay_check, self.input.trace()) if holding else None
        return mark


def _mark(position: Position, read: int, ended: bool, oldest: int, changes: tuple[Any, ...]) -> dict[str, Any]:
    return {
        "input": position,
        "read": read,
        "ended": ended,
        "oldest": oldest,
        "held": Deferred(_pack, oldest, *changes),
    }


def held_flags(oldest: int, start: Sequence[int], admitted: range, released: Sequence[int], upto: int) -> Any:
    """For each index from `oldest` on, whether it is held: from an earlier copy, and the changes since."""
    import numpy as np

    flags = np.zeros(admitted.stop - oldest, dtype=bool)
    flags[max(0, admitted.start - oldest) :] = True
    for indices, flag in ((list(start) if isinstance(start, dict) else start, True), (released[:upto], False)):
        offsets = np.array(indices, dtype=np.int64) - oldest
        flags[offsets[offsets >= 0]] = flag
    return flags


def _pack(oldest: int, *changes: Any) -> str:
    """The indices held at a mark, as a compressed bitmap that starts at `oldest`."""
    import numpy as np

    return base64.b64encode(zlib.compress(np.packbits(held_flags(oldest, *changes)).tobytes(), 1)).decode()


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
