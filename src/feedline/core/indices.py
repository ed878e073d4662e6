"""The positions that an indexed pipe reads. Shuffling, splitting, skipping and resuming it change only these."""

from __future__ import annotations

from array import array
from bisect import bisect_right
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, compress, repeat
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias

from feedline.core import seeds
from feedline.core.lineage import Lineage
from feedline.core.origins import UNKNOWN, MadeOf
from feedline.core.stage import WHOLE, Length, Share, Stage, Trait
from feedline.core.stream import Cursor, drain
from feedline.core.traces import Trace, Traces

if TYPE_CHECKING:
    from feedline.core.context import Context

_FIRST = itemgetter(0)
_BLOCK = 2048
_FIRST_BLOCK = 512
"""A mix of many sources may want only a few items of each. To shuffle still fewer would take no less time."""
_RECALLED_BLOCKS = 32


Mover: TypeAlias = "Callable[[seeds.Integers], seeds.Integers]"


class Reordering(Protocol):
    """A move that gives each index another, and no two the same. It has to be hashable."""

    def bind(self, ctx: Context) -> Mover: ...


class Shift(NamedTuple):
    by: int


class Permutation(NamedTuple):
    size: int
    node: str
    seed: int | None
    fixed: bool = False
    """The same in every pass, and for every seed of a loader."""

    def bind(self, ctx: Context) -> Mover:
        key = seeds.key(self.seed, self.node) if self.fixed else ctx.key(self.node, seed=self.seed, whole=True)
        return partial(seeds.permute, key, self.size)


class Within(NamedTuple):
    """Keeps the indices from `start` up to `stop`, and counts them from `start`."""

    start: int
    stop: int


@dataclass(frozen=True, eq=False, repr=False)
class Indices(Stage):
    """`range(size)`, or one lane's part of it, sent through `moves`, and then looked up in `table` if there is one."""

    size: int
    moves: tuple[Shift | Within | Reordering, ...] = ()
    dealt: bool = False
    table: Sequence[Any] | None = None
    fixed_table: bool = False
    """The table never changes, and is worth a copy in a worker."""
    records: Callable[[int], Any] | None = None
    """Where a later map looks the indices up, its function, for `Origin`. Its method `place(index)`, if it has one,
    gives the record's file and its number there."""

    name = "items"

    @property
    def traits(self) -> Trait:
        portable = self.fixed_table or self.table is None or isinstance(self.table, range)
        return Trait.KEEPS_NUMBERS | Trait.PORTABLE.when(portable)

    def then(self, move: Shift | Within | Reordering) -> Indices:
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
        if mark is not None and int(mark) < 0:
            raise ValueError(f"its index is {mark}")
        walk = _Walk(self, ctx, 0 if mark is None else int(mark))
        return Cursor(chain.from_iterable(walk.blocks()), walk.mark, walk.skip, walk.trace, walk)


class _Table:
    """The records of an indexed source, by their index in it."""

    def __init__(self, stage: Indices) -> None:
        self._stage = stage

    def _place(self, key: int) -> tuple[str, int] | None:
        place: Callable[[int], tuple[str, int]] | None = getattr(self._stage.records, "place", None)
        return None if place is None else place(key)

    def path(self, key: int) -> str | None:
        return (self._place(key) or (None, key))[0]

    def index(self, key: int) -> int:
        return (self._place(key) or (None, key))[1]

    def place(self, key: int) -> str | None:
        return None if (place := self._place(key)) is None else "{}, record {:,}".format(*place)

    def read(self, key: int) -> Any:
        table, records = self._stage.table, self._stage.records
        assert table is not None or records is not None
        return records(key) if table is None else table[key]  # type: ignore[misc]


