"""What `profile` returns."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any

from feedline.core.terminal import printable
from feedline.insight.reporting.advice import Cause
from feedline.insight.reporting.columns import COLUMNS, NUMBERS
from feedline.insight.reporting.page import page
from feedline.insight.reporting.timeline import Timeline, chrome_trace
from feedline.insight.text import counted, duration, figure, table


@dataclass(frozen=True)
class StageReport:
    """One stage in a profile. Counts and times are totals over this rank's lanes, threads and workers."""

    label: str
    made_at: str
    runs_on: str
    seconds: float
    """Its own time: without its inputs, and without waiting for other threads."""
    cpu_seconds: float
    hand_over_seconds: float
    """For the first stage of those that go to a pool together, the time that sending and receiving took."""
    busy: float
    """The share of the run for which its thread or pool was busy with it."""
    items_in: int | None
    """`None` for a source."""
    items_out: int
    rate: float
    """Items out per second of the run."""
    buffer_size: int | None
    buffer_mean: float | None
    buffer_peak: int | None
    skips: int
    is_bottleneck: bool

    def cells(self) -> list[str]:
        each = self.items_out if self.items_in is None else max(self.items_in, self.items_out)
        fill = "" if self.buffer_mean is None else f"{self.buffer_mean:,.0f}"
        return [
            self.label,
            self.made_at,
            self.runs_on,
            duration(self.seconds),
            duration(self.seconds / each) if each and self.seconds else "",
            f"{self.busy:.0%}",
            duration(self.hand_over_seconds) if self.hand_over_seconds else "",
            "" if self.items_in is None else f"{self.items_in:,}",
            f"{self.items_out:,}",
            figure(self.rate),
            fill + (f" of {self.buffer_size:,}" if fill and self.buffer_size else ""),
            f"{self.skips:,}" if self.skips else "",
        ]


@dataclass(frozen=True, repr=False)
class Report:
    """A profile. `str(report)` is the text that `profile` printed."""

    items: int
    seconds: float
    """From when the workers were ready."""
    rate: float
    startup_seconds: float
    """How long the workers took to start."""
    first_item_seconds: float | None
    bottleneck: str
    """The label of the stage that sets the pace, such as `map(decode)`."""
    cause: Cause
    """What it spends its time on: "gil", "cpu", "waiting", "hand-over", or "unknown" if no call ended."""
    advice: str
    notes: tuple[str, ...]
    stages: tuple[StageReport, ...]
    _timeline: Timeline = field(compare=False)

    @property
    def headline(self) -> str:
        first = "" if self.first_item_seconds is None else f" The first came after {duration(self.first_item_seconds)}."
        startup = f" Workers took {duration(self.startup_seconds)} to start." if self.startup_seconds > 0.02 else ""
        return (
            f"{counted(self.items, 'item')} in {duration(self.seconds)}: {figure(self.rate)} a second.{first}{startup}"
        )

    @property
    def verdict(self) -> str:
        stage = next(stage for stage in self.stages if stage.is_bottleneck)
        return f"Bottleneck: {stage.label} at {stage.made_at}"

    def __str__(self) -> str:
        rows = [
            [str(number), *stage.cells(), "<-" * stage.is_bottleneck] for number, stage in enumerate(self.stages, 1)
        ]
        below = map(printable, [self.verdict, self.advice, *self.notes])
        return "\n".join([self.headline, "", table([[*COLUMNS, ""], *rows], NUMBERS), "", *below])

    def __repr__(self) -> str:
        return f"<Report: bottleneck {self.bottleneck}>"

    def to_dict(self) -> dict[str, Any]:
        """All but the timeline, as plain JSON."""
        plain = {each.name: getattr(self, each.name) for each in fields(self) if not each.name.startswith("_")}
        return plain | {"notes": list(self.notes), "stages": [asdict(stage) for stage in self.stages]}

    def save_trace(self, path: str | os.PathLike[str]) -> None:
        """Write a Chrome trace, for Perfetto or chrome://tracing."""
        _write(path, json.dumps(chrome_trace(self._timeline, [stage.label for stage in self.stages])))

    def save_html(self, path: str | os.PathLike[str]) -> None:
        """Write a page with the table and a timeline. It is one file, runs no script and loads nothing."""
        _write(path, page(self, self._timeline))


def _write(path: str | os.PathLike[str], text: str) -> None:
    file = Path(path).expanduser()
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text, encoding="utf-8")
