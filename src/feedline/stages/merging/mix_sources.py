"""The open inputs of a mix, and their part of its mark."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from time import perf_counter
from typing import Any, Literal, NamedTuple, TypeAlias

from feedline.core.context import Context
from feedline.core.marks import Position
from feedline.core.stage import WHOLE, Stage
from feedline.core.stream import Stream
from feedline.core.traces import RunningChecksum
from feedline.stages.cycle import Cycle
from feedline.stages.merging.counts import Counts, EndedPasses
from feedline.stages.merging.draw_log import DrawLineage, DrawLog
from feedline.stages.merging.inputs import shifted

Positions: TypeAlias = Literal["now and then", "moved", "all"]
"""Which sources are asked for their position at a mark."""

_STRETCH = 512
_SECONDS_PER_POSITION = 300e-6
"""The work between two positions of a source. It drowns their cost, and is all that a restore has to do again."""


class SourceSpec(NamedTuple):
    name: str
    stage: Stage
    offset: int
    """By how many lanes its records are shifted."""
    length: int | None
    """The items in one pass, in all lanes together."""


class MixSource:
    __slots__ = ("earlier", "index", "items", "name", "passes", "stream")

    items: Iterator[Any]

    def __init__(self, index: int, name: str, passes: int, earlier: int) -> None:
        self.index, self.name = index, name
        self.stream: Stream | None = None
        self.passes = passes
        """The number of times that it has come to its end."""
        self.earlier = earlier
        """The items that it gave before `stream` began."""


class _Anchor(NamedTuple):
    """Where a source stood a short while ago. The log says how many items it has given since."""

    passes: int
    position: Position | None
    earlier: int


class _Reading(NamedTuple):
    """What all the marks of one open mix share."""

    names: Sequence[str]
    scope: str
    """The names of the enclosing mixes' sources, such as `web/`."""
    lengths: Sequence[int | None]
    measured: dict[int, float]
    """For a source with no known length, the items of this lane's first pass, once that is over."""
    lanes: int
    journal: str
    passes: list[int]

    def counts(self, items: list[int], sizes: list[float], anchors: Sequence[_Anchor]) -> Counts:
        counts: Counts = {}
        for index, (name, given, size) in enumerate(zip(self.names, items, sizes, strict=True)):
            measured, passes = self.measured.get(index), 0.0
            if length := self.lengths[index]:
                passes = given / length
            elif measured is not None and (given > measured or anchors[index].passes):
                passes = (given / measured if measured else 1) / self.lanes
            counts[self.scope + name] = {
                "items": given,
                "size": int(size) if size.is_integer() else size,
                "passes": passes,
            }
        return counts


class SourcesMark(NamedTuple):
    """Costs the same to take with any number of sources, and is spelled out only when it is saved."""

    reading: _Reading
    anchors: Sequence[_Anchor]
    log: DrawLog
    logged: int
    since: Any
    checksum: int | None

    def spelled_out(self, skip: int) -> dict[str, Any]:
        reading = self.reading
        items, sizes = (totals.tolist() for totals in self.log.totals(self.logged))
        sources = {}
        for index, (name, (passes, position, earlier)) in enumerate(zip(reading.names, self.anchors, strict=True)):
            at = position and position.at(items[index] - earlier)
            sources[name] = {"passes": passes, "input": at, "items": items[index], "size": sizes[index]}
            if index in reading.measured:
                sources[name]["length"] = reading.measured[index]
        if skip:
            items, sizes = (totals.tolist() for totals in self.log.totals(self.logged + skip))
        counts = reading.counts(items, sizes, self.anchors)
        tally = {"journal": reading.journal, "passes": reading.passes, "since": self.since, "counts": counts}
        return {"sources": sources, "tally": tally} | ({} if self.checksum is None else {"sum": self.checksum})


