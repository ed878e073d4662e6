"""Searching and changing a graph of datapipes, as `traverse_dps` gives it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, TypeVar

from feedline.dataloader2.random import SeedGenerator
from feedline.datapipes.base import DataPipe
from feedline.datapipes.graph import DataPipeGraph, inputs_of, reachable, rewire, traverse, traverse_dps

__all__ = [
    "DataPipe",
    "DataPipeGraph",
    "find_dps",
    "list_dps",
    "remove_dp",
    "replace_dp",
    "set_datapipes_seed",
    "set_graph_random_seed",
    "traverse",
    "traverse_dps",
]

D = TypeVar("D", bound=DataPipe)


def list_dps(graph: DataPipeGraph, exclude_dps: DataPipe | Iterable[DataPipe] | None = None) -> list[DataPipe]:
    """Each datapipe once, breadth first, without `exclude_dps` and all that lies before them.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list_dps(traverse_dps(IterableWrapper("ab").map(len)))
    [Mapper, IterableWrapper]
    """
    excluded = [exclude_dps] if isinstance(exclude_dps, DataPipe) else exclude_dps or []
    gone = {id(each) for each in reachable(excluded, inputs_of)}
    return [each for each in reachable([last for last, _ in graph.values()], inputs_of) if id(each) not in gone]


def find_dps(graph: DataPipeGraph, dp_type: type[D]) -> list[D]:
    """The datapipes of exactly this class, depth first.

    >>> from feedline.datapipes.iter import IterableWrapper, Mapper
    >>> [mapper.fn for mapper in find_dps(traverse_dps(IterableWrapper("ab").map(len).map(abs)), Mapper)]
    [<built-in function abs>, <built-in function len>]
    """
    found: dict[int, Any] = {}

    def visit(inputs: DataPipeGraph) -> None:
        for key, (datapipe, before) in inputs.items():
            if key not in found:
                found[key] = datapipe
                visit(before)

    visit(graph)
    return [each for each in found.values() if type(each) is dp_type]


def replace_dp(graph: DataPipeGraph, old_datapipe: DataPipe, new_datapipe: DataPipe) -> DataPipeGraph:
    """Make whatever reads `old_datapipe` read `new_datapipe`, which may itself read the old one. Returns the new graph.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> source = IterableWrapper("abc")
    >>> upper = source.map(str.upper)
    >>> _ = replace_dp(traverse_dps(upper), source, source.header(2))
    >>> list(upper)
    ['A', 'B']
    """
    if len(graph) != 1:
        raise ValueError(f"The graph must end in one datapipe, and this one ends in {len(graph)}.")
    ((last, _),) = graph.values()
    own = {id(each) for each in reachable([new_datapipe], inputs_of)}
    for reader in list_dps(graph):
        if id(reader) not in own:
            rewire(reader, {id(old_datapipe): new_datapipe})
    return traverse_dps(new_datapipe if last is old_datapipe else last)


def remove_dp(graph: DataPipeGraph, datapipe: DataPipe) -> DataPipeGraph:
    """Put a datapipe's one input in its place. Returns the new graph.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> shuffled = IterableWrapper("abc").shuffle()
    >>> list_dps(remove_dp(traverse_dps(shuffled.batch(2)), shuffled))
    [Batcher, IterableWrapper]
    """
    if len(inputs := inputs_of(datapipe)) != 1:
        raise RuntimeError(f"remove_dp needs a datapipe with one input, and {datapipe!r} has {len(inputs)}.")
    return replace_dp(graph, datapipe, inputs[0])


def set_datapipes_seed(datapipes: Iterable[Any], seed_generator: SeedGenerator, distributed_shared: bool) -> None:
    """Give a seed to each datapipe that takes one: the same on all ranks, or with `distributed_shared` false their own.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> a, b = IterableWrapper(range(9)).shuffle(), IterableWrapper(range(9)).shuffle()
    >>> for each in (a, b):
    ...     set_datapipes_seed([each], SeedGenerator(1), True)
    >>> list(a) == list(b)
    True
    """
    draw = seed_generator.generate_shared_seed if distributed_shared else seed_generator.generate_seed
    for datapipe in datapipes:
        if hasattr(type(datapipe), "set_seed"):
            datapipe.set_seed(draw())


def set_graph_random_seed(datapipe: D, seed_generator: SeedGenerator) -> D:
    """Seed the next pass of a whole graph. Stages after the split draw apart in each shard all the same.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> batches = IterableWrapper(range(9)).shuffle().batch(3)
    >>> len({str(list(set_graph_random_seed(batches, SeedGenerator(1)))) for _ in range(2)})
    1
    """
    set_datapipes_seed(list_dps(traverse_dps(datapipe)), seed_generator, True)
    return datapipe
