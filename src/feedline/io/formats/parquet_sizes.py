"""How large the rows of a Parquet row group are once decoded, found out before they are.

The footer gives stored sizes only. A value that is stored once in a dictionary can come back in every row, and a run of
equal numbers is stored as one, so a file of 400 bytes can hold 20 GB.
"""

from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from feedline.io.formats.arrow_sizes import string_lengths

SAFE_BYTES = 1 << 24
"""A batch that decodes to no more than this needs no further care."""
MOST_ROWS = 1024

_VALUE_BYTES = 8
_PAGE_HEADER_BYTES = 48
_THRIFT_INT, _THRIFT_STRUCT = 5, 12


class RowBytes(NamedTuple):
    average: int
    """Without the strings that are stored once and used again."""
    repeated: int
    """The most that such strings add to a row."""
    usually_repeated: int = 0
    """What they add if all are used equally often."""
    repeating: tuple[int, ...] = ()
    """The indices of the columns that have such strings."""


class _Lengths(NamedTuple):
    longest: int
    mean: int


def row_bytes(stream: BinaryIO, file: Any, number: int, columns: list[str] | None) -> RowBytes:
    """Measure the `columns` of a row group in `file`, a `ParquetFile` over `stream`."""
    group = file.metadata.row_group(number)
    paths = [f"{file.schema.column(index).path}." for index in range(group.num_columns)]
    prefixes = ("",) if columns is None else tuple(f"{name}." for name in columns)
    chosen = [index for index, path in enumerate(paths) if path.startswith(prefixes)]
    if not chosen:
        return RowBytes(1, 0)
    # `group.column` aborts the process on metadata that is encrypted or unsound. Reading no rows raises instead.
    next(file.reader.iter_batches(0, [number], chosen, use_threads=False), None)
    total = usual = 0
    repeated: dict[int, int] = {}
    for index in chosen:
        chunk = group.column(index)
        width = file.schema.column(index).length if chunk.physical_type == "FIXED_LEN_BYTE_ARRAY" else 0
        total += max(chunk.total_uncompressed_size, chunk.num_values * max(width, _VALUE_BYTES))
        if chunk.physical_type == "BYTE_ARRAY":
            values_in_a_row = -(-chunk.num_values // group.num_rows)
            if (lengths := _repeated(stream, file, number, index, values_in_a_row)) is not None:
                repeated[index] = values_in_a_row * lengths.longest
                usual += values_in_a_row * lengths.mean
    return RowBytes(max(1, total // group.num_rows), sum(repeated.values()), usual, tuple(repeated))


def _repeated(stream: BinaryIO, file: Any, number: int, index: int, values_in_a_row: int) -> _Lengths | None:
    """The lengths of the strings that may repeat in a column, or None if repeats cannot add up to much."""
    chunk = file.metadata.row_group(number).column(index)
    in_a_batch = min(chunk.num_values, MOST_ROWS * values_in_a_row)
    if in_a_batch * chunk.total_uncompressed_size <= SAFE_BYTES:
        return None
    if "DELTA_BYTE_ARRAY" in chunk.encodings:
        # Each value may repeat the start of the one before. There is no dictionary to look at, so the first stands in.
        return _at_start(stream, file, number, index, as_dictionary=False)
    if not any("DICTIONARY" in encoding for encoding in chunk.encodings):
        return None
    start = chunk.dictionary_page_offset or chunk.data_page_offset
    page_bytes, entries = _dictionary_page(stream, start) or (chunk.total_uncompressed_size, 0)
    if min(in_a_batch, chunk.num_values - entries) * page_bytes <= SAFE_BYTES:
        return None
    return _at_start(stream, file, number, index, as_dictionary=True) or _Lengths(page_bytes, 0)


def _at_start(stream: BinaryIO, file: Any, number: int, index: int, *, as_dictionary: bool) -> _Lengths | None:
    """Read one row of a column. As a dictionary, that brings along every value of the dictionary page."""
    import pyarrow.parquet

    dictionaries = [index] if as_dictionary else None
    options = {"read_dictionary": dictionaries, "buffer_size": 1 << 16, "pre_buffer": False}
    reader = pyarrow.parquet.ParquetFile(stream, metadata=file.metadata, **options).reader
    try:
        values = next(reader.iter_batches(1, [number], [index], use_threads=False)).column(0)
        while values.type.num_fields or hasattr(values, "storage"):
            values = getattr(values, "storage", values)
            if values.type.num_fields:
                values = values.field(0) if pyarrow.types.is_struct(values.type) else values.values
        lengths = string_lengths(values.dictionary if as_dictionary else values)
        return _Lengths(int(lengths.max()), int(lengths.mean()))
    except (pyarrow.ArrowException, AttributeError, StopIteration, ValueError):
        return None  # If it is damage, the reading proper reports it.


def _dictionary_page(stream: BinaryIO, offset: int) -> tuple[int, int] | None:
    """The unpacked size and the number of entries of a dictionary page, which PyArrow does not tell.

    In Thrift's compact form, its header is three or four integers (type, size, stored size, checksum), and then a
    struct whose first integer is the number of entries.
    """
    stream.seek(offset)
    data = iter(stream.read(_PAGE_HEADER_BYTES))
    integers = []
    for field in data:
        if field & 15 == _THRIFT_INT:
            integers.append(_integer(data))
        elif field & 15 == _THRIFT_STRUCT and len(integers) >= 3 and integers[0] == 2 and next(data, 0) == 0x15:
            return integers[1], _integer(data)
        else:
            break
    return None


def _integer(data: Iterator[int]) -> int:
    """Read a zigzag varint that is not negative."""
    value = 0
    for place, byte in enumerate(data):
        value |= (byte & 127) << 7 * place
        if byte < 128:
            break
    return value >> 1
