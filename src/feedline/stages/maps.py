"""`map` and `filter`: the stages that call a function for each item, and that can be sent to workers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from feedline.core import seeds
from feedline.core.bitmaps import YES
from feedline.core.context import Context
from feedline.core.drops import DropLog
from feedline.core.stage import (
    ENDLESS,
    Length,
    OneToOne,
    Share,
    Stage,
    Trait,
    Unary,
    function_name,
    transparent,
)
from feedline.core.stream import Cursor, Following, Stream
from feedline.core.traces import blame, locate
from feedline.stages.columns import Columns, OverColumns
from feedline.workers.global_seeds import SeededCalls, preserved_globals
from feedline.workers.per_worker import PerWorker

if TYPE_CHECKING:
    from feedline.workers.placement import Placement


class Stopped(NamedTuple):
    """Stands in for an item that went no further than a step: it failed there, or a filter dropped it."""

    step: int
    error: BaseException | None = None


@dataclass(frozen=True)
class Step:
    """What a worker needs of a stage: its function, and none of its input."""

    label: str
    fn: Callable[..., Any]
    columns: Columns | None = None
    random: Literal["rng", "globals"] | None = None
    filters: bool = False
    expands: bool = False

    def prepare(self) -> None:
        if isinstance(self.fn, PerWorker):
            self.fn.prepare()

    @property
    def call(self) -> Callable[..., Any]:
        return self.fn if self.columns is None else OverColumns(self.fn, self.columns)

    @cached_property
    def _seeded(self) -> SeededCalls:
        return SeededCalls(self.call, self.label)

    def call_randomly(self, item: Any, key: int, number: int) -> Any:
        bits = seeds.draw(key, number)
        if self.random == "globals":
            return self._seeded(item, bits)
        import numpy as np

        return self.call(item, np.random.Generator(np.random.PCG64(bits)))

    def in_caller(self, ctx: Context, stream: Stream) -> Callable[[Any], Any]:
        """The function as the trainer's own process calls it, on the item last taken from `stream`."""
        self.prepare()
        if self.random is None:
            return self.call
        key, trace = ctx.key(), stream.trace
        if self.random == "rng":
            return lambda item: self.call_randomly(item, key, trace()[0])

        def seeded(item: Any) -> Any:
            with preserved_globals():
                return self.call_randomly(item, key, trace()[0])

        return seeded


@dataclass(frozen=True, eq=False, repr=False)
class Map(OneToOne):
    fn: Callable[..., Any]
    title: str = "map"
    columns: Columns | None = None
    random: Literal["rng", "globals"] | None = None
    inline: bool = False
    """Stays in the calling process."""
    light: bool = False
    """Costs less than sending its item, so it goes to a worker only together with the maps before it."""
    pool: Placement | None = None
    """A pool of its own."""
    catches: bool = False
    """Yields `Stopped` for an error, to the `SkipErrors` that follows."""
    expands: bool = False
    """Gives iterables, to the `Flatten` that follows."""

    name = "map"

    @property
    def traits(self) -> Trait:
        return (
            Trait.TRANSPARENT
            | Trait.ITEMWISE
            | Trait.PORTABLE.when(not self.inline and self.pool is None)
            | Trait.SEEDS_GLOBALS.when(self.random == "globals")
        )

    @property
    def label(self) -> str:
        return f"{self.title}({function_name(self.fn)})"

    @property
    def step(self) -> Step:
        return Step(self.label, self.fn, self.columns, self.random, expands=self.expands)

    @property
    def draws(self) -> bool:
        return self.random is not None

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, mark)
        return Following(stream, self._items(ctx, stream))

    def _items(self, ctx: Context, stream: Stream) -> Iterator[Any]:
        call = self.step.in_caller(ctx, stream)
        for item in stream.items:
            try:
                item = call(item)
            except Exception as error:
                failure = blame(error, self.label, locate(stream.trace(), item, error))
                if not self.catches:
                    raise failure  # noqa: B904 - `blame` has chained it
                item = Stopped(0, failure)
            yield item


@dataclass(frozen=True, eq=False, repr=False)
class Dropping(Unary):
    """A stage that gives at most one item for each, and holds none."""

    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS | Trait.ITEMWISE

    def length(self, share: Share) -> Length:
        return ENDLESS if self.source.length(share) == ENDLESS else None


@dataclass(frozen=True, eq=False, repr=False)
class Filter(Dropping):
    fn: Callable[..., Any]
    columns: Columns | None = None
    inline: bool = False
    decided_at: int | None = None
    """The step of a fused map at which a worker has called the function already."""

    name = "filter"

    @property
    def traits(self) -> Trait:
        return super().traits | Trait.PORTABLE.when(not self.inline)

    @property
    def label(self) -> str:
        return f"filter({function_name(self.fn)})"

    @property
    def step(self) -> Step:
        return Step(self.label, self.fn, self.columns, filters=True)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        drops = DropLog(ctx, self.source, mark)
        items = self._kept(ctx, drops) if self.decided_at is None else self._decided(drops, self.decided_at)
        return Cursor(items, drops.mark, trace=drops.input.trace, lineage=drops.lineage)

    def _kept(self, ctx: Context, drops: DropLog) -> Iterator[Any]:
        stream = drops.input
        keeps = self.step.in_caller(ctx, stream)
        flags, start, stop, index = bytearray(), 0, 0, stream.count() - 1
        for item in stream.items:
            index += 1
            try:
                if not keeps(item):
                    if index < stop:
                        flags[index - start] = YES
                    else:
                        flags, start, stop = drops.drop()
                    continue
            except Exception as error:
                raise blame(error, self.label, locate(stream.trace(), item))  # noqa: B904 - `blame` has chained it
            yield item

    @staticmethod
    def _decided(drops: DropLog, step: int) -> Iterator[Any]:
        for item in drops.input.items:
            if type(item) is not Stopped or item.step > step:
                yield item
            elif item.error is not None:
                raise item.error
            else:
                drops.drop()


def below_maps(stage: Unary, *, past_random: bool = True) -> Stage:
    """Move a stage that only selects items in front of the maps before it, so that they see only what it keeps."""
    source = stage.source
    moves = isinstance(source, Map) or (
        transparent(source) and Trait.BACKGROUND in source.traits and Trait.ITEMWISE in source.traits
    )
    if not moves or (source.draws and not past_random):
        return stage
    return source.over(below_maps(stage.over(*source.inputs), past_random=past_random))
