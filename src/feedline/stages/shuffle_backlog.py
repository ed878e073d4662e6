"""The backlog of a sliding shuffle, with a faster way to hold items while one leaves for each that comes.

A large buffer does not fit the processor's cache, so finding an item in a dict costs more than parsing it did. While
the buffer is full, the items are therefore kept in a list, by their index.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from feedline.core.backlog import Backlog, held_flags
from feedline.core.marks import SharedNumbers

_GONE = object()


class ShuffleBacklog(Backlog):
    _window: list[Any] | None = None
    """In place of `held`: an item or `_GONE` for each index from `_first` up to `read`."""
    _first = 0
    _planned_to = 0
    """The log of releases has an entry already for each item that will be read before this index."""

    @property
    def oldest(self) -> int:
        if (window := self._window) is None:
            return super().oldest
        at, end = self._oldest - self._first, len(window)
        while at < end and window[at] is _GONE:
            at += 1
        self._oldest = self._first + at
        return self._oldest

    def _releases(self) -> int:
        return len(self._released) - max(0, self._planned_to - self.read)

    def exchange(self, plans: Iterable[Sequence[int]]) -> Iterator[Any]:
        """For each index of each plan, read one item, and then release and yield that one. It stops at the end."""
        if not self._plain:
            for leaving in plans:
                for index, _ in zip(leaving, self.incoming, strict=False):
                    yield self.release(index)
                if self.ended:
                    return
        held, trail, self._first = self.held, self._trail, self.oldest
        self._window = window = [held.pop(index, _GONE) for index in range(self._first, self.read)]
        self._ctx.holding.append(size := range(sum(item is not _GONE for item in window)))
        held.clear()  # A dict gives its memory back only then.
        hold = window.append
        for leaving in plans:
            self._prepare(leaving, len(size))
            first, planned_from = self._first, self.read
            while not self.ended and (start := self.read) < self._planned_to:
                if start >= trail.due:
                    trail.extend(self.oldest)
                end = min(self._planned_to, trail.due)
                for out, item in zip(leaving[start - planned_from : end - planned_from], self._items, strict=False):
                    hold(item)
                    self.read += 1
                    item = window[at := out - first]
                    window[at] = _GONE
                    yield item
                self.ended = self.read < end
            if self.ended:
                break
        held.update((index, item) for index, item in enumerate(window, self._first) if item is not _GONE)
        self._window, self._planned_to = None, 0
        self._ctx.holding.remove(size)
        window.clear()
        self._take_copy()

    def _prepare(self, leaving: Sequence[int], size: int) -> None:
        """Shorten the window and the log of releases, and enter a plan into the log."""
        assert self._window is not None
        oldest = self.oldest
        del self._window[: oldest - self._first]
        self._first = oldest
        if len(self._released) > size + 64:
            flags = held_flags(oldest, self._copy, range(self._copied_at, self.read), self._released, self._releases())
            self._copy = SharedNumbers((flags.nonzero()[0] + oldest).astype("q").tobytes())
            self._copied_at, self._released = self.read, SharedNumbers()
        self._released.extend(leaving)
        self._planned_to = self.read + len(leaving)

    def _close(self) -> None:
        super()._close()
        if self._window is not None:
            self._window[:] = [_GONE] * len(self._window)
