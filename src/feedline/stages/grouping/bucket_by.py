"""`bucket_by`: batches in which all items have one key.

Which batch leaves next follows from the items that are held and the number of batches so far. So a restore only has to
take the items back and sort them into their buckets.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from heapq import heappop, heappush
from itertools import accumulate
from typing import Any

from feedline.core import checks, seeds
from feedline.core.backlog import MAX_AGE, Backlog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.lineage import Groups
from feedline.core.stage import ENDLESS, Length, Share, Trait, Unary, function_name
from feedline.core.stream import Cursor
from feedline.core.terminal import log
from feedline.core.traces import blame, locate


@dataclass(frozen=True, eq=False, repr=False)
class BucketBy(Unary):
    key_fn: Callable[[Any], Hashable]
    batch_size: int | Callable[[Any], int]
    drop_last: bool
    aligned: bool
    buffer: BufferSpec

    name = "bucket_by"
    per_lane = True

    @property
    def traits(self) -> Trait:
        unbounded = self.buffer.buffer_size is None
        return Trait.GATHERS | Trait.GROUPS_BY_CONTENT | Trait.PORTABLE | Trait.REREADS.when(unbounded)

    @property
    def draws(self) -> bool:
        return self.aligned

    @property
    def label(self) -> str:
        size = function_name(self.batch_size) if callable(self.batch_size) else self.batch_size
        return f"bucket_by({function_name(self.key_fn)}, {size})"

    def shape(self) -> dict[str, Any]:
        size = None if callable(self.batch_size) else self.batch_size
        return limits(self.buffer) | {"batch_size": size, "drop_last": self.drop_last, "aligned": self.aligned}

    def length(self, share: Share) -> Length:
        return ENDLESS if self.source.length(share) == ENDLESS else None

    def open(self, ctx: Context, mark: Any) -> Cursor:
        backlog = Backlog(ctx, self.source, self.buffer, None if mark is None else mark["backlog"])
        buckets = _Buckets(self, ctx, backlog, 0 if mark is None else int(mark["given"]))
        return Cursor(buckets.items(), buckets.mark, trace=backlog.trace, lineage=buckets.lineage)


@dataclass(slots=True)
class _Bucket:
    key: Any
    batch_size: int
    indices: list[int] = field(default_factory=list)
    """Of the items that wait in the backlog, oldest first."""

    @property
    def rank(self) -> tuple[float, int]:
        """Least for the fullest bucket, and among equals for that with the oldest item."""
        return -len(self.indices) / self.batch_size, self.indices[0]


class _Buckets:
    def __init__(self, stage: BucketBy, ctx: Context, backlog: Backlog, given: int) -> None:
        self._stage, self._backlog = stage, backlog
        self._key = ctx.key(whole=True)
        self._max_age = MAX_AGE * (stage.buffer.buffer_size or sys.maxsize)
        self._by_key: dict[Any, _Bucket] = {}
        self._by_index: dict[int, _Bucket] = {}
        self._by_fullness: list[tuple[float, int]] = []
        """A heap of the buckets' ranks, with outdated ones among them. It stays empty until the buffer is full."""
        self._warned = False
        self.given = given
        self.lineage = Groups(backlog.input, backlog.held_from)

    def mark(self) -> dict[str, Any]:
        return {"backlog": self._backlog.mark(), "given": self.given}

    def items(self) -> Iterator[list[Any]]:
        backlog, drop_last = self._backlog, self._stage.drop_last
        for index in backlog.held:
            self._admit(index)
        while (bucket := self._next_bucket()) is not None:
            indices = bucket.indices[: bucket.batch_size]
            del bucket.indices[: bucket.batch_size]
            if not bucket.indices:
                del self._by_key[bucket.key]
            elif self._by_fullness:
                self._note_rank(bucket)
            for index in indices:
                del self._by_index[index]
            batch = backlog.release_all(indices)
            if len(batch) == bucket.batch_size or not drop_last:
                self.given += 1
                self.lineage.append(indices)
                yield batch
            elif not backlog.ended:
                self._warn_of_dropping(bucket)

    def _admit(self, index: int) -> _Bucket:
        stage, item = self._stage, self._backlog.held[index]
        try:
            key = stage.key_fn(item)
            if (bucket := self._by_key.get(key)) is None:
                bucket = self._by_key[key] = self._new_bucket(key)
        except Exception as error:
            raise blame(error, stage.label, locate(self._backlog.input.trace(), item))  # noqa: B904 - it is chained
        bucket.indices.append(index)
        self._by_index[index] = bucket
        if self._by_fullness:
            self._note_rank(bucket)
        return bucket

    def _note_rank(self, bucket: _Bucket) -> None:
        heappush(self._by_fullness, bucket.rank)
        if len(self._by_fullness) > 4 * len(self._by_key):
            self._by_fullness.clear()  # Most are outdated, so it is cheaper to rank afresh when that is next needed.

    def _fullest(self) -> _Bucket:
        if not (heap := self._by_fullness):
            heap += sorted(bucket.rank for bucket in self._by_key.values())
        while True:
            _, oldest = rank = heappop(heap)
            if (bucket := self._by_index.get(oldest)) is not None and bucket.rank == rank:
                return bucket

    def _new_bucket(self, key: Any) -> _Bucket:
        size, room = self._stage.batch_size, self._stage.buffer.buffer_size
        if any(hasattr(part, "requires_grad") for part in (key if isinstance(key, tuple) else (key,))):
            raise TypeError(f"key_fn gave {key!r:.60}, and no two tensors are one key.\nCall .item() or .tolist().")
        if key != key:
            raise ValueError(f"key_fn gave {key!r}, which is not equal to itself.\nFilter such items out first.")
        if callable(size):
            size = checks.positive(f"batch_size({key!r})", size(key))
            if room is not None and size > room:
                raise ValueError(f"batch_size({key!r}) is {size:,}, which does not fit in buffer_size={room:,}.")
        return _Bucket(key, size)

    def _next_bucket(self) -> _Bucket | None:
        """Read until a batch has to leave, and return its bucket."""
        backlog, aligned = self._backlog, self._stage.aligned
        while True:
            # A restore reads again from the oldest item, so a rare key may not wait for ever.
            deadline = backlog.oldest + self._max_age
            if backlog.read >= deadline:
                return self._by_index[backlog.oldest]
            while not backlog.full and backlog.read < deadline and (index := next(backlog.incoming, None)) is not None:
                bucket = self._admit(index)
                if not aligned and len(bucket.indices) >= bucket.batch_size:
                    return bucket
            if not backlog.held:
                return None
            if backlog.read < deadline:
                return (aligned and self._drawn_bucket()) or self._fullest()

    def _drawn_bucket(self) -> _Bucket | None:
        """Line up the whole batches by key, and draw one with a number that is the same in all lanes.

        The lanes' buffers hold the keys in about the same proportions, so they draw the same key or a neighbour.
        """
        ready = [bucket for bucket in self._by_key.values() if len(bucket.indices) >= bucket.batch_size]
        if not ready:
            return None
        try:
            ready.sort(key=lambda bucket: bucket.key)
        except TypeError as error:
            error.add_note(f"{self._stage.label} has aligned=True, so key_fn must give keys that can be sorted.")
            raise
        *bounds, total = accumulate(len(bucket.indices) / bucket.batch_size for bucket in ready)
        return ready[bisect_right(bounds, seeds.draw(self._key, self.given) / 2**64 * total)]

    def _warn_of_dropping(self, bucket: _Bucket) -> None:
        if not self._warned:
            self._warned = True
            log.warning(
                "%s drops items before the end of the data: the key %.60r did not fill a batch within the buffer. "
                "Raise buffer_size, use fewer keys, or pass drop_last=False.",
                self._stage.label,
                bucket.key,
            )
