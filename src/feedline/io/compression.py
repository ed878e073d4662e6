"""gzip, bzip2, xz and zstd, recognised by their first bytes and unpacked in pieces of bounded size."""

import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any

from feedline.core.extras import require

MAGIC_BYTES = 16
_OUTPUT_BYTES = 1 << 16

_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))"
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18)"  # pzstd starts with a skippable frame
)


class BrokenStream(Exception):
    """Compressed data is cut or damaged. The text says how, as the rest of a sentence about the file."""


def compression_of(head: bytes) -> str | None:
    """Name the compression of a file that starts with `head`, or None if it has none."""
    match = _MAGIC.match(head)
    return match.lastgroup if match else None


def decompress(chunks: Iterator[bytes], compression: str) -> Iterator[bytes]:
    """Unpack all concatenated members of a stream. Everything before a fault is yielded first."""
    new_member, errors = _CODECS[compression]()
    member = None
    for data in chunks:
        while data or (member is not None and not member.needs_input):
            if member is None:
                # Tape blocking and the xz format allow zeros between and after members.
                if not (data := data.lstrip(b"\0")):
                    break
                member = new_member(data)
            try:
                output = member.decompress(data, _OUTPUT_BYTES)
            except errors as error:
                raise BrokenStream(f"holds damaged {compression} data ({error})") from None
            data = b""
            if member.eof:
                data, member = member.unused_data, None
            if output:
                yield output
    if member is not None:
        raise BrokenStream(f"is cut: its {compression} data ends early")


class _Inflater:
    """Gives a zlib decompressor the interface that bz2, lzma and zstd share."""

    def __init__(self, inflate: Any) -> None:
        self._inflate = inflate
        self.needs_input = True
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        inflate = self._inflate
        output: bytes = inflate.decompress(data or inflate.unconsumed_tail, max_length)
        self.needs_input = not inflate.unconsumed_tail and len(output) < max_length
        self.eof, self.unused_data = inflate.eof, inflate.unused_data
        return output


_Codec = tuple[Callable[[bytes], Any], Any]
"""What makes the decompressor for the member that starts with some bytes, and the exception that it raises."""


def _gzip() -> _Codec:
    try:
        from isal import isal_zlib
    except ImportError:
        return lambda start: _Inflater(zlib.decompressobj(wbits=31)), zlib.error

    def new_member(start: bytes) -> _Inflater:
        # ISA-L loses its place in a header that comes in pieces.
        return _Inflater((isal_zlib if _holds_gzip_header(start) else zlib).decompressobj(wbits=31))

    return new_member, (isal_zlib.error, zlib.error)


def _holds_gzip_header(data: bytes) -> bool:
    """Ten bytes, and as their flags say: an extra field with its length, a name, a comment and a checksum."""
    flags, end = data[3] if len(data) > 3 else 0, 10
    if flags & 4:
        end += 2 + int.from_bytes(data[end : end + 2], "little")
    for text in (8, 16):
        if flags & text:
            end = data.find(0, end) + 1 or len(data)
    return end + (flags & 2) < len(data)


def _zlib() -> _Codec:
    return lambda start: _Inflater(zlib.decompressobj()), zlib.error


def _bzip2() -> _Codec:
    import bz2

    return lambda start: bz2.BZ2Decompressor(), OSError


def _xz() -> _Codec:
    import lzma

    return lambda start: lzma.LZMADecompressor(lzma.FORMAT_XZ), lzma.LZMAError


def _zstd() -> _Codec:
    zstd = zstd_module()
    # Corpora packed with `zstd --long=31` need a larger window than the library accepts unasked.
    window = zstd.DecompressionParameter.window_log_max
    return lambda start: zstd.ZstdDecompressor(options={window: window.bounds()[1]}), zstd.ZstdError


def zstd_module() -> Any:
    return require("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd", "compression", "zstd data")


_CODECS = {"gzip": _gzip, "zlib": _zlib, "bzip2": _bzip2, "xz": _xz, "zstd": _zstd}
