"""Parquet, through PyArrow, a part of a row group at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from feedline.core.errors import DataError
from feedline.core.extras import require
from feedline.io.formats.format import Block, FilePosition, Format
from feedline.io.source import Source, raise_unless_damage

_BATCH_ROWS = 1024
_BATCH_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Parquet(Format):
    """Rows as dicts, or Arrow record batches. An offset is the number of a row among the chosen row groups."""

    columns: tuple[str, ...] | None = None
    row_groups: tuple[int, ...] | None = None
    batch_size: int | None = None

    unit = "row"

    def shape(self) -> dict[str, Any]:
        return {"row_groups": self.row_groups and list(self.row_groups), "batch_size": self.batch_size}

    def boundary(self, source: Source, part: int, whole: int) -> int:
        with self._opened(source) as file:
            return sum(int(group.num_rows) for _, group in self._groups(source, file)) * part // whole

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        with self._opened(source) as file:
            end = 0
            for number, group in self._groups(source, file):
                begin, end = end, end + group.num_rows
                first, last = max(begin, start[0]), end if stop is None else min(end, stop)
                if first < last:
                    yield from self._group_blocks(source, file, number, begin, range(first, last))

    def _group_blocks(self, source: Source, file: Any, number: int, row: int, wanted: range) -> Iterator[Block]:
        """Read the `wanted` rows of the group that starts at `row`. A damaged group costs only its own rest."""
        group = file.metadata.row_group(number)
        row_bytes = max(1, self._stored_bytes(group) // group.num_rows)
        size = self.batch_size or max(1, min(_BATCH_ROWS, _BATCH_BYTES // row_bytes))
        columns = None if self.columns is None else list(self.columns)
        try:
            if row_bytes > 2 * self.max_record_bytes + 1024:
                raise source.too_large(f"row group {number}", self.max_record_bytes)
            for batch in file.iter_batches(size, row_groups=[number], columns=columns, use_threads=False):
                first = max(row, wanted.start)
                row += batch.num_rows
                if first < row:
                    batch = batch.slice(batch.num_rows - (row - first), min(row, wanted.stop) - first)
                    yield self._block(source, batch, first)
                if row >= wanted.stop:
                    return
            raise ValueError("it has fewer rows than the footer says")
        except DataError as error:
            fault = error
        except Exception as error:
            raise_unless_damage(error)
            advice = 'Pass on_error="skip" to go on with the next row group.'
            fault = source.fault(f"row group {number}", f"it is damaged ({str(error).strip()})", advice)
        first = max(min(row, wanted.stop - 1), wanted.start)
        yield Block((first, 0), [fault], "row", (first + 1).__add__, damaged=True)

    def _block(self, source: Source, batch: Any, first: int) -> Block:
        limit = self.max_record_bytes
        large = []
        if batch.get_total_buffer_size() > limit:
            large = [index for index in range(batch.num_rows) if batch.slice(index, 1).nbytes > limit]
        items = [batch] if self.batch_size else batch.to_pylist()
        for index in large:
            items[0 if self.batch_size else index] = source.too_large(f"row {first + index + 1:,}", limit)
        return Block((first, 0), items, "row", (first + 1).__add__, bool(large))

    def _stored_bytes(self, group: Any) -> int:
        if self.columns is None:
            return int(group.total_byte_size)
        chunks = map(group.column, range(group.num_columns))
        return sum(c.total_uncompressed_size for c in chunks if c.path_in_schema.partition(".")[0] in self.columns)

    def _groups(self, source: Source, file: Any) -> list[tuple[int, Any]]:
        count = file.metadata.num_row_groups
        if self.row_groups and max(self.row_groups) >= count:
            raise ValueError(f"{source.name} has {count} row groups, so row_groups cannot hold {max(self.row_groups)}.")
        return [(n, file.metadata.row_group(n)) for n in (range(count) if self.row_groups is None else self.row_groups)]

    @contextmanager
    def _opened(self, source: Source) -> Iterator[Any]:
        parquet = require("pyarrow.parquet", "parquet", "Parquet")
        with source.random_access() as stream:
            try:
                # With a buffer, PyArrow reads a column's pages as it needs them, and not the whole row group at once.
                file = parquet.ParquetFile(
                    stream, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
                )
                names = file.schema_arrow.names
            except Exception as error:
                raise_unless_damage(error)
                what = f"is cut, damaged or not Parquet: its footer is unreadable ({str(error).strip()})"
                raise source.broken(what) from None
            self._check_columns(source, names, [*names, *(column.path for column in file.schema)])
            yield file

    def _check_columns(self, source: Source, names: list[str], paths: list[str]) -> None:
        for column in self.columns or ():
            # PyArrow would leave an unknown column out without a word.
            if not any(f"{path}.".startswith(f"{column}.") for path in paths):
                raise source.broken(f"has no column {column!r}", f"Its columns are {', '.join(map(repr, names))}.")
        for column in self.columns or names:
            if names.count(column) > 1 and not self.batch_size:
                raise source.broken(f"has two columns named {column!r}", "Pass batch_size= to read Arrow batches.")
