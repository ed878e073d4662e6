"""Driving one pass, and knowing at every instant where its consumer stands."""

from __future__ import annotations

import copy
import inspect
import json
import weakref
from collections.abc import Callable, Generator, Iterator
from functools import partial
from itertools import chain, islice
from threading import get_ident
from time import perf_counter
from typing import Any, Generic, NoReturn, Self, TypeVar

from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.lineage import NOWHERE
from feedline.core.marks import CheckedPosition, Position
from feedline.core.run_state import RunState
from feedline.core.stage import Trait, anywhere
from feedline.core.stream import Stream
from feedline.core.traces import Trace
from feedline.run import state as states
from feedline.run.compile import Compiled
from feedline.run.parallel.fusing import start_pools
from feedline.run.source_totals import has_mix
from feedline.run.state_format import State, at_next_epoch, lasting, sealed

T = TypeVar("T")

_MARK_SECONDS = 2e-3
"""The work between two marks. It drowns a mark's cost, and it is all that a restore has to do again."""
_MOST_BETWEEN_MARKS = 256

_END = object()


class Driver:
    """The state is the last mark and the number of items handed over since.

    Both are plain attributes that change together just before an item is handed over, so the state can be read from a
    signal handler or another thread without touching the stages, which may be anywhere in their work. Only the
    reading thread, between two items, takes a fresh mark for it.
    """

    def __init__(self, compiled: Compiled, start: State, run: RunState) -> None:
        self.compiled, self.run = compiled, run
        run.skips, run.journals = start["skips"], states.journals_of(start)
        self._start = start
        self._plan = json.dumps(start["plan"])
        self._counts_sources = has_mix(start)
        self._ctx = Context(run, compiled.root)
        self._root: Stream | None = None
        self.lineage = NOWHERE
        """That of the run's items. It outlasts the run, since a loop often asks for origins once it has broken off."""
        self._position: Position | None = None
        self._traced: tuple[int, Trace] | None = None
        """A count, and the trace of the item that brought it there."""
        self._reader: int | None = None
        """The thread that took the last mark."""
        self._reading: Callable[[], bool] = bool
        """Whether the stages are at work."""
        self._earlier: Position | None = None
        """The position that was taken before that one."""
        self.count: int = start["position"]["count"] if start["position"] else 0
        """Items handed over or advanced past in this epoch, those before a restore included."""
        self._passed_over = self.count
        self.waited = 0.0
        """Seconds that the consumer spent waiting. Its steps are more even than its waits, so those are sampled."""
        self.finished = self.closed = False
        self.failure: BaseException | None = None
        self.on_mark: Callable[[Driver], object] | None = None
        self.on_end: list[Callable[[Driver], object]] = []

    @property
    def handed(self) -> int:
        """The number of items that this run has handed over."""
        return self.count - self._passed_over

    @property
    def moved(self) -> bool:
        """Whether this run has handed over, or advanced past, any item."""
        return self.count > int((self._start["position"] or {"count": 0})["count"])

    @property
    def resumed_and_unread(self) -> bool:
        """Whether the run began in mid-epoch and has handed nothing over. The next `iter` then begins there again.

        A framework may call `iter` more than once before it reads. That must not cost the rest of the epoch.
        """
        return bool(self.count) and not self.handed and not self.finished

    def close_pools_at_end(self) -> None:
        """For a run whose pools and caches no later one will use."""
        self.on_end.append(lambda ended: ended.run.resources.close())

    def state(self) -> State:
        finished, position, run = self.finished, self._position_now(), self.run
        if position is None:
            state = copy.deepcopy(self._start)
        else:
            state = states.at_start(self.compiled, self._plan, run.seed, run.epoch, run.skips)
            state |= copy.deepcopy(lasting(self._start) | {"layout": self._start["layout"]})
            # Of a finished epoch only the counts of a mix are kept, and saving a position can cost a copy of a buffer.
            if not finished or self._counts_sources:
                state = states.at_position(state, run, position)
        return at_next_epoch(state | {"skips": run.skips}) if finished else sealed(state)

    def _position_now(self) -> Position | None:
        """A mark of the very item if the stages are surely at rest, since what they make of `skip` items may change."""
        position, count, root, traced = self._position, self.count, self._root, self._traced
        if position is None or count <= position.count:
            return position
        if root is not None and self._reader == get_ident() and not self._reading() and self.failure is None:
            self._earlier, self._position = position, (position := root.position())
        later = position.at(count)
        return CheckedPosition(later, traced[1]) if later is not position and traced and traced[0] == count else later

    def _noting_traces(self, root: Stream) -> Iterator[Any]:
        """For a state that is read where no mark can be taken. A restore that ends up elsewhere is then an error."""
        for item in root.items:
            self._traced = self.count + 1, root.trace()
            yield item
            del item

    def state_before_last(self) -> State:
        """A state from shortly before the last item."""
        earlier = [at for at in (self._position, self._earlier) if at is not None and at.count < self.count]
        return states.at_position(self._start, self.run, earlier[0]) if earlier else copy.deepcopy(self._start)

    def open(self) -> Stream:
        if self._root is None:
            restores = self._ctx.postpone_restores()
            root = self._ctx.open(self.compiled.root, self._start["position"])
            with self.run.replay.under_way(self._start["position"] is not None):
                for restore in restores:
                    restore()
            self._root, self.lineage = root, root.lineage
        return self._root

    def items(self) -> Generator[Any]:
        items = self._items()
        self._reading = partial(_is_running, weakref.ref(items))
        return items

    def _items(self) -> Generator[Any]:
        try:
            yield  # Entered at once, so that dropping a run that was never read still cleans up.
            began, step = perf_counter(), 0.0
            root = self.open()
            items, spacing = root.items, 1
            # After such a stage, a count of outputs says how far the input is only while the functions stay the same.
            regroups = anywhere(Trait.GROUPS_BY_CONTENT, self.compiled.named)
            between_marks = self._noting_traces(root) if regroups else items
            most = 1 if self.compiled.layout.exact or self.run.marks_every_item else _MOST_BETWEEN_MARKS
            while not self.closed and (item := next(items, _END)) is not _END:
                position, now = root.position(), perf_counter()
                self.waited += max(0.0, now - began - step * spacing)
                fit = int(spacing * _MARK_SECONDS / max(now - began, 1e-9))
                spacing, began = max(1, min(fit, 2 * spacing, most)), now
                if self.on_mark is not None:
                    self.on_mark(self)
                if (earlier := self._position) is not None:
                    self.run.trim_journals(earlier)
                self._earlier, self._reader = earlier, get_ident()
                # No call may come between this and the hand-over, or a KeyboardInterrupt there would lose the item.
                self._position, self.count = position, position.count
                yield item
                step = perf_counter() - now
                for item in islice(between_marks, spacing - 1):
                    self.count += 1
                    yield item
                del item
            if self._counts_sources and not self.closed:
                self._position = root.position()
            self.finished |= not self.closed
        except GeneratorExit:
            if self._root is not None and self._position is not None and self._position.count < self.count:
                self._position = self._root.position()
            raise
        except BaseException as error:
            self.failure = error
            raise
        finally:
            self.release()

    def advance(self, n: int) -> int:
        """Pass over up to `n` items, and return how many there were."""
        if self.finished:
            return 0
        if self.closed:
            self.refuse()
        self._reader = None
        try:
            root = self.open()
            if (done := root.skip(n - 1)) == n - 1:
                self._earlier = root.position()
                done += root.skip(1)
            position = root.position()
        except BaseException as error:
            self.failure = error
            self.release()
            raise
        self._position, self.count, self._passed_over = position, position.count, self._passed_over + done
        if done < n:
            self.finished = True
            self.release()
        return done

    def interrupt(self) -> None:
        self.closed = True
        self._ctx.interrupt()

    def release(self) -> None:
        self.interrupt()
        ends, self.on_end, self._root = self.on_end, [], None
        try:
            self._ctx.close()
        finally:
            for end in ends:
                end(self)

    def refuse(self) -> NoReturn:
        """What reading gives once the items have stopped. Only a pass that came to its end may look like one."""
        if self.finished:
            raise StopIteration
        why = "was closed" if self.failure is None else f"failed with {type(self.failure).__name__}"
        raise FeedlineError(
            f"This run {why} after {self.count:,} items, so it cannot go on.\n"
            "To continue from there, load its state_dict() into a loader."
        ) from self.failure


