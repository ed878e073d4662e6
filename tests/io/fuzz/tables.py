"""CSV against `csv`: its rows where the layout is given, and the table that was written where it is worked out."""

import csv
import io
from unittest import mock

from feedline.io.formats.table import Table
from tests.io.fuzz.reading import damaged, is_prefix, read
from tests.io.sample_files import csv_bytes

_CELLS = [
    "",
    "1",
    "2.5",
    "3,5",
    "word",
    "two words",
    "é",
    'say "hi"',
    "a;b",
    "a;b;c",
    "x|y",
    "a, b",
    "two\nlines",
    " ",
    "\t",
]
_NAMES = ["id", "text", "tags", "first name", "größe", "price, net", "label"]
_small_blocks = mock.patch("feedline.io.formats.table._BLOCK_BYTES", 40)


def _rows(rng, width):
    columns = [rng.sample(_CELLS, rng.choice([1, 2, 6])) for _ in range(width)]
    return [[rng.choice(column) for column in columns] for _ in range(rng.choice([0, 1, 2, 5, 30]))]


def _dialect(rng):
    quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    return {"delimiter": rng.choice(",,;\t|"), "lineterminator": rng.choice(["\n", "\r\n"]), "quoting": quoting}


@_small_blocks
def csv_text(rng):
    dialect = _dialect(rng)
    delimiter = dialect["delimiter"]
    content = csv_bytes([["a", "b"], *_rows(rng, rng.randint(2, 4))], **dialect)
    content = damaged(content, rng, [b'"', b'""', b"\n", b"\r", b"\xff", delimiter.encode(), b"\x0c"])
    table = Table(header=False, delimiter=delimiter, quoting=csv.QUOTE_MINIMAL, skip_rows=0)
    records, error = read(table, content, rng)
    expected, is_sound = [], True
    try:
        lines = (line.decode() for line in content.splitlines(True))
        expected.extend(row for row in csv.reader(lines, delimiter=delimiter, strict=True))
    except (csv.Error, UnicodeDecodeError):
        is_sound = False
    assert _filled(records) == _filled(expected), (content, error)
    assert (error is None) == is_sound, (content, error)


def _filled(rows):
    return [row for row in rows if "".join(row).strip()]


@_small_blocks
def csv_layout(rng):
    width, dialect = rng.choice([1, 2, 3, 5]), _dialect(rng)
    names, rows = rng.sample(_NAMES, width), _rows(rng, width)
    text = csv_bytes([names, *rows], **dialect).decode()
    title = rng.choice(["Report\n\n", "Sales in May\n"]) if width > 1 and rng.random() < 0.2 else ""
    if width == 1 and dialect["delimiter"] != "," and "," in text:
        return  # Bare commas in a file that shows no other delimiter are delimiters.
    encoding = rng.choice(["utf-8", "utf-8", "utf-8-sig", "utf-16"])
    records, error = read(Table(), (title + text).encode(encoding), rng)
    expected = list(csv.DictReader(io.StringIO(text, newline=""), delimiter=dialect["delimiter"]))
    expected = [row for row in expected if width == 1 or any(row.values())]
    assert is_prefix(records, expected), (title + text, records)
    assert error or len(records) == len(expected), (title + text, records)
