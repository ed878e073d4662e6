"""Which item of a junction's input each output of a branch is."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence

from feedline.core.lineage import Lineage, Order
from feedline.core.stream import Stream

SHARED_REACH = 1_000_000
"""The furthest back that the log of a junction's input is kept. A class of a `demux` may never come again."""


class BranchLineage(Order):
    """It is made before the junction's input is settled, and `follow_input` ties the two together."""

    def __init__(self, next_input: Callable[[], int]) -> None:
        super().__init__(None, next_input)
        self.count = self._logged  # A branch that is iterated apart has no stream to count for it.

    def _logged(self) -> int:
        first, entries = self._log
        return first + len(entries)


class _Branches(Lineage):
    """The one consumer of a junction's input, which needs what any of the open branches needs."""

    def __init__(self, branches: Callable[[], Iterable[BranchLineage]]) -> None:
        super().__init__()
        self._branches = branches

    def needs(self, source: Lineage) -> int:
        needed = min((branch.needs(source) for branch in self._branches()), default=sys.maxsize)
        return max(needed, source.count() - SHARED_REACH)


def follow_input(stream: Stream, branches: Callable[[], Sequence[BranchLineage]]) -> None:
    source = _Branches(branches).reads(stream)
    for branch in branches():
        branch.input = source
