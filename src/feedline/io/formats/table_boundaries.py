"""Finding the start of a CSV row in the middle of a file, where a line break may lie inside a quoted cell."""

import csv
import re

from feedline.io.formats.table_layout import TableLayout
from feedline.io.formats.text import Text

_FIRST_LOOK_BACK = 1 << 14
_LAST_LOOK_BACK = 1 << 24


def row_start(text: Text, layout: TableLayout, offset: int) -> int:
    """Return the offset of the first row that starts at or after `offset`."""
    if offset <= layout.start[0]:
        return layout.start[0]
    offset = text.line_start(offset)
    if layout.quoting == csv.QUOTE_NONE:
        return offset
    quotes = _Quotes(layout.delimiter.encode(text.encoding), layout.spaced)
    inside = _inside_quotes(text, layout, quotes, offset)
    text.source.move_to(offset)
    while inside and (line := text.line()):
        inside = quotes.end_inside(b'"' + line, 0)
    return text.source.stream.tell()


class _Quotes:
    def __init__(self, delimiter: bytes, spaced: bool) -> None:
        self.delimiter = delimiter
        edge = re.escape(delimiter) + rb"\r\n"
        self._cell = re.compile(rb'(?<![^%s])%s"(?:[^"]++|"")*+(")?' % (edge, b" *" * spaced))
        # An odd run of quotes after plain text closes a cell, and one before plain text opens one, unless it stands in
        # an unquoted cell. Either way, the place after the first, or before the second, is outside.
        self._closing = re.compile(rb'(?<=[^%s" ])"(?:"")*+(?!")' % edge)
        self._opening = re.compile(rb'(?<![" ]) *+"(?:"")*+[^%s"]' % edge)

    def outside_at(self, data: bytes) -> int | None:
        if found := self._opening.search(data):
            return found.start()
        found = self._closing.search(data)
        return found.end() if found else None

    def end_inside(self, data: bytes, outside_at: int) -> bool:
        return any(cell[1] is None for cell in self._cell.finditer(data, outside_at))


def _inside_quotes(text: Text, layout: TableLayout, quotes: _Quotes, offset: int) -> bool:
    """Look back from the start of a line until the quotes settle it, or the lines are plainly rows without any."""
    first, back = layout.start[0], _FIRST_LOOK_BACK
    while True:
        begin = first if offset - back <= first else text.line_start(offset - back)
        text.source.move_to(begin)
        data = text.source.stream.read(offset - begin)
        if begin == first or back >= _LAST_LOOK_BACK:
            return quotes.end_inside(data, 0)
        if b'"' not in data:
            cells = {line.count(quotes.delimiter) + 1 for line in data.splitlines() if line}
            if cells == {layout.width} and (layout.width > 1 or b'"' not in text.source.head(_FIRST_LOOK_BACK)):
                return False
        elif (outside := quotes.outside_at(data)) is not None:
            return quotes.end_inside(data, outside)
        back *= 4
