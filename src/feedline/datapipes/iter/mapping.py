"""The datapipes that call a user's function."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import KW_ONLY
from functools import partial
from typing import Any

from feedline.core import checks
from feedline.core.stage import function_name
from feedline.datapipes import pytorch
from feedline.datapipes.base import DataChunk, T_co
from feedline.datapipes.iter.absent import TORCHARROW
from feedline.datapipes.nesting import Steady, seeded_flatmap
from feedline.datapipes.planning import DryPlanner, Input, Planned, Planner, datapipe
from feedline.pipe import Pipe
from feedline.stages.columns import Column, columns
from feedline.stages.maps import Map
from feedline.workers.per_worker import per_worker


def check_arity(fn: Callable[..., Any], input_col: Column) -> None:
    count = len(input_col) if isinstance(input_col, list | tuple) else 1
    try:
        signature = inspect.signature(checks.function("fn", fn), follow_wrapped=False)
    except ValueError:
        return
    try:
        signature.bind(*range(count))
    except TypeError:
        raise ValueError(
            f"{function_name(fn)}{signature} cannot be called with {count} argument{'s' * (count != 1)}.\n"
            "It takes the item, or one argument for each field in input_col."
        ) from None


def light(pipe: Pipe[Any], fn: Callable[[Any], Any], title: str, inline: bool) -> Pipe[Any]:
    """A map that is too cheap to be sent to a worker by itself."""
    return Pipe(Map(pipe._stage, fn, title, inline=inline, light=True))


class Calling(Planned[T_co]):
    def __post_init__(self) -> None:
        super().__post_init__()
        if (fn := vars(self).get("fn", vars(self).get("filter_fn"))) is not None:
            check_arity(fn, vars(self)["input_col"])


@datapipe("map")
class Mapper(Calling[T_co]):
    """`Pipe.map`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([("a", 1)]).map(str, input_col=1))
    [('a', '1')]
    """

    datapipe: Input
    fn: Callable[..., T_co]
    input_col: Column = None
    output_col: Column = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.datapipe).map(self.fn, self.input_col, self.output_col, inline=plan.inline(self))


@datapipe("filter")
class Filter(Calling[T_co]):
    """`Pipe.filter`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("aBc").filter(str.islower))
    ['a', 'c']
    """

    datapipe: Input
    filter_fn: Callable[..., object]
    input_col: Column = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.datapipe).filter(self.filter_fn, self.input_col, inline=plan.inline(self))


def own_parts(*fields: Any) -> Any:
    return fields[0] if len(fields) == 1 else fields


def flattened(source: Any, plan: Planner, inline: bool) -> Pipe[Any]:
    """The plan of a datapipe that has the arguments of `flatmap`."""
    pipe, fn = plan(source.datapipe), source.fn or own_parts
    if plan.steady(source):
        return pipe.flatmap(Steady(fn), source.input_col, inline=inline)
    if plan.purpose == "loader":
        return seeded_flatmap(pipe, fn, columns(source.input_col, writes=False), inline)
    return pipe.flatmap(fn, source.input_col, inline=inline)


@datapipe("flatmap")
class FlatMapper(Calling[T_co]):
    """`Pipe.flatmap`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper(["a b", "c"]).flatmap(str.split))
    ['a', 'b', 'c']
    """

    datapipe: Input
    fn: Callable[..., Iterable[T_co]] | None = None
    input_col: Column = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return flattened(self, plan, self.fn is None or plan.inline(self))


def _on_columns(fn: Callable[[Any], Any], input_col: Any, batch: list[Any]) -> Any:
    if input_col is None:
        return fn(batch)
    if isinstance(input_col, list | tuple):
        return fn([[row[column] for column in input_col] for row in batch])
    return fn([row[input_col] for row in batch])


@datapipe("map_batches")
class BatchMapper(Planned[T_co]):
    """Calls `fn` on lists of `batch_size` items, or of their `input_col`, and yields the parts of each result.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper(range(5)).map_batches(reversed, 2))
    [1, 0, 3, 2, 4]
    """

    datapipe: Input
    fn: Callable[[list[Any]], Iterable[T_co]]
    batch_size: int
    input_col: Column = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        batches = plan(self.datapipe).batch(checks.positive("batch_size", self.batch_size))
        fn = partial(_on_columns, checks.function("fn", self.fn), self.input_col)
        return batches.flatmap(fn, inline=plan.inline(self))


def _initialized(fn: Callable[..., Any], initializer: Callable[..., object], arguments: Iterable[Any]) -> Any:
    initializer(*arguments)
    return fn


@datapipe("threadpool_map")
class ThreadPoolMapper(Calling[T_co]):
    """`Pipe.threadpool_map`. Each thread first calls `initializer(*initargs)`; `thread_name_prefix` has no effect.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([1, 2]).threadpool_map(str, max_workers=2))
    ['1', '2']
    """

    source_datapipe: Input
    fn: Callable[..., T_co]
    input_col: Column = None
    output_col: Column = None
    scheduled_tasks: int = 128
    max_workers: int | None = None
    _: KW_ONLY
    thread_name_prefix: str = ""
    initializer: Callable[..., object] | None = None
    initargs: Iterable[Any] = ()

    def _plan(self, plan: Planner) -> Pipe[Any]:
        fn = self.fn
        if self.initializer is not None:
            fn = per_worker(partial(_initialized, fn, checks.function("initializer", self.initializer), self.initargs))
        return plan(self.source_datapipe).threadpool_map(
            fn, self.input_col, self.output_col, self.scheduled_tasks, self.max_workers
        )


@datapipe("async_map_batches")
class BatchAsyncMapper(Planned[T_co]):
    """`Pipe.async_map` with `batch_size` items in flight. With `flatten=False` the results come in batches.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> async def double(x):
    ...     return 2 * x
    >>> list(IterableWrapper(range(3)).async_map_batches(double, 2, flatten=False))
    [[0, 2], [4]]
    """

    def __init__(
        self,
        source_datapipe: Input,
        async_fn: Callable[..., Awaitable[T_co]],
        batch_size: int,
        input_col: Column = None,
        output_col: Column = None,
        max_concurrency: int = 32,
        flatten: bool = True,
    ) -> None:
        if not any(map(inspect.iscoroutinefunction, (async_fn, getattr(async_fn, "__call__", None)))):  # noqa: B004
            raise ValueError(f"async_fn must be a coroutine function, not {async_fn!r}.\nUse map for a plain one.")
        check_arity(async_fn, input_col)
        self.source_datapipe, self.async_fn = source_datapipe, async_fn
        self.input_col, self.output_col = input_col, output_col
        self.batch_size = checks.positive("batch_size", batch_size)
        self.max_concurrency = checks.positive("max_concurrency", max_concurrency)
        self._flatten = flatten
        self._plan(DryPlanner())

    def _plan(self, plan: Planner) -> Pipe[Any]:
        results = plan(self.source_datapipe).async_map(
            self.async_fn, self.input_col, self.output_col, self.batch_size, self.max_concurrency
        )
        return results if self._flatten else light(results.batch(self.batch_size), DataChunk, "batch", True)


@datapipe("collate")
class Collator(Planned[Any]):
    """`Pipe.collate` with a function. The default is torch's `default_collate`, or without torch feedline's own.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper(range(4)).batch(2).collate(sum))
    [1, 5]
    """

    datapipe: Input
    conversion: Callable[[Any], Any] | None = None
    collate_fn: Callable[[Any], Any] | None = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        batches, fn = plan(self.datapipe), self.conversion if self.collate_fn is None else self.collate_fn
        if isinstance(fn, dict):
            raise NotImplementedError(f"collate with a dict of conversions is tied to {TORCHARROW}")
        if fn is not None:
            return Pipe(Map(batches._stage, checks.function("collate_fn", fn), "collate", inline=plan.inline(self)))
        if plan.purpose == "check" or (data := pytorch.installed("torch.utils.data")) is None:
            return batches.collate()
        return light(batches, data.default_collate, "collate", plan.inline(self))
