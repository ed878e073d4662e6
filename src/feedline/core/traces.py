"""An item's trace, which keys its random numbers, names it in errors, and shows whether a replay was faithful."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, repeat
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, overload

from feedline.core.origins import MadeOf, members_of, origins_in
from feedline.core.terminal import printable

if TYPE_CHECKING:
    from feedline.core.stream import Stream

_MOST_PLACES_NAMED = 32

MODULUS = 2**31 - 1
"""Of the checksums in traces."""

OTHER_ROWS = "packed other rows, or kept other records, than before"

MEMBER = "feedline_member"
"""The attribute of an exception that says which member of a batch it was raised for."""


class FilePlace(NamedTuple):
    """A record's place in a file, such as `FilePlace("a.jsonl", "line", 7)`."""

    file: str
    unit: str
    offset: int

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.offset:,}"


class Numbered(Protocol):
    """Knows the origins of items by the number in their traces."""

    def made_of(self, numbers: Sequence[int], /) -> list[MadeOf]: ...


class Summed(NamedTuple):
    """Adds a checksum to the second part of a trace. It stands for how all the items so far were made up.

    A row of `pack` can end anywhere in a document. A replay with a slightly different tokenizer often arrives at the
    same document, so the numbers in the trace agree, although the rows hold other tokens.

    A stage with several such inputs adds up those of all, since its last item may come from one that has not changed.
    """

    before: FilePlace | Trace | Summed | None
    checksum: int


Trace: TypeAlias = "tuple[int, FilePlace | Trace | Summed | None, Numbered | None]"
"""An item's number; its `FilePlace`, or the trace of the input last read for it; and who can give its origins.

Maps and stages that only drop items keep the number, so it is an index into an indexed source, or else a position in
the output of the last stage that regrouped or reordered items.
"""


class FilePlaces:
    """The places of many records, as one list for each field."""

    def __init__(self, files: list[str], units: list[str], offsets: list[int]) -> None:
        self._columns = files, units, offsets

    def __len__(self) -> int:
        return len(self._columns[0])

    def __getitem__(self, at: Any) -> Any:
        files, units, offsets = self._columns
        kind: Any = FilePlaces if isinstance(at, slice) else FilePlace
        return kind(files[at], units[at], offsets[at])

    def __iter__(self) -> Iterator[FilePlace]:
        return map(FilePlace, *self._columns)


class Traces(Sequence["Trace"]):
    """The traces of many items, each of which is put together only if it is asked for.

    `earlier` has their second parts. Where it is too short, those are `None`.
    """

    def __init__(self, numbers: Sequence[int], earlier: FilePlaces | Traces | tuple[()], by: Numbered | None) -> None:
        self.numbers, self._earlier, self._by = numbers, earlier, by

    def __len__(self) -> int:
        return len(self.numbers)

    @overload
    def __getitem__(self, at: int) -> Trace: ...
    @overload
    def __getitem__(self, at: slice) -> Traces: ...
    def __getitem__(self, at: int | slice) -> Trace | Traces:
        if isinstance(at, slice):
            return Traces(self.numbers[at], self._earlier[slice(*at.indices(len(self))[:2])], self._by)
        number, at = self.numbers[at], at % len(self)
        earlier: Any = self._earlier
        return number, earlier[at] if at < len(earlier) else None, self._by

    def __iter__(self) -> Iterator[Trace]:
        return zip(self.numbers, chain(self._earlier, repeat(None)), repeat(self._by))


def numbers_of(traces: Sequence[Trace]) -> Sequence[int]:
    return traces.numbers if isinstance(traces, Traces) else [trace[0] for trace in traces]


def numbers_in(trace: Trace) -> list[int]:
    """A faithful replay arrives at the same numbers, wherever the files have been moved."""
    number, before = trace[:2]
    while isinstance(before, Summed):
        before = before.before
    if before is None:
        return [number]
    return [number, before.offset] if isinstance(before, FilePlace) else [number, *numbers_in(before)]


def checksum_in(trace: Trace) -> int | None:
    """The checksums in a trace as one, or `None` if it has none."""
    before, total = trace[1], None
    while before is not None and not isinstance(before, FilePlace):
        if isinstance(before, Summed):
            total = ((total or 0) + before.checksum) % MODULUS
            before = before.before
        else:
            before = before[1]
    return total


def plus_checksums(total: int, traces: Iterable[Trace]) -> int:
    return sum((checksum_in(trace) or 0 for trace in traces), total) % MODULUS


class RunningChecksum:
    """Of all the items that a stage has read. The last one's alone would miss other inputs, and a cycle's past."""

    def __init__(self, total: int) -> None:
        self.total = int(total)

    def add(self, stream: Stream, item: Any = None) -> Any:
        """Count the item last read from a stream. It returns `item`, so that it can be mapped over the stream."""
        self.total = plus_checksums(self.total, [stream.trace()])
        return item

    def skip(self, stream: Stream, n: int) -> int:
        """`stream.skip`, one item at a time so that each is counted."""
        for done in range(n):
            if not stream.skip(1):
                return done
            self.add(stream)
        return n


def replay_check(trace: Trace) -> list[int | str]:
    """A trace as a state holds it: its numbers, and then any checksum as text."""
    if (before := trace[1]) is None or type(before) is FilePlace:  # The usual cases. This may run for every item.
        return [trace[0]] if before is None else [trace[0], before.offset]
    checksum = checksum_in(trace)
    return [*numbers_in(trace), *([] if checksum is None else [f"{checksum:x}"])]


def astray(trace: Trace, expected: list[int | str] | None) -> str | None:
    """How the trace at which a replay has arrived differs from the saved one, if it does."""
    if expected is None:
        return None
    # A state of format 1 has no checksums.
    numbers = [part for part in expected if not isinstance(part, str)]
    if (found := numbers_in(trace)) != numbers:
        return f"arrived at {found}, and not at {numbers}"
    return OTHER_ROWS if numbers != expected and replay_check(trace) != expected else None


def locate(trace: Trace, item: Any = None, error: BaseException | None = None) -> str:
    """Name an item for a message, with the places of its records, or of the member that `error` was raised for."""
    number, before, *by = trace
    known = []
    if isinstance(before, FilePlace):
        known = [str(before)]
    elif by and by[0] is not None:
        (made_of,), member = by[0].made_of([number]), getattr(error, MEMBER, None)
        origins = origins_in(made_of if member is None else members_of(made_of, member))
        places = list(dict.fromkeys(origin.place for origin in origins if origin.exact and origin.place))
        more = [f"and {len(places) - _MOST_PLACES_NAMED:,} more"] * (len(places) > _MOST_PLACES_NAMED)
        known = ["; ".join(map(str, places[:_MOST_PLACES_NAMED] + more))] * bool(places)
    if isinstance(item, dict):
        known += [str(item[name]) for name in ("__url__", "__key__")[len(known) :] if name in item]
    return f"item {number:,}" + (f" ({', '.join(known)})" if known else "")


def blame(error: BaseException, stage: str, place: str) -> BaseException:
    """Note on a user's exception where it happened, and return the exception to raise."""
    if isinstance(error, StopIteration | StopAsyncIteration):
        # Left as it is, it would pass for the end of the data.
        cause, error = error, RuntimeError(f"The function raised {type(error).__name__}.")
        error.__cause__ = cause
    error.add_note(printable(f"In {stage}, on {place}."))
    return error


def blamed(error: BaseException) -> bool:
    """Whether `blame` has put an error down to an item."""
    return any(note.startswith("In ") and ", on " in note for note in getattr(error, "__notes__", ()))
