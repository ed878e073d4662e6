"""Writing one stream of items as shards, from its start or after its last whole shard."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from feedline.core.errors import StateError
from feedline.core.stream import drain
from feedline.core.terminal import log
from feedline.io.remote import redact
from feedline.io.writing.notes import Progress, cannot_resume, claim_pattern
from feedline.io.writing.shards import ShardSpec, ShardWriter, checksum_of
from feedline.loader.loader import Loader

_ITEMS_BETWEEN_STATES = 1024


@dataclass
class WritingJob:
    """Writes one stream of items."""

    spec: ShardSpec
    resume: bool
    lane: int = 0
    lanes: int = 1
    rank: int | None = None
    """Given where other ranks may have been handed the same pattern."""
    split: bool = False
    """Whether those ranks are known to have other items."""

    def run(self, source: Iterable[Any], show: Callable[[int], None]) -> list[str]:
        destination = self.spec.destination
        writer = ShardWriter(self.spec, self.lane, self.lanes)
        note = destination.note_path("progress", self.lane)
        loader = source if isinstance(source, Loader) else None
        limits = {"max_items": self.spec.max_items, "max_bytes": self.spec.max_bytes}
        settings = {**limits, "lanes": self.lanes, "types": writer.encoder.learned(), "loader": loader is not None}
        if self.rank is not None and self.split:
            claim_pattern(destination, self.rank)
        saved = Progress.load(destination, note, settings) if self.resume else None
        if saved is not None:
            self._restore(saved, note, writer, loader)
        if saved is None or not saved.finished or loader is None:
            with _opened(source) as items:
                if saved is not None and loader is None and drain(items, saved.behind) < saved.behind:
                    raise cannot_resume(note, f"the input has fewer than the {saved.behind:,} items that were written")
                counted = _Counted(loader if self.resume else None, writer.items, show)
                for finished in self._write(counted.items(items), writer, fresh=saved is None):
                    if self.resume:
                        written = writer.shards, writer.items, writer.encoder.learned()
                        Progress(settings, *written, *counted.place_at(writer.items), finished).save(destination, note)
                    elif not writer.shards:
                        destination.delete(note)
        if (destination.numbered or not writer.shards) and destination.exists(stale := writer.path(writer.shards)):
            advice = "Delete such shards, or a pattern will read them too."
            log.warning("%s is left from an earlier run. %s", redact(stale), advice)
        return list(map(writer.path, range(writer.shards)))

    def _write(self, items: Iterator[Any], writer: ShardWriter, *, fresh: bool) -> Iterator[bool]:
        """Yield whether the job is finished: before a fresh job writes, after each whole shard, and at the end."""
        checksums = []
        if fresh and self.rank is not None and not self.split and (first := list(islice(items, 1))):
            checksums.append(checksum_of(self.spec.new_encoder().prepare(first[0], 0)[0]))
            claim_pattern(self.spec.destination, self.rank, checksums)
            items, writer.checksum = chain(first, items), 0
        if fresh:
            yield False
        for _ in writer.write(items):
            yield False
        if self.rank is not None and writer.checksum is not None:
            claim_pattern(self.spec.destination, self.rank, [*checksums, writer.checksum])
        yield True

    def _restore(self, saved: Progress, note: str, writer: ShardWriter, loader: Loader[Any] | None) -> None:
        destination = self.spec.destination
        if saved.shards:
            existing = set(destination.existing())
            lost = [path for path in map(writer.path, range(saved.shards)) if path not in existing]
            lost += [path for path in writer.paths_of(saved.shards - 1)[1:] if not destination.exists(path)]
            if lost:
                raise cannot_resume(note, f"{redact(lost[0])} was written, and is gone")
        writer.shards, writer.items = saved.shards, saved.items
        if saved.learned is not None:
            writer.encoder.recall(saved.learned)
        if loader is not None:
            try:
                loader.load_state_dict(saved.state or {})
            except StateError as error:
                raise cannot_resume(note, str(error).partition("\n")[0].rstrip(".")) from error
            if not saved.finished:
                loader.advance(saved.behind)


@contextmanager
def _opened(source: Iterable[Any]) -> Iterator[Iterator[Any]]:
    """An iterator that is closed afterwards, unless it is the user's own."""
    items = iter(source)
    try:
        yield items
    finally:
        if items is not source and hasattr(items, "close"):
            items.close()


class _Counted:
    """Counts the items that are read, and keeps a recent state of their loader.

    A shard that is limited in bytes ends only when the next item has been read, so the loader's own state is then one
    item too far. The one before that is not worth taking for every item.
    """

    def __init__(self, loader: Loader[Any] | None, count: int, show: Callable[[int], None]) -> None:
        self._loader, self._count, self._show = loader, count, show
        self._states = [(0, None) if loader is None else (count, loader.state_dict())] * 2

    def items(self, items: Iterator[Any]) -> Iterator[Any]:
        for item in items:
            self._count += 1
            self._show(self._count)
            if self._loader is not None and not self._count % _ITEMS_BETWEEN_STATES:
                self._states = [self._states[1], (self._count, self._loader.state_dict())]
            yield item
        self._loader = None  # Its state is now that of the next epoch.

    def place_at(self, count: int) -> tuple[dict[str, Any] | None, int]:
        """A state from which the first `count` items can be passed over, and how many of them are left from there."""
        if self._loader is not None and count == self._count:
            return self._loader.state_dict(), 0
        at, state = self._states[self._states[1][0] <= count]
        return state, count - at
