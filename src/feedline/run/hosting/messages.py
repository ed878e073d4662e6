"""What the trainer's process and a host say to each other about one lane."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from feedline.core.journals import Journals
from feedline.core.stage import Share
from feedline.core.traces import Trace
from feedline.run.hosting.same_files import Samples
from feedline.workers.failures import Caught
from feedline.workers.pool import Lost


class Opening(NamedTuple):
    """All that a host needs to open a lane where the trainer stands in it."""

    seed: int
    epoch: int
    timeout: float | None
    marks_every_item: bool
    journals: Journals
    lane: int
    lanes: int
    share: Share
    passes: tuple[int, ...]
    readings: tuple[str, ...]
    position: Any
    """As a checkpoint holds it, or `None` for the start."""
    fatal: Lost | None
    own: range | None
    """The items that go to this rank, if others share the lane."""
    files: Samples | None
    """What the trainer finds in the plan's files, if the host may be on another machine."""


class Request(NamedTuple):
    key: int
    """Names one opening of a lane."""
    serial: int
    """Counts that opening's requests. A host that finds one missing has lost the lane, and answers `None`."""
    opening: Opening | None = None
    skip: int = 0
    """Items to pass over. With 0 the request is for items, until their work or their size reaches the limits below."""
    seconds: float = 0.0
    max_bytes: int = 0
    spacing: int = 1
    """The items from one position to the next."""
    wanted: int = 0
    """The first item whose origins the trainer may still ask for."""
    with_origins: bool = False


class OriginsRequest(NamedTuple):
    """Asks what the items from `start` on were made of, as far as the host has read. It leaves the lane as it is."""

    key: int
    start: int


class PackedOrigins(NamedTuple):
    items: range
    pickled: bytes


CLOSE = -1
"""The serial of a request that closes the lane."""

Event = tuple[Any, ...]
"""A kind and its arguments: something that happened beside an item, and has to happen again in the trainer."""


class Piece(NamedTuple):
    """Items that were read together. A piece with an `error`, or that has `ended`, is the lane's last."""

    items: list[Any]
    traces: Sequence[Trace]
    events: dict[int, list[Event]]
    nbytes: int
    outputs: int
    skip: int
    """With `outputs`, the position after the piece. Its mark is in `Reply.marks`."""
    ended: bool = False
    error: Caught | None = None


class PackedMarks(NamedTuple):
    pickled: bytes
    """A list with each piece's mark, in which each list of `SharedNumbers` is replaced by a key to `growth`."""
    growth: dict[int, bytes]
    """For each of those lists, the bytes of the numbers that the last reply did not have."""


class Reply(NamedTuple):
    pieces: list[Piece]
    marks: PackedMarks
    skipped: int
    restarts: int
    """How many workers of the host's own pool have been replaced since its last reply."""
    origins: PackedOrigins | None
