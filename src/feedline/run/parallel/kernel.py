"""What runs in a worker: a run of per-item stages, fused into one function of a chunk of items."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, MutableSequence, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from feedline.core.buffers import size_of
from feedline.stages.batched_map import takes_many
from feedline.stages.collate import Collate
from feedline.stages.maps import Step
from feedline.workers.blocks import BatchFiller
from feedline.workers.failures import Caught
from feedline.workers.pool import UNTIMED
from feedline.workers.stacks import deferring

_MOST_PARTS = 65_536
_MOST_BYTES = 128 * 2**20


class Work(NamedTuple):
    items: list[Any]
    """A `Halt` stands in for one whose result nobody will look at."""
    numbers: Sequence[int]
    members: list[list[int]] | None
    """When the items are batches, the numbers of their members. Any further members have been mapped already."""
    keys: Sequence[int]
    """For each step, the key of its random numbers."""
    steps: int
    """How many steps to run. Items that are being skipped need only those that may drop them."""
    results: list[Any]
    """Empty, and filled as the work goes on, so that a thread's results outlast its timeout."""
    pickled: bool
    """The results will be pickled."""


class Halt(NamedTuple):
    """Stands in for the result of an item that did not come through a step."""

    step: int
    caught: Caught | None = None
    """The error. With none, a filter dropped the item, or else `too_long` holds it."""
    member: int | None = None
    too_long: tuple[Any] | None = None


@dataclass
class CutShort:
    """The parts that a `flatmap` function gave before it raised."""

    parts: list[Any]
    caught: Caught

    def __iter__(self) -> Iterator[Any]:
        yield from self.parts
        raise self.caught.restore()


@dataclass(frozen=True)
class Kernel:
    steps: tuple[Step, ...]
    batch_at: int = 0
    """The steps before this one run on each member of a batch."""

    @property
    def seeds_globals(self) -> bool:
        return any(step.random == "globals" for step in self.steps)

    def prepare(self) -> None:
        for step in self.steps:
            step.prepare()

    def import_torch(self, beacon: MutableSequence[int]) -> None:
        """Keep that out of the timeout. It is no part of `prepare`, since a worker may never be sent a batch."""
        if self._makes_tensors and "torch" not in sys.modules:
            beacon[1] = UNTIMED
            with suppress(ImportError):  # The step says what to install.
                import torch  # noqa: F401

    @cached_property
    def _makes_tensors(self) -> bool:
        return any(isinstance(step.fn, Collate) and step.fn.to == "torch" for step in self.steps)

    @cached_property
    def calls(self) -> Calls:
        return [(index, step, step.call) for index, step in enumerate(self.steps)]

    @cached_property
    def _is_one_map(self) -> bool:
        return len(self.steps) == 1 and is_plain(self.steps[0])

    def __call__(self, work: Work, beacon: MutableSequence[int]) -> list[Any]:
        self.import_torch(beacon)
        calls = self.calls[: work.steps]
        if work.pickled and calls and isinstance(calls[-1][2], Collate):
            calls[-1] = (*calls[-1][:2], deferring(calls[-1][2]))
        if work.members is None and len(work.items) > 1 and any(takes_many(call) for _, _, call in calls):
            work.results.extend(_through_together(calls, work.items, work.numbers, work.keys, beacon))
            return work.results
        if self._is_one_map and calls and work.members is None and Halt not in map(type, work.items):
            return _map(calls[0][2], work, beacon)
        batch_at = 0 if work.members is None else self.batch_at
        each, whole = calls[:batch_at], calls[batch_at:]
        results = work.results
        stacked = work.pickled and len(whole) == 1 and _only_stacks(whole[0][1].fn)
        for element, item in enumerate(work.items):
            beacon[0] = element
            if work.members is not None and type(item) is not Halt:
                item = _through_batch(each, item, work.members[element], work.keys, beacon, stacked)
            if type(item) is not Halt:
                beacon[2] = work.numbers[element]
                item = through(whole, item, work.numbers[element], work.keys, beacon)
            results.append(item)
        return results


Calls = list[tuple[int, Step, Callable[..., Any]]]


