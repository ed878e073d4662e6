"""Going on from a position after which some items have been handed over already.

When a run is changed, a shuffle starts afresh, and must be given the items that the old one held but not those that had
left it. Its input's position then lists the ones that are gone. `Context.open` puts a `Remainder` over any stage whose
position does so. Once the held items are through, the position is the stage's own again.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from feedline.core.bitmaps import pack_indices, unpack_indices
from feedline.core.lineage import Lineage
from feedline.core.marks import Position
from feedline.core.origins import MadeOf
from feedline.core.stage import Trait, Unary
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Trace

if TYPE_CHECKING:
    from feedline.core.context import Context

_KEY = "feedline.remainder"
_END = object()


def leaving_out(position: Any, gone: Collection[int], count: int | None = None) -> Any:
    """A position that gives what follows `position`, but for the items with the indices `gone`.

    By default those are counted at once, so that the count is the input's own again when they have all been passed.
    With another `count`, as where a filter has been removed, the `Remainder` stays for the rest of the pass.
    """
    count = position["count"] + len(gone) if count is None else count
    if not gone and count == position["count"]:
        return position
    return {"count": count, "skip": 0, "mark": {_KEY: position, "gone": pack_indices(gone, position["count"])}}


def leaves_out(position: Any) -> bool:
    return isinstance(position, dict) and isinstance(position.get("mark"), dict) and _KEY in position["mark"]


class LeftOut(NamedTuple):
    """A position that leaves items out, taken apart."""

    input: Any
    gone: list[int]
    held: list[int]
    """The inputs between those that are gone. They are the first outputs."""
    start: int
    """The number of the first output."""

    @classmethod
    def of(cls, position: Any) -> LeftOut:
        inner = position["mark"][_KEY]
        gone = unpack_indices(position["mark"]["gone"], inner["count"])
        held = sorted(set(range(inner["count"], max(gone, default=0))).difference(gone))
        return cls(inner, gone, held, int(position["count"] - position["skip"]))

    @property
    def shift(self) -> int:
        """By how much the input's count is ahead, once the held items are through."""
        return int(self.input["count"]) + len(self.gone) - self.start

    def input_of(self, output: int) -> int:
        return self.held[output - self.start] if 0 <= output - self.start < len(self.held) else output + self.shift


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
        left_out = LeftOut.of(mark)
        rest = _Rest(ctx, ctx.open(self.source, left_out.input), left_out, mark)
        items = chain(rest.held_items(), rest.input.items)
        return Cursor(items, rest.position, rest.skip, rest.trace, lineage=_RestLineage(rest.input, left_out))


class _Rest:
    """Reads the held items during the restore, as the old stage would have: a mix then still has its old weights."""

    def __init__(self, ctx: Context, stream: Stream, left_out: LeftOut, position: Any) -> None:
        self._ctx, self.input, self._shift = ctx, stream, left_out.shift
        self._start = Position(left_out.start, 0, position["mark"])
        self._held: deque[tuple[Any, Trace]] = deque()
        self._restored_to = -1
        """The input's count after the restore. While it stays there, the outputs are held items."""
        self._trace: Trace | None = None
        ctx.on_restore(lambda: self._restore(left_out, int(position["skip"])))
        ctx.on_close(self._held.clear)

    def _restore(self, left_out: LeftOut, given: int) -> None:
        stream, held = self.input, left_out.held
        # A live position, unlike the saved one, goes on telling which errors were skipped and which items dropped.
        self._start = Position(left_out.start, 0, self._start.mark | {_KEY: stream.position()})
        # The last item that was given is read again, for its trace.
        for index in held[max(0, given - 1) :]:
            self._pass_to(index)
            if (item := next(stream.items, _END)) is _END:
                self._pass_to(index + 1)
            self._held.append((item, stream.trace()))
        self._pass_to(left_out.start + max(given, len(held)) + self._shift)
        self._restored_to, self._trace = stream.count(), stream.trace()
        if 0 < given <= len(held):
            self._release()

    def _pass_to(self, index: int) -> None:
        if self.input.skip(missing := index - self.input.count()) < missing:
            raise self._ctx.diverged(f"it ended before item {index:,}, which it had given before")

    def _release(self) -> Any:
        item, self._trace = self._held.popleft()
        return item

    def held_items(self) -> Iterator[Any]:
        while self._held:
            yield self._release()

    def position(self) -> Position:
        if self.input.count() <= self._restored_to or self._trace is None:
            return self._start
        position = self.input.position()
        if not self._shift:
            return position
        return Position(position.count - self._shift, 0, {_KEY: position, "gone": _NOTHING})

    def trace(self) -> Trace:
        return self._trace if self._trace and self.input.count() <= self._restored_to else self.input.trace()

    def skip(self, n: int) -> int:
        done = min(n, len(self._held))
        for _ in range(done):
            self._release()
        return done + self.input.skip(n - done)


class _RestLineage(Lineage):
    logs = True

    def __init__(self, stream: Stream, left_out: LeftOut) -> None:
        super().__init__()
        self._input, self._left_out = self.reads(stream), left_out

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        return self._input.made_of([*map(self._left_out.input_of, outputs)])

    def needs(self, source: Lineage) -> int:
        return self._left_out.input_of(max(self.wanted(), self._left_out.start))


_NOTHING = pack_indices((), 0)
