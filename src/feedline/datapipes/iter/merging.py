"""The datapipes that make one of several."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Hashable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar

from feedline.core import checks
from feedline.core.buffers import DEFAULT_BUFFER, BufferSize
from feedline.datapipes.base import IterDataPipe, MapDataPipe, functional_datapipe
from feedline.datapipes.planning import DryPlanner, Input, Planned, Planner, datapipe
from feedline.pipe import Pipe
from feedline.pipe.merging import mix
from feedline.stages.maps import Map


def _checked(source: Any) -> Input:
    """For the inputs at which TorchData refuses a plain iterable."""
    if not isinstance(source, IterDataPipe):
        advice = "Call its to_iter_datapipe()" if isinstance(source, MapDataPipe) else "Wrap it in IterableWrapper"
        raise TypeError(f"Expected a feedline IterDataPipe, and got a {type(source).__name__}.\n{advice}.")
    return source


class _Several(Planned[Any]):
    _native: ClassVar[Callable[..., Pipe[Any]]]
    _takes_iterables: ClassVar[bool] = False

    def __init__(self, *datapipes: Input) -> None:
        if not datapipes:
            raise ValueError(f"{self!r} needs at least one datapipe.")
        self.datapipes = datapipes if self._takes_iterables else tuple(map(_checked, datapipes))
        self.__post_init__()

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return type(self)._native(*map(plan, self.datapipes))


@functional_datapipe("concat")
class Concater(_Several):
    """`Pipe.concat`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").concat(IterableWrapper("c")))
    ['a', 'b', 'c']
    """

    def _plan(self, plan: Planner) -> Pipe[Any]:
        # Joined one at a time, as in a loop, many datapipes would nest deeper than Python's stack allows.
        parts = deque(self.datapipes)
        while type(first := parts[0]) is Concater:
            parts.popleft()
            parts.extendleft(reversed(first.datapipes))
        return Pipe.concat(*map(plan, parts))

    def __post_init__(self) -> None:
        """Planning it would visit all the datapipes that it has joined before."""


@functional_datapipe("zip")
class Zipper(_Several):
    """`Pipe.zip`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").zip(IterableWrapper(range(5))))
    [('a', 0), ('b', 1)]
    """

    _native = Pipe.zip


@functional_datapipe("mux")
class Multiplexer(_Several):
    """`Pipe.mux`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").mux(IterableWrapper([1])))
    ['a', 1]
    """

    _native = Pipe.mux
    _takes_iterables = True


@functional_datapipe("mux_longest")
class MultiplexerLongest(_Several):
    """`Pipe.mux_longest`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").mux_longest(IterableWrapper([1])))
    ['a', 1, 'b']
    """

    _native = Pipe.mux_longest
    _takes_iterables = True


@datapipe("zip_longest")
class ZipperLongest(_Several):
    """`Pipe.zip_longest`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").zip_longest(IterableWrapper([1]), fill_value=0))
    [('a', 1), ('b', 0)]
    """

    def __init__(self, *datapipes: Input, fill_value: Any = None) -> None:
        self.fill_value = fill_value
        super().__init__(*datapipes)

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return Pipe.zip_longest(*map(plan, self.datapipes), fill_value=self.fill_value)


@datapipe("zip_with_iter")
class IterKeyZipper(Planned[Any]):
    """`Pipe.zip_with_iter`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper(["a1", "b1"]).zip_with_iter(IterableWrapper(["b2", "a2"]), lambda name: name[0]))
    [('a1', 'a2'), ('b1', 'b2')]
    """

    source_datapipe: Input
    ref_datapipe: Input
    key_fn: Callable[[Any], Hashable]
    ref_key_fn: Callable[[Any], Hashable] | None = None
    keep_key: bool = False
    buffer_size: BufferSize = DEFAULT_BUFFER
    merge_fn: Callable[[Any, Any], Any] | None = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        reference = plan(_checked(self.ref_datapipe))
        joined = plan(self.source_datapipe).zip_with_iter(
            reference, self.key_fn, self.ref_key_fn, self.keep_key, self.buffer_size, self.merge_fn
        )
        last = joined._stage
        return Pipe(replace(last, inline=plan.inline(self))) if isinstance(last, Map) else joined


def _pair(item: Any, found: Any) -> tuple[Any, Any]:
    return item, found


def _looked_up(table: Any, key_fn: Callable[[Any], Any], merge: Callable[..., Any], keep_key: bool, item: Any) -> Any:
    key = key_fn(item)
    try:
        found = table[key]
    except LookupError as error:
        raise KeyError(f"key_fn gave {key!r}, which map_datapipe does not have.") from error
    return (key, merge(item, found)) if keep_key else merge(item, found)


@datapipe("zip_with_map")
class MapKeyZipper(Planned[Any]):
    """Pairs each item with `map_datapipe[key_fn(item)]`, or joins the two by `merge_fn`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> from feedline.datapipes.map import SequenceWrapper
    >>> list(IterableWrapper("ba").zip_with_map(SequenceWrapper({"a": 1, "b": 2}), str))
    [('b', 2), ('a', 1)]
    """

    source_iterdatapipe: Input
    map_datapipe: MapDataPipe[Any]
    key_fn: Callable[[Any], Any]
    merge_fn: Callable[[Any, Any], Any] | None = None
    keep_key: bool = False

    def _plan(self, plan: Planner) -> Pipe[Any]:
        if not isinstance(self.map_datapipe, MapDataPipe):
            kind = type(self.map_datapipe).__name__
            raise TypeError(f"map_datapipe must be a MapDataPipe, not a {kind}.\nWrap it in SequenceWrapper.")
        merge = _pair if self.merge_fn is None else checks.function("merge_fn", self.merge_fn)
        fn = partial(_looked_up, self.map_datapipe, checks.function("key_fn", self.key_fn), merge, self.keep_key)
        return Pipe(Map(plan(self.source_iterdatapipe)._stage, fn, "zip_with_map", inline=True))


@datapipe()
class SampleMultiplexer(Planned[Any]):
    """`feedline.mix` until all the datapipes are exhausted.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> sorted(SampleMultiplexer({IterableWrapper("ab"): 3, IterableWrapper("c"): 1}, seed=0))
    ['a', 'b', 'c']
    """

    pipes_to_weights_dict: Mapping[Input, float]
    seed: int | None = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        weights = self.pipes_to_weights_dict
        if any(weight <= 0 for weight in weights.values()):
            raise ValueError(f"Each weight must be above 0, and they are {list(weights.values())}.")
        named = {str(number): source for number, source in enumerate(weights)}
        pipes = {name: plan(source) for name, source in named.items()}
        return mix(pipes, {name: weights[source] for name, source in named.items()}, seed=self.seed)

    def __len__(self) -> int:
        return sum(len(DryPlanner()(source)) for source in self.pipes_to_weights_dict)
