"""The members of a USTAR, GNU or PAX tar archive.

`tarfile` is many times slower, and in streaming mode takes an archive that is cut in or before a header for complete.
"""

import re
import struct
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import Any

from feedline.core.errors import DataError
from feedline.core.terminal import log
from feedline.io.source import CHUNK_BYTES, LONG_READ_BYTES, NEXT_FILE, Source

HEADER_BYTES = 512
RECORD_BYTES = 20 * HEADER_BYTES

_FIELDS = struct.Struct("100s24x12s12x8sB188xB")  # name, size, checksum, kind, first byte of the name's prefix
_ZEROS = bytes(HEADER_BYTES)
_FILES = frozenset(b"0\x007")
_LINKS = frozenset(b"12")
_WITHOUT_DATA = frozenset(b"123456")
_LONG_NAME, _SPARSE = b"LS"
_PAX = frozenset(b"xX")
_EXTENSIONS = frozenset(b"xXLK")
_PAX_KEYS = re.compile(rb" (?:path|size|GNU\.sparse\.name)=")
_PAX_SIZE = re.compile(rb"\d{1,18}\n")
_MAX_EXTENSION_BYTES = 1 << 20
# No blocking factor in use pads more. A longer run is what a download into a preallocated file leaves when it stops.
_MAX_PADDING_BYTES = 1 << 21
_HOPS_TO_TRUST = 32

Member = tuple[int, int, str, Any]
"""The offset of its first header, its size, its name, and its bytes or the `DataError` that stands for them."""


class CutMember(DataError):
    """The archive ends inside the data of the member `name`."""

    name = ""


def members(source: Source, offset: int, limit: int, *, with_data: bool = True) -> Iterator[Member]:
    """Yield the regular files from the header at `offset` on. Without data, the offset of the data stands for it."""
    source.move_to(offset)
    read, unpack, adler32 = source.stream.read, _FIELDS.unpack_from, zlib.adler32
    first = offset
    extended: dict[bytes, bytes] = {}
    warned = not with_data
    while True:
        header = read(HEADER_BYTES)
        if len(header) < HEADER_BYTES:
            raise _cut_header(source, offset, header)
        raw_name, raw_size, checksum, kind, prefixed = unpack(header)
        # The low half of Adler-32 is the sum of the bytes, which is what the checksum holds, at C speed.
        if adler32(header) & 0xFFFF != _expected_adler(checksum) and not _is_header(header):
            if header != _ZEROS or first != offset:
                raise _bad_header(source, offset, header)
            if (following := _next_archive(source, offset)) is None:
                return
            first = offset = following
            continue
        try:
            size = int(raw_size.rstrip(b"\0"), 8)
        except ValueError:
            size = _number(raw_size)
        raw_name = raw_name.partition(b"\0")[0]
        if prefixed and header[257:263] == b"ustar\0":
            raw_name = header[345:500].partition(b"\0")[0] + b"/" + raw_name
        if extended and kind not in _EXTENSIONS:
            raw_name = extended.get(b"GNU.sparse.name") or extended.get(b"path") or raw_name
            size = int(extended.get(b"size", size))
            if b"sparse" in extended:
                kind = _SPARSE
            extended = {}
        if size < 0:
            raise _bad_header(source, offset, header)
        name = raw_name.decode("utf-8", "surrogateescape")
        offset += HEADER_BYTES
        padded = (size + 511) & -512

        if kind in _FILES and size <= limit and with_data and (size or not name.endswith("/")):
            data = read(size) if size <= LONG_READ_BYTES else source.read_long(size)
            if len(data) + len(read(padded - size)) < padded:
                raise _cut_member(source, name)
            yield first, size, name, data
            first = offset = offset + padded
            continue
        if kind in _EXTENSIONS:
            extended |= _extension(source, offset, kind, size)
            offset += padded
            continue

        if kind in _WITHOUT_DATA or (kind in _FILES and name.endswith("/") and not size):
            padded = 0
            if kind in _LINKS and not warned:
                warned = True
                log.warning("%s holds links, such as %s. They have no data and are passed over.", source.name, name)
        elif kind == _SPARSE:
            what = f"holds the sparse member {name}, at byte {first:,}, which cannot be read"
            raise source.broken(what, f"Pack it again without --sparse. {NEXT_FILE}")
        elif kind in _FILES:
            place = f"member {name} at byte {first:,}"
            yield first, size, name, source.too_large(place, limit) if size > limit else offset
        first = offset = offset + padded
        if padded:
            source.move_to(offset - 1)
            if not read(1):
                raise _cut_member(source, name)


