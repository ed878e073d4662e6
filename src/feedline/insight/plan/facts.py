"""What `explain` and the graph say of each stage."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from feedline.core.buffers import BufferSpec
from feedline.core.stage import ENDLESS, WHOLE, Length, Share, Stage, rewrite, transparent, walk
from feedline.insight.plan.outline import Outline, Row
from feedline.insight.text import counted, size
from feedline.io.reading.stage import Read
from feedline.run.lanes.equal_steps import EqualSteps
from feedline.run.lanes.round_robin import LaneRoundRobin
from feedline.run.lanes.split import Split
from feedline.run.ranks.fullsync import FullSync
from feedline.stages.sharding import ShardingFilter
from feedline.stages.sources import Streamed
from feedline.workers.placement import Coroutines, Placement, Processes, Threads

REREADS = "RE-READS from the start"


class Facts(NamedTuple):
    row: Row
    length: str
    buffer: str
    place: str
    lanes: str
    resumes: str


class _WatchedSplit(Split):
    """Splits the plan as the loader does, and notes what happens to each stage."""

    def __init__(self, lanes: int) -> None:
        super().__init__(lanes)
        self.parts: dict[Stage, Stage] = {}
        self.dealt: set[Stage] = set()

    def __call__(self, stage: Stage) -> Stage:
        self.parts[stage] = part = self(stage.source) if isinstance(stage, FullSync) else super().__call__(stage)
        return part

    def after(self, stage: Stage) -> Stage:
        self.dealt.add(stage)
        self.parts[stage] = part = super().after(stage)
        return part

    def role(self, row: Row) -> str:
        if row.added:
            return ""
        if not any(stage in self.parts for stage in row.stages):
            return "by index" if any(row.last in walk(top) for top in self.dealt if top.indexed) else "all data"
        if any(stage in self.dealt for stage in row.stages):
            return "SPLIT by index" if row.last.indexed else "SPLIT after"
        if not any(source.last in self.parts for source in row.inputs):
            return "SPLIT by file" if isinstance(row.last, Read) else "SPLIT within"
        return "own part"


def describe(outline: Outline, *, may_read: bool = True) -> list[Facts]:
    """The facts of each row. Without `may_read`, a length that has to be added up by a `len_fn` is left open."""
    layout = outline.layout
    own = layout.own_lanes
    split = _WatchedSplit(layout.lanes)
    if layout.lanes > 1:
        split(outline.result.last)

    def length(row: Row) -> str:
        if not may_read and any(getattr(stage, "total", None) for stage in walk(row.last)):
            return "unknown"
        stage = row.last
        if row.added:
            return _length(
                rewrite(stage, keeping_all).length(WHOLE) if stage.name != EqualSteps.name else stage.length(WHOLE)
            )
        if stage not in split.parts:
            return _length(stage.length(WHOLE))
        lengths = [split.parts[stage].length(Share(lane, layout.lanes)) for lane in own]
        here = None if None in lengths else sum(part or 0 for part in lengths)
        whole = stage.length(WHOLE) if layout.world_size > 1 and here not in (None, ENDLESS) else None
        return _length(here) + ("" if whole is None else f" of {_length(whole)}")

    return [
        Facts(
            row,
            length(row),
            "" if _needs_no_agreement(row.last) else _buffer(row.buffer, 1 if row.added else len(own)),
            place(row),
            split.role(row) if layout.lanes > 1 else "",
            _resumes(row),
        )
        for row in outline.rows
    ]


def keeping_all(stage: Stage) -> Stage:
    """For `rewrite`: the plan of a rank that gives all that its lanes hold, and so needs no word with other ranks."""
    if isinstance(stage, EqualSteps | FullSync):
        return stage.source
    return replace(stage, keep=True) if isinstance(stage, LaneRoundRobin) else stage


def _needs_no_agreement(stage: Stage) -> bool:
    """Whether this ends an epoch without asking other ranks, so that its buffer is not used."""
    return isinstance(stage, EqualSteps) and (stage.round_robin.world_size == 1 or stage.extremes() is not None)


def _length(length: Length) -> str:
    return "unknown" if length is None else "endless" if length == ENDLESS else f"{int(length):,}"


def _buffer(spec: BufferSpec | None, lanes: int) -> str:
    if spec is None:
        return ""

    def limit(times: int) -> str:
        items = [f"{spec.buffer_size * times:,}"] if spec.buffer_size else []
        return " or ".join(items + ([size(spec.max_bytes * times)] if spec.max_bytes else []))

    return "no limit" if not limit(1) else limit(1) if lanes == 1 else f"{limit(1)} x {lanes} lanes = {limit(lanes)}"


def place(row: Row, workers: int | None = None) -> str:
    """Where a row's work is done. `workers` is the size of its pool, once there is one."""
    if row.host is not None:
        return f"lanes on {pool_name(row.host.hosts)}"
    here = "caller" if row.thread is None else "prefetch thread"
    if row.pool is not None:
        return pool_name(row.pool, workers) + f" if large, else {here}" * row.pool_if_large
    return here


def lanes_for_all_workers(outline: Outline) -> int | None:
    """The lanes that would give each of the loader's workers one to run, if there are fewer now."""
    hosted = next((row.host for row in outline.rows if row.host), None)
    if hosted is None or len(outline.layout.own_lanes) >= hosted.workers:
        return None
    return hosted.workers * outline.layout.world_size


def pool_name(placement: Placement, workers: int | None = None) -> str:
    spec = placement.spec
    kinds = {Processes: "process", Threads: "thread", Coroutines: "coroutine"}
    noun = next((name for kind, name in kinds.items() if isinstance(spec, kind)), None)
    if noun is None:
        return "threads" if type(spec).__name__.startswith("_") else type(spec).__name__
    given = getattr(spec, "size", None)
    workers = workers or (given if isinstance(given, int) else 0)
    return counted(workers, noun).removeprefix("0 ") + (" (auto)" if given == "auto" else "")


def _resumes(row: Row) -> str:
    stage = row.last
    if row.rereads:
        return REREADS
    if stage.indexed:
        return "by index"
    if isinstance(stage, Streamed):
        return "by its state_dict"
    if isinstance(stage, Read):
        return "by file and offset"
    if transparent(stage) or isinstance(stage, ShardingFilter):
        return "with its input"
    if row.buffer is not None:
        return "stores its buffer" if getattr(stage, "checkpoint", None) == "items" else "refills its buffer"
    return "by position"
