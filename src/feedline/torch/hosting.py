"""An iterable dataset as a plan: each worker runs a whole copy, and the trainer takes a batch from each in turn."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import IterDataPipe, get_worker_info, graph, graph_settings

from feedline.core import seeds
from feedline.core.context import Context
from feedline.core.errors import StateError
from feedline.core.stage import Stage
from feedline.core.stream import Cursor
from feedline.stages.sources.kinds import is_hugging_face_stream
from feedline.stages.sources.own_state import NO_STATE, has_state, iterate_from, load_state, resumes_by_state, state_of
from feedline.torch.copies import DatasetCopies, carries_state
from feedline.torch.randomness import OwnGenerators, draw_seeds, seed_each
from feedline.torch.worker import DatasetWorkers, become_worker
from feedline.workers.hosts import report_progress

_Mark = dict[str, Any]
_Pairs = Iterator[tuple[list[Any], _Mark]]
"""A batch in a list, and the mark after it. The list may be empty at the end."""

_START: _Mark = {"read": 0, "behind": 0, "dataset": None, "iterator": None, "ended": False}
"""The states of the dataset and its iterator are from `behind` samples before the last of the `read`."""


@dataclass
class DatasetBatches:
    """Reads one copy of a dataset from a mark: through the dataset's own state if it has one, else from its start."""

    dataset: Any
    collate: Callable[[Any], Any]
    batch_size: int | None
    drop_last: bool
    init: Callable[[int], object] | None
    seeds: Sequence[int]
    first_epoch: int
    """Seeds a worker for `init`."""
    snapshot_every: int | None
    """The batches from one look at the dataset's state to the next."""
    copies: DatasetCopies
    _has_read: bool = False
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
        dataset, read, size = self.dataset, mark["read"], self.batch_size
        saved_at = read - mark["behind"] if mark["dataset"] is not None or mark["iterator"] is not None else 0
        if mark["ended"] or not saved_at:
            self._load_between_passes(mark)
        self._has_read = True
        if mark["ended"]:
            return
        iterator = self._begin(mark, saved_at)
        self._read_again(iterator, read - saved_at, read)
        batch = self._take(iterator, size or 1)
        if isinstance(iterator, _SecondTry):
            iterator = iterator.current
        if saved_at and is_hugging_face_stream(dataset):
            dataset.load_state_dict({})  # It would start each later pass of the same epoch from there too.
        by_state = resumes_by_state(dataset)
        while len(batch) == (size or 1):
            read += len(batch)
            mark = mark | {"read": read, "behind": read - saved_at}
            if self.snapshot_every and read // len(batch) % self.snapshot_every == 0:
                saved_at, mark["behind"] = read, 0
                mark["dataset"] = state_of(dataset) if by_state else None
                mark["iterator"] = state_of(iterator) if iterator is not dataset and has_state(iterator) else None
            yield [self.collate(batch[0] if size is None else batch)], mark
            batch = self._take(iterator, size or 1)
        last = [self.collate(batch)] if batch and not self.drop_last else []
        yield last, mark | _START | {"ended": True, "dataset": state_of(dataset) if carries_state(dataset) else None}

    def _load_between_passes(self, mark: _Mark) -> None:
        """Give a new copy the state in which the last pass left the old one, such as its count of epochs."""
        if mark["dataset"] is not None and carries_state(self.dataset) and not self._has_read:
            load_state(self.dataset, mark["dataset"])
            self.copies.may_be_at_end = True

    def _begin(self, mark: _Mark, saved_at: int) -> Iterator[Any]:
        dataset = self.dataset
        if isinstance(dataset, IterDataPipe):
            shared = torch.Generator().manual_seed(seeds.key(self.seeds, mark["epoch"]) >> 1)
            graph_settings.apply_random_seed(dataset, shared)
            for each in graph_settings.get_all_graph_pipes(graph.traverse_dps(dataset)):
                if (number_pass := getattr(type(each), "__feedline_epoch__", None)) is not None:
                    number_pass(each, mark["epoch"])
        may_be_at_end, self.copies.may_be_at_end = self.copies.may_be_at_end, False
        if saved_at:
            return iterate_from(
                dataset, *(NO_STATE if mark[of] is None else mark[of] for of in ("dataset", "iterator"))
            )
        return _SecondTry(dataset) if may_be_at_end else iter(dataset)

    @staticmethod
    def _take(samples: Iterator[Any], n: int) -> list[Any]:
        # Not `islice`, which calls `iter` again: some datasets are their own iterators, and start afresh on that.
        batch = []
        with contextlib.suppress(StopIteration):
            for _ in range(n):
                batch.append(next(samples))
        return batch

    def _read_again(self, samples: Iterator[Any], count: int, read: int) -> None:
        size = self.batch_size or 1
        for _ in range(count // size):
            report_progress()
            if len(batch := self._take(samples, size)) < size:
                raise StateError(
                    f"{type(self.dataset).__name__} ended before the saved position, at sample {read:,}.\n"
                    "Resuming reads it again from its start, so put changed data back."
                )
            # The collation may draw from the generators that the dataset's order comes from.
            self.collate(batch[0] if self.batch_size is None else batch)


class _SecondTry(Iterator[Any]):
    """A pass over a dataset that has been given its state from the end of the last one.

    Some datasets take any loaded state for the place at which to go on, and so end at once. The next pass is then the
    one that an unbroken run would have had.
    """

    def __init__(self, dataset: Any) -> None:
        self._dataset, self._tried = dataset, False
        self.current: Iterator[Any] = iter(dataset)

    def __next__(self) -> Any:
        if not self._tried:
            self._tried = True
            with contextlib.suppress(StopIteration):
                return next(self.current)
            self.current = iter(self._dataset)
        return next(self.current)


@dataclass(frozen=True, eq=False, repr=False)
class HostedDataset(Stage):
    batches: DatasetBatches
    workers: DatasetWorkers

    name = "iterable dataset"

    @property
    def label(self) -> str:
        return self.workers.label

    def shape(self) -> dict[str, Any]:
        return {
            "num_workers": self.workers.size,
            "batch_size": self.batches.batch_size,
            "drop_last": self.batches.drop_last,
        }

    def open(self, ctx: Context, mark: Any) -> Cursor:
        copies = range(max(self.workers.size, 1))
        known = self.batches.copies
        if mark is None:
            saved = [_START | {"dataset": known.in_workers.get(copy)} for copy in copies]
        else:
            saved = [{"behind": 0} | mark["workers"][copy] for copy in copies]
        marks = [{name: each[name] for name in _START} | {"epoch": ctx.run.epoch} for each in saved]
        turn = 0 if mark is None else int(mark["turn"])

        def items() -> Iterator[Any]:
            nonlocal turn
            known.in_workers = {}
            live = {copy: self._open_copy(ctx, copy, marks[copy]) for copy in copies}
            while live:
                copy, turn = turn, (turn + 1) % len(copies)
                if copy not in live:
                    continue
                found, marks[copy] = next(live[copy], ([], marks[copy]))
                if found:
                    yield found.pop()
                else:
                    del live[copy]
            if self.workers.size and known.persistent:
                known.in_workers = {copy: marks[copy]["dataset"] for copy in copies}

        return Cursor(items(), lambda: {"turn": turn, "workers": [*marks]})

    def _open_copy(self, ctx: Context, copy: int, mark: _Mark) -> _Pairs:
        if not self.workers.size:
            return self._in_caller(mark)
        hosted = self.workers.open(ctx, copy, mark)
        ctx.on_interrupt(hosted.close)
        ctx.on_close(hosted.close)
        return hosted

    def _in_caller(self, mark: _Mark) -> _Pairs:
        generators = OwnGenerators(lambda: seed_each(self.batches.seeds, "dataset", mark["epoch"]))
        pairs = self.batches.read(mark)
        while True:
            with generators.in_use():
                pair = next(pairs, None)
            if pair is None:
                return
            yield pair
