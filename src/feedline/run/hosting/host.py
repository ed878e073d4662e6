"""What runs in a host: it opens lanes of a plan, and reads from each as the trainer asks."""

from __future__ import annotations

import contextlib
import logging
import warnings
from collections.abc import Callable, Iterator, MutableSequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain, repeat
from time import perf_counter
from typing import Any

from feedline.core.context import Context
from feedline.core.events import report
from feedline.core.marks import Position
from feedline.core.read_ahead import ReadAheadChunk
from feedline.core.run_state import Resources, RunState
from feedline.core.stage import Stage
from feedline.core.stream import Stream
from feedline.run.hosting.marks import MarkSender
from feedline.run.hosting.messages import Event, Opening, OriginsRequest, PackedOrigins, Piece, Reply, Request
from feedline.run.hosting.origins import pack_origins
from feedline.run.hosting.same_files import Samples, check_files
from feedline.run.own_items import OwnItems
from feedline.run.parallel.fused_map import fused_maps
from feedline.run.parallel.local import Supervision
from feedline.workers.failures import Caught
from feedline.workers.pool import UNTIMED


class _ForwardingRun(RunState):
    """Notes the changes to the journals and to the count of skips, so that the trainer can make them too."""

    events: list[Event]

    def record(self, lane: int, journal: str, entry: list[Any]) -> None:
        super().record(lane, journal, entry)
        self.events.append(("record", lane, journal, entry))

    def count_skip(self, message: str) -> None:
        self.skips += 1
        self.events.append(("skip", message))


_events: list[list[Event]] = []
"""Those of the lane that is being read."""


@dataclass(frozen=True)
class ForwardedHandler:
    """Stands in for the user's `on_error` function with this index, which stays in the trainer's process."""

    index: int

    def __call__(self, error: Exception) -> None:
        report(partial(_events[0].append, ("error", self.index, Caught(error))))


class _Lane:
    def __init__(self, plan: Stage, opening: Opening, resources: Resources, observer: Any) -> None:
        run = _ForwardingRun(opening.seed, opening.epoch, resources, opening.timeout, opening.journals)
        run.marks_every_item, run.observer = opening.marks_every_item, observer
        self.events = run.events = []
        self.ctx = Context(run, plan, opening.lane, opening.share, opening.passes, opening.lanes)
        self.ctx.readings = opening.readings
        self.opening = opening
        self.serial = 0
        self.marks = MarkSender()

    def restore(self) -> None:
        ctx, position = self.ctx, self.opening.position
        restores = ctx.postpone_restores()
        own = self.opening.own
        self.stream = ctx.open(ctx.stage if own is None else OwnItems(ctx.stage, own), position)
        with ctx.run.replay.under_way(position is not None):
            for restore in restores:
                restore()

    def take_events(self) -> list[Event]:
        taken, self.events[:] = self.events[:], []
        return taken

    def read(self, request: Request) -> Iterator[tuple[Piece, Position | None]]:
        deadline, room = perf_counter() + request.seconds, request.max_bytes
        # A mark's logs end where its reply does. So each reply starts with a mark, from which later items are counted.
        for size in chain([1], repeat(1 if self.stream.counts_in_mark else request.spacing)):
            chunk = ReadAheadChunk(self.stream, size, demanded=True, max_bytes=max(1, room))
            events = {0: self.take_events()} if self.events else {}
            for index in sorted(chunk.effects):
                chunk.reach(index)
                events.setdefault(index, []).extend(self.take_events())
            position = chunk.after or chunk.at_end
            if position is not None:
                self.ctx.run.trim_journals(position)
            count, skip = (position.count, position.skip) if position else (0, 0)
            error = None if chunk.error is None else Caught(chunk.error)
            yield Piece(chunk.items, chunk.traces, events, chunk.nbytes, count, skip, chunk.ended, error), position
            room -= chunk.nbytes
            if chunk.after is None or room <= 0 or perf_counter() >= deadline:
                return

    def origins(self, start: int, stop: int) -> PackedOrigins:
        first = 0 if self.opening.position is None else self.opening.position["count"]
        return pack_origins(self.ctx.stage, self.stream.lineage, range(max(first, start), stop))

    def standing(self) -> tuple[Piece, Position]:
        """A piece with no items, which says where the lane stands after a skip."""
        position, events = self.stream.position(), {0: self.take_events()}
        return Piece([], [self.stream.trace()], events, 0, position.count, position.skip), position


