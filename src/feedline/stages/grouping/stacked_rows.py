"""`pack().batch().collate()` without the rows in between.

Joining each row and then stacking the rows copies every token twice, and takes a dozen calls for each row. Where nobody
else sees the rows, `pack` hands on their segments instead, and each field of a batch is joined in one call.

Two thirds of such a batch are `segment_ids` and `positions`, which follow from a few dozen numbers. To write them out
costs less than to copy them, so a worker sends the numbers.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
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
        fn = _StackRows(collate, batch.source.row_length)
        return replace(self, source=batch.over(replace(batch.source, joins=False)), fn=fn)

    def for_sending(self) -> tuple[Stage, Callable[[Any], Any] | None]:
        """A stage whose batches are smaller, and what completes each where it arrives. That function cannot fail."""
        if isinstance(self.fn, _StackRows) and self.fn.collate.dtype is None:
            return replace(self, fn=replace(self.fn, sends=True)), self.fn.complete
        return self, None


@dataclass(frozen=True)
class _StackRows:
    collate: Collate
    row_length: int
    sends: bool = False
    """It gives the argument for `complete`, and not the batch."""

    __name__ = ""

    def __call__(self, batch: list[Unjoined]) -> Any:
        rows = batch[0][0]
        if (stacked := rows.stacked(batch)) is None:
            whole = self.collate([rows.row(*row[1:]) for row in batch])
            return (whole, b"") if self.sends else whole
        fields, table = stacked
        if self.sends:
            return self.collate.finish(fields), table
        return self.collate.finish(fields | self._segment_fields(table, self.row_length))

    def complete(self, sent: tuple[dict[str, Any], bytes]) -> dict[str, Any]:
        fields, table = sent
        return fields | self.collate.finish(self._segment_fields(table, self.row_length)) if table else fields

    @cached_property
    def _segment_fields(self) -> Callable[[bytes, int], dict[str, Any]]:
        from feedline.stages.grouping.rows import segment_fields  # It loads NumPy.

        return segment_fields
