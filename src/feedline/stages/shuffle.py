"""`shuffle`: a permutation of an indexed pipe, or a sliding buffer over any other."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from itertools import chain, count
from typing import Any, Literal

from feedline.core import seeds
from feedline.core.backlog import MAX_AGE, Backlog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.indices import Indices, Permutation
from feedline.core.stage import WHOLE, Length, Share, Stage, Trait, Unary
from feedline.core.stream import Cursor

_INDEX_BITS = 56
_BLOCK = 512


@dataclass(frozen=True, eq=False, repr=False)
class _Shuffle(Unary):
    seed: int | None

    name = "shuffle"

    @property
    def draws(self) -> bool:
        return True

    def shape(self) -> dict[str, Any]:
        return {} if self.seed is None else {"seed": self.seed}

    def length(self, share: Share) -> Length:
        return self.source.length(share)


@dataclass(frozen=True, eq=False, repr=False)
class Permute(_Shuffle):
    @property
    def indexed(self) -> bool:
        return True

    def take(self, indices: Indices) -> Stage:
        size = int(self.source.length(WHOLE) or 0)
        return self.source.take(indices.then(Permutation(size, self.node, self.seed)))


@dataclass(frozen=True, eq=False, repr=False)
class Shuffle(_Shuffle):
    """Gives each item a random delay, and lets out the one that is due first.

    The delay is a hash of the item's index. So the order in which held items leave follows from which items they are,
    and a checkpoint needs one bit for each.
    """

    buffer: BufferSpec
    checkpoint: Literal["positions", "items"] = "positions"

    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.PORTABLE.when(self.checkpoint == "positions") | Trait.REREADS.when(
            self.checkpoint == "positions" and self.buffer == BufferSpec(None)
        )

    def shape(self) -> dict[str, Any]:
        return limits(self.buffer) | super().shape() | ({"checkpoint": "items"} if self.checkpoint == "items" else {})

    def open(self, ctx: Context, mark: Any) -> Cursor:
        store = self.checkpoint == "items"
        backlog = Backlog(ctx, self.source, self.buffer, None if mark is None else mark["backlog"], store=store)
        slide = _Slide(backlog, ctx.key(seed=self.seed), 0 if mark is None else int(mark["scale"]))
        return Cursor(slide.items(), lambda: {"backlog": backlog.mark(), "scale": slide.scale}, trace=backlog.trace)


class _Slide:
    def __init__(self, backlog: Backlog, key: int, scale: int) -> None:
        self._backlog, self._key = backlog, key
        self.scale = scale
        """The buffer length that delays are measured in. Under a limit in bytes it follows the number held."""

    def _tickets(self, indices: Sequence[int]) -> list[int]:
        """For each item, when it is due and its index, in one integer that sorts by both."""
        import numpy as np

        positions = np.array(indices, dtype=np.int64)
        u = seeds.fractions(self._key, positions)
        cube = u * u * u
        # Close to the exponential delay of a classic buffer, with the same mean, but bounded by MAX_AGE. A logarithm
        # would not give the same bits on every platform; sums and products do.
        delay = (1.25 * u + 2.7 * (cube * cube)) * self.scale
        # The items that fill the buffer start level, so an input that fits in it is permuted uniformly.
        due = ((np.maximum(positions, self.scale) + delay) * 2.0**20).tolist()
        return [int(time) << _INDEX_BITS | index for time, index in zip(due, indices, strict=True)]

    def items(self) -> Iterator[Any]:
        backlog = self._backlog
        held, pull, release = backlog.held, backlog.pull, backlog.release
        while not backlog.full and pull() is not None:
            pass
        while held:
            if not self.scale or not (backlog.ended or self.scale // 2 <= len(held) <= self.scale * 2):
                self.scale = len(held)
            heap = self._tickets(list(held))
            heapify(heap)
            coming = chain.from_iterable(self._tickets(range(at, at + _BLOCK)) for at in count(backlog.read, _BLOCK))
            fewest, most, max_age = self.scale // 2, self.scale * 2, MAX_AGE * self.scale
            oldest = 0
            while held and (fewest <= len(held) <= most or backlog.ended):
                if backlog.read - oldest >= max_age and backlog.read - (oldest := backlog.oldest) >= max_age:
                    index = oldest
                else:
                    while (index := heappop(heap) & (2**_INDEX_BITS - 1)) not in held:
                        pass  # It has left by age.
                yield release(index)
                while not backlog.full and pull() is not None:
                    heappush(heap, next(coming))
