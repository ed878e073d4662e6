"""The datapipes that make several of one."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any, Literal, Self

from feedline.core import checks
from feedline.core.buffers import DEFAULT_BUFFER, BufferSize
from feedline.datapipes.base import IterDataPipe, T_co
from feedline.datapipes.planning import DryPlanner, Input, Planned, Planner, datapipe
from feedline.datapipes.stages import NumberedMap
from feedline.pipe import Pipe
from feedline.pipe.sources import items
from feedline.stages.branching.junction import Junction, Outside


@dataclass(eq=False, repr=False)
class Shared(Planned[Any]):
    """What the branches of a fork, demux or unzip have in common. Only they are iterated."""

    main_datapipe: Input
    num_instances: int
    buffer_size: BufferSize

    def _split(self, pipe: Pipe[Any]) -> list[Pipe[Any]]:
        raise NotImplementedError

    def __post_init__(self) -> None:
        if type(self.buffer_size) is int and self.buffer_size == 0:
            self.buffer_size = 1  # TorchData does not count the item that the branches are at.
        self._split(DryPlanner()(self.main_datapipe))

    def _plan(self, plan: Planner) -> Pipe[Any]:
        raise TypeError(f"{self!r} is what several branches share, and has no items of its own.\nIterate a branch.")

    def _pipes(self, plan: Planner) -> list[Pipe[Any]]:
        pipes = self._split(plan.reseeded(plan(self.main_datapipe)))
        if plan.purpose == "loop":
            junction = pipes[0]._stage
            while not isinstance(junction, Junction):
                junction = junction.inputs[0]
            # Each loop has a plan of its own, and they find the pass that they share here.
            object.__setattr__(junction, "outside", self._keep(Outside))
        return pipes

    def _length_of(self, instance_id: int) -> int:
        return len(self._pipes(DryPlanner())[instance_id])

    def branches(self, ids: Sequence[int] | None = None) -> list[Any]:
        return [Branch(self, instance_id) for instance_id in (range(self.num_instances) if ids is None else ids)]


@datapipe()
class Branch(Planned[T_co]):
    """One output of a fork, demux or unzip."""

    main_datapipe: Shared
    instance_id: int

    def __post_init__(self) -> None:
        pass

    def _plan(self, plan: Planner) -> Pipe[Any]:
        shared = self.main_datapipe
        return plan.once(shared, partial(shared._pipes, plan))[self.instance_id]

    def _drawn_as(self) -> Shared:
        return self.main_datapipe

    def __len__(self) -> int:
        return self.main_datapipe._length_of(self.instance_id)


@datapipe()
class _Fork(Shared):
    copy: Literal["shallow", "deep"] | None

    def _split(self, pipe: Pipe[Any]) -> list[Pipe[Any]]:
        return pipe.fork(self.num_instances, self.buffer_size, self.copy)


@datapipe("fork")
class Forker(IterDataPipe[Any]):
    """`Pipe.fork`. It gives a list of datapipes, or for one instance the input itself.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> a, b = IterableWrapper("xy").fork(2)
    >>> list(a), list(b), a.main_datapipe is b.main_datapipe, a.main_datapipe.main_datapipe
    (['x', 'y'], ['x', 'y'], True, IterableWrapper)
    """

    def __new__(
        cls,
        datapipe: Input,
        num_instances: int,
        buffer_size: BufferSize = DEFAULT_BUFFER,
        copy: Literal["shallow", "deep"] | None = None,
    ) -> Any:
        shared = _Fork(datapipe, num_instances, buffer_size, copy)
        return datapipe if num_instances == 1 else shared.branches()


@datapipe()
class _Demux(Shared):
    classifier_fn: Callable[[Any], int | None]
    drop_none: bool

    def _split(self, pipe: Pipe[Any]) -> list[Pipe[Any]]:
        return pipe.demux(self.num_instances, self.classifier_fn, self.drop_none, self.buffer_size)


@datapipe("demux")
class Demultiplexer(IterDataPipe[Any]):
    """`Pipe.demux`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> [list(branch) for branch in IterableWrapper(range(5)).demux(2, lambda x: x % 2)]
    [[0, 2, 4], [1, 3]]
    """

    def __new__(
        cls,
        datapipe: Input,
        num_instances: int,
        classifier_fn: Callable[[Any], int | None],
        drop_none: bool = False,
        buffer_size: BufferSize = DEFAULT_BUFFER,
    ) -> Any:
        return _Demux(datapipe, num_instances, buffer_size, classifier_fn, drop_none).branches()


def _with_turn(turns: int, item: Any, number: int, key: int) -> tuple[int, Any]:
    return number % turns, item


@datapipe()
class _RoundRobin(Shared):
    def _split(self, pipe: Pipe[Any]) -> list[Pipe[Any]]:
        turns = Pipe[Any](NumberedMap(pipe._stage, partial(_with_turn, self.num_instances), "round_robin_demux"))
        branches = turns.demux(self.num_instances, itemgetter(0), buffer_size=self.buffer_size)
        return [branch.map(itemgetter(1), inline=True) for branch in branches]

    def _length_of(self, instance_id: int) -> int:
        return len(range(instance_id, len(DryPlanner()(self.main_datapipe)), self.num_instances))


@datapipe("round_robin_demux")
class RoundRobinDemultiplexer(IterDataPipe[Any]):
    """`demux` that deals the items to the branches in turn.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> [list(branch) for branch in IterableWrapper("abc").round_robin_demux(2)]
    [['a', 'c'], ['b']]
    """

    def __new__(cls, datapipe: Input, num_instances: int, buffer_size: BufferSize = DEFAULT_BUFFER) -> Any:
        shared = _RoundRobin(datapipe, num_instances, buffer_size)
        return [datapipe] if num_instances == 1 else shared.branches()


def kept_columns(sequence_length: int, columns_to_skip: Sequence[int] | None) -> list[int]:
    items(()).unzip(sequence_length, columns_to_skip=columns_to_skip)  # It checks the arguments.
    return [column for column in range(sequence_length) if column not in (columns_to_skip or ())]


@datapipe()
class _Unzip(Shared):
    columns: list[int]

    def _split(self, pipe: Pipe[Any]) -> list[Pipe[Any]]:
        skipped = set(range(self.num_instances)) - set(self.columns)
        found = dict(zip(self.columns, pipe.unzip(self.num_instances, self.buffer_size, skipped), strict=True))
        return [found.get(column, found[self.columns[0]]) for column in range(self.num_instances)]


@datapipe("unzip")
class UnZipper(IterDataPipe[Any]):
    """`Pipe.unzip`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> [list(column) for column in IterableWrapper([("a", 1), ("b", 2)]).unzip(2)]
    [['a', 'b'], [1, 2]]
    """

    def __new__(
        cls,
        source_datapipe: Input,
        sequence_length: int,
        buffer_size: BufferSize = DEFAULT_BUFFER,
        columns_to_skip: Sequence[int] | None = None,
    ) -> Any:
        columns = kept_columns(sequence_length, columns_to_skip)
        return _Unzip(source_datapipe, sequence_length, buffer_size, columns).branches(columns)


def _same(item: Any, number: int, key: int) -> Any:
    return item


@datapipe()
class _Part(Planned[Any]):
    main_datapipe: Input
    weights: Mapping[Hashable, float]
    seed: int
    total_length: int | None
    target: Hashable
    key_fn: Callable[[Any], Any] | None

    def __post_init__(self) -> None:
        DryPlanner()(self.main_datapipe)
        self._plan(Planner(self, "check"))

    def override_seed(self, seed: int) -> Self:
        """Split by another seed from the next pass on. Give the other parts the same one."""
        self.seed = checks.integer("seed", seed)
        return self

    @property
    def _goes_by_position(self) -> bool:
        return self.key_fn is None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        # As a stream, because the parts of an indexed pipe would not keep its order.
        stream = Pipe[Any](NumberedMap(plan(self.main_datapipe)._stage, _same, "random_split"))
        parts = stream.random_split(self.weights, self.seed, self.key_fn, total_length=self.total_length)
        return parts[list(self.weights).index(self.target)]


@datapipe("random_split")
class RandomSplitter(IterDataPipe[Any]):
    """`Pipe.random_split`, with each part in the input's order.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> train, valid = IterableWrapper(range(10)).random_split({"train": 0.8, "valid": 0.2}, seed=0)
    >>> len(train), sorted([*train, *valid]) == list(range(10))
    (8, True)
    """

    def __new__(
        cls,
        source_datapipe: Input,
        weights: Mapping[Hashable, float],
        seed: int,
        total_length: int | None = None,
        target: Hashable = None,
        *,
        key_fn: Callable[[Any], Any] | None = None,
    ) -> Any:
        if not isinstance(weights, Mapping) or not weights:
            raise TypeError(f"weights must be a dict with a number for each part, not {weights!r}.")
        if target is not None and target not in weights:
            raise KeyError(f"target={target!r} is not one of the parts {list(weights)}.")
        parts = {name: _Part(source_datapipe, weights, seed, total_length, name, key_fn) for name in weights}
        return list(parts.values()) if target is None else parts[target]
