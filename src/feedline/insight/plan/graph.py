"""A plan as an SVG picture, for notebooks."""

from __future__ import annotations

from html import escape

from feedline.insight.plan.facts import Facts, describe
from feedline.insight.plan.outline import Outline, Row
from feedline.insight.text import printable
from feedline.run.compile import Compiled

_CHARACTER, _LINE, _GAP, _RISE, _MOST_CHARACTERS = 7.3, 16, 24, 26, 56
_HEIGHT = 2 * _LINE + 14


def draw(compiled: Compiled) -> str:
    """Sources are at the top. Each box is as low as it can be, which keeps the arrows short."""
    outline = Outline(compiled)
    facts = {each.row: each for each in describe(outline, may_read=False)}
    width = _CHARACTER * max(len(line) for each in facts.values() for line in _lines(each)) + 20
    levels: dict[Row, int] = {}
    for row in reversed(outline.rows):
        levels[row] = 1 + max((levels[taker] for taker in row.takers), default=-1)
    columns = _columns(outline.rows, levels)
    top = max(levels.values())
    at = {row: (1 + columns[row] * (width + _GAP), 1 + (top - levels[row]) * (_HEIGHT + _RISE)) for row in levels}

    shapes = []
    for row in outline.rows:
        for slot, source in enumerate(row.inputs, 1):
            x0, y0 = at[source][0] + width / 2, at[source][1] + _HEIGHT
            x1, y1 = at[row][0] + width * slot / (len(row.inputs) + 1), at[row][1]
            # An arrow that passes other levels bends into the gap beside them.
            x = at[source][0] + width + _GAP / 2
            detour = f"L{x:.0f} {y0 + _RISE / 2}V{y1 - _RISE}" if levels[source] - levels[row] > 1 else ""
            shapes.append(
                f'<path d="M{x0:.0f} {y0}{detour}L{x1:.0f} {y1 - 7}v7m-4 -6l4 6l4 -6" fill="none" stroke="#8a94a3" '
                'stroke-width="1.4"/>'
            )
    shapes += [_box(facts[row], *at[row], width) for row in outline.rows]
    right, bottom = max(x for x, _ in at.values()) + width + _GAP, max(y for _, y in at.values()) + _HEIGHT + 1
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{right:.0f}" height="{bottom}" role="img" '
        f'viewBox="0 0 {right:.0f} {bottom}" font-family="monospace" font-size="12">{"".join(shapes)}</svg>'
    )


def _columns(rows: list[Row], levels: dict[Row, int]) -> dict[Row, float]:
    """Set each box near those that read it, without overlaps."""
    columns: dict[Row, float] = {}

    def wanted(row: Row) -> float:
        places = [columns[taker] + taker.inputs.index(row) - (len(taker.inputs) - 1) / 2 for taker in row.takers]
        return sum(places) / len(places) if places else 0.0

    for level in sorted(set(levels.values())):
        free = float("-inf")
        for row in sorted((row for row in rows if levels[row] == level), key=wanted):
            columns[row] = max(free, wanted(row))
            free = columns[row] + 1
    left = min(columns.values())
    return {row: column - left for row, column in columns.items()}


def _lines(facts: Facts) -> list[str]:
    details = [
        {"unknown": "", "endless": "endless"}.get(facts.length, f"length {facts.length}"),
        facts.buffer and f"buffer {facts.buffer}",
        facts.place if facts.row.pool else "",
        "re-reads" if facts.row.rereads else "",
    ]
    lines = printable(facts.row.label), printable(", ".join(filter(None, details)) or facts.row.made_at)
    return [line if len(line) <= _MOST_CHARACTERS else line[: _MOST_CHARACTERS - 3] + "..." for line in lines]


def _box(facts: Facts, x: float, y: float, width: float) -> str:
    row = facts.row
    fill, stroke = (
        ("#fdf0dd", "#c9832a") if row.rereads else ("#e3eefc", "#4179c0") if row.pool else ("#f5f6f8", "#8a94a3")
    )
    label, details = map(escape, _lines(facts))
    tip = escape(printable(f"{row.label} at {row.made_at}; runs on: {facts.place}; resumes: {facts.resumes}"))
    return (
        f'<g transform="translate({x:.0f} {y})"><title>{tip}</title>'
        f'<rect width="{width:.0f}" height="{_HEIGHT}" rx="6" fill="{fill}" stroke="{stroke}"/>'
        f'<text x="10" y="{_LINE + 3}" font-weight="bold" fill="#1b2330">{label}</text>'
        f'<text x="10" y="{2 * _LINE + 3}" fill="#566070">{details}</text></g>'
    )
