"""The few stages that TorchData's datapipes need and native pipes have no method for."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from feedline.core.context import Context
from feedline.core.marks import Position
from feedline.core.stage import WHOLE, Length, Share, Splitter, Stage, Trait, Unary
from feedline.core.stream import Cursor, Following, Stream
from feedline.core.traces import blame, locate
from feedline.stages.apply import Apply
from feedline.stages.flatten import BALANCED, Flatten

_END = object()


@dataclass(frozen=True, eq=False, repr=False)
class NumberedMap(Unary):
    """Yields `fn(item, its number in this lane, the stage's random key)`."""

    fn: Callable[[Any, int, int], Any]
    title: str
    random: bool = False
    seed: int | None = None

    name = "counted"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    @property
    def label(self) -> str:
        return f"{self.title}()"

    @property
    def draws(self) -> bool:
        return self.random

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, mark)
        return Following(stream, self._items(stream, ctx.key(seed=self.seed)))

    def _items(self, stream: Stream, key: int) -> Iterator[Any]:
        for item in stream.items:
            try:
                item = self.fn(item, stream.count() - 1, key)
            except Exception as error:
                raise blame(error, self.label, locate(stream.trace(), item))  # noqa: B904 - `blame` has chained it
            yield item


@dataclass(frozen=True, eq=False, repr=False)
class Drawing(Unary):
    """`apply` for a generator function that also takes the stage's random key."""

    fn: Callable[..., Iterable[Any]]
    title: str
    seed: int | None
    width: int | None

    name = "drawing"
    draws = True

    @property
    def traits(self) -> Trait:
        return Trait.REREADS | Trait.HIDES_INPUT

    @property
    def label(self) -> str:
        return f"{self.title}(buffer_size={self.width})"

    def shape(self) -> dict[str, Any]:
        return {"seed": self.seed, "buffer_size": self.width}

    def open(self, ctx: Context, mark: Any) -> Cursor:
        return Apply(self.source, partial(self.fn, key=ctx.key(seed=self.seed))).open(ctx, mark)


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class ReadOpenFiles(Flatten):
    """Yields what the generator `read` does for each open file. A restore opens that one file again."""

    read: Callable[[Any], Iterable[Any]]

    @property
    def traits(self) -> Trait:
        return Trait.ITEMWISE

    def groups(self, items: Iterator[Any]) -> Iterator[Iterable[Any]]:
        return map(self.read, items)

    def split(self, part: Splitter) -> Stage:
        # A few files, or an unknown number, might leave a lane with none.
        if (files := self.source.length(WHOLE)) is not None and files >= BALANCED * part.lanes:
            return self.over(part(self.source))
        return Stage.split(self, part)


@dataclass(frozen=True, eq=False, repr=False)
class GroupNeighbours(Unary):
    """Yields a list for each run of neighbouring items that have the same key."""

    key_fn: Callable[[Any], Any]
    title: str

    name = "runs"

    @property
    def label(self) -> str:
        return f"{self.title}()"

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, mark)
        before_next: Position | None = None

        def items() -> Iterator[list[Any]]:
            nonlocal before_next
            item = next(stream.items, _END)
            while item is not _END:
                run, key, inside = [item], self.key_fn(item), stream.position()
                while (item := next(stream.items, _END)) is not _END and self.key_fn(item) == key:
                    run.append(item)
                before_next = inside.at(inside.count + len(run) - 1)
                yield run

        return Cursor(items(), lambda: before_next or stream.position())


@dataclass(frozen=True, eq=False, repr=False)
class GroupNeighboursInBlock(GroupNeighbours):
    """A cache block runs it afresh for each item."""

    @property
    def traits(self) -> Trait:
        return Trait.ITEMWISE


@dataclass(frozen=True, eq=False, repr=False)
class Reseeded(Unary):
    """Gives its seed to a run that has no loader, whose seed would always be 0."""

    seed: int

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        ctx.run.seed = self.seed
        stream = ctx.open(self.source, mark)
        return Following(stream)
