"""Arrow record batches as a block, whose rows become Python values only when they are asked for."""

import io
from bisect import bisect_right
from itertools import accumulate
from typing import Any

from feedline.core.errors import DataError
from feedline.io.formats.arrow_rows import rows
from feedline.io.source import Source


class RowBlock:
    def __init__(self, batches: list[Any], name: str, first_row: int, max_record_bytes: int) -> None:
        self._batches, self._first_row, self._limit = batches, first_row, max_record_bytes
        self._source = Source(io.BytesIO(), name, seekable=True)
        self._starts = list(accumulate((batch.num_rows for batch in batches), initial=0))
        self.nbytes: int = sum(batch.get_total_buffer_size() for batch in batches)

    def __getitem__(self, number: int, /) -> Any:
        at = bisect_right(self._starts, number) - 1
        row = self._batches[at].slice(number - self._starts[at], 1)
        self.check(row, self._first_row + number)
        (record,) = rows(row, self._source, self._first_row + number, self._limit)
        if isinstance(record, DataError):
            raise record
        return record

    def check(self, row: Any, number: int) -> None:
        """Raise if the row must not be converted."""


def block_too_large(name: str, block: str, limit: int) -> DataError:
    return DataError(
        f"{name}, {block}: it has to be held whole, and is larger than max_record_bytes={limit:,}.\n"
        "Raise max_record_bytes, or write the data again in smaller blocks."
    )
