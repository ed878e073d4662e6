"""`groupby`."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from typing import Any

from feedline.core.backlog import Backlog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.lineage import Groups
from feedline.core.stage import Trait, Unary, function_name
from feedline.core.stream import Cursor
from feedline.core.traces import blame, locate


@dataclass(frozen=True, eq=False, repr=False)
class GroupBy(Unary):
    key_fn: Callable[[Any], Hashable]
    keep_key: bool
    buffer: BufferSpec
    group_size: int | None = None
    guaranteed_group_size: int | None = None
    drop_remaining: bool = False

    name = "groupby"

    @property
    def traits(self) -> Trait:
        return Trait.GROUPS_BY_CONTENT | Trait.REREADS

    @property
    def label(self) -> str:
        sizes = ", ".join(f"{name}={value}" for name, value in limits(self.buffer).items())
        return f"groupby({function_name(self.key_fn)}, {sizes})"

    def shape(self) -> dict[str, Any]:
        return limits(self.buffer) | {
            "group_size": self.group_size,
            "guaranteed_group_size": self.guaranteed_group_size,
            "drop_remaining": self.drop_remaining,
        }

    def open(self, ctx: Context, mark: Any) -> Cursor:
        backlog = Backlog(ctx, self.source, self.buffer, mark)
        lineage = Groups(backlog.input, backlog.held_from)
        return Cursor(_Grouper(self, backlog, lineage).items(), backlog.mark, trace=backlog.trace, lineage=lineage)


class _Grouper:
    """The groups follow from which items are held, so the backlog's mark is all the state that there is."""

    def __init__(self, stage: GroupBy, backlog: Backlog, lineage: Groups) -> None:
        self._stage, self._backlog, self._lineage = stage, backlog, lineage
        self._groups: dict[Hashable, list[int]] = {}
        self._by_size: list[tuple[int, int, Any]] = []
        """A heap that is made when the buffer fills. Entries of groups that have grown or gone are left in it."""

    def items(self) -> Iterator[Any]:
        stage, groups, by_size, backlog = self._stage, self._groups, self._by_size, self._backlog
        key_fn, group_size, held = stage.key_fn, stage.group_size, backlog.held
        keep_key, log, release_all = stage.keep_key, self._lineage.append, backlog.release_all
        # Under a limit in bytes, a buffer of any length may be full.
        may_be_full = (stage.buffer.buffer_size or sys.maxsize) if stage.buffer.max_bytes is None else 0
        for index, item in held.items():
            groups.setdefault(key_fn(item), []).append(index)
        yield from self._make_room()
        for index in backlog.incoming:
            try:
                if (group := groups.get(key := key_fn(held[index]))) is None:
                    group = groups[key] = [index]
                else:
                    group.append(index)
            except Exception as error:
                raise blame(error, stage.label, locate(backlog.input.trace(), held[index]))  # noqa: B904 - chained
            if len(group) == group_size:
                # `_give`, spelled out for the case that sets the speed. The buffer has room afterwards.
                del groups[key]
                log(group)
                yield (key, release_all(group)) if keep_key else release_all(group)
                if may_be_full:
                    continue
            elif by_size:
                heappush(by_size, (-len(group), group[0], key))
                if len(by_size) > 4 * len(held):
                    by_size.clear()
            if len(held) >= may_be_full:
                yield from self._make_room()
        for key in list(groups):
            yield self._give(key)

    def _give(self, key: Hashable) -> Any:
        indices = self._groups.pop(key)
        self._lineage.append(indices)
        group = self._backlog.release_all(indices)
        return (key, group) if self._stage.keep_key else group

    def _make_room(self) -> Iterator[Any]:
        stage = self._stage
        while self._backlog.full:
            key = self._largest()
            if (size := len(self._groups[key])) >= (stage.guaranteed_group_size or 1):
                yield self._give(key)
            elif stage.drop_remaining:
                self._backlog.release_all(self._groups.pop(key))
            else:
                raise BufferError(
                    f"{stage.label} is full, and its largest group, with the key {key!r}, has {size:,} of the "
                    f"{stage.guaranteed_group_size:,} items that it needs.\n"
                    "Raise buffer_size (None removes the limit), lower guaranteed_group_size, or pass "
                    "drop_remaining=True."
                )

    def _largest(self) -> Any:
        """The key of the largest group, and of those the oldest."""
        groups, by_size = self._groups, self._by_size
        if not by_size:
            by_size.extend((-len(group), group[0], key) for key, group in groups.items())
            heapify(by_size)
        while True:
            size, first, key = heappop(by_size)
            if (group := groups.get(key)) is not None and group[0] == first and len(group) == -size:
                return key
