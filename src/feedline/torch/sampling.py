"""A map-style dataset as a plan: the sampler runs in the trainer's process, and workers fetch and collate."""

from __future__ import annotations

import base64
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch.utils.data import BatchSampler, DistributedSampler

from feedline.core import seeds
from feedline.core.context import Context
from feedline.core.errors import StateError
from feedline.core.marks import Deferred
from feedline.core.stage import Stage
from feedline.core.stream import Cursor
from feedline.stages.sources.own_state import (
    NO_STATE,
    has_state,
    iterate_from,
    load_state,
    same_state,
    state_of,
    stepping,
)
from feedline.torch.randomness import OwnGenerators, seed_each


@dataclass(frozen=True)
class Fetch:
    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool

    @property
    def __name__(self) -> str:
        return type(self.dataset).__name__

    def __call__(self, indices: Any) -> Any:
        dataset = self.dataset
        if not self.batched:
            return self.collate(dataset[indices])
        if getattr(dataset, "__getitems__", None):
            return self.collate(dataset.__getitems__(indices))
        samples = []
        for index in indices:
            try:
                samples.append(dataset[index])
            except Exception as error:
                error.add_note(f"In {self.__name__}[{index!r}].")
                raise
        return self.collate(samples)


def _nested(sampler: Any) -> list[Any]:
    """A batch sampler, the sampler inside it, and so on."""
    samplers: list[Any] = []
    while sampler is not None and all(sampler is not outer for outer in samplers):
        samplers.append(sampler)
        sampler = getattr(sampler, "sampler", None)
    return samplers


def _has_epoch(sampler: Any) -> bool:
    return hasattr(sampler, "set_epoch") and type(getattr(sampler, "epoch", None)) is int


def _has_generator(sampler: Any) -> bool:
    return isinstance(getattr(sampler, "generator", None), torch.Generator)


def _state_decides(sampler: Any) -> bool:
    """`StatefulDistributedSampler` holds only how far its last pass came, and would skip that much of the next."""
    kinds = {(kind.__module__.partition(".")[0], kind.__name__) for kind in type(sampler).__mro__}
    return has_state(sampler) and not kinds & {
        (home, "StatefulDistributedSampler") for home in ("torchdata", "feedline")
    }


def save_samplers(sampler: Any) -> list[dict[str, Any]]:
    """All that can be seen of what decides a sampler's next pass."""
    saved = []
    for part in _nested(sampler):
        entry: dict[str, Any] = {"epoch": part.epoch} if _has_epoch(part) else {}
        if _has_generator(part):
            entry["generator"] = base64.b64encode(part.generator.get_state().numpy().tobytes()).decode()
        if _state_decides(part):
            entry["state"] = state_of(part)
        saved.append(entry)
    return saved


def restore_samplers(sampler: Any, saved: list[dict[str, Any]], *, epochs: bool) -> None:
    for part, entry in zip(_nested(sampler), saved, strict=True):
        if "state" in entry:
            load_state(part, entry["state"])
        if "generator" in entry:
            part.generator.set_state(
                torch.frombuffer(bytearray(base64.b64decode(entry["generator"])), dtype=torch.uint8)
            )
        if "epoch" in entry and epochs:
            part.set_epoch(entry["epoch"])


def _digest(indices: Any) -> int:
    def plain(index: Any) -> Any:
        index = index.tolist() if hasattr(index, "tolist") else index
        if isinstance(index, list | tuple | range):
            return [plain(part) for part in index]
        return index if isinstance(index, int | str | float) else type(index).__name__

    return seeds.key(plain(indices)) % 2**32


