"""CSV and TSV."""

import csv
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, repeat
from typing import Any

from feedline.core import checks
from feedline.core.errors import DataError
from feedline.io.formats.format import MAX_TEXT_BYTES, Block, FilePosition
from feedline.io.formats.table_boundaries import row_start
from feedline.io.formats.table_layout import QUOTING_ADVICE, TableLayout, allow_cells_of, find_layout
from feedline.io.formats.text import BOM, UNDECODED, Places, Text, TextFormat
from feedline.io.source import NEXT_FILE, NEXT_RECORD, RAISE_LIMIT, Source

# Each row makes a list and a dict. With few of them alive at once, the garbage collector never has cause to run.
_BLOCK_BYTES = 1 << 14
# A line or a cell takes far more memory than its characters, so a row may have one of them for so many bytes of
# `max_record_bytes`. A lower limit than the default leaves these counts as they are.
_BYTES_FOR_A_LINE = 512
_BYTES_FOR_A_CELL = 64
# After a quote that does not close, parsing starts again on the next line. It gives up after this many rows' worth.
_MOST_RETRIES = 4
_TRUTHS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)

Converter = Callable[[str], Any]


@dataclass(frozen=True, kw_only=True)
class Table(TextFormat):
    """Each row that is not empty, as a dict by column name, or without a header as a list."""

    delimiter: str | None = None
    quoting: int | None = None
    header: bool | tuple[str, ...] = True
    skip_rows: int | None = None
    types: tuple[tuple[str | int, Converter], ...] = ()

    def shape(self) -> dict[str, Any]:
        literal_quotes = self.quoting == csv.QUOTE_NONE
        return {"header": self.header is True, "skip_rows": self.skip_rows, "literal_quotes": literal_quotes}

    def boundary(self, source: Source, part: int, whole: int) -> int:
        text = Text(source, self.max_record_bytes)
        layout = self._layout(text)
        return row_start(text, layout, source.size() * part // whole) if layout else source.size()

    def blocks(self, source: Source, start: FilePosition, stop: int | None) -> Iterator[Block]:
        text = Text(source, self.max_record_bytes)
        if (layout := self._layout(text)) is None:
            return
        text.chunk_bytes = _BLOCK_BYTES
        parser = _Parser(self, text, layout)
        offset, line = start if start[0] > layout.start[0] else layout.start
        for offset, data in text.chunks(offset, stop):  # noqa: B020
            block, lines = parser.parse((offset, line), data)
            yield block
            if parser.given_up:
                raise parser.given_up
            line += lines if line else 0

    def _layout(self, text: Text) -> TableLayout | None:
        quoting = csv.QUOTE_NONE if self.quoting == csv.QUOTE_NONE else csv.QUOTE_MINIMAL
        return find_layout(text, self.delimiter, quoting, self.header, self.skip_rows)


def table_format(header: Any, types: Any, delimiter: Any, quoting: Any, skip_rows: Any) -> Table:
    """Check the options of `read_csv`."""
    if not isinstance(header, bool):
        names = tuple(header) if isinstance(header, Iterable) and not isinstance(header, str) else ()
        if not names or len(set(names)) < len(names) or not all(isinstance(name, str) for name in names):
            raise ValueError(f"header must be True, False or a list of different column names, not {header!r}.")
        header = names
    if not isinstance(types, Mapping | None):
        raise TypeError(f'types must be a dict such as {{"age": int}}, not {types!r}.')
    for column, convert in (types or {}).items():
        checks.function(f"types[{column!r}]", convert)
        if isinstance(column, str) == (header is False):
            raise ValueError(f"types names columns by {'name' if header else 'index with header=False'}: {column!r}.")
    if delimiter is not None and (not isinstance(delimiter, str) or len(delimiter) != 1 or delimiter in '"\r\n'):
        raise ValueError(f"delimiter must be one character, and no quote or line break, not {delimiter!r}.")
    if isinstance(quoting, bool) or quoting not in (None, csv.QUOTE_MINIMAL, csv.QUOTE_ALL, csv.QUOTE_NONE):
        raise ValueError(f"quoting must be csv.QUOTE_MINIMAL or csv.QUOTE_NONE, not {quoting!r}.")
    return Table(
        header=header,
        types=tuple((types or {}).items()),
        delimiter=delimiter,
        quoting=quoting,
        skip_rows=None if skip_rows is None else checks.non_negative("skip_rows", skip_rows),
    )


class _OverLimit(Exception):
    """A row has passed a limit before its end. The text names the limit."""


class _TooManyCells(Exception):
    pass


class _Parser:
    def __init__(self, table: Table, text: Text, layout: TableLayout) -> None:
        self._text = text
        self._source = text.source
        self._layout = layout
        self._most_bytes = max(text.limit, MAX_TEXT_BYTES)
        self._most_lines = self._most_bytes // _BYTES_FOR_A_LINE
        self._most_cells = self._most_bytes // _BYTES_FOR_A_CELL
        self.given_up: DataError | None = None
        """Set when the rest of the file is lost."""
        self._doubts_quotes = table.quoting is None and layout.delimiter == "\t"
        self._types = [(column, _converter(convert)) for column, convert in table.types]
        for column, _ in self._types:
            if layout.names is not None and column not in layout.names:
                raise self._source.broken(
                    f"has no column {column!r}, which types= names",
                    f"Its columns are {', '.join(map(repr, layout.names))}.",
                )

    def parse(self, start: FilePosition, data: bytes) -> tuple[Block, int]:
        """Parse a chunk, and the rest of a row that goes on past its end. Return the number of lines too."""
        raw = data.splitlines(True)
        places = Places(start, lambda: raw)
        rows: list[Any] | None = self._split(data, len(raw))
        if rows is None:
            rows, firsts, sound = self._parse_quoted(raw, places)
        else:
            firsts, sound = list(range(len(rows))), True
        items = self._plain_records(rows) if sound else None
        if items is not None:
            return Block(start, items, places.unit, places.of_lines(firsts)), len(raw)
        items = [self._record(row, places, first) for row, first in zip(rows, firsts, strict=True)]
        block = places.block(items, may_be_damaged=True)._replace(locate=places.of_lines(firsts))
        return block.only([index for index, item in enumerate(items) if item is not None]), len(raw)

    def _split(self, data: bytes, count: int) -> list[list[str]] | None:
        """Split a chunk that has no quoted cell and nothing odd, or return None."""
        layout = self._layout
        is_long = len(data) > min(self._text.limit, self._most_cells)
        if layout.spaced or is_long or (layout.quoting != csv.QUOTE_NONE and b'"' in data):
            return None
        try:
            lines = data.decode(self._text.encoding).splitlines()
        except UnicodeDecodeError:
            return None
        # Text has more line breaks than CSV does, such as the form feed. None was met if the counts agree.
        if len(lines) != count or data[-1:] not in b"\r\n" or "" in lines:
            return None
        return list(map(str.split, lines, repeat(layout.delimiter)))

    def _parse_quoted(self, raw: list[bytes], places: Places) -> tuple[list[Any], list[int], bool]:
        """Return the rows or their errors, the index of each one's first line, and whether all are sound."""
        text, size = self._text, sum(map(len, raw))
        allow_cells_of(size)
        encodings = () if text.encoding == "utf-8" else (repeat(text.encoding),)
        try:
            lines, odd = list(map(bytes.decode, raw, *encodings)), size > text.limit
        except UnicodeDecodeError:
            lines, odd = [line.decode(text.encoding, "surrogateescape") for line in raw], True
        rows: list[Any] = []
        firsts: list[int] = []
        sound, at, count, doubts = True, 0, len(raw), self._doubts_quotes

        held = retried = 0

        def further_lines() -> Iterator[str]:
            nonlocal odd, held
            odd, held = True, sum(map(len, raw[at:]))
            cells = self._count_delimiters(lines[at:])
            while more := text.line().splitlines(True):
                held += sum(map(len, more))
                raw.extend(more)
                lines.extend(line.decode(text.encoding, "surrogateescape") for line in more)
                if held > text.limit:
                    raise _OverLimit(f"max_record_bytes={text.limit:,}")
                if len(lines) - at > self._most_lines:
                    raise _OverLimit(f"{self._most_lines:,} lines, the most that max_record_bytes allows")
                cells = self._count_delimiters(lines[-len(more) :], cells)
                allow_cells_of(held)
                yield from lines[-len(more) :]
            self._source.check_end()

        while at < len(lines):
            base = at
            known: Iterator[str] = map(lines.__getitem__, range(at, len(lines))) if at else iter(lines)
            if held or size > self._most_cells:
                known = map(self._checked, known)
            reader = self._layout.reader(chain(known, further_lines()))
            try:
                for row in reader:
                    end = base + reader.line_num
                    if (odd or (doubts and end > at + 1)) and (fault := self._check(row, raw, lines, at, end, places)):
                        row, sound = fault, False
                    rows.append(row)
                    firsts.append(at)
                    at = end
                    if at >= count:
                        count = len(lines)
                        break
            except (csv.Error, _OverLimit, _TooManyCells) as error:
                # Only the first line is given up. The lines after it are more likely rows than the rest of a cell.
                rows.append(self._quote_fault(error, raw[at], places.describe(at)))
                firsts.append(at)
                end = base + reader.line_num
                retried += sum(map(len, raw[at + 1 : end])) + _BYTES_FOR_A_LINE * (end - at - 1)
                if retried > _MOST_RETRIES * self._most_bytes:
                    what = f"has quotes that do not close in row after row, up to {places.describe(at)}"
                    self.given_up = self._source.broken(what, f"{QUOTING_ADVICE} {NEXT_FILE}")
                    return rows, firsts, False
                sound, at, count = False, at + 1, len(lines)
        return rows, firsts, sound

    def _count_delimiters(self, lines: Iterable[str], before: int = 0) -> int:
        count = before + sum(line.count(self._layout.delimiter) for line in lines)
        if count > self._most_cells:
            raise _TooManyCells
        return count

    def _checked(self, line: str) -> str:
        if len(line) > self._most_cells:
            self._count_delimiters([line])
        return line

    def _check(
        self, row: list[str], raw: list[bytes], lines: list[str], at: int, end: int, places: Places
    ) -> DataError | None:
        if sum(map(len, raw[at:end])) - (len(raw[end - 1]) - len(raw[end - 1].rstrip(b"\r\n"))) > self._text.limit:
            return self._source.too_large(places.describe(at), self._text.limit)
        for index in range(at, end):
            if not lines[index].isascii() and (found := UNDECODED.search(lines[index])):
                return self._text.invalid(places.describe(index), ord(found[0]) & 0xFF)
        swallows_tabs = self._doubts_quotes and end > at + 1 and any("\t" in cell and "\n" in cell for cell in row)
        if swallows_tabs and lines[at].count("\t") == lines[end - 1].count("\t"):
            return self._source.fault(
                places.describe(at),
                f"a quote opens here and closes {end - at - 1:,} lines on, but each of those lines looks like a row",
                f"{QUOTING_ADVICE} If cells do span lines, pass quoting=csv.QUOTE_MINIMAL.",
            )
        return None

    def _quote_fault(self, error: Exception, line: bytes, place: str) -> DataError:
        if len(line) > self._text.limit:
            return self._source.too_large(place, self._text.limit)
        if isinstance(error, _TooManyCells):
            what = f"the row has more than {self._most_cells:,} delimiters, the most that max_record_bytes allows"
            return self._source.fault(place, what, f"Check for a quote that does not close. {RAISE_LIMIT}")
        if isinstance(error, _OverLimit):
            what = f"a quote opens here and does not close within {error}"
        elif "end of data" in str(error):
            what = "a quote opens here and never closes"
        else:
            what = f"the quotes of the row that starts here do not pair up ({error})"
        return self._source.fault(place, what, f"{QUOTING_ADVICE} {NEXT_RECORD}")

    def _plain_records(self, rows: list[list[str]]) -> list[Any] | None:
        """Make records at C speed of rows that need no second look, or return None."""
        names, header = self._layout.names, self._layout.header
        if self._types or not all(map(any, rows)) or set(map(len, rows)) != {self._layout.width}:
            return None
        if names is None:
            return rows
        if len(names) < self._layout.width or (header and (header in rows or [BOM + header[0], *header[1:]] in rows)):
            return None
        return list(map(dict, map(zip, repeat(names), rows)))

    def _record(self, row: list[str] | DataError, places: Places, line: int) -> Any:
        """Return the record for a row, or its error, or None for an empty row."""
        if isinstance(row, DataError):
            return row
        layout, names = self._layout, self._layout.names
        if _is_empty(row, layout.width):
            return None
        if names is None:
            return self._typed(row, places, line)
        if len(row) not in (layout.width, len(names)) or any(row[len(names) :]):
            cells = f"{len(row)} cell{'s' * (len(row) != 1)}"
            return self._source.fault(
                places.describe(line),
                f"the row has {cells} where the header has {len(names)}, split at {layout.delimiter!r}",
                "Check delimiter=, quoting= and skip_rows= (for lines above the header). "
                f"With header=False, rows come as lists of any length. {NEXT_RECORD}",
            )
        if len(names) > 1 and layout.header == [row[0].lstrip(BOM), *row[1:]]:
            return self._source.fault(places.describe(line), "the header comes again, as in files that were joined")
        return self._typed(dict(zip(names, row, strict=False)), places, line)

    def _typed(self, record: Any, places: Places, line: int) -> Any:
        for column, convert in self._types:
            try:
                cell = record[column]
            except IndexError:
                return self._source.fault(places.describe(line), f"the row has no column {column}, which types= names")
            try:
                record[column] = convert(cell) if cell or convert is str else None
            except Exception as error:
                why = f"{type(error).__name__}: {str(error)[:120]}"
                fault = self._source.fault(
                    places.describe(line),
                    f"column {column!r} holds {cell[:60]!r}, which cannot be converted ({why})",
                    f"Give types= a function that reads such cells. {NEXT_RECORD}",
                )
                fault.__cause__ = error
                return fault
        return record


def _is_empty(row: list[str], width: int) -> bool:
    if len(row) != 1:
        return not any(row)
    # A blank line has no cell at all. With one column, a row with an empty cell was written as `""` on purpose.
    return width != 1 and not row[0].strip(" \t\x1a")


def _converter(convert: Converter) -> Converter:
    return _truth if convert is bool else convert


def _truth(cell: str) -> bool:
    """`bool` itself would make "false" true."""
    try:
        return _TRUTHS[cell.strip().lower()]
    except KeyError:
        raise ValueError("it is neither true nor false") from None
