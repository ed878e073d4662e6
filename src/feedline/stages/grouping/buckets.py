"""`bucketbatch` and `max_token_bucketize`: fill a window, sort it, cut it into batches, and shuffle those.

A buffer that always lets out its shortest item fills up with long ones, and then no longer sorts anything. Windows keep
working, and no item outstays its window.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

from feedline.core import seeds
from feedline.core.backlog import MAX_AGE, Backlog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.lineage import Groups
from feedline.core.stage import ENDLESS, Length, Share, Trait, Unary
from feedline.core.stream import Cursor
from feedline.core.traces import blame, locate

T = TypeVar("T")


class _Cut(NamedTuple):
    """A window cut into batches."""

    batches: list[list[Any]]
    indices: list[list[int]]
    """For each batch, the input items that it is made of."""
    certain: bool = True
    """False if `indices` is a best guess, since a `sort_key` gave copies, or one object was there twice."""

    def checksum(self) -> int | None:
        """A restore compares it, since other lengths would give other batches, of which some had been given."""
        import numpy as np

        numbers = chain(map(len, self.indices), *self.indices)
        return zlib.crc32(np.fromiter(numbers, "<i8").tobytes()) if self.certain else None


@dataclass(frozen=True, eq=False, repr=False)
class _Windowed(Unary):
    buffer: BufferSpec

    per_lane = True

    @property
    def draws(self) -> bool:
        return True

    def fill(self, backlog: Backlog) -> Any:
        """Read the next window. What it returns goes to `batches`, which gets `None` for a restored window."""
        raise NotImplementedError

    def batches(self, backlog: Backlog, filled: Any, key: int) -> _Cut:
        raise NotImplementedError

    def open(self, ctx: Context, mark: Any) -> Cursor:
        windows = _Windows(self, ctx, mark)
        return Cursor(windows.items(), windows.mark, trace=windows.backlog.trace, lineage=windows.lineage)


class _Windows:
    def __init__(self, stage: _Windowed, ctx: Context, mark: Any) -> None:
        self._stage, self._ctx, self._key = stage, ctx, ctx.key()
        self.backlog = backlog = Backlog(ctx, stage.source, stage.buffer, None if mark is None else mark["backlog"])
        self.lineage = Groups(backlog.input, backlog.held_from)
        self._given = 0 if mark is None else int(mark["given"])
        """How many batches of the current window have been given."""
        self._cut: _Cut | None = None
        self._checksum: int | None = None if mark is None else mark.get("cut")
        if self._given:
            ctx.on_restore(self._restore)

    def _cut_window(self, filled: Any) -> _Cut:
        self._cut = cut = self._stage.batches(self.backlog, filled, seeds.draw(self._key, self.backlog.oldest))
        self._checksum = cut.checksum()
        return cut

    def _restore(self) -> None:
        saved = self._checksum
        if self.backlog.held:
            self._cut_window(None)
        if None not in (saved, self._checksum) and saved != self._checksum:
            raise self._ctx.diverged("the items of its window now sort into other batches")

    def items(self) -> Iterator[list[Any]]:
        backlog = self.backlog
        while True:
            if (cut := self._cut) is None:
                filled = None if backlog.held else self._stage.fill(backlog)
                if not backlog.held:
                    return
                cut = self._cut_window(filled)
            batches, indices, _ = cut
            # The whole window stays held until its last batch, since a restore needs it all to cut it alike.
            while self._given < len(batches) - 1:
                self.lineage.append(indices[self._given])
                self._given += 1
                yield batches[self._given - 1]
            del batches[:-1]
            if batches:
                self.lineage.append(indices[-1])
            self._given, self._cut = 0, None
            backlog.release_all(list(backlog.held))
            yield from batches

    def mark(self) -> dict[str, Any]:
        return {"backlog": self.backlog.mark(), "given": self._given, "cut": self._checksum if self._given else None}


def _shuffled(items: Sequence[T], key: int) -> list[T]:
    return [items[index] for index in seeds.permutation(key, len(items)).tolist()]


def _cut(items: Sequence[T], size: int) -> list[list[T]]:
    return [list(items[start : start + size]) for start in range(0, len(items), size)]


@dataclass(frozen=True, eq=False, repr=False)
class BucketBatch(_Windowed):
    batch_size: int
    drop_last: bool = False
    batch_num: int = 100
    bucket_num: int = 1
    sort_key: Callable[[Any], Any] | None = None
    use_in_batch_shuffle: bool = True

    name = "bucketbatch"

    @property
    def traits(self) -> Trait:
        return Trait.GATHERS | Trait.GROUPS_BY_CONTENT | Trait.PORTABLE.when(self.sort_key in (None, len, sorted))

    @property
    def label(self) -> str:
        return f"bucketbatch({self.batch_size})"

    @property
    def _window(self) -> int:
        fit = max(1, (self.buffer.buffer_size or sys.maxsize) // self.batch_size)
        return self.batch_size * min(fit, self.batch_num * self.bucket_num)

    def shape(self) -> dict[str, Any]:
        names = ("batch_size", "drop_last", "batch_num", "bucket_num", "use_in_batch_shuffle")
        return limits(self.buffer) | {name: getattr(self, name) for name in names} | {"sorts": bool(self.sort_key)}

    def length(self, share: Share) -> Length:
        if (length := self.source.length(share)) is None or length == ENDLESS:
            return length
        return int(length) // self.batch_size if self.drop_last else -(-int(length) // self.batch_size)

    def fill(self, backlog: Backlog) -> None:
        held, window, size = backlog.held, self._window, self.batch_size
        backlog.fill(window)
        while len(held) < window and (len(held) % size or not backlog.full) and backlog.pull() is not None:
            pass

    def batches(self, backlog: Backlog, filled: None, key: int) -> _Cut:
        pool = list(backlog.held.values())
        if self.sort_key is None or self.bucket_num > 1:
            pool = _shuffled(pool, seeds.draw(key, 0))
        batches: list[list[Any]] = []
        short: list[list[Any]] = []
        for number, bucket in enumerate(_cut(pool, self.batch_size * self.batch_num), 2):
            cut = _cut(self._sorted(bucket, backlog), self.batch_size)
            if len(cut[-1]) < self.batch_size:
                short.append(cut.pop())
            batches += _shuffled(cut, seeds.draw(key, number))
        if not self.use_in_batch_shuffle:
            batches = _shuffled(batches, seeds.draw(key, 1))
        batches += [] if self.drop_last else short
        # sort_key returns the items and not their places, so those are found by identity.
        index_of = dict(zip(map(id, backlog.held.values()), backlog.held, strict=True))
        if not all(map(index_of.__contains__, map(id, chain(*batches)))):
            return _Cut(batches, [list(backlog.held)] * len(batches), False)
        indices = [[*map(index_of.__getitem__, map(id, batch))] for batch in batches]
        return _Cut(batches, indices, len(index_of) == len(backlog.held))

    def _sorted(self, bucket: list[Any], backlog: Backlog) -> Sequence[Any]:
        if self.sort_key is None:
            return bucket
        count = len(bucket)
        try:
            result = sorted(bucket, key=len) if self.sort_key is len else self.sort_key(bucket)
            if not hasattr(result, "__iter__") or len(result := list(result)) != count:
                raise ValueError(f"sort_key must return its {count:,} items sorted, and gave {result!r:.60}.")
        except Exception as error:
            if self.sort_key is not len:
                error.add_note(
                    "sort_key takes a list and must return it sorted. "
                    "To sort by a key, pass lambda bucket: sorted(bucket, key=...)."
                )
            where = f"a bucket of the items {backlog.oldest:,} to {backlog.read - 1:,}"
            raise blame(error, self.label, where)  # noqa: B904 - it is chained
        return result


@dataclass(frozen=True, eq=False, repr=False)
class MaxTokenBucketize(_Windowed):
    max_token_count: float
    len_fn: Callable[[Any], Any] = len
    min_len: float = 0
    max_len: float | None = None
    include_padding: bool = False

    name = "max_token_bucketize"

    @property
    def traits(self) -> Trait:
        return (
            Trait.GATHERS
            | Trait.GROUPS_BY_CONTENT
            | Trait.PORTABLE.when(self.len_fn is len)
            | Trait.REREADS.when(self.buffer == BufferSpec(None))
        )

    @property
    def label(self) -> str:
        return f"max_token_bucketize({self.max_token_count})"

    def shape(self) -> dict[str, Any]:
        names = ("max_token_count", "min_len", "max_len", "include_padding")
        return limits(self.buffer) | {name: getattr(self, name) for name in names}

    def length(self, share: Share) -> Length:
        return ENDLESS if self.source.length(share) == ENDLESS else None

    def fill(self, backlog: Backlog) -> list[Any]:
        held, len_fn, min_len = backlog.held, self.len_fn, self.min_len
        max_len = self.max_token_count if self.max_len is None else self.max_len
        max_age, deadline = MAX_AGE * (self.buffer.buffer_size or sys.maxsize), ENDLESS
        room = self.buffer.buffer_size if self.buffer.max_bytes is None else None
        lengths: list[Any] = []
        for index in () if backlog.full else backlog.incoming:
            try:
                length = len_fn(held[index])
                fits = min_len <= length <= max_len
                if not fits and not length >= 0:
                    raise ValueError(f"len_fn must give a length of 0 or more, not {length!r}.")
            except Exception as error:
                raise blame(error, self.label, locate(backlog.input.trace(), held[index]))  # noqa: B904 - it is chained
            if fits:
                deadline = deadline if lengths else index + max_age
                lengths.append(length)
            elif self.max_len is None and length > max_len:
                raise DataError(
                    f"{self.label} cannot fit {locate(backlog.input.trace(), held[index])}, of length {length:,}, into "
                    f"a batch.\nPass max_len={max_len} to leave such items out, or raise max_token_count."
                )
            else:
                backlog.release(index)
            if index + 1 >= deadline or (len(held) >= room if room else backlog.full):
                break
        return lengths

    def batches(self, backlog: Backlog, filled: list[Any] | None, key: int) -> _Cut:
        held = backlog.held
        lengths = dict(zip(held, map(self.len_fn, held.values()) if filled is None else filled, strict=True))
        batch: list[int] = []
        cut, tokens, most, padded = [batch], 0, self.max_token_count, self.include_padding
        for index, length in sorted(lengths.items(), key=itemgetter(1)):
            tokens = length * (len(batch) + 1) if padded else tokens + length
            if tokens > most:
                cut.append(batch := [])
                tokens = length
            batch.append(index)
        cut = _shuffled(cut, key)
        return _Cut([[*map(held.__getitem__, batch)] for batch in cut], cut)
