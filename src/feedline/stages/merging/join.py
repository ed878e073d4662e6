"""`zip_with_iter`: a join by key, in the order of its left side."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from feedline.core.backlog import Backlog
from feedline.core.buffers import BufferSpec, limits
from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.lineage import Lineage, Order
from feedline.core.origins import MadeOf
from feedline.core.stage import Length, Share, Trait, anywhere, function_name
from feedline.core.stream import Cursor, Stream
from feedline.core.traces import Summed, Trace, blame, locate
from feedline.stages.merging.inputs import Merge
from feedline.stages.merging.matched_keys import MatchedKeys

REMEMBERED_KEYS = 100_000


# The second base of each is what TorchData raises, which ported programs catch.
class MissingKeyError(DataError, BufferError):
    pass


class RepeatedKeyError(DataError, ValueError):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Join(Merge):
    key_fn: Callable[[Any], Hashable]
    ref_key_fn: Callable[[Any], Hashable]
    keep_key: bool
    buffer: BufferSpec
    """It only raises, so it is no part of the shape."""

    name = "zip_with_iter"

    @property
    def traits(self) -> Trait:
        return Trait.KEEPS_NUMBERS | Trait.REREADS

    @property
    def label(self) -> str:
        return f"zip_with_iter({', '.join(f'{name}={value}' for name, value in limits(self.buffer).items())})"

    def length(self, share: Share) -> Length:
        return self.sources[0].length(share)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        left = ctx.open(self.sources[0], None if mark is None else mark["input"])
        ref = Backlog(ctx, self.sources[1], self.buffer, None if mark is None else mark["ref"])
        matched = MatchedKeys(self._window(), None if mark is None else mark.get("matched"))

        def take_mark() -> dict[str, Any]:
            return {"input": left.position(), "ref": ref.mark(), "matched": matched.mark()}

        def trace() -> Trace:
            number, before, by = left.trace()
            return number, Summed(before, ref.checksum.total) if ref.checksum else before, by

        lineage = _Pairs(left, ref, 0 if mark is None else int(mark["input"]["count"]) - ctx.start)
        return Cursor(_Matching(self, left, ref, matched).items(lineage), take_mark, trace=trace, lineage=lineage)

    def _window(self) -> int | None:
        """How far apart two uses of a key must be not to count as a repeat. Under a `cycle` keys rightly come again."""
        size = self.buffer.buffer_size or (10_000 if self.buffer.max_bytes else None)
        return size if size is None or anywhere(Trait.REOPENS, self) else max(size, REMEMBERED_KEYS)


class _Pairs(Order):
    """Output `k` is the item `k + offset` of the left side, and the item of ref that is logged for it."""

    def __init__(self, left: Stream, ref: Backlog, offset: int) -> None:
        super().__init__(ref.input, ref.held_from)
        self._left, self._offset = self.reads(left), offset

    def made_of(self, outputs: Sequence[int]) -> list[MadeOf]:
        lefts = self._left.made_of([output + self._offset for output in outputs])
        if (matches := self._entries_of(outputs)) is None:
            return super().made_of(outputs)
        return [[left, match] for left, match in zip(lefts, self.input.made_of(matches), strict=True)]

    def needs(self, source: Lineage) -> int:
        return self.wanted() + self._offset if source is self._left else super().needs(source)


class _Matching:
    def __init__(self, stage: Join, left: Stream, ref: Backlog, matched: MatchedKeys) -> None:
        self._stage, self._left, self._ref, self._matched = stage, left, ref, matched
        self._waiting: dict[Hashable, int] = {}

    def _key(self, fn: Callable[[Any], Hashable], item: Any, stream: Stream) -> Hashable:
        try:
            hash(key := fn(item))
        except Exception as error:
            raise blame(error, self._stage.label, locate(stream.trace(), item))  # noqa: B904 - it is chained
        return key

    def items(self, lineage: _Pairs) -> Iterator[Any]:
        stage, left, ref, matched = self._stage, self._left, self._ref, self._matched
        self._waiting = {self._key(stage.ref_key_fn, item, ref.input): index for index, item in ref.held.items()}
        for item in left.items:
            key = self._key(stage.key_fn, item, left)
            if key in matched:
                raise self._repeated(key, "the left side", left)
            index = self._waiting.pop(key) if key in self._waiting else self._seek(key)
            pair = item, ref.release(index)
            lineage.append(index)
            matched.add(key)
            yield (key, pair) if stage.keep_key else pair

    def _seek(self, wanted: Hashable) -> int:
        stage, ref = self._stage, self._ref
        while True:
            full = ref.full
            if (index := ref.pull()) is None:
                raise MissingKeyError(
                    f"{stage.label} found no match in ref for the key {wanted!r}, of {locate(self._left.trace())}.\n"
                    "Each key on the left must come once there, and once in ref. Filter out those that do not."
                )
            if (key := self._key(stage.ref_key_fn, ref.held[index], ref.input)) == wanted:
                return index
            if key in self._waiting or key in self._matched:
                raise self._repeated(key, "ref", ref.input)
            if full:
                raise BufferError(
                    f"{stage.label} is full: it holds {len(self._waiting):,} items of ref, and none has the key "
                    f"{wanted!r}.\nBring the two sides into a closer order, or raise buffer_size "
                    "(None removes the limit)."
                )
            self._waiting[key] = index

    def _repeated(self, key: Hashable, side: str, stream: Stream) -> RepeatedKeyError:
        return RepeatedKeyError(
            f"{self._stage.label} met the key {key!r} twice in {side}, the second time on {locate(stream.trace())}.\n"
            "Make the keys unique, or gather the items of each key with groupby first."
        )


@dataclass(frozen=True)
class Merged:
    """Applies `merge_fn` to a join's pairs. As a map of its own, it can run on workers."""

    fn: Callable[[Any, Any], Any]
    keep_key: bool

    @property
    def __name__(self) -> str:
        return function_name(self.fn)

    def __call__(self, joined: Any) -> Any:
        return (joined[0], self.fn(*joined[1])) if self.keep_key else self.fn(*joined)
