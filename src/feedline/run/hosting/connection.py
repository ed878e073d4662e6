"""The trainer's requests for one lane, and what it does when their host is lost."""

from __future__ import annotations

import itertools
import os
import time
from collections import Counter, deque
from collections.abc import Callable

from feedline.core.errors import FeedlineError, WorkerError
from feedline.run.hosting.assignment import Assignment
from feedline.run.hosting.messages import CLOSE, Opening, OriginsRequest, PackedOrigins, Reply, Request
from feedline.run.hosting.origins import HostedLineage
from feedline.run.parallel.chunk_size import HANDOVER_SHARE, LONGEST_CHUNK_SECONDS
from feedline.run.parallel.window import CLOSED
from feedline.workers.pool import MAX_DEATHS, Cancelled, Job, Lost, Ticket, WorkerGone

_REPLY_SECONDS, _REPLY_BYTES = 0.05, 8 * 2**20
"""A reply costs about a millisecond of the two processes' time, whatever it holds."""
_AHEAD_ITEMS, _AHEAD_BYTES, _AHEAD_REPLIES = 16, 64 * 2**20, 3
"""What a rank keeps ready beyond one reply for each lane: this many items or replies, within this many bytes."""
_MARK_SECONDS = 5e-3
"""The consumer's time on a lane's items from one position to the next. A step is longer, so each batch gets one."""
_MOST_BETWEEN_MARKS = 1024
_MOST_DEATHS_IN_A_ROW = 10
"""At different places. Those are more likely preemptions than the lane's own fault."""
_ORIGINS_PATIENCE = 5.0
"""The seconds that a request for origins waits behind those for items."""

_keys = itertools.count()