class Host:
    """A job's function. It answers a `Request` with a `Reply`, and an `OriginsRequest` with `PackedOrigins`."""

    def __init__(self, plan: Stage) -> None:
        self.plan = plan
        self._lanes: dict[int, _Lane] = {}
        self._closed: dict[int, _Lane] = {}
        """The lanes that have closed since the last one opened. Their logs can still give origins."""
        self.observer: Callable[[Stream], None] | None = None
        self._restarts = 0
        self._checked_files: Samples | None = None

    @cached_property
    def resources(self) -> Resources:
        return Resources()

    @cached_property
    def _fused_maps(self) -> list[Any]:
        return fused_maps(self.plan)

    @cached_property
    def seeds_globals(self) -> bool:
        return any(fused.job.fn.seeds_globals for fused in self._fused_maps)

    def prepare(self) -> None:
        for fused in self._fused_maps:
            if not fused.local.may_send:
                fused.job.fn.prepare()

    def __call__(self, request: Request | OriginsRequest, beacon: MutableSequence[int]) -> Reply | PackedOrigins | None:
        beacon[0], beacon[1] = 0, UNTIMED
        if isinstance(request, OriginsRequest):
            lane = self._lanes.get(request.key) or self._closed.get(request.key)
            return None if lane is None else lane.origins(request.start, lane.stream.count())
        if request.opening is not None:
            self._closed.clear()
            self._lanes[request.key] = _Lane(self.plan, request.opening, self.resources, self.observer)
        lane = self._lanes.get(request.key)
        if lane is None or request.serial != lane.serial:
            self._close(request.key)
            return None
        lane.serial += 1
        supervision = self.resources.get(Supervision, Supervision)
        supervision.beacon, supervision.fatal = beacon, lane.opening.fatal
        skipped, origins, _events[:] = 0, None, [lane.events]
        try:
            with _forwarding_messages(lane.events, beacon):
                if request.opening is not None:
                    self._check_files(request.opening.files)
                    lane.restore()
                start, lane.stream.lineage.kept_from = lane.stream.count(), request.wanted + request.skip
                if request.skip:
                    skipped = lane.stream.skip(request.skip)
                read: list[tuple[Piece, Any]] = [lane.standing()] if request.skip else list(lane.read(request))
                if request.with_origins and not request.skip:
                    origins = lane.origins(start, lane.stream.count())
        except Exception as error:
            read = [(Piece([], [], {0: lane.take_events()}, 0, 0, 0, error=Caught(error)), None)]
        marks = lane.marks.pack([position and position.mark for _, position in read])
        if read[-1][0].ended or read[-1][0].error:
            self._close(request.key)
        restarts, self._restarts = self._restarts, sum(getattr(made, "restarts", 0) for made in self.resources.values())
        return Reply([piece for piece, _ in read], marks, skipped, self._restarts - restarts, origins)

    def _check_files(self, files: Samples | None) -> None:
        if files is not None and files != self._checked_files:
            check_files(self.plan, files)
            self._checked_files = files

    def _close(self, key: int) -> None:
        if (lane := self._lanes.pop(key, None)) is not None:
            lane.ctx.interrupt()
            lane.ctx.close()
            if hasattr(lane, "stream"):  # Otherwise its restore has failed.
                self._closed[key] = lane


@contextlib.contextmanager
def _forwarding_messages(events: list[Event], beacon: MutableSequence[int]) -> Iterator[None]:
    """Send what the stages log and warn of to the trainer, whose handlers and filters are the user's.

    What the user's own functions say stays in the worker's output, as it does for any map on workers.
    """
    logger, show = logging.getLogger("feedline"), warnings.showwarning

    def log(record: logging.LogRecord) -> bool:
        event = "log", record.levelno, record.getMessage()
        report(lambda: events.append(event))
        return False

    def warn(message: Warning | str, category: type[Warning], *where: Any) -> None:
        if beacon[1] == UNTIMED:
            report(lambda: events.append(("warn", str(message), category)))
        else:
            show(message, category, *where)

    logger.addFilter(log)
    warnings.showwarning = warn  # type: ignore[assignment]
    try:
        yield
    finally:
        warnings.showwarning = show
        logger.removeFilter(log)
