"""Which input items each output of a stage was made of.

Items carry no labels, since that would cost more than most stages do. Instead a stream's outputs are known by their
number, from 0, and a stage keeps a small log that turns an output's number into numbers of its input's. For `batch(8)`
that is arithmetic: output 3 is the inputs 24 to 31. A shuffle logs the order in which it let items out, and a reader
logs where each block of records lay. Following the logs down to the sources gives an item's origins, however far the
stages have read ahead since.

A log is cut short now and then. To learn how far, it asks the log of the stage that reads it, which asks the next one,
and so on up to the consumer, who can ask only about the last item.

A log is asked about many outputs at once, since a call for each would cost a fifth of a text pipeline's time. One that
cannot answer says so, and never guesses. `run/origins` then finds the answer on a replay.
"""

from __future__ import annotations

import sys
from array import array
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import accumulate, chain, islice, pairwise
from operator import itemgetter
from typing import TYPE_CHECKING, Any, Generic, NamedTuple, TypeVar, cast

from feedline.core.errors import DataError
from feedline.core.origins import UNKNOWN, MadeOf, members_of
from feedline.core.run_state import RunState

if TYPE_CHECKING:
    from feedline.core.context import Context
    from feedline.core.stage import Share, Stage
    from feedline.core.stream import Stream
    from feedline.core.traces import Traces

T = TypeVar("T")

SPARE = 256
"""How many entries a log may grow by, beyond doubling, before it is cut."""

_FIRST = itemgetter(0)


class Lineage:
    """The lineage of a stream whose stage keeps no log, and the base of those that do.

    Only the thread that reads a stream writes its log, but any thread may ask. So a log is only appended to, and is cut
    by putting a new one in its place.
    """

    logs = False
    """Whether the stage says what its outputs are made of."""
    recalls = False
    """Whether `traces` works."""

    def __init__(self) -> None:
        self.count: Callable[[], int] = int
        """The stream's number of outputs."""
        self.consumer: Lineage | None = None
        self.reach = 1
        """This many of the last outputs stay in the log, whatever the consumer says."""
        self.kept_from = sys.maxsize
        """So do all outputs from this one on."""
        self.observed: Callable[[int], MadeOf] | None = None
        """On a replay, answers in place of the log that the stage does not keep."""

    def begin(self, count: Callable[[], int]) -> None:
        """Called once by the stream, before its first output."""
        self.count = count

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        """For each of these outputs, what it was made of."""
        return [UNKNOWN] * len(outputs) if self.observed is None else list(map(self.observed, outputs))

    def traces(self, start: int, stop: int) -> Traces:
        """What `Stream.trace` gave after each of these outputs."""
        raise NotImplementedError

    def skipped(self, start: int) -> None:
        """The outputs from `start` up to `count()` have been passed over without being made."""

    def reads(self, stream: Stream) -> Lineage:
        """Become the consumer of a stream's lineage, and return that."""
        stream.lineage.consumer = self
        return stream.lineage

    def wanted(self) -> int:
        """The first output that anyone may still ask about."""
        last = min(self.count() - self.reach, self.kept_from)
        return last if self.consumer is None else min(last, self.consumer.needs(self))

    def needs(self, source: Lineage) -> int:
        """The first output of an input that went, or may yet go, into a wanted output of this stream."""
        return sys.maxsize

    def __reduce__(self) -> tuple[Any, ...]:
        """It travels in traces, and means nothing in another process."""
        return type(None), ()


NOWHERE = Lineage()
"""The input of an output that came from none."""

_LOST = NOWHERE, 0, 0, None


class OneOutput:
    """Gives the origins for a trace whose number is not that of its output in the lineage's stream."""

    __slots__ = ("_lineage", "_output")

    def __init__(self, lineage: Lineage, output: int) -> None:
        self._lineage, self._output = lineage, output

    def made_of(self, numbers: Sequence[int]) -> list[MadeOf]:
        return self._lineage.made_of([self._output])

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def from_inputs(items: Sequence[tuple[Lineage, int]]) -> list[MadeOf]:
    """What some outputs of several streams were made of. Each stream is asked once."""
    if len(items) == 1:
        return items[0][0].made_of([items[0][1]])
    numbers = defaultdict(list)
    for source, number in items:
        numbers[source].append(number)
    answers = {source: iter(source.made_of(own)) for source, own in numbers.items()}
    return [next(answers[source]) for source, _ in items]


