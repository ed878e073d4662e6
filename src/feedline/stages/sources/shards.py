"""A Hugging Face `IterableDataset` that is split among the lanes by its shards, so that no lane reads all of it."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from feedline.core import seeds
from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.stage import Share, Stage, Trait
from feedline.core.stream import Cursor, drain
from feedline.stages.sources.kinds import hugging_face_steps, is_hugging_face_stream
from feedline.stages.sources.own_state import NO_STATE, Snapshots, iterate_from, resumes_by_state
from feedline.stages.sources.streamed import epoch_number

_ACROSS_SHARDS = {
    "Skip": ("skip()", "skip"),
    "Take": ("take()", "header"),
    "Repeat": ("repeat()", "cycle"),
    "Cycling": ("interleave_datasets(), or the shuffle() of datasets 5.0,", "mix or shuffle"),
}
"""Steps that give other rows when each shard is read alone: by a part of the class name, their name and ours."""


def sharded(data: Any, *, reread: bool) -> Sharded:
    """Check that reading `data` shard by shard gives the rows that reading it whole does."""
    if not is_hugging_face_stream(data):
        raise TypeError(f"by_shard=True takes a Hugging Face IterableDataset, not a {type(data).__name__}.")
    if getattr(data, "_distributed", None) is not None:
        raise ValueError(
            "This IterableDataset has been split by split_dataset_by_node, and a second split would lose rows.\n"
            "Leave that call out."
        )
    for step in hugging_face_steps(data):
        for part, (theirs, ours) in _ACROSS_SHARDS.items():
            if part in (step or ""):
                raise ValueError(
                    f"by_shard=True reads each shard alone, where this IterableDataset's {theirs} would give other "
                    f"rows.\nLeave it out and use feedline's {ours}, or leave by_shard out."
                )
    return Sharded(data, data.num_shards, reread or not resumes_by_state(data))


class ShardPart(NamedTuple):
    """The rows of one shard whose number modulo the count of lanes is in `rows`."""

    shard: int
    rows: range


def deal(order: list[int], share: Share) -> list[ShardPart]:
    """One lane's part of the shards.

    Each lane gets equally many whole shards. Those left over are each cut into as many slices as there are lanes, and
    a lane takes a run of neighbouring slices, so it opens at most two shards that it does not use in full.
    """
    lane, lanes = share
    left_over = len(order) % lanes
    whole = len(order) - left_over
    pieces = [ShardPart(shard, range(lanes)) for shard in order[lane:whole:lanes]]
    for number, shard in enumerate(order[whole:]):
        first = lane * left_over - number * lanes
        if rows := range(max(first, 0), min(first + left_over, lanes)):
            pieces.append(ShardPart(shard, rows))
    return pieces


@dataclass(frozen=True, eq=False, repr=False)
class Sharded(Stage):
    data: Any
    shards: int
    reread: bool
    """Restore by reading the current shard again from its start."""

    name = "shards"
    per_lane = True

    @property
    def traits(self) -> Trait:
        return Trait.USER_SOURCE | Trait.PORTABLE | Trait.VARIES_BY_EPOCH

    @property
    def label(self) -> str:
        return f"items({type(self.data).__name__}, by_shard=True)"

    @property
    def draws(self) -> bool:
        return True

    def shape(self) -> dict[str, Any]:
        return {"shards": self.shards, "resume": "reread" if self.reread else "state"}

    def open(self, ctx: Context, mark: Any) -> Cursor:
        reading = _Reading(self, ctx, mark)
        return Cursor(reading.items(), reading.mark)


class _Reading:
    def __init__(self, stage: Sharded, ctx: Context, mark: Any) -> None:
        self._stage, self._ctx = stage, ctx
        # As the library does: the listed order at first, and another in each later epoch.
        shuffled = seeds.permutation(ctx.key(whole=True), stage.shards).tolist() if any(ctx.passes) else None
        self._pieces = deal(shuffled or list(range(stage.shards)), ctx.share)
        mark = mark or {"piece": 0, "state": None, "at": 0, "read": 0}
        self._piece, self._read = int(mark["piece"]), int(mark["read"])
        self._saved = Snapshots(mark["state"], int(mark["at"]))
        self._shard: Any = None

    def _open_shard(self, number: int) -> Iterator[Any]:
        saved = self._saved
        self._shard = self._stage.data.shard(self._stage.shards, number)
        self._shard.set_epoch(epoch_number(self._ctx))
        rows = iterate_from(self._shard, saved.state if saved.at else NO_STATE)
        if (behind := self._read - saved.at) != drain(rows, behind):
            raise self._ctx.diverged(f"shard {number} ended before the saved position")
        return rows

    def items(self) -> Iterator[Any]:
        lanes = self._ctx.share.lanes
        for number, own in self._pieces[self._piece :]:
            try:
                for row in self._open_shard(number):
                    self._read += 1
                    if (self._read - 1) % lanes in own:
                        yield row
            except FeedlineError:
                raise
            except Exception as error:
                error.add_note(f"In {self._stage.label}, on row {self._read:,} of shard {number}.")
                raise
            self._piece, self._read, self._saved, self._shard = self._piece + 1, 0, Snapshots(), None

    def mark(self) -> dict[str, Any]:
        saved = self._saved
        if self._shard is not None and not self._stage.reread:
            saved.update(self._shard, self._read)
        return {"piece": self._piece, "state": saved.state, "at": saved.at, "read": self._read}
