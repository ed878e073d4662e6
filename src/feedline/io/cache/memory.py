"""The stage of `in_memory_cache`."""

from __future__ import annotations

import copy
import zlib
from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from operator import length_hint
from typing import Any

from feedline.core.buffers import BufferSpec, limits, size_of
from feedline.core.context import Context, RunState
from feedline.core.errors import StateError
from feedline.core.events import report
from feedline.core.marks import Deferred
from feedline.core.stage import Length, Share, Trait, Unary
from feedline.core.stream import Cursor, Stream, drain
from feedline.core.traces import replay_check

Journals = dict[int, dict[str, list[list[Any]]]]


@dataclass
class _Whole:
    """A pass from start to end, and the errors that were skipped in it."""

    items: list[Any]
    stamps: array[int]
    """For each count, a checksum of where the input stood, by which a restore knows that the input repeats itself."""
    journals: Journals

    def cursor(self, start: int) -> Cursor:
        rest = iter(self.items)
        drain(rest, start)

        def mark() -> dict[str, Any]:
            given = len(self.items) - length_hint(rest)
            return _mark(given, self.stamps[given], self.journals)

        return Cursor(rest, mark)


class _Memory:
    whole: _Whole | None = None


class _InputPass(RunState):
    """The pass of a cache's input. It is apart from the run's, since a warm run has no such pass at all.

    So a mark carries all its skips, where the run would keep only the recent ones, and none from an earlier epoch.
    """

    def __init__(self, outer: RunState, journals: Journals) -> None:
        self._outer = outer
        super().__init__(outer.seed, 0, outer.resources, outer.timeout, journals, observer=outer.observer)

    def count_skip(self, message: str) -> None:
        self._outer.count_skip(message)


@dataclass(frozen=True, eq=False, repr=False)
class InMemoryCache(Unary):
    """Its mark is a count, so it means the same whether the items come from memory or from the input."""

    spec: BufferSpec
    identity: object = field(default_factory=object)

    name = "in_memory_cache"
    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.FIXED_INPUT | Trait.REREADS

    @property
    def label(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in limits(self.spec).items())})"

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        memory = ctx.run.resources.get((self.identity, self.node, ctx.run.seed, ctx.lane, ctx.share), _Memory)
        given, last = (0, 0) if mark is None else (int(mark["given"]), int(mark["last"]))
        journals = {} if mark is None else {int(lane): copy.deepcopy(saved) for lane, saved in mark["skips"]}
        # A checkpoint from a pass that skipped other errors counts other items.
        if (whole := memory.whole) and (
            not given
            or (whole.stamps[given : given + 1].tolist() == [last] and _saved(journals) == _saved(whole.journals))
        ):
            return whole.cursor(given)
        root = Context(_InputPass(ctx.run, journals), self, ctx.lane, ctx.share, (0,) * len(ctx.passes), ctx.lanes)
        ctx.on_interrupt(root.interrupt)
        ctx.on_close(root.close)
        cold = _Cold(self, root.open(self.source), given, last)
        if given:
            ctx.on_restore(cold.restore)
        return Cursor(cold.rest() if given else cold.filling(memory), cold.mark)


class _Cold:
    """A pass that reads the input."""

    def __init__(self, stage: InMemoryCache, source: Stream, given: int, last: int) -> None:
        self._stage, self._source, self._run = stage, source, source.ctx.run
        self._given, self._last = given, last

    def mark(self) -> dict[str, Any]:
        return _mark(self._given, self._last, self._run.journals)

    def _stamp(self) -> int:
        return zlib.crc32(str(replay_check(self._source.trace())).encode())

    def restore(self) -> None:
        source = self._source
        with self._run.replay.under_way():
            done = source.skip(self._given - 1) + drain(source.items, 1)
        if done < self._given or self._stamp() != self._last:
            raise StateError(
                f"{self._stage.label} cannot be restored: its input did not repeat its first {self._given:,} items.\n"
                "Put changed files back, and draw random numbers through random_map or seed_globals=True. "
                "An input that cannot repeat itself cannot be resumed through a cache."
            )

    def rest(self) -> Iterator[Any]:
        for item in self._source.items:
            self._given, self._last = self._given + 1, self._stamp()
            yield item

    def filling(self, memory: _Memory) -> Iterator[Any]:
        whole = _Whole([], array("L", [0]), self._run.journals)
        size, most, most_bytes = 0, self._stage.spec.buffer_size, self._stage.spec.max_bytes
        for item in self.rest():
            if len(whole.items) == most or (most_bytes is not None and size >= most_bytes):
                raise BufferError(
                    f"{self._stage.label} is full after {len(whole.items):,} items, and its input has more.\n"
                    "Raise buffer_size (None removes the limit), or cache on disk with cached_map."
                )
            if most_bytes is not None:
                size += size_of(item)
            whole.items.append(item)
            whole.stamps.append(self._last)
            yield item

        def keep() -> None:
            memory.whole = whole

        if whole.journals:
            report(keep)  # Skips enter a journal only when the consumer reaches them, so until then it is not whole.
        else:
            keep()


def _mark(given: int, last: int, journals: Journals) -> dict[str, Any]:
    return {"given": given, "last": last, "skips": Deferred(_saved, journals)}


def _saved(journals: Journals) -> list[list[Any]]:
    # The copies are for a prefetching thread, which may open a stage, and so add a journal, while the state is read.
    lanes = [(lane, journals[lane].copy()) for lane in sorted(journals)]
    kept = ([lane, {name: entries for name, entries in named.items() if entries}] for lane, named in lanes)
    return copy.deepcopy([pair for pair in kept if pair[1]])
