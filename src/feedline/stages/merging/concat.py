"""`concat`."""

from __future__ import annotations

from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain, filterfalse, islice, pairwise
from typing import Any

from feedline.core.context import Context
from feedline.core.indices import Indices, Within
from feedline.core.lineage import NOWHERE, SPARE, Lineage, OneOutput, Picks, SpanLog, from_inputs
from feedline.core.origins import MadeOf
from feedline.core.stage import WHOLE, Length, Share, Stage, Trait
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Trace
from feedline.stages.merging.inputs import Inputs, Merge, total_length


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Merge):
    name = "concat"
    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.PORTABLE

    def length(self, share: Share) -> Length:
        return total_length(self.input_lengths(share))

    @property
    def indexed(self) -> bool:
        return all(source.indexed for source in self.sources)

    def take(self, indices: Indices) -> Stage:
        starts = list(accumulate((int(source.length(WHOLE) or 0) for source in self.sources), initial=0))
        spans = list(zip(self.sources, pairwise(starts), strict=True))
        if not indices.moves and not indices.dealt:
            sizes = ((source, max(0, min(stop, indices.size) - start)) for source, (start, stop) in spans)
            return self.over(*(source.take(Indices(size, made_at=self.made_at)) for source, size in sizes))
        parts = tuple(source.take(indices.then(Within(*span))) for source, span in spans)
        return Gather(parts, indices, tuple(starts[1:]), made_at=self.made_at, node=self.node)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        queue = _InTurn(Inputs(ctx, self.sources, mark, self.shares(ctx.share)))
        return Cursor(chain.from_iterable(queue), queue.inputs.mark, queue.skip, trace=queue.trace, lineage=queue.picks)


class _InTurn:
    def __init__(self, inputs: Inputs) -> None:
        self.inputs = inputs
        self._at = 0
        self.picks = Picks()

    def _current(self) -> Stream | None:
        streams = self.inputs.streams
        while streams[self._at] is None and self._at + 1 < len(streams):
            self._at += 1
        return streams[self._at]

    def __iter__(self) -> Iterator[Iterator[Any]]:
        while (stream := self._current()) is not None:
            at = self._at
            self.picks.follow(stream)
            yield stream.items
            self.inputs.finish(at)

    def skip(self, n: int) -> int:
        done = 0
        while done < n and (stream := self._current()) is not None:
            self.picks.follow(stream)
            done += stream.skip(n - done)
            if done < n:
                # The chain may be in the middle of this input, and must find it at its end, not closed.
                next(stream.items, None)
                self.inputs.finish(self._at)
        return done

    def trace(self) -> Trace | None:
        stream = self.inputs.streams[self._at]
        return None if stream is None else stream.trace()


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Merge):
    """An indexed `concat` read out of order. Each input yields the items at those of `indices` that fall in it."""

    indices: Indices
    ends: tuple[int, ...]

    name = "concat"

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS | Trait.PORTABLE

    def length(self, share: Share) -> Length:
        return self.indices.length(share)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        order = ctx.open(self.indices, None if mark is None else mark["indices"])
        positions = [None] * len(self.sources) if mark is None else mark["inputs"]
        streams = [ctx.open(source, at) for source, at in zip(self.sources, positions, strict=True)]
        lineage = _Turns(order, streams)
        turns = chain.from_iterable(lineage.logging(map(partial(bisect_right, self.ends), order.items)))

        def skip(n: int) -> int:
            return sum(streams[turn].skip(count) for turn, count in Counter(islice(turns, n)).items())

        return Cursor(
            map(next, map([stream.items for stream in streams].__getitem__, turns)),
            lambda: {"indices": order.position(), "inputs": [stream.position() for stream in streams]},
            skip,
            lambda: (order.trace()[0], None, OneOutput(lineage, order.count() - 1)),
            lineage,
        )


class _Turns(SpanLog[tuple[list[int], list[int]]]):
    """The lineage of a `Gather`. An entry has the inputs' counts, and then the input of each of some outputs."""

    def __init__(self, order: Stream, streams: Sequence[Stream]) -> None:
        super().__init__(spare=4)
        self._order, self._inputs = order, [self.reads(stream) for stream in streams]

    def begin(self, count: Callable[[], int]) -> None:
        super().begin(self._order.count)  # The stream's own count moves only after a skip.
        self.add(([0] * len(self._inputs), []))

    def logging(self, turns: Iterator[int]) -> Iterator[Iterator[int]]:
        """The same turns, in runs that log them at the speed of built-in iterators."""
        counts = [source.count() for source in self._inputs]
        while True:
            taken: list[int] = []
            self.add((counts, taken))
            yield filterfalse(taken.append, islice(turns, SPARE))
            if len(taken) < SPARE:
                return
            counts = counts.copy()
            for turn, count in Counter(taken).items():
                counts[turn] += count

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        return from_inputs([*map(self._input_of, outputs)])

    def _input_of(self, output: int) -> tuple[Lineage, int]:
        (counts, taken), since = self.entry_at(output)
        if since < 0:
            return NOWHERE, 0
        return self._inputs[turn := taken[since]], counts[turn] + taken[:since].count(turn)

    def needs(self, source: Lineage) -> int:
        (counts, _), _ = self.entry_at(self.wanted())
        return counts[self._inputs.index(source)]
