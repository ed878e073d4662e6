"""Splitting a stream into lanes item by item."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.context import Context
from feedline.core.lineage import Through
from feedline.core.stage import WHOLE, Length, Share, Splitter, Stage, Trait, Unary, pinned
from feedline.core.stream import Cursor
from feedline.stages.maps import below_maps

_END = object()


@dataclass(frozen=True, eq=False, repr=False)
class KeepLane(Unary):
    """Runs all of its input, and keeps item `k` in lane `k % lanes`."""

    name = "split"

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS | Trait.PORTABLE

    def length(self, share: Share) -> Length:
        return share.of(self.source.length(WHOLE))

    def lowered(self) -> Stage:
        # Past the split, a map would draw other numbers.
        return below_maps(self, past_random=False)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream, (lane, lanes) = ctx.open(self.source, mark, share=WHOLE), ctx.share

        def gap() -> int:
            return (lane - stream.count()) % lanes

        def items() -> Iterator[Any]:
            while (others := gap()) == stream.skip(others) and (item := next(stream.items, _END)) is not _END:
                yield item

        def skip(n: int) -> int:
            others = gap()
            return len(range(others, stream.skip(others + (n - 1) * lanes + 1), lanes))

        return Cursor(items(), stream.position, skip, stream.trace, Through(stream, lane, lanes))


@dataclass(frozen=True, eq=False, repr=False)
class ShardingFilter(Unary):
    """Marks the place of the split. With one lane it does nothing."""

    name = "sharding_filter"

    @property
    def traits(self) -> Trait:
        return Trait.PINS_SPLIT

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def split(self, part: Splitter) -> Stage:
        return part(self.source) if pinned(self.source) or self.source.indexed else part.after(self.source)

    def lowered(self) -> Stage:
        return self.source
