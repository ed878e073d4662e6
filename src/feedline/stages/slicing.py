"""`header`, `skip` and `enumerate`: the stages that go by an item's number.

After the split, item `k` of lane `l` has the number `k * lanes + l`.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from feedline.core.context import Context
from feedline.core.indices import Indices, Shift
from feedline.core.lineage import Picks, Through
from feedline.core.stage import ENDLESS, Length, OneToOne, Share, Stage, Trait, Unary
from feedline.core.stream import Cursor, Following, Stream
from feedline.stages.cycle import surely_endless
from feedline.stages.maps import below_maps


@dataclass(frozen=True, eq=False, repr=False)
class _Slice(Unary):
    n: int

    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS | Trait.PORTABLE

    @property
    def label(self) -> str:
        return f"{self.name}({self.n})"

    @property
    def indexed(self) -> bool:
        return self.source.indexed

    def shape(self) -> dict[str, Any]:
        return {"n": self.n}

    def lowered(self) -> Stage:
        return below_maps(self)

    def own(self, share: Share) -> int:
        """How many of the first `n` numbers fall to a lane."""
        return len(range(share.lane, self.n, share.lanes))


@dataclass(frozen=True, eq=False, repr=False)
class Header(_Slice):
    name = "header"

    @property
    def traits(self) -> Trait:
        return super().traits | Trait.SKIPS_BY_INDEX

    def length(self, share: Share) -> Length:
        if (own := self.own(share)) == 0:
            return 0
        length = self.source.length(share)
        if length is None or (length == ENDLESS and not surely_endless(self.source)):
            return None
        return min(own, length)

    def take(self, indices: Indices) -> Stage:
        return self.source.take(indices)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream, limit = ctx.open(self.source, mark), self.own(ctx.share)

        def items() -> Iterator[Any]:
            count = stream.count
            if count() < limit:
                for item in stream.items:
                    yield item
                    if count() >= limit:
                        return

        def skip(n: int) -> int:
            return stream.skip(min(n, limit - stream.count()))

        return Cursor(items(), stream.position, skip, stream.trace, Through(stream))


@dataclass(frozen=True, eq=False, repr=False)
class Skip(_Slice):
    name = "skip"

    def _input_share(self, share: Share) -> Share:
        """The lanes move round, so that item `n` comes first in the global order and gets the number 0."""
        return Share((share.lane + self.n) % share.lanes, share.lanes)

    def length(self, share: Share) -> Length:
        share = self._input_share(share)
        length = self.source.length(share)
        return None if length is None else max(0, length - self.own(share))

    def take(self, indices: Indices) -> Stage:
        return self.source.take(indices.then(Shift(self.n)))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        share = self._input_share(ctx.share)
        stream, first = ctx.open(self.source, mark, share=share), self.own(share)
        lineage = Picks()

        def skip(n: int) -> int:
            stream.skip(first - stream.count())
            return stream.skip(n)

        def items() -> Iterator[Any]:
            skip(0)
            lineage.follow(stream)
            yield from stream.items

        return Cursor(items(), stream.position, skip, stream.trace, lineage)


@dataclass(frozen=True, eq=False, repr=False)
class Enumerate(OneToOne):
    start: int = 0
    numbers: Indices | None = None
    """Where items are read out of order, the positions that they were read at."""

    name = "enumerate"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT | Trait.PORTABLE

    def take(self, indices: Indices) -> Stage:
        return replace(self, source=self.source.take(indices), numbers=indices)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, mark)
        if self.numbers is None:
            return Following(stream, self._counted(stream, ctx.share))
        return Following(stream, self._looked_up(stream, ctx.open(self.numbers)))

    def _counted(self, stream: Stream, share: Share) -> Iterator[tuple[int, Any]]:
        count, lanes, offset = stream.count, share.lanes, self.start + share.lane - share.lanes
        for item in stream.items:
            yield count() * lanes + offset, item

    def _looked_up(self, stream: Stream, numbers: Stream) -> Iterator[tuple[int, Any]]:
        for item in stream.items:
            numbers.skip(stream.count() - 1 - numbers.count())
            yield next(numbers.items) + self.start, item