def in_groups(source: Lineage, groups: Sequence[Sequence[int]]) -> list[list[MadeOf]]:
    """What the members of each group were made of."""
    if len(groups) == 1:
        return [source.made_of(groups[0])]
    members = source.made_of([*chain.from_iterable(groups)])
    return [members[start:stop] for start, stop in pairwise(accumulate(map(len, groups), initial=0))]


class _Iterated(NamedTuple):
    """The records of a source that only iterates. One is known by its number, and is read by iterating up to it."""

    context: type[Context]
    stage: Stage
    seed: int
    epoch: int
    site: tuple[int, Share, tuple[int, ...], int]

    def path(self, key: int) -> None:
        return None

    def place(self, key: int) -> None:
        return None

    def index(self, key: int) -> int:  # type: ignore[override]
        return key

    def read(self, key: int) -> Any:
        ctx = self.context(RunState(self.seed, self.epoch), self.stage, *self.site)
        try:
            for record in islice(ctx.open(self.stage).items, key, None):
                return record
        finally:
            ctx.close()
            ctx.run.resources.close()
        raise DataError(f"{self.stage.label} no longer has a record {key:,}.\nIt must give the same records each time.")


class Counted(Lineage):
    """For a source that only iterates: output `k` is its record `k`."""

    logs = True

    def __init__(self, ctx: Context) -> None:
        super().__init__()
        site = ctx.lane, ctx.share, ctx.passes, ctx.lanes
        self._records = _Iterated(type(ctx), ctx.stage, ctx.run.seed, ctx.run.epoch, site)

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        return [(self._records, output) for output in outputs]


class Through(Lineage):
    """Output `k` is input `k`, or for one lane's part of the input, `k * lanes + lane`."""

    logs = True

    def __init__(self, stream: Stream, lane: int = 0, lanes: int = 1) -> None:
        super().__init__()
        self._input, self._lane, self._lanes = self.reads(stream), lane, lanes

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        lane, lanes = self._lane, self._lanes
        return self._input.made_of(outputs if lanes == 1 else [output * lanes + lane for output in outputs])

    def needs(self, source: Lineage) -> int:
        return self.wanted() * self._lanes


class Transparent(Through):
    """For a stage whose outputs also keep their inputs' traces."""

    def __init__(self, stream: Stream) -> None:
        super().__init__(stream)
        self.recalls = self._input.recalls

    def traces(self, start: int, stop: int) -> Traces:
        return self._input.traces(start, stop)


class Batches(Lineage):
    """Each output is the next `n` inputs, or as many as are left."""

    logs = True

    def __init__(self, stream: Stream, n: int, start: int) -> None:
        """The stage goes on at input `start`, which need not be a multiple of `n` if that has been changed."""
        super().__init__()
        self._input, self._n, self._offset = self.reads(stream), n, start

    def begin(self, count: Callable[[], int]) -> None:
        super().begin(count)
        self._offset -= count() * self._n

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        n, end = self._n, self._input.count()
        firsts = [output * n + self._offset for output in outputs]
        return [*in_groups(self._input, [range(first, min(first + n, end)) for first in firsts])]

    def needs(self, source: Lineage) -> int:
        return self.wanted() * self._n + self._offset


class Rounds(Lineage):
    """For a stage that reads one item of each input in a round.

    An output is a whole round, as for `zip`, less the inputs that have ended. With `given` it is one item of a round,
    as for `mux`, and `given` says how many of a round had been given at the mark. Make it right after opening the
    inputs.
    """

    logs = True

    def __init__(self, ctx: Context, streams: Sequence[Stream], given: int | None = None) -> None:
        super().__init__()
        self._inputs = [self.reads(stream) for stream in streams]
        self._first, self._width = ctx.start - (given or 0), 1 if given is None else len(streams)
        self._starts: dict[Lineage, int] = {}
        """Each input's count at the output `_first`, which is known once they have been restored."""
        ctx.on_restore(lambda: self._starts.update((source, source.count()) for source in self._inputs))

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        if self._width == 1:
            rounds = [output - self._first for output in outputs]
            parts: list[list[MadeOf]] = [[] for _ in rounds]
            for source in self._inputs:
                start, end = self._starts[source], source.count()
                reached = {row: start + at for row, at in enumerate(rounds) if start + at < end}
                for row, part in zip(reached, source.made_of([*reached.values()]), strict=True):
                    parts[row].append(part)
            return [*parts]
        turns = (divmod(output - self._first, self._width) for output in outputs)
        return from_inputs([(self._inputs[turn], self._starts[self._inputs[turn]] + at) for at, turn in turns])

    def needs(self, source: Lineage) -> int:
        return self._starts.get(source, 0) + (self.wanted() - self._first) // self._width


