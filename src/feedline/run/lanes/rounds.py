"""The global order: one item from each lane in turn."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.context import Context
from feedline.core.stage import Length, Share, Unary
from feedline.core.stream import Cursor

_END = object()


@dataclass(frozen=True, eq=False, repr=False)
class Rounds(Unary):
    """Runs every lane in this process, and yields all that they give."""

    lanes: int

    name = "lanes"

    def length(self, share: Share) -> Length:
        lengths = [self.source.length(Share(lane, self.lanes)) for lane in range(self.lanes)]
        return None if None in lengths else sum(length or 0 for length in lengths)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        streams = [
            ctx.open(self.source, mark and mark["lanes"][str(lane)], lane=lane, share=Share(lane, self.lanes))
            for lane in range(self.lanes)
        ]
        turn = 0 if mark is None else int(mark["turn"])

        def items() -> Iterator[Any]:
            nonlocal turn
            ended: set[int] = set()
            while len(ended) < self.lanes:
                lane, turn = turn % self.lanes, turn + 1
                if lane in ended or (item := next(streams[lane].items, _END)) is _END:
                    ended.add(lane)
                else:
                    yield item

        return Cursor(
            items(), lambda: {"turn": turn, "lanes": {str(lane): s.position() for lane, s in enumerate(streams)}}
        )
