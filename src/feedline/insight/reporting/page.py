"""A profile as one HTML page. It has no script, and every name goes through `_text`."""

from __future__ import annotations

import html
from collections import defaultdict
from collections.abc import Iterator
from typing import TYPE_CHECKING

from feedline.core.terminal import printable
from feedline.insight.reporting.columns import COLUMNS, NUMBERS
from feedline.insight.reporting.timeline import Strand, Timeline
from feedline.insight.text import duration

if TYPE_CHECKING:
    from feedline.insight.reporting.report import Report, StageReport

_SLICES = 320
_MOST_STRANDS = 8
"""A larger pool is drawn as one strip."""
_WAITING = -1
_COLOURS = "#3d7ec9", "#37a08b", "#8b6bc7", "#d3a229", "#5bb1d8", "#7f9c3c", "#bd6fa6", "#97785a"
_BOTTLENECK = "#e0563b"

_STYLE = """
:root { color-scheme: light dark; --ink: #1b2330; --dim: #5d6778; --line: #e1e5eb; --well: #f5f6f8; --wait: #d9dde4;
  --paper: #fff; --hot: #fdf0ec }
@media (prefers-color-scheme: dark) { :root { --ink: #e4e8ef; --dim: #9aa4b5; --line: #323945; --well: #1f242d;
  --wait: #3a4250; --paper: #15191f; --hot: #33211e } }
body { font: 14px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 1160px;
  margin: 0 auto; padding: 20px 24px; overflow-wrap: anywhere }
h1 { font-size: 20px; margin: 0 } h2 { font-size: 15px; margin: 22px 0 6px } p { margin: 4px 0 }
.dim, th, .name, .axis { color: var(--dim) }
.verdict { background: var(--hot); border-left: 4px solid #e0563b; border-radius: 4px; padding: 8px 14px;
  margin-top: 14px }
.scroll { overflow-x: auto }
table { border-collapse: collapse; width: 100%; font-size: 13px; font-variant-numeric: tabular-nums }
th, td { padding: 4px 8px; text-align: left; white-space: nowrap; border-bottom: 1px solid var(--line) }
td:nth-child(2) { white-space: normal; min-width: 14em } th { font-weight: 500 } .number { text-align: right }
.hot { background: var(--hot); font-weight: 600 }
i { display: inline-block; width: 10px; height: 10px; border-radius: 2px; margin-right: 6px }
.bar { display: inline-block; width: 64px; height: 8px; background: var(--line); margin-left: 8px; border-radius: 2px }
.bar i { display: block; height: 8px; margin: 0 }
.strips { display: grid; grid-template-columns: minmax(6em, 15em) 1fr; gap: 4px 12px; align-items: center }
.name { font-size: 12px; text-align: right; line-height: 1.2 }
svg { display: block; width: 100%; height: 26px; background: var(--well) } path:hover { opacity: .7 }
.axis { display: flex; justify-content: space-between; font-size: 11px }
.legend span { margin-right: 14px; font-size: 12px }
"""


def _text(text: str) -> str:
    return html.escape(printable(text))


def page(report: Report, timeline: Timeline) -> str:
    colours = {
        at: _BOTTLENECK if stage.is_bottleneck else _COLOURS[at % len(_COLOURS)]
        for at, stage in enumerate(report.stages)
    }
    colours[_WAITING] = "var(--wait)"
    labels = {at: _text(stage.label) for at, stage in enumerate(report.stages)} | {
        _WAITING: "waiting for a thread or pool"
    }
    used = [name for at, name in enumerate(COLUMNS) if not at or any(stage.cells()[at - 1] for stage in report.stages)]
    head = "".join(f"<th{_kind(name)}>{name}</th>" for name in used)
    rows = "".join(_row(at, stage, colours[at], used) for at, stage in enumerate(report.stages))
    notes = "".join(f'<p class="dim">{_text(note)}</p>' for note in report.notes)
    strips, drawn = [], set[int]()
    for name, strands in _strips(timeline.strands):
        shares = _shares(strands, timeline.seconds)
        drawn.update(shares)
        strips.append(_strip(name, _stacked(shares, colours, labels)))
    for at, fills in timeline.fills.items():
        stage = report.stages[at]
        tip = f"{labels[at]} held {stage.buffer_peak:,} items at most"
        top = stage.buffer_size or stage.buffer_peak or 1
        strips.append(_strip(f"buffer of {stage.label}", _fill(fills, top, timeline.seconds, colours[at], tip)))
    axis = "".join(f"<span>{duration(timeline.seconds * tick / 5)}</span>" for tick in range(6))
    legend = " ".join(
        f'<span><i style="background:{colours[at]}"></i>{labels[at]}</span>' for at in labels if at in drawn
    )
    cut = f" It shows the first {duration(timeline.seconds)}." if timeline.seconds < report.seconds else ""
    return f"""<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>feedline profile: {_text(report.bottleneck)}</title><style>{_STYLE}</style></head><body>
<h1>feedline profile</h1><p class="dim">{_text(report.headline)}</p>
<div class="verdict"><p><strong>{_text(report.verdict)}</strong></p><p>{_text(report.advice)}</p>{notes}</div>
<h2>Stages</h2><div class="scroll"><table><thead><tr>{head}</tr></thead><tbody>{rows}</tbody></table></div>
<h2>Timeline</h2><p class="dim">A colour's height is the share of that moment that went to its stage.{cut}</p>
<div class="strips">{"".join(strips)}<div></div><div class="axis">{axis}</div>
<div></div><div class="legend">{legend}</div></div>
</body></html>
"""


