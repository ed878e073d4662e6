"""What a stage is given when it opens."""

from __future__ import annotations

from collections.abc import Callable, Sized
from contextlib import ExitStack
from typing import Any, TypeVar

from feedline.core import seeds
from feedline.core.errors import FeedlineError, StateError
from feedline.core.marks import Since
from feedline.core.run_state import Resources, RunState
from feedline.core.stage import WHOLE, Share, Stage, transparent
from feedline.core.stream import Stream

__all__ = ["Context", "Resources", "RunState"]

T = TypeVar("T")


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
        self.holding: list[Sized] = []
        """What the stage's backlogs hold."""
        self._restores: list[Callable[[], object]] | None = None
        self._interrupts: list[Callable[[], object]] = []
        self._closers: list[Callable[[], object]] = []
        self._inputs: dict[Context, Stream | None] = {}
        self._streams: dict[Context, Stream] = {}
        self.parent: Context | None = None
        """The context of the stage that reads this one."""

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
            stage,
            self.lane if lane is None else lane,
            self.share if share is None else share,
            self.passes if passes is None else passes,
            self.lanes,
        )
        child.readings, child.parent = self.readings, self
        # Restores wait until the whole plan is open, so that a shared input knows all its readers before it is read.
        child._restores = restores = [] if self._restores is None else self._restores
        try:
            stream = child._open(position)
        except BaseException:
            child.close()
            raise
        finally:
            child._restores = None
        self._streams[child] = stream
        self._inputs[child] = stream if owned else None
        if self._restores is None:
            for restore in restores:
                restore()
        return stream

    @property
    def streams(self) -> list[Stream]:
        """The stage's inputs that are open."""
        return list(self._streams.values())

    def postpone_restores(self) -> list[Callable[[], object]]:
        """Make `open` gather its restores in the list returned, for the caller to run or to drop."""
        self._restores = []
        return self._restores

    def _open(self, position: Any) -> Stream:
        stage = self.stage
        if position is None:
            stream = Stream(self, stage.open(self, None), 0)
        else:
            try:
                count, skip = int(position["count"]), int(position["skip"])
                mark, skip = (position, 0) if transparent(stage) else (position["mark"], skip)
                stream = Stream(self, stage.open(self, mark), count - skip)
            except (LookupError, TypeError, ValueError) as error:
                problem = f"lacks the key {error}" if isinstance(error, KeyError) else f"is damaged ({error})"
                raise StateError(
                    f"The saved position of {stage.label} {problem}.\nLoad the state whole, as state_dict() gave it."
                ) from error
            if skip:
                self.on_restore(lambda: self._pass_over(stream, skip))
        if self.run.observer is not None:
            self.run.observer(stream)
        return stream

    def _pass_over(self, stream: Stream, n: int) -> None:
        if (done := stream.skip(n)) < n:
            raise self.diverged(f"it ended {n - done:,} items before the saved position")

    def diverged(self, how: str) -> FeedlineError:
        """The error for a replay that did not repeat what was read before the checkpoint."""
        return StateError(
            f"{self.stage.label} cannot be restored: {how}.\n"
            "Resuming reads some items again, so the data and the stages before this one must repeat themselves. "
            "Put changed files back, and draw random numbers through random_map or seed_globals=True. "
            'For an input that cannot repeat, use shuffle(checkpoint="items").'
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
            self.parent._streams.pop(self, None)
        closers, self._closers, self._interrupts = self._closers, [], []
        with ExitStack() as stack:
            for stream in list(self._inputs.values()):
                if stream is not None:
                    stack.callback(stream.close)
            for close in closers:
                stack.callback(close)

    def key(self, node: str | None = None, *, seed: int | None = None, whole: bool = False) -> int:
        """The key of a stage's random numbers in this pass and lane. With `whole`, all lanes get the same.

        A stage's own `seed` replaces the run's seed and the node, so that stages with equal seeds draw alike.
        """
        source = (self.run.seed, node or self.stage.node) if seed is None else (seed, "")
        return seeds.key(*source, self.passes, WHOLE if whole else self.share)

    def shared(self, make: Callable[[], T], stage: Stage | None = None) -> T:
        """One object for all that open `stage` in this lane and pass. The last of them to close closes it."""
        key = (stage or self.stage, self.lane, self.share, self.passes)
        table = self.run.shared
        if key not in table:
            table[key] = [make(), set()]
        made, users = table[key]
        users.add(self)

        def leave() -> None:
            users.discard(self)
            if not users and table.pop(key, None) is not None and hasattr(made, "close"):
                made.close()

        self.on_close(leave)
        return made  # type: ignore[no-any-return]

    @property
    def journal(self) -> list[list[Any]]:
        """The stage's append-only list of JSON lists, which is saved as it stands when the state is read.

        A mark may be older than the state that it is part of. The journal holds what happened since and cannot be
        worked out again. Its entries start with `self.passes`; a mark with `since` lets the older ones be dropped.
        """
        return self.run.journals.setdefault(self.lane, {}).setdefault(self._journal_name, [])

    def record(self, entry: list[Any]) -> None:
        """Add an entry to the stage's journal."""
        self.run.record(self.lane, self._journal_name, entry)

    def since(self, at: int) -> Since:
        return Since((self.lane, self._journal_name), [*self.passes, at])

    @property
    def _journal_name(self) -> str:
        name = " in ".join((self.stage.node, *self.readings))
        return name if self.share == WHOLE else f"{name} in lane {self.share.lane}"
