"""Iterating some of a junction's branches bare: their iterators share one pass, which is kept outside the plan."""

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

from feedline.core.context import Context, RunState
from feedline.core.errors import StateError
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

T = TypeVar("T")

_END = object()


def run_bare(plan: Stage) -> Run[Any]:
    with ExitStack() as stack:
        if (tapped := _tap(plan, stack)) is plan:
            return run_alone(plan)
        compiled = compile_plan(tapped, ALONE)
        driver = Driver(compiled, states.at_start(compiled, "[]", 0, 0, 0), RunState())
        taps = stack.pop_all()
    driver.on_end += [lambda ended: ended.run.resources.close(), lambda _: taps.close()]
    return _SharedRun(driver)


class _SharedRun(Run[T]):
    def state_dict(self) -> NoReturn:
        raise StateError(
            "This iterator shares its pass with other branches of a fork, demux or unzip, so it has no state to save.\n"
            "Join the branches in one pipe, or give the branch to a Loader."
        )


def _reopens(stage: Stage) -> bool:
    return Trait.REOPENS in stage.traits


def _tap(plan: Stage, stack: ExitStack) -> Stage:
    """The plan with taps for the branches whose siblings are not all in it. `stack` gets what gives them back."""
    uses = Counter([plan])
    used: dict[Stage, list[Branch]] = {}
    taps: dict[Stage, _SharedPass] = {}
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
                stack.callback(shared.lend(stage, [branch.index for branch in branches]))
                taps |= dict.fromkeys(branches, shared)
                continue
        for source in stage.inputs:
            uses[source] += 1 if isinstance(stage, Junction) else uses[stage]
    if not taps:
        return plan
    done: dict[Stage, Stage] = {}
    for stage in walk(plan):
        if isinstance(stage, Branch) and stage in taps:
            done[stage] = _TappedBranch(stage.source, stage.index, taps[stage], made_at=stage.made_at)
        else:
            done[stage] = stage if _reopens(stage) else stage.over(*(done[source] for source in stage.inputs))
    return done[plan]


class _Attempt:
    """One pass, from a start or a restart."""

    def __init__(self, junction: Junction) -> None:
        with ExitStack() as stack:
            source, run = compile_plan(_tap(junction.source, stack), ALONE).root, RunState()
            stack.callback(run.resources.close)
            junction = replace(junction, source=source)
            self.fork_buffer = ForkBuffer(junction, partial(Context, run, junction), stack.pop_all().close)
        # The fork buffer does not refer to the user's plan, so the pass ends when the branches are dropped.
        weakref.finalize(self, self.fork_buffer.close)
        self.readers = {branch: self.fork_buffer.join(branch, None) for branch in junction.branches}
        self.locks = {branch: threading.Lock() for branch in junction.branches}
        self.read: set[int] = set()
        self.left: dict[int, bool] = {}
        """For the branches that no iterator can go on with, whether they had come to their end."""
        self.fork_buffer.start()

    def unfinished(self) -> list[int]:
        return [at for at, reader in self.readers.items() if not self.left.get(at, self.fork_buffer.exhausted(reader))]


class _SharedPass:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._attempt: _Attempt | None = None
        self._iterators: Counter[int] = Counter()

    def lend(self, junction: Junction, branches: list[int]) -> Callable[[], None]:
        """Get ready for a new iterator over `branches`. It calls the function returned when it ends or is dropped."""
        with self._lock:
            earlier = self._attempt
            if earlier is None or earlier.read.intersection(branches):
                if earlier is not None and (unfinished := earlier.unfinished()):
                    warnings.warn(
                        f"Some child DataPipes are not exhausted: iterating a branch of {junction.label} again "
                        f"restarts all its branches, and {unfinished} had items left.",
                        stacklevel=5,
                    )
                self._attempt = _Attempt(junction)
                if earlier is not None:
                    earlier.fork_buffer.close()
            self._iterators.update(branches)
        return partial(self._give_back, branches)

    def _give_back(self, branches: list[int]) -> None:
        with self._lock:
            self._iterators.subtract(branches)
            attempt = self._attempt
            assert attempt is not None
            for branch in attempt.read.intersection(branches).difference(attempt.left):
                # The next iterator over this branch will restart the pass, so nothing need be kept for it.
                if not self._iterators[branch]:
                    attempt.left[branch] = attempt.fork_buffer.exhausted(attempt.readers[branch])
                    attempt.fork_buffer.leave(attempt.readers[branch])

    def take(self, branch: int) -> tuple[Any, Trace]:
        while True:
            with self._lock:
                attempt = self._attempt
                assert attempt is not None
                attempt.read.add(branch)
            reader = attempt.readers[branch]
            try:
                with attempt.locks[branch]:
                    return next(attempt.fork_buffer.items(reader), _END), reader.trace()
            except Exception:
                if attempt is self._attempt:
                    raise


@dataclass(frozen=True, eq=False, repr=False)
class _TappedBranch(Branch):
    """Keeps its input until the nodes have their names, so that later stages draw as they do in a loader."""

    shared: _SharedPass

    def lowered(self) -> Stage:
        return _Tap(self.shared, self.index, self.length(WHOLE), made_at=self.made_at)


@dataclass(frozen=True, eq=False, repr=False)
class _Tap(Stage):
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
        trace: Trace = (-1, None)

        def items() -> Iterator[Any]:
            nonlocal trace
            while True:
                item, trace = self.shared.take(self.index)
                if item is _END:
                    return
                yield item

        return Cursor(items(), trace=lambda: trace)
