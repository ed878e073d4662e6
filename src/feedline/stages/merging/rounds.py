"""`zip`, `zip_longest` and `mux`: the stages that take item `k` of every input together."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from feedline.core.context import Context
from feedline.core.indices import Indices
from feedline.core.lineage import Rounds
from feedline.core.stage import ENDLESS, Length, Share, Splitter, Stage, Trait, anywhere, pinned
from feedline.core.stream import Cursor, Stream, drain, fused
from feedline.core.traces import OTHER_ROWS, Summed, Trace, plus_checksums
from feedline.stages.branching.branches import junctions
from feedline.stages.cycle import surely_endless
from feedline.stages.flatten import BALANCED
from feedline.stages.merging.inputs import Inputs, Merge

_END = object()


@dataclass(frozen=True, eq=False, repr=False)
class _InRounds(Merge):
    @property
    def traits(self) -> Trait:
        return Trait.PORTABLE

    def split(self, part: Splitter) -> Stage:
        """Keep the items of a round in one lane, so that the rounds are the same as with one lane."""
        if len({_one_to_one_from(source) for source in self.sources}) == 1 and not pinned(self):
            return self.over(*map(part, self.sources))
        # Dealing each input by itself puts one branch of a fork a round of lanes ahead of the next.
        buffers = [junction.buffer for junction in junctions(self)]
        tight = any(spec.max_bytes or (spec.buffer_size or ENDLESS) < BALANCED * part.lanes for spec in buffers)
        return super().split(part) if tight or pinned(self) else self.over(*map(part.after, self.sources))

    def lengths(self, share: Share) -> list[int | float] | None:
        """The lengths of the inputs, if all are certain."""
        lengths = []
        for source in self.sources:
            if (length := source.length(share)) is None or (length == ENDLESS and not surely_endless(source)):
                return None
            lengths.append(length)
        return lengths

    def traced(self, last: Callable[[], Trace | None], streams: Sequence[Stream | None]) -> Callable[[], Any]:
        """The stage's trace: that of its last item, with the checksums of the whole round if there are any."""
        return (lambda: Summed(last(), _checksum(streams))) if anywhere(Trait.CHECKSUMS, self) else last

    def shortest(self, share: Share) -> Length:
        if all(source.length(share) == ENDLESS for source in self.sources):
            return ENDLESS
        return min(lengths) if (lengths := self.lengths(share)) else None


def _checksum(streams: Sequence[Stream | None]) -> int:
    return plus_checksums(0, [stream.trace() for stream in streams if stream is not None])


def _one_to_one_from(stage: Stage) -> Stage:
    """The earliest stage whose item `k` becomes this one's item `k`, with nothing between that the split stops at."""
    while (
        stage.per_lane
        and Trait.KEEPS_NUMBERS in stage.traits
        and stage.traits & (Trait.NO_POSITION | Trait.ONE_FOR_ONE)
    ):
        (stage,) = stage.inputs
    return stage


class _Rounds:
    """Inputs that are read in step until one of them ends."""

    def __init__(self, stage: _InRounds, ctx: Context, positions: Any) -> None:
        positions = [None] * len(stage.sources) if positions is None else positions
        self.streams = [ctx.open(source, at) for source, at in zip(stage.sources, positions, strict=True)]
        self.items = fused(zip(*(stream.items for stream in self.streams), strict=False))
        self._branched = bool(junctions(stage))

    def positions(self) -> list[Any]:
        return [stream.position() for stream in self.streams]

    def skip(self, n: int) -> int:
        if not self._branched:
            for stream in self.streams:
                n = stream.skip(n)
            return n
        for done in range(n):
            if not all(stream.skip(1) for stream in self.streams):
                return done
        return n


@dataclass(frozen=True, eq=False, repr=False)
class Zip(_InRounds):
    looked_up: bool = False
    """Its inputs are read by index, so its items keep the number of theirs."""

    name = "zip"

    @property
    def traits(self) -> Trait:
        return Trait.PORTABLE | Trait.KEEPS_NUMBERS.when(self.looked_up)

    def length(self, share: Share) -> Length:
        return self.shortest(share)

    @property
    def indexed(self) -> bool:
        return all(source.indexed for source in self.sources)

    def take(self, indices: Indices) -> Stage:
        return replace(self, sources=tuple(source.take(indices) for source in self.sources), looked_up=True)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        rounds = _Rounds(self, ctx, mark)
        trace = self.traced(rounds.streams[0].trace, rounds.streams)
        return Cursor(rounds.items, rounds.positions, rounds.skip, trace, Rounds(ctx, rounds.streams))


