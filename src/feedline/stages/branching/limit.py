"""How much a junction holds for its branches, against how much it may."""

from __future__ import annotations

import sys
from collections.abc import Collection, Iterable
from typing import Any

from feedline.stages.branching.junction import Junction
from feedline.stages.branching.queues import Queue

# Reading ahead may exceed the limit by this many buffers, and by at least this many items and bytes.
_SPARE_ITEMS, _SPARE_BYTES, _SPARE_BUFFERS = 10_000, 256 * 2**20, 3


class Limit:
    """The `leader` of a read is the branch that asked for the item, and its `owners` are those that get it."""

    def __init__(self, junction: Junction) -> None:
        self._junction = junction
        self._max_items = junction.buffer.buffer_size or sys.maxsize
        self._max_bytes = junction.buffer.max_bytes
        self._room = 0
        """How many more items surely fit, so that the queues need not be counted for each."""

    def _load(self, queues: Collection[Queue]) -> tuple[int, int]:
        """The items and the bytes that are held."""
        queues = list(queues)  # Another thread may close one.
        # The branches of a fork wait for the same objects.
        total: Any = max if self._junction.broadcasts else sum
        items = total([len(queue.waiting) for queue in queues] or [0])
        return items, total([queue.bytes_put - queue.bytes_taken for queue in queues] or [0])

    def blocks(self, leader: Queue | None, owners: Iterable[Queue], queues: Collection[Queue]) -> bool:
        """Whether an item that `leader` has read for `owners` would have to be held, and there is no room for it."""
        if self._room > 0:
            self._room -= 1
            return False
        items, nbytes = self._load(queues)
        self._room = 0 if self._max_bytes else self._max_items - items - 1
        full = items >= self._max_items or (self._max_bytes is not None and nbytes >= self._max_bytes)
        return full and any(owner is not leader for owner in owners)

    def reserve(self, most: int) -> int:
        """Set room aside for up to `most` items that `blocks` will not be asked about, and return for how many."""
        reserved = max(0, min(most, self._room))
        self._room -= reserved
        return reserved

    def far_exceeded(self, queues: Collection[Queue]) -> bool:
        """Whether reading ahead, which cannot stop halfway through an item, has gone as far as memory should allow."""
        items, nbytes = self._load(queues)
        if self._max_bytes and nbytes >= self._max_bytes + max(_SPARE_BUFFERS * self._max_bytes, _SPARE_BYTES):
            return True
        return items >= self._max_items + max(_SPARE_BUFFERS * self._max_items, _SPARE_ITEMS)

    def error(self, leader: Queue, queues: Collection[Queue]) -> BufferError:
        items, nbytes = self._load(queues)
        last = max(list(queues), key=lambda queue: len(queue.waiting))
        held = f"{items:,} item{'s' * (items != 1)}" + (f" ({nbytes:,} bytes)" if self._max_bytes else "")
        if self._junction.broadcasts:
            what = f"branch {leader.branch} is {held} ahead of branch {last.branch}"
        else:
            what = (
                f"branch {leader.branch} has read past {held}, {len(last.waiting):,} of them for branch {last.branch}"
            )
        return BufferError(
            f"{self._junction.label} is full: {what}.\n"
            "Read the branches together, or raise buffer_size (None removes the limit)."
        )
