"""Sparing the last maps of a lane the items that go to other ranks.

Where ranks share a lane, each skips the others' items, and a skip calls no function. But workers read ahead, and would
have decoded those items before the skip came. So whoever reads the lane says beforehand which items it will take.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.context import Context
from feedline.core.stage import OneToOne
from feedline.core.stream import Cursor, Following, Stream
from feedline.stages.batched_map import takes_many
from feedline.stages.maps import Map

_END = object()


def take_only(ctx: Context, lane: int, own: range) -> None:
    """Promise to skip all other outputs of the input that `ctx` is about to open for a lane."""
    ctx.run.shared[take_only, ctx, lane] = own
    ctx.on_close(lambda: ctx.run.shared.pop((take_only, ctx, lane), None))


def own_items(ctx: Context) -> range | None:
    """The numbers of a stage's outputs that anyone will look at, if that is known not to be all."""
    reader = ctx.parent
    while reader is not None and isinstance(reader.stage, Map) and not takes_many(reader.stage.fn):
        reader = reader.parent
    return ctx.run.shared.get((take_only, reader, ctx.lane))


@dataclass(frozen=True, eq=False, repr=False)
class OwnItems(OneToOne):
    """Gives `None` in place of the items that are not in `own`, and skips those in its input."""

    own: range

    name = "own items"

    def open(self, ctx: Context, mark: Any) -> Cursor:
        take_only(ctx, ctx.lane, self.own)
        stream = ctx.open(self.source, mark)
        return Following(stream, self._items(stream))

    def _items(self, stream: Stream) -> Iterator[Any]:
        while True:
            if stream.count() not in self.own:
                if not stream.skip(1):
                    return
                yield None
            elif (item := next(stream.items, _END)) is not _END:
                yield item
            else:
                return
