"""Sends a window's chunks to a fused map's pool, and turns what comes back into items, drops and located errors."""

from __future__ import annotations

import copy
import sys
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, Self

from feedline.core.context import Context
from feedline.core.errors import WorkerError
from feedline.core.run_state import RunState
from feedline.core.stream import Stream
from feedline.core.traces import Trace, blame, locate, numbers_of
from feedline.run.parallel.chunk_size import CHUNK_ITEMS
from feedline.run.parallel.kernel import AsyncKernel, Halt, Kernel, Work
from feedline.run.parallel.window import Window
from feedline.stages.maps import Stopped
from feedline.workers.placement import Placement
from feedline.workers.pool import Job, Lost, Pool, Ticket
from feedline.workers.tuning import Tuner


class RawBatch(list[Any]):
    """A batch whose first members, those that have a trace here, have yet to be mapped."""

    def __init__(self) -> None:
        self.traces: list[Trace] = []


def start_pool(run: RunState, placement: Placement, jobs: Sequence[Job]) -> Pool:
    """A placement's pool, with the jobs sent to it."""
    pool = run.resources.get(placement, lambda: placement.spec.create(run.timeout))
    sent: set[Job] = run.resources.get((placement, id(pool), "jobs"), set)
    if new := [job for job in jobs if job not in sent]:
        pool.start(new)
        sent.update(new)
    return pool


def raising(outcomes: Iterator[Any]) -> Iterator[Any]:
    for item in outcomes:
        if type(item) is Stopped and item.error is not None:
            raise item.error
        yield item


class KernelRunner:
    """A `ChunkRunner` for one open fused map. `keys` are those of each step's random numbers."""

    window: Window
    ran_dry = False
    own: range | None = None
    taken_together = _calls_per_item = 1

    def __init__(self, ctx: Context, job: Job, placement: Placement, keys: list[int], batched: bool) -> None:
        self._ctx, self._job, self.placement, self._keys, self._batched = ctx, job, placement, keys, batched
        self.kernel: Kernel = job.fn  # type: ignore[assignment]
        self._steps = range(self.kernel.batch_at, len(self.kernel.steps))
        """Those that take whole items. With a batch, the ones before them take its members."""
        self.most_per_chunk = 1 if isinstance(self.kernel, AsyncKernel) else CHUNK_ITEMS
        self.deciding_steps = 0
        """The steps up to the last that may drop an item."""
        self.unwanted_until = 0
        """The items up to this count are being skipped, so they need only the deciding steps."""

    def for_members(self) -> Self:
        """A runner of only the steps before the batch."""
        runner = copy.copy(self)
        runner._steps, runner._batched, runner.deciding_steps = range(self.kernel.batch_at), False, 0
        runner.own = None
        return runner

    def open_window(self, ctx: Context, stream: Stream) -> Window:
        self.window = Window(stream, self, self.placement)
        ctx.on_interrupt(self.window.interrupt)
        ctx.on_close(self.window.close)
        return self.window

    @cached_property
    def pool(self) -> Pool:
        return start_pool(self._ctx.run, self.placement, [self._job])

    @cached_property
    def _tuner(self) -> Tuner | None:
        return self._ctx.run.resources.get((self.placement, "tuner"), lambda: self.placement.tuner(self.pool))

    @property
    def most_bytes(self) -> int:
        return sys.maxsize

    @property
    def wants_pool(self) -> bool:
        return True

    def call_here(self, stream: Stream, n: int | None) -> Iterator[Any]:
        raise NotImplementedError

    def skipped(self, items: int) -> None:
        pass

    def _steps_needed(self, count: int) -> int:
        return self.deciding_steps if count <= self.unwanted_until else self._steps.stop

    def send(self, items: list[Any], traces: Sequence[Trace], end: int, made: list[Any]) -> Ticket:
        members = None
        if self._batched:
            members = [[trace[0] for trace in batch.traces] for batch in items]
            items, self._calls_per_item = list(map(list, items)), len(items[0])
        if (own := self.own) is not None:
            items = [item if at in own else Halt(0) for at, item in enumerate(items, end - len(items))]
        numbers, steps = numbers_of(traces), self._steps_needed(end)
        return self.pool.submit(self._job, Work(items, numbers, members, self._keys, steps, made, self.pool.remote))

    def observe(self, items: int, ticket: Ticket, waited: float) -> None:
        if self._tuner is not None:
            self._tuner.observe(items, ticket.seconds, waited)

    def receive(self, results: list[Any], items: list[Any], traces: Sequence[Trace]) -> bool:
        if Halt not in map(type, results):
            return False
        for at, result in enumerate(results):
            if type(result) is Halt:
                results[at] = self._stopped(result, items[at], traces[at])
        return not self.deciding_steps

    def checked(self, results: Iterator[Any]) -> Iterator[Any]:
        return raising(results)

    def _outcome(self, halt: Halt, item: Any, stream: Stream) -> Any:
        """For an item that halted in this process, and was the last to be read from `stream`."""
        outcome = self._stopped(halt, item, stream.trace())
        if type(outcome) is Stopped and outcome.error is not None and not self.deciding_steps:
            raise outcome.error
        return outcome

    def _stopped(self, halt: Halt, item: Any, trace: Trace) -> Any:
        step = self.kernel.steps[halt.step]
        if halt.too_long is not None:
            return _lazily(step.call, *halt.too_long)
        if halt.caught is None:
            return Stopped(halt.step)
        if halt.member is not None:
            item, trace = item[halt.member], item.traces[halt.member]
        error = halt.caught.restore()
        return Stopped(halt.step, blame(error, step.label, locate(trace, item, error)))

    def explain(self, lost: Lost, item: Any, trace: Trace) -> Exception:
        known = lost.element is not None and not lost.unsendable
        if known and self._batched and lost.step < self.kernel.batch_at:
            members = zip(item, item.traces, strict=False)
            item, trace = next((pair for pair in members if pair[1][0] == lost.number), (None, trace))
        label = self.kernel.steps[lost.step].label if known else self._job.label
        if lost.timed_out:
            advice = "Find out why the function hangs on this item, or raise timeout."
        elif lost.unsendable:
            advice = "Keep such items in the calling process with map(fn, inline=True), or use threadpool_map."
        else:
            advice = "Run the function on this item with workers=0 to see why, or filter the item out."
        return WorkerError(f"{label}, on {locate(trace, item)}, {lost.reason}.\n{advice}")


def _lazily(fn: Any, item: Any) -> Iterator[Any]:
    yield from fn(item)