class SpanLog(Lineage, Generic[T]):
    """The base of logs in which an entry holds for a run of outputs."""

    logs = True

    def __init__(self, spare: int = SPARE) -> None:
        super().__init__()
        self._log: tuple[list[int], list[T]] = ([], [])
        """The first output of each entry, and the entries."""
        self._spare = self._cut_at = spare

    def add(self, entry: T) -> None:
        """Make an entry hold from the next output on."""
        firsts, entries = self._log
        first = self.count()
        if firsts and firsts[-1] == first:
            entries[-1] = entry
            return
        entries.append(entry)
        firsts.append(first)
        if len(firsts) > self._cut_at:
            keep = self.find(self.wanted())
            self._log = firsts[keep:], entries[keep:]
            self._cut_at = 2 * (len(firsts) - keep) + self._spare

    def find(self, output: int) -> int:
        """The index of the first entry that holds for this output or a later one."""
        return max(0, bisect_right(self._log[0], output) - 1)

    def entry_at(self, output: int) -> tuple[T, int]:
        """The entry that holds for an output, and how far into its run that is. Negative if the log starts later."""
        firsts, entries = self._log
        at = max(0, bisect_right(firsts, output) - 1)
        return entries[at], output - firsts[at]


class Picks(SpanLog[tuple[Lineage, int, int, "int | None"]]):
    """For a stage each of whose outputs comes from one item of one input, such as `skip`, `concat` or `flatmap`.

    An entry has the input, its item, how far on the item of each further output is, and perhaps a member of that item.
    `spare` can be lowered where each entry keeps a closed input alive.
    """

    def follow(self, stream: Stream) -> None:
        """From here on, the outputs are the next items of `stream`, one for each."""
        source = self.reads(stream)
        self.add((source, source.count(), 1, None))

    def repeat(self, stream: Stream, member: int | None = None) -> None:
        """From here on, the outputs all come from the item last read from `stream`, or are its members from one on."""
        source = stream.lineage
        source.consumer = self
        self.add((source, source.count() - 1, 0, member))

    def lose(self) -> None:
        """From here on, the outputs come from no input."""
        self.add(_LOST)

    def skipped(self, start: int) -> None:
        firsts, entries = self._log
        if not entries:
            return
        source, _, step, _ = entries[-1]
        # Entries that were made meanwhile have the wrong numbers, since the count moves only after a skip.
        keep = bisect_left(firsts, start)
        self._log = [*firsts[:keep], start], [*entries[:keep], _LOST]
        if step:
            self.add((source, source.count(), step, None))

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        firsts, entries = self._log
        items, members = [], []
        for output in outputs:
            at = bisect_right(firsts, output) - 1
            (source, index, step, member), since = (_LOST, 0) if at < 0 else (entries[at], output - firsts[at])
            items.append((source, index + step * since))
            members.append(member if member is None else member + since)
        found = zip(from_inputs(items), members, strict=True)
        return [item if member is None else members_of(item, member) for item, member in found]

    def needs(self, source: Lineage) -> int:
        wanted = self.wanted()
        firsts, entries = self._log
        for at in range(max(0, bisect_right(firsts, wanted) - 1), len(firsts)):
            if entries[at][0] is source:
                return entries[at][1] + entries[at][2] * max(0, wanted - firsts[at])
        return sys.maxsize


