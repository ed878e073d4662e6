"""How many items go to a worker at once, from what the last ones took."""

from __future__ import annotations

from feedline.workers.pool import Pool, Ticket

CHUNK_SECONDS = 0.01
"""Long enough to drown the hand-over, and short enough that no worker is left idle at the end of a pass."""
LONGEST_CHUNK_SECONDS = 0.5
HANDOVER_SHARE = 0.03
"""How much of the caller's time hand-overs may take. One caller serves all workers, so more need longer chunks."""
CHUNK_BYTES = 4 * 2**20
CHUNK_ITEMS = 16_384

_TRIVIAL_SECONDS = 5e-6
_TRIVIAL_STREAK = 512


class ChunkSizer:
    """`size` starts at 1 and at most doubles with each result. `limit` is the most items in flight.

    The consumer takes `batch` items at once, so a smaller chunk would only add hand-overs. For that, one may pass
    `CHUNK_BYTES`, up to `batch_bytes`.
    """

    def __init__(self, most: int, limit: int, batch: int = 1, batch_bytes: int = 0) -> None:
        self.size = 1
        self._most, self._limit, self._batch, self._batch_bytes = most, limit, batch, batch_bytes
        self._trivial = 0

    def observe(self, items: int, ticket: Ticket, pool: Pool) -> None:
        self._trivial = self._trivial + items if ticket.seconds < items * _TRIVIAL_SECONDS else 0
        # Each worker needs a chunk in hand and one waiting, unless the calls cost less than spreading them does. That
        # takes a long streak to believe, since a few cache hits among slow calls look the same.
        room = self._limit // (2 if self._trivial >= _TRIVIAL_STREAK else 2 * pool.size)
        if room <= 1:
            self.size = 1
            return
        for_batch = ticket.seconds * self._batch / items
        seconds = min(max(CHUNK_SECONDS, pool.size * pool.handover / HANDOVER_SHARE, for_batch), LONGEST_CHUNK_SECONDS)
        nbytes = max(CHUNK_BYTES, min(ticket.nbytes * self._batch / items, self._batch_bytes))
        fit = min(seconds / max(ticket.seconds, 1e-9), nbytes / max(ticket.nbytes, 1))
        self.size = max(1, min(int(items * fit), 2 * self.size, self._most, room))
