"""The stage of `in_memory_cache`.

A pass is *cold* when it reads the input, and *warm* when it reads memory. Which of the two a pass is depends on where
the process started and on how far something has read ahead, so nothing else may depend on it: both give the same
items, take the same marks, and count the same skipped errors at the same items.
"""

from __future__ import annotations

import copy
import zlib
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from operator import length_hint
from typing import Any

from feedline.core import input_checks
from feedline.core.buffers import BufferSpec, limits, size_of
from feedline.core.context import Context
from feedline.core.errors import StateError
from feedline.core.events import report
from feedline.core.journals import Journals, skipping_nodes
from feedline.core.lineage import Through
from feedline.core.marks import Deferred
from feedline.core.run_state import RunState
from feedline.core.skips import RelayedSkips
from feedline.core.stage import Length, Share, Trait, Unary, walk_fused
from feedline.core.stream import Cursor, Stream, drain
from feedline.core.traces import Summed, numbers_in, replay_check

_MOST_SKIPS_IN_A_ROW = 10**8
"""A state that claims more is damaged."""


@dataclass
class _Skipped:
    """The errors that a pass of the input has skipped."""

    journals: Journals
    """The input's own, with which a cold pass skips them again. They are kept whole, unlike a run's."""
    messages: dict[int, list[str]]
    """By the index of the item that they came before."""


@dataclass
class _Whole:
    """A pass from start to end."""

    items: list[Any]
    checksums: array[int]
    """For each count, a checksum of where the input stood, by which a restore knows that the input repeats itself."""
    skipped: _Skipped
    input: Stream
    """It is closed by now, and is kept for its lineage."""

    def continues(self, given: int, checksum: int, journals: Journals) -> bool:
        """Whether a mark is from a pass like this one. A pass that skipped other errors counts other items."""
        same_place = self.checksums[given : given + 1].tolist() == [checksum]
        return not given or (same_place and _skips_in(journals) == _skips_in(self.skipped.journals))


class _Memory:
    whole: _Whole | None = None


@dataclass(frozen=True, eq=False, repr=False)
class InMemoryCache(Unary):
    """Its mark is a count, so it means the same whether the items come from memory or from the input."""

    spec: BufferSpec
    identity: object = field(default_factory=object)

    name = "in_memory_cache"
    per_lane = True

    @cached_property
    def traits(self) -> Trait:
        return Trait.FIXED_INPUT | Trait.REREADS | Trait.SKIPS_ERRORS.when(skipping_nodes(self.source))

    @property
    def label(self) -> str:
        return f"{self.name}({', '.join(f'{name}={value}' for name, value in limits(self.spec).items())})"

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        # The input's random numbers depend on the number of cycles around it, so each depth has its own items.
        memory = ctx.run.resources.get(
            (self.identity, self.node, ctx.run.seed, ctx.lane, ctx.share, len(ctx.passes)), _Memory
        )
        given, checksum, skipped = 0, 0, _Skipped({}, {})
        if mark is not None:
            given, checksum = int(mark["given"]), int(mark["last"])
            skipped.journals = {int(lane): copy.deepcopy(saved) for lane, saved in mark["skips"]}
            for index, count in mark.get("skipped before") or ():
                if not 0 < count <= _MOST_SKIPS_IN_A_ROW:
                    raise ValueError(f"{count} skips before one item")
                skipped.messages[int(index)] = [f"{self.label} left out an error that its input had skipped."] * count
        reading: _Warm | _Cold
        if (whole := memory.whole) and whole.continues(given, checksum, skipped.journals):
            cursor = (reading := _Warm(ctx, whole, given)).cursor()
        else:
            cursor = (reading := _Cold(self, ctx, given, checksum, skipped)).cursor(memory)
        if any(stage.name == "filter" or Trait.CHECKSUMS in stage.traits for stage in walk_fused(self.source)):
            cursor.trace = lambda: Summed(None, reading.checksum)
        return cursor


class _Warm:
    def __init__(self, ctx: Context, whole: _Whole, given: int) -> None:
        self._whole, self._relay = whole, RelayedSkips(ctx)
        self._rest = iter(whole.items)
        drain(self._rest, given)

    @property
    def _given(self) -> int:
        return len(self._whole.items) - length_hint(self._rest)

    @property
    def checksum(self) -> int:
        return self._whole.checksums[self._given]

    def cursor(self) -> Cursor:
        items = self._with_skips() if self._whole.skipped.messages else self._rest
        return Cursor(items, self._mark, lineage=Through(self._whole.input))

    def _mark(self) -> dict[str, Any]:
        return _mark(self._given, self.checksum, self._whole.skipped, self._relay)

    def _with_skips(self) -> Iterator[Any]:
        messages, count = self._whole.skipped.messages, len(self._whole.items)
        for index in range(self._given, count + 1):
            if index in messages:
                report(partial(self._relay.count, index, messages[index]))
            if index < count:
                yield next(self._rest)


