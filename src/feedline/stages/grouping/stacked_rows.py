"""`pack().batch().collate()` without the rows in between.

Joining each row and then stacking the rows copies every token twice, and takes a dozen calls for each row. Where nobody
else sees the rows, `pack` hands on their segments instead, and each field of a batch is joined in one call.

Two thirds of such a batch are `segment_ids` and `positions`, which follow from a few dozen numbers. To write them out
costs less than to copy them, so a worker sends the numbers.
"""

from __future__ import annotations

from collections.abc import Callable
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
        fn = _StackRows(collate, batch.source.row_length)
        return replace(self, source=batch.over(replace(batch.source, joins=False)), fn=fn)

    def for_sending(self) -> tuple[Stage, Callable[[Any], Any] | None]:
        """A stage whose batches are smaller, and what completes each where it arrives. That function cannot fail."""
        if not isinstance(self.fn, _StackRows) or self.fn.collate.dtype is not None:
            return self, None
        short = _StackOwnFields(self.fn.collate, self.fn.row_length)
        return replace(self, fn=short), short.complete


@dataclass(frozen=True)
class _StackRows:
    collate: Collate
    row_length: int

    __name__ = ""

    def __call__(self, batch: list[Unjoined]) -> Any:
        if (stacked := self._at_once(batch)) is None:
            return self._row_by_row(batch)
        return self.collate.finish(stacked[0] | self._segment_fields(stacked[1]))

    def _at_once(self, batch: list[Unjoined]) -> tuple[dict[str, Any], bytes] | None:
        rows, segments, *_ = batch[0]
        # A tensor among the kept values makes tensors of all fields.
        return None if rows.keep and self.collate.finds_tensors([at.kept for at in segments]) else rows.stacked(batch)

    def _row_by_row(self, batch: list[Unjoined]) -> Any:
        return self.collate([row[0].row(*row[1:]) for row in batch])

    def _segment_fields(self, table: bytes) -> dict[str, Any]:
        from feedline.stages.grouping.rows import segment_fields  # It loads NumPy.

        return segment_fields(table, self.row_length)


class _StackOwnFields(_StackRows):
    """Gives a batch without the fields that `pack` adds and the table for those, or else a whole batch and `None`."""

    def __call__(self, batch: list[Unjoined]) -> tuple[dict[str, Any], bytes | None]:
        if (stacked := self._at_once(batch)) is None:
            return self._row_by_row(batch), None
        return self.collate.finish(stacked[0]), stacked[1]

    def complete(self, sent: tuple[dict[str, Any], bytes | None]) -> dict[str, Any]:
        fields, table = sent
        return fields if table is None else fields | self.collate.finish(self._segment_fields(table))
