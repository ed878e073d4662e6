"""What text formats share: encodings, byte-order marks, line ends, and reading whole lines in blocks."""

import codecs
import io
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, BinaryIO, Self

from feedline.core.errors import DataError
from feedline.io.formats.format import BLOCK_BYTES, MAX_TEXT_BYTES, Block, FilePosition, Format, arrive
from feedline.io.formats.partitions import warn_of_partitions
from feedline.io.listing import Listing
from feedline.io.source import Source

BOM = "\ufeff"
UNDECODED = re.compile("[\udc80-\udcff]")
"""What "surrogateescape" makes of bytes that are not valid."""
_HEAD_BYTES = 1 << 14
# UTF-32 comes first, since its little-endian mark starts with UTF-16's.
_MARKS = {BOM.encode(name): name for name in ("utf-8", "utf-32-le", "utf-32-be", "utf-16-le", "utf-16-be")}
# In these, a byte below 128 is always that ASCII character, so lines can be found without decoding.
_ASCII_SAFE = re.compile(r"utf-8|ascii|iso8859-\d+|cp125\d|cp437|cp85\d|cp86[0-356]|koi8-\w|mac-(?!arabic|farsi)\w+")
_FIRST_BREAK_IS_CR = re.compile(rb"[^\r\n]*\r+[^\r\n]")
_BREAK = re.compile(rb"\r\n?|\n")

# A byte that UTF-8 never holds stands in for what cannot be converted, so the error comes with its line.
_MARK_INVALID = "feedline.mark-invalid"
codecs.register_error(_MARK_INVALID, lambda error: ("\udcff", getattr(error, "end", 0)))


class Places:
    """Where the lines of a chunk are: by number, or by offset where reading began inside the file."""

    def __init__(self, start: FilePosition, lines: Callable[[], Iterable[bytes]]) -> None:
        self.start = start
        self.unit = "line" if start[1] else "byte"
        self._lines = lines
        self._offsets: list[int] = []

    def locate(self, index: int) -> int:
        offset, line = self.start
        if line:
            return line + index
        if index >= len(self._offsets):
            self._offsets = list(accumulate(map(len, self._lines()), initial=offset))
        return self._offsets[index]

    def of_lines(self, indices: list[int]) -> Callable[[int], int]:
        """A block's `locate`, for records that start on these lines."""
        line = self.start[1]
        return [*map(line.__add__ if line else self.locate, indices)].__getitem__

    def describe(self, index: int) -> str:
        return f"{self.unit} {self.locate(index):,}"

    def block(self, items: list[Any], *, may_be_damaged: bool = False) -> Block:
        return Block(self.start, items, self.unit, self.locate, may_be_damaged and DataError in map(type, items))


