"""The fields of the reader stage. They stand apart from it so that the parts of an open reader need not import it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from feedline.core.skips import SkipPolicy
from feedline.core.stage import Unary
from feedline.io.formats.format import Format
from feedline.io.listing import Listing
from feedline.io.reading.opening import Storage


@dataclass(frozen=True, eq=False, repr=False)
class KnownPaths:
    """What the stages before a reader tell about its files, without being run."""

    listings: Sequence[Listing] = ()
    lists: Sequence[Sequence[Any]] = ()
    """The user's own lists of paths, as in `items(paths)`."""

    @cached_property
    def sizes(self) -> dict[str, int | None]:
        sizes: dict[str, int | None] = {}
        for listing in self.listings:
            sizes.update(zip(listing.paths, listing.sizes, strict=True))
        return sizes

    def __reduce__(self) -> tuple[Any, ...]:
        return KnownPaths, (self.listings, self.lists)


@dataclass(frozen=True, eq=False, repr=False)
class ReadSettings(Unary):
    """Its input gives the paths."""

    title: str
    format: Format
    interleave: int = 1
    policy: SkipPolicy | None = None
    storage: Storage = field(default_factory=Storage)
    known: KnownPaths = field(default_factory=KnownPaths)
    dealt: bool = False
    """Takes all the paths, and reads its lane's part of them."""
