"""`shuffle`: a permutation of an indexed pipe, or a sliding buffer over any other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from heapq import heapify, heappop, heappush
from itertools import chain, count
from typing import Any, Literal

from feedline.core import seeds
from feedline.core.backlog import MAX_AGE, Backlog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.indices import Indices, Permutation
from feedline.core.lineage import Order
from feedline.core.stage import WHOLE, Length, Share, Splitter, Stage, Trait, Unary
from feedline.core.stream import Cursor
from feedline.core.traces import Traces
from feedline.stages.shuffle_backlog import ShuffleBacklog

_INDEX_BITS = 56
_INDEX_MASK = 2**_INDEX_BITS - 1
_BLOCK = 512


@dataclass(frozen=True, eq=False, repr=False)
class _Shuffle(Unary):
    seed: int | None
    reshuffles: bool = field(default=True, kw_only=True)
    """Otherwise the order depends on `seed` alone, and not on the epoch, a cycle's pass, the loader or its lanes."""

    name = "shuffle"

    @property
    def traits(self) -> Trait:
        return Trait.ONE_FOR_ONE

    @property
    def draws(self) -> bool:
        return True

    def shape(self) -> dict[str, Any]:
        return ({} if self.seed is None else {"seed": self.seed}) | ({} if self.reshuffles else {"reshuffle": False})

    def length(self, share: Share) -> Length:
        return self.source.length(share)


@dataclass(frozen=True, eq=False, repr=False)
class Permute(_Shuffle):
    @property
    def indexed(self) -> bool:
        return True

    def take(self, indices: Indices) -> Stage:
        size = int(self.source.length(WHOLE) or 0)
        if self.reshuffles:
            return self.source.take(indices.then(Permutation(size, self.node, self.seed)))
        return self.source.take(indices.then(Permutation(size, self.name, self.seed or 0, fixed=True)))


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(_Shuffle):
    """Gives each item a random delay, and lets out the one that is due first.

    The delay is a hash of the item's index. So the order in which held items leave follows from which items they are,
    and a checkpoint needs one bit for each. `shuffle_order.py` has the arithmetic.
    """

    buffer: BufferSpec
    checkpoint: Literal["positions", "items"] = "positions"

    @property
    def traits(self) -> Trait:
        return (
            super().traits
            | Trait.PORTABLE.when(self.checkpoint == "positions")
            | Trait.REREADS.when(self.checkpoint == "positions" and self.buffer == BufferSpec(None))
        )

    def shape(self) -> dict[str, Any]:
        return limits(self.buffer) | super().shape() | ({"checkpoint": "items"} if self.checkpoint == "items" else {})

    def split(self, part: Splitter) -> Stage:
        return self.over(part(self.source)) if self.reshuffles else super().split(part)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        store = self.checkpoint == "items"
        backlog = ShuffleBacklog(ctx, self.source, self.buffer, None if mark is None else mark["backlog"], store=store)
        order = _ShuffleOrder(backlog, None if store else self.buffer)
        ctx.on_restore(order.align)
        key = ctx.key(seed=self.seed) if self.reshuffles else seeds.key(self.seed or 0, self.name)
        slide = _Slide(backlog, order, self.buffer, key, 0 if mark is None else int(mark["scale"]))

        def take_mark() -> dict[str, Any]:
            return {"backlog": backlog.mark(), "scale": slide.scale}

        return Cursor(slide.items(), take_mark, trace=backlog.trace, lineage=order)


class _ShuffleOrder(Order):
    """A buffer of a fixed length reads one item for each that it gives, so past traces follow from the input's."""

    def __init__(self, backlog: Backlog, spec: BufferSpec | None) -> None:
        super().__init__(backlog.input, backlog.held_from)
        self._backlog = backlog
        self._length = (spec.buffer_size or 0) if spec is not None and spec.max_bytes is None else 0
        self.recalls = bool(self._length) and self.input.recalls
        self._ahead = 0
        """How far the number of the input that was read last for an output is above the output's."""

    def align(self) -> None:
        """Call it once the backlog has been restored."""
        self._ahead = self._backlog.read - len(self._backlog.held) - self.count() + self._length - 1

    def traces(self, start: int, stop: int) -> Traces:
        first, last = start + self._ahead, min(stop + self._ahead, self._backlog.read)
        return Traces(range(start, stop), self.input.traces(first, last) if first < last else (), self)


class _Slide:
    def __init__(self, backlog: ShuffleBacklog, order: Order, spec: BufferSpec, key: int, scale: int) -> None:
        self._backlog, self._order, self._key = backlog, order, key
        self._fixed_length = spec.buffer_size if spec.max_bytes is None else None
        self.scale = scale
        """The buffer length that delays are measured in. Under a limit in bytes it follows the number held."""

    def _tickets(self, indices: Sequence[int]) -> list[int]:
        """For each item, when it is due and its index, in one integer that sorts by both."""
        import numpy as np

        from feedline.stages.shuffle_order import due_times

        due = due_times(self._key, self.scale, np.array(indices, dtype=np.int64)).tolist()
        return [time << _INDEX_BITS | index for time, index in zip(due, indices, strict=True)]

    def items(self) -> Iterator[Any]:
        backlog, length = self._backlog, self._fixed_length
        if length is not None and self.scale in (0, length):
            backlog.fill(length - 1 - len(backlog.held))
            if not backlog.ended and len(backlog.held) == length - 1:
                from feedline.stages.shuffle_order import steady_order  # It loads NumPy.

                # One item leaves for each that comes, so the order is worked out for many before any is read.
                read, scale, self.scale = backlog.read, self.scale, length
                plans = steady_order(self._key, length, list(backlog.held), read)
                yield from backlog.exchange(map(self._order.plan, plans))
                self._order.plan(())
                if backlog.read == read:  # The buffer never filled.
                    self.scale = scale
        yield from self._one_by_one()

    def _one_by_one(self) -> Iterator[Any]:
        """For a buffer whose length changes: one that is limited in bytes, or any once the input has ended."""
        backlog = self._backlog
        held, pull, release, log = backlog.held, backlog.pull, backlog.release, self._order.append
        backlog.fill()
        while held:
            if not self.scale or not (backlog.ended or self.scale // 2 <= len(held) <= self.scale * 2):
                self.scale = len(held)
            heap = self._tickets(list(held))
            if backlog.ended and backlog.read - backlog.oldest < MAX_AGE * self.scale:
                # Nothing more comes and nothing gets older, so all leave in the order in which they are due.
                yield from map(release, self._order.plan([ticket & _INDEX_MASK for ticket in sorted(heap)]))
                return
            heapify(heap)
            coming = chain.from_iterable(self._tickets(range(at, at + _BLOCK)) for at in count(backlog.read, _BLOCK))
            fewest, most, max_age = self.scale // 2, self.scale * 2, MAX_AGE * self.scale
            oldest = 0
            while held and (fewest <= len(held) <= most or backlog.ended):
                if backlog.read - oldest >= max_age and backlog.read - (oldest := backlog.oldest) >= max_age:
                    index = oldest
                else:
                    while (index := heappop(heap) & _INDEX_MASK) not in held:
                        pass  # It has left by age.
                log(index)
                yield release(index)
                while not (backlog.ended or backlog.full) and pull() is not None:
                    heappush(heap, next(coming))
