"""The JSON files in which Hugging Face and Mosaic list the shards of a folder."""

from __future__ import annotations

import json
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from feedline.core.errors import DataError
from feedline.io.listing import Listing, sizes_of
from feedline.io.reading.opening import Storage
from feedline.io.remote import is_url, redact
from feedline.io.remote.urls import split_query
from feedline.io.tables.mds import ListedShard

MAX_MANIFEST_BYTES = 1 << 28


def arrow_files(listing: Listing, storage: Storage) -> Listing:
    """Where a `state.json` is listed, keep of its folder only the files that it names, in its order.

    That leaves out the `cache-*.arrow` files that `Dataset.map` adds, which hold the same rows again.
    """
    sizes = dict(zip(listing.paths, listing.sizes, strict=True))
    for path in _named(listing, "dataset_dict.json"):
        with _manifest(path, sizes[path], storage) as content:
            splits = ", ".join(map(str, content["splits"]))
        raise ValueError(f"{_folder(redact(path))} holds the splits {splits}.\nName the folder of one of them.")
    states = _named(listing, "state.json")
    folders = {_folder(redact(path)) for path in states}
    kept: list[str] = []
    for path in listing.paths:
        if path in states:
            with _manifest(path, sizes[path], storage) as content:
                kept += [_beside(path, entry["filename"]) for entry in content["_data_files"]]
        elif _folder(redact(path)) not in folders and _base(path) != "dataset_info.json":
            kept.append(path)
    return _listing_of(listing, kept, sizes, storage)


def mds_shards(listing: Listing, storage: Storage) -> tuple[Listing, dict[str, ListedShard]]:
    """Put the shards that each `index.json` names in place of its folder. Also give what it says of each."""
    sizes = dict(zip(listing.paths, listing.sizes, strict=True))
    indexes = _named(listing, "index.json")
    folders = {_folder(redact(path)) for path in indexes}

    def is_covered(folder: str) -> bool:
        return "" in folders or any(folder[: found.end()] in folders for found in re.finditer("/", folder))

    kept: list[str] = []
    listed: dict[str, ListedShard] = {}
    for path in listing.paths:
        folder = _folder(redact(path))
        if path not in indexes:
            kept += [] if is_covered(folder) else [path]
        # A merged index names the shards of the folders below it, which have indexes of their own too.
        elif not folder or not is_covered(_folder(folder[:-1])):
            with _manifest(path, sizes[path], storage) as content:
                for shard in content["shards"]:
                    kept.append(found := _stored_shard(path, shard, sizes))
                    listed[redact(found)] = ListedShard.of(_count(shard["samples"]), shard)
    return _listing_of(listing, kept, sizes, storage), listed


def _stored_shard(index: str, shard: Any, sizes: dict[str, int | None]) -> str:
    """A compressed shard may have been unpacked, as `StreamingDataset` does in its local folder."""
    if shard["format"] != "mds":
        raise ValueError(f"its shards are in the format {shard['format']!r}")
    choices = {_beside(index, each["basename"]): each for each in (shard["raw_data"], shard["zip_data"]) if each}
    path = next((path for path in choices if path in sizes or os.path.exists(path)), list(choices)[-1])
    if is_url(path):
        sizes.setdefault(path, _count(choices[path]["bytes"]))
    return path


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 32:
        raise ValueError(f"{value!r:.20} is not a count")
    return value


def _listing_of(listing: Listing, paths: list[str], sizes: dict[str, int | None], storage: Storage) -> Listing:
    if not paths:
        raise FileNotFoundError(f"{listing} names no shard.\nCheck the path, and that writing it was finished.")
    unknown = [path for path in paths if path not in sizes]
    for path in unknown:
        if not is_url(path) and not os.path.exists(path):
            raise FileNotFoundError(f"{path} is missing, though the folder's own list names it.\nCopy all its files.")
    sizes = sizes | dict(zip(unknown, sizes_of(unknown, storage.options, storage.cache_dir), strict=True))
    return replace(listing, paths=tuple(paths), sizes=tuple(sizes[path] for path in paths))


@contextmanager
def _manifest(path: str, size: int | None, storage: Storage) -> Iterator[Any]:
    """Give the parsed file. What the block fails to find in it is reported as the file's fault."""
    with storage.open(path, size) as file:
        data = file.read(min(size or MAX_MANIFEST_BYTES, MAX_MANIFEST_BYTES) + 1)
    try:
        if len(data) > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is larger than {MAX_MANIFEST_BYTES:,} bytes")
        yield json.loads(data)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        raise DataError(f"{redact(path)} is not a usable list of shards: {why}.\nName the shards themselves.") from None


def _named(listing: Listing, name: str) -> set[str]:
    return {path for path in listing.paths if _base(path) == name}


def _base(path: str) -> str:
    return redact(path).rpartition("/")[2]


def _folder(name: str) -> str:
    return name[: name.rfind("/") + 1]


def _beside(manifest: str, name: str) -> str:
    """A list from elsewhere must not make the reader open files outside its folder."""
    if not isinstance(name, str) or re.search(r"^/|(^|/)\.\.(/|$)|[\0\\?#%*\[]|::|://", name):
        raise ValueError(f"it names {name!r:.100}, which is not a plain name within its folder")
    path, query = split_query(manifest) if is_url(manifest) else (manifest, "")
    return f"{_folder(path)}{posixpath.normpath(name)}{'?' if query else ''}{query}"
