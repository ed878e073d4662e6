"""Sampling from several nodes by weight."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping
from typing import Any

from feedline.core import checks, seeds
from feedline.nodes.base import BaseNode, T
from feedline.nodes.planned import PlannedNode, Planner, Source, check_source
from feedline.pipe import Pipe
from feedline.pipe.merging import mix


class StopCriteria:
    """When a `MultiNodeWeightedSampler` ends."""

    CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED = "CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED"
    ALL_DATASETS_EXHAUSTED = "ALL_DATASETS_EXHAUSTED"
    FIRST_DATASET_EXHAUSTED = "FIRST_DATASET_EXHAUSTED"
    CYCLE_FOREVER = "CYCLE_FOREVER"


_STOPS: dict[str, Any] = {
    StopCriteria.CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED: "cycle_until_all_exhausted",
    StopCriteria.ALL_DATASETS_EXHAUSTED: "all_exhausted",
    StopCriteria.FIRST_DATASET_EXHAUSTED: "first_exhausted",
    StopCriteria.CYCLE_FOREVER: "never",
}


class MultiNodeWeightedSampler(PlannedNode[T]):
    """Takes each item from one of the named nodes, chosen by weight.

    >>> from feedline.nodes import IterableWrapper
    >>> nodes = {"x": IterableWrapper("abc"), "y": IterableWrapper("D")}
    >>> sorted(MultiNodeWeightedSampler(nodes, {"x": 3, "y": 1}, StopCriteria.ALL_DATASETS_EXHAUSTED))
    ['D', 'a', 'b', 'c']

    Args:
        rank, world_size: Each rank draws other choices; nothing is split. By default they come from
            torch.distributed, or else from torchrun's variables.
    """

    def __init__(
        self,
        source_nodes: Mapping[str, Source[T]],
        weights: Mapping[str, float],
        stop_criteria: str = StopCriteria.CYCLE_UNTIL_ALL_DATASETS_EXHAUSTED,
        rank: int | None = None,
        world_size: int | None = None,
        seed: int = 0,
    ) -> None:
        self.source_nodes = {name: check_source(f"source_nodes[{name!r}]", node) for name, node in source_nodes.items()}
        self.weights = dict(weights)
        self.stop_criteria = checks.one_of("stop_criteria", stop_criteria, _STOPS)
        own_rank, own_size = _place()
        self.rank = own_rank if rank is None else checks.non_negative("rank", rank)
        self.world_size = max(own_size, self.rank + 1) if world_size is None else world_size
        if self.rank >= checks.positive("world_size", self.world_size):
            raise ValueError(f"rank must be below world_size={self.world_size}, not {self.rank}.")
        self.seed = checks.integer("seed", seed)
        self._plan(Planner(native=False))

    def _plan(self, plan: Planner) -> Pipe[T]:
        pipes = {name: plan(node) for name, node in self.source_nodes.items()}
        seed = seeds.key(self.seed, 0 if plan.same_on_all_ranks else self.rank) >> 16
        return mix(pipes, weights=self.weights, stop=_STOPS[self.stop_criteria], seed=seed)

    def shutdown(self) -> None:
        super().shutdown()
        for node in self.source_nodes.values():
            if isinstance(node, BaseNode):
                node.shutdown()


def _place() -> tuple[int, int]:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
