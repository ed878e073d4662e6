"""The map-style datapipes that hold their items."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

from feedline.core import checks
from feedline.datapipes.base import IterDataPipe, MapDataPipe, T_co
from feedline.datapipes.iter.sources import copied
from feedline.datapipes.planning import DryPlanner, Input, datapipe


def keyed(source: Any) -> Any:
    if not hasattr(type(source), "__getitem__"):
        advice = "Call its to_map_datapipe()" if isinstance(source, IterDataPipe) else "Make a list of it"
        raise TypeError(
            f"Expected a MapDataPipe, a sequence or a mapping, and got a {type(source).__name__}.\n{advice}."
        )
    return source


@datapipe()
class SequenceWrapper(MapDataPipe[T_co]):
    """A sequence or a mapping as a datapipe. With `deepcopy` it holds a copy.

    >>> SequenceWrapper({"a": 1})["a"]
    1
    """

    def __init__(self, sequence: Any, deepcopy: bool = True) -> None:
        if not hasattr(sequence, "__getitem__"):
            raise TypeError(f"SequenceWrapper takes a sequence or a mapping, not a {type(sequence).__name__}.")
        self.sequence = copied(sequence) if deepcopy else sequence

    def __getitem__(self, index: Any) -> Any:
        return self.sequence[index]

    def __len__(self) -> int:
        return len(self.sequence)


@datapipe("to_map_datapipe", of=IterDataPipe)
class IterToMapConverter(MapDataPipe[T_co]):
    """Reads all `(key, value)` pairs, or what `key_value_fn` makes of the items, on first use. The last of a key wins.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> IterableWrapper(["a=1", "b=2"]).to_map_datapipe(lambda line: line.split("="))["b"]
    '2'
    """

    datapipe: Input
    key_value_fn: Callable[[Any], Any] | None = None

    def __post_init__(self) -> None:
        DryPlanner()(self.datapipe)
        if self.key_value_fn is not None:
            checks.function("key_value_fn", self.key_value_fn)

    def _read(self) -> dict[Any, Any]:
        table = {}
        for key, value in self.datapipe if self.key_value_fn is None else map(self.key_value_fn, self.datapipe):
            if key in table:
                warnings.warn(f"to_map_datapipe met the key {key!r} again, and keeps the later value.", stacklevel=1)
            table[key] = value
        return table

    def __getitem__(self, index: Any) -> Any:
        try:
            return self._keep(self._read, self.datapipe)[index]
        except KeyError as error:
            if error.args != (index,):
                raise
            raise IndexError(f"to_map_datapipe has no item with the key {index!r}.") from None

    def __len__(self) -> int:
        return len(self._keep(self._read, self.datapipe))


@datapipe("in_memory_cache")
class InMemoryCacheHolder(MapDataPipe[T_co]):
    """Looks each item up once, and keeps it.

    >>> cached = SequenceWrapper("ab").map(print).in_memory_cache()
    >>> twice = cached[0], cached[0]
    a
    """

    def __init__(self, source_dp: MapDataPipe[T_co]) -> None:
        self.source_dp = keyed(source_dp)
        self.cache: dict[Any, Any] = {}

    def __getitem__(self, index: Any) -> Any:
        if index not in self.cache:
            self.cache[index] = self.source_dp[index]
        return self.cache[index]

    def __len__(self) -> int:
        return len(self.source_dp)