class _ByIndex:
    """What the indices in traces stand for."""

    def __init__(self, stage: Indices) -> None:
        self._table = None if stage.table is None and stage.records is None else _Table(stage)

    def made_of(self, indices: Sequence[int]) -> list[MadeOf]:
        table = self._table
        return [UNKNOWN] * len(indices) if table is None else [(table, index) for index in indices]

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels in traces, where it must not take the data along."""
        return type(None), ()


class _Walk(Lineage):
    """Goes through a lane's steps a block at a time, so that each item costs only a built-in iterator's time.

    It is its own lineage. Output `k` is step `k`, whose index can be worked out, unless a `Within` leaves steps out.
    Then it keeps the blocks that may be asked about.
    """

    logs = True

    def __init__(self, stage: Indices, ctx: Context, step: int) -> None:
        super().__init__()
        self._stage, self._table = stage, _ByIndex(stage)
        self.recalls = stage.dense
        self._kept: list[tuple[int, Sequence[int]]] = []
        """The first output and the indices of each block."""
        self._recalled: dict[int, Sequence[int]] = {}
        """The indices in the blocks of steps that were last asked about."""
        lane, lanes = ctx.share if stage.dealt else WHOLE
        self._positions = range(lane, stage.size, lanes)
        self._movers = {move: move.bind(ctx) for move in stage.moves if not isinstance(move, Shift | Within)}
        self._next_step, self._block = step, _FIRST_BLOCK
        self._steps: Sequence[int] = ()
        self._indices: Sequence[int] = ()
        self._left: Iterator[int] = iter(())
        self._remaining: Callable[[], int] = lambda: 0
        self._start = step
        self._loaded: tuple[int, Sequence[int]] = self._start, self._indices
        """The two together, for another thread to read."""

    def begin(self, count: Callable[[], int]) -> None:
        super().begin(count)
        self._kept = [(count(), ())]

    def blocks(self) -> Iterator[Iterator[Any]]:
        while self._remaining() or self._load():
            table = self._stage.table
            yield self._left if table is None or isinstance(table, range) else map(table.__getitem__, self._left)

    def _load(self) -> bool:
        while self._next_step < len(self._positions):
            start, stop = self._next_step, min(self._next_step + self._block, len(self._positions))
            steps, indices = self._move(range(start, stop))
            self._next_step, self._block = stop, min(4 * self._block, _BLOCK)
            if indices:
                self._start, self._steps, self._indices = start, steps, indices
                self._loaded = start, indices
                if not self.recalls:
                    self._keep(indices)
                self._left = counted = iter(self._values(indices))
                if not hasattr(counted, "__length_hint__"):
                    self._left = compress(self._left, counted := repeat(True, len(indices)))
                self._remaining = counted.__length_hint__
                return True
        return False

    def _keep(self, indices: Sequence[int]) -> None:
        first, last = self._kept[-1]
        needed = max(0, bisect_right(self._kept, self.wanted(), key=_FIRST) - 1)
        self._kept = [*self._kept[needed:], (first + len(last), indices)]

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
            elif isinstance(move, Within):
                inside = (move.start <= indices) & (indices < move.stop)
                kept, indices = kept[inside], indices[inside] - move.start
            else:
                indices = self._movers[move](indices)
        # With many sources, an object for each index would have left the processor's cache before its turn.
        return steps if len(kept) == len(steps) else kept.tolist(), array("q", indices.astype("q").tobytes())

    def mark(self) -> int:
        taken = len(self._steps) - self._remaining()
        return self._steps[taken - 1] + 1 if taken else self._start

    def trace(self) -> Trace:
        try:
            return self._indices[-1 - self._remaining()], None, self._table
        except IndexError:  # Nothing has been taken yet.
            return -1, None, None

    def traces(self, start: int, stop: int) -> Traces:
        loaded, indices = self._loaded
        if loaded <= start and stop <= loaded + len(indices):
            return Traces(indices[start - loaded : stop - loaded], (), self._table)
        return Traces(self._move(range(start, stop))[1], (), self._table)

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        if self.recalls:
            return self._table.made_of([*map(self._index_of, outputs)])
        kept, found = self._kept, list[MadeOf]()
        for output in outputs:
            first, indices = kept[max(0, bisect_right(kept, output, key=_FIRST) - 1)]
            known = 0 <= output - first < len(indices)
            found += self._table.made_of([indices[output - first]]) if known else [UNKNOWN]
        return found

    def _index_of(self, output: int) -> int:
        block, at = divmod(output, _BLOCK)
        if (indices := self._recalled.get(block)) is None:
            if len(self._recalled) > _RECALLED_BLOCKS:
                self._recalled = {}
            stop = min((block + 1) * _BLOCK, len(self._positions))
            indices = self._recalled[block] = self._move(range(block * _BLOCK, stop))[1]
        return indices[at]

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