def _kind(column: str) -> str:
    return ' class="number"' * (column in NUMBERS)


def _row(at: int, stage: StageReport, colour: str, columns: list[str]) -> str:
    cells = dict(zip(COLUMNS, map(_text, [str(at + 1), *stage.cells()]), strict=True))
    cells["stage"] = f'<i style="background:{colour}"></i>{cells["stage"]}'
    cells["busy"] += f'<span class="bar"><i style="background:{colour};width:{stage.busy:.1%}"></i></span>'
    opening = '<tr class="hot">' if stage.is_bottleneck else "<tr>"
    return opening + "".join(f"<td{_kind(name)}>{cells[name]}</td>" for name in columns) + "</tr>"


def _strips(strands: list[Strand]) -> Iterator[tuple[str, list[Strand]]]:
    groups: defaultdict[str, list[Strand]] = defaultdict(list)
    for strand in strands:
        groups[strand.group].append(strand)
    for group, members in groups.items():
        if len(members) > _MOST_STRANDS:
            yield f"{group}, mean of {len(members)}", members
        else:
            yield from ((strand.name, [strand]) for strand in members)


def _strip(name: str, shapes: str) -> str:
    return (
        f'<div class="name">{_text(name)}</div>'
        f'<svg viewBox="0 0 {_SLICES} 100" preserveAspectRatio="none" shape-rendering="crispEdges">{shapes}</svg>'
    )


def _shares(strands: list[Strand], seconds: float) -> dict[int, list[float]]:
    """For each stage, how much of each slice of time the strands gave to it."""
    shares: defaultdict[int, list[float]] = defaultdict(lambda: [0.0] * _SLICES)
    scale = _SLICES / max(seconds, 1e-9)
    for strand in strands:
        for stage, start, end, waits in strand.spans:
            left, right, slices = max(0.0, start * scale), end * scale, shares[_WAITING if waits else stage]
            for at in range(int(left), min(_SLICES, int(right) + 1)):
                slices[at] += max(0.0, min(right, at + 1) - max(left, at)) / len(strands)
    return {stage: slices for stage, slices in shares.items() if max(slices) >= 0.005}


def _stacked(shares: dict[int, list[float]], colours: dict[int, str], labels: dict[int, str]) -> str:
    floor, paths = [100.0] * _SLICES, []
    for stage in sorted(shares, key=lambda stage: (stage == _WAITING, stage)):
        bars = []
        for at, share in enumerate(shares[stage]):
            if (height := share * 100) >= 0.5:
                floor[at] -= height
                bars.append(f"M{at} {floor[at]:.1f}h1v{height:.1f}h-1z")
        tip = f"{labels[stage]}: {sum(shares[stage]) / _SLICES:.0%}"
        paths.append(f'<path style="fill:{colours[stage]}" d="{"".join(bars)}"><title>{tip}</title></path>')
    return "".join(paths)


def _fill(fills: list[tuple[float, int]], top: int, seconds: float, colour: str, tip: str) -> str:
    steps = "".join(
        f"H{at / seconds * _SLICES:.1f}V{100 - 100 * held / top:.1f}" for at, held in sorted(fills) if at <= seconds
    )
    return f'<path fill="{colour}" fill-opacity=".55" d="M0 100{steps}H{_SLICES}V100z"><title>{tip}</title></path>'
