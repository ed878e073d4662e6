"""The graph of a datapipe: the datapipes in its attributes, directly or in lists, tuples, sets and dicts."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, TypeAlias, TypeVar

from feedline.datapipes.base import DataPipe, IterDataPipe

D = TypeVar("D", bound=DataPipe)
DataPipeGraph: TypeAlias = "dict[int, tuple[DataPipe, DataPipeGraph]]"

_CONTAINERS = (list, tuple, set, frozenset, deque, dict)
_DATA_FROM = 1000
"""A longer container is taken for data, and not searched, unless it starts with a datapipe."""


def _held_in(value: Any, depth: int = 0) -> Iterator[DataPipe]:
    if issubclass(type(value), DataPipe):
        yield value
    elif issubclass(type(value), _CONTAINERS) and depth < 4:
        entries = value.items() if isinstance(value, dict) else value
        if len(value) <= _DATA_FROM or next(_held_in(next(iter(entries)), depth + 1), None) is not None:
            for part in chain.from_iterable(entries) if isinstance(value, dict) else entries:
                yield from _held_in(part, depth + 1)


def inputs_of(datapipe: DataPipe) -> list[DataPipe]:
    found = (held for value in datapipe._attributes().values() for held in _held_in(value))
    return list({id(held): held for held in found if held is not datapipe}.values())


def streams_read_by(datapipe: DataPipe) -> list[IterDataPipe[Any]]:
    return [held for held in inputs_of(datapipe) if isinstance(held, IterDataPipe)]


def reachable(roots: Iterable[D], inputs: Callable[[D], Iterable[D]]) -> list[D]:
    """The roots and all that lies before them, each once, breadth first."""
    found = {id(root): root for root in roots}
    waiting = deque(found.values())
    while waiting:
        for source in inputs(waiting.popleft()):
            if id(source) not in found:
                found[id(source)] = source
                waiting.append(source)
    return list(found.values())


def rewire(datapipe: DataPipe, replacements: dict[int, Any]) -> None:
    """Swap the inputs whose ids are in `replacements`. Containers are rebuilt, since others may hold them too."""

    def swapped(value: Any) -> Any:
        if issubclass(type(value), DataPipe):
            return replacements.get(id(value), value)
        if not any(id(held) in replacements for held in _held_in(value)):
            return value
        if isinstance(value, dict):
            rebuilt = copy.copy(value)
            rebuilt.clear()
            rebuilt.update({swapped(key): swapped(part) for key, part in value.items()})
            return rebuilt
        return getattr(type(value), "_make", type(value))(map(swapped, value))

    vars(datapipe).update({name: swapped(value) for name, value in datapipe._attributes().items()})


def copy_graph(datapipe: D) -> D:
    """New datapipes over the same data and functions, whose settings and inputs can change on their own."""
    twins = {id(each): copy.copy(each) for each in reachable([datapipe], inputs_of)}  # type: ignore[arg-type]
    for twin in twins.values():
        rewire(twin, twins)
    return twins[id(datapipe)]


def traverse_dps(datapipe: DataPipe) -> DataPipeGraph:
    """The graph that ends in `datapipe`, as `{id: (datapipe, graph of its inputs)}`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> ((last, inputs),) = traverse_dps(IterableWrapper("ab").map(len)).values()
    >>> last, list(inputs.values())
    (Mapper, [(IterableWrapper, {})])
    """
    if not isinstance(datapipe, DataPipe):
        raise TypeError(
            f"traverse_dps takes a datapipe, not a {type(datapipe).__name__}.\nFor a pipe, use fl.traverse."
        )
    done: dict[int, tuple[DataPipe, DataPipeGraph]] = {}

    def visit(node: DataPipe, after: frozenset[int]) -> tuple[DataPipe, DataPipeGraph]:
        if id(node) not in done:
            after |= {id(node)}
            done[id(node)] = node, {id(each): visit(each, after) for each in inputs_of(node) if id(each) not in after}
        return done[id(node)]

    return {id(datapipe): visit(datapipe, frozenset())}


def traverse(datapipe: DataPipe, only_datapipe: bool | None = None) -> DataPipeGraph:
    """The older name of `traverse_dps`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(traverse(IterableWrapper("ab")).values())
    [(IterableWrapper, {})]
    """
    return traverse_dps(datapipe)
