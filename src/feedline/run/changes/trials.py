"""Opening a part of a plan while a state is loaded, to see what it gives. Nothing of such a reading is kept."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from feedline.core.context import Context
from feedline.core.journals import Journals
from feedline.core.run_state import Resources, RunState
from feedline.core.stage import Share, Stage, walk
from feedline.core.stream import Stream


class Site(NamedTuple):
    """What a stage's context would say of it."""

    lane: int
    share: Share
    passes: tuple[int, ...]


class Trials:
    def __init__(self, seed: int, epoch: int, lanes: int, journals: Journals) -> None:
        self._seed, self.epoch, self.lanes, self.journals = seed, epoch, lanes, journals
        self.resources = Resources()

    def top_of(self, lane: int) -> Site:
        return Site(lane, Share(lane, self.lanes), (self.epoch,))

    @contextmanager
    def opened(
        self,
        stage: Stage,
        site: Site,
        position: Any,
        observer: Callable[[Stream], None] | None = None,
        *,
        restore: bool = True,
    ) -> Iterator[Stream]:
        """All that the block reads counts as a replay, so a mix has its old weights and filters are checked."""
        journals = {site.lane: copy.deepcopy(self.journals.get(site.lane, {}))}
        run = RunState(self._seed, self.epoch, self.resources, journals=journals, observer=observer)
        run.shared["strict replay"] = True  # Asks for checks that a function which draws at random would fail.
        ctx = Context(run, stage, *site, self.lanes)
        try:
            restores = ctx.postpone_restores()
            stream = ctx.open(stage, position)
            with run.replay.under_way():
                for each in restores if restore else ():
                    each()
                yield stream
        finally:
            ctx.close()


def can_read_twice(stage: Stage) -> bool:
    """Whether a trial would leave the data for the run itself. It would use a bare iterator up."""
    return not any(isinstance(getattr(each, "data", None), Iterator) for each in walk(stage))
