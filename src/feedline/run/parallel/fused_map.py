"""Neighbouring per-item stages that a pool runs as one function, so that an item is sent there only once.

Workers only call functions. Everything that has a position (batching, dropping, skipping errors) is done here, on the
outcomes, so a checkpoint is the same wherever the functions ran.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Any

from feedline.core.context import Context
from feedline.core.lineage import Batches
from feedline.core.stage import Length, Share, Stage, Trait, Unary, walk
from feedline.core.stream import Cursor, Following, Stream
from feedline.run.own_items import own_items
from feedline.run.parallel.batches import BatchReader
from feedline.run.parallel.harmless import harmless
from feedline.run.parallel.kernel import AsyncKernel, Kernel
from feedline.run.parallel.local import Local, LocalRunner, ReturningRunner
from feedline.run.parallel.runner import KernelRunner, raising
from feedline.stages.batch import Batch
from feedline.stages.maps import Filter, Map
from feedline.stages.skipping import SkipErrors
from feedline.workers.placement import Coroutines, Placement, Processes
from feedline.workers.pool import Job


@dataclass(frozen=True, eq=False, repr=False)
class FusedMap(Unary):
    stages: tuple[Stage, ...]
    """Maps, filters, their `SkipErrors`, and at most one batch, which follows maps alone."""
    placement: Placement
    job: Job | None = None
    local: Local | None = None
    """Set inside a worker that runs a whole lane, which may call the functions itself."""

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

    @property
    def batch(self) -> Batch | None:
        return next((stage for stage in self.stages if isinstance(stage, Batch)), None)

    @cached_property
    def may_return(self) -> bool:
        """Whether it runs on a loader's local workers, and nothing but speed speaks for that."""
        shared = isinstance(self.placement.spec, Processes) and self.placement.scheduled_tasks is None
        steps = [stage.step for stage in self.calling]
        return shared and all(harmless(step.fn) and not (step.random or step.expands) for step in steps)

    def length(self, share: Share) -> Length:
        return self.stages[-1].length(share)

    def sealed(self) -> FusedMap:
        """The same stage with the job that workers are sent, once no more stages will join."""
        steps = tuple(stage.step for stage in self.calling)
        batch_at = 0 if self.batch is None else self.stages.index(self.batch)
        kernel = (AsyncKernel if isinstance(self.placement.spec, Coroutines) else Kernel)(steps, batch_at)
        parts = [(step.label, step) for step in steps]
        return replace(self, job=Job(kernel, self.label, parts, gives_results(self.source, self.placement)))

    def runner(self, ctx: Context) -> KernelRunner:
        assert self.job is not None
        keys = [ctx.key(stage.node) if stage.draws else 0 for stage in self.calling]
        settings = ctx, self.job, self.placement, keys, self.batch is not None
        if self.local is not None:
            return LocalRunner(*settings, self.local)
        return (ReturningRunner if self.may_return and ctx.run.timeout is None else KernelRunner)(*settings)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        runner, consumer = self.runner(ctx), ctx.parent and ctx.parent.stage
        if isinstance(consumer, Batch) and self.placement.scheduled_tasks is None:
            runner.taken_together = consumer.n
        source = self.source
        if (batch := self.batch) is not None:
            source = _Batches(source, batch.n, batch.drop_last, runner=runner, made_at=batch.made_at, node=batch.node)
        outcomes: Stage = _Outcomes(source, runner, made_at=self.made_at)
        steps = 0
        for stage in self.stages:
            steps += isinstance(stage, Map | Filter)
            if isinstance(stage, Filter | SkipErrors):
                outcomes, runner.deciding_steps = replace(stage, source=outcomes, decided_at=steps - 1), steps
        if not runner.deciding_steps and not isinstance(runner.kernel, AsyncKernel):
            runner.own = own_items(ctx)
        stream = ctx.open(outcomes, mark)
        if runner.deciding_steps in (0, steps):
            return Following(stream)
        # An error in a step after the last that drops items has passed through all of those.
        return Cursor(raising(stream.items), stream.position, lambda n: _skip(runner, stream, n), stream.trace)


def fused_maps(plan: Stage) -> list[FusedMap]:
    return [stage for stage in walk(plan) if isinstance(stage, FusedMap)]


def gives_results(stage: Stage, workers: Placement) -> bool:
    """Whether a stage of a placed plan only picks and groups what has come back from `workers`."""
    if isinstance(stage, FusedMap):
        return stage.placement is workers
    passes_on = Trait.PORTABLE in stage.traits or Trait.TRANSPARENT | Trait.BACKGROUND in stage.traits
    if not passes_on or not stage.inputs or isinstance(stage, Map):
        return False
    return all(gives_results(source, workers) for source in stage.inputs)


def _skip(runner: KernelRunner, stream: Stream, n: int) -> int:
    for done in range(n):
        # An input gives one output at most, so this many more will be skipped or dropped, and need no decoding.
        runner.unwanted_until = runner.window.given + n - done
        if not stream.skip(1):
            return done
    return n


@dataclass(frozen=True, eq=False, repr=False)
class _Outcomes(Unary):
    """For each input, the result of all the steps, or where it stopped."""

    runner: KernelRunner

    name = "window"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    def open(self, ctx: Context, mark: Any) -> Cursor:
        window = self.runner.open_window(ctx, ctx.open(self.source, mark))
        return Cursor(chain.from_iterable(window.runs()), window.position, window.skip, window.trace)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class _Batches(Batch):
    """The batch of a fused map, made up before the maps have run. Its position is that of the `Batch` it stands for."""

    runner: KernelRunner

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, mark)
        reader = BatchReader(ctx, stream, self.runner, self.n, self.drop_last)
        lineage = Batches(stream, self.n, 0 if mark is None else int(mark["count"]))
        return Cursor(reader.batches(), reader.position, reader.skip, reader.trace, lineage)
