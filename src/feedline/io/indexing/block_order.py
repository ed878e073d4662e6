"""A random order of records that keeps to a few blocks at a time, so that each block is read once.

The blocks are permuted and laid end to end. Each lane gets one stretch of that, so lanes share only the blocks at
their borders. A lane goes through its stretch in windows of some blocks, and permutes the records of each window.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from feedline.core import seeds

if TYPE_CHECKING:
    from feedline.core.context import Context


@dataclass(frozen=True, eq=False)
class BlockOrder:
    """A move of `Indices`."""

    sizes: seeds.Integers
    """The number of records in each block, none of them 0."""
    window: int
    node: str
    seed: int | None

    def bind(self, ctx: Context) -> Callable[[seeds.Integers], seeds.Integers]:
        return _Order(self.sizes, self.window, ctx.lanes, ctx.key(self.node, seed=self.seed, whole=True)).at


class _Order:
    def __init__(self, sizes: seeds.Integers, window: int, lanes: int, key: int) -> None:
        import numpy as np

        self._window, self._lanes, self._key = window, lanes, key
        order = seeds.permute(key, len(sizes), np.arange(len(sizes), dtype=np.int64))
        self._firsts = (np.cumsum(sizes) - sizes)[order]
        """The number of each block's first record, in the new order of the blocks."""
        self._starts = np.concatenate([[0], np.cumsum(sizes[order])])
        """Where each block starts when they are laid end to end, and last the number of records."""

    def at(self, positions: seeds.Integers) -> seeds.Integers:
        """The records at these positions of the global order, in which the lanes take turns."""
        import numpy as np

        steps, lanes = np.divmod(positions, self._lanes)
        places = np.empty_like(positions)
        for lane in np.unique(lanes).tolist():
            own = lanes == lane
            places[own] = self._places(lane, steps[own])
        blocks = np.searchsorted(self._starts, places, "right") - 1
        records: seeds.Integers = self._firsts[blocks] + places - self._starts[blocks]
        return records

    def _places(self, lane: int, steps: seeds.Integers) -> seeds.Integers:
        import numpy as np

        each, spare = divmod(int(self._starts[-1]), self._lanes)
        start, stop = (number * each + min(number, spare) for number in (lane, lane + 1))
        first = int(np.searchsorted(self._starts, start, "right")) - 1
        blocks = int(np.searchsorted(self._starts, stop, "left")) - first
        # Windows of nearly equal size, since a last window of one block would hardly be shuffled.
        count = -(-blocks // self._window)
        places = start + steps
        block_of = np.searchsorted(self._starts, places, "right") - 1 - first
        windows = ((block_of + 1) * count - 1) // blocks
        for window in np.unique(windows).tolist():
            low, high = (int(self._starts[first + number * blocks // count]) for number in (window, window + 1))
            low, high = max(low, start), min(high, stop)
            inside = windows == window
            places[inside] = low + seeds.permute(seeds.key(self._key, low), high - low, places[inside] - low)
        return places
