"""A stage while it runs.

`Stage.open` returns a `Cursor`: the stage's items, and functions that say where it stands. The core wraps that in a
`Stream`, which counts the items, and is what the next stage reads from.
"""

from __future__ import annotations

import sys
from collections import deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, compress, islice, repeat
from typing import TYPE_CHECKING, Any

from feedline.core.lineage import Counted, Lineage, Through, Transparent
from feedline.core.marks import CheckedPosition, Position
from feedline.core.stage import Trait, anywhere
from feedline.core.traces import FilePlace, Summed, Trace

if TYPE_CHECKING:
    from feedline.core.context import Context


@dataclass(slots=True)
class Cursor:
    """What `Stage.open` returns. Its functions are called only between items, or after the last, and must be cheap."""

    items: Iterable[Any]

    mark: Callable[[], Any] | None = None
    """The mark just after the last output. Without it, a restore opens at the start and passes over the outputs.

    A transparent stage that reads ahead gives a position of its input at or before the last output.
    """

    skip: Callable[[int], int] | None = None
    """Pass over up to `n` outputs faster than by making them, and return how many there were."""

    trace: Callable[[], FilePlace | Trace | Summed | None] | None = None
    """The last output's place in a file, or the trace of the input item that was read last for it.

    It must come out the same after a restore, so give the trace only of an input that was read for that output.
    """

    lineage: Lineage | None = None
    """Which input items each output was made of. Without it, `Loader.origins` finds that out on a replay."""


class Following(Cursor):
    """The cursor of a transparent stage that never reads ahead, so that its input answers every question for it."""

    __slots__ = ("stream",)

    def __init__(self, stream: Stream, items: Iterable[Any] | None = None) -> None:
        super().__init__(stream.items if items is None else items)
        self.stream = stream


def drain(items: Iterator[Any], n: int) -> int:
    """Pass over up to `n` items, and return how many there were."""
    last = deque(enumerate(islice(items, n), 1), maxlen=1)
    return last[0][0] if last else 0


class Stream:
    """An open stage as its consumer sees it. Iterate `items`; the methods describe the last item taken from it."""

    items: Iterator[Any]
    lineage: Lineage

    def __init__(self, ctx: Context, cursor: Cursor, start: int) -> None:
        self.ctx = ctx
        self.held: Container[int] | None = None
        """If a backlog reads this stream, the numbers of the outputs that it holds."""
        self.has_marks = cursor.mark is not None
        self.start_mark: Any = None
        """Stands in for the marks of a stage that has none, and so is restored from its start."""
        self._cursor = cursor
        self._own = iter(cursor.items)
        # `compress` takes a ticket only after an item has come, so the tickets left count the items at C speed.
        tickets = repeat(True, sys.maxsize)
        self._tickets_left = tickets.__length_hint__
        self._total = start + sys.maxsize
        traits = ctx.stage.traits
        self._transparent = Trait.TRANSPARENT in traits
        if isinstance(cursor, Following):
            self.items = self._own
            for name in ("count", "position", "skip", "trace", "lineage"):
                setattr(self, name, getattr(cursor.stream, name))
        else:
            self.items = compress(self._own, tickets)
            self.lineage = cursor.lineage or _plain_lineage(ctx, cursor)
            self.lineage.begin(self.count)
            if cursor.trace is not None and Trait.KEEPS_NUMBERS in traits:
                self.trace = cursor.trace  # type: ignore[method-assign, assignment]

    @cached_property
    def counts_in_mark(self) -> bool:
        """Whether a stage that reads it ahead has to take its position after every item."""
        return anywhere(Trait.COUNTS_IN_MARK, self.ctx.stage)

    def count(self) -> int:
        """The number of outputs since the start of the pass, those before a restore included."""
        return self._total - self._tickets_left()

    def position(self) -> Position:
        count, mark = self.count(), self._cursor.mark
        if mark is None:
            return Position(count, count, self.start_mark)
        if self._transparent:
            earlier: Position = mark()
            return earlier if earlier.count == count else CheckedPosition(earlier.at(count), self.trace())
        return Position(count, 0, mark())

    def skip(self, n: int) -> int:
        """Pass over up to `n` outputs, and return how many there were."""
        if n <= 0:
            return 0
        if self._cursor.skip is None:
            return drain(self.items, n)
        done = self._cursor.skip(n)
        self._total += done
        if done:
            self.lineage.skipped(self.count() - done)
        return done

    def trace(self) -> Trace:
        came_from = self._cursor.trace
        return self._total - self._tickets_left() - 1, came_from() if came_from else None, self.lineage

    def close(self) -> None:
        """Release what this stage and its inputs hold. Closing twice is harmless."""
        try:
            close = getattr(self._own, "close", None)
            if close is not None and not getattr(self._own, "gi_running", False):
                close()
        finally:
            self.ctx.close()


def _plain_lineage(ctx: Context, cursor: Cursor) -> Lineage:
    """What is known of a stage that says nothing of its lineage."""
    if Trait.TRANSPARENT not in ctx.stage.traits:
        return Lineage() if ctx.stage.inputs else Counted(ctx)
    if len(inputs := ctx.streams) != 1:
        return Lineage()
    return Through(inputs[0]) if cursor.trace is None else Transparent(inputs[0])


def fused(items: Iterable[Any]) -> Iterator[Any]:
    """An iterator that stays ended once it has ended, which a user's iterator may not."""
    return chain(items)
