"""One row for each stage that the user wrote, and the way from a compiled stage back to its row."""

from __future__ import annotations

from dataclasses import dataclass, field, fields

from feedline.core.buffers import BufferSpec
from feedline.core.stage import Stage, Trait, function_name, walk
from feedline.run.compile import Compiled
from feedline.run.hosting.lane import HostedLane
from feedline.run.parallel.collating import LargeBatches
from feedline.run.parallel.fused_map import fused_maps
from feedline.stages.flatten import Flatten
from feedline.stages.grouping.pack import Pack
from feedline.stages.skipping import SkipErrors
from feedline.workers.placement import Placement


@dataclass(eq=False)
class Row:
    """One call of a `Pipe` method, which may have built several stages, or a stage that the loader adds."""

    number: int
    stages: list[Stage]
    inputs: list[Row]
    added: bool = False
    pool: Placement | None = None
    pool_if_large: bool = False
    """Only large batches go to `pool`."""
    host: HostedLane | None = None
    """Set for the rows that run with their lanes in workers. Those have no `pool`."""
    thread: Row | None = None
    """The stage whose background thread reads this one. With `None` the consumer's thread does."""
    takers: list[Row] = field(default_factory=list)

    @property
    def last(self) -> Stage:
        return self.stages[-1]

    @property
    def label(self) -> str:
        """The stage's label, with the names of the user's functions where it leaves them out."""
        stage = self.stages[0]
        if self.added and Trait.BACKGROUND in stage.traits:
            return "prefetch()"
        given = (getattr(stage, each.name) for each in fields(stage) if each.name.endswith(("_fn", "_key")))
        names = [function_name(fn) for fn in given if callable(fn) and not _is_default(fn)]
        head, bracket, rest = stage.label.partition("(")
        return head + bracket + "".join(f"{name}, " for name in names if bracket and name not in rest) + rest

    @property
    def made_at(self) -> str:
        return "(loader)" if self.added else self.stages[0].made_at

    @property
    def buffer(self) -> BufferSpec | None:
        holding = [stage for stage in self.stages if not (isinstance(stage, Pack) and stage.cuts)]
        values = (getattr(stage, each.name) for stage in holding for each in fields(stage))
        return next((value for value in values if isinstance(value, BufferSpec)), None)

    @property
    def only_waits(self) -> bool:
        """Whether the row's time may be spent waiting for another thread, so that only its CPU time counts."""
        if Trait.SHARED in self.last.traits:
            return len({branch.thread for branch in self.takers}) > 1
        return Trait.BACKGROUND in self.last.traits

    @property
    def rereads(self) -> bool:
        return any(Trait.REREADS in stage.traits for stage in self.stages)


class Outline:
    """The rows of a compiled plan, inputs first.

    Compiling copies, moves, fuses and replaces stages, but every copy and stand-in keeps the very string object that is
    the original's `made_at`. That tells stages apart even when they were made on one line.
    """

    def __init__(self, compiled: Compiled) -> None:
        self.layout = compiled.layout
        self.rows: list[Row] = []
        self._by_origin: dict[tuple[int, str | None], Row] = {}
        written: dict[Stage, Row] = {}
        for stage in walk(compiled.named):
            written[stage] = self._add(stage, [written[source] for source in stage.inputs])
        self.result = written[compiled.named]
        added, stage = [], compiled.root
        while self.row_of(stage) is None and len(stage.inputs) == 1:
            added.append(stage)
            (stage,) = stage.inputs
        for stage in reversed(added):
            self._add(stage, [self.rows[-1]]).added = True
        self._locate(compiled.root)

    def row_of(self, stage: Stage) -> Row | None:
        origin = id(stage.made_at)
        return self._by_origin.get((origin, stage.node)) or self._by_origin.get((origin, None))

    def _add(self, stage: Stage, inputs: list[Row]) -> Row:
        if inputs and _completes(stage, inputs[0]):
            row = inputs[0]
            row.stages.append(stage)
        else:
            row = Row(len(self.rows) + 1, [stage], inputs)
            self.rows.append(row)
            for source in inputs:
                source.takers.append(row)
        self._by_origin[id(stage.made_at), stage.node] = row
        self._by_origin.setdefault((id(stage.made_at), None), row)
        return row

    def _locate(self, root: Stage) -> None:
        for fused in fused_maps(root):
            for row in filter(None, map(self.row_of, fused.stages)):
                row.pool, row.pool_if_large = fused.placement, isinstance(fused, LargeBatches)
        for hosted in (stage for stage in walk(root) if isinstance(stage, HostedLane)):
            for stage in walk(hosted.source):
                for row in filter(None, map(self.row_of, (stage, *getattr(stage, "stages", ())))):
                    row.host, row.pool = hosted, None
        for row in reversed(self.rows):
            if row.takers:
                taker = row.takers[0]
                row.host = row.host or (taker.host if row.last.indexed else None)
                row.thread = taker if Trait.BACKGROUND in taker.last.traits else taker.thread


def _is_default(fn: object) -> bool:
    return fn is len or str(getattr(fn, "__module__", "")).startswith("feedline.")


def _completes(stage: Stage, row: Row) -> bool:
    """Whether a stage is the second half of the call that made `row`."""
    return isinstance(stage, SkipErrors) or (isinstance(stage, Flatten) and stage.label == row.label and _expands(row))


def _expands(row: Row) -> bool:
    return getattr(row.stages[0], "expands", False) and not isinstance(row.last, Flatten)
