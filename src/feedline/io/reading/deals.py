"""A deal: a run of a reader's paths that is divided among the lanes in one go.

Every lane needs the same deals. With 100,000 files, working one out takes far longer than a lane needs to start on its
part, so the lanes in one process share them.
"""

import json
import threading
import zlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from feedline.core.context import Context
from feedline.core.errors import DataError
from feedline.core.stage import ENDLESS, WHOLE, Stage, Trait, walk
from feedline.io.formats.format import BEGINNING
from feedline.io.listing import sizes_of
from feedline.io.reading.dealing import Dealing, Part
from feedline.io.reading.paths import PathInput, names_check
from feedline.io.reading.settings import ReadSettings
from feedline.io.remote import is_url, redact

_FILES_IN_A_DEAL = 4096
# Up to here, counting the records takes no time, and sizes would say little about so few.
_COUNTED_BYTES = 1 << 20
_COUNTED_FILES = 256
_UNKNOWN_WEIGHT = 1 << 30


@dataclass(eq=False)
class Deal:
    first: int
    """The index in the input of its first path."""
    paths: list[str]
    names_check: int
    is_last: bool
    """The input is known to end after it."""
    dealing: Dealing | None = None
    """None where there is one lane."""
    weights_check: int = 0
    counted: bool = False
    """The weights are numbers of records, and not of bytes."""

    @property
    def end(self) -> int:
        return self.first + len(self.paths)

    def parts(self, lane: int) -> list[Part]:
        return [Part(0)] if self.dealing is None else self.dealing.parts(lane)


class _SharedDeals:
    """The deals of one reader stage that a lane in this process is still reading."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.deals: WeakValueDictionary[tuple[int, int], Deal] = WeakValueDictionary()


def _may_stay_unread(stage: Stage) -> bool:
    """A lane that takes a deal from another reads no paths. That must not change a count of skips or hold up a fork."""
    has_no_side_effect = not stage.inputs or stage.traits & (Trait.ITEMWISE | Trait.NO_POSITION | Trait.PORTABLE)
    return bool(has_no_side_effect) and Trait.SKIPS_ERRORS not in stage.traits


class Dealer:
    """Makes one lane's deals from its paths, unless another lane has made them already.

    With one lane, each path is a deal of its own. With more, a deal takes all the paths, or a few thousand if they may
    never end. A path that comes again starts a new deal, so that each pass of a cycled input is dealt by itself.
    """

    def __init__(self, ctx: Context, stage: ReadSettings, paths: PathInput, lanes: int) -> None:
        self._ctx, self._stage, self._paths, self._lanes = ctx, stage, paths, lanes
        self.shares = lanes > 1 and all(map(_may_stay_unread, walk(stage.source)))
        self._shared = ctx.run.resources.get(("deals", stage), _SharedDeals) if self.shares else None
        self._pass = ctx.key(whole=True) if self.shares else 0
        is_finite = stage.source.length(WHOLE) not in (None, ENDLESS)
        self._most_paths = 1 if lanes == 1 else ENDLESS if is_finite else max(_FILES_IN_A_DEAL, 16 * lanes)

    def deal(self, first: int, end: int | None = None, *, is_last: bool = False) -> Deal | None:
        """Return the deal that starts at `first`, where the paths must stand, or None if they end there.

        A restore gives the `end` that the deal had, and says whether it was the last.
        """
        if self._shared is None or (end is not None and self._paths.reads_from_start):
            return self._make(first, end, is_last)
        with self._shared.lock:
            deal = self._shared.deals.get((self._pass, first))
            if (deal is None or end not in (None, deal.end)) and (deal := self._make(first, end, is_last)):
                self._shared.deals[self._pass, first] = deal
            return deal

    def _make(self, first: int, end: int | None, is_last: bool) -> Deal | None:
        if end is None:
            paths, is_last = self._take_paths()
        else:
            paths = list(self._paths.take_again(end))
            if is_last and self._paths.take() is not None:
                raise self._ctx.diverged(f"its paths go on past the {end:,} that there had been")
        if not paths:
            return None
        deal = Deal(first, paths, names_check(paths, first), is_last)
        if self._lanes > 1:
            weights, deal.counted = self._weigh(paths)
            deal.dealing = Dealing(weights, self._lanes)
            deal.weights_check = zlib.crc32(json.dumps(weights).encode())
        return deal

    def _take_paths(self) -> tuple[list[str], bool]:
        """Return the paths of the next deal, and whether the input ended after them."""
        paths: dict[str, None] = {}
        while len(paths) < self._most_paths:
            if (path := self._paths.take()) is None:
                return list(paths), True
            if path in paths:
                self._paths.put_back(path)
                break
            paths[path] = None
        return list(paths), False

    def _weigh(self, paths: list[str]) -> tuple[list[int], bool]:
        """Return what to balance, and whether it is the number of records, and not of bytes."""
        listed, storage = self._stage.known.sizes, self._stage.storage
        unlisted = [path for path in paths if path not in listed]
        located = [path if is_url(path) else storage.locate(path) for path in unlisted]
        found = sizes_of(located, storage.options, storage.cache_dir)
        looked_up = dict(zip(unlisted, found, strict=True))
        sizes = [listed[path] if path in listed else looked_up[path] for path in paths]
        known = [size for size in sizes if size is not None]
        if len(known) == len(paths) <= _COUNTED_FILES and sum(known) <= _COUNTED_BYTES:
            counts = self._ctx.run.resources.get(("records in files", self._stage.node), dict[Any, int])
            for file in zip(paths, sizes, strict=True):
                if file not in counts:
                    counts[file] = sum(self._block_lengths(*file)) if file[1] else 0
            return [counts[file] for file in zip(paths, sizes, strict=True)], True
        usual = sum(known) // len(known) if known else _UNKNOWN_WEIGHT
        return [usual if size is None else size for size in sizes], False

    def _block_lengths(self, path: str, size: int | None) -> Iterator[int]:
        format = self._stage.format
        # The lanes that read the file report its damage.
        with self._stage.storage.open(path, size) as file, suppress(DataError):
            for block in format.blocks(format.open(file, redact(path), seekable=file.seekable()), BEGINNING, None):
                yield len(block.items)
