"""`shuffle(blocks=)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from feedline.core.indices import Indices
from feedline.core.stage import Stage, transparent
from feedline.io.indexing.block_order import BlockOrder
from feedline.stages.shuffle import Permute


def block_shuffle(source: Stage, seed: int | None, window: int) -> BlockShuffle:
    if not source.indexed or not hasattr(_reader(source), "block_sizes"):
        raise ValueError(
            f"shuffle(blocks=) must come straight after an indexed reader, or its maps, not {_reader(source).label}.\n"
            "Pass indexed=True to the reader, and shuffle first."
        )
    return BlockShuffle(source, seed, window=window)


def _reader(stage: Stage) -> Any:
    while transparent(stage):
        (stage,) = stage.inputs
    return stage


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class BlockShuffle(Permute):
    window: int

    def shape(self) -> dict[str, Any]:
        return super().shape() | {"blocks": self.window}

    def take(self, indices: Indices) -> Stage:
        import numpy as np

        sizes = np.array(_reader(self.source).block_sizes(), np.int64)
        return self.source.take(indices.then(BlockOrder(sizes, self.window, self.node, self.seed)))
