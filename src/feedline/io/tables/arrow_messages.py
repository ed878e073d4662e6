"""Finding the record batches of an Arrow file without reading their data, which PyArrow has no call for.

A message is a marker, the length of its header, the header as a FlatBuffer, and a body. The stream format is a schema
and then dictionaries and record batches. The file format (Feather) adds a footer that says where those are.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from feedline.core.errors import DataError
from feedline.io.formats.file_index import RandomFile
from feedline.io.source import NEXT_FILE

FILE_MAGIC = b"ARROW1"
MAX_HEADER_BYTES = 1 << 28
_MARKER = b"\xff" * 4
_SCHEMA, _DICTIONARY, _BATCH = 1, 2, 3

Range = tuple[int, int]
"""An offset and a size."""


class Batch(NamedTuple):
    message: Range
    rows: int
    needs: tuple[Range, ...]
    """The messages to be read before it: a stream's schema, and the dictionaries."""


class _Table:
    """A table of a FlatBuffer, whose fields are known by their place in Arrow's definition."""

    def __init__(self, data: bytes | memoryview, pointer: int = 0) -> None:
        self._data = data
        self._at = pointer + self._unpack("<I", pointer)
        self._slots = self._at - self._unpack("<i", self._at)

    def _unpack(self, kind: str, at: int) -> int:
        if at < 0:
            raise struct.error
        return int(struct.unpack_from(kind, self._data, at)[0])

    def _field(self, number: int) -> int:
        slot = 4 + 2 * number
        offset = self._unpack("<H", self._slots + slot) if slot < self._unpack("<H", self._slots) else 0
        return offset and self._at + offset

    def has(self, number: int) -> bool:
        return bool(self._field(number))

    def integer(self, number: int, kind: str) -> int:
        return self._unpack(kind, at) if (at := self._field(number)) else 0

    def table(self, number: int) -> _Table:
        if not (at := self._field(number)):
            raise struct.error
        return _Table(self._data, at)

    def structs(self, number: int, kind: str) -> list[tuple[int, ...]]:
        if not (at := self._field(number)):
            return []
        at += self._unpack("<I", at)
        size = self._unpack("<I", at) * struct.calcsize(kind)
        if at + 4 + size > len(self._data):
            raise struct.error
        return list(struct.iter_unpack(kind, self._data[at + 4 : at + 4 + size]))


class _Message(NamedTuple):
    kind: int
    content: _Table
    size: int


@contextmanager
def _parsing(file: RandomFile, offset: int) -> Iterator[None]:
    try:
        yield
    except struct.error:
        unless = "" if offset else ", or is not an Arrow file"
        raise DataError(f"{file.name} has a damaged message at byte {offset:,}{unless}.\n{NEXT_FILE}") from None


def _header_place(start: bytes) -> Range:
    """Arrow before 0.15 wrote no marker."""
    at = 4 if start[:4] == _MARKER else 0
    return at + 4, struct.unpack_from("<i", start, at)[0]


def _message(file: RandomFile, offset: int) -> _Message | None:
    """`None` at the end of a stream."""
    at, size = _header_place(file.read(offset, min(8, file.size - offset)))
    if size == 0:
        return None
    if not 0 < size <= MAX_HEADER_BYTES or (not offset and at + size > file.size):
        raise struct.error
    header = _Table(file.read(offset, at + size)[at:])
    if (body := header.integer(3, "<q")) < 0:
        raise struct.error
    if offset + at + size + body > file.size:
        raise file.outside(offset, at + size + body)
    return _Message(header.integer(1, "B"), header.table(2), at + size + body)


def _rows(message: _Message | None) -> int:
    if message is None or message.kind != _BATCH or (count := message.content.integer(0, "<q")) < 0:
        raise struct.error
    # The count is believed before the batch is read, and an empty batch never is, so check it by the first column.
    columns = message.content.structs(1, "<qq")
    if not columns or columns[0][0] != count:
        raise struct.error
    return count


def has_footer(file: RandomFile) -> bool:
    head = file.read(0, min(file.size, len(FILE_MAGIC)))
    if head.startswith(b"FEA1"):
        raise DataError(f"{file.name} is in version 1 of Feather.\nRead it with pyarrow.feather, and write it again.")
    return head == FILE_MAGIC


def stream_batches(file: RandomFile) -> Iterator[Batch]:
    offset = 0
    schema: Range | None = None
    dictionaries: dict[int, list[Range]] = {}
    needs: tuple[Range, ...] = ()
    while True:
        if offset == file.size:
            raise DataError(f"{file.name} is cut: it ends at byte {offset:,}, with no end marker.\n{NEXT_FILE}")
        with _parsing(file, offset):
            message = _message(file, offset)
            if (schema is None) != (message is not None and message.kind == _SCHEMA):
                raise struct.error
            if message is None:
                # Four zeros alone end only a stream from before the marker. In another they are what damage has left.
                if file.size - offset > 8 or (file.read(0, 4) == _MARKER) != (file.read(offset, 4) == _MARKER):
                    raise struct.error
                return
            place, count = (offset, message.size), None
            if message.kind == _SCHEMA:
                schema = place
            elif message.kind == _DICTIONARY:
                number, adds = message.content.integer(0, "<q"), message.content.integer(2, "B")
                dictionaries[number] = [*dictionaries.get(number, ()), place] if adds else [place]
            else:
                count = _rows(message)
        if count is not None:
            yield Batch(place, count, needs)
        elif schema is not None:
            needs = (schema, *sorted(each for places in dictionaries.values() for each in places))
        offset += message.size


def footer_batches(file: RandomFile) -> Iterator[Batch]:
    end = file.read(max(0, file.size - 10), min(10, file.size))
    size = int.from_bytes(end[:4], "little")
    if end[4:] != FILE_MAGIC or not 0 < size <= min(MAX_HEADER_BYTES, file.size - 10):
        raise DataError(f"{file.name} is cut or damaged: it has no footer.\n{NEXT_FILE}")
    with _parsing(file, file.size - 10 - size):
        footer = _Table(file.read(file.size - 10 - size, size))
        if not (footer.has(1) and footer.has(3)):
            raise struct.error
        needs = tuple((offset, header + body) for offset, header, body in footer.structs(2, "<qi4xq"))
        places = footer.structs(3, "<qi4xq")
    for offset, header, body in places:
        with _parsing(file, offset):
            count = _rows(_message(file, offset))
        yield Batch((offset, header + body), count, needs)


def unpacked_size(message: memoryview) -> int:
    """The bytes that a compressed message says it unpacks to, and 0 for any other. Damage raises `struct.error`."""
    at, size = _header_place(bytes(message[:8]))
    header = _Table(message[at : at + size])
    kind = header.integer(1, "B")
    if kind not in (_DICTIONARY, _BATCH):
        return 0
    batch = header.table(2) if kind == _BATCH else header.table(2).table(1)
    if not batch.has(3):
        return 0
    starts = (at + size + offset for offset, length in batch.structs(2, "<QQ") if length >= 8)
    return sum(max(0, int.from_bytes(message[start : start + 8], "little", signed=True)) for start in starts)
