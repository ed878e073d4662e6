"""`batch`."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any

from feedline.core.context import Context
from feedline.core.lineage import Batches
from feedline.core.stage import ENDLESS, Length, Share, Trait, Unary
from feedline.core.stream import Cursor, Stream


@dataclass(frozen=True, eq=False, repr=False)
class Batch(Unary):
    n: int
    drop_last: bool = False

    name = "batch"
    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.PORTABLE | Trait.SKIPS_BY_INDEX | Trait.GATHERS

    @property
    def label(self) -> str:
        return f"batch({self.n}{', drop_last=True' if self.drop_last else ''})"

    def shape(self) -> dict[str, Any]:
        return {"n": self.n, "drop_last": self.drop_last}

    def length(self, share: Share) -> Length:
        length = self.source.length(share)
        return length if length is None or length == ENDLESS else self._batches(int(length))

    def _batches(self, items: int) -> int:
        return items // self.n if self.drop_last else -(-items // self.n)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, mark)

        def skip(n: int) -> int:
            return self._batches(stream.skip(n * self.n))

        lineage = Batches(stream, self.n, 0 if mark is None else int(mark["count"]))
        return Cursor(self._items(stream), stream.position, skip, stream.trace, lineage)

    def _items(self, stream: Stream) -> Iterator[list[Any]]:
        n, items = self.n, stream.items
        while len(batch := list(islice(items, n))) == n:
            yield batch
        if batch and not self.drop_last:
            yield batch
