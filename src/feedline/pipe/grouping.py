"""The methods that hold items in order to group them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from numbers import Real
from typing import TYPE_CHECKING, Any, Literal, TypeAlias, TypeVar, overload

from feedline.core import checks
from feedline.core.buffers import DEFAULT_BUFFER, BufferSize, buffer_spec
from feedline.pipe.base import PipeBase, T_co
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