@dataclass(frozen=True, eq=False, repr=False)
class ZipLongest(_InRounds):
    fill_value: Any = None

    name = "zip_longest"

    def length(self, share: Share) -> Length:
        return max(lengths) if (lengths := self.lengths(share)) else None

    def open(self, ctx: Context, mark: Any) -> Cursor:
        inputs = Inputs(ctx, self.sources, mark)
        streams = inputs.streams

        def take(index: int) -> Any:
            if (stream := streams[index]) is None or (item := next(stream.items, _END)) is _END:
                inputs.finish(index)
                return self.fill_value
            return item

        def items() -> Iterator[tuple[Any, ...]]:
            indices = range(len(streams))
            while (row := tuple([take(index) for index in indices])) and any(streams):
                yield row

        def skip(n: int) -> int:
            for done in range(n):
                for index, stream in enumerate(streams):
                    if stream is not None and not stream.skip(1):
                        inputs.finish(index)
                if not any(streams):
                    return done
            return n

        trace = self.traced(lambda: _first_trace(streams), streams)
        return Cursor(items(), inputs.mark, skip, trace, Rounds(ctx, [*filter(None, streams)]))


def _first_trace(streams: Sequence[Stream | None]) -> Trace | None:
    return next((stream.trace() for stream in streams if stream is not None), None)


@dataclass(frozen=True, eq=False, repr=False)
class Mux(_InRounds):
    """Yields only whole rounds, so it has to read a round before it gives the first of it."""

    name = "mux"

    def length(self, share: Share) -> Length:
        rounds = self.shortest(share)
        return None if rounds is None else rounds * len(self.sources)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        rounds = _Rounds(self, ctx, None if mark is None else mark["inputs"])
        lineage = Rounds(ctx, rounds.streams, 0 if mark is None else int(mark["given"]))
        reader = _RoundReader(ctx, rounds, mark)
        trace = self.traced(reader.trace, rounds.streams)
        return Cursor(chain.from_iterable(reader), reader.mark, reader.skip, trace, lineage)


class _RoundReader:
    """Gives the items of each round one by one, and can mark a place in the middle of a round."""

    def __init__(self, ctx: Context, rounds: _Rounds, mark: Any) -> None:
        self._ctx, self._rounds, self._width = ctx, rounds, len(rounds.streams)
        self._left: Any = iter(())
        """What remains of the current round."""
        self._anchors: list[Any] = []
        """A position of each input at or before the current round."""
        self._anchors_wanted = True
        self._ended = False
        self._has_checksums = anywhere(Trait.CHECKSUMS, ctx.stage)
        if mark is not None and (given := int(mark["given"])):
            ctx.on_restore(lambda: self._restore(given, mark.get("sum")))

    def _next_round(self) -> bool:
        # Positions for every round would cost more than the round does, so they are taken once after each mark.
        if self._anchors_wanted or self._ctx.run.marks_every_item:
            self._anchors, self._anchors_wanted = self._rounds.positions(), False
        row = () if self._ended else next(self._rounds.items, ())
        self._left, self._ended = iter(row), not row
        return bool(row)

    def _restore(self, given: int, checksum: int | None) -> None:
        if not self._next_round():
            raise self._ctx.diverged("an input ended in a round that it had been part of before")
        if checksum is not None and checksum != _checksum(self._rounds.streams):
            raise self._ctx.diverged(f"the replay of its inputs {OTHER_ROWS}")
        drain(self._left, given)

    def __iter__(self) -> Iterator[Iterator[Any]]:
        rows, exact = self._rounds.items, self._ctx.run.marks_every_item
        while not self._ended:
            yield (left := self._left)
            if left is not self._left:
                continue  # `skip` has begun another round.
            if self._anchors_wanted or exact or self._ended:
                self._next_round()
            elif row := next(rows, ()):
                self._left = iter(row)
            else:
                self._ended = True

    def skip(self, n: int) -> int:
        done = drain(self._left, n)
        if done < n and not self._ended:
            whole = (n - done) // self._width
            skipped = self._rounds.skip(whole)
            done, self._ended = done + skipped * self._width, skipped < whole
            self._anchors_wanted |= whole > 0
            if done < n and self._next_round():
                done += drain(self._left, n - done)
        return done

    def mark(self) -> dict[str, Any]:
        self._anchors_wanted = True
        if not (left := self._left.__length_hint__()):
            return {"inputs": self._rounds.positions(), "given": 0}
        pairs = zip(self._anchors, self._rounds.streams, strict=True)
        mark = {"inputs": [anchor.at(stream.count() - 1) for anchor, stream in pairs], "given": self._width - left}
        return mark | {"sum": _checksum(self._rounds.streams)} if self._has_checksums else mark

    def trace(self) -> Trace | None:
        return None if self._ended else self._rounds.streams[-1 - self._left.__length_hint__()].trace()
