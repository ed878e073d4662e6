"""Collating in a worker, where the batches cannot be made up before their members have been mapped.

After a filter or `on_error="skip"`, only the trainer's process knows which results go into a batch. It has them as
views of shared memory, which it has not read. So it sends a batch of large arrays back to a worker to be stacked, and
the pool forwards their addresses and not their data. It collates all other batches itself, since that costs less.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

from feedline.core.buffers import size_of
from feedline.core.context import Context
from feedline.core.stage import Stage, Trait, rewrite
from feedline.core.stream import Stream
from feedline.core.traces import Trace
from feedline.run.parallel.fused_map import FusedMap, gives_results
from feedline.run.parallel.kernel import Halt
from feedline.run.parallel.runner import KernelRunner
from feedline.stages.collate import Collate
from feedline.stages.grouping.stacked_rows import Collating
from feedline.workers.placement import Placement, Processes
from feedline.workers.pool import Ticket
from feedline.workers.processes import ProcessPool

_LEAST_BYTES = 4 * 2**20
"""To stack this much costs the trainer's process about as much as to hand a batch to a worker."""
_EXAMINED_EVERY = 8
"""While large batches are being sent, only some are checked for whether their arrays can still be forwarded."""
_BYTES_PER_WORKER = 32 * 2**20
"""That is two chunks of members. Fewer batches in flight would leave workers idle, and more would only take memory."""


def collate_on_workers(plan: Stage, workers: Placement | None) -> Stage:
    """Let `workers` collate each batch of their own results that a placed plan leaves to this process."""

    def split(stage: Stage) -> Stage:
        if workers is None or not isinstance(workers.spec, Processes):
            return stage
        if not (isinstance(stage, Collating) and isinstance(stage.fn, Collate)):
            return stage
        if Trait.GATHERS not in stage.source.traits or not gives_results(stage.source, workers):
            return stage
        large = LargeBatches(stage.source, (stage,), workers, made_at=stage.made_at).sealed()
        return replace(stage, source=large, fn=_UnlessCollated(stage.fn))

    return rewrite(plan, split)


class _Collated(NamedTuple):
    batch: Any


@dataclass(frozen=True)
class _UnlessCollated:
    collate: Callable[[Any], Any]

    __name__ = ""

    def __call__(self, batch: Any) -> Any:
        return batch.batch if type(batch) is _Collated else self.collate(batch)


@dataclass(frozen=True, eq=False, repr=False)
class LargeBatches(FusedMap):
    """Gives a `_Collated` for each batch that a worker has collated, and the others as they are."""

    def runner(self, ctx: Context) -> KernelRunner:
        assert self.job is not None
        return _Runner(ctx, self.job, self.placement, [0], False)


class _Runner(KernelRunner):
    _sends = False
    """Whether the last batch was worth sending. The next is taken to be like it."""
    _large = 0

    @property
    def most_bytes(self) -> int:
        # Half of the limit is for the maps' own window, and a batch is held twice: as its members, and stacked.
        return min(_BYTES_PER_WORKER * self.pool.size, (self.placement.max_bytes or sys.maxsize) // 4)

    @property
    def wants_pool(self) -> bool:
        return self._sends

    def _worth_sending(self, batch: list[Any]) -> bool:
        if not batch or size_of(batch[0]) * len(batch) < _LEAST_BYTES:
            return False
        self._large += 1
        if self._sends and self._large % _EXAMINED_EVERY:
            return True
        return cast(ProcessPool, self.pool).bytes_spared(batch[0]) * len(batch) >= _LEAST_BYTES

    def call_here(self, stream: Stream, n: int | None) -> Iterator[Any]:
        for batch in stream.items:
            self._sends = self._worth_sending(batch)
            yield batch
            if self._sends:
                return
        self.ran_dry = True

    def send(self, items: list[Any], traces: Sequence[Trace], end: int, made: list[Any]) -> Ticket:
        self._sends = self._worth_sending(items[-1])
        return super().send(items, traces, end, made)

    def receive(self, results: list[Any], items: list[Any], traces: Sequence[Trace]) -> bool:
        # A batch that could not be collated is tried again in this process, which gives the usual error.
        pairs = zip(results, items, strict=False)
        results[:] = [batch if type(result) is Halt else _Collated(result) for result, batch in pairs]
        return False
