"""`explain`: the plan as a table."""

from __future__ import annotations

from feedline.core.stage import input_names
from feedline.core.terminal import printable
from feedline.insight.plan.facts import Facts, describe, lanes_for_all_workers
from feedline.insight.plan.outline import Outline, Row
from feedline.insight.text import Printed, counted, table
from feedline.run.compile import Compiled, lower
from feedline.run.hosting.placing import why_not_hosted
from feedline.workers.placement import most_workers

_COLUMNS = "#", "stage", "reads", "made at", "length", "buffer", "runs on", "lanes", "resumes"


def explain(compiled: Compiled) -> str:
    """Print the plan, and return the text."""
    outline = Outline(compiled)
    facts = describe(outline)
    straight = all(row.inputs == outline.rows[at - 1 : at] for at, row in enumerate(outline.rows))
    rows = [(str(row.number), row.label, "" if straight else _inputs(row), row.made_at, *rest) for row, *rest in facts]
    notes = map(printable, [*_lane_notes(outline, facts), *_host_notes(outline, compiled), *_resume_notes(outline)])
    text = "\n".join([table([_COLUMNS, *rows], right={"#", "length"}), "", *notes])
    print(text)
    return Printed(text)


def _inputs(row: Row) -> str:
    names = [f"{name}=" for name in input_names(row.stages[0])] or [""] * len(row.inputs)
    return ", ".join(f"{name}#{source.number}" for name, source in zip(names, row.inputs, strict=True))


def _lane_notes(outline: Outline, facts: list[Facts]) -> list[str]:
    layout = outline.layout
    if layout.lanes == layout.world_size == 1:
        return ["One lane: the data is not split."]
    own = counted(len(layout.own_lanes), "lane")
    notes = [f"Rank {layout.rank} of {layout.world_size} runs {own} of {layout.lanes:,}."]
    notes += filter(None, [layout.extra_reading(outline.result.last)])
    for each in facts:
        label = each.row.label
        if each.lanes == "SPLIT after":
            notes.append(
                f"Lanes split after {label}: every lane reads all of the data up to there, and keeps its part."
            )
        elif each.lanes == "SPLIT by index":
            notes.append(f"Lanes split at {label}, by index: a lane looks up and maps only its own items.")
        elif each.lanes.startswith("SPLIT"):
            notes.append(f"Lanes split in {label}: a lane reads only its own part.")
    return notes


def _host_notes(outline: Outline, compiled: Compiled) -> list[str]:
    if (last := next((row for row in reversed(outline.rows) if row.host), None)) is None or last.host is None:
        if compiled.workers is None or all(row.pool or row.added or row.last.indexed for row in outline.rows):
            return []
        return [why_not_hosted(lower(compiled.named), compiled.workers, compiled.layout)]
    notes = [f"Each lane runs in a worker, up to and including {last.label}."]
    if (hosts := most_workers(last.host.hosts.spec)) < (own := len(outline.layout.own_lanes)):
        notes[0] += f" The {own:,} lanes share {counted(hosts, 'worker')}."
    if last.host.helpers:
        notes[0] += f" Slow functions go on to {counted(last.host.helpers, 'process')} for each such worker."
    if (lanes := lanes_for_all_workers(outline)) is not None:
        notes.append(f"The rest of a lane's work takes one core, so lanes={lanes:,} would use more cores.")
    return notes


def _resume_notes(outline: Outline) -> list[str]:
    return [
        f"{row.label} at {row.made_at} may have to re-read from the start of the epoch, so a late resume takes longer."
        for row in outline.rows
        if row.rereads
    ] or ["A resume goes straight to its position, and reads again only what the buffers held."]
