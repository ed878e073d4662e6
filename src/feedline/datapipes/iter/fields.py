"""The datapipes that pick, drop, add and rearrange the fields of an item."""

from __future__ import annotations

import warnings
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from functools import partial
from typing import Any

from feedline.datapipes.base import T_co
from feedline.datapipes.iter.mapping import light
from feedline.datapipes.planning import Input, Planned, Planner, datapipe
from feedline.pipe import Pipe


def _listed(keys: Any) -> list[Any]:
    return list(keys) if isinstance(keys, list) else [keys]


def _entries(item: Any, asked: Sequence[Any], step: str) -> list[tuple[Any, Any]]:
    """An item's fields with their keys or positions."""
    if not isinstance(item, list | tuple | dict):
        raise TypeError(f"{step} works on tuples, lists and dicts, not on {type(item).__name__}.")
    known = item if isinstance(item, dict) else range(len(item))
    if missing := [key for key in asked if key not in known]:
        warnings.warn(f"{step} was asked for the fields {missing}, which an item does not have.", stacklevel=1)
    return list(item.items() if isinstance(item, dict) else enumerate(item))


def _like(item: Any, entries: list[tuple[Any, Any]]) -> Any:
    if isinstance(item, dict):
        return dict(entries)
    values = [value for _, value in entries]
    return tuple(values) if isinstance(item, tuple) else values


def _drop(keys: list[Any], item: Any) -> Any:
    return _like(item, [entry for entry in _entries(item, keys, "drop") if entry[0] not in keys])


@datapipe("drop")
class Dropper(Planned[Any]):
    """Each item without the fields at one index or key, or at a list of them.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([(1, 2, 3)]).drop(1))
    [(1, 3)]
    """

    datapipe: Input
    indices: Hashable | list[Hashable]

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return light(plan(self.datapipe), partial(_drop, _listed(self.indices)), "drop", plan.inline(self))


def _slice(index: Any, stop: int | None, step: int | None, item: Any) -> Any:
    if isinstance(item, list | tuple) and not isinstance(index, list):
        return item[index:stop:step]
    if not isinstance(item, list | tuple | dict) or not (isinstance(index, list) or index in item):
        warnings.warn(f"slice({index!r}) does not apply to an item, which stays as it is.", stacklevel=1)
        return item
    keys = _listed(index)
    return _like(item, [entry for entry in _entries(item, keys, "slice") if entry[0] in keys])


@datapipe("slice")
class Slicer(Planned[Any]):
    """`item[index:stop:step]`, or with a list of indices or keys, those fields in the item's own order.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([(1, 2, 3)]).slice(0, 2)), list(IterableWrapper([{"a": 1, "b": 2}]).slice(["b"]))
    ([(1, 2)], [{'b': 2}])
    """

    datapipe: Input
    index: Hashable | list[Hashable]
    stop: int | None = None
    step: int | None = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        fn = partial(_slice, self.index, self.stop, self.step)
        return light(plan(self.datapipe), fn, "slice", plan.inline(self))


def _flatten(keys: list[Any] | None, item: Any) -> Any:
    flat: list[tuple[Any, Any]] = []
    for key, value in _entries(item, keys or (), "flatten"):
        nests = isinstance(value, dict if isinstance(item, dict) else list | tuple)
        flat += _entries(value, (), "flatten") if nests and (keys is None or key in keys) else [(key, value)]
    result = _like(item, flat)
    if len(result) < len(flat):
        raise ValueError(f"flatten would lose a field: the keys {[key for key, _ in flat]} repeat.\nRename one first.")
    return result


@datapipe("flatten")
class Flattener(Planned[Any]):
    """Each item with its nested fields, or those at `indices`, spread out by one level.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([(0, (1, 2))]).flatten())
    [(0, 1, 2)]
    """

    datapipe: Input
    indices: Hashable | list[Hashable] | None = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        keys = None if self.indices is None or self.indices == [] else _listed(self.indices)
        return light(plan(self.datapipe), partial(_flatten, keys), "flatten", plan.inline(self))


@datapipe("enumerate")
class Enumerator(Planned[tuple[int, T_co]]):
    """`Pipe.enumerate`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").enumerate(1))
    [(1, 'a'), (2, 'b')]
    """

    source_datapipe: Input
    starting_index: int = 0

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.source_datapipe).enumerate(self.starting_index)


def _add_index(name: str, numbered: tuple[int, Any]) -> dict[Any, Any]:
    number, item = numbered
    if not isinstance(item, dict):
        raise NotImplementedError(f"add_index works on dicts, not on {type(item).__name__}.\nUse enumerate.")
    return {**item, name: number}


@datapipe("add_index")
class IndexAdder(Planned[dict[Any, Any]]):
    """Each dict with its number under `index_name`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([{"a": 1}]).add_index())
    [{'a': 1, 'index': 0}]
    """

    source_datapipe: Input
    index_name: str = "index"

    def _plan(self, plan: Planner) -> Pipe[Any]:
        numbered = plan(self.source_datapipe).enumerate()
        return light(numbered, partial(_add_index, self.index_name), "add_index", plan.inline(self))


def _columns(names: Sequence[Any], rows: Any) -> dict[Any, list[Any]]:
    columns: dict[Any, list[Any]] = defaultdict(list)
    for row in rows:
        if isinstance(row, Mapping):
            named = [(name, row[name]) for name in names or row]
        elif len(row) > len(names):
            raise IndexError(f"rows2columnar has {len(names)} column_names for a row of {len(row)} fields.")
        else:
            named = list(zip(names, row, strict=False))
        for name, value in named:
            columns[name].append(value)
    return columns


@datapipe("rows2columnar")
class Rows2Columnar(Planned[dict[Any, list[Any]]]):
    """Each batch of rows as a dict of columns. `column_names` picks the keys of dicts, or names the fields of lists.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> [dict(batch) for batch in IterableWrapper([[[1, 2], [3, 4]]]).rows2columnar(["x", "y"])]
    [{'x': [1, 3], 'y': [2, 4]}]
    """

    source_datapipe: Input
    column_names: Sequence[Any] | None = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        fn = partial(_columns, self.column_names or ())
        return light(plan(self.source_datapipe), fn, "rows2columnar", plan.inline(self))
