"""Going on from a position after which some items have been handed over already.

When a run is changed, a shuffle starts afresh, and must be given the items that the old one held but not those that had
left it. Its input's position then lists the ones that had left. `Context.open` puts a `Remainder` over any stage whose
position does so. Once the held items are through, the position is the stage's own again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any

from feedline.core.bitmaps import pack_indices, unpack_indices
from feedline.core.marks import Position
from feedline.core.stage import Trait, Unary
from feedline.core.stream import Cursor
from feedline.core.traces import Trace

if TYPE_CHECKING:
    from feedline.core.context import Context

_KEY = "feedline.remainder"
_END = object()


def leaving_out(position: Any, gone: Collection[int]) -> Any:
    """A position that gives what follows `position`, but for the items with the indices `gone`.

    Those are counted from the start, so that the count is the input's own again when they have all been passed.
    """
    if not gone:
        return position
    mark = {_KEY: {"input": position, "gone": pack_indices(gone, position["count"])}}
    return {"count": position["count"] + len(gone), "skip": 0, "mark": mark}


def leaves_out(position: Any) -> bool:
    return isinstance(position, dict) and isinstance(position.get("mark"), dict) and _KEY in position["mark"]


def taken_apart(position: Any) -> tuple[Any, list[int], list[int]]:
    """The position under one that leaves items out, the indices of those, and the indices between them."""
    inner = position["mark"][_KEY]["input"]
    gone = unpack_indices(position["mark"][_KEY]["gone"], inner["count"])
    if inner["count"] + len(gone) != position["count"] - position["skip"]:
        raise ValueError("its count does not fit the items that it leaves out")
    return inner, gone, sorted(set(range(inner["count"], gone[-1])).difference(gone))


@dataclass(frozen=True, eq=False, repr=False)
class Remainder(Unary):
    name = "remainder"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT | Trait.PORTABLE

    @property
    def label(self) -> str:
        return self.source.label

    def open(self, ctx: Context, mark: Any) -> Cursor:
        rest = _Rest(self, ctx, mark)
        return Cursor(chain(rest.held_items(), rest.input.items), rest.position, rest.skip, rest.trace)


class _Rest:
    """Reads the held items during the restore, as the old stage would have: a mix then still has its old weights."""

    def __init__(self, stage: Remainder, ctx: Context, position: Any) -> None:
        inner, gone, wanted = taken_apart(position)
        given = int(position["skip"])
        self._ctx, self.input = ctx, ctx.open(stage.source, inner)
        self._start = Position(position["count"] - given, 0, position["mark"])
        self._held: deque[tuple[Any, Trace]] = deque()
        self._reached: tuple[int, Trace] | None = None
        """The input's count after the restore, and the trace of the last held item that was given."""
        ctx.on_restore(lambda: self._restore(wanted, given, gone[-1] + 1))
        ctx.on_close(self._held.clear)

    def _restore(self, wanted: list[int], given: int, stop: int) -> None:
        stream = self.input
        # The last item that was given is read again for its trace.
        for index in wanted[max(0, min(given, len(wanted)) - 1) :]:
            self._pass_to(index)
            if (item := next(stream.items, _END)) is _END:
                self._pass_to(index + 1)
            self._held.append((item, stream.trace()))
        self._pass_to(stop + max(0, given - len(wanted)))
        last = self._held.popleft()[1] if given and wanted else stream.trace()
        self._reached = stream.count(), last if given <= len(wanted) else stream.trace()

    def _pass_to(self, index: int) -> None:
        if self.input.skip(missing := index - self.input.count()) < missing:
            raise self._ctx.diverged(f"it ended before item {index:,}, which it had given before")

    def _release(self) -> Any:
        item, trace = self._held.popleft()
        self._reached = self.input.count(), trace
        return item

    def held_items(self) -> Iterator[Any]:
        while self._held:
            yield self._release()

    @property
    def _behind_input(self) -> bool:
        return self._reached is None or self._reached[0] == self.input.count()

    def position(self) -> Position:
        return self._start if self._behind_input else self.input.position()

    def trace(self) -> Trace:
        return self._reached[1] if self._reached is not None and self._behind_input else self.input.trace()

    def skip(self, n: int) -> int:
        done = min(n, len(self._held))
        for _ in range(done):
            self._release()
        return done + self.input.skip(n - done)
