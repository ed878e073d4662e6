"""The stage that stands for a hosted lane in the trainer's process.

It is transparent: its items, positions, skips and errors are those of its input, and reach the consumer at the same
items. So the lane can move between processes at any position. It does when its host dies, and it comes back to the
trainer's process if a worker turns out to be unable to run it.
"""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Any, cast

from feedline.core.buffers import BufferSpec
from feedline.core.context import Context
from feedline.core.errors import DataError, FeedlineError, WorkerError
from feedline.core.journals import Journals
from feedline.core.marks import Position, encode
from feedline.core.read_ahead import ReadAheadChunk
from feedline.core.read_ahead_queue import QueuedChunk, ReadAheadQueue
from feedline.core.run_state import RunState
from feedline.core.stage import Length, Share, Stage, Trait, Unary
from feedline.core.stream import Cursor, Stream
from feedline.core.terminal import log
from feedline.core.traces import Trace, blamed
from feedline.io.remote import NetworkError
from feedline.run.hosting.assignment import Assignment
from feedline.run.hosting.connection import Connection
from feedline.run.hosting.host import Host
from feedline.run.hosting.marks import ReceivedMarks
from feedline.run.hosting.messages import Event, Opening, Piece, Reply
from feedline.run.hosting.origins import HostedLineage
from feedline.run.hosting.portable import LeftBehind
from feedline.run.hosting.same_files import sample_files
from feedline.run.own_items import own_items
from feedline.run.parallel.fusing import start_pools
from feedline.run.parallel.runner import start_pool
from feedline.run.parallel.window import CLOSED
from feedline.stages.prefetch import Prefetch
from feedline.workers.placement import Placement
from feedline.workers.pool import Job, Lost
from feedline.workers.remote import RemotePool

_SKIP_PATIENCE = 5.0
"""The seconds that a skip waits for items that were asked for already. One of those may be why the user skips."""

_END = object()


@dataclass(frozen=True, eq=False, repr=False)
class HostedLane(Unary):
    """`source` is the lane as the trainer's process would run it, and `job` holds the lane as a host does."""

    hosts: Placement
    job: Job
    left: LeftBehind
    workers: int
    """How many the loader has."""
    helpers: int
    """The processes to which each host may send slow functions."""
    rival: Placement | None = None
    """The pool of the maps in `source`, if there may be no room for it beside the hosts. Only one exists at a time."""
    prefetch: BufferSpec | None = None
    """The thread that `source` gets if it has to run here."""

    name = "hosted lane"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT

    @property
    def label(self) -> str:
        return self.source.label

    def length(self, share: Share) -> Length:
        return self.source.length(share)

    def start_pools(self, run: RunState) -> None:
        if self.left.lists_changed():
            self.give_up(run, "a list has changed since the workers got their copy")
        if not os.path.samestat(run.resources.get((self.job, "folder"), lambda: os.stat(".")), os.stat(".")):
            self.give_up(run, "the working directory has changed since the workers started")
        if self.pool(run) is None:
            start_pools(self.source, run)

    def pool(self, run: RunState) -> RemotePool | None:
        """The hosts, unless they have been found unable to run the lane."""
        if not self._refusals(run):
            run.resources.retire(self.rival)
            try:
                return cast(RemotePool, start_pool(run, self.hosts, [self.job]))
            except WorkerError as error:
                self.give_up(run, error)
        return None

    def give_up(self, run: RunState, why: object) -> None:
        if not self._refusals(run):
            log.info("Lanes run in this process, since a worker cannot run them: %s", why)
        self._refusals(run).append(str(why))
        self.make_room(run)

    def make_room(self, run: RunState) -> None:
        """Call it before `source` runs in this process. Lanes that lose their hosts by it find their way again."""
        if self.rival is not None:
            run.resources.retire(self.hosts)

    def _refusals(self, run: RunState) -> list[str]:
        return run.resources.get((self.job, "refusals"), list)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        reader = _Reader(self, ctx, mark)
        return Cursor(chain.from_iterable(reader.runs()), reader.position, reader.skip, reader.trace, reader.lineage)


def _may_work_here(error: BaseException, pool: RemotePool) -> bool:
    """Whether an error may be due to what only the trainer's process has: files, a file system, a codec."""
    if not pool.same_machine and isinstance(error, OSError | DataError):
        return True
    own = isinstance(error, FeedlineError) and not isinstance(error, NetworkError)
    return not own and not blamed(error)


class _Received(ReadAheadChunk):
    """A piece of a reply, as if this process had read it ahead."""

    def __init__(self, piece: Piece, position: Position, effects: dict[int, list[Any]]) -> None:
        self.items, self.traces, self.nbytes, self.effects = piece.items, piece.traces, piece.nbytes, effects
        self.error = None if piece.error is None else piece.error.restore()
        self.ended, self.congested, self.positions = piece.ended, False, []
        self.after = None if piece.ended or piece.error else position
        self.at_end = position if piece.ended else None


