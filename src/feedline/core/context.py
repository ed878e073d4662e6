"""What a stage is given when it opens.

Most stages need three things of it: `open` for their inputs, `key` for random numbers, and `on_close`. A stage that
reads items again after a checkpoint adds `on_restore` and `diverged`, and one that blocks adds `on_interrupt`. The
journal is for the few that make a choice which cannot be worked out again, such as skipping an error.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sized
from contextlib import ExitStack
from typing import Any, NamedTuple

from feedline.core import seeds
from feedline.core.errors import FeedlineError, StateError
from feedline.core.input_checks import InputCheck, hides_input, needs_check, noting
from feedline.core.journals import Entry, journal_name, since_upstream, skipping_nodes
from feedline.core.marks import Since
from feedline.core.remainder import Remainder, leaves_out
from feedline.core.run_state import Resources, RunState
from feedline.core.stage import WHOLE, Share, Stage, Trait, transparent
from feedline.core.stream import Cursor, Following, Stream
from feedline.core.traces import astray

__all__ = ["Context", "Resources", "RunState"]


class OpenGroup:
    """The stages that open at one moment: the whole plan at first, and then the input of a `cycle` for each later pass.

    The branches of a fork can share one reading of its input only if they are in one group.
    """

    def __init__(self, root: Stage, readings: tuple[str, ...] = (), outer: OpenGroup | None = None):
        self.root, self.readings, self.outer = root, readings, outer
        """The plan or input that was opened, the `readings` of its context, and the group of the stage that did it."""
        self.shared: dict[Hashable, Any] = {}


class Journal(NamedTuple):
    """One stage's list of JSON lists, which is saved as it stands when the state is read.

    A mark may be older than the state that it is part of. The journal holds what happened since and cannot be worked
    out again. Its entries start with `passes`; a mark with `since` lets the older ones be dropped.
    """

    run: RunState
    lane: int
    name: str
    passes: tuple[int, ...]

    @property
    def entries(self) -> list[Entry]:
        return self.run.journals.setdefault(self.lane, {}).setdefault(self.name, [])

    def record(self, entry: Entry) -> None:
        self.run.record(self.lane, self.name, entry)

    def since(self, at: int) -> Since:
        return Since((self.lane, self.name), [*self.passes, at])


class Context:
    """One stage's view of a run. It opens the stage's inputs, and closes them with the stage."""

    def __init__(
        self,
        run: RunState,
        stage: Stage,
        lane: int = 0,
        share: Share = WHOLE,
        passes: tuple[int, ...] | None = None,
        lanes: int = 1,
    ) -> None:
        self.run = run
        self.stage = stage
        self.lane = lane
        """The lane that this stage works for, before the split too."""
        self.share = share
        """The part of the data that this stage sees."""
        self.lanes = max(lanes, share.lanes)
        """The number of lanes in the run, before the split too."""
        self.passes = (run.epoch,) if passes is None else passes
        """The epoch, then the count of each enclosing `cycle`."""
        self.readings: tuple[str, ...] = ()
        """The nodes through which this is a further reading of a stage that the plan uses more than once."""
        self.fork_reading: tuple[str, ...] = ()
        """Which reading of a fork's input this belongs to, where a plan has several."""
        self.start = 0
        """How many outputs the stage had given at the mark that it opens at."""
        self.holding: list[Sized] = []
        """The stage's buffers, for `profile` to show."""
        self.parent: Context | None = None
        """The context of the stage that reads this one."""
        self.group = OpenGroup(stage)
        self._restores: list[Callable[[], object]] | None = None
        self._interrupts: list[Callable[[], object]] = []
        self._closers: list[Callable[[], object]] = []
        self._inputs: dict[Context, Stream] = {}
        self._hides_input = hides_input(stage)
        self._checks: list[InputCheck] = []
        self._owned = True

    def open(
        self,
        stage: Stage,
        position: Any = None,
        *,
        share: Share | None = None,
        lane: int | None = None,
        passes: tuple[int, ...] | None = None,
        owned: bool = True,
    ) -> Stream:
        """Open an input at its start, or at a saved position. With `owned=False` the caller has to close it."""
        child = Context(
            self.run,
            Remainder(stage, made_at=stage.made_at) if leaves_out(position) else stage,
            self.lane if lane is None else lane,
            self.share if share is None else share,
            self.passes if passes is None else passes,
            self.lanes,
        )
        child.parent, child._owned = self, owned
        child.readings, child.fork_reading = self.readings, self.fork_reading
        again = passes is not None and passes[-1] > 0
        child.group = OpenGroup(stage, (*self.fork_reading, *self.readings), self.group) if again else self.group
        # Restores wait until the whole plan is open, so that a shared input knows all its readers before it is read.
        child._restores = restores = [] if self._restores is None else self._restores
        try:
            stream = child._open(position)
        except BaseException:
            child.close()
            raise
        finally:
            child._restores = None
        self._inputs[child] = stream
        if self._hides_input and needs_check(self, stage):
            self._checks.append(check := InputCheck(self, stage, stream))
            child.on_close(lambda: self._closed(check))
        if self._restores is None:
            for restore in restores:
                restore()
        return stream

    def _closed(self, check: InputCheck) -> None:
        check.note()
        self._checks.remove(check)

    @property
    def streams(self) -> list[Stream]:
        """The stage's inputs that are open."""
        return list(self._inputs.values())

    def postpone_restores(self) -> list[Callable[[], object]]:
        """Make `open` gather its restores in the list returned, for the caller to run or to drop."""
        self._restores = []
        return self._restores

    def _open(self, position: Any) -> Stream:
        stage = self.stage
        if position is None:
            stream = self._stream(stage.open(self, None))
        else:
            try:
                count, skip = int(position["count"]), int(position["skip"])
                mark, skip = (position, 0) if transparent(stage) else (position["mark"], skip)
                self.start = count - skip
                stream = self._stream(stage.open(self, mark))
            except (LookupError, TypeError, ValueError) as error:
                problem = f"lacks the key {error}" if isinstance(error, KeyError) else f"is damaged ({error})"
                raise StateError(
                    f"The saved position of {stage.label} {problem}.\nLoad the state whole, as state_dict() gave it."
                ) from error
            if skip:
                self.on_restore(lambda: self._pass_over(stream, skip, position.get("trace")))
        if self.run.observer is not None:
            self.run.observer(stream)
        return stream

    def _stream(self, cursor: Cursor) -> Stream:
        stream = Stream(self, cursor, self.start)
        if self._hides_input and any(needs_check(self, source) for source in self.stage.inputs):
            stream.items = noting(stream.items, self._checks)
        if cursor.mark is None and not isinstance(cursor, Following):
            # Another branch of a fork may have a mark that is further on in the same journals.
            stream.start_mark = since_upstream(self.lane, skipping_nodes(self.stage), self.passes)
        return stream

    def _pass_over(self, stream: Stream, n: int, expected: list[int | str] | None) -> None:
        if (done := stream.skip(n)) < n:
            raise self.diverged(f"it ended {n - done:,} items before the saved position")
        if expected is not None and (how := astray(stream.trace(), expected)):
            raise self.diverged(f"its replay {how}")

    def diverged(self, how: str) -> FeedlineError:
        """The error for a replay that did not repeat what was read before the checkpoint."""
        return StateError(
            f"{self.stage.label} cannot be restored: {how}.\n"
            "Resuming reads some items again, so the data and the stages before this one must repeat themselves. "
            "Put changed files back, and draw random numbers through random_map or seed_globals=True. "
            'For an input that cannot repeat, use shuffle(checkpoint="items"). '
            "If you have changed a filter or a map on purpose, pass allow_changes=True to load_state_dict."
        )

    def on_restore(self, restore: Callable[[], object]) -> None:
        """Call `restore` before the first item is asked for, after the inputs' own. Only for use in `Stage.open`."""
        assert self._restores is not None, "on_restore is for use while the stage opens"
        self._restores.append(restore)

    def on_interrupt(self, interrupt: Callable[[], object]) -> None:
        """Call `interrupt`, from any thread, when the run is closing. It must end the stage's blocking waits."""
        self._interrupts.append(interrupt)

    def on_close(self, close: Callable[[], object]) -> None:
        """Call `close` when the stage closes, before its inputs do."""
        self._closers.append(close)

    def interrupt(self) -> None:
        for interrupt in list(self._interrupts):
            interrupt()
        for child in list(self._inputs):
            child.interrupt()

    def close(self) -> None:
        if self.parent is not None:
            self.parent._inputs.pop(self, None)
        closers, self._closers, self._interrupts = self._closers, [], []
        with ExitStack() as stack:
            for child, stream in list(self._inputs.items()):
                if child._owned:
                    stack.callback(stream.close)
            for close in closers:
                stack.callback(close)

    def key(self, node: str | None = None, *, seed: int | None = None, whole: bool = False) -> int:
        """The key of a stage's random numbers in this pass and lane. With `whole`, all lanes get the same.

        A stage's own `seed` replaces the run's seed and the node, so that stages with equal seeds draw alike.
        """
        source = (self.run.seed, node or self.stage.node) if seed is None else (seed, "")
        return seeds.key(*source, self.passes, WHOLE if whole else self.share)

    @property
    def journal(self) -> Journal:
        lane = () if self.share == WHOLE else (f"lane {self.share.lane}",)
        # Each reading meets errors of its own, but a mix's journal of weights holds for all of them.
        fork = self.fork_reading if self.fork_reading and Trait.SKIPS_ERRORS in self.stage.traits else ()
        return Journal(self.run, self.lane, journal_name(self.stage.node, *fork, *self.readings, *lane), self.passes)
