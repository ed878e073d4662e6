"""The items that wait for each branch of a junction."""

from __future__ import annotations

from collections import deque
from typing import Any, Final, TypeAlias

from feedline.core.marks import Position
from feedline.core.traces import Trace
from feedline.stages.branching.lineage import BranchLineage, PartialBranch, WholeBranch

Entry: TypeAlias = tuple[int, Trace, Position, int, Any]
"""One item of the input. It is a plain tuple, since a named one would cost more than the rest of a fork does."""

INDEX: Final = 0
TRACE: Final = 1
ANCHOR: Final = 2
"""A position of the input at or before the item. Taking one for every item would be slow, so neighbours share it."""
SIZE: Final = 3
"""In bytes, if the buffer has a limit in bytes, and else 0."""
ITEM: Final = 4


class Queue:
    """What waits for one branch. One thread puts and another takes, so each has a count of bytes of its own."""

    __slots__ = ("branch", "bytes_put", "bytes_taken", "waiting")

    def __init__(self, branch: int) -> None:
        self.branch = branch
        self.waiting: deque[Entry] = deque()
        self.bytes_put = self.bytes_taken = 0

    def put(self, entry: Entry) -> None:
        self.waiting.append(entry)
        self.bytes_put += entry[SIZE]

    def drop_first(self) -> None:
        self.bytes_taken += self.waiting.popleft()[SIZE]


class BranchQueue(Queue):
    """The queue of a branch that is open."""

    __slots__ = ("last", "lineage", "start", "stopped")

    def __init__(self, branch: int, start: int, *, gets_all: bool) -> None:
        super().__init__(branch)
        self.start = start
        """The index of the first item that it wants. After a restore, earlier ones are read for other branches."""
        self.last: Entry | None = None
        """The entry that it took last."""
        self.stopped = False
        kind = WholeBranch if gets_all else PartialBranch
        self.lineage: BranchLineage = kind(lambda: start if self.last is None else self.last[INDEX] + 1)

    def trace(self) -> Trace:
        return (-1, None, None) if self.last is None else self.last[TRACE]