def is_plain(step: Step) -> bool:
    """Whether a step's result is just that of its function."""
    return not (step.random or step.filters or step.expands)


def _map(call: Callable[..., Any], work: Work, beacon: MutableSequence[int]) -> list[Any]:
    """The usual case on threads, where the loop's own time is taken from the caller."""
    results = work.results
    beacon[1] = 0
    for element, item in enumerate(work.items):
        beacon[0], beacon[2] = element, work.numbers[element]
        try:
            results.append(call(item))
        except Exception as error:
            results.append(Halt(0, Caught(error)))
    return results


def _through_together(
    calls: Calls, items: list[Any], numbers: Sequence[int], keys: Sequence[int], beacon: MutableSequence[int]
) -> list[Any]:
    """Take all the items through one step after another, so that a `BatchedMap`'s function gets them in one call."""
    items = list(items)
    for each in calls:
        going = [at for at, item in enumerate(items) if type(item) is not Halt]
        if takes_many(call := each[2]):
            beacon[0], beacon[1], beacon[2] = -1, each[0], -1  # If it hangs or crashes, the items are sent singly.
            with suppress(Exception):  # Calling it on each finds the item at fault.
                for at, result in zip(going, call.many([items[at] for at in going]), strict=True):
                    items[at] = result
                continue
        for at in going:
            beacon[0], beacon[2] = at, numbers[at]
            items[at] = through([each], items[at], numbers[at], keys, beacon)
    return items


def _only_stacks(fn: object) -> bool:
    return isinstance(fn, Collate) and fn.pad is None and fn.dtype is None


def _through_batch(
    calls: Calls, batch: list[Any], numbers: list[int], keys: Sequence[int], beacon: MutableSequence[int], stacked: bool
) -> Any:
    results: list[Any] = []
    filler = BatchFiller(len(batch)) if stacked and len(numbers) == len(batch) else None
    for item, number in zip(batch, numbers, strict=False):
        beacon[2] = number
        result = through(calls, item, number, keys, beacon)
        if type(result) is Halt:
            return result._replace(member=len(results))
        results.append(result if filler is None else filler.moved(result, len(results)))
        del result  # The next member can then have its memory.
    return results + batch[len(results) :]


def through(
    calls: Calls, item: Any, number: int, keys: Sequence[int], beacon: MutableSequence[int], first_step: int = 0
) -> Any:
    """One item's result, or its `Halt`. The beacon shows each step's index, counted from `first_step`."""
    for index, step, call in calls:
        beacon[1] = first_step + index
        try:
            result = call(item) if step.random is None else step.call_randomly(item, keys[index], number)
            if step.filters:
                if not result:
                    return Halt(index)
            elif step.expands:
                parts = _gather(result)
                return Halt(index, too_long=(item,)) if parts is None else parts
            else:
                item = result
        except Exception as error:
            return Halt(index, Caught(error))
    return item


def _gather(parts: Iterable[Any]) -> Iterable[Any] | None:
    """Run a generator to its end. One that may be endless, or as large as a file, is left to the caller to stream."""
    if not isinstance(parts, Iterator) and hasattr(parts, "__len__"):
        return parts if isinstance(parts, list | tuple | range) or hasattr(parts, "shape") else list(parts)
    gathered, nbytes, iterator = [], 0, iter(parts)
    try:
        for part in iterator:
            gathered.append(part)
            nbytes += size_of(part)
            if len(gathered) > _MOST_PARTS or nbytes > _MOST_BYTES:
                return None
    except Exception as error:
        return CutShort(gathered, Caught(error))
    return gathered


@dataclass(frozen=True)
class AsyncKernel(Kernel):
    """One step whose function is a coroutine function."""

    async def __call__(self, work: Work, beacon: MutableSequence[int]) -> list[Any]:  # type: ignore[override]
        (step,) = self.steps
        results = []
        for element, item in enumerate(work.items):
            beacon[0], beacon[1], beacon[2] = element, 0, work.numbers[element]
            try:
                if step.columns is None:
                    results.append(await step.fn(item))
                else:
                    results.append(step.columns.write(item, await step.fn(*step.columns.read(item))))
            except Exception as error:
                results.append(Halt(0, Caught(error)))
        return results