class Sources:
    """`saved` has the marks of those sources that were there at the checkpoint.

    With `reopens`, a source starts again when it ends. With `borrows`, an endless source that ends, because it has no
    record for this lane, is read whole from then on. Every item goes through `watch`, with its source's name.
    `checksum` is given if the sources' items have checksums.
    """

    def __init__(
        self,
        ctx: Context,
        specs: Sequence[SourceSpec],
        saved: Mapping[str, Any],
        *,
        reopens: bool,
        borrows: bool,
        positions: Positions,
        watch: Callable[[str, Any], Any] | None,
        checksum: RunningChecksum | None,
    ) -> None:
        import numpy as np

        self._ctx, self._specs, self._reopens, self._positions, self._watch = ctx, specs, reopens, positions, watch
        self.checksum = checksum
        self._borrows = borrows and ctx.share != WHOLE and positions != "all"
        self._ended = EndedPasses(ctx)
        names, lengths = [spec.name for spec in specs], [spec.length for spec in specs]
        scope = "".join(ctx.stage.node.rpartition("/")[:2])
        self._reading = _Reading(names, scope, lengths, {}, ctx.share.lanes, self._ended.name, list(ctx.passes))
        self.all: list[MixSource] = []
        items, sizes = np.zeros(len(specs), np.int64), np.zeros(len(specs))
        for index, spec in enumerate(specs):
            mark = saved.get(spec.name, {"passes": 0, "input": None})
            count = int(mark["input"]["count"]) if mark["input"] else 0
            items[index] = given = int(mark.get("items", count))  # Older states have no counts.
            sizes[index] = float(mark.get("size", given))
            if "length" in mark:
                self._reading.measured[index] = mark["length"] + 0
            self.all.append(MixSource(index, spec.name, int(mark["passes"]), given - count))
        self.log = DrawLog(items, sizes)
        """The sampler appends to it."""
        self.lineage = DrawLineage(self.log, names)
        for source in self.all:
            if source.name not in saved or saved[source.name]["input"]:
                self._open(source, saved[source.name]["input"] if source.name in saved else None)
        self.open = np.array([source.stream is not None for source in self.all])
        self.in_first_pass = np.array([not source.passes for source in self.all])
        self._anchors = [_Anchor(0, None, 0)] * len(specs)
        self._moved = set(range(len(specs)))
        """The sources whose anchors are behind, apart from those in the log from `_seen` on."""
        self._seen = 0
        self._anchors_due = 0.0

    def _open(self, source: MixSource, position: Any) -> None:
        ctx, spec = self._ctx, self._specs[source.index]
        stage, share = spec.stage, shifted(ctx.share, spec.offset)
        passes = (*ctx.passes, source.passes) if self._reopens else None
        if borrowed := self._borrows and source.passes > 0:
            # The passes key the source's shuffles, which must differ among the lanes that read it whole.
            share, passes = WHOLE, (*ctx.passes, 1 + share.lane)
        if spec.length is None and isinstance(stage, Cycle):
            stage = replace(stage, on_pass_end=partial(self._measure, source.index, ctx.share.lanes if borrowed else 1))
        source.stream = stream = ctx.open(stage, position, share=share, passes=passes)
        self.lineage.opened(source.index, source.earlier, stream)
        source.items = stream.items if self._watch is None else map(partial(self._watch, source.name), stream.items)
        if self.checksum is not None:
            source.items = map(partial(self.checksum.add, stream), source.items)

    def skip_one(self, source: MixSource) -> bool:
        """Pass over a source's next item, and return whether it had one."""
        if (stream := source.stream) is None:
            return False
        return bool(stream.skip(1) if self.checksum is None else self.checksum.skip(stream, 1))

    def _measure(self, index: int, lanes: int, count: int) -> None:
        """Note the length of the first pass that had items, which were those of so many `lanes`."""
        if not self._reading.measured.get(index):
            self._reading.measured[index] = count if lanes == 1 else count / lanes

    @property
    def given(self) -> int:
        """The items of all sources so far."""
        return self.log.start + len(self.log.sources)

    def end_pass(self, source: MixSource) -> None:
        stream, source.stream = source.stream, None
        assert stream is not None
        count = stream.count()
        source.passes, source.earlier = source.passes + 1, source.earlier + count
        if self._specs[source.index].length is None:
            self._reading.measured.setdefault(source.index, count)
        stream.close()
        if (self._reopens and count) or (self._borrows and source.passes == 1):
            self._open(source, None)
        self.open[source.index], self.in_first_pass[source.index] = source.stream is not None, False
        self._moved.add(source.index)
        self._anchors_due = 0.0

    def trim_log(self) -> None:
        """Start a new stretch if this one is long, so that the memory of old ones can be freed."""
        if len(logged := self.log.sources) >= _STRETCH:
            self._moved.update(logged[self._seen :])
            self._seen, self.log = 0, self.log.turn_over()
            self.lineage.cut()

    def record_end(self) -> None:
        self._ended.record(self.mark().spelled_out(0)["tally"]["counts"])

    def mark(self) -> SourcesMark:
        if self._positions != "now and then" or self._ctx.run.marks_every_item or perf_counter() >= self._anchors_due:
            self._take_anchors()
        log, checksum = self.log, None if self.checksum is None else self.checksum.total
        return SourcesMark(self._reading, self._anchors, log, len(log.sources), self._ended.since, checksum)

    def _take_anchors(self) -> None:
        moved, logged = self._moved, self.log.sources
        moved.update(range(len(self.all)) if self._positions == "all" else logged[self._seen :])
        self._anchors = anchors = self._anchors.copy()
        for index in moved:
            source = self.all[index]
            position = None if source.stream is None else source.stream.position()
            anchors[index] = _Anchor(source.passes, position, source.earlier)
        self._anchors_due = perf_counter() + _SECONDS_PER_POSITION * len(self.all)
        self._moved, self._seen = set(), len(logged)
