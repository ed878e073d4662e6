"""`pack().batch().collate()` without the rows in between.

Joining each row and then stacking the rows copies every token twice, and takes a dozen calls for each row. Where nobody
else sees the rows, `pack` hands on their segments instead, and each field of a batch is joined in one call.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from feedline.core.stage import Stage
from feedline.stages.batch import Batch
from feedline.stages.collate import Collate
from feedline.stages.grouping.pack import Pack
from feedline.stages.maps import Map

if TYPE_CHECKING:
    from feedline.stages.grouping.rows import Unjoined


@dataclass(frozen=True, eq=False, repr=False)
class Collating(Map):
    """The map that `collate` adds."""

    def lowered(self) -> Stage:
        batch, collate = self.source, self.fn
        if not (isinstance(collate, Collate) and isinstance(batch, Batch) and isinstance(batch.source, Pack)):
            return self
        if collate != Collate(to=collate.to, dtype=collate.dtype):
            return self
        return replace(self, source=batch.over(replace(batch.source, joins=False)), fn=_StackRows(collate))


@dataclass(frozen=True)
class _StackRows:
    collate: Collate

    __name__ = ""

    def __call__(self, batch: list[Unjoined]) -> Any:
        rows = batch[0][0]
        if (stacked := rows.stacked(batch)) is None:
            return self.collate([rows.row(*row[1:]) for row in batch])
        return self.collate.finish(stacked)
