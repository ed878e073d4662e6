"""The JSON files in which Hugging Face and Mosaic list the shards of a folder."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from feedline.core.errors import DataError
from feedline.io.formats import json_values
from feedline.io.formats.file_list import FileList

T = TypeVar("T")

MAX_MANIFEST_BYTES = 1 << 28


def arrow_files(files: FileList) -> list[str]:
    """Where a `state.json` is listed, keep of its folder only the files that it names, in its order.

    That leaves out the `cache-*.arrow` files that `Dataset.map` adds, which hold the same rows again.
    """
    for path in _named(files, "dataset_dict.json"):
        with _manifest(files, path) as content:
            splits = ", ".join(map(str, content["splits"]))
        raise ValueError(f"{_folder(files.name(path))} holds the splits {splits}.\nName the folder of one of them.")
    states, descriptions = _named(files, "state.json"), _named(files, "dataset_info.json")
    folders = {_folder(files.name(path)) for path in states}
    kept: list[str] = []
    for path in files.paths:
        if path in states:
            with _manifest(files, path) as content:
                kept += [files.beside(path, entry["filename"]) for entry in content["_data_files"]]
        elif _folder(files.name(path)) not in folders and path not in descriptions:
            kept.append(path)
    _warn_of_map_caches(list(map(files.name, kept)))
    return kept


def _warn_of_map_caches(names: list[str]) -> None:
    saved = {_folder(name) for name in names if re.search(r"(^|/)data-\d+-of-\d+\.arrow$", name)}
    for name in names:
        if _folder(name) in saved and re.search(r"(^|/)cache-\w+\.arrow$", name):
            message = f"{name!r} was left by Dataset.map, and may repeat the rows beside it. Name the folder instead."
            return warnings.warn(message, stacklevel=1)


def mds_shards(files: FileList, describe: Callable[[int, Any], T]) -> tuple[list[str], dict[str, T]]:
    """Put the shards that each `index.json` names in place of its folder.

    Also give, by the name of each such shard, `describe` of its number of samples and its entry.
    """
    indexes = _named(files, "index.json")
    folders = {_folder(files.name(path)) for path in indexes}

    def is_covered(folder: str) -> bool:
        return "" in folders or any(folder[: found.end()] in folders for found in re.finditer("/", folder))

    kept: list[str] = []
    listed: dict[str, T] = {}
    for path in files.paths:
        folder = _folder(files.name(path))
        if path not in indexes:
            kept += [] if is_covered(folder) else [path]
        # A merged index names the shards of the folders below it, which have indexes of their own too.
        elif not folder or not is_covered(_folder(folder[:-1])):
            with _manifest(files, path) as content:
                for shard in content["shards"]:
                    kept.append(found := _stored_shard(files, path, shard))
                    listed[files.name(found)] = describe(_count(shard["samples"]), shard)
    return kept, listed


def _stored_shard(files: FileList, index: str, shard: Any) -> str:
    """A compressed shard may have been unpacked, as `StreamingDataset` does in its local folder."""
    if shard["format"] != "mds":
        raise ValueError(f"its shards are in the format {shard['format']!r}")
    choices = {files.beside(index, each["basename"]): each for each in (shard["raw_data"], shard["zip_data"]) if each}
    if not files.is_url(index):
        files.look_for(choices)
    path = next((path for path in choices if path in files.sizes), list(choices)[-1])
    if files.is_url(index):
        files.sizes.setdefault(path, _count(choices[path]["bytes"]))  # It saves a request for each shard.
    return path


def _count(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 1 << 32:
        raise ValueError(f"{value!r:.20} is not a count")
    return value


@contextmanager
def _manifest(files: FileList, path: str) -> Iterator[Any]:
    """Give the parsed file. What the block fails to find in it is reported as the file's fault."""
    with files.open(path) as file:
        data = file.read(min(files.sizes[path] or MAX_MANIFEST_BYTES, MAX_MANIFEST_BYTES) + 1)
    try:
        if len(data) > MAX_MANIFEST_BYTES:
            raise ValueError(f"it is larger than {MAX_MANIFEST_BYTES:,} bytes")
        yield json_values.parse(data, MAX_MANIFEST_BYTES)
    except (ValueError, TypeError, LookupError, RecursionError) as error:
        why = f"it lacks {error}" if isinstance(error, KeyError) else str(error)[:200]
        message = f"{files.name(path)} is not a usable list of shards: {why}.\nName the shards themselves."
        raise DataError(message) from None


def _named(files: FileList, name: str) -> set[str]:
    return {path for path in files.paths if files.name(path).rpartition("/")[2] == name}


def _folder(name: str) -> str:
    return name[: name.rfind("/") + 1]
