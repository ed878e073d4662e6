"""The methods that make batches and take them apart."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from feedline.core import checks
from feedline.core.extras import require
from feedline.pipe.base import PipeBase, T_co
from feedline.stages.batch import Batch
from feedline.stages.collate import Collate
from feedline.stages.flatten import Flatten
from feedline.stages.maps import Map

if TYPE_CHECKING:
    from feedline.pipe import Pipe

U = TypeVar("U")


class Batching(PipeBase[T_co]):
    def batch(self, n: int, drop_last: bool = False) -> Pipe[list[T_co]]:
        """Yield lists of `n` items. The last may be shorter, unless `drop_last` leaves it out.

        >>> list(fl.items(range(5)).batch(2))
        [[0, 1], [2, 3], [4]]
        """
        return self._of(Batch(self._stage, checks.positive("n", n), bool(drop_last)))

    @overload
    def unbatch(self: Batching[Iterable[U]]) -> Pipe[U]: ...
    @overload
    def unbatch(self, unbatch_level: int) -> Pipe[Any]: ...
    def unbatch(self, unbatch_level: int = 1) -> Pipe[Any]:
        """Take batches apart, `unbatch_level` levels deep. With -1, every nested list is. A dict gives its rows.

        >>> list(fl.items([[[1, 2], [3]], [[4]]]).unbatch(2))
        [1, 2, 3, 4]
        """
        if (level := checks.integer("unbatch_level", unbatch_level)) < -1:
            raise ValueError(f"unbatch_level must be 0 or more, or -1 for all levels, not {level}.")
        return self._of(Flatten(self._stage, level))

    @overload
    def collate(self, collate_fn: Callable[[T_co], U]) -> Pipe[U]: ...
    @overload
    def collate(
        self, *, to: Literal["numpy", "torch"] | None = ..., pad: Any = ..., lengths: bool = ...
    ) -> Pipe[Any]: ...
    def collate(
        self,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        to: Literal["numpy", "torch"] | None = None,
        pad: Any = None,
        lengths: bool = False,
    ) -> Pipe[Any]:
        """Turn each batch of dicts, tuples or dataclasses, nested or not, into one of arrays.

        Numbers, lists of numbers, arrays and tensors are stacked. Strings and other objects stay in lists.

        >>> rows = fl.items([{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}]).batch(2)
        >>> batch, lengths = next(iter(rows.collate(pad={"ids": -1}, lengths=True)))
        >>> batch["ids"].tolist(), batch["y"].tolist(), lengths["ids"].tolist()
        ([[1, 2], [3, -1]], [0, 1], [2, 1])

        Args:
            collate_fn: A function of your own that takes the batch.
            to: By default, tensors where the items hold any, and NumPy arrays otherwise.
            pad: The value that fills fields out to the longest: one for all, or a dict or tuple with one for each.
            lengths: Yield `(batch, lengths)`, with the lengths of the padded fields by name or index.
        """
        checks.one_of("to", to, (None, "numpy", "torch"))
        if collate_fn is not None:
            if to is not None or pad is not None or lengths:
                raise ValueError("to, pad and lengths are for the built-in collation.\nLeave them or collate_fn out.")
            return self._of(Map(self._stage, checks.function("collate_fn", collate_fn), "collate"))
        if lengths and pad is None:
            raise ValueError("lengths=True gives the lengths of padded fields, so it needs pad.")
        if to == "torch":
            require("torch", "torch", 'collate(to="torch")')
        return self._of(Map(self._stage, Collate(to, pad, lengths), "collate", light=True))
