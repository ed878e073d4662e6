"""What all the stages of one run share. A run is one reading of a plan, for one epoch.

A run has two modes that a stage may have to know about, and both are on `RunState`:

- `replay.active`: a checkpoint is being restored, so the items that are read now were read before it was saved.
- `marks_every_item`: an input cannot repeat itself, so a position may not be "an earlier mark, and so many items on".
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar

from feedline.core.journals import Journals, SkipIndex, needed
from feedline.core.marks import Floors, Position, encode
from feedline.core.terminal import log

if TYPE_CHECKING:
    from feedline.core.stream import Stream

__all__ = ["Journals", "Replay", "Resources", "RunState"]

T = TypeVar("T")

_TRIM_EVERY = 1024
"""The fewest new journal entries between two attempts to drop old ones."""


class Resources:
    """Things that are made on first use and closed together, such as pools and memory caches."""

    def __init__(self) -> None:
        self._made: dict[Hashable, Any] = {}
        self._lock = threading.RLock()

    def get(self, key: Hashable, make: Callable[[], T]) -> T:
        with self._lock:
            if key not in self._made:
                self._made[key] = make()
            made: T = self._made[key]
            return made

    def retire(self, key: Hashable) -> None:
        """Close one thing, so that `get` makes it anew. It stays among the `values`, for the sake of its counts."""
        with self._lock:
            if (retired := self._made.pop(key, None)) is None:
                return
            self._made[object()] = retired
        retired.close()

    def values(self) -> list[Any]:
        return list(self._made.values())

    def close(self) -> None:
        made, self._made = self._made, {}
        with ExitStack() as stack:
            for resource in made.values():
                if hasattr(resource, "close"):
                    stack.callback(resource.close)


class Replay:
    """The start of a resumed run, in which stages read items again to fill their buffers and to find their place."""

    def __init__(self) -> None:
        self.active = False
        self._on_demand = False
        self._afterwards: list[Callable[[], None]] = []

    @contextmanager
    def under_way(self, active: bool = True) -> Iterator[None]:
        """Run a plan's restores within this block. A run that starts afresh has restores too, but is not `active`."""
        self.active = active
        try:
            yield
            for finish in self._afterwards:
                finish()
        finally:
            self.active = False
            self._afterwards.clear()

    def afterwards(self, finish: Callable[[], None], *, first: bool = False) -> None:
        """Call `finish` when every stage has been restored, as the last step of the replay."""
        self._afterwards.insert(0 if first else len(self._afterwards), finish)

    def forbid_read_ahead(self) -> None:
        """For a stage whose output changes when the replay ends, such as a mix with new weights."""
        self._on_demand = True

    @property
    def allows_read_ahead(self) -> bool:
        return not (self.active and self._on_demand)


@dataclass(eq=False)
class RunState:
    seed: int = 0
    epoch: int = 0
    resources: Resources = field(default_factory=Resources)
    """They outlive the run when a loader owns them."""
    timeout: float | None = None
    journals: Journals = field(default_factory=dict)
    skips: int = 0
    """How many errors have been skipped, in earlier epochs too."""
    replay: Replay = field(default_factory=Replay)
    marks_every_item: bool = False
    """Set by a stage when it opens, and never cleared."""
    shared: dict[Hashable, Any] = field(default_factory=dict)
    """Where the stages of one run keep what they have in common."""
    observer: Callable[[Stream], None] | None = None
    """Sees each stream before its consumer does, and may wrap its `items`."""
    _indexes: dict[tuple[int, str], SkipIndex] = field(default_factory=dict, init=False)
    _indexing: threading.Lock = field(default_factory=threading.Lock, init=False)
    _until_trim: int = field(default=_TRIM_EVERY, init=False)
    _floors: Floors = field(default_factory=dict, init=False)

    # Stages change the journals and the count of skips only through these two. Where a lane runs in a worker process,
    # each call is made again on the trainer's own `RunState`, so the arguments have to be plain data.

    def record(self, lane: int, journal: str, entry: list[Any]) -> None:
        self.journals.setdefault(lane, {}).setdefault(journal, []).append(entry)
        self._until_trim -= 1

    def count_skip(self, message: str) -> None:
        self.skips += 1
        log.warning("%s", message)

    def skipped_in(self, lane: int, journal: str, passes: tuple[int, ...]) -> set[int]:
        """Where a stage has skipped errors in one pass, according to its journal."""
        if not (entries := self.journals.get(lane, {}).get(journal)):
            return set()
        with self._indexing:
            if (index := self._indexes.get((lane, journal))) is None or index.entries is not entries:
                index = self._indexes[lane, journal] = SkipIndex(entries)
            return index.in_pass(passes)

    def trim_journals(self, position: Position) -> None:
        """Now and then, drop the skips that the consumer has left behind. It is cheap enough to call for each mark."""
        if self._until_trim > 0 or self.observer is not None:  # An observer counts the entries.
            return
        # It goes by the position of the last trim, since an older one than the latest may yet be saved or replayed.
        floors, self._floors = self._floors, {}
        encode(position, self._floors)
        kept, count = needed(self.journals, floors), 0
        for lane, named in list(self.journals.items()):
            for name, entries in list(named.items()):
                if entries and isinstance(entries[-1][-1], int):  # Other journals are their stages' to keep short.
                    named[name] = kept.get(lane, {}).get(name, [])
                    count += len(named[name])
        self._until_trim = max(_TRIM_EVERY, count // 2)
