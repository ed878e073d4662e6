"""`groupby`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import dataclass
from heapq import heapify, heappop, heappush
from typing import Any

from feedline.core.backlog import Backlog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.stage import Trait, Unary, function_name
from feedline.core.stream import Cursor
from feedline.core.traces import blame, locate

_FEW = 256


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
        return Trait.REREADS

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
        groups = _Groups(self, ctx, mark)
        return Cursor(groups.items(), groups.mark, trace=groups.trace)


class _Groups(Backlog):
    """The groups follow from which items are held, so the backlog's mark is all the state that there is.

    Calling `pull` and `release` for each item would double the cost of grouping, so it does their work in its own loop.
    """

    def __init__(self, stage: GroupBy, ctx: Context, mark: Any) -> None:
        super().__init__(ctx, stage.source, stage.buffer, mark)
        self._stage = stage
        self._groups: dict[Hashable, list[int]] = {}
        self._by_size: list[tuple[int, int, Any]] = []
        """A heap that is made when the buffer fills. Entries of groups that have grown or gone are left in it."""

    @property
    def oldest(self) -> int:
        # A dict finds its first key by passing over those deleted, which is fast only while it is small.
        if 0 < len(self.held) <= _FEW and self.read > self._oldest + _FEW // 4:
            self._oldest = next(iter(self.held))
        return super().oldest

    def _stretches(self) -> Iterator[Iterable[tuple[int, Any]]]:
        """The rest of the input with its indices, in stretches within which the buffer cannot fill."""
        while (index := self.pull()) is not None:
            yield [(index, self.held[index])]
            if self._max_bytes is None:
                stop = min(self._trail.due, self.read + self._max_items - len(self.held))
                yield zip(range(self.read, stop), self._items, strict=False)

    def items(self) -> Iterator[Any]:
        stage, groups, by_size, held = self._stage, self._groups, self._by_size, self.held
        key_fn, group_size = stage.key_fn, stage.group_size
        for index, item in held.items():
            groups.setdefault(key_fn(item), []).append(index)
        yield from self._make_room()
        for stretch in self._stretches():
            for index, item in stretch:
                held[index] = item
                try:
                    if (key := key_fn(item)) in groups:
                        group = groups[key]
                        group.append(index)
                    else:
                        group = groups[key] = [index]
                except Exception as error:
                    raise blame(error, stage.label, locate(self.input.trace(), item))  # noqa: B904 - it is chained
                if len(group) == group_size:
                    self.read = index + 1
                    yield self._take(key)
                elif by_size:
                    heappush(by_size, (-len(group), group[0], key))
            self.read = index + 1
            if len(by_size) > 4 * len(held):
                by_size.clear()
            yield from self._make_room()
        for key in list(groups):
            yield self._take(key)

    def _take(self, key: Hashable) -> Any:
        indices = self._groups.pop(key)
        if self._max_bytes is None:
            self._released += indices
            group, pop = [], self.held.pop
            for index in indices:
                group.append(pop(index))
        else:
            group = [*map(self.release, indices)]
        return (key, group) if self._stage.keep_key else group

    def _make_room(self) -> Iterator[Any]:
        stage = self._stage
        while self.full:
            key = self._largest()
            if (size := len(self._groups[key])) >= (stage.guaranteed_group_size or 1):
                yield self._take(key)
            elif stage.drop_remaining:
                self._take(key)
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
