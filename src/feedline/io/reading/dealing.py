"""Dealing files to lanes so that all get the same amount, and few files are divided."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

_TOLERANCE = 0.01


class Part(NamedTuple):
    """The stretch from `start / whole` to `stop / whole` of the file with the index `file`."""

    file: int
    start: int = 0
    stop: int = 1
    whole: int = 1

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.whole


class Dealing:
    """Which lane reads what, of files with the given weights. Saved states depend on every detail of the result.

    Files are dealt in turn. If that leaves a lane more than 1% short, each lane keeps only its due, and the surpluses,
    laid end to end, fill up the others. The work grows with the number of files, and not with the number of lanes.

    >>> Dealing([10, 10, 10], lanes=2).parts(1)
    [Part(file=1, start=0, stop=10, whole=10), Part(file=2, start=5, stop=10, whole=10)]
    """

    def __init__(self, weights: Sequence[int], lanes: int) -> None:
        self._weights, self._lanes, self._total = weights, lanes, sum(weights)
        loads = [sum(weights[lane::lanes]) for lane in range(min(lanes, len(weights)))]
        self._even = len(loads) == lanes and min(loads) >= (1 - _TOLERANCE) * self._total / lanes
        overloaded = [] if self._even else [lane for lane, load in enumerate(loads) if load > self._due(lane)]
        self._surplus = [
            Part(file, kept, whole, whole)
            for lane in overloaded
            for file, _, kept, whole in self._kept(lane)
            if kept < whole
        ]
        self._surplus_ends = list(accumulate(part.stop - part.start for part in self._surplus))
        self._kept_before = list(accumulate((min(load, self._due(n)) for n, load in enumerate(loads)), initial=0))

    def parts(self, lane: int) -> list[Part]:
        weights = self._weights
        if self._even:
            return [Part(file, 0, weights[file], weights[file]) for file in range(lane, len(weights), self._lanes)]
        parts = [part for part in self._kept(lane) if part.stop or not part.whole]
        first, last = self._lacking_before(lane), self._lacking_before(lane + 1)
        index = bisect_right(self._surplus_ends, first)
        while first < last:
            part, end = self._surplus[index], self._surplus_ends[index]
            parts.append(part._replace(start=part.stop - (end - first), stop=part.stop - max(0, end - last)))
            first, index = end, index + 1
        return parts

    def _kept(self, lane: int) -> list[Part]:
        """The beginning of each file that falls to a lane in turn, as far as the lane's due reaches."""
        room, parts = self._due(lane), []
        for file in range(lane, len(self._weights), self._lanes):
            kept = min(room, self._weights[file])
            room -= kept
            parts.append(Part(file, 0, kept, self._weights[file]))
        return parts

    def _due_before(self, lane: int) -> int:
        return lane * (self._total // self._lanes) + min(lane, self._total % self._lanes)

    def _due(self, lane: int) -> int:
        return self._total // self._lanes + (lane < self._total % self._lanes)

    def _lacking_before(self, lane: int) -> int:
        """How much of the surplus the lanes before this one take."""
        return self._due_before(lane) - self._kept_before[min(lane, len(self._kept_before) - 1)]
