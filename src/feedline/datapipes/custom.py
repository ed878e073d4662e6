"""A user's `IterDataPipe` as a stage over the datapipes that it holds."""

from __future__ import annotations

import copy
import io
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from types import GeneratorType
from typing import Any, Self

from feedline.core import seeds
from feedline.core.context import Context
from feedline.core.stage import WHOLE, Splitter, Stage, Trait, pinned, walk
from feedline.core.stream import Cursor, Stream
from feedline.datapipes import pytorch
from feedline.datapipes.base import IterDataPipe, own_iter
from feedline.datapipes.graph import reachable, rewire, streams_read_by
from feedline.datapipes.streams import StreamWrapper

_END = object()


@dataclass
class _EnclosingRun:
    """What the datapipes that a user's code iterates need to know of the run that the code is part of."""

    stand_ins: dict[int, _InputStandIn]
    graph: set[int]
    key: int
    passes: Iterator[int] = field(default_factory=count)


_enclosing_run: ContextVar[_EnclosingRun | None] = ContextVar("enclosing_run", default=None)


def stand_in_for(datapipe: object) -> IterDataPipe[Any] | None:
    """The stand-in for an input that a user's code has reached past its attributes, as through a closure."""
    enclosing = _enclosing_run.get()
    return None if enclosing is None else enclosing.stand_ins.get(id(datapipe))


def is_sharded_by_run(datapipe: object) -> bool:
    """Whether the run that this code is part of has taken over the datapipe's sharding."""
    enclosing = _enclosing_run.get()
    return enclosing is not None and id(datapipe) in enclosing.graph


def inherited_seed() -> int | None:
    """The seed for a pass that a user's code starts within a run. Every lane gets the same, and so does a resume."""
    enclosing = _enclosing_run.get()
    return None if enclosing is None else seeds.draw(enclosing.key, next(enclosing.passes)) >> 16


class _InputStandIn(IterDataPipe[Any]):
    """Takes the place of an input, and reads it from the run."""

    def __init__(self, original: IterDataPipe[Any]) -> None:
        self._original: Callable[[], Any] = lambda: original
        self._read: Callable[[], Iterator[Any]] = partial(iter, ())

    def __iter__(self) -> Iterator[Any]:
        return self._read()

    def __len__(self) -> int:
        return len(self._original())

    def __getattr__(self, name: str) -> Any:
        if name in self.functions or name.startswith("_") or name == "apply_sharding":
            return super().__getattr__(name)
        return getattr(self._original(), name)


def custom_stage(datapipe: IterDataPipe[Any], inputs: list[tuple[IterDataPipe[Any], Stage]], in_block: bool) -> Stage:
    kind = _CustomInBlock if in_block else _Custom
    return kind(datapipe, tuple(held for held, _ in inputs), tuple(stage for _, stage in inputs))


