"""How a CSV file is laid out: its delimiter, its header, and what stands above that. It never guesses in doubt."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import compress, count
from typing import NamedTuple

from feedline.io.formats.format import BLOCK_BYTES, FilePosition
from feedline.io.formats.text import Text

_DELIMITERS = ",\t;|"
_SAMPLE_ROWS = 64
_MAX_SAMPLE_BYTES = 1 << 24
_MAX_SAMPLE_LINES = 1 << 15
_MAX_TITLE_ROWS = 8
_EXCEL_HINT = re.compile(rb'"?sep=(.)"?[,;\t]*\r*\n?', re.IGNORECASE)
_NUMBER = re.compile(r"[-+]?[\d.,:/ -]*\d([eE][-+]?\d+)?%?")


class TableLayout(NamedTuple):
    delimiter: str
    quoting: int
    spaced: bool
    """A space follows each delimiter, and is not part of the cell."""
    header: list[str] | None
    """The header row as it was parsed, if the file has one."""
    names: list[str] | None
    """Shorter than `width` where every row ends in a delimiter."""
    width: int
    start: FilePosition

    def reader(self, lines: Iterator[str]) -> "csv._reader":  # type: ignore[name-defined]
        return _reader(lines, self.delimiter, self.quoting, self.spaced)


class _Row(NamedTuple):
    first: int
    end: int
    cells: list[str]
    """Empty where the quotes do not parse."""

    @property
    def filled(self) -> int:
        return sum(map(bool, map(str.strip, filter(None, self.cells))))


def find_layout(
    text: Text, delimiter: str | None, quoting: int, header: bool | tuple[str, ...], skip_rows: int | None
) -> TableLayout | None:
    """Work out the layout from the first lines. A file without a row has none."""
    raw, complete = _first_lines(text, skip_rows or 0)
    lines = [line.decode(text.encoding, "replace") for line in raw]
    top = skip_rows or 0
    if raw and (hint := _EXCEL_HINT.fullmatch(raw[0])):
        delimiter, top = delimiter or hint[1].decode("latin-1"), max(top, 1)
    allow_cells_of(sum(map(len, lines)))

    expected = delimiter or ("\t" if _named_tsv(text) else ",")
    delimiter = delimiter or _choose_delimiter(text, lines, top, quoting, complete)
    rows = _rows(lines, top, delimiter, quoting, complete)
    if not rows:
        if not complete:
            raise text.source.broken("has no row that ends near its start", _NO_ROW)
        text.source.check_end()
        return None
    if header is True and skip_rows is None:
        rows = rows[_header_index(text, rows, lines, guessed=delimiter != expected) :]
    first = rows[0]
    line = "".join(lines[first.first : first.end])
    spaced = header is True and 0 < len(first.cells) - 1 <= line.count(delimiter + " ") == line.count(delimiter)
    if header is not True:
        names = list(header) if header else None
        start = text.first + sum(map(len, raw[:top])), top + 1
        return TableLayout(delimiter, quoting, False, None, names, len(names or first.cells), start)

    place = f"line {first.first + 1:,}"
    try:
        b"".join(raw[first.first : first.end]).decode(text.encoding)
    except UnicodeDecodeError as error:
        raise text.invalid(place, error.object[error.start]) from None
    if not first.cells:
        raise text.source.fault(place, "the quotes in the header do not pair up", QUOTING_ADVICE)
    cells = next(_reader(iter(lines[first.first : first.end]), delimiter, quoting, spaced))
    names = _names(text, place, cells, rows[1:])
    start = text.first + sum(map(len, raw[: first.end])), first.end + 1
    return TableLayout(delimiter, quoting, spaced, cells, names, len(cells), start)


QUOTING_ADVICE = "If quotes are plain text in this file, pass quoting=csv.QUOTE_NONE."
_NO_ROW = "Check that it is a CSV file, and that skip_rows= and max_record_bytes= fit it."


def allow_cells_of(size: int) -> None:
    """The csv module has one limit for the whole process. It is raised only when a file needs it, and never lowered."""
    if size > csv.field_size_limit():
        csv.field_size_limit(min(size, 2**31 - 1))


def _reader(lines: Iterator[str], delimiter: str, quoting: int, spaced: bool) -> "csv._reader":  # type: ignore[name-defined]
    return csv.reader(lines, delimiter=delimiter, quoting=quoting, skipinitialspace=spaced, strict=True)  # type: ignore[arg-type]


def _first_lines(text: Text, skip_rows: int) -> tuple[list[bytes], bool]:
    """Return whole lines from the start, and whether they are all that the file has."""
    size = BLOCK_BYTES // 2
    while True:
        head = text.source.head(size)
        lines = head[text.first :].splitlines(True)
        if len(head) < size:
            return lines, True
        filled = sum(map(bool, map(bytes.strip, lines[skip_rows:])))
        if (
            filled > _MAX_TITLE_ROWS
            or len(lines) > skip_rows + _MAX_SAMPLE_LINES
            or size >= min(_MAX_SAMPLE_BYTES, 2 * text.limit)
        ):
            return lines[:-1], False
        size *= 4


def _rows(lines: list[str], at: int, delimiter: str, quoting: int, complete: bool) -> list[_Row]:
    """Parse the first rows that are not empty."""
    rows: list[_Row] = []
    while at < len(lines) and len(rows) < _SAMPLE_ROWS:
        if lines[at].isspace():
            at += 1
            continue
        reader = _reader(map(lines.__getitem__, range(at, len(lines))), delimiter, quoting, False)
        try:
            row = _Row(at, at, next(reader))._replace(end=at + reader.line_num)
        except csv.Error:
            if at + reader.line_num == len(lines) and not complete:
                break
            row = _Row(at, at + 1, [])
            rows.append(row)
        if row.filled:
            rows.append(row)
        at = row.end
    return rows


def _usual_width(rows: list[_Row]) -> int:
    counts = Counter(len(row.cells) for row in rows if row.cells)
    return max(counts, key=lambda width: (counts[width], width), default=0)


def _named_tsv(text: Text) -> bool:
    return ".tsv" in text.source.name.lower().rpartition("/")[2]


def _choose_delimiter(text: Text, lines: list[str], top: int, quoting: int, complete: bool) -> str:
    """Take the delimiter under which most rows have the same number of cells, and more than one."""
    scores: dict[str, tuple[float, bool]] = {}
    for delimiter in _DELIMITERS:
        rows = _rows(lines, top, delimiter, quoting, complete)
        if wide := [row for row in rows if len(row.cells) > 1]:
            width = _usual_width(wide)
            share = sum(len(row.cells) == width for row in rows) / len(rows)
            in_first_row = len(rows[0].cells) > 1
            if (
                in_first_row
                or share >= 0.5
                or (len(wide) > 1 and all(len(row.cells) == width for row in rows[-len(wide) :]))
            ):
                # Rows that are ragged under the first row's delimiter are a fault, and no reason to take another.
                scores[delimiter] = (share + in_first_row * len(wide) / len(rows), in_first_row)
    named_tsv = _named_tsv(text)
    if not scores:
        return "\t" if named_tsv or any("\t" in line for line in lines[top : top + 1]) else ","
    if named_tsv and "\t" not in scores and not any(in_first_row for _, in_first_row in scores.values()):
        return "\t"
    best = [delimiter for delimiter, score in scores.items() if score == max(scores.values())]
    if "\t" in best:
        return "\t"
    if len(best) > 1:
        raise text.source.broken(
            f"splits into columns at {best[0]!r} as well as at {best[1]!r}",
            f"Pass delimiter={best[0]!r} or delimiter={best[1]!r}.",
        )
    return best[0]


def _header_index(text: Text, rows: list[_Row], lines: list[str], *, guessed: bool) -> int:
    """Find the header below a title, where that is beyond doubt.

    `guessed` says that the delimiter was neither given, nor the one that the file's name stands for.
    """
    width = _usual_width(rows[1:])
    if width < 2 or not rows[0].cells or (rows[0].filled > 1 and len(rows[0].cells) >= width):
        return 0
    if len(rows[0].cells) == width and not rows[0].cells[0].strip():
        return 0  # pandas leaves the name of its index empty.
    index = next(i for i, row in enumerate(rows) if i == len(rows) - 1 or (len(row.cells) == width and row.filled > 1))
    found, body = rows[index], rows[index + 1 :]
    names = [cell.strip() for cell in found.cells]
    while names and not names[-1]:
        names.pop()
    is_header = (
        0 < index <= _MAX_TITLE_ROWS
        and len(found.cells) == width
        and all(names[1:])
        and len(set(names)) == len(names) > 1
        and not any(map(_NUMBER.fullmatch, names))
    )
    names_one_of_many = rows[0].filled == 1 and len(rows[0].cells) == width and found.filled > 1
    if not (is_header or names_one_of_many):
        return 0
    is_certain = not guessed or len(rows[0].cells) > 1
    set_apart = found.first > rows[index - 1].end and (is_certain or bool(body))
    columns = zip(*(row.cells for row in body if len(row.cells) == width), strict=True)
    over_numbers = any(all(map(_NUMBER.fullmatch, column)) for column in columns)
    one_cell_each = all(row.filled == 1 for row in rows[:index])
    # The delimiter was guessed from even rows. Unless the first line has it too, they may be one column of lists.
    wide_and_even = is_certain and width > 2 and {len(row.cells) for row in body} == {width}
    if is_header and ((one_cell_each and (over_numbers or set_apart or wide_and_even)) or (over_numbers and set_apart)):
        return index
    raise text.source.fault(
        f"line {rows[0].first + 1:,}",
        f"{lines[rows[0].first].strip()[:60]!r} may be the header, or a title above the header on line "
        f"{found.first + 1:,}, which has {len(found.cells)} cells",
        f"Pass skip_rows={found.first} if it is a title. If it is the header, pass skip_rows=0 and the delimiter=.",
    )


def _names(text: Text, place: str, cells: list[str], body: list[_Row]) -> list[str]:
    names = [cell.strip() for cell in cells]
    used = max((index for row in body for index in compress(count(1), row.cells[: len(names)])), default=0)
    while not names[-1] and len(names) > used:
        names.pop()
    for name, times in Counter(names).items():
        if times > 1:
            raise text.source.fault(
                place,
                f"the header has {times} columns named {name!r}",
                "Name the columns yourself with header=[...] and skip_rows=, or pass header=False to get lists.",
            )
    return names
