"""TFRecord files: each record is a length, its checksum, the data and its checksum."""

import io
import re
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from feedline.core.extras import require
from feedline.io.formats.example import TooManyValues, example_parser
from feedline.io.formats.format import Block, FilePosition, Format, arrive, in_blocks
from feedline.io.source import CHUNK_BYTES, LONG_READ_BYTES, RAISE_LIMIT, Source

_HEADER = struct.Struct("<QI")
_FOOTER_BYTES = 4
# A length below 4 GiB, and a checksum that is not zero.
_MAYBE_HEADER = re.compile(rb"(?s)(?=.{4}\0{4}(?!\0{4}).{4})")


@dataclass(frozen=True, kw_only=True)
class TFRecord(Format):
    """Each record as a dict of its features, or with `raw`, as bytes."""

    raw: bool = False

    def compression(self, head: bytes) -> str | None:
        # The first bytes are a length, and one length in 16 million is gzip's magic number.
        if is_header(head):
            return None
        is_zlib = head[:1] == b"\x78" and int.from_bytes(head[:2], "big") % 31 == 0 and any(head[4:8])
        return "zlib" if is_zlib else super().compression(head)

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        return in_blocks(self._records(source, start[0], stop))

    def first_record(self, data: bytes, file: BinaryIO, name: str) -> Any:
        return next(self.records(io.BytesIO(data), name))

    def boundary(self, source: Source, part: int, whole: int) -> int:
        size = source.size()
        for offset in range(size * part // whole, size, CHUNK_BYTES):
            source.move_to(offset)
            data = source.stream.read(CHUNK_BYTES + _HEADER.size - 1)
            for found in _MAYBE_HEADER.finditer(data):
                if is_header(data[found.start() : found.start() + _HEADER.size]):
                    return offset + found.start()
        return size

    def _records(self, source: Source, offset: int, stop: int | None) -> Iterator[tuple[int, int, Any]]:
        checksum = _masked_crc()
        parse = None if self.raw else partial(example_parser(), limit=self.max_record_bytes)
        source.move_to(offset)
        read = source.stream.read
        while not arrive(source, offset, stop):
            header = read(_HEADER.size)
            if len(header) < _HEADER.size:
                source.check_end()
                if header:
                    raise source.broken(f"ends inside the header of the record at byte {offset:,}")
                return
            length, stored = _HEADER.unpack(header)
            if checksum(header[:8]) != stored:
                unless = "" if offset else ", or is not a TFRecord file"
                raise source.broken(f"has a damaged record length at byte {offset:,}{unless}")
            size = _HEADER.size + length + _FOOTER_BYTES
            if length > self.max_record_bytes:
                yield offset, size, source.too_large(f"byte {offset:,}", self.max_record_bytes)
                source.move_to(offset + size - _FOOTER_BYTES)
                data = None
            else:
                data = read(length) if length <= LONG_READ_BYTES else source.read_long(length)
            if len(footer := read(_FOOTER_BYTES)) < _FOOTER_BYTES:
                source.check_end()
                raise source.broken(f"ends inside the record at byte {offset:,}")
            if data is not None:
                sound = checksum(data) == int.from_bytes(footer, "little")
                yield offset, size, _record(source, offset, data, sound, parse)
            offset += size


def _record(source: Source, offset: int, data: bytes, sound: bool, parse: Callable[[bytes], Any] | None) -> Any:
    if not sound:
        return source.fault(f"byte {offset:,}", "the record does not match its checksum")
    try:
        return parse(data) if parse else data
    except TooManyValues as error:
        return source.fault(f"byte {offset:,}", str(error), RAISE_LIMIT)
    except ValueError:
        advice = 'Pass raw=True to get the bytes, or on_error="skip" to leave out such records.'
        return source.fault(f"byte {offset:,}", "the record is not an Example or SequenceExample", advice)


def is_header(data: bytes) -> bool:
    return len(data) >= _HEADER.size and _masked_crc()(data[:8]) == _HEADER.unpack_from(data)[1]


def _masked_crc() -> Callable[[bytes], int]:
    crc32c: Callable[[bytes], int] = require("google_crc32c", "tfrecord", "TFRecord").value

    def masked(data: bytes) -> int:
        crc = crc32c(data)
        return (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF

    return masked
