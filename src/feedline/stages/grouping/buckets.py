"""`bucketbatch` and `max_token_bucketize`: fill a window, sort it, cut it into batches, and shuffle those.

A buffer that always lets out its shortest item fills up with long ones, and then no longer sorts anything. Windows keep
working, and no item outstays its window.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from feedline.core import seeds
from feedline.core.backlog import MAX_AGE, Backlog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.stage import ENDLESS, Length, Share, Trait, Unary
from feedline.core.stream import Cursor
from feedline.core.traces import blame, locate

T = TypeVar("T")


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

    def batches(self, backlog: Backlog, filled: Any, key: int) -> list[list[Any]]:
        raise NotImplementedError

    def open(self, ctx: Context, mark: Any) -> Cursor:
        backlog = Backlog(ctx, self.source, self.buffer, None if mark is None else mark["backlog"])
        given, key = 0 if mark is None else int(mark["given"]), ctx.key()

        def items() -> Iterator[list[Any]]:
            nonlocal given
            while True:
                filled = None if backlog.held else self.fill(backlog)
                if not backlog.held:
                    return
                # The whole window stays held until its last batch, since a restore needs it all to cut it alike.
                batches = self.batches(backlog, filled, seeds.draw(key, backlog.oldest))
                for batch in batches[given:-1]:
                    given += 1
                    yield batch
                given = 0
                for index in list(backlog.held):
                    backlog.release(index)
                del batches[:-1]
                yield from batches

        return Cursor(items(), lambda: {"backlog": backlog.mark(), "given": given}, trace=backlog.trace)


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
        return Trait.PORTABLE.when(self.sort_key in (None, len, sorted))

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
        while len(held) < window and (len(held) % size or not backlog.full) and backlog.pull() is not None:
            pass

    def batches(self, backlog: Backlog, filled: None, key: int) -> list[list[Any]]:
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
        return batches if self.drop_last else batches + short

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
        return Trait.PORTABLE.when(self.len_fn is len) | Trait.REREADS.when(self.buffer == BufferSpec(None))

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
        lengths: list[Any] = []
        while not backlog.full and backlog.read < deadline and (index := backlog.pull()) is not None:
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
        return lengths

    def batches(self, backlog: Backlog, filled: list[Any] | None, key: int) -> list[list[Any]]:
        items = list(backlog.held.values())
        lengths = list(map(self.len_fn, items)) if filled is None else filled
        batches: list[list[Any]] = [[]]
        tokens = 0
        for at in sorted(range(len(items)), key=lengths.__getitem__):
            tokens = lengths[at] * (len(batches[-1]) + 1) if self.include_padding else tokens + lengths[at]
            if tokens > self.max_token_count:
                batches.append([])
                tokens = lengths[at]
            batches[-1].append(items[at])
        return _shuffled(batches, key)
