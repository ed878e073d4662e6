"""The methods that work item by item."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from feedline.core import checks
from feedline.core.skips import DEFAULT_MAX_SKIPS, OnError, skip_policy
from feedline.core.stage import function_name
from feedline.pipe.base import PipeBase, T_co
from feedline.run.totals import Total
from feedline.stages.apply import Apply
from feedline.stages.columns import Column, columns
from feedline.stages.flatten import Flatten
from feedline.stages.maps import Filter, Map
from feedline.stages.skipping import with_policy
from feedline.stages.slicing import Enumerate
from feedline.workers.placement import StartMethod, own_pool

if TYPE_CHECKING:
    from numpy.random import Generator

    from feedline.pipe import Pipe

U = TypeVar("U")
Workers = int | Literal["auto"] | None


def _plain(fn: Any) -> Any:
    if inspect.iscoroutinefunction(checks.function("fn", fn)):
        raise TypeError(f"{function_name(fn)} is a coroutine function.\nUse async_map for it.")
    return fn


class Mapping(PipeBase[T_co]):
    def _map(self, fn: Any, cols: Any, on_error: OnError, max_skips: int | None, **options: Any) -> Pipe[Any]:
        stage = Map(self._stage, fn, columns=columns(*cols), **options)
        return self._of(with_policy(stage, skip_policy(on_error, max_skips)))

    # The overloads keep the item type where the function takes the whole item.
    # fmt: off
    @overload
    def map(self, fn: Callable[[T_co], U], *, on_error: OnError = ..., max_skips: int | None = ...,
            seed_globals: bool = ..., inline: bool = ...) -> Pipe[U]: ...
    @overload
    def map(self, fn: Callable[..., Any], input_col: Column, output_col: Column = ..., *, on_error: OnError = ...,
            max_skips: int | None = ..., seed_globals: bool = ..., inline: bool = ...) -> Pipe[Any]: ...
    # fmt: on
    def map(
        self,
        fn: Callable[..., Any],
        input_col: Column = None,
        output_col: Column = None,
        *,
        on_error: OnError = "raise",
        max_skips: int | None = DEFAULT_MAX_SKIPS,
        seed_globals: bool = False,
        inline: bool = False,
    ) -> Pipe[Any]:
        """Yield `fn(item)`. In a loader it runs on the workers.

        >>> list(fl.items([1, 2]).map(str))
        ['1', '2']
        >>> list(fl.items([{"text": "ab"}]).map(len, input_col="text", output_col="size"))
        [{'text': 'ab', 'size': 2}]

        Args:
            input_col: The index or key, or a list of them, of the fields that `fn` takes as its arguments.
            output_col: Where the result goes in a copy of the item; -1 appends. By default it replaces the inputs.
            on_error: `"raise"`, `"skip"`, or a function that takes the error. The item is skipped unless that function
                raises or returns `False`. Skips are counted and logged.
            max_skips: The most skips in one pass of one lane, after which the error is raised. `None` sets no limit.
            seed_globals: Seed `random`, NumPy and torch for each item, for a function that draws from them.
            inline: Stay in the calling process.
        """
        random = "globals" if seed_globals else None
        return self._map(_plain(fn), (input_col, output_col), on_error, max_skips, random=random, inline=inline)

    # fmt: off
    @overload
    def random_map(self, fn: Callable[[T_co, Generator], U], *, on_error: OnError = ..., max_skips: int | None = ...,
                   inline: bool = ...) -> Pipe[U]: ...
    @overload
    def random_map(self, fn: Callable[..., Any], input_col: Column, output_col: Column = ..., *,
                   on_error: OnError = ..., max_skips: int | None = ..., inline: bool = ...) -> Pipe[Any]: ...
    # fmt: on
    def random_map(
        self,
        fn: Callable[..., Any],
        input_col: Column = None,
        output_col: Column = None,
        *,
        on_error: OnError = "raise",
        max_skips: int | None = DEFAULT_MAX_SKIPS,
        inline: bool = False,
    ) -> Pipe[Any]:
        """Yield `fn(item, rng)`, with a NumPy generator of the item's own that a rerun or a resume repeats.

        >>> noisy = fl.items([10, 20]).random_map(lambda x, rng: x + rng.random())
        >>> [int(x) for x in noisy], list(noisy) == list(noisy)
        ([10, 20], True)
        """
        options = {"title": "random_map", "random": "rng", "inline": inline}
        return self._map(_plain(fn), (input_col, output_col), on_error, max_skips, **options)

    # fmt: off
    @overload
    def filter(self, filter_fn: Callable[[T_co], object], *, inline: bool = ...) -> Pipe[T_co]: ...
    @overload
    def filter(self, filter_fn: Callable[..., object], input_col: Column, *, inline: bool = ...) -> Pipe[T_co]: ...
    # fmt: on
    def filter(self, filter_fn: Callable[..., object], input_col: Column = None, *, inline: bool = False) -> Pipe[T_co]:
        """Yield the items for which `filter_fn` returns something true.

        >>> list(fl.items(range(5)).filter(lambda x: x % 2))
        [1, 3]
        """
        fn = _plain(checks.function("filter_fn", filter_fn))
        return self._of(Filter(self._stage, fn, columns(input_col, writes=False), inline))

    # fmt: off
    @overload
    def flatmap(self, fn: Callable[[T_co], Iterable[U]], *, len_fn: Callable[[T_co], int] | None = ...,
                inline: bool = ...) -> Pipe[U]: ...
    @overload
    def flatmap(self, fn: Callable[..., Iterable[U]], input_col: Column, *, len_fn: Callable[[T_co], int] | None = ...,
                inline: bool = ...) -> Pipe[U]: ...
    @overload
    def flatmap(self: Mapping[Iterable[U]], *, len_fn: Callable[[Any], int] | None = ...) -> Pipe[U]: ...
    @overload
    def flatmap(self, fn: None = ..., *, input_col: Column,
                len_fn: Callable[[T_co], int] | None = ...) -> Pipe[Any]: ...
    # fmt: on
    def flatmap(
        self,
        fn: Callable[..., Iterable[Any]] | None = None,
        input_col: Column = None,
        *,
        len_fn: Callable[[Any], int] | None = None,
        inline: bool = False,
    ) -> Pipe[Any]:
        """Yield the parts of `fn(item)`, or with no function the parts of each item.

        `len_fn(item)` says how many parts an item gives. The pipe then keeps its `len()`, which reads the input once.

        >>> pipe = fl.items([1, 2]).flatmap(lambda n: [n] * n, len_fn=lambda n: n)
        >>> list(pipe), len(pipe)
        ([1, 2, 2], 3)
        """
        total = None if len_fn is None else Total(self._stage, checks.function("len_fn", len_fn))
        source, cols = self._stage, columns(input_col, writes=False)
        if fn is not None:
            source = Map(source, _plain(fn), "flatmap", cols, inline=inline, expands=True)
        elif cols is not None:
            source = Map(source, _fields, "flatmap", cols, inline=True, expands=True)
        return self._of(Flatten(source, title="flatmap()" if source is self._stage else source.label, total=total))

    def apply(self, fn: Callable[[Iterator[T_co]], Iterable[U]]) -> Pipe[U]:
        """Run a generator function over the whole stream, in the calling process.

        What it holds cannot be saved, so a resume runs it again from the start of the epoch.

        >>> import itertools
        >>> list(fl.items([1, 2, 3]).apply(itertools.accumulate))
        [1, 3, 6]
        """
        return self._of(Apply(self._stage, _plain(fn)))

    def enumerate(self, starting_index: int = 0) -> Pipe[tuple[int, T_co]]:
        """Yield `(number, item)`.

        >>> list(fl.items("ab").enumerate())
        [(0, 'a'), (1, 'b')]
        """
        return self._of(Enumerate(self._stage, checks.integer("starting_index", starting_index)))

    # fmt: off
    @overload
    def threadpool_map(self, fn: Callable[[T_co], U], *, scheduled_tasks: int = ..., max_workers: Workers = ...,
                       on_error: OnError = ..., max_skips: int | None = ...) -> Pipe[U]: ...
    @overload
    def threadpool_map(self, fn: Callable[..., Any], input_col: Column, output_col: Column = ...,
                       scheduled_tasks: int = ..., max_workers: Workers = ..., *, on_error: OnError = ...,
                       max_skips: int | None = ...) -> Pipe[Any]: ...
    # fmt: on
    def threadpool_map(
        self,
        fn: Callable[..., Any],
        input_col: Column = None,
        output_col: Column = None,
        scheduled_tasks: int = 128,
        max_workers: Workers = None,
        *,
        on_error: OnError = "raise",
        max_skips: int | None = DEFAULT_MAX_SKIPS,
    ) -> Pipe[Any]:
        """`map` on threads of its own, in order, with at most `scheduled_tasks` items in flight.

        For functions that wait or release the GIL. `max_workers` defaults to the usable CPUs plus 4, up to 32, and
        `"auto"` adjusts it while running.

        >>> list(fl.items([1, 2, 3]).threadpool_map(lambda x: x * x, max_workers=2))
        [1, 4, 9]
        """
        options = {"title": "threadpool_map", "pool": own_pool("threads", scheduled_tasks, max_workers)}
        return self._map(_plain(fn), (input_col, output_col), on_error, max_skips, **options)

    # fmt: off
    @overload
    def processpool_map(self, fn: Callable[[T_co], U], *, scheduled_tasks: int = ..., max_workers: Workers = ...,
                        on_error: OnError = ..., max_skips: int | None = ..., seed_globals: bool = ...,
                        start_method: StartMethod = ...) -> Pipe[U]: ...
    @overload
    def processpool_map(self, fn: Callable[..., Any], input_col: Column, output_col: Column = ...,
                        scheduled_tasks: int = ..., max_workers: Workers = ..., *, on_error: OnError = ...,
                        max_skips: int | None = ..., seed_globals: bool = ...,
                        start_method: StartMethod = ...) -> Pipe[Any]: ...
    # fmt: on
    def processpool_map(
        self,
        fn: Callable[..., Any],
        input_col: Column = None,
        output_col: Column = None,
        scheduled_tasks: int = 128,
        max_workers: Workers = None,
        *,
        on_error: OnError = "raise",
        max_skips: int | None = DEFAULT_MAX_SKIPS,
        seed_globals: bool = False,
        start_method: StartMethod = "spawn",
    ) -> Pipe[Any]:
        """`threadpool_map` on processes, for functions that hold the GIL. `max_workers` defaults to the usable CPUs.

        >>> list(fl.items([1, 2, 3]).processpool_map(lambda x: x * x, max_workers=1))
        [1, 4, 9]
        """
        pool = own_pool("processes", scheduled_tasks, max_workers, start_method)
        options = {"title": "processpool_map", "pool": pool, "random": "globals" if seed_globals else None}
        return self._map(_plain(fn), (input_col, output_col), on_error, max_skips, **options)

    # fmt: off
    @overload
    def async_map(self, fn: Callable[[T_co], Awaitable[U]], *, scheduled_tasks: int = ..., max_workers: Workers = ...,
                  on_error: OnError = ..., max_skips: int | None = ...) -> Pipe[U]: ...
    @overload
    def async_map(self, fn: Callable[..., Awaitable[Any]], input_col: Column, output_col: Column = ...,
                  scheduled_tasks: int = ..., max_workers: Workers = ..., *, on_error: OnError = ...,
                  max_skips: int | None = ...) -> Pipe[Any]: ...
    # fmt: on
    def async_map(
        self,
        fn: Callable[..., Awaitable[Any]],
        input_col: Column = None,
        output_col: Column = None,
        scheduled_tasks: int = 128,
        max_workers: Workers = None,
        *,
        on_error: OnError = "raise",
        max_skips: int | None = DEFAULT_MAX_SKIPS,
    ) -> Pipe[Any]:
        """`threadpool_map` for a coroutine function, with at most `max_workers` calls under way at once.

        It has an event loop of its own, so it also works where one is running, as in a notebook.

        >>> async def double(x):
        ...     return 2 * x
        >>> list(fl.items([1, 2]).async_map(double))
        [2, 4]
        """
        options = {"title": "async_map", "pool": own_pool("coroutines", scheduled_tasks, max_workers)}
        return self._map(checks.function("fn", fn), (input_col, output_col), on_error, max_skips, **options)


def _fields(*fields: Any) -> Any:
    return fields[0] if len(fields) == 1 else fields
