"""The stage of `in_memory_cache`."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from itertools import islice
from operator import length_hint
from typing import Any

from feedline.core.buffers import BufferSpec, limits, size_of
from feedline.core.context import Context, Pass
from feedline.core.events import report
from feedline.core.marks import Deferred
from feedline.core.stage import Length, Share, Splitter, Stage, Unary
from feedline.core.stream import Cursor, Stream

Journals = dict[int, dict[str, list[list[Any]]]]


@dataclass
class _Memory:
    """One whole pass, and the errors that were skipped in it."""

    items: list[Any] | None = None
    journals: Journals = field(default_factory=dict)


class _InputPass(Pass):
    """The pass of a cache's input. It is apart from the run's, since a warm run has no such pass at all.

    So a mark carries all its skips, where the run would keep only the recent ones, and none from an earlier epoch.
    """

    def __init__(self, outer: Pass, journals: Journals) -> None:
        own = {"epoch": 0, "journals": journals, "replaying": False, "replay_on_demand": False, "exact": False}
        vars(self).update(
            {each.name: getattr(outer, each.name) for each in fields(outer)}, after_replay=[], shared={}, **own
        )
        self._outer = outer

    @property
    def skips(self) -> int:
        return self._outer.skips

    @skips.setter
    def skips(self, count: int) -> None:
        self._outer.skips = count


@dataclass(frozen=True, eq=False, repr=False)
class InMemoryCache(Unary):
    """Its mark is a count, so it means the same whether the items come from memory or from the input."""

    spec: BufferSpec
    identity: object = field(default_factory=object)

    name = "in_memory_cache"

    @property
    def label(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in limits(self.spec).items())})"

    @property
    def rereads(self) -> bool:
        return True

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def split(self, part: Splitter) -> Stage:
        return self.over(part(self.source))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        memory = ctx.run.resources.get((self.identity, self.node, ctx.run.seed, ctx.lane, ctx.share), _Memory)
        start = 0 if mark is None else int(mark["given"])
        journals = {} if mark is None else {int(lane): copy.deepcopy(saved) for lane, saved in mark["skips"]}
        # A checkpoint from a pass that skipped other errors counts other items.
        if memory.items is not None and (not start or _saved(journals) == _saved(memory.journals)):
            return self._from_memory(ctx, memory.items, memory.journals, start)
        root = Context(_InputPass(ctx.run, journals), self, ctx.lane, ctx.share, (0,) * len(ctx.passes))
        ctx.on_interrupt(root.interrupt)
        ctx.on_close(root.close)
        source = root.open(self.source)
        if start:
            ctx.on_restore(lambda: self._pass_over(source, start))
        items = source.items if start else self._filling(source, memory)
        return Cursor(items, lambda: {"given": source.count(), "skips": Deferred(_saved, journals)})

    def _from_memory(self, ctx: Context, items: list[Any], journals: Journals, start: int) -> Cursor:
        if start > len(items):
            raise ctx.diverged(f"it ended {start - len(items):,} items before the saved position")
        rest = iter(items)
        next(islice(rest, start, start), None)
        return Cursor(rest, lambda: {"given": len(items) - length_hint(rest), "skips": Deferred(_saved, journals)})

    def _pass_over(self, source: Stream, count: int) -> None:
        run = source.ctx.run
        run.replaying = True
        try:
            done = source.skip(count)
            for finish in run.after_replay:
                finish()
        finally:
            run.replaying = False
        if done < count:
            raise source.ctx.diverged(f"it ended {count - done:,} items before the saved position")

    def _filling(self, source: Stream, memory: _Memory) -> Iterator[Any]:
        held: list[Any] = []
        size, (most, most_bytes) = 0, (self.spec.buffer_size, self.spec.max_bytes)
        for item in source.items:
            if len(held) == most or (most_bytes is not None and size >= most_bytes):
                raise BufferError(
                    f"{self.label} is full after {len(held):,} items, and its input has more.\n"
                    "Raise buffer_size (None removes the limit), or cache on disk with cached_map."
                )
            if most_bytes is not None:
                size += size_of(item)
            held.append(item)
            yield item
        journals = source.ctx.run.journals

        def keep() -> None:
            memory.items, memory.journals = held, journals

        if journals:
            report(keep)  # Skips enter a journal only when the consumer reaches them, so until then it is not whole.
        else:
            keep()


def _saved(journals: Journals) -> list[list[Any]]:
    kept = ([lane, {name: entries for name, entries in journals[lane].items() if entries}] for lane in sorted(journals))
    return copy.deepcopy([pair for pair in kept if pair[1]])
