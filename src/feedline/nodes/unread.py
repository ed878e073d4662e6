"""Putting back the items that an epoch read ahead and never handed over.

An iterable with a state need not rewind: its next pass may go on from where the last one stopped. If a `Prefetcher` had
read ahead when the consumer left the epoch, those items would be lost. So before the next epoch the iterable is put
where it would stand had nothing read ahead.
"""

from __future__ import annotations

from collections import deque
from functools import partial
from typing import Any

from feedline.core import events, portable
from feedline.core.stream import drain
from feedline.stages.sources.own_state import stands_at, state_of


class Unread:
    """Follows the reading of one node through an epoch. Meeting the node's end counts as one more item."""

    def __init__(self, node: Any) -> None:
        self._node = node
        self.clear()

    def clear(self) -> None:
        self._read = 0
        self._delivered = 0
        self._states: deque[tuple[int, Any]] = deque()
        """By the count of items read: the last state from before the last item delivered, and all later ones."""

    @property
    def _ahead(self) -> bool:
        return self._read > self._delivered

    def count_item(self) -> None:
        self._read += 1
        events.report(partial(self._deliver, self._states))
        if self._ahead:
            self.note(state_of(self._node))

    def _deliver(self, states: object) -> None:
        if states is self._states:  # Otherwise the item is from before the last `clear`.
            self._delivered += 1

    def note(self, state: Any, behind: int = 0) -> None:
        """Keep the state that the node had `behind` items ago."""
        states, at = self._states, self._read - behind
        if states and states[-1][0] == at:
            states.pop()
        if not states or states[-1][0] < at:
            states.append((at, state))
        while len(states) > 1 and states[1][0] < self._delivered:
            states.popleft()

    def put_back(self) -> None:
        # If the program has moved the iterable since it was last read, that decides where it stands.
        if self._ahead and stands_at(self._node, self._states[-1][1]):
            # Read at least one item after the load. An iterable that rewinds in `__iter__` may keep a loaded state for
            # its next iterator, and the new epoch would then start there.
            at, state = self._states[0]
            self._node.reset(portable.unpack(state))
            drain(self._node, self._delivered - at)
