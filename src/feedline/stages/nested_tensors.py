"""Changing each tensor in an item, wherever it is nested, and leaving the item itself as it was."""

from __future__ import annotations

import copy
import dataclasses
import sys
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def change_tensors(item: Any, method: str, change: Callable[[Any], Any], *, arrays: bool = True) -> Any:
    """A copy of `item`, with `change` applied to all that has `method`. With `arrays`, numeric arrays count too."""
    torch, np = sys.modules["torch"], sys.modules.get("numpy")

    def is_array(part: Any) -> bool:
        return arrays and np is not None and isinstance(part, np.ndarray) and part.dtype.kind in "biufc"

    def as_tensor(array: Any) -> Any:
        return torch.from_numpy(sys.modules["numpy"].require(array, array.dtype.newbyteorder("="), "CW"))

    def visit(part: Any) -> Any:
        if is_array(part):
            return change(as_tensor(part))
        if isinstance(part, MutableMapping):
            # The class is asked, since a dict with attributes answers to any key, and may add it.
            if not callable(getattr(type(part), method, None)):
                return _with_values(part, {name: visit(value) for name, value in part.items()})
            # Its method may work in place and know only tensors, as that of a Hugging Face `BatchEncoding` does.
            return change(_with_values(part, {name: as_tensor(v) for name, v in part.items() if is_array(v)}))
        if callable(getattr(part, method, None)):
            return change(part)
        if isinstance(part, Mapping):
            return {name: visit(value) for name, value in part.items()}
        if isinstance(part, tuple) and hasattr(part, "_fields"):
            return type(part)(*map(visit, part))
        if type(part) in (list, tuple):
            return type(part)(map(visit, part))
        if isinstance(part, list | deque):
            parts = copy.copy(part)
            parts.clear()
            parts.extend(map(visit, part))
            return parts
        if dataclasses.is_dataclass(part) and not isinstance(part, type):
            copied = copy.copy(part)
            for field in dataclasses.fields(part):
                object.__setattr__(copied, field.name, visit(getattr(part, field.name)))
            return copied
        return part

    return visit(item)


def _with_values(mapping: MutableMapping[Any, Any], values: dict[Any, Any]) -> Any:
    changed = _unshared(mapping, {})
    for name, value in values.items():
        changed[name] = value
    return changed


def _unshared(container: Any, copies: dict[int, Any]) -> Any:
    """A copy that can be written to. `copy.copy` of a mapping that wraps a dict would share that dict."""
    if id(container) in copies:
        return copies[id(container)]
    copied = copies[id(container)] = copy.copy(container)
    if hasattr(type(container), "__copy__"):
        return copied
    state: Any = object.__getstate__(copied)  # Its attributes, or those and its slots.
    for attributes in state if isinstance(state, tuple) else (state,):
        for name, value in list((attributes or {}).items()):
            if isinstance(value, MutableMapping | list):
                object.__setattr__(copied, name, _unshared(value, copies))
    return copied
