"""The origins of a hosted lane's items, whose logs are in the host.

A host sends none until the trainer asks. The first question is a request of its own. For as long as questions keep
coming, each reply then brings the origins of its items along, so that asking at every step waits for nothing.
"""

from __future__ import annotations

import gc
import io
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

from feedline.core.lineage import Lineage, OneOutput
from feedline.core.origins import UNKNOWN, MadeOf
from feedline.core.stage import Stage, walk
from feedline.core.stream import Stream
from feedline.run.hosting.messages import PackedOrigins

_REPLIES_AFTER_QUESTION = 8


def _stage_at(index: int) -> Stage:
    """Stands in a pickle for a stage of the hosted plan. `_Unpickler` looks that up in the trainer's own copy."""
    raise NotImplementedError


class _Pickler(pickle.Pickler):
    """Records refer to the stage that reads them, which is not sent back with its data and functions."""

    stages: list[Stage]

    def reducer_override(self, value: Any) -> Any:
        return (_stage_at, (self.stages.index(value),)) if isinstance(value, Stage) else NotImplemented


class _Unpickler(pickle.Unpickler):
    stages: list[Stage]

    def find_class(self, module: str, name: str) -> Any:
        is_stage = (module, name) == (__name__, _stage_at.__name__)
        return self.stages.__getitem__ if is_stage else super().find_class(module, name)


def pack_origins(plan: Stage, lineage: Lineage, items: range) -> PackedOrigins:
    pickler = _Pickler(file := io.BytesIO(), protocol=5)
    pickler.stages = list(walk(plan))
    # All of these small objects are gone again at once, and would set off collections that go through the buffers.
    collecting = gc.isenabled()
    gc.disable()
    try:
        pickler.dump(lineage.made_of(items))
        pickler.clear_memo()
    finally:
        if collecting:
            gc.enable()
    return PackedOrigins(items, file.getvalue())


class _Received:
    def __init__(self, packed: PackedOrigins, stages: list[Stage]) -> None:
        self.items, self._pickled, self._stages = packed.items, packed.pickled, stages

    @cached_property
    def made_of(self) -> list[MadeOf]:
        unpickler = _Unpickler(io.BytesIO(self._pickled))
        unpickler.stages = self._stages
        found: list[MadeOf] = unpickler.load()
        return found


class HostedLineage(Lineage):
    """`plan` is the one that the hosts were sent."""

    logs = True

    def __init__(self, plan: Stage) -> None:
        super().__init__()
        self._stages = list(walk(plan))
        self._received: deque[_Received] = deque()
        self._here: Lineage | None = None
        self._replies_left = 0
        self.ask_host: Callable[[int], PackedOrigins | None] = lambda start: None
        """Gives the origins of the items from `start` on, if the host can."""

    @property
    def in_demand(self) -> bool:
        """Whether replies should bring origins along."""
        return self._replies_left > 0

    def runs_here(self, stream: Stream) -> None:
        """The lane has been opened in the trainer's process. Those logs answer for what it gives there."""
        self._here = self.reads(stream)

    def needs(self, source: Lineage) -> int:
        return self.wanted()

    def receive(self, packed: PackedOrigins | None) -> None:
        """Call it for each reply."""
        self._replies_left -= 1
        if received := self._received:
            wanted = self.wanted()
            while received and received[0].items.stop <= wanted:
                received.popleft()
        if packed is not None:
            received.append(_Received(packed, self._stages))

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        self._replies_left = _REPLIES_AFTER_QUESTION
        found = [*map(self._at_hand, outputs)]
        if None in found and (packed := self.ask_host(min(self.wanted(), *outputs))) is not None:
            self._received.append(_Received(packed, self._stages))
            found = [*map(self._at_hand, outputs)]
        return [UNKNOWN if item is None else item for item in found]

    def _at_hand(self, output: int) -> MadeOf | None:
        for received in list(self._received):
            if output in received.items:
                return received.made_of[output - received.items.start]
        return self._here.made_of([output])[0] if self._here is not None and output < self._here.count() else None

    def last_item(self) -> OneOutput:
        """For the trace of the last output. A trace from the host has lost the log that its number refers to."""
        return OneOutput(self, self.count() - 1)