class _InputRun(RunState):
    """The run of a cache's input. It is always in epoch 0, and has journals of its own, since a warm pass has none."""

    def __init__(self, outer: RunState, journals: Journals) -> None:
        super().__init__(outer.seed, 0, outer.resources, outer.timeout, journals, observer=outer.observer)
        self.messages: list[str] = []

    def count_skip(self, message: str) -> None:
        self.messages.append(message)


class _Cold:
    def __init__(self, stage: InMemoryCache, ctx: Context, given: int, checksum: int, skipped: _Skipped) -> None:
        self._stage, self._given, self.checksum, self._skipped = stage, given, checksum, skipped
        self._may_skip, self._relay = Trait.SKIPS_ERRORS in stage.traits, RelayedSkips(ctx)
        self._run = _InputRun(ctx.run, skipped.journals)
        root = Context(self._run, stage, ctx.lane, ctx.share, (0,) * len(ctx.passes), ctx.lanes)
        ctx.on_interrupt(root.interrupt)
        ctx.on_close(root.close)
        self._input = root.open(stage.source)
        if given:
            ctx.on_restore(self._restore)

    def cursor(self, memory: _Memory) -> Cursor:
        items = self._items() if self._given else self._filling(memory)
        return Cursor(items, self._mark, lineage=Through(self._input))

    def _mark(self) -> dict[str, Any]:
        return _mark(self._given, self.checksum, self._skipped, self._relay)

    def _input_checksum(self) -> int:
        return _crc(replay_check(self._input.trace()))

    def _restore(self) -> None:
        with self._run.replay.under_way():
            done = self._input.skip(self._given - 1) + drain(self._input.items, 1)
        saved, self.checksum = self.checksum, self._input_checksum()
        # That of format 1 leaves out the checksums of packed rows.
        if done < self._given or saved not in (self.checksum, _crc(numbers_in(self._input.trace()))):
            raise StateError(
                f"{self._stage.label} cannot be restored: its input did not repeat its first {self._given:,} items.\n"
                "Put changed files back, and draw random numbers through random_map or seed_globals=True. "
                "An input that cannot repeat itself cannot be resumed through a cache."
            )

    def _items(self) -> Iterator[Any]:
        try:
            for item in self._input.items:
                if self._may_skip:
                    report(partial(self._count_skips, self._given))
                self._given, self.checksum = self._given + 1, self._input_checksum()
                yield item
        except Exception:
            report(partial(self._count_skips, self._given))
            raise
        if self._may_skip:
            report(partial(self._count_skips, self._given))

    def _count_skips(self, index: int) -> None:
        """Count what was skipped before an item: just now, or in the warm pass that the checkpoint came from."""
        messages = self._skipped.messages
        if self._run.messages:
            messages[index], self._run.messages = [*messages.get(index, ()), *self._run.messages], []
        if index in messages:
            self._relay.count(index, messages[index])

    def _filling(self, memory: _Memory) -> Iterator[Any]:
        whole = _Whole([], array("L", [0]), self._skipped, self._input)
        self._input.lineage.kept_from = 0
        size, most, most_bytes = 0, self._stage.spec.buffer_size, self._stage.spec.max_bytes
        for item in self._items():
            if len(whole.items) == most or (most_bytes is not None and size >= most_bytes):
                raise BufferError(
                    f"{self._stage.label} is full after {len(whole.items):,} items, and its input has more.\n"
                    "Raise buffer_size (None removes the limit), or cache on disk with cached_map."
                )
            if most_bytes is not None:
                size += size_of(item)
            whole.items.append(item)
            whole.checksums.append(self.checksum)
            yield item

        def keep() -> None:
            memory.whole = whole

        if self._may_skip:
            report(keep)  # Skips are noted only when the consumer reaches them, so until then the pass is not whole.
        else:
            keep()


def _crc(numbers: Sequence[int | str]) -> int:
    return zlib.crc32(str(numbers).encode())


def _mark(given: int, checksum: int, skipped: _Skipped, relay: RelayedSkips) -> dict[str, Any]:
    return {
        "given": given,
        "last": checksum,
        "skips": Deferred(_saved, skipped.journals),
        "skipped before": Deferred(_counts_from, skipped.messages, given),
        "since": relay.since(given),
    }


def _counts_from(messages: dict[int, list[str]], start: int) -> list[list[int]]:
    return [[index, len(each)] for index, each in list(messages.items()) if index >= start]


def _skips_in(journals: Journals) -> dict[tuple[int, str], Any]:
    named = (((lane, name), entries) for lane, own in _saved(journals) for name, entries in own.items())
    return {key: entries for key, entries in named if not key[1].startswith(input_checks.JOURNAL)}


def _saved(journals: Journals) -> list[list[Any]]:
    # The copies are for a prefetching thread, which may open a stage, and so add a journal, while the state is read.
    lanes = [(lane, journals[lane].copy()) for lane in sorted(journals)]
    kept = ([lane, {name: entries for name, entries in named.items() if entries}] for lane, named in lanes)
    return copy.deepcopy([pair for pair in kept if pair[1]])
