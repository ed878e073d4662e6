"""Iterating the branches of a fork apart, with no loader, as in `list(even), list(odd)`.

Each `iter()` runs a plan of its own that holds only some of the branches, and yet all have to share one reading of the
input. So that reading, a `_SharedPass`, is kept on the junction, and in each plan the branches are replaced by sources
that take their items from it. Iterating a branch for a second time starts a new reading for all of them.
"""

from __future__ import annotations

import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn, TypeVar

from feedline.core.context import Context
from feedline.core.errors import StateError
from feedline.core.lineage import Picks
from feedline.core.run_state import RunState
from feedline.core.stage import WHOLE, Length, Share, Stage, Trait, walk
from feedline.core.stream import Cursor
from feedline.core.traces import Trace
from feedline.run import state as states
from feedline.run.alone import run_alone
from feedline.run.compile import compile_plan
from feedline.run.driver import Driver, Run
from feedline.run.lanes import ALONE
from feedline.stages.branching.branches import Branch
from feedline.stages.branching.fork_buffer import ForkBuffer
from feedline.stages.branching.junction import Junction
from feedline.stages.branching.queues import BranchQueue

T = TypeVar("T")

_END = object()


def run_bare(plan: Stage) -> Run[Any]:
    """What `iter(pipe)` gives."""
    with ExitStack() as stack:
        if (shared := _with_shared_passes(plan, stack)) is plan:
            return run_alone(plan)
        compiled = compile_plan(shared, ALONE)
        driver = Driver(compiled, states.at_start(compiled, "[]", 0, 0, 0), RunState())
        releases = stack.pop_all()
    driver.close_pools_at_end()
    driver.on_end.append(lambda _: releases.close())
    return _SharedRun(driver)


class _SharedRun(Run[T]):
    def state_dict(self) -> NoReturn:
        raise StateError(
            "This iterator shares its pass with other branches of a fork, demux or unzip, so it has no state to save.\n"
            "Join the branches in one pipe, or give the branch to a Loader."
        )


def _reopens(stage: Stage) -> bool:
    return Trait.REOPENS in stage.traits


def _with_shared_passes(plan: Stage, stack: ExitStack) -> Stage:
    """The plan with a `_SharedBranch` for each branch whose siblings are not all in it. `stack` gets their release.

    Branches under a `cycle` are left alone, since each of its passes needs a reading of its own.
    """
    uses = Counter([plan])
    used: dict[Stage, list[Branch]] = {}
    passes: dict[Stage, _SharedPass] = {}
    for stage in reversed(list(walk(plan))):
        if not uses[stage] or _reopens(stage):
            continue
        if isinstance(stage, Branch):
            used.setdefault(stage.source, []).append(stage)
        if isinstance(stage, Junction):
            branches = used[stage]
            # A branch that is read twice over needs each item twice, which a shared pass cannot give.
            if uses[stage] == len({branch.index for branch in branches}) < len(stage.branches):
                shared: _SharedPass = stage.outside.setdefault("pass", _SharedPass())
                stack.callback(shared.acquire(stage, [branch.index for branch in branches]))
                passes |= dict.fromkeys(branches, shared)
                continue
        for source in stage.inputs:
            uses[source] += 1 if isinstance(stage, Junction) else uses[stage]
    if not passes:
        return plan
    done: dict[Stage, Stage] = {}
    for stage in walk(plan):
        if isinstance(stage, Branch) and stage in passes:
            done[stage] = _SharedBranch(stage.source, stage.index, passes[stage], made_at=stage.made_at)
        else:
            done[stage] = stage if _reopens(stage) else stage.over(*(done[source] for source in stage.inputs))
    return done[plan]


