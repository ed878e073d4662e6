"""The datapipes that make batches and take them apart."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import KW_ONLY
from functools import partial
from typing import Any, Self

from feedline.core import checks
from feedline.core.buffers import DEFAULT_BUFFER, BufferSize
from feedline.datapipes.base import DataChunk
from feedline.datapipes.iter.mapping import light
from feedline.datapipes.planning import Input, Planned, Planner, Random, datapipe
from feedline.pipe import Pipe


@datapipe("batch")
class Batcher(Planned[Any]):
    """`Pipe.batch`, with each batch in a `wrapper_class`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper(range(3)).batch(2, wrapper_class=tuple))
    [(0, 1), (2,)]
    """

    datapipe: Input
    batch_size: int
    drop_last: bool = False
    wrapper_class: Callable[[list[Any]], Any] = DataChunk

    def _plan(self, plan: Planner) -> Pipe[Any]:
        batches = plan(self.datapipe).batch(checks.positive("batch_size", self.batch_size), self.drop_last)
        return light(batches, checks.function("wrapper_class", self.wrapper_class), "batch", plan.inline(self))


@datapipe("unbatch")
class UnBatcher(Planned[Any]):
    """`Pipe.unbatch`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper([[0, 1], [2]]).unbatch())
    [0, 1, 2]
    """

    datapipe: Input
    unbatch_level: int = 1

    def _plan(self, plan: Planner) -> Pipe[Any]:
        return plan(self.datapipe).unbatch(self.unbatch_level)


def _keyed_chunk(group: tuple[Any, list[Any]]) -> tuple[Any, DataChunk[Any]]:
    return group[0], DataChunk(group[1])


@datapipe("groupby")
class Grouper(Planned[Any]):
    """`Pipe.groupby`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(IterableWrapper(range(5)).groupby(lambda x: x % 2))
    [[0, 2, 4], [1, 3]]
    """

    datapipe: Input
    group_key_fn: Callable[[Any], Hashable]
    _: KW_ONLY
    keep_key: bool = False
    buffer_size: BufferSize = DEFAULT_BUFFER
    group_size: int | None = None
    guaranteed_group_size: int | None = None
    drop_remaining: bool = False

    def _plan(self, plan: Planner) -> Pipe[Any]:
        names = ("keep_key", "buffer_size", "group_size", "guaranteed_group_size", "drop_remaining")
        groups = plan(self.datapipe).groupby(self.group_key_fn, **{name: vars(self)[name] for name in names})
        return light(groups, _keyed_chunk if self.keep_key else DataChunk, "groupby", True)


@datapipe("bucketbatch")
class BucketBatcher(Random[DataChunk[Any]]):
    """`Pipe.bucketbatch`, with a pool of exactly `batch_size * batch_num * bucket_num` items.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> sorted(IterableWrapper([5, 1, 6, 2]).bucketbatch(2, sort_key=sorted))
    [[1, 2], [5, 6]]
    """

    datapipe: Input
    batch_size: int
    drop_last: bool = False
    batch_num: int = 100
    bucket_num: int = 1
    sort_key: Callable[[list[Any]], Sequence[Any]] | None = None
    use_in_batch_shuffle: bool = True

    def set_seed(self, seed: int) -> Self:
        """Does nothing: the run seeds it. torch switches shuffling off only for datapipes that have this method."""
        return self

    def _plan(self, plan: Planner) -> Pipe[Any]:
        if not self._enabled:
            pipe = plan(self.datapipe)
            if self.sort_key is not None:
                key: Any = self.sort_key
                sort = partial(sorted, key=len) if key is len else key
                pipe = pipe.batch(self.batch_size * self.batch_num).flatmap(sort, inline=True)
            return light(pipe.batch(self.batch_size, self.drop_last), DataChunk, "bucketbatch", True)
        sizes = self.batch_size, self.drop_last, self.batch_num, self.bucket_num
        batches = plan(self.datapipe).bucketbatch(*sizes, self.sort_key, self.use_in_batch_shuffle, buffer_size=None)
        return light(batches, DataChunk, "bucketbatch", True)


@datapipe("max_token_bucketize")
class MaxTokenBucketizer(Planned[DataChunk[Any]]):
    """`Pipe.max_token_bucketize`. `max_len` defaults to `max_token_count`, so longer items are left out.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> sorted(IterableWrapper(["aaa", "b", "cc", "toolong"]).max_token_bucketize(3))
    [['aaa'], ['b', 'cc']]
    """

    datapipe: Input
    max_token_count: int
    len_fn: Callable[[Any], float] = len
    min_len: int = 0
    max_len: int | None = None
    buffer_size: BufferSize = DEFAULT_BUFFER
    include_padding: bool = False

    def _plan(self, plan: Planner) -> Pipe[Any]:
        longest = self.max_token_count if self.max_len is None else self.max_len
        batches = plan(self.datapipe).max_token_bucketize(
            self.max_token_count, self.len_fn, self.min_len, longest, self.buffer_size, self.include_padding
        )
        return light(batches, DataChunk, "max_token_bucketize", True)
