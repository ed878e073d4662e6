"""Which item of a junction's input each output of a branch is."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from feedline.core.lineage import NOWHERE, Lineage, Order
from feedline.core.origins import MadeOf
from feedline.core.stream import Stream

SHARED_REACH = 1_000_000
"""The furthest back that the log of a junction's input is kept. A class of a `demux` may never come again."""


class WholeBranch(Lineage):
    """For a branch that gets every item, so that output `k` is input `k`."""

    logs = True
    input = NOWHERE

    def __init__(self, next_input: Callable[[], int]) -> None:
        super().__init__()
        self.count = next_input

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        return self.input.made_of(outputs)

    def needs(self, source: Lineage) -> int:
        return self.wanted()


class PartialBranch(Order):
    """For a branch that gets some of the items, and logs which."""

    def __init__(self, next_input: Callable[[], int]) -> None:
        super().__init__(None, next_input)
        self.count = self._logged  # A branch that is iterated apart has no stream to count for it.

    def _logged(self) -> int:
        first, entries = self._log
        return first + len(entries)


BranchLineage: TypeAlias = WholeBranch | PartialBranch
"""It is made before the junction's input is settled, and `follow_input` ties the two together."""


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
