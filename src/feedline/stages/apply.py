"""`apply`: a user's generator as a stage."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from feedline.core.context import Context
from feedline.core.errors import StateError
from feedline.core.events import report
from feedline.core.marks import Deferred
from feedline.core.stage import Stage, Trait, Unary, counts_by_content, function_name, walk
from feedline.core.stream import Cursor, Restarting, Stream
from feedline.core.traces import Trace, astray, replay_check


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Unary):
    """What the generator holds cannot be seen, so it gives no marks and a restore runs it again from the start."""

    fn: Callable[[Iterator[Any]], Iterable[Any]]
    checks_input: bool = False
    """Which items it reads depends on a function, such as a filter or a tokenizer, that may change between runs."""

    name = "apply"

    @property
    def traits(self) -> Trait:
        return Trait.REREADS

    @property
    def label(self) -> str:
        return f"apply({function_name(self.fn)})"

    def lowered(self) -> Stage:
        return replace(self, checks_input=any(at.name == "filter" or counts_by_content(at) for at in walk(self.source)))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source)
        if not self.checks_input:
            return Cursor(self._items(stream, stream.items))
        reach = _Reach(self.label, stream, mark["read"] if mark else None)
        return Restarting(reach.noting(self._items(stream, reach.inputs())), {"read": Deferred(reach.for_state)})

    def _items(self, stream: Stream, items: Iterator[Any]) -> Generator[Any]:
        failures: list[Exception] = []

        def watched() -> Iterator[Any]:
            try:
                yield from items
            except Exception as error:
                failures.append(error)
                raise

        try:
            yield from self.fn(watched())
        except Exception as error:
            if error not in failures:
                error.add_note(f"In {self.label}, after {stream.count():,} input items.")
            raise
        if failures:
            failures[0].add_note(f"{self.label} caught this error, but its input cannot go on after one.")
            raise failures[0]


class _Reach:
    """How many items the generator had read at the consumer's last one, and the trace of the last of those.

    A replay is checked when it has read as many. That may be some outputs later, since a generator may read ahead by
    more or less from run to run.
    """

    def __init__(self, label: str, stream: Stream, saved: Any) -> None:
        self._label, self._stream = label, stream
        self._due, self._expected = (int(saved[0]), list(saved[1])) if saved else (0, [])
        self._read: tuple[int, Trace] | None = None
        self._reached: tuple[int, Trace] | None = None

    def inputs(self) -> Iterator[Any]:
        count, trace = self._stream.count, self._stream.trace
        for item in self._stream.items:
            if (read := count()) > self._due:
                self._read = read, trace()
            elif read == self._due and (how := astray(trace(), self._expected)):
                raise self._changed(how)
            yield item
        if count() < self._due:
            raise self._changed(f"ended before item {self._due:,}")

    def noting(self, outputs: Generator[Any]) -> Iterator[Any]:
        noted = None
        with closing(outputs):
            for output in outputs:
                if self._read is not noted:
                    report(partial(setattr, self, "_reached", noted := self._read))
                yield output

    def for_state(self) -> list[Any]:
        reached = self._reached
        return [self._due, self._expected] if reached is None else [reached[0], replay_check(reached[1])]

    def _changed(self, how: str) -> StateError:
        return StateError(
            f"{self._label} cannot be restored: the replay of its input {how}.\n"
            "It cannot give back what it has read, so the data, filters and tokenizers before it can change only "
            "between epochs. Draw random numbers there through random_map or seed_globals=True."
        )
