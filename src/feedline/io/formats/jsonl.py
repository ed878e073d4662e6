"""JSON Lines: one JSON value on each line."""

import io
import json
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, BinaryIO

from feedline.core.errors import DataError
from feedline.io.formats.format import Block, FilePosition
from feedline.io.formats.json_values import TooManyValues, describe_invalid, parse, parse_lines, safe_length
from feedline.io.formats.text import BOM, LineFormat, Text
from feedline.io.source import NEXT_RECORD, RAISE_LIMIT, Source

# Files joined by `cat` have marks in the middle, DOS tools end a file with Ctrl-Z, and RFC 7464 starts lines with RS.
PADDING = f" \t\r\n\x1a\x1e{BOM}"
_BLANK = object()
# Enough records to drown the cost of a block, and too few to set off the garbage collector or to overflow the cache.
_BLOCK_RECORDS = 384
_MOST_BLOCK_BYTES = 192 * 1024


@dataclass(frozen=True, kw_only=True)
class JsonLines(LineFormat):
    """The value on each line that is not blank."""

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        text = Text(source, self.max_record_bytes)
        line = start[1]
        for offset, data in text.chunks(start[0], stop):
            places = text.places((offset, line), data)
            if (items := _parse_at_once(text, data)) is not None:
                block = places.block(items)
            else:
                items = [parse_line(text, raw, partial(places.describe, i)) for i, raw in enumerate(text.split(data))]
                kept = [index for index, item in enumerate(items) if item is not _BLANK]
                block = places.block(items, may_be_damaged=True).only(kept)
            line += len(items) if line else 0
            text.chunk_bytes = min(_MOST_BLOCK_BYTES, _BLOCK_RECORDS * len(data) // max(1, len(items)))
            yield block

    def first_record(self, data: bytes, file: BinaryIO, name: str) -> Any:
        if self.encoding is None:
            with suppress(ValueError):
                return parse(data, self.max_record_bytes)
        file.seek(0)
        mark = BOM_UTF8 if file.read(len(BOM_UTF8)) == BOM_UTF8 else b""  # It overrules `encoding`.
        return next(self.records(io.BytesIO(mark + data), name))


def _parse_at_once(text: Text, data: bytes) -> list[Any] | None:
    """Parse a chunk with nothing odd in it, or return None."""
    odd = len(data) > min(text.limit, safe_length(text.limit)) or text.cr_ends_lines or text.encoding != "utf-8"
    return None if odd else parse_lines(data)


def parse_line(text: Text, raw: bytes, place: Callable[[], str]) -> Any:
    """Return the value on one line, or the `DataError` that describes it."""
    line = text.decode(raw, place)
    if isinstance(line, DataError):
        return line
    if not (value := line.strip(PADDING)):
        return _BLANK
    try:
        return parse(value, text.limit)
    except json.JSONDecodeError as error:
        spans_lines = value[-1] in "[{," and value[0] in "[{"
        return text.source.fault(
            place(),
            describe_invalid(value, error.pos, error.msg),
            f"If the file is one JSON document, use read_json. {NEXT_RECORD}" if spans_lines else NEXT_RECORD,
        )
    except TooManyValues as error:
        return text.source.fault(place(), str(error), RAISE_LIMIT)
    except ValueError as error:
        return text.source.fault(place(), str(error))
