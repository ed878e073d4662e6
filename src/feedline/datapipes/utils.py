"""The names that TorchData keeps in `datapipes.utils`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from feedline.datapipes.base import DataPipe
from feedline.datapipes.graph import inputs_of, reachable
from feedline.datapipes.streams import StreamWrapper

__all__ = ["StreamWrapper", "janitor", "pin_memory_fn", "to_graph"]


def janitor(obj: Any) -> None:
    """Close the streams in an item.

    >>> import io
    >>> item = ("a.txt", StreamWrapper(io.BytesIO()))
    >>> janitor(item)
    >>> item[1].closed
    True
    """
    StreamWrapper.close_streams(obj)


def pin_memory_fn(data: Any, device: Any = None) -> Any:
    """Call `pin_memory` on whatever has it in a nest of lists, tuples and dicts.

    >>> pin_memory_fn({"text": ["a"]})
    {'text': ['a']}
    """
    if hasattr(data, "pin_memory"):
        return data.pin_memory() if device is None else data.pin_memory(device)
    if isinstance(data, Mapping):
        return {name: pin_memory_fn(part, device) for name, part in data.items()}
    if isinstance(data, list | tuple):
        return getattr(type(data), "_make", type(data))([pin_memory_fn(part, device) for part in data])
    return data


def to_graph(dp: DataPipe, *, debug: bool = False) -> Any:
    """Draw the graph as a `graphviz.Digraph`. With `debug`, each branch of a fork is a node of its own.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> to_graph(IterableWrapper("ab").map(len)).source.count("->")
    1
    """
    try:
        import graphviz
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("to_graph needs the package graphviz.\nInstall it, or use pipe.explain().") from error

    def shown(each: DataPipe) -> DataPipe:
        return each if debug else each._drawn_as()

    drawing = graphviz.Digraph(node_attr={"shape": "box"})
    for each in reachable([shown(dp)], lambda each: map(shown, inputs_of(each))):
        drawing.node(str(id(each)), type(each).__name__.lstrip("_"))
        for source in inputs_of(each):
            drawing.edge(str(id(shown(source))), str(id(each)))
    return drawing
