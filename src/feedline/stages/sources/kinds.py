"""Telling what kind of object a user has passed, without importing the library that it may come from."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping
from typing import Any


def is_instance(data: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(data, kind)


def has_index(data: object) -> bool:
    return hasattr(type(data), "__len__") and hasattr(type(data), "__getitem__")


def looks_indexed(data: object) -> bool:
    streams = isinstance(data, Mapping) or is_instance(data, "torch.utils.data", "IterableDataset")
    return has_index(data) and not streams


def checked_source(data: Any) -> Any:
    if isinstance(data, set | frozenset):
        raise TypeError("items() cannot take a set, whose order changes between processes.\nPass sorted(data).")
    if is_instance(data, "pandas", "DataFrame"):
        raise TypeError('items() would read a DataFrame\'s columns.\nPass frame.to_dict("records") for its rows.')
    if not (hasattr(data, "__iter__") or hasattr(type(data), "__getitem__") or callable(data)):
        raise TypeError(f"items() takes a sequence, an iterable or a generator function, not {data!r}.")
    # A Series is indexed by its labels, which after a filter or a sort are not its positions.
    return data.tolist() if is_instance(data, "pandas", "Series") else data


def is_hugging_face_stream(data: object) -> bool:
    return is_instance(data, "datasets", "IterableDataset")


def hugging_face_steps(stream: Any) -> Iterator[str | None]:
    """The class name of each step that a Hugging Face stream is made of, or `None` if the steps cannot be seen.

    The library has no public way to ask what has been applied to a stream.
    """
    steps: list[Any] = [getattr(stream, "_ex_iterable", None)]
    while steps:
        step = steps.pop()
        yield None if step is None else type(step).__name__
        steps += [step.ex_iterable] if hasattr(step, "ex_iterable") else getattr(step, "ex_iterables", [])
