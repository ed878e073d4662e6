"""`Loader.origins`: from the live run's logs if they can tell, and otherwise from a second run that replays it."""

from __future__ import annotations

import warnings
from dataclasses import replace
from operator import attrgetter

from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.origins import UNKNOWN, MadeOf, Origin, origins_in
from feedline.core.run_state import RunState
from feedline.core.stage import Stage, Trait, rewrite
from feedline.run.compile import compile_plan
from feedline.run.driver import Driver
from feedline.run.lanes.equal_steps import EqualSteps
from feedline.run.lanes.padding import Padding
from feedline.run.lanes.round_robin import ABSENT, LaneRoundRobin
from feedline.run.origins.observer import OriginObserver
from feedline.stages.shuffle import Shuffle
from feedline.workers.global_seeds import preserved_globals

_MOST_FOLLOWED = 64
"""A replay that is no more items behind than this catches up. Otherwise a new one is restored."""

_MAPS = Trait.TRANSPARENT | Trait.ITEMWISE
_PREFETCHES = _MAPS | Trait.BACKGROUND
_EXACT = attrgetter("exact")
_END = object()


class OriginFinder:
    """A replay stays open until the live pass ends, so that asking at every step costs one restore in all."""

    def __init__(self, plan: Stage) -> None:
        self._plan = plan
        self._replay: _Replay | None = None

    def of_last_item(self, driver: Driver | None) -> list[Origin]:
        if driver is None or not driver.moved:
            raise FeedlineError(
                "origins() describes the item that was last handed over, and this pass has given none yet.\n"
                "Read an item, or advance(1), first."
            )
        found = origins_in(*driver.lineage.made_of([driver.count - 1]))
        if all(map(_EXACT, found)):
            return found
        if driver.run.marks_every_item:
            return found  # An input cannot repeat itself, so a replay would take items from the live run.
        try:
            with preserved_globals():
                return self._replayed(driver)
        except FeedlineError as error:
            self._close()
            why = str(error).partition("\n")[0]
            warnings.warn(f"Some origins are not known, since the pipe could not be read again. {why}", stacklevel=3)
            return found
        except BaseException:
            self._close()
            raise
        finally:
            if driver.closed:
                self._close()

    def _replayed(self, driver: Driver) -> list[Origin]:
        replay = self._replay
        # A replay knows the skips that were in the journal when it began. It must not meet others, and judge them anew.
        if replay is None or replay.skips != driver.run.skips or driver.count - replay.count > _MOST_FOLLOWED:
            self._close()
            replay = self._replay = _Replay(self._plan, driver)
            if self._on_end not in driver.on_end:
                driver.on_end.append(self._on_end)
        return replay.origins(driver.count - 1)

    def _on_end(self, driver: Driver) -> None:
        self._close()

    def _close(self) -> None:
        replay, self._replay = self._replay, None
        if replay is not None:
            replay.close()


def _without_last_maps(stage: Stage) -> Stage:
    """Leave out the maps whose results no later stage looks at, such as decoding, and the agreement between ranks."""
    if _MAPS in stage.traits or isinstance(stage, EqualSteps):
        return _without_last_maps(*stage.inputs)
    by_number = isinstance(stage, Shuffle) and stage.buffer.max_bytes is None and stage.checkpoint == "positions"
    if by_number or Trait.SKIPS_BY_INDEX in stage.traits or isinstance(stage, LaneRoundRobin):
        return stage.over(*map(_without_last_maps, stage.inputs))
    return stage


class _QuietRun(RunState):
    def count_skip(self, message: str) -> None:
        """The live run has counted and logged it."""


class _Replay:
    """The pass again from just before its last item, in this process and with no other rank taking part."""

    def __init__(self, plan: Stage, live: Driver) -> None:
        plan = rewrite(plan, lambda stage: stage.inputs[0] if _PREFETCHES in stage.traits else stage)
        compiled = compile_plan(plan, live.compiled.layout)
        root = _without_last_maps(compiled.root)
        self.skips = live.run.skips
        run = _QuietRun(live.run.seed, live.run.epoch, timeout=live.run.timeout, observer=OriginObserver())
        self._driver = Driver(replace(compiled, root=root), live.state_before_last(), run)
        self._driver.close_pools_at_end()
        for lane, journals in list(live.run.journals.items()):
            run.journals[lane] = {name: entries[:] for name, entries in list(journals.items())}
        self._padding: Padding | None = None
        if isinstance(root, LaneRoundRobin):
            ctx = Context(run, root)
            self._padding = Padding(ctx, root)
            self._driver.on_end.insert(0, lambda _: ctx.close())
        self._found: MadeOf = UNKNOWN

    @property
    def count(self) -> int:
        return self._driver.count

    def origins(self, output: int) -> list[Origin]:
        if output >= self.count:
            stream = self._driver.open()
            stream.skip(output - stream.count())
            item = next(stream.items, _END)
            if stream.count() != output + 1:
                raise stream.ctx.diverged("it ended before the item that was asked about")
            self._driver.count, lineage = output + 1, stream.lineage
            if item is ABSENT and self._padding is not None:
                self._padding.fill(stream.position())
                lineage = self._padding.last.lineage
            (self._found,) = lineage.made_of([lineage.count() - 1])
        return origins_in(self._found)

    def close(self) -> None:
        self._driver.release()
