"""Noticing that a filter or a tokenizer has changed before a stage whose code is the user's.

Such a stage is restored by giving it its input again, and nothing is known of what it made of that. Were the input to
differ, "so many outputs from the start" would be another place, and records would be lost or repeated. So a journal
notes how many items the stage has read, the trace of the last, and a checksum of all their traces. A resumed run is
checked when it has read as many. That may be some outputs after the replay, since a generator may read ahead by more
or less from run to run. Traces say which records the items are, and not what they hold, so some changes do not show.

The note is in a journal, and not in a mark, because a later `apply` restores this stage from its start and keeps none
of its marks. An entry is `[*passes, count, {"trace", "sum"}]`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from feedline.core.errors import StateError
from feedline.core.events import report
from feedline.core.journals import Entry, journal_name, skipping_nodes
from feedline.core.stage import WHOLE, Stage, Trait, anywhere, built_in, counts_by_content, walk_fused
from feedline.core.terminal import log
from feedline.core.traces import MODULUS, astray, replay_check

if TYPE_CHECKING:
    from feedline.core.context import Context
    from feedline.core.stream import Stream

JOURNAL = "read by "


def hides_input(stage: Stage) -> bool:
    return Trait.HIDES_INPUT in stage.traits or not built_in(stage)


def needs_check(ctx: Context, source: Stage) -> bool:
    """For a stage that hides its input: whether what a function returns decides which items `source` gives it."""
    if source not in ctx.stage.inputs:
        return False
    if (known := ctx.run.shared.get((needs_check, source))) is None:
        known = any(stage.name == "filter" or counts_by_content(stage) for stage in walk_fused(source))
        ctx.run.shared[needs_check, source] = known
    return bool(known)


def noting(outputs: Iterable[Any], checks: list[InputCheck]) -> Iterator[Any]:
    """A stage's outputs. The journals follow the consumer, however far ahead of it these are read."""

    def note(output: Any) -> Any:
        for check in checks:
            check.note()
        return output

    return map(note, outputs)


class InputCheck:
    """Wraps the items of a stream that the stage of `ctx` has just opened."""

    def __init__(self, ctx: Context, source: Stage, stream: Stream) -> None:
        self._ctx, self._source, self._stream, run, place = ctx, source, stream, ctx.run, stream.ctx
        lane = () if place.share == WHOLE else (f"lane {place.share.lane}",)
        reader = f"{JOURNAL}{ctx.stage.node}/{ctx.stage.inputs.index(source)}"
        name = journal_name(reader, *place.fork_reading, *place.readings, *lane)
        self._entries = run.journals.setdefault(place.lane, {}).setdefault(name, [])
        self._passes = list(place.passes)
        # Only what came with a checkpoint is checked, so a run that was never saved need not repeat itself.
        saved: list[Entry] = run.shared.setdefault((InputCheck, place.lane, name), self._entries[:])
        own: Entry = next((entry for entry in saved if entry[:-2] == self._passes), [0, None])
        self._due, self._expected = own[-2:]
        self._summed = self._sum = 0
        self._read: tuple[int, list[int | str], int | None] | None = None
        self._noted: object = None
        stream.items = chain(map(self._see, stream.items), self._at_end())

    def note(self) -> None:
        if (read := self._read) is not self._noted and read is not None:
            self._noted = read
            report(partial(self._record, *read))

    def _see(self, item: Any) -> Any:
        count, trace = self._stream.count(), self._stream.trace()
        self._summed += 1
        for part in (check := replay_check(trace)):
            self._sum = (self._sum * 48271 + (int(part, 16) if isinstance(part, str) else part)) % MODULUS
        total = self._sum if self._summed == count else None  # A stage with marks does not read all from the start.
        if count == self._due:
            if how := astray(trace, self._expected["trace"]):
                self._differs(how)
            elif total is not None and self._expected["sum"] not in (None, total):
                self._differs(f"gave other items among its first {count:,}")
        if count >= self._due:
            self._read = count, check, total
        return item

    def _at_end(self) -> Iterator[Any]:
        if self._stream.count() < self._due:
            self._differs(f"ended before item {self._due:,}")
            report(self._forget)
        yield from ()

    def _record(self, count: int, check: list[int | str], total: int | None) -> None:
        """Keep the furthest entry of the first pass, where a restore from the start begins, and of the last two."""
        entries, entry = self._entries, [*self._passes, count, {"trace": check, "sum": total}]
        for at, old in enumerate(entries):
            if old[:-2] == self._passes:
                entries[at] = entry if count >= old[-2] else old
                return
        ordered = sorted([*entries, entry], key=lambda each: each[:-2])
        entries[:] = ordered[:1] + ordered[1:][-2:]

    def _forget(self) -> None:
        self._entries[:] = [entry for entry in self._entries if entry[:-2] != self._passes]

    def _differs(self, how: str) -> None:
        run, label = self._ctx.run, self._ctx.stage.label
        if run.marks_every_item:
            return  # The user has said that the input cannot repeat itself.
        # The saved run may have read past its position, where a new error or a mix's new weights rightly differ.
        if not run.replay.active and (skipping_nodes(self._source) or anywhere(Trait.NAMES_INPUTS, self._source)):
            log.warning(
                "The input of %s %s. A newly skipped error or a mix's new weights can explain that. If a filter or a "
                "tokenizer before it has changed since the checkpoint, records have been lost or repeated.",
                label,
                how,
            )
            return
        raise StateError(
            f"{label} cannot be restored: the replay of its input {how}.\n"
            "It cannot give back what it has read, so the data, filters and tokenizers before it can change only "
            "between epochs. Draw random numbers there through random_map or seed_globals=True."
        )
