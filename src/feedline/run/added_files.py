"""Files that were added to a listing in mid-epoch.

A longer listing has another permutation and is dealt to the lanes in another way, so the pass under way cannot simply
use it. That pass reads the old files as it began to, and then the new ones. Later passes of a `cycle` read them all
together, and so does the next epoch, whose plan has no `Growing` in it.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from typing import Any, Self

from feedline.core.context import Context
from feedline.core.errors import StateError
from feedline.core.lineage import Picks
from feedline.core.stage import Length, Share, Stage, Trait, rewrite, transparent, walk
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Trace

_PART = "feedline.part"


@dataclass(frozen=True, eq=False, repr=False)
class Growing(Stage):
    """Its sources are a part of the plan over the listing at each of its sizes, and then over each addition alone."""

    sources: tuple[Stage, ...]
    passes: tuple[tuple[int, ...], ...]
    """For each addition, the pass that it joined."""
    cycled: bool

    name = "added files"
    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS | Trait.PORTABLE

    @property
    def label(self) -> str:
        return "old files, then added ones"

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.sources

    def over(self, *inputs: Stage) -> Self:
        return self if inputs == self.sources else replace(self, sources=inputs)

    def length(self, share: Share) -> Length:
        # A cycle chooses its split by this length, and has to choose as it did when the epoch began.
        parts = self.sources[:1] if self.cycled else (self.sources[0], *self.sources[len(self.passes) + 1 :])
        lengths = [part.length(share) for part in parts]
        return None if None in lengths else sum(length or 0 for length in lengths)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        additions = zip(self.sources[len(self.passes) + 1 :], self.passes, strict=True)
        parts = [self.sources[sum(joined < ctx.passes for joined in self.passes)]]
        parts += [addition for addition, joined in additions if joined == ctx.passes]
        if mark is not None and not (isinstance(mark, dict) and _PART in mark):
            # The mark is from before there were additions, when the first part stood here alone.
            mark = {_PART: 0, "input": {"count": ctx.start, "skip": 0, "mark": mark}}
        reading = _Parts(ctx, parts, mark)
        return Cursor(chain.from_iterable(reading), reading.mark, reading.skip, reading.trace, reading.lineage)


class _Parts:
    def __init__(self, ctx: Context, parts: Sequence[Stage], mark: Any) -> None:
        self._ctx, self._parts, self._at = ctx, parts, 0 if mark is None else int(mark[_PART])
        self._stream: Stream = ctx.open(parts[self._at], None if mark is None else mark["input"])
        self.lineage = Picks()

    def _next_part(self) -> bool:
        if self._at + 1 == len(self._parts):
            return False
        self._stream.close()
        self._at += 1
        self._stream = self._ctx.open(self._parts[self._at])
        self.lineage.follow(self._stream)
        return True

    def __iter__(self) -> Iterator[Iterator[Any]]:
        while True:
            stream = self._stream
            self.lineage.follow(stream)
            yield stream.items
            if stream is self._stream and not self._next_part():
                return

    def skip(self, n: int) -> int:
        done = self._stream.skip(n)
        while done < n:
            # The chain may be in the middle of this part, and must find it at its end, not closed.
            next(self._stream.items, None)
            if not self._next_part():
                break
            done += self._stream.skip(n - done)
        return done

    def mark(self) -> dict[str, Any]:
        return {_PART: self._at, "input": self._stream.position()}

    def trace(self) -> Trace:
        return self._stream.trace()


def with_additions(named: Stage, additions: Mapping[str, Any]) -> Stage:
    """Put `Growing` into a plan. By its node, a listing has its `sizes`, and the `passes` in which it grew."""
    for node, history in additions.items():
        named = _with_history(named, node, history["sizes"], tuple(map(tuple, history["passes"])))
    return named


def _with_history(named: Stage, node: str, sizes: Sequence[int], passes: tuple[tuple[int, ...], ...]) -> Stage:
    listing: Any = next(stage for stage in walk(named) if stage.node == node)
    top = _last_stage_of_reading(named, listing)

    def over_files(start: int, stop: int) -> Stage:
        part: Stage = listing.between_files(start, stop)

        def change(stage: Stage) -> Stage:
            stage = part if stage is listing else stage
            # An addition counts its skipped errors from 0, so it needs journals of its own.
            return replace(stage, node=f"{stage.node} from file {start}") if start and stage.node else stage

        return rewrite(top, change)

    sources = (*(over_files(0, size) for size in sizes), *(over_files(*span) for span in pairwise(sizes)))
    cycled = any(Trait.REOPENS in stage.traits and top in walk(stage) for stage in walk(named))
    growing = Growing(sources, passes, cycled, node=node, made_at=listing.made_at)
    return rewrite(named, lambda stage: growing if stage is top else stage)


def _last_stage_of_reading(named: Stage, listing: Stage) -> Stage:
    """The last stage whose order depends on the whole listing: its reader, or the shuffle of an indexed one."""
    readers = defaultdict(list)
    for stage in walk(named):
        for source in stage.inputs:
            readers[source].append(stage)
    top = stage = listing
    while len(readers[stage]) == 1 and len((stage := readers[stage][0]).inputs) == 1:
        if stage.name in ("header", "skip") or Trait.REOPENS in stage.traits:
            break
        if stage.name == "read" or (stage.indexed and not transparent(stage)):
            top = stage
        if stage.name == "read" and not stage.indexed:
            break
    for later in walk(named):
        if later is not top and later.indexed and not transparent(later) and top in walk(later):
            raise StateError(
                f"{later.label} at {later.made_at} looks items up by their place in {listing.label}, so files can be "
                "added only between epochs."
            )
    return top
