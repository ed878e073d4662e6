"""Telling whether an audio or video file is whole, from the lengths that its container states.

FFmpeg is made for playing, so it gives what there is of a cut file, and passes over a hole in a Matroska file, without
an error. After a hole, every frame would have the wrong number.
"""

from __future__ import annotations

import io
import struct
from typing import Any

from feedline.core.errors import DataError
from feedline.io.media.files import read_at

_MOST_OGG_PAGE_BYTES = 65_307
_TS_PACKET_BYTES = 188
_MOST_BOXES = 100_000
_SEGMENT, _CLUSTER = 0x18538067, 0x1F43B675
_IN_A_CLUSTER = (0xA3, 0xA0, 0xE7, 0xA7, 0xAB, 0xAF, 0x5854, 0xBF, 0xEC)
"""The IDs of blocks, times, checksums and padding. All that stands outside a cluster has an ID of four bytes."""


def check_whole(file: Any, kind: str) -> None:
    """`kind` is "audio" or "video"."""
    size, head = file.seek(0, io.SEEK_END), read_at(file, 0, 12)
    if head[4:8] == b"ftyp":
        stated = _end_of_mp4(file, size)
    elif head.startswith(b"\x1a\x45\xdf\xa3"):
        stated = _end_of_matroska(file, size)
    elif head.startswith(b"RIFF") and head[8:12] == b"AVI " and head[4:8] != b"\xff" * 4:
        stated = int.from_bytes(head[4:8], "little")
    elif head.startswith(b"OggS"):
        stated = _end_of_ogg(file, size)
    elif head.startswith((b"ID3", b"\xff")):
        stated = _end_of_mp3(file, head)
    elif head.startswith(b"FLV"):
        stated = _end_of_flv(file, size)
    elif read_at(file, 0, 4 * _TS_PACKET_BYTES)[::_TS_PACKET_BYTES] == b"GGGG":  # Each MPEG-TS packet starts so.
        stated = size + -size % _TS_PACKET_BYTES
    else:
        return
    if stated > size:
        raise DataError(f"The {kind} is cut: it has {size:,} bytes of at least {stated:,}.")


def _end_of_mp4(file: Any, size: int) -> int:
    """The file is a row of boxes, each with its length. Some phones append other data."""
    at = 0
    for _ in range(_MOST_BOXES):
        length, name, long_length = struct.unpack(">I4sQ", read_at(file, at, 16).ljust(16, b"\0"))
        length = long_length if length == 1 else length
        if length < 8 or (at + length > size and name not in (b"mdat", b"moov", b"moof")):
            break
        if (at := at + length) >= size:
            break
    return at


def _end_of_matroska(file: Any, size: int) -> int:
    """The file is a segment, which holds clusters, which hold blocks. Each starts with an ID and a length.

    The leading zeros of either say how many bytes it has. A streamed recording leaves lengths open, as all ones.
    """
    at, end = 0, size
    while at < end <= size:
        head = read_at(file, at, 18).ljust(18, b"\x80")
        id_bytes = 9 - head[0].bit_length()
        length_bytes = 9 - head[id_bytes].bit_length()
        element, ones = int.from_bytes(head[:id_bytes]), (1 << 7 * length_bytes) - 1
        if length_bytes > 8 or not (id_bytes == 4 or element in _IN_A_CLUSTER):
            raise DataError(f"The file is cut or damaged at byte {at:,}.")
        length = int.from_bytes(head[id_bytes : id_bytes + length_bytes]) & ones
        at += id_bytes + length_bytes
        if element == _SEGMENT and length not in (0, ones):
            end = at + length
        elif element not in (_SEGMENT, _CLUSTER):
            at += length
    return max(at, end)


def _end_of_ogg(file: Any, size: int) -> int:
    """The file is a row of pages. A page's header has 27 bytes, and then a table of the lengths of its parts."""
    start = max(0, size - _MOST_OGG_PAGE_BYTES)
    tail = read_at(file, start, size - start)
    if (at := tail.rfind(b"OggS\0")) < 0:
        return 0
    parts = sum(tail[at + 26 : at + 27])
    return start + at + 27 + parts + sum(tail[at + 27 : at + 27 + parts])


def _end_of_flv(file: Any, size: int) -> int:
    """The file is a row of tags. Each has its data's length in a header of 11 bytes, and its own length after it."""
    length = int.from_bytes(read_at(file, max(0, size - 4), 4))
    is_whole = 11 <= length < size - 4 and int.from_bytes(read_at(file, size - 3 - length, 3)) == length - 11
    return size if is_whole else size + 1


def _end_of_mp3(file: Any, head: bytes) -> int:
    """Most encoders put a Xing header into the first frame, after any ID3 tag, with the frames' count and bytes."""
    tag = 10 + sum(byte << 7 * at for at, byte in enumerate(head[9:5:-1])) if head.startswith(b"ID3") else 0
    frame = read_at(file, tag, 56)
    at = max(frame.find(b"Xing"), frame.find(b"Info"))
    has_both = at > 0 and int.from_bytes(frame[at + 4 : at + 8]) & 3 == 3
    return int.from_bytes(frame[at + 12 : at + 16]) if has_both else 0
