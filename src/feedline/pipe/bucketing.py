"""The methods that make batches of like items."""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable
from numbers import Real
from typing import TYPE_CHECKING, Any, TypeVar

from feedline.core import checks
from feedline.core.buffers import DEFAULT_BUFFER, BufferSize, BufferSpec, buffer_spec
from feedline.pipe.base import PipeBase, T_co
from feedline.stages.grouping.bucket_by import BucketBy
from feedline.stages.grouping.buckets import BucketBatch, MaxTokenBucketize

if TYPE_CHECKING:
    from feedline.pipe import Pipe

K = TypeVar("K", bound=Hashable)


class Bucketing(PipeBase[T_co]):
    def bucket_by(
        self,
        key_fn: Callable[[T_co], K],
        batch_size: int | Callable[[K], int],
        drop_last: bool = False,
        *,
        aligned: bool = False,
        buffer_size: BufferSize = DEFAULT_BUFFER,
    ) -> Pipe[list[T_co]]:
        """Yield batches of items that have the same key, such as an aspect ratio or a rounded duration.

        Each lane fills its own buckets. A batch is short at the end of the data, when it is the fullest in a full
        buffer, and when its oldest item has waited while four buffers of items were read.

        >>> list(fl.items([1, 2, 3, 4, 5]).bucket_by(lambda n: n % 2, 2))
        [[1, 3], [2, 4], [5]]

        Args:
            batch_size: A number, or a function that gives one for a key.
            drop_last: Leave out the short batches.
            aligned: Keep the buffer full, and have all ranks take the same bucket in a step, or one with a key next to
                it, so that none waits for another. The keys must be sortable.
            buffer_size: How many items may wait in all the buckets of a lane together.
        """
        spec = buffer_spec(buffer_size)
        if not callable(batch_size):
            batch_size = checks.positive("batch_size", batch_size)
            if batch_size > (spec.buffer_size or math.inf):
                raise ValueError(f"batch_size={batch_size} does not fit in buffer_size={spec.buffer_size}.")
        if aligned and spec == BufferSpec(None):
            raise ValueError("aligned=True fills the buffer before the first batch, so buffer_size needs a limit.")
        key = checks.function("key_fn", key_fn)
        return self._of(BucketBy(self._stage, key, batch_size, bool(drop_last), bool(aligned), spec))

    def bucketbatch(
        self,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[Any], Any] | None = None,
        use_in_batch_shuffle: bool = True,
        *,
        buffer_size: BufferSize = DEFAULT_BUFFER,
    ) -> Pipe[list[T_co]]:
        """Yield batches of `batch_size` similar items, in a random order.

        It reads a pool of `bucket_num` buckets of `batch_num` batches each, deals the items to the buckets at random,
        sorts each bucket and cuts it into batches.

        >>> sorted(fl.items([5, 1, 6, 2]).bucketbatch(2, sort_key=sorted))
        [[1, 2], [5, 6]]
        >>> sorted(fl.items(["aaaa", "b", "ccc", "dd"]).bucketbatch(2, sort_key=len))
        [['b', 'dd'], ['ccc', 'aaaa']]

        Args:
            sort_key: `len`, or a function that takes a bucket, as a list, and returns it sorted. Without it the batches
                are random.
            use_in_batch_shuffle: Shuffle the batches within their bucket. With `False`, within the whole pool.
            buffer_size: Makes the pool smaller, in whole batches, if it would hold more than this.
        """
        sizes = checks.positive("batch_num", batch_num), checks.positive("bucket_num", bucket_num)
        sort = None if sort_key is None else checks.function("sort_key", sort_key)
        size, spec = checks.positive("batch_size", batch_size), buffer_spec(buffer_size)
        return self._of(BucketBatch(self._stage, spec, size, bool(drop_last), *sizes, sort, bool(use_in_batch_shuffle)))

    def max_token_bucketize(
        self,
        max_token_count: float,
        len_fn: Callable[[Any], float] = len,
        min_len: float = 0,
        max_len: float | None = None,
        buffer_size: BufferSize = DEFAULT_BUFFER,
        include_padding: bool = False,
    ) -> Pipe[list[T_co]]:
        """Yield batches of items of similar length, with at most `max_token_count` tokens in each, in a random order.

        Lengths and limits may be floats, such as seconds of audio.

        >>> sorted(fl.items(["aaa", "b", "cc", "d"]).max_token_bucketize(4))
        [['aaa'], ['b', 'd', 'cc']]

        Args:
            min_len, max_len: Items outside these lengths are left out. Without `max_len`, an item that is longer than
                `max_token_count` is a `DataError`.
            buffer_size: How many items are sorted together, and so the most that a batch can have.
            include_padding: Count each item as long as the longest in its batch.
        """
        count, least = _amount("max_token_count", max_token_count), _amount("min_len", min_len)
        most = None if max_len is None else _amount("max_len", max_len)
        if not count:
            raise ValueError("max_token_count must be more than 0.")
        if not least <= (count if most is None else most) <= count:
            raise ValueError(f"min_len <= max_len <= max_token_count must hold, and they are {least}, {most}, {count}.")
        len_fn, spec = checks.function("len_fn", len_fn), buffer_spec(buffer_size)
        return self._of(MaxTokenBucketize(self._stage, spec, count, len_fn, least, most, bool(include_padding)))


def _amount(name: str, value: Any) -> float:
    """A length. Integers stay integers, since the limits are part of a checkpoint."""
    if isinstance(value, bool) or hasattr(value, "__index__"):
        return checks.non_negative(name, value)
    if not isinstance(value, Real):
        raise TypeError(f"{name} must be a number, not {value!r}.")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be finite and 0 or more, not {value!r}.")
    return float(value)
