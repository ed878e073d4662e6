"""The log of which source each item of a mix came from. Marks, counts and origins are all worked out from it."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from feedline.core.lineage import NOWHERE, Lineage, from_inputs
from feedline.core.origins import MadeOf, Named
from feedline.core.stream import Stream


class DrawLog:
    """The source and the size of each item of a stretch of a mix, the totals before it, and a link to the next stretch.

    A mark only points into the log, so taking one costs the same with any number of sources.
    """

    __slots__ = ("following", "items_before", "size_before", "sizes", "sources", "start")

    def __init__(self, items_before: Any, size_before: Any) -> None:
        self.items_before, self.size_before = items_before, size_before
        self.start = int(items_before.sum())
        self.sources: list[int] = []
        self.sizes: list[float] = []
        """Stays empty where the mix counts items."""
        self.following: DrawLog | None = None

    def stretches(self) -> Iterator[DrawLog]:
        log: DrawLog | None = self
        while log is not None:
            yield log
            log = log.following

    def totals(self, n: int) -> tuple[Any, Any]:
        """Arrays of each source's items and size, up to `n` items after the start of this stretch."""
        import numpy as np

        for log in self.stretches():
            if n <= len(log.sources) or log.following is None:
                break
            n -= len(log.sources)
        sources = np.array(log.sources[:n], dtype=np.intp)
        items, size = log.items_before + np.bincount(sources, minlength=len(log.items_before)), log.size_before.copy()
        np.add.at(size, sources, log.sizes[: len(sources)] or 1.0)
        return items, size

    def items_of(self, source: int, n: int) -> int:
        """How many items a source had given `n` items into this stretch."""
        return int(self.items_before[source]) + self.sources[:n].count(source)

    def turn_over(self) -> DrawLog:
        self.following = DrawLog(*self.totals(len(self.sources)))
        return self.following

    def __reduce__(self) -> tuple[Any, ...]:
        # As one stretch, since pickle would recurse along the links.
        sources = [source for log in self.stretches() for source in log.sources]
        sizes = [size for log in self.stretches() for size in log.sizes]
        return DrawLog, (self.items_before, self.size_before), (None, {"sources": sources, "sizes": sizes})


class DrawLineage(Lineage):
    """Reads the origins off the log, so that they add nothing to the work for each item."""

    logs = True

    def __init__(self, log: DrawLog, names: Sequence[str]) -> None:
        super().__init__()
        self._first, self._names = log, names
        self._offset = 0
        """From the number of an output to its place in the log, which differ after a state that had no counts."""
        self._passes: list[list[tuple[int, Lineage]]] = [[] for _ in names]
        """For each source, the streams that may be asked about, with the items that it gave before each."""
        self._source_of: dict[Lineage, tuple[int, int]] = {}
        self._reopened: set[int] = set()

    def begin(self, count: Callable[[], int]) -> None:
        super().begin(count)
        self._offset = self._first.start - count()

    def opened(self, source: int, earlier: int, stream: Stream) -> None:
        if self._passes[source]:
            self._reopened.add(source)
        self._passes[source].append((earlier, self.reads(stream)))
        self._source_of[stream.lineage] = source, earlier

    def _find(self, output: int) -> tuple[DrawLog, int]:
        for log in self._first.stretches():
            if (at := output + self._offset - log.start) < len(log.sources):
                break
        return log, at

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        drawn = [*map(self._drawn_for, outputs)]
        found = zip(drawn, from_inputs([item for _, item in drawn]), strict=True)
        return [item if name is None else Named(name, item) for (name, _), item in found]

    def _drawn_for(self, output: int) -> tuple[str | None, tuple[Lineage, int]]:
        """The name of an output's source, the stream of the source's pass, and the item's number in that."""
        log, at = self._find(output)
        if 0 <= at < len(log.sources):
            number = log.items_of(source := log.sources[at], at)
            for earlier, lineage in reversed(self._passes[source]):
                if earlier <= number:
                    return self._names[source], (lineage, number - earlier)
        return None, (NOWHERE, 0)

    def needs(self, source: Lineage) -> int:
        if (known := self._source_of.get(source)) is None:
            return sys.maxsize
        log, at = self._find(self.wanted())
        return max(0, log.items_of(known[0], max(0, at)) - known[1])

    def cut(self) -> None:
        """Let go of the stretches, and of the closed streams, that nobody will ask about."""
        self._first, _ = self._find(self.wanted())
        for source in list(self._reopened):
            passes, needed = self._passes[source], self._first.items_of(source, 0)
            spent = sum(earlier <= needed for earlier, _ in passes[1:])
            for _, lineage in passes[:spent]:
                del self._source_of[lineage]
            self._passes[source] = passes[spent:]
            if spent + 1 == len(passes):
                self._reopened.discard(source)
