"""The datapipes that shuffle, cut and repeat."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY
from functools import partial
from itertools import count, islice
from typing import Any

from feedline.core import checks, seeds
from feedline.core.buffers import DEFAULT_BUFFER, BufferSize, buffer_spec
from feedline.datapipes.base import DataChunk, T_co
from feedline.datapipes.iter.mapping import Calling, flattened, own_parts
from feedline.datapipes.nesting import Seeded
from feedline.datapipes.planning import Input, Planned, Planner, Random, datapipe
from feedline.datapipes.stages import Drawing, NumberedMap
from feedline.pipe import Pipe
from feedline.stages.columns import Column, OverColumns, columns

_END = object()


@datapipe("shuffle")
class Shuffler(Random[T_co]):
    """`Pipe.shuffle`, with a new order on each pass unless `set_seed` was called before it.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> shuffled = IterableWrapper(range(100)).shuffle()
    >>> list(shuffled) == list(shuffled), list(shuffled.set_seed(1)) == list(shuffled.set_seed(1))
    (False, True)
    """

    datapipe: Input
    _: KW_ONLY
    buffer_size: BufferSize = DEFAULT_BUFFER
    unbatch_level: int = 0

    def __post_init__(self) -> None:
        # A pickled default is no longer the very object that native `shuffle` knows it by.
        self._has_default_size = self.buffer_size is DEFAULT_BUFFER
        super().__post_init__()

    def _plan(self, plan: Planner) -> Pipe[Any]:
        pipe, size = plan(self.datapipe), self.buffer_size
        if self.unbatch_level:
            pipe = pipe.unbatch(self.unbatch_level)
        if self._has_default_size and size == DEFAULT_BUFFER:
            # The number, where the buffer slides, since the program expects that and needs no warning.
            size = DEFAULT_BUFFER if pipe._stage.indexed else DEFAULT_BUFFER.buffer_size
        return pipe.shuffle(size, seed=self._seed) if self._enabled else pipe


def _permuted(batch: Any, number: int, key: int) -> DataChunk[Any]:
    return DataChunk(map(batch.__getitem__, seeds.permutation(seeds.draw(key, number), len(batch)).tolist()))


@datapipe("in_batch_shuffle")
class InBatchShuffler(Random[DataChunk[T_co]]):
    """Each batch in a random order.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> [sorted(batch) for batch in IterableWrapper(range(4)).batch(2).in_batch_shuffle()]
    [[0, 1], [2, 3]]
    """

    datapipe: Input

    def _plan(self, plan: Planner) -> Pipe[Any]:
        batches = plan(self.datapipe)
        return (
            Pipe(NumberedMap(batches._stage, _permuted, "in_batch_shuffle", True, self._seed))
            if self._enabled
            else batches
        )


def _interleaved(fn: Callable[..., Iterable[Any]], width: int | None, items: Iterator[Any], key: int) -> Iterator[Any]:
    inner = seeds.key(key, "parts")
    waiting = (iter(fn(item, seeds.draw(inner, number))) for number, item in enumerate(items))
    live = list(islice(waiting, width))
    for step in count():
        if not live:
            return
        slot = seeds.draw(key, step) % len(live)
        if (part := next(live[slot], _END)) is _END:
            live[slot : slot + 1] = islice(waiting, 1)
        else:
            yield part


@datapipe("shuffled_flatmap")
class ShuffledFlatMapper(Random[T_co], Calling[T_co]):
    """`flatmap` that keeps `buffer_size` results open, and takes each part from one of them at random.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> sorted(IterableWrapper(["ab", "cd"]).shuffled_flatmap())
    ['a', 'b', 'c', 'd']
    """

    datapipe: Input
    fn: Callable[..., Iterable[T_co]] | None = None
    input_col: Column = None
    buffer_size: int | None = 100

    def _plan(self, plan: Planner) -> Pipe[Any]:
        pipe, fn = plan(self.datapipe), Seeded(self.fn or own_parts)
        if (spec := buffer_spec(self.buffer_size)).max_bytes is not None:
            raise ValueError("shuffled_flatmap holds iterators, whose bytes cannot be counted.\nLeave max_bytes out.")
        if not self._enabled:
            return flattened(self, plan, inline=True)
        fields = columns(self.input_col, writes=False)
        mix = partial(_interleaved, fn if fields is None else OverColumns(fn, fields), spec.buffer_size)
        return Pipe(Drawing(pipe._stage, mix, "shuffled_flatmap", self._seed, spec.buffer_size))


@datapipe("header")
class Header(Planned[T_co]):
    """`Pipe.header`. Where the input has no length, `len()` is `limit`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("abc").header(2))
    ['a', 'b']
    """

    source_datapipe: Input
    limit: int | None = 10

    def _plan(self, plan: Planner) -> Pipe[Any]:
        pipe = plan(self.source_datapipe)
        return pipe if self.limit is None else pipe.header(checks.non_negative("limit", self.limit))

    def __len__(self) -> int:
        try:
            return super().__len__()
        except TypeError:
            if self.limit is None:
                raise
            return self.limit


@datapipe("set_length")
class LengthSetter(Planned[T_co]):
    """Passes its input on, and has `length` as its `len()`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> len(IterableWrapper("aBc").filter(str.islower).set_length(2))
    2
    """

    source_datapipe: Input
    length: int

    def _plan(self, plan: Planner) -> Pipe[Any]:
        checks.non_negative("length", self.length)
        return plan(self.source_datapipe)

    def __len__(self) -> int:
        return self.length


@datapipe("cycle")
class Cycler(Planned[T_co]):
    """`Pipe.cycle`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").cycle(2))
    ['a', 'b', 'a', 'b']
    """

    source_datapipe: Input
    count: int | None = None

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.source_datapipe).cycle(self.count)


def _repeated(times: int, item: Any) -> list[Any]:
    return [item] * times


@datapipe("repeat")
class Repeater(Planned[T_co]):
    """Each item `times` times in a row.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper("ab").repeat(2))
    ['a', 'a', 'b', 'b']
    """

    source_datapipe: Input
    times: int

    def _plan(self, plan: Planner) -> Pipe[Any]:
        if checks.integer("times", self.times) < 2:
            raise ValueError(f"times must be 2 or more, not {self.times}.")
        return plan(self.source_datapipe).flatmap(partial(_repeated, self.times), inline=True)

    def __len__(self) -> int:
        return self.times * len(self.source_datapipe)