class Connection:
    """Keeps some requests outstanding. `opening(fatal)` says where the lane stands when it has to be opened again."""

    def __init__(
        self,
        assignment: Assignment,
        job: Job,
        max_bytes: int,
        opening: Callable[[Lost | None], Opening],
        lineage: HostedLineage,
    ) -> None:
        self._assignment, self._job, self._max_bytes, self._opening = assignment, job, max_bytes, opening
        self._lineage, lineage.ask_host = lineage, self._ask_for_origins
        self._pid = os.getpid()
        self._tickets: deque[Ticket] = deque()
        self._key: int | None = None
        self._last_key: int | None = None
        """That of the latest opening, which may have been closed."""
        self._worker = self._serial = 0
        self._fatal: Lost | None = None
        self._deaths: Counter[tuple[int, ...]] = Counter()
        """By the call that the host was in."""
        self._deaths_in_a_row = self._own_deaths_in_a_row = 0
        self._seconds, self._spacing, self._depth = 0.0, 1, 1
        self._received_at, self._received_items = 0.0, 0
        self._stopped = False
        assignment.unstarted[self] = self.ask

    @property
    def outstanding(self) -> bool:
        return bool(self._tickets)

    def ask(self, skip: int = 0) -> None:
        opening = None
        if self._key is None:
            self._key, self._serial, opening = next(_keys), 0, self._opening(self._fatal)
            self._last_key = self._key
            self._worker, self._seconds, self._depth = self._assignment.assign(self), 0.0, 1
        max_bytes = min(_REPLY_BYTES, self._max_bytes // (_AHEAD_REPLIES * self._assignment.lanes))
        # The first request is for one item, which the consumer is waiting for.
        spacing = 1 if opening else self._spacing
        origins = self._lineage.wanted(), self._lineage.in_demand
        request = Request(self._key, self._serial, opening, skip, self._seconds, max_bytes, spacing, *origins)
        self._serial += 1
        suspect = self._deaths_in_a_row > 1
        self._tickets.append(self._assignment.pool.submit(self._job, request, self._worker, suspect=suspect))
        if self._stopped:
            raise FeedlineError(CLOSED)

    def answers_within(self, seconds: float) -> bool:
        return _done_within(self._tickets[0], seconds)

    def _ask_for_origins(self, start: int) -> PackedOrigins | None:
        """Any thread may call it. `None` if the host no longer has the lane, or is held up by a later item."""
        if (key := self._last_key) is None or self._pid != os.getpid():
            return None
        ticket = self._assignment.pool.submit(self._job, OriginsRequest(key, start), self._worker)
        try:
            return ticket.result() if _done_within(ticket, _ORIGINS_PATIENCE) else None
        except (Cancelled, WorkerGone, Lost):
            return None

    def receive(self) -> Reply | None:
        """The next reply. `None` if the lane was lost with its host; asking again opens it in another."""
        ticket = self._tickets[0]
        reply: Reply | None = None
        try:
            reply = ticket.result()
        except Cancelled:
            raise FeedlineError(CLOSED) from None
        except WorkerGone as gone:
            self._note_death(gone)
        except Lost as lost:
            if not lost.timed_out:
                raise
            if lost.element is None or self._fatal is not None:
                raise self._failure(lost.reason) from None
            self._fatal = lost
        if reply is None:
            self.withdraw()
            return None
        self._tickets.popleft()
        self._deaths_in_a_row = self._own_deaths_in_a_row = 0
        self._assignment.pool.restarts += reply.restarts
        self._plan_requests(sum(len(piece.items) for piece in reply.pieces), ticket.nbytes)
        return reply

    def ask_ahead(self) -> None:
        """Call it after a reply that did not end the lane, once `opening` would start after that reply."""
        if self._assignment.would_move(self):
            self.withdraw()
        while len(self._tickets) < self._depth:
            self.ask()

    def _plan_requests(self, items: int, nbytes: int) -> None:
        pool, lanes, now = self._assignment.pool, self._assignment.lanes, time.perf_counter()
        longest = min(max(_REPLY_SECONDS, pool.size * pool.handover / HANDOVER_SHARE), LONGEST_CHUNK_SECONDS)
        self._seconds = min(max(1e-3, 2 * self._seconds), longest)
        if self._received_items:
            fit = int(_MARK_SECONDS * lanes * self._received_items / max(now - self._received_at, 1e-9))
            self._spacing = max(1, min(fit, 2 * self._spacing, _MOST_BETWEEN_MARKS))
        self._received_at, self._received_items = now, items
        busy = -(-_AHEAD_REPLIES * pool.size // lanes)
        smooth = min(_AHEAD_ITEMS // max(1, items), _AHEAD_BYTES // max(1, nbytes)) // lanes
        self._depth = max(1, min(max(busy, smooth), self._max_bytes // (lanes * max(1, nbytes)), self._depth + 1))

    def _note_death(self, gone: WorkerGone) -> None:
        self._deaths_in_a_row += 1
        if gone.place is None:
            return
        self._own_deaths_in_a_row += 1
        in_function = gone.place[1] >= 0
        self._deaths[gone.place] += in_function
        # A cluster tells the place only from the third death on.
        count = self._deaths[gone.place] if self._assignment.pool.same_machine else self._deaths_in_a_row
        if in_function and count >= MAX_DEATHS:
            self._fatal = Lost.at(gone.place, f"killed its worker {MAX_DEATHS} times (last: {gone.cause})")
        elif self._own_deaths_in_a_row >= _MOST_DEATHS_IN_A_ROW:
            raise self._failure(f"lost its worker {_MOST_DEATHS_IN_A_ROW} times in a row (last: {gone.cause})")

    def _failure(self, reason: str) -> WorkerError:
        return WorkerError(
            f"Lane {self._opening(None).lane}, up to {self._job.label}, {reason}.\n"
            "Run it with workers=0 to see why. SIGKILL usually means that memory ran out."
        )

    def withdraw(self) -> None:
        """Give up what has been asked for, and let the host close the lane."""
        key, self._key = self._key, None
        while self._tickets:
            self._tickets.pop().cancel()
        if key is not None and self._pid == os.getpid():
            self._assignment.pool.submit(self._job, Request(key, CLOSE), self._worker)

    def interrupt(self) -> None:
        self._stopped = True
        for ticket in list(self._tickets):
            ticket.cancel()

    def close(self) -> None:
        self.withdraw()
        self._assignment.release(self)


def _done_within(ticket: Ticket, seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, 1e-4
    while not ticket.done() and time.monotonic() < deadline:
        time.sleep(pause := min(2 * pause, 0.01))
    return ticket.done()
