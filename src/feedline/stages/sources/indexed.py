"""A source that is read by index: a sequence or a map-style dataset."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Literal

from feedline.core.indices import Indices
from feedline.core.stage import Length, Share, Stage
from feedline.stages.maps import Map
from feedline.stages.sources.kinds import is_instance
from feedline.stages.sources.order import is_reordered, order_sample


@dataclass(frozen=True)
class _Lookup:
    dataset: Any

    @property
    def __name__(self) -> str:
        return type(self.dataset).__name__

    def __call__(self, index: int) -> Any:
        return self.dataset[index]


@dataclass(frozen=True, eq=False, repr=False)
class Indexed(Stage):
    data: Any
    seeded: bool = False

    name = "items"

    @property
    def label(self) -> str:
        return f"items({type(self.data).__name__})"

    @property
    def draws(self) -> bool:
        return self.seeded

    @property
    def indexed(self) -> bool:
        return True

    def shape(self) -> dict[str, Any]:
        is_plain = type(self.data) in (list, tuple) or type(self.data).__name__ == "ndarray"
        return {"length": len(self.data)} | ({"order": order_sample(self.data)} if is_plain else {})

    def has_other_order(self, saved: list[int]) -> bool:
        """Whether these are the items of which a checkpoint has the sample `saved`, in another order."""
        return is_reordered(self.data, saved)

    def length(self, share: Share) -> Length:
        return len(self.data)

    def take(self, indices: Indices) -> Stage:
        # Data that is already in memory is not worth a copy in every worker.
        in_memory = type(self.data) in (list, tuple, range, str, bytes) or any(
            is_instance(self.data, *kind) for kind in (("numpy", "ndarray"), ("torch", "Tensor"))
        )
        # A mapped file reaches a worker by its name, unless it is a private copy that may have been written to.
        on_disk = is_instance(self.data, "numpy", "memmap") and self.data.mode != "c"
        if in_memory and not on_disk:
            return replace(indices, table=self.data, made_at=self.made_at)
        random: Literal["globals"] | None = "globals" if self.seeded else None
        lookup = _Lookup(self.data)
        return Map(
            replace(indices, records=lookup), lookup, title="items", random=random, node=self.node, made_at=self.made_at
        )
