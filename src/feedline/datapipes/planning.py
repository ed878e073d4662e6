"""From a graph of datapipes to a native plan."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, ClassVar, Literal, Self, TypeVar, dataclass_transform

from feedline.core import checks
from feedline.core.stage import Length, Share, Stage, walk
from feedline.datapipes import pytorch
from feedline.datapipes.base import IterDataPipe, MapDataPipe, T_co, own_iter
from feedline.datapipes.custom import custom_stage, inherited_seed, stand_in_for
from feedline.datapipes.graph import reachable, streams_read_by
from feedline.datapipes.stages import Reseeded
from feedline.pipe import Pipe
from feedline.pipe.sources import items

T = TypeVar("T")
Input = IterDataPipe[Any]


class Planned(IterDataPipe[T_co]):
    """A built-in datapipe. It holds its arguments, and says which native stages it stands for."""

    _gives_streams: ClassVar[bool | None] = None
    """Whether its items hold streams that cannot leave the process. With `None`, they do if its inputs' do."""
    _reads_streams: ClassVar[bool] = False
    _opens_block: ClassVar[int] = 0
    """1 where a cache block starts, and -1 where it ends."""
    _runs_own_inputs: ClassVar[bool] = False
    """In a plain `for` loop, its inputs are iterated apart from the plan that it is in."""

    @property
    def _goes_by_position(self) -> bool:
        """Whether it needs each record at the same place in every pass."""
        return False

    def _plan(self, plan: Planner) -> Pipe[Any]:
        raise NotImplementedError

    def __post_init__(self) -> None:
        """Have the native operation check the arguments."""
        self._plan(DryPlanner())

    def __len__(self) -> int:
        try:
            return len(self._plan(DryPlanner()))
        except TypeError:
            raise TypeError(f"{self!r} has no len(): only reading would tell.\nGive it one with set_length.") from None


class Nominal(Planned[T_co]):
    """Its length is what its `length` argument says."""

    def __len__(self) -> int:
        length: int = vars(self).get("length", -1)
        if length == -1:
            raise TypeError(f"{self!r} has no len(): only reading would tell.\nGive it one with set_length.")
        return length


class Random(Planned[T_co]):
    _enabled = True
    _seed: int | None = None

    def set_shuffle(self, shuffle: bool = True) -> Self:
        """Switch the shuffling on or off."""
        self._enabled = shuffle
        return self

    def set_seed(self, seed: int) -> Self:
        """Seed the next pass of a `for` loop, or every epoch of a loader."""
        self._seed = checks.integer("seed", seed)
        return self


@dataclass_transform(eq_default=False, field_specifiers=(field,))
def datapipe(method: str | None = None, *, of: Any = None) -> Callable[[type[T]], type[T]]:
    """Make the fields of a class its arguments, unless it has an `__init__`, and give it a method form."""

    def build(cls: type[T]) -> type[T]:
        if "__init__" not in vars(cls):
            dataclass(eq=False, repr=False, match_args=False)(cls)
        if method is not None:
            owner = of or (MapDataPipe if issubclass(cls, MapDataPipe) else IterDataPipe)
            owner.register_datapipe_as_function(method, cls)
        return cls

    return build


def is_built_in(source: Input) -> bool:
    return isinstance(source, Planned) and own_iter(source) is None


