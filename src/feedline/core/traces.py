"""Where an item came from: for its random numbers, for error notes, and for checking a replay."""

from __future__ import annotations

from typing import Any, NamedTuple, TypeAlias


class FilePlace(NamedTuple):
    """A record's place in a file, such as `FilePlace("a.jsonl", "line", 7)`."""

    file: str
    unit: str
    offset: int

    def __str__(self) -> str:
        return f"{self.file}, {self.unit} {self.offset:,}"


Trace: TypeAlias = "tuple[int, FilePlace | Trace | None]"
"""An item's number, and what came before: its `FilePlace`, or the trace of the last input that went into it.

Maps and stages that only drop items keep the number, so it is an index into an indexed source, or else a position in
the output of the last stage that regrouped or reordered items.
"""


def replay_check(trace: Trace) -> list[int]:
    """The numbers in a trace. A faithful replay arrives at the same ones, wherever the files have been moved."""
    number, before = trace
    if before is None:
        return [number]
    return [number, before.offset] if isinstance(before, FilePlace) else [number, *replay_check(before)]


def locate(trace: Trace, item: Any = None) -> str:
    """Name an item for a message."""
    number, before = trace
    known = [str(before)] if isinstance(before, FilePlace) else []
    if isinstance(item, dict):
        known += [str(item[name]) for name in ("__url__", "__key__")[len(known) :] if name in item]
    return f"item {number:,}" + (f" ({', '.join(known)})" if known else "")


def blame(error: BaseException, stage: str, place: str) -> BaseException:
    """Note on a user's exception where it happened, and return the exception to raise."""
    if isinstance(error, StopIteration | StopAsyncIteration):
        # Left as it is, it would pass for the end of the data.
        cause, error = error, RuntimeError(f"The function raised {type(error).__name__}.")
        error.__cause__ = cause
    error.add_note(f"In {stage}, on {place}.")
    return error
