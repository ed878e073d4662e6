"""A node that is known only by its protocol, as the source of a plan."""

from __future__ import annotations

import copy
import threading
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from itertools import repeat, starmap
from time import perf_counter
from typing import Any

from feedline.core import portable
from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.stage import Stage
from feedline.core.stream import Cursor, drain

resetting_for: ContextVar[Context | None] = ContextVar("resetting_for", default=None)
"""While a native loader resets a node: the nodes under it take their seed and epoch from here, as on every rank."""

_CHEAP_SECONDS = 50e-6
_MOST_BEHIND = 1000
"""A slow `state_dict` gets a tenth of the time, unless a restore would then have to read more items than this."""


class _Turn:
    """Held by whoever is reading the node itself."""

    def __init__(self) -> None:
        self.lock = threading.Lock()

    def __reduce__(self) -> tuple[Any, ...]:
        return _Turn, ()


@dataclass(frozen=True, eq=False, repr=False)
class NodeSource(Stage):
    source: Any
    follows_epochs: bool
    """Whether the run says which epoch it is. Otherwise the node counts its own passes."""
    turn: _Turn = field(default_factory=_Turn)

    name = "node"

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
        self._state: Any = None
        self._behind, self._ended = 0, False
        if mark is not None:
            self._state, self._behind, self._ended = mark["state"], int(mark["behind"]), bool(mark["ended"])
            ctx.on_restore(self._restore)
        self._next_save = 0.0
        self._started = False
        self._node = self._claim()

    def _claim(self) -> Any:
        """The node, or a copy if another lane has it. `None` if it can't be copied, which matters only on reading."""
        if (lock := self._stage.turn.lock).acquire(blocking=False):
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
            self._state = portable.pack(self._node.state_dict())

    def _node_items(self) -> Iterator[Any]:
        """The node has been reset, so the base class's `__next__` would only cost a call."""
        node = self._node
        plain = type(node).__next__.__module__.startswith("feedline.nodes.")
        return starmap(node.next if plain else node.__next__, repeat(()))

    def _restore(self) -> None:
        self._start(portable.unpack(self._state))
        # The end is met again, since many nodes rewind there.
        if drain(self._node_items(), self._behind + self._ended) != self._behind:
            raise self._ctx.diverged("it does not end where it did")

    def items(self) -> Iterator[Any]:
        if self._ended:
            return
        try:
            if not self._started:
                self._start(None)
            for item in self._node_items():
                self._behind += 1
                yield item
        except Exception as error:
            error.add_note(f"In {self._stage.label}.")
            raise
        self._ended = True

    def mark(self) -> dict[str, Any]:
        if not self._started:
            self._start(None)
        began = perf_counter()
        if self._behind and not self._ended and (began >= self._next_save or self._behind >= _MOST_BEHIND):
            self._state, self._behind = portable.pack(self._node.state_dict()), 0
            cost = perf_counter() - began
            self._next_save = began + 10 * cost if cost > _CHEAP_SECONDS else 0.0
        return {"state": self._state, "behind": self._behind, "ended": self._ended}
