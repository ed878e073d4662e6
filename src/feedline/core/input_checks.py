"""Noticing that a filter or a tokenizer has changed before a stage whose code is the user's.

Such a stage is restored by giving it its input again, and nothing is known of what it made of that. Were the input to
differ, "so many outputs from the start" would be another place, and records would be lost or repeated. So a journal
notes how many items the stage has read, and the trace of the last. A resumed run is checked when it has read as many.
That may be some outputs after the replay, since a generator may read ahead by more or less from run to run.

The note is in a journal, and not in a mark, because a later stage may restore this one from its start and keep none of
its marks. An entry is `[*passes, count, trace]`.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from feedline.core.errors import StateError
from feedline.core.events import report
from feedline.core.journals import Entry, journal_name
from feedline.core.stage import WHOLE, Stage, Trait, built_in, counts_by_content, walk_fused
from feedline.core.traces import astray, replay_check

if TYPE_CHECKING:
    from feedline.core.context import Context
    from feedline.core.stream import Stream

JOURNAL = "read by "


def needs_check(ctx: Context, source: Stage) -> bool:
    """Whether the user's code reads `source`, and what a function returns decides which items that gives."""
    stage = ctx.stage
    if Trait.HIDES_INPUT not in stage.traits and built_in(stage):
        return False
    if (known := ctx.run.shared.get((needs_check, source))) is None:
        known = any(at.name == "filter" or counts_by_content(at) for at in walk_fused(source))
        ctx.run.shared[needs_check, source] = known
    return bool(known) and source in stage.inputs


class InputCheck:
    """Wraps the items of a stream that the stage of `ctx` has just opened."""

    def __init__(self, ctx: Context, source: Stage, stream: Stream) -> None:
        self._ctx, self._stream, run, place = ctx, stream, ctx.run, stream.ctx
        lane = () if place.share == WHOLE else (f"lane {place.share.lane}",)
        reader = f"{JOURNAL}{ctx.stage.node}/{ctx.stage.inputs.index(source)}"
        name = journal_name(reader, *place.fork_reading, *place.readings, *lane)
        self._entries = run.journals.setdefault(place.lane, {}).setdefault(name, [])
        self._passes = list(place.passes)
        # Only what came with a checkpoint is checked, so a run that was never saved need not repeat itself.
        self._saved: list[Entry] = run.shared.setdefault((InputCheck, place.lane, name), self._entries[:])
        own: Entry = next((entry for entry in self._saved if entry[:-2] == self._passes), [0, None])
        self._due, self._expected = own[-2:]
        if self._due > stream.count():
            run.replay.afterwards(self._forget_what_will_differ)
        stream.items = chain(map(self._note, stream.items), self._at_end())

    def _note(self, item: Any) -> Any:
        stream = self._stream
        if (count := stream.count()) > self._due:
            report(partial(self._record, [*self._passes, count, replay_check(stream.trace())]))
        elif count == self._due and (how := astray(stream.trace(), self._expected)):
            self._refuse(how)
        return item

    def _at_end(self) -> Iterator[Any]:
        if self._stream.count() < self._due:
            self._refuse(f"ended before item {self._due:,}")
        yield from ()

    def _record(self, entry: Entry) -> None:
        """Keep an entry for the first pass, where a restore from the start begins, and for the last two."""
        entries = self._entries
        if entries and entries[-1][:-2] == self._passes:
            entries[-1] = entry
        else:
            ordered = sorted([*(old for old in entries if old[:-2] != self._passes), entry], key=lambda each: each[:-2])
            entries[:] = ordered[:1] + ordered[1:][-2:]

    def _forget_what_will_differ(self) -> None:
        """A stage with marks may have looked past its position, and a mix's new weights hold from there."""
        if self._ctx.has_marks and not self._ctx.run.replay.allows_read_ahead and self._stream.count() < self._due:
            self._due = 0
            self._entries[:] = self._saved[:] = [entry for entry in self._entries if entry[:-2] < self._passes]

    def _refuse(self, how: str) -> None:
        if not self._ctx.run.marks_every_item:  # Otherwise the user has said that the input cannot repeat itself.
            raise StateError(
                f"{self._ctx.stage.label} cannot be restored: the replay of its input {how}.\n"
                "It cannot give back what it has read, so the data, filters and tokenizers before it can change only "
                "between epochs. Draw random numbers there through random_map or seed_globals=True."
            )
