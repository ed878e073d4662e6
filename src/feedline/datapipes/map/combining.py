"""The map-style datapipes that look their items up in others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from operator import itemgetter
from typing import Any

from feedline.core import checks
from feedline.datapipes.base import DataChunk, MapDataPipe, T_co
from feedline.datapipes.iter.branching import kept_columns
from feedline.datapipes.iter.sources import MapToIterConverter
from feedline.datapipes.map.sources import keyed
from feedline.datapipes.planning import Planner, Random, datapipe
from feedline.pipe import Pipe


def _same(item: Any) -> Any:
    return item


def _position(owner: Any, index: int) -> int:
    if not -(size := len(owner)) <= index < size:
        raise IndexError(f"{owner!r} has {size:,} items, and so none at index {index:,}.")
    return index % size


@datapipe("map")
class Mapper(MapDataPipe[T_co]):
    """`fn(datapipe[index])`.

    >>> from feedline.datapipes.map import SequenceWrapper
    >>> SequenceWrapper("ab").map(str.upper)[1]
    'B'
    """

    def __init__(self, datapipe: MapDataPipe[Any], fn: Callable[[Any], T_co] = _same) -> None:
        self.datapipe, self.fn = keyed(datapipe), checks.function("fn", fn)

    def __getitem__(self, index: Any) -> T_co:
        return self.fn(self.datapipe[index])

    def __len__(self) -> int:
        return len(self.datapipe)


@datapipe("batch")
class Batcher(MapDataPipe[Any]):
    """Lists of `batch_size` neighbouring items.

    >>> from feedline.datapipes.map import SequenceWrapper
    >>> SequenceWrapper("abc").batch(2)[1]
    ['c']
    """

    def __init__(
        self, datapipe: MapDataPipe[Any], batch_size: int, drop_last: bool = False, wrapper_class: Any = DataChunk
    ) -> None:
        self.datapipe, self.batch_size = keyed(datapipe), checks.positive("batch_size", batch_size)
        self.drop_last, self.wrapper_class = drop_last, checks.function("wrapper_class", wrapper_class)

    def __getitem__(self, index: int) -> Any:
        start, batch = (_position(self, index) if index < 0 else index) * self.batch_size, []
        try:
            for position in range(start, start + self.batch_size):
                batch.append(self.datapipe[position])
        except IndexError:
            if not batch or self.drop_last:
                raise IndexError(f"{self!r} has no batch at index {index:,}.") from None
        return self.wrapper_class(batch)

    def __len__(self) -> int:
        whole, rest = divmod(len(self.datapipe), self.batch_size)
        return whole + (rest > 0 and not self.drop_last)


def _several(name: str, datapipes: Sequence[Any]) -> tuple[Any, ...]:
    for source in datapipes:
        if not isinstance(source, MapDataPipe):
            raise TypeError(f"Expected a MapDataPipe, and got a {type(source).__name__}.\nWrap it in SequenceWrapper.")
    if not datapipes:
        raise ValueError(f"{name} needs at least one datapipe.")
    return tuple(datapipes)


@datapipe("concat")
class Concater(MapDataPipe[Any]):
    """The items of one datapipe after those of another.

    >>> from feedline.datapipes.map import SequenceWrapper
    >>> SequenceWrapper("ab").concat(SequenceWrapper("c"))[2]
    'c'
    """

    def __init__(self, *datapipes: MapDataPipe[Any]) -> None:
        self.datapipes = _several("concat", datapipes)

    def __getitem__(self, index: int) -> Any:
        left = _position(self, index)
        for source in self.datapipes:
            if left < len(source):
                break
            left -= len(source)
        return source[left]

    def __len__(self) -> int:
        return sum(map(len, self.datapipes))


@datapipe("zip")
class Zipper(MapDataPipe[tuple[Any, ...]]):
    """A tuple of each datapipe's item at an index.

    >>> from feedline.datapipes.map import SequenceWrapper
    >>> SequenceWrapper("ab").zip(SequenceWrapper([1, 2]))[0]
    ('a', 1)
    """

    def __init__(self, *datapipes: MapDataPipe[Any]) -> None:
        self.datapipes = _several("zip", datapipes)

    def __getitem__(self, index: Any) -> tuple[Any, ...]:
        return tuple([source[index] for source in self.datapipes])

    def __len__(self) -> int:
        return min(map(len, self.datapipes))


@datapipe("unzip")
class UnZipper(MapDataPipe[Any]):
    """Gives a list with one datapipe for each field of the items, apart from `columns_to_skip`.

    >>> from feedline.datapipes.map import SequenceWrapper
    >>> letters, numbers = SequenceWrapper([("a", 1)]).unzip(2)
    >>> numbers[0]
    1
    """

    def __new__(  # type: ignore[misc]
        cls, source_datapipe: MapDataPipe[Any], sequence_length: int, columns_to_skip: Sequence[int] | None = None
    ) -> list[Mapper[Any]]:
        return [Mapper(source_datapipe, itemgetter(each)) for each in kept_columns(sequence_length, columns_to_skip)]


@datapipe("shuffle", of=MapDataPipe)
class Shuffler(Random[T_co]):
    """An `IterDataPipe` over all the items, or those at `indices`, in a new order on each pass.

    >>> from feedline.datapipes.map import SequenceWrapper
    >>> sorted(SequenceWrapper("abc").shuffle())
    ['a', 'b', 'c']
    """

    datapipe: MapDataPipe[T_co]
    _: KW_ONLY
    indices: Sequence[Any] | None = None

    def __post_init__(self) -> None:
        keyed(self.datapipe)

    def _plan(self, plan: Planner) -> Pipe[Any]:
        pipe = MapToIterConverter(self.datapipe, self.indices)._plan(plan)
        return pipe.shuffle(seed=self._seed) if self._enabled else pipe

    def __len__(self) -> int:
        return len(MapToIterConverter(self.datapipe, self.indices))