def _is_running(items: weakref.ref[Generator[Any]]) -> bool:
    return getattr(items(), "gi_running", True)


class Run(chain[T]):
    """One pass over a pipe, as `iter(pipe)` and `iter(loader)` give it. It cleans up when it ends or is dropped."""

    # Deriving from `chain` keeps `__next__` in C, which matters when an item costs as little as a parsed line.

    driver: Driver
    """For the package's own adapters. It is no part of the public interface."""
    _items: Generator[Any]
    owner: object
    """Kept alive as long as the run is: a loader that is dropped closes its pools."""

    def __new__(cls, driver: Driver, owner: object = None) -> Self:
        items = driver.items()
        next(items)
        self = super().__new__(cls, items, _Refusal(driver))
        self.driver, self._items, self.owner = driver, items, owner
        try:
            start_pools(driver.compiled.root, driver.run)
        except BaseException as error:
            driver.failure = error
            self.close()
            raise
        return self

    def __init__(self, driver: Driver, owner: object = None) -> None:
        pass

    def state_dict(self) -> State:
        """The position after the last item handed over, as plain JSON, for `Loader.load_state_dict`."""
        return self.driver.state()

    def close(self) -> None:
        """Stop the pass and release its threads and files. The state can still be read."""
        if inspect.getgeneratorstate(self._items) == inspect.GEN_RUNNING:
            # From a signal handler or another thread: the reading thread cleans up as it comes out.
            self.driver.interrupt()
        else:
            self._items.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("A run cannot be pickled or copied.\nPickle the pipe, and save the run's state_dict().")


class LoadedState(Generic[T]):
    """For an adapter with a state of its own: holds one that was loaded until a run has really gone on from it."""

    def __init__(self) -> None:
        self.waiting: T | None = None
        """What was loaded, if no run has begun since."""
        self._last: tuple[T, Driver] | None = None

    def load(self, state: T) -> None:
        self.waiting, self._last = state, None

    def for_next_run(self) -> T | None:
        """The state to begin at: one that waits, or the last one again if its run has not been read."""
        if self.waiting is None and self._last is not None and self._last[1].resumed_and_unread:
            self.waiting = self._last[0]
        return self.waiting

    def began(self, run: Run[Any]) -> None:
        self.waiting, self._last = None, None if self.waiting is None else (self.waiting, run.driver)


class _Refusal(Iterator[Any]):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def __next__(self) -> NoReturn:
        self._driver.refuse()
