"""A map-style dataset with a state of its own, on workers.

Other datasets' batches go to whichever worker is free. Here a batch may depend on those that the same copy of the
dataset has made before, so batch `k` goes to worker `k % workers`, and comes back with that copy's state.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

from feedline.core import seeds
from feedline.core.context import Context
from feedline.core.stage import Trait, Unary
from feedline.core.stream import Cursor
from feedline.stages.sources.own_state import load_state, state_of
from feedline.torch.copies import DatasetCopies
from feedline.torch.sampling import Fetch
from feedline.torch.worker import DatasetWorkers, become_worker
from feedline.workers.global_seeds import seed_globals
from feedline.workers.hosts import HostedIterator

_BATCHES_A_REQUEST = 32

_Work = tuple[Any, list[tuple[int, Any]]]
"""The state of a worker's copy, and the batches that it has yet to make: for each a seed and the indices."""


@dataclass
class Fetcher:
    """Runs in a worker."""

    fetch: Fetch
    init: Callable[[int], object] | None
    seeds: Sequence[int]
    first_epoch: int
    _is_new: bool = True

    def prepare(self) -> None:
        become_worker(self.fetch.dataset, self.init, self.seeds, self.first_epoch)

    def __call__(self, worker: int, work: _Work) -> Iterator[tuple[Any, _Work]]:
        state, batches = work
        if self._is_new and state is not None:
            load_state(self.fetch.dataset, state)
        self._is_new = False
        for done, (seed, indices) in enumerate(batches, 1):
            seed_globals(seed)
            yield self.fetch(indices), (state_of(self.fetch.dataset), batches[done:])


@dataclass(frozen=True, eq=False, repr=False)
class FetchInTurn(Unary):
    workers: DatasetWorkers
    copies: DatasetCopies

    name = "map"  # So that each batch gets the seed that it has without workers, where a `Map` fetches it.

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    @property
    def label(self) -> str:
        return self.workers.label

    @property
    def draws(self) -> bool:
        return True

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream, key, size = ctx.open(self.source, mark), ctx.key(), self.workers.size
        delivered: Any = None
        running: dict[int, HostedIterator] = {}

        def stop() -> None:
            for hosted in list(running.values()):
                hosted.close()

        def items() -> Iterator[Any]:
            nonlocal delivered
            while True:
                delivered, first = stream.position(), stream.count()
                taken = [(indices, stream.position()) for indices in islice(stream.items, _BATCHES_A_REQUEST * size)]
                if not taken:
                    return
                work = [(seeds.draw(key, number), indices) for number, (indices, _) in enumerate(taken, first)]
                for worker in range(size):
                    own = work[(worker - first) % size :: size]
                    running[worker] = self.workers.open(ctx, worker, (self.copies.in_workers.get(worker), own))
                for number, (_, after) in enumerate(taken, first):
                    batch, (state, _) = next(running[number % size])
                    delivered, self.copies.in_workers = after, self.copies.in_workers | {number % size: state}
                    yield batch
                    del batch

        ctx.on_interrupt(stop)
        ctx.on_close(stop)
        return Cursor(items(), lambda: delivered or stream.position())
