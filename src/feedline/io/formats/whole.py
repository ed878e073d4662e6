"""A file as one record."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from feedline.io.formats.format import Block, FilePosition, Format
from feedline.io.source import Source

_PIECE_BYTES = 1 << 20


@dataclass(frozen=True, kw_only=True)
class Whole(Format):
    """`(path, bytes)` for the file."""

    decompress: bool = True

    one_record_per_file = True

    def compression(self, head: bytes) -> str | None:
        return super().compression(head) if self.decompress else None

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        pieces: list[Any] = []
        room = self.max_record_bytes
        while room >= 0 and (piece := source.stream.read(min(_PIECE_BYTES, room + 1))):
            pieces.append(piece)
            room -= len(piece)
        if room < 0:
            raise source.too_large("the whole file", self.max_record_bytes)
        source.check_end()
        yield Block(start, [(source.name, b"".join(pieces))], "byte", lambda index: 0)
