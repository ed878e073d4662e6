"""Where the items of a graph come from."""

from __future__ import annotations

import copy
import io
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from feedline.core.extras import require
from feedline.datapipes.base import IterDataPipe, MapDataPipe, T_co
from feedline.datapipes.planning import Input, Nominal, Planned, Planner, datapipe, in_agreed_order
from feedline.datapipes.streams import StreamWrapper
from feedline.pipe import Pipe
from feedline.pipe.base import PipeBase
from feedline.pipe.sources import items
from feedline.stages.maps import Map
from feedline.stages.sources import has_state, looks_indexed

_IMMUTABLE = {int, float, bool, str, bytes, type(None)}


def copied(value: Any) -> Any:
    """A deep copy, or the value itself if it cannot have one, as a generator or an open file cannot."""
    try:
        return copy.deepcopy(value)
    except TypeError:
        return value


def _iterate(deepcopy: bool, iterable: Iterable[Any]) -> Iterator[Any]:
    return iter(copied(iterable) if deepcopy else iterable)


@datapipe()
class IterableWrapper(Planned[T_co]):
    """An iterable or a native pipe as a datapipe. With `deepcopy`, changing an item leaves the source as it was.

    >>> list(IterableWrapper(range(3)))
    [0, 1, 2]
    """

    iterable: Iterable[T_co]
    deepcopy: bool = True

    def __post_init__(self) -> None:
        if not hasattr(self.iterable, "__iter__") and not hasattr(self.iterable, "__getitem__"):
            raise TypeError(f"IterableWrapper takes an iterable, not {self.iterable!r}.")

    @property
    def _gives_streams(self) -> bool | None:  # type: ignore[override]
        if isinstance(self.iterable, IterDataPipe):
            return None
        first = self.iterable[0] if isinstance(self.iterable, list | tuple) and self.iterable else ()
        return any(isinstance(part, io.IOBase | StreamWrapper) for part in (first if type(first) is tuple else [first]))

    def _plan(self, plan: Planner) -> Pipe[Any]:
        data: Any = self.iterable
        if isinstance(data, IterDataPipe):
            return plan(data)
        data = in_agreed_order(data)
        if isinstance(data, PipeBase) or hasattr(type(data), "__feedline_pipe__"):
            return items(data)
        if has_state(data) and not looks_indexed(data):
            return self._keep(lambda: items(data), data)
        if not looks_indexed(data) or hasattr(data, "columns"):
            return self._keep(lambda: items(partial(_iterate, self.deepcopy, data)), data)
        if not self.deepcopy or isinstance(data, range | str | bytes):
            return items(data)
        if not isinstance(data, Sequence) and not hasattr(data, "dtype"):
            return items(copied(data))
        if isinstance(data, list | tuple) and set(map(type, data)) <= _IMMUTABLE:
            return items(data)
        return Pipe(Map(items(data)._stage, copied, "items", inline=True))

    def __len__(self) -> int:
        return len(self.iterable)  # type: ignore[arg-type]


@datapipe("to_iter_datapipe", of=MapDataPipe)
class MapToIterConverter(Planned[T_co]):
    """The items of a `MapDataPipe` at `indices`, or at `range(len(datapipe))`.

    >>> from feedline.datapipes.map import SequenceWrapper
    >>> list(SequenceWrapper("abc").to_iter_datapipe([2, 0]))
    ['c', 'a']
    """

    datapipe: MapDataPipe[T_co]
    indices: Iterable[Any] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.datapipe, MapDataPipe):
            raise TypeError(f"{self!r} takes a MapDataPipe, not a {type(self.datapipe).__name__}.")

    def _plan(self, plan: Planner) -> Pipe[Any]:
        if self.indices is None:
            return items(self.datapipe)
        return items(list(self.indices)).map(self.datapipe.__getitem__)

    def __len__(self) -> int:
        return len(self.datapipe if self.indices is None else self.indices)  # type: ignore[arg-type]


@datapipe()
class Sampler(Planned[Any]):
    """What `sampler(*sampler_args, data_source=datapipe, **sampler_kwargs)` yields. By default, the indices in order.

    >>> list(Sampler(IterableWrapper("ab")))
    [0, 1]
    """

    datapipe: Input
    sampler: Any = None
    sampler_args: Sequence[Any] | None = None
    sampler_kwargs: dict[str, Any] | None = None

    _runs_own_inputs = True

    def __post_init__(self) -> None:
        if not hasattr(type(self.datapipe), "__len__"):
            raise TypeError(f"Sampler needs a datapipe with a len(), which {self.datapipe!r} does not have.")

    def _made(self) -> Any:
        if self.sampler is None:
            return range(len(self.datapipe))
        arguments, options = self.sampler_args or (), self.sampler_kwargs or {}
        return self._keep(lambda: self.sampler(*arguments, data_source=self.datapipe, **options))

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return items(self._made())

    def __len__(self) -> int:
        return len(self._made())


@datapipe()
class HuggingFaceHubReader(Nominal[Any]):
    """The rows of `datasets.load_dataset(dataset, **config_kwargs)`, streamed unless `streaming=False` is passed.

    >>> _ = open("rows.jsonl", "w").write('{"n": 1}')
    >>> list(HuggingFaceHubReader("json", data_files="rows.jsonl", split="train"))
    [{'n': 1}]
    """

    def __init__(self, dataset: str, **config_kwargs: Any) -> None:
        self.dataset, self.config_kwargs = dataset, {"streaming": True, **config_kwargs}

    def _plan(self, plan: Planner) -> Pipe[Any]:
        datasets = require("datasets", "hf", "HuggingFaceHubReader")
        return self._keep(lambda: items(datasets.load_dataset(self.dataset, **self.config_kwargs)))
