"""The stages behind `files` and the readers."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from feedline.core.context import Context
from feedline.core.indices import Indices
from feedline.core.skips import SkipPolicy
from feedline.core.stage import ENDLESS, WHOLE, Length, Share, Splitter, Stage, Trait, Unary, pinned, walk
from feedline.core.stream import Cursor, Following
from feedline.io.formats.file_list import FileList
from feedline.io.formats.format import Format
from feedline.io.listing import Listing
from feedline.io.reading.cursor import FileReader
from feedline.io.reading.opening import Storage
from feedline.io.reading.settings import KnownPaths, ReadSettings
from feedline.stages.shuffle import Permute


@dataclass(frozen=True, eq=False, repr=False)
class Files(Stage):
    listing: Listing
    storage_options: Mapping[str, Any] | None = None

    name = "files"

    @property
    def label(self) -> str:
        return f"files({self.listing})"

    @property
    def indexed(self) -> bool:
        return True

    def shape(self) -> dict[str, Any]:
        return self.listing.shape()

    def length(self, share: Share) -> Length:
        return len(self.listing.paths)

    def between_files(self, start: int, stop: int) -> Files:
        """The same stage over a part of its listing."""
        return replace(self, listing=self.listing.between(start, stop))

    def take(self, indices: Indices) -> Stage:
        return replace(
            indices, table=self.listing.paths, fixed_table=self.listing.seen_by_workers, made_at=self.made_at
        )


@dataclass(frozen=True, eq=False, repr=False)
class Read(ReadSettings):
    """The records of the files that its input names."""

    name = "read"

    @property
    def traits(self) -> Trait:
        return (
            Trait.READS_FILES
            | Trait.SKIPS_ERRORS.when(self.policy)
            | Trait.PORTABLE.when(self.policy is None or not callable(self.policy.on_error))
        )

    @property
    def label(self) -> str:
        return f"{self.title}({f'interleave={self.interleave}' * (self.interleave > 1)})"

    def shape(self) -> dict[str, Any]:
        return {"reader": self.title, "interleave": self.interleave, **self.format.shape()}

    @property
    def _one_for_each(self) -> bool:
        return self.format.one_record_per_file and self.policy is None

    @property
    def indexed(self) -> bool:
        return self._one_for_each and self.source.indexed

    def take(self, indices: Indices) -> Stage:
        return self.over(self.source.take(indices))

    def length(self, share: Share) -> Length:
        paths = self.source.length(share)
        return paths if self._one_for_each or paths == ENDLESS else None

    def split(self, part: Splitter) -> Stage:
        if pinned(self.source) or self.format.one_record_per_file:
            return self.over(part(self.source))
        return replace(self, source=AllPaths(self.source, made_at=self.made_at), dealt=True)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        reading = FileReader(ctx, self, mark)
        return Cursor(chain.from_iterable(reading.runs()), reading.mark, trace=reading.trace, lineage=reading.lineage)


def selected(listing: Listing, format: Format, storage: Storage) -> tuple[Listing, Format]:
    """The files that a format chooses in place of those of a listing, and the format for reading them."""
    files = FileList(listing.paths, listing.sizes, storage.open, storage.options, storage.cache_dir)
    paths, format = format.select(files)
    if tuple(paths) == listing.paths:
        return listing, format
    if not paths:
        raise FileNotFoundError(f"{listing} names no shard.\nCheck the path, and that writing it was finished.")
    files.look_for(paths)
    for path in paths:
        if path not in files.sizes:
            raise FileNotFoundError(
                f"{files.name(path)} is missing, though the folder's own list names it.\nCopy all its files."
            )
    return replace(listing, paths=tuple(paths), sizes=tuple(files.sizes[path] for path in paths)), format


def with_selected_files(paths: Stage, format: Format, storage: Storage) -> tuple[Stage, Format]:
    """Apply `selected` to a pipe of paths, if that is a listing or a shuffle of one."""
    files = paths.source if isinstance(paths, Permute) else paths
    if not isinstance(files, Files):
        return paths, format
    storage = replace(storage, options=storage.options or files.storage_options)
    listing, format = selected(files.listing, format, storage)
    if listing is files.listing:  # The plan may use these stages elsewhere too, and has to know that they are the same.
        return paths, format
    chosen = replace(files, listing=listing)
    return chosen if files is paths else paths.over(chosen), format


def read_stage(
    paths: Stage, title: str, format: Format, interleave: int, policy: SkipPolicy | None, storage: Storage
) -> Read:
    """A reader of `paths` that uses what is known of them: sizes, their folder, and how to reach URLs."""
    listings: list[Listing] = []
    lists: list[Any] = []
    for stage in walk(paths):
        if isinstance(stage, Files):
            listings.append(stage.listing)
            options, folder = storage.options or stage.storage_options, storage.folder or stage.listing.folder
            storage = replace(storage, options=options, folder=folder)
        elif _is_list_of_paths(data := getattr(stage, "data", None)):
            lists.append(data)
    return Read(paths, title, format.for_listings(listings), interleave, policy, storage, KnownPaths(listings, lists))


def _is_list_of_paths(data: Any) -> bool:
    is_list = isinstance(data, list | tuple) or (getattr(data, "ndim", None) == 1 and hasattr(data, "tolist"))
    return is_list and len(data) > 0 and all(isinstance(item, str | os.PathLike) for item in data)


@dataclass(frozen=True, eq=False, repr=False)
class AllPaths(Unary):
    """Gives every lane the whole of its input, in the same order."""

    name = "all paths"

    @property
    def traits(self) -> Trait:
        return Trait.TRANSPARENT | Trait.PORTABLE

    def length(self, share: Share) -> Length:
        return self.source.length(WHOLE)

    def open(self, ctx: Context, mark: Any) -> Cursor:
        stream = ctx.open(self.source, mark, share=WHOLE)
        return Following(stream)
