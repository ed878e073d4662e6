"""A plan as an SVG picture, for notebooks."""

from __future__ import annotations

from html import escape
from itertools import accumulate, count

from feedline.core.terminal import printable
from feedline.insight.plan.facts import Facts, describe
from feedline.insight.plan.outline import Outline, Row
from feedline.run.compile import Compiled

_CHARACTER, _LINE, _GAP, _RISE, _MOST_CHARACTERS = 7.3, 16, 24, 30, 56
_HEIGHT = 2 * _LINE + 14


def draw(compiled: Compiled) -> str:
    """Sources are at the top. Every input has a column to itself, so no arrow passes behind a box."""
    outline = Outline(compiled)
    facts = {each.row: each for each in describe(outline, may_read=False)}
    columns, routes = _columns(outline.rows[-1])
    widths = [0.0] * (1 + max(routes.values(), default=0))
    levels: dict[Row, int] = {}
    for row in outline.rows:
        levels[row] = 1 + max((levels[source] for source in row.inputs), default=-1)
        widths[columns[row]] = max(widths[columns[row]], _CHARACTER * max(map(len, _lines(facts[row]))) + 20)
    lefts = list(accumulate((width + _GAP for width in widths), initial=1.0))

    def top(row: Row) -> int:
        return 1 + levels[row] * (_HEIGHT + _RISE)

    def middle(column: int) -> str:
        return f"{lefts[column] + widths[column] / 2:.0f}"

    arrows = [
        f"M{middle(columns[source])} {top(source) + _HEIGHT}v8H{middle(routes[row, slot])}V{top(row) - 13}"
        f"H{middle(columns[row])}v13m-4 -6l4 6l4 -6"
        for row in outline.rows
        for slot, source in enumerate(row.inputs)
    ]
    boxes = [_box(facts[row], lefts[columns[row]], top(row), widths[columns[row]]) for row in outline.rows]
    right, bottom = f"{lefts[-1]:.0f}", top(outline.rows[-1]) + _HEIGHT + 1
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right}" viewBox="0 0 {right} {bottom}" '
        f'style="max-width:100%;height:auto" font-family="monospace" font-size="12">'
        f'<path d="{"".join(arrows)}" fill="none" stroke="#8a94a3" stroke-width="1.4"/>{"".join(boxes)}</svg>'
    )


def _columns(last: Row) -> tuple[dict[Row, int], dict[tuple[Row, int], int]]:
    """The column of each row, and that of the arrow to each of its inputs. The first input goes straight up."""
    columns: dict[Row, int] = {}
    routes: dict[tuple[Row, int], int] = {}
    fresh = count(1)

    def visit(row: Row, column: int) -> None:
        columns[row] = column
        for slot, source in enumerate(row.inputs):
            routes[row, slot] = next(fresh) if slot else column
            if source not in columns:
                visit(source, routes[row, slot])

    visit(last, 0)
    return columns, routes


def _lines(facts: Facts) -> list[str]:
    details = [
        {"unknown": "", "endless": "endless"}.get(facts.length, f"length {facts.length}"),
        facts.buffer and f"buffer {facts.buffer}",
        facts.place if facts.row.pool or facts.row.host else "",
        "re-reads" if facts.row.rereads else "",
    ]
    lines = printable(facts.row.label), printable(", ".join(filter(None, details)) or facts.row.made_at)
    return [line if len(line) <= _MOST_CHARACTERS else line[: _MOST_CHARACTERS - 3] + "..." for line in lines]


def _box(facts: Facts, x: float, y: float, width: float) -> str:
    row = facts.row
    fill, stroke = (
        ("#fdf0dd", "#c9832a")
        if row.rereads
        else ("#e3eefc", "#4179c0")
        if row.pool or row.host
        else ("#f5f6f8", "#8a94a3")
    )
    label, details = map(escape, _lines(facts))
    tip = escape(printable(f"{row.label} at {row.made_at}; runs on: {facts.place}; resumes: {facts.resumes}"))
    return (
        f'<g transform="translate({x:.0f} {y})"><title>{tip}</title>'
        f'<rect width="{width:.0f}" height="{_HEIGHT}" rx="6" fill="{fill}" stroke="{stroke}"/>'
        f'<text x="10" y="{_LINE + 3}" font-weight="bold" fill="#1b2330">{label}</text>'
        f'<text x="10" y="{2 * _LINE + 3}" fill="#566070">{details}</text></g>'
    )
