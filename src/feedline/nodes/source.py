"""A node that is known only by its protocol, as the source of a plan."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import repeat, starmap
from typing import Any

from feedline.core import portable
from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.stage import Stage, Trait
from feedline.core.stream import Cursor, drain
from feedline.nodes.unread import Unread
from feedline.stages.sources.own_state import Snapshots, state_of

resetting_for: ContextVar[Context | None] = ContextVar("resetting_for", default=None)
"""While a native loader resets a node: the nodes under it take their seed and epoch from here, as on every rank."""

_MOST_BEHIND = 1000
"""However slow a node's `state_dict` is, a restore reads no more items again than this."""


class _InUse:
    """Held by whoever is reading the node itself. A copy of the plan has a copy of the node, so it starts free."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _InUse, ()


@dataclass(frozen=True, eq=False, repr=False)
class NodeSource(Stage):
    source: Any
    follows_epochs: bool
    """Whether the run says which epoch it is. Otherwise the node counts its own passes."""
    unread: Unread | None = None
    """For a node whose next epoch may start where this one stops."""
    in_use: _InUse = field(default_factory=_InUse)

    name = "node"

    @property
    def traits(self) -> Trait:
        return Trait.USER_SOURCE

    @property
    def label(self) -> str:
        return f"items({type(self.source).__name__})"

    def open(self, ctx: Context, mark: Any) -> Cursor:
        reading = _Reading(self, ctx, mark)
        return Cursor(reading.items(), reading.mark)


class _Reading:
    """Marks hold the node's state from the first item on, because a node may count its epochs in it."""

    def __init__(self, stage: NodeSource, ctx: Context, mark: Any) -> None:
        self._stage, self._ctx = stage, ctx
        self._saved = Snapshots()
        self._read, self._ended = 0, False
        if mark is not None:
            self._saved.state, self._read, self._ended = mark["state"], int(mark["behind"]), bool(mark["ended"])
            ctx.on_restore(self._restore)
        self._started = False
        self._node = self._claim()

    def _claim(self) -> Any:
        """The node, or a copy if another lane has it. `None` if it can't be copied, which matters only on reading."""
        if (lock := self._stage.in_use.lock).acquire(blocking=False):
            self._ctx.on_close(lock.release)
            return self._stage.source
        try:
            return copy.deepcopy(self._stage.source)
        except TypeError:
            return None

    def _start(self, state: Any) -> None:
        self._started = True
        if self._node is None:
            raise FeedlineError(
                f"{self._stage.label} is being read twice at once, and cannot be copied.\n"
                "Close the other iterator, or build a node for each use."
            )
        token = resetting_for.set(self._ctx if self._stage.follows_epochs else resetting_for.get())
        try:
            if self._stage.follows_epochs and hasattr(self._node, "set_epoch"):
                self._node.set_epoch(sum(self._ctx.passes))
            self._node.reset(state)
        finally:
            resetting_for.reset(token)
        if state is None:
            self._saved.state = state_of(self._node)
        if self._stage.unread is not None:
            self._stage.unread.note(self._saved.state, self._read)

    def _node_items(self) -> Iterator[Any]:
        """The node has been reset, so the base class's `__next__` would only cost a call."""
        node = self._node
        plain = type(node).__next__.__module__.startswith("feedline.nodes.")
        return starmap(node.next if plain else node.__next__, repeat(()))

    def _restore(self) -> None:
        self._start(portable.unpack(self._saved.state))
        # The end is met again, since many nodes rewind there.
        if drain(self._node_items(), self._read + self._ended) != self._read:
            raise self._ctx.diverged("it does not end where it did")

    def items(self) -> Iterator[Any]:
        if self._ended:
            return
        try:
            if not self._started:
                self._start(None)
            unread = self._stage.unread
            for item in self._node_items():
                self._read += 1
                if unread is not None:
                    unread.count_item()
                yield item
            if unread is not None:
                unread.count_item()
        except Exception as error:
            error.add_note(f"In {self._stage.label}.")
            raise
        self._ended = True

    def mark(self) -> dict[str, Any]:
        if not self._started:
            self._start(None)
        saved, unread = self._saved, self._stage.unread
        if not self._ended:
            saved.update(self._node, self._read, always=self._read - saved.at >= _MOST_BEHIND)
            if unread is not None:
                unread.note(saved.state, self._read - saved.at)
        return {"state": saved.state, "behind": self._read - saved.at, "ended": self._ended}
