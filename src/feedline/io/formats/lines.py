"""Plain text, a line at a time."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from feedline.io.formats.format import Block, FilePosition
from feedline.io.formats.text import LineFormat, Text
from feedline.io.source import Source


@dataclass(frozen=True, kw_only=True)
class Lines(LineFormat):
    """Each line as a string, without its line end. Blank lines count."""

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        text = Text(source, self.max_record_bytes)
        line = start[1]
        for offset, data in text.chunks(start[0], stop):
            places = text.places((offset, line), data)
            items: list[Any] | None = _split_at_once(text, data)
            odd = items is None
            if items is None:
                items = [text.decode(raw, partial(places.describe, i)) for i, raw in enumerate(text.split(data))]
            line += len(items) if line else 0
            yield places.block(items, may_be_damaged=odd)


def _split_at_once(text: Text, data: bytes) -> list[str] | None:
    """Split a chunk with nothing odd in it, or return None."""
    if len(data) > text.limit or text.cr_ends_lines:
        return None
    try:
        lines = data.decode(text.encoding).split("\n")
    except UnicodeDecodeError:
        return None
    if not lines[-1]:
        lines.pop()
    return [line.rstrip("\r") for line in lines] if b"\r" in data else lines
