"""`random_split`: each part reads the input for itself, and keeps the records that a hash gives to it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import accumulate
from typing import Any

from feedline.core import seeds
from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.indices import Indices, Permutation, Shift
from feedline.core.lineage import Picks
from feedline.core.portable import stable_key
from feedline.core.stage import ENDLESS, WHOLE, Length, Share, Splitter, Stage, Trait, Unary, transparent, walk
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import blame, locate

_BLOCK = 2048


@dataclass(frozen=True, eq=False, repr=False)
class RandomPart(Unary):
    weights: tuple[float, ...]
    part: int
    seed: int
    key_fn: Callable[[Any], Any] | None = None
    total_length: int | None = None
    depth: int = 0
    """How many splits before it hash alike. It needs another hash, or all its records would fall into few parts."""

    name = "random_split"

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS | Trait.ITEMWISE | Trait.PORTABLE.when(self.key_fn is None)

    @property
    def label(self) -> str:
        return f"random_split(part {self.part} of {len(self.weights)})"

    def shape(self) -> dict[str, Any]:
        by = "index" if self.key_fn is None else "key"
        return {"weights": self.weights, "part": self.part, "seed": self.seed, "by": by, "total": self.total_length}

    @property
    def _total(self) -> int | None:
        """The input's length where it is known, which lets the parts have exact sizes."""
        length = self.source.length(WHOLE) if self.total_length is None else self.total_length
        return None if self.key_fn is not None or length is None or length == ENDLESS else int(length)

    def _range(self, total: int) -> range:
        ends = _ends(self.weights, total)
        return range(ends[self.part], ends[self.part + 1])

    def length(self, share: Share) -> Length:
        total = self._total
        return None if total is None else len(self._range(total))

    @property
    def indexed(self) -> bool:
        return self.key_fn is None and self.source.indexed

    def take(self, indices: Indices) -> Stage:
        total = self._total or 0
        shifted = indices.then(Shift(self._range(total).start))
        return self.source.take(shifted.then(Permutation(total, self.name, self.seed, fixed=True)))

    def split(self, part: Splitter) -> Stage:
        return part.after(self) if self.key_fn is None else self.over(part(self.source))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream, total = ctx.open(self.source, mark), self._total
        lineage = Picks()

        def items() -> Iterator[Any]:
            for item in self._by_hash(stream) if total is None else self._by_count(stream, total):
                lineage.repeat(stream)
                yield item

        return Cursor(items(), stream.position, trace=stream.trace, lineage=lineage)

    def _by_hash(self, stream: Stream) -> Iterator[Any]:
        key = seeds.key(self.seed, self.name, self.depth) if self.depth else seeds.key(self.seed, self.name)
        key_fn, own = self.key_fn, self._range(2**64)
        for item in stream.items:
            if key_fn is None:
                # The trace's number, unlike a count, stays the same when a filter or `on_error` drops other records.
                bits = seeds.draw(key, stream.trace()[0])
            else:
                try:
                    bits = seeds.key(key, stable_key(key_fn(item)))
                except Exception as error:
                    raise blame(error, self.label, locate(stream.trace(), item))  # noqa: B904 - it is chained
            if own.start <= bits < own.stop:
                yield item

    def _by_count(self, stream: Stream, total: int) -> Iterator[Any]:
        import numpy as np

        key, own = seeds.key(self.seed, self.name), self._range(total)
        for start in range(stream.count(), total, _BLOCK):
            indices = np.arange(start, min(start + _BLOCK, total), dtype=np.int64)
            places = seeds.permute(key, total, indices)
            for index in indices[(own.start <= places) & (places < own.stop)].tolist():
                stream.skip(index - stream.count())
                for item in stream.items:
                    yield item
                    break
                else:
                    raise self._miscounted(f"{stream.count():,}")
        stream.skip(total + 1 - stream.count())
        if stream.count() != total:
            raise self._miscounted("more" if stream.count() > total else f"{stream.count():,}")

    def _miscounted(self, found: str) -> DataError:
        return DataError(
            f"random_split has total_length={self._total:,}, and its input has {found} items.\n"
            "Give the right length, or none."
        )


def _ends(weights: Sequence[float], total: int) -> list[int]:
    sums = list(accumulate(map(Fraction, weights), initial=Fraction(0)))
    return [int(total * part / sums[-1] + Fraction(1, 2)) for part in sums]


def depth_in(plan: Stage, seed: int, *, by_key: bool) -> int:
    """The `depth` of a split of `plan`."""
    earlier = (stage for stage in walk(plan) if isinstance(stage, RandomPart) and stage._total is None)
    alike = (stage for stage in earlier if stage.seed == seed and (stage.key_fn is not None) == by_key)
    return max((stage.depth + 1 for stage in alike), default=0)


def unsteady(plan: Stage) -> Stage | None:
    """A stage through which one record could come at different indices: in another epoch, pass, lane or run."""
    for stage in walk(plan):
        reorders = stage.draws and not transparent(stage) and bool(stage.inputs or not stage.indexed)
        if reorders or stage.traits & (Trait.VARIES_BY_EPOCH | Trait.REOPENS | Trait.PINS_SPLIT):
            return stage
        numbers_afresh = Trait.KEEPS_NUMBERS not in stage.traits and stage.length(WHOLE) is None
        if numbers_afresh and any(map(_up_to_chance, walk(stage))):
            return stage
    return None


def _up_to_chance(stage: Stage) -> bool:
    """Whether the items that get past a stage, or how many a later one makes of each, may differ between readings.

    A function may fail once and then work. A reader, which numbers its own outputs, skips only damage, and that stays.
    """
    return stage.draws or (Trait.SKIPS_ERRORS | Trait.KEEPS_NUMBERS) in stage.traits
