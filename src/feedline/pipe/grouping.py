"""The methods that hold items in order to group them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

from feedline.core import checks
from feedline.core.buffers import DEFAULT_BUFFER, BufferSize, buffer_spec
from feedline.pipe.base import PipeBase, T_co
from feedline.stages.grouping.buckets import BucketBatch, MaxTokenBucketize
from feedline.stages.grouping.groupby import GroupBy
from feedline.stages.grouping.pack import Pack

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from feedline.pipe import Pipe

K = TypeVar("K", bound=Hashable)
PerField: TypeAlias = float | Mapping[str, float]


class Grouping(PipeBase[T_co]):
    # fmt: off
    @overload
    def groupby(self, group_key_fn: Callable[[T_co], Hashable], *, keep_key: Literal[False] = ...,
                buffer_size: BufferSize = ..., group_size: int | None = ..., guaranteed_group_size: int | None = ...,
                drop_remaining: bool = ...) -> Pipe[list[T_co]]: ...
    @overload
    def groupby(self, group_key_fn: Callable[[T_co], K], *, keep_key: Literal[True],
                buffer_size: BufferSize = ..., group_size: int | None = ..., guaranteed_group_size: int | None = ...,
                drop_remaining: bool = ...) -> Pipe[tuple[K, list[T_co]]]: ...
    # fmt: on
    def groupby(
        self,
        group_key_fn: Callable[[T_co], Hashable],
        *,
        keep_key: bool = False,
        buffer_size: BufferSize = DEFAULT_BUFFER,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
    ) -> Pipe[Any]:
        """Yield lists of the items that have the same key.

        A group leaves when it has `group_size` items, when it is the largest in a full buffer, or at the end.

        >>> list(fl.items(["a.jpg", "b.jpg", "a.cls", "b.cls"]).groupby(lambda name: name[0], group_size=2))
        [['a.jpg', 'a.cls'], ['b.jpg', 'b.cls']]

        Args:
            keep_key: Yield `(key, items)`.
            guaranteed_group_size: The fewest items with which a group may leave a full buffer. It defaults to
                `group_size`. The groups that are left at the end come out whatever their size.
            drop_remaining: Drop a group that would have to leave with fewer, instead of raising `BufferError`.
        """
        key_fn, spec = checks.function("group_key_fn", group_key_fn), buffer_spec(buffer_size)
        size = None if group_size is None else checks.positive("group_size", group_size)
        least = (
            size if guaranteed_group_size is None else checks.positive("guaranteed_group_size", guaranteed_group_size)
        )
        for name, value in (("group_size", size), ("guaranteed_group_size", least)):
            if value and spec.buffer_size and value > spec.buffer_size:
                raise ValueError(f"{name}={value} does not fit in buffer_size={spec.buffer_size}.")
        if size and least and least > size:
            raise ValueError(f"guaranteed_group_size={least} is more than group_size={size}.")
        return self._of(GroupBy(self._stage, key_fn, bool(keep_key), spec, size, least, bool(drop_remaining)))

    def bucketbatch(
        self,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[list[T_co]], Sequence[T_co]] | None = None,
        use_in_batch_shuffle: bool = True,
        *,
        buffer_size: BufferSize = DEFAULT_BUFFER,
    ) -> Pipe[list[T_co]]:
        """Yield batches of `batch_size` similar items, in a random order.

        It reads a pool of `bucket_num` buckets of `batch_num` batches each, deals the items to the buckets at random,
        sorts each bucket and cuts it into batches.

        >>> sorted(fl.items([5, 1, 6, 2]).bucketbatch(2, sort_key=sorted))
        [[1, 2], [5, 6]]

        Args:
            sort_key: Takes a bucket, as a list, and returns it sorted. Without it the batches are random.
            use_in_batch_shuffle: Shuffle the batches within their bucket. With `False`, within the whole pool.
            buffer_size: Makes the pool smaller, in whole batches, if it would hold more than this.
        """
        sizes = checks.positive("batch_num", batch_num), checks.positive("bucket_num", bucket_num)
        sort = None if sort_key is None else checks.function("sort_key", sort_key)
        size, spec = checks.positive("batch_size", batch_size), buffer_spec(buffer_size)
        return self._of(BucketBatch(self._stage, spec, size, bool(drop_last), *sizes, sort, bool(use_in_batch_shuffle)))

    def max_token_bucketize(
        self,
        max_token_count: int,
        len_fn: Callable[[Any], float] = len,
        min_len: int = 0,
        max_len: int | None = None,
        buffer_size: BufferSize = DEFAULT_BUFFER,
        include_padding: bool = False,
    ) -> Pipe[list[T_co]]:
        """Yield batches of items of similar length, with at most `max_token_count` tokens in each, in a random order.

        >>> sorted(fl.items(["aaa", "b", "cc", "d"]).max_token_bucketize(4))
        [['aaa'], ['b', 'd', 'cc']]

        Args:
            min_len, max_len: Items outside these lengths are left out. Without `max_len`, an item that is longer than
                `max_token_count` is a `DataError`.
            buffer_size: How many items are sorted together, and so the most that a batch can have.
            include_padding: Count each item as long as the longest in its batch.
        """
        count, least = checks.positive("max_token_count", max_token_count), checks.non_negative("min_len", min_len)
        most = None if max_len is None else checks.non_negative("max_len", max_len)
        if not least <= (count if most is None else most) <= count:
            raise ValueError(f"min_len <= max_len <= max_token_count must hold, and they are {least}, {most}, {count}.")
        len_fn, spec = checks.function("len_fn", len_fn), buffer_spec(buffer_size)
        return self._of(MaxTokenBucketize(self._stage, spec, count, len_fn, least, most, bool(include_padding)))

    def pack(
        self,
        length: int,
        *,
        split: bool = True,
        end_token: PerField | None = None,
        pad: PerField = 0,
        too_long: Literal["raise", "truncate", "drop"] = "raise",
        buffer_size: BufferSize = DEFAULT_BUFFER,
        keep: str | Sequence[str] = (),
    ) -> Pipe[dict[str, NDArray[Any]]]:
        """Turn token sequences, or dicts of arrays of one length, into rows of `length` tokens.

        A row is a dict of NumPy arrays: the items' fields (`tokens` for bare sequences), `segment_ids`, which number
        the sequences in the row from 1 and are 0 on padding, and `positions`, which count from 0 in each segment.

        >>> for row in fl.items([[1, 2], [3, 4, 5]]).pack(4, end_token=9):
        ...     print(row["tokens"], row["segment_ids"], row["positions"])
        [1 2 9 3] [1 1 1 2] [0 1 2 0]
        [4 5 9 0] [1 1 1 0] [0 1 2 0]

        Args:
            split: Lay the sequences end to end and cut them at each row's end. With `False` they stay whole, and are
                chosen from a buffer so as to leave the least padding.
            end_token: Added after each sequence: a dict with a value for each field, or a token's id. An id goes into
                `tokens`, `input_ids` and `labels`, and adds 1 to `attention_mask`; other fields need the dict.
            pad: Fills a row up: a dict, in which a field that is left out gets 0, or one value. Where the items have a
                field of tokens, that value is for those fields alone.
            too_long: With `split=False`, what becomes of a sequence that is longer than a row.
            buffer_size: With `split=False`, how many sequences there are to choose from.
            keep: Fields that have one value for a whole item, such as its URL. A row gets a list of the values, one for
                each segment.
        """
        kept = (keep,) if isinstance(keep, str) else tuple(keep) if isinstance(keep, Sequence) else (keep,)
        if not all(isinstance(name, str) for name in kept):
            raise TypeError(f"keep must be a field's name, or a list of names, not {keep!r}.")
        length, spec = checks.positive("length", length), buffer_spec(buffer_size)
        checks.one_of("too_long", too_long, ("raise", "truncate", "drop"))
        if split and too_long != "raise":
            raise ValueError("With split=True no sequence is too long.\nPass split=False, or leave too_long out.")
        end = None if end_token is None else _per_field("end_token", end_token)
        return self._of(Pack(self._stage, length, bool(split), end, _per_field("pad", pad), too_long, spec, kept))


def _per_field(name: str, value: Any) -> Any:
    values = value.values() if isinstance(value, Mapping) else [value]
    if not all(isinstance(each, Real) for each in values):
        raise TypeError(f"{name} must be a number, or a dict of numbers by field, not {value!r}.")
    return dict(value) if isinstance(value, Mapping) else value