class _Reading:
    """One reading of the junction's input. It takes all the branches as open from the start."""

    def __init__(self, junction: Junction) -> None:
        with ExitStack() as stack:
            source, run = compile_plan(_with_shared_passes(junction.source, stack), ALONE).root, RunState()
            stack.callback(run.resources.close)
            junction = replace(junction, source=source)
            self.fork_buffer = ForkBuffer(junction, partial(Context, run, junction), stack.pop_all().close)
        # The fork buffer does not refer to the user's plan, so the pass ends when the branches are dropped.
        weakref.finalize(self, self.fork_buffer.close)
        self.readers = {branch: self.fork_buffer.join(branch, None) for branch in junction.branches}
        self.locks = {branch: threading.Lock() for branch in junction.branches}
        self.read: set[int] = set()
        """The branches that an item has been asked of."""
        self.left: dict[int, bool] = {}
        """For the branches that no iterator can go on with, whether they had come to their end."""
        self.fork_buffer.start()

    def unfinished(self) -> list[int]:
        return [at for at, reader in self.readers.items() if not self.left.get(at, self.fork_buffer.exhausted(reader))]


class _SharedPass:
    """The current reading of one junction, and the iterators that use it. They may be on different threads."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._reading: _Reading | None = None
        self._iterators: Counter[int] = Counter()

    def acquire(self, junction: Junction, branches: list[int]) -> Callable[[], None]:
        """Get ready for a new iterator over `branches`. It calls the function returned when it ends or is dropped."""
        with self._lock:
            earlier = self._reading
            if earlier is None or earlier.read.intersection(branches):
                if earlier is not None and (unfinished := earlier.unfinished()):
                    warnings.warn(
                        f"Some child DataPipes are not exhausted: iterating a branch of {junction.label} again "
                        f"restarts all its branches, and {unfinished} had items left.",
                        stacklevel=5,
                    )
                self._reading = _Reading(junction)
                if earlier is not None:
                    earlier.fork_buffer.close()
            self._iterators.update(branches)
        return partial(self._release, branches)

    def _release(self, branches: list[int]) -> None:
        with self._lock:
            self._iterators.subtract(branches)
            reading = self._reading
            assert reading is not None
            for branch in reading.read.intersection(branches).difference(reading.left):
                # The next iterator over this branch will restart the pass, so nothing need be kept for it.
                if not self._iterators[branch]:
                    reading.left[branch] = reading.fork_buffer.exhausted(reading.readers[branch])
                    reading.fork_buffer.leave(reading.readers[branch])

    def take(self, branch: int) -> tuple[Any, BranchQueue]:
        """A branch's next item, or `_END`, and its queue. A read that a restart breaks off goes on in the new one."""
        while True:
            with self._lock:
                reading = self._reading
                assert reading is not None
                reading.read.add(branch)
            reader = reading.readers[branch]
            try:
                with reading.locks[branch]:
                    return next(reading.fork_buffer.items(reader), _END), reader
            except Exception:
                if reading is self._reading:
                    raise


@dataclass(frozen=True, eq=False, repr=False)
class _SharedBranch(Branch):
    """Becomes a `_FromSharedPass` only after the nodes are named, so that later stages draw as they do in a loader."""

    shared: _SharedPass

    def lowered(self) -> Stage:
        return _FromSharedPass(self.shared, self.index, self.length(WHOLE), made_at=self.made_at)


@dataclass(frozen=True, eq=False, repr=False)
class _FromSharedPass(Stage):
    shared: _SharedPass
    index: int
    count: Length

    name = "branch"

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS

    def length(self, share: Share) -> Length:
        return self.count

    def open(self, ctx: Context, mark: Any) -> Cursor:
        trace: Trace = (-1, None, None)
        picks = Picks()

        def items() -> Iterator[Any]:
            nonlocal trace
            while True:
                item, reader = self.shared.take(self.index)
                trace = reader.trace()
                if item is _END:
                    return
                reader.lineage.consumer = picks
                picks.add((reader.lineage, reader.lineage.count() - 1, 0, None))
                yield item

        return Cursor(items(), trace=lambda: trace, lineage=picks)