def members_near(source: Source, offset: int) -> Iterator[Member]:
    """Yield the members, without data, whose last header lies at or after `offset`, reading little before it.

    The first one may lack the headers that hold its long name. Damage is passed over: the lane that owns it reports it.
    """
    while (found := _find_header(source, offset)) is not None:
        offset = found + HEADER_BYTES
        ahead = members(source, found, 1 << 63, with_data=False)
        try:
            first: list[Member] = []
            try:
                first.extend(islice(ahead, _HOPS_TO_TRUST))
            except DataError:
                if len(first) < 2:
                    continue
            if len(first) < _HOPS_TO_TRUST:
                # These may be the members of an archive that is itself a member. Only the walk from the start can tell.
                first, ahead = [], members(source, 0, 1 << 63, with_data=False)
            yield from first
            yield from (member for member in ahead if member[3] > found)
        except DataError:
            offset = max(offset, source.stream.tell())
        else:
            return


def _find_header(source: Source, offset: int) -> int | None:
    offset = (offset + 511) & -512
    source.move_to(offset)
    while len(header := source.stream.read(HEADER_BYTES)) == HEADER_BYTES:
        if _is_header(header):
            return offset
        offset += HEADER_BYTES
    return None


@lru_cache(maxsize=4096)
def _expected_adler(checksum: bytes) -> int:
    """The low half of the Adler-32 of a header with this checksum, which counts its own field as eight spaces."""
    stored = _number(checksum)
    return 1 + stored - 8 * ord(" ") + sum(checksum) if stored >= 8 * ord(" ") else -1


def _is_header(header: bytes) -> bool:
    if (stored := _number(header[148:156])) <= 0:
        return False
    rest = header[:148] + b" " * 8 + header[156:]
    # Some old writers summed signed bytes.
    return stored in (sum(rest), sum(memoryview(rest).cast("b")))


def _number(field: bytes) -> int:
    """Read an octal or GNU base-256 field. Anything else gives -1."""
    if field[0] == 0x80:
        return int.from_bytes(field[1:], "big")
    try:
        return int(field.partition(b"\0")[0].strip() or b"0", 8)
    except ValueError:
        return -1


def _extension(source: Source, offset: int, kind: int, size: int) -> dict[bytes, bytes]:
    """Read what a GNU long name or a PAX header says of the next member."""
    if size > _MAX_EXTENSION_BYTES:
        raise source.broken(f"has an extended header of {size:,} bytes at byte {offset:,}, which is too long")
    padded = (size + 511) & -512
    if len(data := source.stream.read(padded)) < padded:
        raise _cut_header(source, offset, data)
    if kind == _LONG_NAME:
        return {b"path": data[:size].partition(b"\0")[0]}
    fields: dict[bytes, bytes] = {}
    at = 0
    while kind in _PAX and at < size and data[at]:
        digits = data[at : at + 20].partition(b" ")[0]
        end = at + int(digits) if digits.isdigit() else at
        key, equals, value = data[at + len(digits) + 1 : end].partition(b"=")
        if end > size or not equals or value[-1:] != b"\n" or (key == b"size" and not _PAX_SIZE.fullmatch(value)):
            raise source.broken(f"has a damaged PAX header at byte {offset:,}")
        if _PAX_KEYS.match(data, at + len(digits)):
            fields[key] = value[:-1]
        if key.startswith(b"GNU.sparse."):
            fields[b"sparse"] = b""
        at = end
    return fields


def _next_archive(source: Source, marker: int) -> int | None:
    """Pass the zeros that end an archive, and return where another begins, as after `cat a.tar b.tar`."""
    offset = marker + HEADER_BYTES
    while data := source.peek(CHUNK_BYTES):
        zeros = len(data) - len(data.lstrip(b"\0"))
        offset += len(source.stream.read(zeros))
        if offset - marker > _MAX_PADDING_BYTES:
            raise source.broken(f"holds only zeros for a long way from byte {marker:,}: it was not written in full")
        if zeros < len(data):
            # Members that were overwritten with zeros look alike, but seldom end where a whole record does.
            if offset % RECORD_BYTES or offset - marker < 2 * HEADER_BYTES:
                raise source.broken(f"has zeros in place of a header at byte {marker:,}, and data after them")
            return offset
    source.check_end()
    if offset - marker < 2 * HEADER_BYTES:
        raise source.broken(f"ends inside its end marker, at byte {offset:,}")
    return None


def _cut_member(source: Source, name: str) -> CutMember:
    try:
        source.check_end()
        end = source.size() if source.seekable else source.stream.tell()
        error = CutMember(*source.broken(f"ends inside member {name}, at byte {end:,}").args)
    except DataError as damage:
        error = CutMember(*damage.args)
    error.name = name
    return error


def _cut_header(source: Source, offset: int, header: bytes) -> DataError:
    source.check_end()
    if not header:
        return source.broken(f"ends at byte {offset:,}, with no end marker: it is cut" if offset else "is empty")
    unless = "" if offset else ", or is not a tar archive"
    return source.broken(f"ends inside a header, at byte {offset + len(header):,}{unless}")


def _bad_header(source: Source, offset: int, header: bytes) -> DataError:
    if offset == 0 and header[257:262] != b"ustar":
        return source.broken("is not a tar archive: the header at byte 0 has a wrong checksum")
    return source.broken(f"has a damaged header at byte {offset:,}")
