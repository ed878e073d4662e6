"""`groupby`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from typing import Any

from feedline.core.backlog import Backlog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.stage import Unary, function_name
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
    def label(self) -> str:
        sizes = ", ".join(f"{name}={value}" for name, value in limits(self.buffer).items())
        return f"groupby({function_name(self.key_fn)}, {sizes})"

    @property
    def rereads(self) -> bool:
        return True

    def shape(self) -> dict[str, Any]:
        return limits(self.buffer) | {
            "group_size": self.group_size,
            "guaranteed_group_size": self.guaranteed_group_size,
            "drop_remaining": self.drop_remaining,
        }

    def open(self, ctx: Context, mark: Any) -> Cursor:
        backlog = Backlog(ctx, self.source, self.buffer, mark)
        return Cursor(_Groups(self, backlog).items(), backlog.mark, origin=backlog.origin)


class _Groups:
    """The groups follow from which items are held, so the backlog's mark is all the state that there is."""

    def __init__(self, stage: GroupBy, backlog: Backlog) -> None:
        self._stage, self._backlog = stage, backlog
        self._groups: dict[Hashable, list[int]] = {}
        self._by_size: list[tuple[int, int, Any]] = []
        """A heap that is made when the buffer fills. Entries of groups that have grown or gone are left in it."""

    def items(self) -> Iterator[Any]:
        stage, backlog, groups, by_size = self._stage, self._backlog, self._groups, self._by_size
        key_fn, group_size, held, pull = stage.key_fn, stage.group_size, backlog.held, backlog.pull
        for index, item in held.items():
            groups.setdefault(key_fn(item), []).append(index)
        while True:
            while backlog.full:
                if (key := self._largest()) is not _DROPPED:
                    yield self._take(key)
            if (pulled := pull()) is None:
                break
            try:
                key = key_fn(held[pulled])
                group = groups.setdefault(key, [])
            except Exception as error:
                raise blame(error, stage.label, locate(backlog.input.trace(), held[pulled]))  # noqa: B904 - it is chained
            group.append(pulled)
            if len(group) == group_size:
                yield self._take(key)
            elif by_size:
                heappush(by_size, (-len(group), group[0], key))
                if len(by_size) > 4 * len(held):
                    by_size.clear()
        for key in list(groups):
            yield self._take(key)

    def _take(self, key: Hashable) -> Any:
        group = list(map(self._backlog.release, self._groups.pop(key)))
        return (key, group) if self._stage.keep_key else group

    def _largest(self) -> Any:
        """The key of the largest group, and of those the oldest. A group that is too small is dropped, or an error."""
        stage, groups, by_size = self._stage, self._groups, self._by_size
        if not by_size:
            by_size.extend((-len(group), group[0], key) for key, group in groups.items())
            heapify(by_size)
        while True:
            size, first, key = heappop(by_size)
            if (group := groups.get(key)) is not None and group[0] == first and len(group) == -size:
                break
        if len(group) >= (stage.guaranteed_group_size or 1):
            return key
        if not stage.drop_remaining:
            raise BufferError(
                f"{stage.label} is full, and its largest group, with the key {key!r}, has {len(group):,} of the "
                f"{stage.guaranteed_group_size:,} items that it needs.\n"
                "Raise buffer_size (None removes the limit), lower guaranteed_group_size, or pass drop_remaining=True."
            )
        self._take(key)
        return _DROPPED


_DROPPED = object()
