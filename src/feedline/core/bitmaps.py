"""Sets of indices as a checkpoint holds them: one bit for each index from a start on, compressed, as text."""

from __future__ import annotations

import base64
import zlib
from collections.abc import Collection
from itertools import compress, count

YES, NO = b"10"
"""The bytes that stand for an index within the set and outside it, in *flags*."""

MAX_SPAN = 2**31
"""The most indices that a bitmap may cover. It keeps a damaged one from filling the memory."""

_TRUTH = bytes.maketrans(b"01", b"\0\1")


def pack_flags(flags: bytes | bytearray) -> str:
    size = -(-len(flags) // 8)
    bits = int(flags.ljust(8 * size, b"0") or b"0", 2).to_bytes(size, "big")
    return base64.b64encode(zlib.compress(bits, 1)).decode()


def unpack_flags(text: str) -> bytes:
    """The flags, followed by up to seven `NO`. Raises `ValueError` for a damaged text."""
    try:
        bits = (inflater := zlib.decompressobj()).decompress(base64.b64decode(text), MAX_SPAN // 8)
    except zlib.error as error:
        raise ValueError(f"unreadable list of items: {error}") from error
    if not inflater.eof:
        raise ValueError("the list of items is cut or too long")
    return bin(int.from_bytes(b"\1" + bits, "big"))[3:].encode()


def pack_indices(indices: Collection[int], start: int) -> str:
    flags = bytearray([NO]) * (max(indices, default=start - 1) + 1 - start)
    for index in indices:
        flags[index - start] = YES
    return pack_flags(flags)


def unpack_indices(text: str, start: int) -> list[int]:
    return list(compress(count(start), unpack_flags(text).translate(_TRUTH)))
