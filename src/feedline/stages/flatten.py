"""`flatmap` and `unbatch`: one item in, any number out."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.lineage import Picks
from feedline.core.marks import Deferred
from feedline.core.stage import ENDLESS, WHOLE, Length, Share, Splitter, Stage, Trait, Unary, anywhere
from feedline.core.stream import Cursor, drain, fused
from feedline.core.traces import Trace, astray, blame, locate, replay_check
from feedline.stages.maps import Dropping, Map

BALANCED = 100
"""With this many items in each lane, one more or less is within 1%."""


@dataclass(frozen=True, eq=False, repr=False)
class Flatten(Unary):
    depth: int = 1
    """Levels to take apart; -1 for all nested lists."""
    title: str = "flatmap()"
    total: Callable[[], int | None] | None = None
    """The number of outputs that the user has promised."""
    by_member: bool = False
    """Each part of an item comes from the member of a batch at its place, and not from all of the batch."""

    name = "flatten"

    @property
    def traits(self) -> Trait:
        return Trait.ITEMWISE | Trait.PORTABLE

    @property
    def label(self) -> str:
        return self.title

    def shape(self) -> dict[str, Any]:
        return {"depth": self.depth} | ({} if self.total is None else {"len_fn": True})

    def length(self, share: Share) -> Length:
        if self.source.length(share) == ENDLESS:
            return ENDLESS
        return self.total() if self.total is not None and share == WHOLE else None

    def split(self, part: Splitter) -> Stage:
        source = self.source
        while (length := source.length(WHOLE)) is None and isinstance(source, Map | Dropping):
            source = source.source
        if self.total is not None or (length is not None and length < BALANCED * part.lanes):
            return super().split(part)
        return self.over(part(self.source))

    def open(self, ctx: Context, mark: Any) -> Cursor:
        flat = _Flat(self, ctx, mark)
        return Cursor(flat.items(), flat.mark, trace=flat.trace, lineage=flat.lineage)

    def groups(self, items: Iterator[Any]) -> Iterator[Iterable[Any]]:
        """The parts of each item."""
        return items


@dataclass(frozen=True, eq=False, repr=False)
class Unbatch(Flatten):
    """Takes batches apart, which may be nested, or dicts of columns."""

    title: str = "unbatch()"

    def groups(self, items: Iterator[Any]) -> Iterator[Iterable[Any]]:
        return (item if type(item) is list and self.depth == 1 else _unbatched(item, self.depth) for item in items)


def _unbatched(item: Any, depth: int) -> Iterator[Any]:
    if depth == 0 or (depth < 0 and not isinstance(item, list)):
        yield item
        return
    if isinstance(item, Mapping) and all(map(_is_batch, item.values())):
        item = [dict(zip(item, row, strict=True)) for row in zip(*item.values(), strict=True)]
    elif not _is_batch(item):
        raise TypeError(f"unbatch found a {type(item).__name__} where it expected a batch.\nLower unbatch_level.")
    for part in item:
        yield from _unbatched(part, depth - 1)


def _is_batch(item: Any) -> bool:
    return hasattr(item, "__iter__") and not isinstance(item, str | bytes | Mapping)


class _Flat:
    def __init__(self, stage: Flatten, ctx: Context, mark: Any) -> None:
        self._stage, self._ctx = stage, ctx
        self._input = ctx.open(stage.source, None if mark is None else mark["input"])
        self._given = 0 if mark is None else int(mark["given"])
        """How many parts of the current item have been given."""
        self._earlier = 0 if mark is None else int(mark["earlier"])
        self._rest: Iterator[Any] | None = None
        """What is left of the item that a restore stopped in."""
        self._anchor: Any = None
        self._anchor_wanted = True
        self.lineage = Picks()
        self._regrouped = anywhere(Trait.GROUPS_BY_CONTENT, stage.source)
        """Whether other functions would put other records into the input item with the same number."""
        if self._given:
            ctx.on_restore(lambda: self._restore(mark.get("trace")))

    def _restore(self, expected: list[int | str] | None) -> None:
        self._anchor = self._input.position()
        for parts in islice(self._stage.groups(self._input.items), 1):
            self._rest = fused(parts)
        if self._rest is None or drain(self._rest, self._given) < self._given:
            raise self._ctx.diverged(f"an item that had given {self._given:,} parts now gives fewer")
        if how := astray(self._input.trace(), expected):
            raise self._ctx.diverged(f"the replay of its input {how}")

    def items(self) -> Iterator[Any]:
        stream, exact, by_member = self._input, self._ctx.run.marks_every_item, self._stage.by_member
        groups = self._stage.groups(stream.items)
        if self._rest is None:
            self._anchor = stream.position()
        for parts in chain(() if self._rest is None else [self._rest], groups):
            self.lineage.repeat(stream, self._given if by_member else None)
            try:
                for part in parts:
                    self._given += 1
                    yield part
            except Exception as error:
                raise blame(error, self._stage.label, locate(stream.trace()))  # noqa: B904 - `blame` has chained it
            self._earlier += self._given
            self._given = 0
            # A position for every item would cost more than a short item does, so one is taken after each mark.
            if self._anchor_wanted or exact:
                self._anchor, self._anchor_wanted = stream.position(), False
        promised = getattr(self._stage.total, "known", None)
        if promised is not None and self._ctx.share == WHOLE and promised != self._earlier:
            raise DataError(
                f"{self._stage.label} gave {self._earlier:,} items, and its len_fn adds up to {promised:,}.\n"
                "len_fn takes one input item, and must return the number of items that it becomes."
            )

    def mark(self) -> dict[str, Any]:
        self._anchor_wanted = True
        position = self._anchor.at(self._input.count() - 1) if self._given else self._input.position()
        mark = {"input": position, "given": self._given, "earlier": self._earlier}
        if self._given and self._regrouped:
            mark["trace"] = Deferred(replay_check, self._input.trace())
        return mark

    def trace(self) -> Trace | None:
        return self._input.trace() if self._given else None
