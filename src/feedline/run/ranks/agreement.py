"""Finding out, ahead of the consumer, how many steps all ranks can take."""

from __future__ import annotations

import contextlib
import queue
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.core.buffers import BufferSpec
from feedline.core.errors import FeedlineError
from feedline.core.events import demanded as consumer_waits
from feedline.core.marks import Position
from feedline.core.read_ahead import ReadAheadChunk
from feedline.core.read_ahead_queue import QueuedChunk, ReadAheadQueue
from feedline.core.stream import Stream
from feedline.core.traces import Trace
from feedline.run.ranks.channel import NEVER, Answer, Call, RankChannel
from feedline.run.ranks.transport import Transport

DEFAULT_TIMEOUT = 1800.0
DEFAULT_LOOKAHEAD = BufferSpec(32, max_bytes=64 * 2**20)

_TALLY_SECONDS = 5.0


class Survey(NamedTuple):
    """What one rank, or all of them, have seen of the lanes."""

    read: int
    """The first slot of the first step that has not been read."""
    gap: int = NEVER
    """The first slot that was found empty."""
    longest: int = NEVER
    """The most items that a lane has given."""


@dataclass(frozen=True)
class Rule:
    """Where an epoch ends: at the last complete round, or with `pad` after the last round that holds anything."""

    lanes: int = 1
    world_size: int = 1
    pad: bool = False

    def verdict(self, survey: Survey) -> tuple[int, bool]:
        """The slot below which steps may start, and whether that is the end."""
        lanes = self.lanes
        if self.pad:
            return min(survey.read, survey.longest * lanes), survey.read >= (survey.longest + 1) * lanes
        complete = min(survey.read, survey.gap) // lanes
        return complete * lanes - self.world_size + 1, survey.gap // lanes == complete

    def stop_after(self, rounds: int) -> int:
        """The slot below which steps may start, in an epoch of so many rounds."""
        return self.verdict(Survey(NEVER, rounds * self.lanes, rounds))[0]

    @property
    def usual_loss(self) -> int:
        """What even lanes can lose without `pad`: a round, and a last step that the rounds before it do not fill."""
        return self.lanes + (self.world_size - 1 if self.lanes % self.world_size else 0)

    def steps(self, start: int, stop: int) -> int:
        return max(0, -(-(stop - start) // self.world_size))


class Peers(NamedTuple):
    """The other ranks, and how to meet them."""

    transport: Transport
    timeout: float
    lookahead: BufferSpec
    alone: str
    """What to do for work on one rank alone."""
    standpoint: int = 0
    """A digest of what must be equal on all ranks."""


class Agreement:
    """Holds back a stream's items until every rank is known to take that step too.

    It reads ahead and asks when half of what it holds is still agreed, so an exchange serves many steps and its answer
    is there before it is needed. With no `peers` it only reads to the end of each round.
    """

    def __init__(self, stream: Stream, rule: Rule, survey: Callable[[Position], Survey], peers: Peers | None) -> None:
        self._input, self._rule, self._survey, self._peers = stream, rule, survey, peers
        self._held: ReadAheadQueue[QueuedChunk] = ReadAheadQueue()
        """One chunk for each step."""
        self._front = stream.position()
        self._trace_at_front = stream.trace()
        """For as long as the consumer has had no item from the queue."""
        self._last: ReadAheadChunk | None = None
        """The input's end or its error, which comes after the held items."""
        self.at = survey(self._front).read
        """The first slot of the next step."""
        self._stop, self._final, self._longest = self.at, False, 0
        self._failure: tuple[int, int] | None = None
        """Where a rank's error keeps the others from going on, and that rank."""
        self._hung_up: Exception | None = None
        self._asked = self._congested = False
        self._call: Call | None = None
        if peers is not None:
            ctx = stream.ctx
            name = "fullsync" if rule.lanes == 1 else "lanes"
            channel = ctx.run.resources.get((ctx.stage, RankChannel), lambda: RankChannel(peers.transport, name))
            self._call = channel.call(len(self._report()))

    def position(self) -> Position:
        return self._held.position() or self._front

    def trace(self) -> Trace:
        return self._held.trace() or self._trace_at_front

    def items(self) -> Iterator[Any]:
        while self._may_step():
            yield self._release()

    def skip(self, n: int) -> int:
        """Pass over up to `n` steps of an endless input."""
        start, rest = self.at, n - self._held.size
        while self._held.size and self.at < start + n * self._rule.world_size:
            self._release()
        if rest > 0 and self._last is None:
            self._input.skip(rest)
            self._front = self._input.position()
            self._held.current, self._trace_at_front = None, self._input.trace()
        self.at = start + (n - 1) * self._rule.world_size
        self._may_step()
        self.at += self._rule.world_size
        return min(n, self._rule.steps(start, self._stop))

    def rest(self) -> Iterator[Any]:
        """After the end, the items that were not handed on, up to any error."""
        while self._held.size or self._read(demanded=False):
            yield self._held.pop().values[0]

    def total(self, tally: int) -> int:
        """After the end, the sum of all ranks' tallies, or this rank's alone if the others are not there yet."""
        if (call := self._call) is None:
            return tally
        call.leave(tally)
        with contextlib.suppress(queue.Empty):
            return call.answers.get(timeout=_TALLY_SECONDS).total or tally
        return tally

    def interrupt(self) -> None:
        if self._call is not None:
            self._call.leave()
            self._call.answers.put(Answer())

    def close(self) -> None:
        self.interrupt()
        self._held.clear()

    def _release(self) -> Any:
        item = next(self._held.run())
        self._held.pop()
        self.at += self._rule.world_size
        return item

    def _read(self, *, demanded: bool) -> bool:
        if self._last is not None:
            return False
        max_bytes = None if self._peers is None else self._peers.lookahead.max_bytes
        chunk = ReadAheadChunk(self._input, 1, demanded=demanded, max_bytes=max_bytes)
        if chunk.after is None:
            self._last = chunk
            return False
        self._held.append(QueuedChunk.as_read(chunk, self._front))
        self._front, self._congested = chunk.after, chunk.congested
        return True

    def _may_step(self) -> bool:
        call = self._call
        if call is not None and self._asked and not call.answers.empty():
            self._hear(call.answers.get())
        while self.at >= self._stop and not self._final:
            if not self._asked:
                self._raise_if_stuck()
                self._read_enough()
                self._ask()
            if call is not None:
                self._hear(self._wait(call))
        if self._peers is not None and not self._final:
            self._look_ahead(self._peers.lookahead)
        return self.at < self._stop

    def _look_ahead(self, spec: BufferSpec) -> None:
        rule, held = self._rule, self._held
        most = (spec.buffer_size or sys.maxsize) + rule.lanes // rule.world_size
        # Two for each item handed on: the lead builds up without holding up any one step.
        for _ in range(2):
            full = held.size >= most or held.nbytes >= (spec.max_bytes or sys.maxsize)
            allowed = not self._congested and self._input.ctx.run.replay.allows_read_ahead
            if full or not allowed or not self._read(demanded=False):
                break
        if self._asked or self._failure or self._hung_up or rule.steps(self.at, self._stop) > (held.size + 1) // 2:
            return
        if self._last is not None or rule.verdict(Survey(self.at + held.size * rule.world_size))[0] > self._stop:
            self._ask()

    def _read_enough(self) -> None:
        """Read until this rank is not the one that leaves the next step in doubt."""
        rule = self._rule
        while self._last is None:
            survey = self._own_survey()
            stop, final = rule.verdict(survey)
            if final or stop > self.at:
                return
            for _ in range(1 if rule.pad else rule.steps(survey.read, (survey.read // rule.lanes + 1) * rule.lanes)):
                self._read(demanded=consumer_waits())

    def _own_survey(self) -> Survey:
        read, gap, longest = self._survey(self._front)
        return Survey(read, read if self._last is not None and self._last.ended else gap, max(longest, self._longest))

    def _report(self) -> list[int]:
        read, gap, longest = self._own_survey()
        peers, failed = self._peers, NEVER
        if self._last is not None and self._last.error is not None:
            failed = read if peers is None else read * peers.transport.size + peers.transport.rank
        standpoint = 0 if peers is None else peers.standpoint
        return [read, gap, -longest, failed, standpoint, -standpoint]

    def _ask(self) -> None:
        if self._call is None:
            self._hear(Answer(self._report()))
        else:
            self._asked = True
            self._call.ask(self._report())

    def _wait(self, call: Call) -> Answer:
        assert self._peers is not None
        try:
            return call.answers.get(timeout=self._peers.timeout)
        except queue.Empty:
            # The channel answers once it has withdrawn from a rendezvous, where it would catch the others' next pass.
            call.leave()
            with contextlib.suppress(queue.Empty):
                call.answers.get(timeout=min(self._peers.timeout + 1, _TALLY_SECONDS))
            transport = self._peers.transport
            raise FeedlineError(
                f"Rank {transport.rank} of {transport.size} waited {self._peers.timeout:g} s for "
                "the other ranks to say whether they have another item.\n"
                f"Every rank has to read this pipeline. {self._peers.alone} "
                "If they are only slow, end the pipe with fullsync(timeout=...)."
            ) from (self._last.error if self._last else None)

    def _hear(self, answer: Answer) -> None:
        self._asked = False
        if answer.least is None:
            self._hung_up = self._hang_up(answer)
            return
        read, gap, longest, failed, lowest, highest = answer.least
        if lowest != -highest:
            raise FeedlineError(
                "The ranks differ in their seed, epoch, lanes, uneven or position, so they would repeat some records "
                "and miss others.\nGive all ranks the same seed, and load a state on all of them or on none."
            )
        self._longest = -longest
        self._stop, self._final = self._rule.verdict(Survey(read, gap, -longest))
        if failed != NEVER:
            read, rank = divmod(failed, 1 if self._peers is None else self._peers.transport.size)
            self._failure = self._rule.verdict(Survey(read))[0], rank

    def _hang_up(self, answer: Answer) -> Exception:
        if self._call is not None and self._call.left:
            return FeedlineError("The run was closed while it was being read.")
        assert self._peers is not None
        if answer.error is None:
            return FeedlineError(
                f"Rank {answer.left} has stopped reading in mid-epoch, so this rank cannot go on.\n"
                f"See its output for an error, or stop all ranks at the same step. {self._peers.alone}"
            )
        error = FeedlineError("The connection to another rank was lost, so this one cannot go on.\nSee its output.")
        error.__cause__ = answer.error
        return error

    def _raise_if_stuck(self) -> None:
        failed = self._failure is not None and self.at >= self._failure[0]
        if not failed and self._hung_up is None:
            return
        if self._last is not None and self._last.error is not None:
            raise self._last.error
        if failed and self._failure is not None:
            raise FeedlineError(
                f"Rank {self._failure[1]} failed to read its next item, so all ranks stop here.\nSee its error."
            )
        assert self._hung_up is not None
        raise self._hung_up
