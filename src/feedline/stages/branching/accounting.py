"""Counts a fork's buffer as if nothing read ahead, so that `BufferError` comes at the same item with any workers.

With `a.map(slow).zip(b)` on workers, `a` is read a hundred items before the consumer wants them, so the real queue of
`b` is long although the two go in step. This class keeps a second set of queues, the accounts. Each read is noted when
it happens, and is put through the accounts only when the consumer gets there, which is the order of a run that reads
nothing ahead. The limit is checked on the accounts, and a skipped error is reported at that moment too.
"""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Iterable, Sequence

from feedline.core.events import Effect
from feedline.core.run_state import RunState
from feedline.stages.branching.junction import Junction
from feedline.stages.branching.limit import Limit
from feedline.stages.branching.queues import INDEX, SIZE, Entry, Queue


class ForkAccounting:
    def __init__(self, junction: Junction, run: RunState, readers: Iterable[Queue], reached: Entry | None) -> None:
        self._run, self._limit = run, Limit(junction)
        self._lock = threading.RLock()
        self._coming: deque[tuple[int, Entry | None, Sequence[Queue], list[Effect]]] = deque()
        """The reads that the consumer has not come to."""
        self._accounts = {reader: Queue(reader.branch) for reader in readers}
        for reader, account in self._accounts.items():
            account.waiting.extend(reader.waiting.copy())
            account.bytes_put = sum(entry[SIZE] for entry in account.waiting)
        self.reached = reached
        """The furthest item that the consumer's demand has made the junction read."""

    def note_read(self, index: int, entry: Entry | None, owners: Sequence[Queue], effects: list[Effect]) -> None:
        """Note a read of the input. The one that met its end, or an error, has no entry."""
        self._coming.append((index, entry, owners, effects))

    def reach(self, reader: Queue | None, index: int) -> None:
        """The consumer has come to where `reader` had read the input up to `index`, and taken what was its own."""
        coming, limit = self._coming, self._limit
        with self._lock:
            accounts = self._accounts
            leader = None if reader is None else accounts.get(reader)
            while coming and coming[0][0] <= index:
                _, entry, owners, effects = coming.popleft()
                for effect in effects:
                    effect()
                if entry is None:
                    continue
                owed = [account for account in map(accounts.get, owners) if account is not None]
                error = None
                if limit.blocks(leader, owed, accounts.values()) and not self._run.replay.active:
                    error = leader and limit.error(leader, accounts.values())
                for account in owed:
                    account.put(entry)
                self.reached = entry
                if error:
                    raise error
                if leader is not None and leader.waiting:
                    leader.drop_first()
            while leader is not None and leader.waiting and leader.waiting[0][INDEX] <= index:
                leader.drop_first()

    def forget(self, reader: Queue) -> None:
        """A branch that has closed holds nothing back at once, since the consumer may never come to where it did."""
        self._accounts.pop(reader, None)
