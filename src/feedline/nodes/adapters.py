"""Iterables, samplers and datasets as nodes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from feedline.core import checks, portable
from feedline.core.errors import StateError
from feedline.core.stream import drain
from feedline.nodes.base import VERSION, BaseNode, State, T, fields
from feedline.nodes.planned import PlannedNode, Planner
from feedline.nodes.source import resetting_for
from feedline.nodes.transforms import Mapper, ParallelMapper
from feedline.pipe import Pipe
from feedline.pipe.base import PipeBase
from feedline.pipe.sources import items
from feedline.stages.sources.own_state import NO_STATE, iterate_from, resumes_by_state, stepping


class _Iterable(BaseNode[T]):
    """Leaves it to the iterable what each new pass holds, which `items` would decide for it."""

    def __init__(self, iterable: Any) -> None:
        self._iterable = iterable
        self._iterator: Iterator[T] = iter(())
        self._num_yielded = 0

    def reset(self, initial_state: State | None = None) -> None:
        super().reset(initial_state)
        self._num_yielded = passed = 0
        own = NO_STATE
        if initial_state is not None:
            self._num_yielded = passed = fields(self, initial_state, num_yielded=int)[0]
            if resumes_by_state(self._iterable):
                own, passed = portable.pack(*fields(self, initial_state, iterable=object)), 0
        self._iterator = stepping(iterate_from(self._iterable, own))
        if (found := drain(self._iterator, passed)) < passed:
            raise StateError(
                f"The state is after item {passed:,}, and the {type(self._iterable).__name__} has only {found:,}.\n"
                "Resume with the data that the state was saved with."
            )

    def next(self) -> T:
        item = next(self._iterator)
        self._num_yielded += 1
        return item

    def get_state(self) -> State:
        own = {"iterable": self._iterable.state_dict()} if resumes_by_state(self._iterable) else {}
        return {"feedline": VERSION, "num_yielded": self._num_yielded, **own}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_iterator": iter(())}


class IterableWrapper(PlannedNode[T]):
    """An iterable or a pipe as a node. A `Stateful` iterable resumes through its own state.

    >>> list(IterableWrapper("ab")), list(IterableWrapper(fl.items("ab").map(str.upper)))
    (['a', 'b'], ['A', 'B'])
    """

    def __init__(self, iterable: Iterable[T]) -> None:
        if not hasattr(iterable, "__iter__") and not hasattr(iterable, "__getitem__"):
            raise TypeError(f"iterable must be iterable, and {iterable!r} is not.")
        self.iterable = iterable

    def _plan(self, plan: Planner) -> Pipe[T]:
        data = self.iterable
        if isinstance(data, PipeBase) or hasattr(type(data), "__feedline_pipe__"):
            return plan(data)
        if type(data) in (list, tuple, range, str):
            return items(data)
        if plan.native:
            return items(data, indexed=False)
        if resumes_by_state(data):
            # One that is told its epoch starts each of them afresh. Any other may go on from where it stopped.
            return plan(_Iterable(data)) if hasattr(data, "set_epoch") else plan.putting_back(_Iterable(data))
        # Behind a function, so that the program stays in charge of the iterable's `set_epoch`.
        return items(partial(iter, data))


class SamplerWrapper(_Iterable[T]):
    """A sampler as a node. Each pass calls its `set_epoch`, if it has one, with the next epoch.

    >>> node = SamplerWrapper(range(2), initial_epoch=5)
    >>> list(node), node.reset(), node.epoch
    ([0, 1], None, 6)

    Args:
        epoch_updater: Returns the epoch that follows a given one. By default it adds 1.
    """

    NUM_YIELDED_KEY = "num_yielded"
    EPOCH_KEY = "epoch"

    def __init__(
        self, sampler: Iterable[T], initial_epoch: int = 0, epoch_updater: Callable[[int], int] | None = None
    ) -> None:
        super().__init__(sampler)
        self.sampler = sampler
        self.epoch = self._initial_epoch = checks.integer("initial_epoch", initial_epoch)
        self.epoch_updater = None if epoch_updater is None else checks.function("epoch_updater", epoch_updater)
        self._started = False

    def reset(self, initial_state: State | None = None) -> None:
        if initial_state is not None:
            (self.epoch,) = fields(self, initial_state, epoch=int)
        elif (outer := resetting_for.get()) is not None:
            self.epoch = self._later(self._initial_epoch, sum(outer.passes))
        else:
            self.epoch = self._later(self.epoch, self._started)
        if hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(self.epoch)
        super().reset(initial_state)
        self._started = self._num_yielded > 0

    def _later(self, epoch: int, passes: int) -> int:
        if self.epoch_updater is None:
            return epoch + passes
        for _ in range(passes):
            epoch = self.epoch_updater(epoch)
        return epoch

    def next(self) -> T:
        self._started = True
        return super().next()

    def get_state(self) -> State:
        return super().get_state() | {"epoch": self.epoch}


def MapStyleWrapper(map_dataset: Any, sampler: Iterable[Any]) -> ParallelMapper[Any]:
    """A node that yields `map_dataset[key]` for each key that the sampler gives.

    >>> list(MapStyleWrapper("abc", [2, 0]))
    ['c', 'a']
    """
    return Mapper(SamplerWrapper(sampler), map_dataset.__getitem__)