class OutputLog(Lineage, Generic[T]):
    """The base of logs with one entry for each output. `oldest` gives the first input that the stage still holds."""

    logs = True

    def __init__(self, stream: Stream | None, oldest: Callable[[], int]) -> None:
        super().__init__()
        self.input, self._oldest = NOWHERE if stream is None else self.reads(stream), oldest
        self._log: tuple[int, list[T]] = (0, [])
        self._cut_at = SPARE

    def begin(self, count: Callable[[], int]) -> None:
        super().begin(count)
        self._log = count(), []

    def append(self, entry: T) -> None:
        """Log the next output."""
        entries = self._log[1]
        entries.append(entry)
        if len(entries) > self._cut_at:
            self._cut()

    def appender(self) -> Callable[[T], None]:
        """A faster `append`, which is good for the next few hundred outputs."""
        if len(self._log[1]) > self._cut_at:
            self._cut()
        return self._log[1].append

    def _cut(self) -> None:
        first, entries = self._log
        drop = max(0, self.wanted() - first)
        self._log = first + drop, entries[drop:]
        self._cut_at = 2 * (len(entries) - drop) + SPARE

    def entry_of(self, output: int) -> T:
        first, entries = self._log
        return entries[output - first]

    def _entries_of(self, outputs: Sequence[int]) -> list[T] | None:
        """`None` unless all are in the log."""
        first, entries = self._log
        if outputs and not first <= min(outputs) <= max(outputs) < first + len(entries):
            return None
        return [entries[output - first] for output in outputs]

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        if (entries := self._entries_of(outputs)) is not None:
            return self._from_entries(entries)
        return [UNKNOWN] if len(outputs) == 1 else [self.made_of([output])[0] for output in outputs]

    def _from_entries(self, entries: list[T]) -> list[MadeOf]:
        raise NotImplementedError

    def _wanted_entries(self) -> list[T]:
        wanted = self.wanted()
        first, entries = self._log
        return entries[max(0, wanted - first) :]


class Order(OutputLog[int]):
    """For a stage that gives its input's items in another order. An entry is an input's number."""

    def begin(self, count: Callable[[], int]) -> None:
        super().begin(count)
        self._log = count(), cast("list[int]", array("q"))  # It keeps no object alive for each number.

    def plan(self, indices: Sequence[int]) -> Sequence[int]:
        """Log the coming outputs, and return them. What is left of an earlier plan no longer holds."""
        first, entries = self._log
        del entries[self.count() - first :]
        if len(entries) > self._cut_at + 16 * SPARE:
            self._cut()
        self._log[1].extend(indices)
        return indices

    def _from_entries(self, entries: list[int]) -> list[MadeOf]:
        return self.input.made_of(entries)

    def needs(self, source: Lineage) -> int:
        return min(self._oldest(), min(self._wanted_entries(), default=sys.maxsize))


class Groups(OutputLog[Sequence[int]]):
    """For a stage that gathers held items into lists. An entry is the inputs' numbers."""

    def _from_entries(self, entries: list[Sequence[int]]) -> list[MadeOf]:
        return [*in_groups(self.input, entries)]

    def needs(self, source: Lineage) -> int:
        return min(self._oldest(), min(map(min, self._wanted_entries()), default=sys.maxsize))


class Segments(OutputLog[tuple[int, ...]]):
    """For `pack`. An entry is a row: its lowest input, the first segment's first token, its inputs, and their lengths.

    That is one flat tuple, since a worker keeps thousands, and the garbage collector would go through nested ones.
    """

    def _from_entries(self, entries: list[tuple[int, ...]]) -> list[MadeOf]:
        indices = [entry[2 : len(entry) // 2 + 1] for entry in entries]
        rows = zip(in_groups(self.input, indices), entries, strict=True)
        return [(sequences, entry[len(entry) // 2 + 1 :], entry[1]) for sequences, entry in rows]

    def needs(self, source: Lineage) -> int:
        return min(self._oldest(), min(map(_FIRST, self._wanted_entries()), default=sys.maxsize))


class Thinned(OutputLog[tuple[int, "list[int] | None"]]):
    """For a stage that takes members out of batches. An entry is a batch's number, and those it kept if not all."""

    def _from_entries(self, entries: list[tuple[int, list[int] | None]]) -> list[MadeOf]:
        batches = zip(self.input.made_of([*map(_FIRST, entries)]), entries, strict=True)
        return [batch if kept is None else members_of(batch, kept) for batch, (_, kept) in batches]

    def needs(self, source: Lineage) -> int:
        return min(map(_FIRST, self._wanted_entries()), default=self._oldest())
