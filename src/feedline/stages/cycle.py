"""`cycle`."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.journals import since_upstream, skipping_nodes
from feedline.core.lineage import Picks
from feedline.core.stage import ENDLESS, WHOLE, Length, Share, Splitter, Stage, Trait, Unary, walk
from feedline.core.stream import Cursor, Stream
from feedline.stages.flatten import BALANCED


@dataclass(frozen=True, eq=False, repr=False)
class Cycle(Unary):
    count: int | None = None
    on_pass_end: Callable[[int], object] | None = None
    """Is told the number of items in each pass that has ended."""

    name = "cycle"

    @property
    def traits(self) -> Trait:
        return Trait.PORTABLE | Trait.REOPENS

    @cached_property
    def skipping(self) -> tuple[frozenset[str], frozenset[str]]:
        """The nodes before it that skip errors, and those of them that a `mix` opens again.

        A mix does not say which passes of its inputs it needs, so their journals are kept for all of the cycle's pass.
        """
        mixes = (stage for stage in walk(self.source) if Trait.REOPENS in stage.traits and stage.name != self.name)
        return skipping_nodes(self.source), frozenset[str]().union(*map(skipping_nodes, mixes))

    def shape(self) -> dict[str, Any]:
        return {"count": self.count}

    def length(self, share: Share) -> Length:
        length = self.source.length(share)
        if length == 0 or self.count == 0:
            return 0
        if self.count is None:
            return ENDLESS
        return None if length is None else length * self.count

    def split(self, part: Splitter) -> Stage:
        length = self.source.length(WHOLE)
        # Lanes that went round a few items each would repeat some more often than others, or have none.
        if length is not None and length < BALANCED * part.lanes and length % part.lanes:
            return super().split(part)
        return self.over(part(self.source))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        if self.count == 0:
            return Cursor(())
        passes = _Passes(self, ctx, mark)
        items = chain.from_iterable(passes)
        return Cursor(items, passes.mark, passes.skip, lambda: passes.stream.trace(), passes.lineage)


def surely_endless(stage: Stage) -> bool:
    """Whether a stage of endless length cannot turn out empty, as a cycle over files or a filter can."""
    return not any(isinstance(part, Cycle) and part.source.length(WHOLE) is None for part in walk(stage))


class _Passes:
    def __init__(self, stage: Cycle, ctx: Context, mark: Any) -> None:
        self._stage, self._ctx = stage, ctx
        self._done = 0 if mark is None else int(mark["pass"])
        self.stream = self._open(None if mark is None else mark["input"])
        self.lineage = Picks(spare=1)
        self._interrupted = False
        ctx.on_interrupt(self._interrupt)

    def _interrupt(self) -> None:
        self._interrupted = True

    def _open(self, position: Any) -> Stream:
        return self._ctx.open(self._stage.source, position, passes=(*self._ctx.passes, self._done))

    def _next_pass(self) -> bool:
        if self._stage.on_pass_end is not None:
            self._stage.on_pass_end(self.stream.count())
        if self.stream.count() == 0 or self._done + 1 == self._stage.count:
            return False
        if self._interrupted:  # Under a filter that keeps nothing more, a prefetching thread would go round for ever.
            raise FeedlineError("The run was closed while it was being read.")
        self.stream.close()
        self._done += 1
        self.stream = self._open(None)
        self.lineage.follow(self.stream)
        return True

    def __iter__(self) -> Iterator[Iterator[Any]]:
        while True:
            stream = self.stream
            self.lineage.follow(stream)
            yield stream.items
            if stream is self.stream and not self._next_pass():
                return

    def skip(self, n: int) -> int:
        done = self.stream.skip(n)
        while done < n:
            # The chain may be in the middle of this pass, and must find it at its end, not closed.
            next(self.stream.items, None)
            if not self._next_pass():
                break
            done += self.stream.skip(n - done)
        return done

    def mark(self) -> dict[str, Any]:
        mark: dict[str, Any] = {"pass": self._done, "input": self.stream.position()}
        (skipping, under_mix), ctx = self._stage.skipping, self._ctx
        if skipping:
            mark["later"] = since_upstream(ctx.lane, skipping, (*ctx.passes, self._done + 1))
        if under_mix:
            mark["this"] = since_upstream(ctx.lane, under_mix, (*ctx.passes, self._done))
        return mark
