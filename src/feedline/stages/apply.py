"""`apply`: a user's generator as a stage."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from feedline.core.context import Context
from feedline.core.stage import Trait, Unary, function_name
from feedline.core.stream import Cursor, Stream


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Unary):
    """What the generator holds cannot be seen, so it gives no marks and a restore runs it again from the start."""

    fn: Callable[[Iterator[Any]], Iterable[Any]]

    name = "apply"

    @property
    def traits(self) -> Trait:
        return Trait.REREADS | Trait.HIDES_INPUT

    @property
    def label(self) -> str:
        return f"apply({function_name(self.fn)})"

    def open(self, ctx: Context, mark: Any) -> Cursor:
        return Cursor(self._items(ctx.open(self.source)))

    def _items(self, stream: Stream) -> Iterator[Any]:
        failures: list[Exception] = []

        def watched() -> Iterator[Any]:
            try:
                yield from stream.items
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