class Planner:
    """Call it with a datapipe for its pipe. A datapipe that is read in several places gives one stage.

    For a `"loop"`, users' datapipes run as they are, and iterate their inputs by themselves. For a `"loader"`, they are
    stages over their inputs, so that lanes and workers reach those. A `"check"` touches no data.
    """

    def __init__(self, root: Input, purpose: Literal["loop", "loader", "check"]) -> None:
        self.purpose = purpose
        self.graph = reachable([root], lambda each: self._planned_inputs(each) if each is not root else _inputs(each))
        self._done: dict[int, Any] = {}
        readers = [each for each in self.graph if isinstance(each, Planned) and each._reads_streams]
        feeding = reachable([source for reader in readers for source in _inputs(reader)], _passed_on)
        self._feeds_a_reader = {id(each) for each in feeding}

    def _planned_inputs(self, source: Input) -> list[Input]:
        apart = source._runs_own_inputs if isinstance(source, Planned) and is_built_in(source) else not in_block(source)
        return [] if apart and self.purpose == "loop" else _inputs(source)

    def __call__(self, source: Input) -> Pipe[Any]:
        return self.once(source, partial(self._pipe, source))

    def once(self, source: Input, make: Callable[[], T]) -> T:
        if id(source) not in self._done:
            self._done[id(source)] = make()
        made: T = self._done[id(source)]
        return made

    def _pipe(self, source: Input) -> Pipe[Any]:
        if not isinstance(source, IterDataPipe):
            return Pipe(_LengthOnly(source)) if self.purpose == "check" else items(in_agreed_order(source))
        if (stand_in := stand_in_for(source)) is not None:
            return items(partial(iter, stand_in))
        if self.purpose == "check" and not _inputs(source):
            return Pipe(_LengthOnly(source))
        if isinstance(source, Planned) and is_built_in(source):
            return source._plan(self)
        if own_iter(source) is None:
            raise NotImplementedError(f"{type(source).__name__} must define __iter__.")
        if self.purpose == "loop" and not in_block(source):
            return items(_Iterating(source))
        # A subclass of a built-in datapipe reads its inputs through `super()`, which is a pass of its own.
        inputs = [] if isinstance(source, Planned) and not in_block(source) else _inputs(source)
        return Pipe(custom_stage(source, [(each, self(each)._stage) for each in inputs], in_block(source)))

    @cached_property
    def seed(self) -> int:
        """The seed of a pass that no loader gives one."""
        seed = inherited_seed()
        return pytorch.fresh_seed() if seed is None else seed

    def reseeded(self, pipe: Pipe[T]) -> Pipe[T]:
        """The pipe as a loop runs it, which is with new random numbers each time."""
        draws = self.purpose == "loop" and any(stage.draws for stage in walk(pipe._stage))
        return Pipe(Reseeded(pipe._stage, self.seed)) if draws else pipe

    def inline(self, source: Input) -> bool:
        """Whether a datapipe's function has to stay in this process, because open streams go into it or come out."""
        before = reachable(_inputs(source), _passed_on)
        return id(source) in self._feeds_a_reader or any(getattr(each, "_gives_streams", False) for each in before)

    def steady(self, source: Input) -> bool:
        """Whether a datapipe has to give the same order in every pass."""
        needy: list[Input] = [each for each in self.graph if isinstance(each, Planned) and each._goes_by_position]
        cached = self.purpose == "loader" and in_block(source)
        return cached or any(each is source for each in reachable(needy, _inputs))


class DryPlanner(Planner):
    """Plans one datapipe over stand-ins for its inputs, to check its arguments or to work out its length."""

    def __init__(self) -> None:
        self.purpose, self.graph, self._done = "check", [], {}

    def __call__(self, source: Input) -> Pipe[Any]:
        if not (hasattr(type(source), "__iter__") or hasattr(type(source), "__getitem__")):
            raise TypeError(f"Expected a datapipe or another iterable, and got {source!r:.60}.")
        return Pipe(_LengthOnly(source))

    def inline(self, source: Input) -> bool:
        return False


_inputs = streams_read_by


def in_agreed_order(data: Any) -> Any:
    """Ranks must agree on the order, and a set's differs from one process to the next."""
    if not isinstance(data, set | frozenset):
        return data
    return sorted(data) if set(map(type, data)) == {int} else sorted(data, key=repr)


def _passed_on(source: Input) -> list[Input]:
    return _inputs(source) if isinstance(source, Planned) and source._gives_streams is None else []


def in_block(source: Input) -> bool:
    """Whether a datapipe lies between `on_disk_cache` and its `end_caching`."""
    depth = 0
    for each in reachable([source], lambda each: _inputs(each)[:1]):
        if (depth := depth + getattr(each, "_opens_block", 0)) > 0:
            return True
    return False


class _Iterating:
    def __init__(self, source: Input) -> None:
        self.__name__ = type(source).__name__
        self._source = source

    def __call__(self) -> Any:
        # A generator, so that a datapipe that is its own iterator does not look used up on its second pass.
        iterator = iter(self._source)
        while (item := next(iterator, self)) is not self:
            yield item


@dataclass(frozen=True, eq=False, repr=False)
class _LengthOnly(Stage):
    source: Any

    @cached_property
    def _length(self) -> Length:
        try:
            return len(self.source)
        except (TypeError, NotImplementedError):
            return None

    def length(self, share: Share) -> Length:
        return self._length
