"""A JSON document: the elements of a top-level array, read one by one, or else the one value."""

import codecs
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, repeat
from typing import Any

from feedline.core.errors import DataError
from feedline.io.formats.format import BLOCK_BYTES, Block, FilePosition
from feedline.io.formats.json_values import (
    MAX_DEPTH,
    TooDeep,
    TooManyValues,
    describe_invalid,
    excerpt,
    measure,
    too_deep,
)
from feedline.io.formats.jsonl import PADDING
from feedline.io.formats.text import UNDECODED, Text, TextFormat
from feedline.io.source import NEXT_FILE, Source

_SPACE = re.compile(f"[{PADDING}]*")
_DECODER = json.JSONDecoder()
# A token that the end of the window cuts, such as `-Infinity` or an escaped pair, misleads no further back than this.
_LONGEST_TOKEN = 16
# A longer value is measured first, and parsed only once it is there in full.
_PARSED_ON_TRIAL = 1 << 20


@dataclass(frozen=True, kw_only=True)
class JsonDocument(TextFormat):
    """A position past the beginning is that of an element of the array."""

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        window = _Window(Text(source, self.max_record_bytes), start)
        if start[0] == 0:
            if window.next_character() != "[":
                value = window.value()
                window.finish()
                yield Block(start, [value], "line", lambda index: 1)
                return
            window.at += 1
            if window.next_character() == "]":
                window.at += 1
                window.finish()
                return
        more = True
        while more:
            start = window.drop_read()
            items: list[Any] = []
            starts: list[int] = []
            try:
                while more and window.at < BLOCK_BYTES:
                    window.next_character()
                    starts.append(window.at)
                    value = window.value()
                    more = window.separator()
                    items.append(value)
            except DataError:
                yield window.block(start, items, starts)
                raise
            yield window.block(start, items, starts)
        window.finish()


class _Window:
    """The decoded text around the place that parsing has reached."""

    def __init__(self, text: Text, start: FilePosition) -> None:
        self._file = text
        self._source = text.source
        # Bytes that are not valid survive decoding, so that offsets stay exact and the error comes in its turn.
        self._decoder = codecs.getincrementaldecoder(text.encoding)("surrogateescape")
        self._offset, self._line = max(start[0], text.first), start[1]
        self._source.move_to(self._offset)
        self._clean = True
        self._surplus, self._surplus_at = "", 0
        """Text that was read with a long value and lies past it. It comes back into the window bit by bit."""
        self.text = ""
        self.at = 0

    def drop_read(self) -> FilePosition:
        done, self.text, self.at = self.text[: self.at], self.text[self.at :], 0
        if len(self.text) > 4 * BLOCK_BYTES:
            self._surplus, self._surplus_at = self.text + self._surplus[self._surplus_at :], 0
            self.text = ""
        self._offset += self._bytes_in(done)
        self._line += done.count("\n")
        return self._offset, self._line

    def block(self, start: FilePosition, items: list[Any], starts: list[int]) -> Block:
        gaps = map(self.text.count, repeat("\n"), [0, *starts], starts)
        return Block(start, items, "line", list(accumulate(gaps, initial=start[1]))[1:].__getitem__)

    def next_character(self) -> str:
        """Move to the next character that is not white space, and return it, or "" at the end."""
        begin = self.at
        while True:
            self.at = _SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self._extend(begin):
                return self.text[self.at : self.at + 1]

    def value(self) -> Any:
        begin = self.at
        while True:
            if len(self.text) - begin > _PARSED_ON_TRIAL and not self._ends_in_window(begin) and self._extend(begin):
                continue
            try:
                value, end = _DECODER.raw_decode(self.text, begin)
            except json.JSONDecodeError as error:
                may_go_on = error.msg.startswith("Unterminated") or error.pos >= len(self.text) - _LONGEST_TOKEN
                if may_go_on and self._extend(begin):
                    continue
                if may_go_on:
                    self._source.check_end()
                raise self._invalid(error.pos, error.msg) from None
            except RecursionError:
                raise self._source.fault(self._place(begin), str(TooDeep()), NEXT_FILE) from None
            except ValueError as error:
                raise self._source.fault(self._place(begin), str(error), NEXT_FILE) from None
            if end < len(self.text) - _LONGEST_TOKEN or not self._extend(begin):
                break
        self._check(value, begin, end)
        self.at = end
        return value

    def separator(self) -> bool:
        """Pass what follows an element, and say whether another one comes."""
        character = self.next_character()
        if not character:
            self._source.check_end()
        if character not in (",", "]"):
            raise self._invalid(self.at, "Expecting ',' or ']'")
        self.at += 1
        return character == ","

    def finish(self) -> None:
        if self.next_character():
            raise self._source.fault(
                self._place(self.at),
                f"more follows the end of the JSON document: {excerpt(self.text, self.at)}",
                "If the file has a value on each line, use read_jsonl.",
            )
        self._source.check_end()

    def _ends_in_window(self, begin: int) -> bool:
        try:
            return measure(self.text, begin, self._file.limit)
        except TooManyValues as error:
            raise self._over_limit(begin, str(error)) from None

    def _check(self, value: Any, begin: int, end: int) -> None:
        limit = self._file.limit
        if not self._clean and (found := UNDECODED.search(self.text, begin, end)):
            raise self._file.invalid(self._place(found.start()), ord(found[0]) & 0xFF)
        if (end - begin) * 4 > limit and self._bytes_in(self.text[begin:end]) > limit:
            raise self._too_large(begin)
        if end - begin > 2 * MAX_DEPTH and too_deep([value]):
            raise self._source.fault(self._place(begin), str(TooDeep()), NEXT_FILE)

    def _extend(self, begin: int) -> bool:
        """Read on for the value at `begin`, doubling what there is of it so that parsing it again stays linear."""
        held = len(self.text) - begin
        if held > self._file.limit + _LONGEST_TOKEN:
            raise self._too_large(begin)
        wanted = max(BLOCK_BYTES, min(held, self._file.limit - held))
        if more := self._surplus[self._surplus_at : self._surplus_at + wanted]:
            self._surplus_at += len(more)
            self.text += more
            return True
        self._surplus, data = "", self._source.stream.read(wanted)
        more = self._decoder.decode(data, final=not data)
        self._clean = self._clean and (more.isascii() or not UNDECODED.search(more))
        self.text += more
        return bool(data or more)

    def _bytes_in(self, text: str) -> int:
        return len(text.encode(self._file.encoding, "surrogateescape"))

    def _place(self, at: int) -> str:
        return f"line {self._line + self.text.count(chr(10), 0, at):,}"

    def _too_large(self, at: int) -> DataError:
        return self._over_limit(at, f"the value is larger than max_record_bytes={self._file.limit:,}")

    def _over_limit(self, at: int, what: str) -> DataError:
        return self._source.fault(self._place(at), what, f"Raise max_record_bytes if it is sound. {NEXT_FILE}")

    def _invalid(self, at: int, why: str) -> DataError:
        if at >= len(self.text):
            return self._source.fault(self._place(at), "the file ends before the JSON is complete", NEXT_FILE)
        if UNDECODED.match(self.text, at):
            return self._file.invalid(self._place(at), ord(self.text[at]) & 0xFF)
        return self._source.fault(self._place(at), describe_invalid(self.text, at, why), NEXT_FILE)
