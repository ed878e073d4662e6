"""The positions that an indexed pipe reads. Shuffling, splitting, skipping and resuming it change only these."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

from feedline.core import seeds
from feedline.core.stage import WHOLE, Length, Share, Stage, Trait
from feedline.core.stream import Cursor, drain
from feedline.core.traces import Trace

if TYPE_CHECKING:
    from feedline.core.context import Context

_BLOCK = 2048


class Shift(NamedTuple):
    by: int


class Permutation(NamedTuple):
    size: int
    node: str
    seed: int | None
    fixed: bool = False
    """The same in every pass."""

    def key(self, ctx: Context) -> int:
        return seeds.key(self.seed, self.node) if self.fixed else ctx.key(self.node, seed=self.seed, whole=True)


class Within(NamedTuple):
    """Keeps the indices from `start` up to `stop`, and counts them from `start`."""

    start: int
    stop: int


@dataclass(frozen=True, eq=False, repr=False)
class Indices(Stage):
    """`range(size)`, or one lane's part of it, sent through `moves`, and then looked up in `table` if there is one."""

    size: int
    moves: tuple[Shift | Permutation | Within, ...] = ()
    dealt: bool = False
    table: Sequence[Any] | None = None

    name = "items"

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS | Trait.PORTABLE.when(self.table is None or isinstance(self.table, range))

    def then(self, move: Shift | Permutation | Within) -> Indices:
        return replace(self, moves=(*self.moves, move))

    @property
    def label(self) -> str:
        return "items(indices)" if self.table is None else f"items({type(self.table).__name__})"

    @property
    def dense(self) -> bool:
        return not any(isinstance(move, Within) for move in self.moves)

    def length(self, share: Share) -> Length:
        return (share if self.dealt else WHOLE).of(self.size) if self.dense else None

    def open(self, ctx: Context, mark: Any) -> Cursor:
        walk = _Walk(self, ctx, 0 if mark is None else int(mark))
        return Cursor(chain.from_iterable(walk.blocks()), walk.mark, walk.skip, walk.trace)


class _Walk:
    """Goes through a lane's steps a block at a time, so that each item costs only a built-in iterator's time."""

    def __init__(self, stage: Indices, ctx: Context, step: int) -> None:
        self._stage = stage
        lane, lanes = ctx.share if stage.dealt else WHOLE
        self._positions = range(lane, stage.size, lanes)
        self._keys = {move: move.key(ctx) for move in stage.moves if isinstance(move, Permutation)}
        self._next_step = step
        self._steps: Sequence[int] = ()
        self._indices: Sequence[int] = ()
        self._left: Iterator[int] = iter(())
        self._remaining: Callable[[], int] = lambda: 0
        self._start = step

    def blocks(self) -> Iterator[Iterator[Any]]:
        while self._remaining() or self._load():
            table = self._stage.table
            yield self._left if table is None or isinstance(table, range) else map(table.__getitem__, self._left)

    def _load(self) -> bool:
        while self._next_step < len(self._positions):
            start, stop = self._next_step, min(self._next_step + _BLOCK, len(self._positions))
            steps, indices = self._move(range(start, stop))
            self._next_step = stop
            if indices:
                self._start, self._steps, self._indices = start, steps, indices
                self._left = iter(self._values(indices))
                self._remaining = self._left.__length_hint__  # type: ignore[attr-defined]
                return True
        return False

    def _values(self, indices: Sequence[int]) -> Sequence[int]:
        table = self._stage.table
        if not isinstance(table, range):
            return indices
        if isinstance(indices, range):
            return table[indices.start : indices.stop : indices.step]
        return [table[index] for index in indices]

    def _move(self, steps: range) -> tuple[Sequence[int], Sequence[int]]:
        positions = self._positions[steps.start : steps.stop]
        shifts = [move.by for move in self._stage.moves if isinstance(move, Shift)]
        if len(shifts) == len(self._stage.moves):
            return steps, range(positions.start + sum(shifts), positions.stop + sum(shifts), positions.step)

        import numpy as np

        kept = np.arange(steps.start, steps.stop, dtype=np.int64)
        indices = np.arange(len(positions), dtype=np.int64) * positions.step + positions.start
        for move in self._stage.moves:
            if isinstance(move, Shift):
                indices = indices + move.by
            elif isinstance(move, Permutation):
                indices = seeds.permute(self._keys[move], move.size, indices)
            else:
                inside = (move.start <= indices) & (indices < move.stop)
                kept, indices = kept[inside], indices[inside] - move.start
        return steps if len(kept) == len(steps) else kept.tolist(), indices.tolist()

    def mark(self) -> int:
        taken = len(self._steps) - self._remaining()
        return self._steps[taken - 1] + 1 if taken else self._start

    def trace(self) -> Trace:
        try:
            return self._indices[-1 - self._remaining()], None
        except IndexError:  # Nothing has been taken yet.
            return -1, None

    def skip(self, n: int) -> int:
        done = drain(self._left, n)
        if done < n and self._stage.dense:
            # The jump stops one short, so that the last index passed over is in a block and has a trace.
            jump = max(0, min(n - done, len(self._positions) - self._next_step) - 1)
            self._next_step += jump
            done += jump
        while done < n and self._load():
            done += drain(self._left, n - done)
        return done
