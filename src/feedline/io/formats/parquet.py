"""Parquet, through PyArrow, a part of a row group at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO, Self

from feedline.core.errors import DataError
from feedline.core.extras import require
from feedline.io.formats.arrow_rows import oversized_rows, rows
from feedline.io.formats.arrow_sizes import growth
from feedline.io.formats.format import MAX_MEMBER_BYTES, Block, FilePosition, Format
from feedline.io.formats.parquet_sizes import MOST_ROWS, SAFE_BYTES, row_bytes
from feedline.io.formats.partitions import Partitions, find_partitions
from feedline.io.listing import Listing
from feedline.io.source import NEXT_FILE, Source, raise_unless_damage

_BATCH_BYTES = 1 << 20
_NEXT_GROUP = 'Pass on_error="skip" to go on with the next row group.'
_ENCRYPTED = "feedline takes no keys: decrypt it with PyArrow and write it again."


@dataclass(frozen=True, kw_only=True)
class Parquet(Format):
    """Rows as dicts, or Arrow record batches. An offset is the number of a row among the chosen row groups."""

    columns: tuple[str, ...] | None = None
    row_groups: tuple[int, ...] | None = None
    batch_size: int | None = None
    partitions: Partitions | None = field(default=None, repr=False)

    unit = "row"

    def shape(self) -> dict[str, Any]:
        return {"row_groups": self.row_groups and list(self.row_groups), "batch_size": self.batch_size}

    def for_listings(self, listings: Sequence[Listing]) -> Self:
        return replace(self, partitions=find_partitions(listings))

    def boundary(self, source: Source, part: int, whole: int) -> int:
        with self.opened(source) as file:
            return sum(count for _, count in file.groups()) * part // whole

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        with self.opened(source) as file:
            end = 0
            for number, count in file.groups():
                begin, end = end, end + count
                first, last = max(begin, start[0]), end if stop is None else min(end, stop)
                if first < last:
                    yield from self._group_blocks(source, file.batches(number), begin, range(first, last))

    @contextmanager
    def opened(self, source: Source) -> "Iterator[OpenParquet]":
        with source.random_access() as stream:
            yield OpenParquet(self, source, stream)

    def _group_blocks(self, source: Source, batches: Iterator[Any], row: int, wanted: range) -> Iterator[Block]:
        """Read the `wanted` rows of the group that starts at `row`. A damaged group costs only its own rest."""
        try:
            for batch in batches:
                first = max(row, wanted.start)
                row += batch.num_rows
                if first < row:
                    batch = batch.slice(batch.num_rows - (row - first), min(row, wanted.stop) - first)
                    yield self._block(source, batch, first)
                if row >= wanted.stop:
                    return
        except DataError as fault:
            first = max(min(row, wanted.stop - 1), wanted.start)
            yield Block((first, 0), [fault], "row", (first + 1).__add__, damaged=True)

    def _block(self, source: Source, batch: Any, first: int) -> Block:
        limit = self.max_record_bytes
        items: list[Any] = [batch] if self.batch_size else rows(batch, source, first, limit)
        if self.batch_size and (large := oversized_rows(batch, limit, in_python=False)):
            items = [source.too_large(f"row {first + max(large) + 1:,}", limit)]
        return Block((first, 0), items, "row", (first + 1).__add__, DataError in map(type, items))


class OpenParquet:
    """A file whose footer has been read and checked against the format's options."""

    def __init__(self, format: Parquet, source: Source, stream: BinaryIO, metadata: Any = None) -> None:
        self._format, self._source, self._stream = format, source, stream
        parquet = require("pyarrow.parquet", "parquet", "Parquet")
        try:
            # With a buffer, PyArrow reads a column's pages as it needs them, and not the whole row group at once.
            self.file = parquet.ParquetFile(
                stream, metadata=metadata, buffer_size=_BATCH_BYTES, pre_buffer=False, page_checksum_verification=True
            )
            names = self.file.schema_arrow.names
            paths = [*names, *(column.path for column in self.file.schema)]
        except Exception as error:
            raise_unless_damage(error)
            if what := _not_damage(error):
                raise source.broken(what, _ENCRYPTED if "encrypted" in what else NEXT_FILE) from None
            what = f"is cut, damaged or not Parquet: its footer is unreadable ({str(error).strip()})"
            raise source.broken(what) from None
        self._stored_columns = self._check_columns(names, paths)

    def groups(self) -> list[tuple[int, int]]:
        """The number of each chosen row group, and how many rows it has."""
        metadata, chosen = self.file.metadata, self._format.row_groups
        count = metadata.num_row_groups
        if chosen and max(chosen) >= count:
            raise ValueError(f"{self._source.name} has {count} row groups, so row_groups cannot hold {max(chosen)}.")
        groups = [(n, int(metadata.row_group(n).num_rows)) for n in (range(count) if chosen is None else chosen)]
        sizes = [size for _, size in groups]
        # Some writers leave the file's own count at 0, so only one that is too high is a contradiction.
        if min(sizes, default=0) < 0 or (chosen is None and sum(sizes) < metadata.num_rows):
            raise self._source.broken("has a damaged footer: the rows of its groups do not add up")
        return groups

    def batches(self, number: int) -> Iterator[Any]:
        """Yield a row group as record batches, in bounded memory. Raise `DataError` where its rest is lost."""
        missing = self.file.metadata.row_group(number).num_rows
        try:
            for batch in self._decode(number) if missing else ():
                missing -= batch.num_rows
                yield self._with_partitions(batch)
            if missing > 0:
                raise ValueError("it has fewer rows than the footer says")
        except Exception as error:
            raise_unless_damage(error)
            what = _not_damage(error) or f"is damaged ({str(error).strip()})"
            advice = f"{_ENCRYPTED} Or leave such columns out with columns=." if "encrypted" in what else _NEXT_GROUP
            raise self._source.fault(f"row group {number}", f"it {what}", advice) from None

    def _decode(self, number: int) -> Iterator[Any]:
        limit, wanted = self._format.max_record_bytes, self._format.batch_size
        average, repeated, usually_repeated, repeating = row_bytes(
            self._stream, self.file, number, self._stored_columns
        )
        if average > 2 * limit + 1024 * max(1, self.file.metadata.num_columns):
            raise self._source.too_large(f"row group {number}", limit)
        if repeated > max(limit, MAX_MEMBER_BYTES):
            return self._measured_rows(number, repeating)
        size = max(1, min(MOST_ROWS, _BATCH_BYTES // max(average, usually_repeated), SAFE_BYTES // max(1, repeated)))
        if wanted and wanted * (average + repeated) <= max(limit, SAFE_BYTES):
            size = wanted
        pieces = self.file.iter_batches(size, row_groups=[number], columns=self._stored_columns, use_threads=False)
        return pieces if wanted in (None, size) else self._joined(pieces, number)

    def _measured_rows(self, number: int, repeating: tuple[int, ...]) -> Iterator[Any]:
        """Where repeats could take a single row past the limit, read each row with its dictionary first."""
        import pyarrow.parquet

        file, columns, limit = self.file, self._stored_columns, self._format.max_record_bytes
        packed = pyarrow.parquet.ParquetFile(self._stream, metadata=file.metadata, read_dictionary=repeating)
        for row in packed.iter_batches(1, row_groups=[number], columns=columns, use_threads=False):
            if growth(row) > max(limit, MAX_MEMBER_BYTES):
                raise self._source.too_large(f"row group {number}", limit)
        pieces = file.iter_batches(1, row_groups=[number], columns=columns, use_threads=False)
        return self._joined(pieces, number) if self._format.batch_size else pieces

    def _joined(self, pieces: Iterator[Any], number: int) -> Iterator[Any]:
        """Make batches of `batch_size` from small pieces, so that one that is too large is noticed in time."""
        import pyarrow

        wanted, limit = self._format.batch_size or 0, max(self._format.max_record_bytes, SAFE_BYTES)
        held: list[Any] = []
        count = size = 0
        for piece in pieces:
            while piece.num_rows:
                held.append(piece.slice(0, wanted - count))
                piece = piece.slice(held[-1].num_rows)
                count, size = count + held[-1].num_rows, size + held[-1].nbytes
                if size > limit:
                    what = f"{count:,} of its rows are larger together than max_record_bytes"
                    advice = "Lower batch_size, or raise max_record_bytes."
                    raise self._source.fault(f"row group {number}", f"{what}={self._format.max_record_bytes:,}", advice)
                if count == wanted:
                    yield from pyarrow.Table.from_batches(held).combine_chunks().to_batches()
                    held, count, size = [], 0, 0
        if held:
            yield from pyarrow.Table.from_batches(held).combine_chunks().to_batches()

    def _with_partitions(self, batch: Any) -> Any:
        partitions, columns = self._format.partitions, self._format.columns
        if partitions is None:
            return batch
        batch = partitions.add_to(batch, self._source.name, columns)
        return batch.select(list(columns)) if columns and set(columns) == set(batch.schema.names) else batch

    def _check_columns(self, names: list[str], paths: list[str]) -> list[str] | None:
        """Return those of the chosen columns that the file itself holds."""
        format, source = self._format, self._source
        in_folders = [name for name in format.partitions.levels if name not in names] if format.partitions else []
        stored = None if format.columns is None else [name for name in format.columns if name not in in_folders]
        whole = set(paths)
        for column in stored or ():
            # PyArrow would leave an unknown column out without a word.
            if column not in whole and not any(f"{path}.".startswith(f"{column}.") for path in paths):
                known = ", ".join(map(repr, names + in_folders))
                raise source.broken(f"has no column {column!r}", f"Its columns are {known}.")
        if len(set(names)) < len(names) and not format.batch_size:
            for column in format.columns or names:
                if names.count(column) > 1:
                    raise source.broken(f"has two columns named {column!r}", "Pass batch_size= to read Arrow batches.")
        return stored


def _not_damage(error: Exception) -> str | None:
    """Say why PyArrow does not read data that may well be sound, as the rest of a sentence."""
    text = str(error).strip()
    if "crypt" in text.lower():
        return "is encrypted"
    if isinstance(error, NotImplementedError):
        return f"uses a feature that this PyArrow lacks ({text})"
    if "size limit" in text.lower():
        return f"is damaged, or has more metadata than PyArrow accepts ({text})"
    return None