class Text:
    """Reads a source by lines. Text in an encoding that is not a superset of ASCII is converted to UTF-8 first."""

    def __init__(self, source: Source, limit: int) -> None:
        self.source = source
        self.limit = limit
        self.chunk_bytes = BLOCK_BYTES
        self.encoding = source.encoding
        head = source.head(_HEAD_BYTES)
        self.first = len(codecs.BOM_UTF8) if head.startswith(codecs.BOM_UTF8) else 0
        # Elsewhere a lone CR is part of its line: splitting there would shift a corpus against its labels.
        self.cr_ends_lines = bool(_FIRST_BREAK_IS_CR.match(head)) and head.count(b"\r") > 2 * head.count(b"\n")
        self._inside_long_line = False

    def chunks(self, offset: int, stop: int | None) -> Iterator[tuple[int, bytes]]:
        """Yield whole lines, about `chunk_bytes` at a time, with their offset. In between, `line` may read on."""
        stream = self.source.stream
        self.source.move_to(max(offset, self.first))
        while True:
            if self._inside_long_line:
                self.pass_line()
            offset = stream.tell()
            if arrive(self.source, offset, stop):
                return
            wanted = self.chunk_bytes if stop is None else min(self.chunk_bytes, stop - offset)
            if not self.cr_ends_lines:
                # Knowing where the last line ends saves copying the whole chunk to join its rest on.
                wanted += max(0, self.source.glance(offset + wanted - 1).find(b"\n"))
            data = stream.read(wanted)
            if len(data) == wanted and not data.endswith(b"\n"):
                data = self._finish_line(data)
            if data and not data.endswith(b"\n") and not self._inside_long_line and not self.source.peek(1):
                try:
                    self.source.check_end()
                except DataError:
                    if whole := data[: self._last_break(data) + 1]:
                        yield offset, whole
                    raise
            if not data:
                self.source.check_end()
                return
            yield offset, data

    def line(self) -> bytes:
        """Read the rest of a line, with its end. Of one over the limit, read only enough to show that."""
        data = self._read_line(self.limit + 2)
        self._inside_long_line = len(data) > self.limit + 1 and data[-1:] not in (b"\n", b"\r")
        return data

    def pass_line(self) -> None:
        self._inside_long_line = False
        while len(data := self._read_line(BLOCK_BYTES)) == BLOCK_BYTES and self._last_break(data) < 0:
            pass

    def line_start(self, offset: int) -> int:
        """Return the offset of the first line that starts at or after `offset`."""
        if offset <= self.first:
            return self.first
        self.source.move_to(offset - 1)
        self.pass_line()
        return self.source.stream.tell()

    def split(self, data: bytes) -> list[bytes]:
        """Split into lines, without their ends."""
        if self.cr_ends_lines:
            return data.splitlines()
        lines = data.split(b"\n")
        if not lines[-1]:
            lines.pop()
        return [line.rstrip(b"\r") for line in lines] if b"\r" in data else lines

    def decode(self, line: bytes, place: Callable[[], str]) -> str | DataError:
        if len(line) > self.limit:
            return self.source.too_large(place(), self.limit)
        try:
            return line.decode(self.encoding)
        except UnicodeDecodeError as error:
            return self.invalid(place(), line[error.start])

    def invalid(self, place: str, byte: int) -> DataError:
        stored = self.source.stored_encoding
        return self.source.fault(
            place,
            f"byte 0x{byte:02x} is not valid {stored}" if stored == self.encoding else f"it is not valid {stored}",
            'Pass the encoding of the file, such as encoding="cp1252", or on_error="skip" to leave out such lines.',
        )

    def places(self, start: FilePosition, data: bytes) -> Places:
        return Places(start, lambda: data.splitlines(True) if self.cr_ends_lines else io.BytesIO(data))

    def _finish_line(self, data: bytes) -> bytes:
        if self.cr_ends_lines and data.endswith(b"\r"):
            return data + self.source.stream.read(self.source.peek(1) == b"\n")
        return data + self.line()

    def _last_break(self, data: bytes) -> int:
        return max(data.rfind(b"\n"), data.rfind(b"\r") if self.cr_ends_lines else -1)

    def _read_line(self, most: int) -> bytes:
        stream = self.source.stream
        if not self.cr_ends_lines:
            return stream.readline(most)
        line = bytearray()
        while len(line) < most and (ahead := self.source.peek(min(1024, most - len(line)))):
            found = _BREAK.search(ahead)
            line += stream.read(found.start() + 1 if found else len(ahead))
            if found:
                return self._finish_line(bytes(line)) if line.endswith(b"\r") else bytes(line)
        return bytes(line)


@dataclass(frozen=True, kw_only=True)
class TextFormat(Format):
    """A format made of text. A byte-order mark overrules `encoding`; with neither, the text is UTF-8."""

    encoding: str | None = None
    max_record_bytes: int = MAX_TEXT_BYTES

    def for_listings(self, listings: Sequence[Listing]) -> Self:
        warn_of_partitions(listings)
        return self

    def open(self, file: BinaryIO, name: str, *, seekable: bool) -> Source:
        source = super().open(file, name, seekable=seekable)
        stored = source.stored_encoding = _encoding_of(source.head(256), self.encoding)
        if _ASCII_SAFE.fullmatch(stored):
            source.encoding = stored
        else:
            source.convert(lambda chunks: _to_utf8(chunks, stored))
        return source


@dataclass(frozen=True, kw_only=True)
class LineFormat(TextFormat):
    """A text format in which a record starts on every line."""

    def boundary(self, source: Source, part: int, whole: int) -> int:
        return Text(source, self.max_record_bytes).line_start(source.size() * part // whole)


def _encoding_of(head: bytes, given: str | None) -> str:
    for mark, name in _MARKS.items():
        if head.startswith(mark):
            return name
    name = codecs.lookup(given or "utf-8").name
    if given is None or name == "utf-16":
        # Without a mark, UTF-16 shows by the zero half of each ASCII character.
        even, odd = head[0::2].count(0), head[1::2].count(0)
        if max(even, odd) > len(head) // 4 and min(even, odd) <= len(head) // 32:
            return "utf-16-le" if odd > even else "utf-16-be"
    return {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}.get(name, name)


def _to_utf8(chunks: Iterator[bytes], encoding: str) -> Iterator[bytes]:
    decoder = codecs.getincrementaldecoder(encoding)(_MARK_INVALID)
    for chunk in chunks:
        yield decoder.decode(chunk).encode("utf-8", "surrogateescape")
    yield decoder.decode(b"", final=True).encode("utf-8", "surrogateescape")
