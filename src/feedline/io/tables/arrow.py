"""Arrow's stream format, which Hugging Face datasets are saved in, and its file format, which is Feather."""

from __future__ import annotations

import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, BinaryIO, Self

from feedline.core.errors import DataError
from feedline.io.formats.arrow_rows import rows
from feedline.io.formats.arrow_sizes import growth
from feedline.io.formats.file_index import FileIndex, RandomFile
from feedline.io.formats.file_list import FileList
from feedline.io.formats.format import MAX_MEMBER_BYTES, Block, FilePosition, Format
from feedline.io.formats.partitions import Partitions, find_partitions
from feedline.io.listing import Listing
from feedline.io.source import NEXT_FILE, Source, raise_unless_damage
from feedline.io.tables.arrow_messages import Batch, Range, footer_batches, has_footer, stream_batches, unpacked_size
from feedline.io.tables.manifests import arrow_files
from feedline.io.tables.row_block import RowBlock, block_too_large

_SLICE_ROWS = 1024
_SLICE_BYTES = 1 << 20
_MAPPING_WEIGHT = 1 << 14
"""What a mapped file counts as among remembered things, so that their number is bounded too."""


@dataclass(frozen=True, kw_only=True)
class Arrow(Format):
    """Rows as dicts. An offset is the number of a row, and a record batch is a block."""

    columns: tuple[str, ...] | None = None
    partitions: Partitions | None = field(default=None, repr=False)

    unit = "row"

    def for_listings(self, listings: Sequence[Listing]) -> Self:
        return replace(self, partitions=find_partitions(listings))

    def select(self, files: FileList) -> tuple[list[str], Self]:
        return arrow_files(files), self

    def index(self, file: RandomFile) -> FileIndex:
        return _Batches(_Decoder(self, file), file)

    def boundary(self, source: Source, part: int, whole: int) -> int:
        file = _StreamFile(source.stream, source.name)
        return sum(batch.rows for batch in _Decoder(self, file).batches(file)) * part // whole

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        with source.random_access() as stream:
            file = _StreamFile(stream, source.name)
            decoder, end = _Decoder(self, file), 0
            for number, batch in enumerate(decoder.batches(file)):
                begin, end = end, end + batch.rows
                first, last = max(begin, start[0]), end if stop is None else min(end, stop)
                if first < last:
                    try:
                        found = decoder.decode(file, number, batch)
                    except DataError as fault:
                        yield Block((first, 0), [fault], "row", (first + 1).__add__, damaged=True)
                    else:
                        yield from self._slices(source, found.slice(first - begin, last - first), first)
                if stop is not None and end >= stop:
                    return

    def _slices(self, source: Source, batch: Any, first: int) -> Iterator[Block]:
        size = max(1, min(_SLICE_ROWS, _SLICE_BYTES * batch.num_rows // max(1, batch.nbytes + growth(batch))))
        for at in range(0, batch.num_rows, size):
            items: list[Any] = rows(batch.slice(at, size), source, first + at, self.max_record_bytes)
            yield Block((first + at, 0), items, "row", (first + at + 1).__add__, DataError in map(type, items))


class _Decoder:
    def __init__(self, format: Arrow, file: RandomFile) -> None:
        self.format = format
        self._has_footer = has_footer(file)

    def batches(self, file: RandomFile) -> Iterator[Batch]:
        return footer_batches(file) if self._has_footer else stream_batches(file)

    def decode(self, file: RandomFile, number: int, batch: Batch, *, mapped: Any = None) -> Any:
        """Return a batch that is safe to convert. In a `mapped` file, `_MappedRows` finishes the check."""
        import pyarrow

        limit = max(self.format.max_record_bytes, MAX_MEMBER_BYTES)

        def message(place: Range) -> Any:
            if mapped is None and place[1] > limit:
                raise block_too_large(file.name, f"batch {number}", limit)
            data = pyarrow.py_buffer(file.read(*place)) if mapped is None else mapped.slice(*place)
            if unpacked_size(memoryview(data)) > limit:
                raise block_too_large(file.name, f"batch {number}", limit)
            return data

        def needed(place: Range) -> Any:
            return file.remembered(place, lambda: message(place), place[1])

        with _decoding(file.name, f"batch {number}"):
            if self._has_footer and batch.needs:
                # Only PyArrow's reader of whole files ties a footer's dictionaries to its schema.
                for place in batch.needs:
                    needed(place)
                message(batch.message)
                found = pyarrow.ipc.open_file(mapped or file.stream()).get_batch(number)
            elif len(batch.needs) > 1:
                found = pyarrow.ipc.open_stream(b"".join([*map(needed, batch.needs), message(batch.message)]))
                found = found.read_next_batch()
            else:
                schema = file.remembered("schema", lambda: self._schema(file, batch), _MAPPING_WEIGHT)
                found = pyarrow.ipc.read_record_batch(message(batch.message), schema)
            if found.num_rows != batch.rows:
                raise ValueError("its header is not where the footer says")
            found = self._chosen(found, file.name)
            found.validate(full=mapped is None or not _checks_by_row(found.schema))
            if any(map(_miscounts_nulls, found.columns)):
                raise ValueError("a column has other nulls than its header says")
        return found

    def _schema(self, file: RandomFile, batch: Batch) -> Any:
        import pyarrow

        if self._has_footer:
            return pyarrow.ipc.open_file(file.stream()).schema
        return pyarrow.ipc.read_schema(pyarrow.py_buffer(file.read(*batch.needs[0])))

    def _chosen(self, batch: Any, name: str) -> Any:
        columns, partitions = self.format.columns, self.format.partitions
        batch = batch if partitions is None else partitions.add_to(batch, name, columns)
        names = batch.schema.names
        for column in columns or names:
            if column not in names:
                raise DataError(f"{name} has no column {column!r}.\nIts columns are {', '.join(map(repr, names))}.")
            if len(set(names)) < len(names) and names.count(column) > 1:
                raise DataError(f"{name} has two columns named {column!r}.\nLeave them out with columns=.")
        return batch if columns is None else batch.select(list(columns))


@contextmanager
def _decoding(name: str, place: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        raise_unless_damage(error)
        raise DataError(f"{name}, {place}: it is damaged ({str(error).strip()[:200]}).\n{NEXT_FILE}") from None


def _miscounts_nulls(column: Any) -> bool:
    """Checking a single row cannot tell that a damaged bit has made it null."""
    if not column.null_count or column.offset or (valid := column.buffers()[0]) is None:
        return False
    bits = int.from_bytes(valid[: (len(column) + 7) // 8], "little") & ((1 << len(column)) - 1)
    return bool(bits.bit_count() != len(column) - column.null_count)


def _checks_by_row(schema: Any) -> bool:
    """Whether checking one row costs no more than that row. PyArrow checks the parts of a nested column whole."""
    from pyarrow import types

    def is_flat(kind: Any) -> bool:
        if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind):
            return bool(types.is_primitive(kind.value_type))
        return not (kind.num_fields or types.is_dictionary(kind) or hasattr(kind, "storage_type"))

    return all(map(is_flat, schema.types))


class _Batches(FileIndex):
    def __init__(self, decoder: _Decoder, file: RandomFile) -> None:
        self._decoder = decoder
        self._batches = list(decoder.batches(file))
        self.blocks = [batch.rows for batch in self._batches]
        *self._firsts, self.records = accumulate(self.blocks, initial=0)
        self.checksum = zlib.crc32(repr([batch[:2] for batch in self._batches]).encode())

    def block(self, file: RandomFile, number: int) -> RowBlock:
        """A local file is mapped, so that a row of an uncompressed batch costs only its own bytes."""
        batch, limit = self._batches[number], self._decoder.format.max_record_bytes
        if (path := file.local_path) is None:
            return RowBlock([self._decoder.decode(file, number, batch)], file.name, self._firsts[number], limit)
        file.verify()
        mapped = file.remembered("mapping", lambda: _mapping(path), _MAPPING_WEIGHT)
        found = self._decoder.decode(file, number, batch, mapped=mapped)
        block = _MappedRows([found], file.name, self._firsts[number], limit)
        block.file, block.by_row = file, _checks_by_row(found.schema)
        if len(batch.needs) <= 1 and not unpacked_size(memoryview(mapped.slice(*batch.message))):
            block.nbytes = 0
        return block


def _mapping(path: str) -> Any:
    import pyarrow

    with pyarrow.memory_map(path) as file:
        return file.read_buffer()


class _MappedRows(RowBlock):
    file: RandomFile
    by_row: bool

    def check(self, row: Any, number: int) -> None:
        self.file.verify()  # Reading a mapped file that has been cut would kill the process.
        if self.by_row:
            with _decoding(self.file.name, f"row {number + 1:,}"):
                row.validate(full=True)


class _StreamFile(RandomFile):
    """A seekable stream. A read that starts within the last one goes on from its end, so a URL is fetched once."""

    def __init__(self, stream: BinaryIO, name: str) -> None:
        self.name, self.size = name, stream.seek(0, io.SEEK_END)
        self._stream = stream
        self._last: tuple[int, bytes] = 0, b""
        self._remembered: dict[Any, Any] = {}

    def read(self, offset: int, size: int) -> bytes:
        if not 0 <= offset <= offset + size <= self.size:
            raise self.outside(offset, size)
        start, last = self._last
        data = last[offset - start : offset - start + size] if offset >= start else b""
        if len(data) < size:
            self._stream.seek(offset + len(data))
            data += self._stream.read(size - len(data))
            self._last = offset, data
        if len(data) < size:
            raise self.outside(offset, size)
        return data

    def remembered(self, key: Any, make: Any, nbytes: int, *arguments: Any) -> Any:
        if key not in self._remembered:
            if len(self._remembered) >= 64:
                self._remembered.clear()
            self._remembered[key] = make(*arguments)
        return self._remembered[key]