class _Reader:
    def __init__(self, stage: HostedLane, ctx: Context, mark: Any) -> None:
        self._stage, self._ctx = stage, ctx
        self._queue = ReadAheadQueue[QueuedChunk]()
        self._connection: Connection | None = None
        self._unreached: list[Event] = []
        """Journal entries that have been received, and that the consumer has yet to come to."""
        self._last_piece = self._delivered = self._stopped = False
        self._marks: ReceivedMarks | None = None
        self._patience, self._own = _SKIP_PATIENCE, own_items(ctx)
        # Opening here reads nothing. It checks the mark, and shows whether the replay has to be in step with ours.
        self._local_ctx = Context(ctx.run, stage, ctx.lane, ctx.share, ctx.passes, ctx.lanes)
        self._local_ctx.readings = ctx.readings
        ctx.on_interrupt(self._interrupt)
        ctx.on_close(self._close)
        restores = self._local_ctx.postpone_restores()
        self._local: Stream | None = self._local_ctx.open(stage.source, mark)
        """The lane, while it runs in this process."""
        self.lineage = HostedLineage(cast(Host, stage.job.fn).plan)
        self.lineage.runs_here(self._local)
        self._front = self._before_queue = (
            Position(0, 0, None) if mark is None else Position(int(mark["count"]), int(mark["skip"]), mark["mark"])
        )
        self._trace_before_queue: Trace | None = None
        self._local_until_replayed = False
        ctx.on_restore(lambda: self._begin(restores))

    def _begin(self, restores: list[Any]) -> None:
        run = self._ctx.run
        self._local_until_replayed = not run.replay.allows_read_ahead
        if self._local_until_replayed:
            self._stage.make_room(run)
            for restore in restores:
                restore()
        else:
            self._move_to_host()

    def _move_to_host(self) -> None:
        stage, run = self._stage, self._ctx.run
        self._local, self._local_until_replayed = None, False
        self._local_ctx.close()
        if (pool := stage.pool(run)) is None:
            return self._move_here()
        self._assignment = run.shared.setdefault((stage.job, pool), Assignment(pool))
        max_bytes = stage.hosts.max_bytes or sys.maxsize
        self._connection = Connection(self._assignment, stage.job, max_bytes, self._opening, self.lineage)

    def _move_here(self) -> None:
        stage = self._stage
        if self._connection is not None:
            self._connection.close()
        source: Stage = stage.source if stage.prefetch is None else Prefetch(stage.source, stage.prefetch)
        self._connection, self._local = None, self._ctx.open(source, self._saved_front())
        self.lineage.runs_here(self._local)

    def _saved_front(self) -> Any:
        return None if self._front.count == 0 and self._front.mark is None else encode(self._front, {})

    def _opening(self, fatal: Lost | None) -> Opening:
        ctx, run, unreached = self._ctx, self._ctx.run, self._unreached[:]
        self._marks = None
        own = {name: list(entries) for name, entries in list(run.journals.get(ctx.lane, {}).items())}
        journals: Journals = {ctx.lane: own}
        for _, lane, name, entry in unreached:
            if entry not in (entries := journals.setdefault(lane, {}).setdefault(name, []))[-len(unreached) :]:
                entries.append(entry)
        place = ctx.lane, ctx.lanes, ctx.share, ctx.passes, ctx.readings
        front, exact = self._saved_front(), run.marks_every_item
        key = self._stage.job, sample_files
        if key not in run.shared:
            run.shared[key] = None if self._assignment.pool.same_machine else sample_files(self._stage.source)
        return Opening(
            run.seed, run.epoch, run.timeout, exact, journals, *place, front, fatal, self._own, run.shared[key]
        )

    def position(self) -> Position:
        if self._local is not None:
            return self._local.position()
        return (self._queue.current and self._queue.position()) or self._before_queue

    def trace(self) -> Trace:
        if self._local is not None:
            return self._local.trace()
        trace = self._queue.trace() or self._trace_before_queue or (self._before_queue.count - 1, None)
        return trace[0], trace[1], self.lineage.last_item()

    def runs(self) -> Iterator[Iterator[Any]]:
        queue, complete = self._queue, self._stage.left.complete
        while not self._stopped:
            if (local := self._reading_here()) is not None:
                if not self._local_until_replayed:
                    yield local.items
                    return
                if (item := next(local.items, _END)) is _END:
                    return
                yield iter([item])
            elif queue.spent:
                queue.finish(queue.pop())
            elif queue.chunks:
                yield queue.run() if complete is None else map(complete, queue.run())
            elif self._last_piece:
                return
            else:
                self._receive_and_ask_ahead()
        raise FeedlineError(CLOSED)

    def _receive_and_ask_ahead(self) -> None:
        self._assignment.start_all()
        if self._receive() is not None and not self._last_piece and self._connection is not None:
            self._connection.ask_ahead()

    def _reading_here(self) -> Stream | None:
        if self._local is not None and self._local_until_replayed and not self._ctx.run.replay.active:
            self._front = self._before_queue = self._local.position()
            self._trace_before_queue = self._local.trace()
            self._move_to_host()
        return self._local

    def _receive(self, skip: int = 0) -> Reply | None:
        """Wait for one reply, and queue its pieces."""
        connection = self._connection
        assert connection is not None
        try:
            if not connection.outstanding:
                connection.ask(skip)
            if (reply := connection.receive()) is None:
                return None
        except (Lost, WorkerError) as error:
            if not isinstance(error, Lost) and not getattr(error, "in_transit", False):
                raise
            self._give_up(error)
            return None
        except FeedlineError:
            if self._stopped or self._stage.rival is None or not self._assignment.pool.closed:
                raise
            connection.close()  # Another lane has ended the hosts, to make room for its maps.
            self._move_to_host()
            return None
        caught = reply.pieces[-1].error
        if caught is not None and _may_work_here(failure := caught.restore(), self._assignment.pool):
            if self._delivered:
                why = str(failure).partition("\n")[0]
                log.warning("Lane %d goes on in this process, since it failed in its worker: %s", self._ctx.lane, why)
            # Its host may have met a passing fault, so the next pass tries again, unless the hosts have to make room.
            if self._delivered and self._stage.rival is None:
                self._move_here()
            else:
                self._give_up(failure)
            return None
        self._marks = marks = ReceivedMarks(reply.marks, self._marks)
        for index, piece in enumerate(reply.pieces):
            after = marks.position(piece, index)
            effects = {at: [self._effect(event) for event in events] for at, events in piece.events.items()}
            self._queue.append(QueuedChunk.as_read(received := _Received(piece, after, effects), self._front))
            self._front, self._last_piece = received.after or self._front, received.after is None
        self.lineage.receive(reply.origins)
        self._delivered = True
        if self._last_piece:
            connection.close()
        return reply

    def _give_up(self, why: BaseException) -> None:
        self._stage.give_up(self._ctx.run, why)
        self._move_here()

    def _effect(self, event: Event) -> Any:
        if event[0] == "record":
            self._unreached.append(event)
        return partial(self._reach, event)

    def _reach(self, event: Event) -> None:
        run, (kind, *arguments) = self._ctx.run, event
        if kind == "record":
            run.record(*arguments)
            self._unreached.remove(event)
        elif kind == "skip":
            if run.replay.active:
                raise self._ctx.diverged(f"it failed where it had not before the checkpoint ({arguments[0]})")
            run.count_skip(*arguments)
        elif kind == "error":
            if self._stage.left.handlers[arguments[0]](error := arguments[1].restore()) is False:
                raise error
        elif kind == "log":
            log.log(arguments[0], "%s", arguments[1])
        else:
            warnings.warn(arguments[0], arguments[1], stacklevel=2)

    def skip(self, n: int) -> int:
        queue, done = self._queue, 0
        while done < n:
            if (local := self._reading_here()) is not None:
                return done + local.skip(n - done)
            if queue.spent and queue.chunks[0].ahead.error is not None:
                self._forget_error()
            elif queue.spent:
                queue.finish(queue.pop())
            elif queue.chunks:
                done += queue.pass_over(n - done)
            elif self._last_piece or self._connection is None:
                break
            elif self._own is not None and n < self._own.step:  # The host passes over other ranks' items by itself.
                self._receive_and_ask_ahead()
            elif not self._connection.outstanding:
                if (reply := self._receive(n - done)) is not None:
                    return done + self._finish_skip(reply)
            elif self._connection.answers_within(self._patience):
                self._receive()
            else:
                self._connection.withdraw()
                self._patience *= 2
        return done

    def _forget_error(self) -> None:
        """The item that failed is being skipped, which may not need the function that raised."""
        chunk = self._queue.pop()
        self._front, self._last_piece = chunk.before.at(chunk.before.count + chunk.size), False
        reported = [effect.args[0] for effects in chunk.ahead.effects.values() for effect in effects]  # type: ignore[attr-defined]
        self._unreached = [event for event in self._unreached if event not in reported]

    def _finish_skip(self, reply: Reply) -> int:
        chunk = self._queue.pop()
        chunk.ahead.reach(0)
        self._queue.finish(chunk)
        self._queue.current = None
        self._before_queue, self._trace_before_queue = self._front, chunk.ahead.traces[0]
        return reply.skipped

    def _interrupt(self) -> None:
        self._stopped = True
        self._local_ctx.interrupt()
        if self._connection is not None:
            self._connection.interrupt()

    def _close(self) -> None:
        self._interrupt()
        self._queue.clear()
        if self._connection is not None:
            self._connection.close()
        self._local_ctx.close()
