"""Neighbouring per-item stages that a pool runs as one function, so that an item is sent there only once.

Workers only call functions. Everything that has a position (batching, dropping, skipping errors) happens again in the
caller, on the outcomes, so a checkpoint is the same wherever the functions ran.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from feedline.core.context import Context, RunState
from feedline.core.errors import WorkerError
from feedline.core.stage import Length, Share, Stage, Trait, Unary
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Trace, blame, locate
from feedline.run.parallel.chunk_size import CHUNK_ITEMS
from feedline.run.parallel.kernel import AsyncKernel, Halt, Kernel, Work
from feedline.run.parallel.window import Window
from feedline.stages.batch import Batch
from feedline.stages.maps import Filter, Map, Stopped
from feedline.stages.skipping import SkipErrors
from feedline.workers.placement import Coroutines, Placement
from feedline.workers.pool import Job, Lost, Pool, Ticket
from feedline.workers.tuning import Tuner


@dataclass(frozen=True, eq=False, repr=False)
class FusedMap(Unary):
    stages: tuple[Stage, ...]
    """Maps, filters, their `SkipErrors`, and at most one batch, which follows maps alone."""
    placement: Placement
    job: Job | None = None

    name = "fused map"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    @property
    def label(self) -> str:
        return ".".join(stage.label for stage in self.stages)

    @property
    def calling(self) -> list[Map | Filter]:
        return [stage for stage in self.stages if isinstance(stage, Map | Filter)]

    def length(self, share: Share) -> Length:
        return self.stages[-1].length(share)

    def sealed(self) -> FusedMap:
        """The same stage with the job that workers are sent, once no more stages will join."""
        steps = tuple(stage.step for stage in self.calling)
        batch_at = next((at for at, stage in enumerate(self.stages) if isinstance(stage, Batch)), 0)
        kernel = (AsyncKernel if isinstance(self.placement.spec, Coroutines) else Kernel)(steps, batch_at)
        return replace(self, job=Job(kernel, self.label, [(step.label, step) for step in steps]))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        runner = _KernelRunner(self, ctx)
        source, steps = self.source, 0
        for stage in self.stages:
            if isinstance(stage, Batch):
                source = replace(stage, source=source, traced=True)
        outcomes: Stage = _Outcomes(source, runner, made_at=self.made_at)
        for stage in self.stages:
            steps += isinstance(stage, Map | Filter)
            if isinstance(stage, Filter | SkipErrors):
                outcomes, runner.deciding_steps = replace(stage, source=outcomes, decided_at=steps - 1), steps
        stream = ctx.open(outcomes, mark)
        return Cursor(_raising(stream), stream.position, lambda n: runner.skip(stream, n), stream.trace)


def start_pool(run: RunState, fused_maps: list[FusedMap]) -> Pool:
    """The pool of some fused maps with one placement, with their jobs sent."""
    placement = fused_maps[0].placement
    pool = run.resources.get(placement, lambda: placement.spec.create(run.timeout))
    sent: set[Job] = run.resources.get((placement, "jobs"), set)
    if jobs := [fused.job for fused in fused_maps if fused.job is not None and fused.job not in sent]:
        pool.start(jobs)
        sent.update(jobs)
    return pool


def _raising(stream: Stream) -> Iterator[Any]:
    for item in stream.items:
        if type(item) is Stopped and item.error is not None:
            raise item.error
        yield item


@dataclass(frozen=True, eq=False, repr=False)
class _Outcomes(Unary):
    """For each input, the result of the fused map, or where it stopped."""

    runner: _KernelRunner

    name = "window"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    def open(self, ctx: Context, mark: Any) -> Cursor:
        window = Window(ctx.open(self.source, mark), self.runner, self.runner.fused.placement.scheduled_tasks)
        self.runner.window = window
        ctx.on_interrupt(window.interrupt)
        ctx.on_close(window.close)
        return Cursor(window.items(), window.position, window.skip, window.trace)


class _KernelRunner:
    window: Window

    def __init__(self, fused: FusedMap, ctx: Context) -> None:
        assert fused.job is not None
        self.fused, self._ctx, self._job = fused, ctx, fused.job
        self._kernel: Kernel = fused.job.fn  # type: ignore[assignment]
        self._keys = [ctx.key(stage.node) if stage.draws else 0 for stage in fused.calling]
        self._batched = any(isinstance(stage, Batch) for stage in fused.stages)
        self.most_per_chunk = 1 if isinstance(self._kernel, AsyncKernel) else CHUNK_ITEMS
        self.deciding_steps = 0
        self._unwanted_until = 0

    @cached_property
    def pool(self) -> Pool:
        return start_pool(self._ctx.run, [self.fused])

    @cached_property
    def tuner(self) -> Tuner | None:
        placement = self.fused.placement
        return self._ctx.run.resources.get((placement, "tuner"), lambda: placement.tuner(self.pool))

    def skip(self, stream: Stream, n: int) -> int:
        if self.deciding_steps in (0, len(self._kernel.steps)):
            return stream.skip(n)
        for done in range(n):
            # An input gives one output at most, so this many more will be skipped or dropped, and need no decoding.
            self._unwanted_until = self.window.given + n - done
            if not stream.skip(1):
                return done
        return n

    def send(self, items: list[Any], traces: list[Trace], end: int, made: list[Any]) -> Ticket:
        members = None
        if self._batched:
            members = [[trace[0] for _, trace in batch] for batch in items]
            items = [[item for item, _ in batch] for batch in items]
        steps = self.deciding_steps if end <= self._unwanted_until else len(self._kernel.steps)
        pool, numbers = self.pool, [trace[0] for trace in traces]
        return pool.submit(self._job, Work(items, numbers, members, self._keys, steps, made, pool.remote))

    def receive(self, results: list[Any], items: list[Any], traces: list[Trace]) -> list[Any]:
        if Halt in map(type, results):
            for at, result in enumerate(results):
                if type(result) is Halt:
                    results[at] = self._stopped(result, items[at], traces[at])
        return results

    def _stopped(self, halt: Halt, item: Any, trace: Trace) -> Any:
        step = self._kernel.steps[halt.step]
        if halt.too_long is not None:
            return _lazily(step.call, *halt.too_long)
        if halt.caught is None:
            return Stopped(halt.step)
        if halt.member is not None:
            item, trace = item[halt.member]
        return Stopped(halt.step, blame(halt.caught.restore(), step.label, locate(trace, item)))

    def explain(self, lost: Lost, item: Any, trace: Trace) -> Exception:
        known = lost.element is not None and not lost.unsendable
        if known and self._batched and lost.step < self._kernel.batch_at:
            item, trace = next((pair for pair in item if pair[1][0] == lost.number), (None, trace))
        label = self._kernel.steps[lost.step].label if known else self.fused.label
        if lost.timed_out:
            advice = "Find out why the function hangs on this item, or raise timeout."
        elif lost.unsendable:
            advice = "Keep such items in the calling process with map(fn, inline=True), or use threadpool_map."
        else:
            advice = "Run the function on this item with workers=0 to see why, or filter the item out."
        return WorkerError(f"{label}, on {locate(trace, item)}, {lost.reason}.\n{advice}")


def _lazily(fn: Any, item: Any) -> Iterator[Any]:
    yield from fn(item)