@dataclass(frozen=True, eq=False, repr=False)
class Sampled(Stage):
    """A sampler's indices, or batches of them. A restore runs it again up to the position, which fetches nothing."""

    sampler: Any
    seeds: Sequence[int]
    arguments: dict[str, Any]

    name = "sampler"

    @property
    def label(self) -> str:
        return "DataLoader"

    def shape(self) -> dict[str, Any]:
        parts = _nested(self.sampler)
        shape = self.arguments | {"samplers": [type(part).__name__ for part in parts]}
        for part in parts:
            if isinstance(part, DistributedSampler):
                shape |= {"num_replicas": part.num_replicas, "sampler_seed": part.seed, "shuffle": part.shuffle}
        return shape

    def open(self, ctx: Context, mark: Any) -> Cursor:
        sampling = _Sampling(self, ctx.run.epoch)
        if mark is not None:
            read, last = int(mark["read"]), int(mark["last"])
            ctx.on_restore(lambda: sampling.replay(read, last, mark.get("after_first")))
        return Cursor(sampling.items(), sampling.mark, sampling.skip)


class _Sampling:
    def __init__(self, stage: Sampled, epoch: int) -> None:
        self._sampler = stage.sampler
        self._new_generators = partial(OwnGenerators, partial(seed_each, stage.seeds, "sampler", epoch))
        self._generators = self._new_generators()
        self._indices = self._begin()
        self._read = 0
        self._last: Any = None
        self._after_first: dict[str, Any] = {}
        """The states of the sampler and its iterator after the first batch, when they have drawn the pass's order."""

    def _iterate(self, states: dict[str, Any]) -> tuple[Iterator[Any], dict[str, Any]]:
        """The indices from some saved states on, and the objects that have such states."""
        outer = self._sampler
        # torch's batch sampler would hide the iterator of the sampler inside it.
        sampler = outer.sampler if type(outer) is BatchSampler else outer
        iterator = iterate_from(sampler, states.get("sampler", NO_STATE), states.get("iterator", NO_STATE))
        parts = {"sampler": sampler} | ({} if iterator is sampler else {"iterator": iterator})
        indices = stepping(iterator)
        return indices if sampler is outer else iter(BatchSampler(indices, outer.batch_size, outer.drop_last)), parts

    def _begin(self) -> Iterator[Any]:
        # A state from between passes may stand at the end of the last one, and then the first pass is empty.
        for _ in range(2 if any(map(has_state, _nested(self._sampler))) else 1):
            empty = True
            batches, parts = self._iterate({})
            for indices in batches:
                if empty and not any(map(_has_generator, _nested(self._sampler))):
                    self._after_first = {name: state_of(part) for name, part in parts.items() if _state_decides(part)}
                empty = False
                yield indices
            if not empty:
                return

    def skip(self, n: int) -> int:
        before = self._read
        with self._generators.in_use():
            for indices in islice(self._indices, n):
                # A sampler may refill one list for every batch.
                self._read, self._last = self._read + 1, indices[:] if type(indices) is list else indices
        return self._read - before

    def items(self) -> Iterator[Any]:
        while self.skip(1):
            yield self._last[:] if type(self._last) is list else self._last

    def mark(self) -> dict[str, Any]:
        mark = {"read": self._read, "last": Deferred(_digest, self._last)}
        return mark | {"after_first": self._after_first} if self._after_first else mark

    def replay(self, read: int, last: int, after_first: dict[str, Any] | None) -> None:
        # All ranks of a DistributedSampler stand at the same count, so one rank's state serves the others too.
        by_rank = any(isinstance(part, DistributedSampler) for part in _nested(self._sampler))
        # The last indices alone might be equal by chance, so the states have to repeat too.
        arrived = self.skip(read) == read and (by_rank or _digest(self._last) == last)
        if arrived and (by_rank or not after_first or same_state(self._after_first, after_first)):
            return
        if after_first:
            # The order was drawn when the pass began, from something that we do not see, and then kept in the state.
            self._generators = self._new_generators()
            with self._generators.in_use():
                self._indices, _ = self._iterate(after_first)
            self._read, self._after_first = 1, after_first
        if not after_first or self.skip(read - 1) < read - 1 or (read > 1 and _digest(self._last) != last):
            raise StateError(
                f"{type(_nested(self._sampler)[-1]).__name__} gives other indices than before the checkpoint, so "
                "resuming would repeat some samples and miss others.\nLet it draw from the global generators or a "
                "torch.Generator named `generator`, or give it state_dict and load_state_dict."
            )
