"""An iterable dataset as a plan: each worker runs a whole copy, and the trainer takes a batch from each in turn."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterDataPipe, get_worker_info, graph, graph_settings

from feedline.core import portable, seeds
from feedline.core.context import Context
from feedline.core.errors import StateError
from feedline.core.stage import Stage
from feedline.core.stream import Cursor
from feedline.stages.sources import has_state, state_loses_records
from feedline.torch.randomness import OwnGenerators, draw_seeds, seed_each
from feedline.torch.worker import become_worker, note_identity
from feedline.workers.hosts import Hosts, report_progress
from feedline.workers.placement import StartMethod

_Mark = dict[str, Any]
_Pairs = Iterator[tuple[Any, _Mark]]

_START: _Mark = {"read": 0, "dataset": None, "iterator": None, "ended": False}


@dataclass
class Batches:
    """Reads one copy of a dataset from a mark: through the dataset's own state if it has one, else from its start."""

    dataset: Any
    collate: Callable[[Any], Any]
    batch_size: int | None
    drop_last: bool
    init: Callable[[int], object] | None
    seeds: Sequence[int]
    first_epoch: int
    """Seeds a worker for `init`."""
    _after_init: list[int] = field(default_factory=list)

    def prepare(self) -> None:
        become_worker(self.dataset, self.init, self.seeds, self.first_epoch)
        if isinstance(self.dataset, IterDataPipe) and (info := get_worker_info()) is not None:
            graph_settings.apply_sharding(self.dataset, info.num_workers, info.id)
        # Passes are seeded from here, so a `worker_init_fn` that seeds all workers alike keeps them alike.
        self._after_init = draw_seeds()

    def __call__(self, worker_id: int, mark: _Mark) -> _Pairs:
        seed_each(self._after_init, mark["epoch"])
        return self.read(mark)

    def read(self, mark: _Mark) -> _Pairs:
        if mark["ended"]:
            return
        dataset, read, size = self.dataset, mark["read"], self.batch_size
        own_state = has_state(dataset) and not state_loses_records(dataset)
        if isinstance(dataset, IterDataPipe):
            shared = torch.Generator().manual_seed(seeds.key(self.seeds, mark["epoch"]) >> 1)
            graph_settings.apply_random_seed(dataset, shared)
            for each in graph_settings.get_all_graph_pipes(graph.traverse_dps(dataset)):
                if (number_pass := getattr(type(each), "__feedline_epoch__", None)) is not None:
                    number_pass(each, mark["epoch"])
        if mark["dataset"] is not None:
            dataset.load_state_dict(portable.unpack(mark["dataset"]))
        iterator: Any = iter(dataset)
        if mark["iterator"] is not None:
            iterator.load_state_dict(portable.unpack(mark["iterator"]))
        if mark["dataset"] is None and mark["iterator"] is None:
            self._read_again(iterator, read)
        restored = mark["dataset"] is not None
        while True:
            batch = self._take(iterator, size or 1)
            if restored:
                restored = False
                _forget_loaded_state(dataset)
            short = len(batch) < (size or 1)
            if not batch or (short and self.drop_last):
                return
            read += len(batch)
            mark = mark | {"read": read, "ended": short}
            if own_state:
                mark["dataset"] = portable.pack(dataset.state_dict())
            if iterator is not dataset and has_state(iterator):
                mark["iterator"] = portable.pack(iterator.state_dict())
            yield self.collate(batch[0] if size is None else batch), mark
            if short:
                return

    @staticmethod
    def _take(samples: Iterator[Any], n: int) -> list[Any]:
        # Not `islice`, which calls `iter` again: some datasets are their own iterators, and start afresh on that.
        batch = []
        with contextlib.suppress(StopIteration):
            for _ in range(n):
                batch.append(next(samples))
        return batch

    def _read_again(self, samples: Iterator[Any], read: int) -> None:
        size = self.batch_size or 1
        for _ in range(read // size):
            report_progress()
            if len(batch := self._take(samples, size)) < size:
                raise StateError(
                    f"{type(self.dataset).__name__} ended before the saved position, at sample {read:,}.\n"
                    "Resuming reads it again from its start, so put changed data back."
                )
            # The collation may draw from the generators that the dataset's order comes from.
            self.collate(batch[0] if self.batch_size is None else batch)


def _forget_loaded_state(dataset: Any) -> None:
    """A Hugging Face stream would otherwise start each later pass of the same epoch from there too."""
    stream: Any = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    if isinstance(dataset, stream):
        dataset.load_state_dict({})


@dataclass(frozen=True, eq=False, repr=False)
class HostedDataset(Stage):
    batches: Batches
    workers: int
    ahead: int
    timeout: float | None
    start_method: StartMethod

    name = "iterable dataset"

    @property
    def label(self) -> str:
        return f"DataLoader({type(self.batches.dataset).__name__})"

    def shape(self) -> dict[str, Any]:
        return {"num_workers": self.workers, "batch_size": self.batches.batch_size, "drop_last": self.batches.drop_last}

    def open(self, ctx: Context, mark: Any) -> Cursor:
        copies = range(max(self.workers, 1))
        saved = [_START if mark is None else mark["workers"][copy] for copy in copies]
        marks = [{name: each[name] for name in _START} | {"epoch": ctx.run.epoch} for each in saved]
        turn = 0 if mark is None else int(mark["turn"])

        def items() -> Iterator[Any]:
            nonlocal turn
            live = {copy: self._open_copy(ctx, copy, marks[copy]) for copy in copies}
            while live:
                copy, turn = turn, (turn + 1) % len(copies)
                if copy not in live:
                    continue
                if (pair := next(live[copy], None)) is None:
                    marks[copy] = _START | {"ended": True}
                    del live[copy]
                else:
                    marks[copy] = pair[1]
                    yield pair[0]
                del pair

        return Cursor(items(), lambda: {"turn": turn, "workers": [*marks]})

    def _open_copy(self, ctx: Context, copy: int, mark: _Mark) -> _Pairs:
        if not self.workers:
            return self._in_caller(mark)
        hosts = ctx.run.resources.get(self, self._start_hosts)
        hosted = hosts.open(copy, mark)
        ctx.on_interrupt(hosted.close)
        ctx.on_close(hosted.close)
        return hosted

    def _start_hosts(self) -> Hosts:
        return Hosts(
            self.batches,
            self.workers,
            label=self.label,
            ahead=self.ahead,
            timeout=self.timeout,
            start_method=self.start_method,
            initializer=note_identity,
        )

    def _in_caller(self, mark: _Mark) -> _Pairs:
        generators = OwnGenerators(lambda: seed_each(self.batches.seeds, "dataset", mark["epoch"]))
        pairs = self.batches.read(mark)
        while True:
            with generators.in_use():
                pair = next(pairs, None)
            if pair is None:
                return
            yield pair
