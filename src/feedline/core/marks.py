"""Positions in a stream, and their form in a checkpoint.

A mark is any immutable nest of dicts, lists, tuples, JSON scalars, `Position`s and `Deferred`s. Marks are taken often
and saved seldom, so taking one must cost O(1), and the work is left to `encode`.
"""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Self, TypeAlias, cast

from feedline.core.traces import Trace, replay_check

Floors: TypeAlias = dict[tuple[int, str], list[int]]
"""For each journal, by lane and name, the earliest entry that a restore can meet."""


class Position:
    """The place after `count` outputs, reached by opening at `mark` and passing over `skip` of them."""

    __slots__ = ("count", "mark", "skip")

    def __init__(self, count: int, skip: int, mark: Any) -> None:
        self.count = count
        self.skip = skip
        self.mark = mark

    def __reduce__(self) -> tuple[Any, ...]:
        return Position, (self.count, self.skip, self.mark)

    def at(self, count: int) -> Position:
        """A later place, reached from the same mark."""
        return self if count == self.count else Position(count, self.skip + count - self.count, self.mark)


class CheckedPosition(Position):
    """A position with the trace of its last output, at which a restore has to arrive.

    How far `skip` outputs reach depends on what the functions returned, so another tokenizer would end up elsewhere.
    """

    __slots__ = ("trace",)

    def __init__(self, position: Position, trace: Trace) -> None:
        super().__init__(position.count, position.skip, position.mark)
        self.trace = trace

    def __reduce__(self) -> tuple[Any, ...]:
        return CheckedPosition, (Position(self.count, self.skip, self.mark), self.trace)


class Deferred:
    """A part of a mark that `compute(*arguments)` works out when it is saved. Its result is saved as it is."""

    __slots__ = ("arguments", "compute")

    def __init__(self, compute: Callable[..., Any], *arguments: Any) -> None:
        self.compute = compute
        self.arguments = arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.compute, *self.arguments)


class LazyMark(Deferred):
    """A stage's whole mark, which `compute(skip, *arguments)` builds when it is saved. `skip` is its position's."""

    __slots__ = ()


class SharedNumbers(array):  # type: ignore[type-arg]
    """A long list that many marks share, and that is only appended to. A worker sends each number in it once."""

    __slots__ = ()

    def __new__(cls, numbers: Iterable[int] = ()) -> Self:
        return cast(Self, super().__new__(cls, "q", numbers))


class Since(NamedTuple):
    """A part of a mark that tells from which entry on a journal is still needed. It is saved as `None`."""

    journal: tuple[int, str]
    entry: list[int]


def encode(mark: Any, floors: Floors) -> Any:
    """Turn a mark into plain JSON values, and note in `floors` how far back it reaches into each journal."""
    if isinstance(mark, Position):
        own = mark.mark.compute(mark.skip, *mark.mark.arguments) if isinstance(mark.mark, LazyMark) else mark.mark
        position = {"count": mark.count, "skip": mark.skip, "mark": encode(own, floors)}
        return position | {"trace": replay_check(mark.trace)} if isinstance(mark, CheckedPosition) else position
    if isinstance(mark, Mapping):
        return {name: encode(value, floors) for name, value in mark.items()}
    if isinstance(mark, Since):
        floors[mark.journal] = min(floors.get(mark.journal, mark.entry), mark.entry)
        return None
    if isinstance(mark, list | tuple):
        return [encode(value, floors) for value in mark]
    if isinstance(mark, Deferred):
        return mark.compute(*mark.arguments)
    return mark