@dataclass(frozen=True, eq=False, repr=False)
class _Custom(Stage):
    """What the user's code holds cannot be seen, so a restore runs it again from the start."""

    datapipe: IterDataPipe[Any]
    held: tuple[IterDataPipe[Any], ...]
    sources: tuple[Stage, ...]

    name = "datapipe"

    @property
    def traits(self) -> Trait:
        return Trait.REREADS | Trait.HIDES_INPUT | Trait.PINS_SPLIT.when(self.shards_itself)

    @property
    def inputs(self) -> tuple[Stage, ...]:
        return self.sources

    def over(self, *inputs: Stage) -> Self:
        return self if inputs == self.sources else replace(self, sources=inputs)

    @property
    def label(self) -> str:
        return f"datapipe({type(self.datapipe).__name__})"

    @property
    def draws(self) -> bool:
        return hasattr(type(self.datapipe), "set_seed") and Trait.ITEMWISE not in self.traits

    @property
    def shards_itself(self) -> bool:
        return hasattr(type(self.datapipe), "apply_sharding") and not any(map(pinned, self.sources))

    def split(self, part: Splitter) -> Stage:
        if self.shards_itself:
            return self
        # An input with no sharding_filter may be a table that every lane needs, or records that none may repeat.
        if self.sources and all(pinned(source) for source in self.sources):
            return self.over(*map(part, self.sources))
        return part.after(self)

    def _instance(self, ctx: Context) -> tuple[Any, list[_InputStandIn]]:
        """An object for one reader at a time, which lives as long as the loader, and the stand-ins for its inputs."""
        if not self.held and next(ctx.run.resources.get(self, count)) == 0:
            return self.datapipe, []
        twin, stand_ins = copy.copy(self.datapipe), [_InputStandIn(held) for held in self.held]
        for name, value in vars(twin).items():
            if isinstance(value, list | dict | set | deque):
                vars(twin)[name] = copy.copy(value)
        rewire(twin, {id(held): stand_in for held, stand_in in zip(self.held, stand_ins, strict=True)})
        return twin, stand_ins

    def open(self, ctx: Context, mark: Any) -> Cursor:
        idle: list[tuple[Any, list[_InputStandIn]]] = ctx.run.resources.get((self, ctx.lane), list)
        instance, stand_ins = idle.pop() if idle else self._instance(ctx)
        ctx.on_close(lambda: idle.append((instance, stand_ins)))
        inner = {stage for source in self.sources for stage in walk(source) if stage is not source}
        for stand_in, source in zip(stand_ins, self.sources, strict=True):
            # A fork must know all its readers from the start, and none that will never read.
            stand_in._read = _Passes(ctx, source, None if source in inner else ctx.open(source))
        graph = {id(each) for each in reachable([self.datapipe], streams_read_by)}
        enclosing = _EnclosingRun(
            {id(held): stand_in for held, stand_in in zip(self.held, stand_ins, strict=True)}, graph, ctx.key()
        )
        return Cursor(self._items(ctx, instance, enclosing))

    def _items(self, ctx: Context, instance: Any, enclosing: _EnclosingRun) -> Iterator[Any]:
        context = copy_context()
        context.run(_enclosing_run.set, enclosing)
        whole = ctx.share == WHOLE and not self.shards_itself

        def in_context(*call: Any) -> Callable[[], Any]:
            step = partial(context.run, *call)
            return pytorch.as_only_worker(step) if whole else step

        if self.shards_itself:
            instance.apply_sharding(ctx.share.lanes, ctx.share.lane)
        if hasattr(type(instance), "set_seed"):
            instance.set_seed(enclosing.key >> 1)
        instance.reset()
        iterator = in_context(own_iter(instance), instance)()
        step, wraps = in_context(next, iterator, _END), None
        try:
            while (item := step()) is not _END:
                if wraps is None:
                    wraps = type(item) is tuple and any(isinstance(part, io.IOBase) for part in item)
                yield _wrapped(item) if wraps and type(item) is tuple else item
        finally:
            if isinstance(iterator, GeneratorType):
                iterator.close()


def _wrapped(item: tuple[Any, ...]) -> tuple[Any, ...]:
    """Bare files cannot be sent to a worker, and a `StreamWrapper` can."""
    return tuple(StreamWrapper(part) if isinstance(part, io.IOBase) else part for part in item)


@dataclass(frozen=True, eq=False, repr=False)
class _CustomInBlock(_Custom):
    """A cache block runs it afresh for each item."""

    @property
    def traits(self) -> Trait:
        return super().traits & ~Trait.HIDES_INPUT | Trait.ITEMWISE


class _Passes:
    def __init__(self, ctx: Context, source: Stage, first: Stream | None) -> None:
        self._ctx, self._source, self._first = ctx, source, first
        self._begun = 0

    def __call__(self) -> Iterator[Any]:
        ctx, stream, self._first = self._ctx, self._first, None
        if stream is None:
            stream = ctx.open(self._source, passes=(*ctx.passes, self._begun) if self._begun else None)
        self._begun += 1
        for item in stream.items:  # noqa: UP028 - `yield from` would close the stream's generator on its own
            yield item
        stream.close()
