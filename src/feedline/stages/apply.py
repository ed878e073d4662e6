"""`apply`: a user's generator as a stage."""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from threading import get_ident
from typing import Any

from feedline.core.context import Context
from feedline.core.stage import Trait, Unary, anywhere, function_name
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import RunningChecksum, Summed


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Unary):
    """What the generator holds cannot be seen, so it gives no marks and a restore runs it again from the start."""

    fn: Callable[[Iterator[Any]], Iterable[Any]]

    name = "apply"

    @property
    def traits(self) -> Trait:
        return Trait.REREADS

    @property
    def label(self) -> str:
        return f"apply({function_name(self.fn)})"

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source)
        if not anywhere(Trait.CHECKSUMS, self.source):
            return Cursor(self._items(stream, stream.items))
        rows = _RowsRead(stream)
        return Cursor(rows.noting(self._items(stream, map(rows.count, stream.items))), trace=rows.trace)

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


class _RowsRead:
    """Sums the packed rows that the generator had read at its last output, which shows if a replay packs others."""

    def __init__(self, stream: Stream) -> None:
        self._stream, self._checksum = stream, RunningChecksum(0)
        self._at_output = 0
        self._consumer = 0

    def count(self, item: Any) -> Any:
        # How far a thread of the generator's own has read is a matter of timing, so that cannot be checked.
        return self._checksum.add(self._stream, item) if get_ident() == self._consumer else item

    def noting(self, outputs: Generator[Any]) -> Iterator[Any]:
        self._consumer = get_ident()
        with closing(outputs):
            for output in outputs:
                self._at_output = self._checksum.total
                yield output
                self._consumer = get_ident()

    def trace(self) -> Summed:
        return Summed(None, self._at_output)
