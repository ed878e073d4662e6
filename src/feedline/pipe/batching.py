"""The methods that make batches and take them apart."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypeVar, overload

from feedline.core import checks
from feedline.core.extras import require
from feedline.core.skips import DEFAULT_MAX_SKIPS, OnError, skip_policy
from feedline.pipe.base import PipeBase, T_co
from feedline.stages.batch import Batch
from feedline.stages.collate import Collate, check_options
from feedline.stages.flatten import Unbatch
from feedline.stages.grouping.stacked_rows import Collating
from feedline.stages.map_each import OverMembers, SkipMembers, members_in_place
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
        return self._of(Unbatch(self._stage, level, by_member=level == 1 and members_in_place(self._stage)))

    def map_each(
        self,
        fn: Callable[..., U],
        *,
        rng: bool = False,
        seed_globals: bool = False,
        on_error: OnError = "raise",
        max_skips: int | None = DEFAULT_MAX_SKIPS,
    ) -> Pipe[list[U]]:
        """Call `fn` on each member of each batch. A skipped error costs one member, and a batch left empty is dropped.

        Use it to decode after the batches have been chosen from metadata. The other arguments are those of `map`.

        >>> list(fl.items([["1", "x", "3"]]).map_each(int, on_error="skip"))
        [[1, 3]]

        Args:
            rng: Call `fn(item, rng)`, with a NumPy generator for each member, as `random_map` does.
        """
        if inspect.iscoroutinefunction(checks.function("fn", fn)):
            raise TypeError("map_each cannot call a coroutine function.\nUse async_map before the batching.")
        if rng and seed_globals:
            raise ValueError("Pass rng=True or seed_globals=True, not both.")
        policy = skip_policy(on_error, max_skips)
        over = OverMembers(fn, catches=policy is not None, by_member=members_in_place(self._stage))
        stage = Map(self._stage, over, "map_each", random="rng" if rng else "globals" if seed_globals else None)
        return self._of(stage if policy is None else SkipMembers(stage, policy, stage.label, over.by_member))

    # fmt: off
    @overload
    def collate(self, collate_fn: Callable[[T_co], U]) -> Pipe[U]: ...
    @overload
    def collate(self, *, to: Literal["numpy", "torch"] | None = ..., pad: Any = ..., lengths: bool = ...,
                pad_axis: int | Mapping[Any, Any] | Sequence[Any] | None = ..., dtype: Any = ...,
                as_lists: Iterable[Hashable] = ...) -> Pipe[Any]: ...
    # fmt: on
    def collate(
        self,
        collate_fn: Callable[[Any], Any] | None = None,
        *,
        to: Literal["numpy", "torch"] | None = None,
        pad: Any = None,
        lengths: bool = False,
        pad_axis: int | Mapping[Any, Any] | Sequence[Any] | None = None,
        dtype: Any = None,
        as_lists: Iterable[Hashable] = (),
    ) -> Pipe[Any]:
        """Turn each batch of dicts, tuples or dataclasses, nested or not, into one of arrays.

        Numbers, lists of numbers, arrays and tensors are stacked. Strings, other objects and other lists, such as chat
        messages, stay as they are, one for each item. `pad`, `pad_axis` and `dtype` each take one value for all fields,
        or a dict or tuple with one for each.

        >>> rows = fl.items([{"ids": [1, 2], "y": 0}, {"ids": [3], "y": 1}]).batch(2)
        >>> batch, lengths = next(iter(rows.collate(pad={"ids": -1}, lengths=True, dtype={"y": "float32"})))
        >>> batch["ids"].tolist(), batch["y"].tolist(), lengths["ids"].tolist()
        ([[1, 2], [3, -1]], [0.0, 1.0], [2, 1])

        Args:
            collate_fn: A function of your own that takes the batch.
            to: By default, tensors where the items hold any or `dtype` is torch's, and NumPy arrays otherwise.
            pad: The value that fills fields out to the longest.
            lengths: Yield `(batch, lengths)`, with the lengths of the padded fields by name or index.
            pad_axis: The axis of an item that is padded and measured. By default it is the one whose size varies.
            dtype: The type to cast to. One for all fields leaves booleans alone, and floats if it is an integer type.
            as_lists: The names or indices of fields to leave as they are, one value for each item.
        """
        checks.one_of("to", to, (None, "numpy", "torch"))
        listed = frozenset([as_lists] if isinstance(as_lists, str | int) else as_lists)
        if collate_fn is not None:
            if lengths or listed or any(option is not None for option in (to, pad, pad_axis, dtype)):
                raise ValueError(
                    "to, pad, lengths, pad_axis, dtype and as_lists are for the built-in collation.\n"
                    "Leave them or collate_fn out."
                )
            return self._of(Map(self._stage, checks.function("collate_fn", collate_fn), "collate"))
        if pad is None and (lengths or pad_axis is not None):
            raise ValueError("lengths=True and pad_axis are about padded fields, so they need pad.")
        if (to := check_options(to, pad_axis, dtype)) == "torch":
            require("torch", "torch", 'collate(to="torch")')
        return self._of(
            Collating(self._stage, Collate(to, pad, lengths, pad_axis, dtype, listed), "collate", light=True)
        )
