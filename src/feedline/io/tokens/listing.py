"""Listing token files, and pairing each `.bin` with its `.idx`."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from feedline.io.listing import Listing
from feedline.io.remote import NetworkError, is_url, list_remote, redact


def paired(
    listing: Listing, storage_options: Mapping[str, Any] | None, *, ask_servers: bool
) -> tuple[Listing, dict[str, tuple[str, int]]]:
    """Return the listing of the data files alone, and by data file the path and size of its `.idx`, if it has one."""
    sizes = dict(zip(listing.paths, listing.sizes, strict=True))
    data: list[str] = []
    for path in listing.paths:
        if (named := _swapped(path, "idx", "bin")) is None:
            data.append(path)
        elif named not in sizes:
            data.append(named)
    others = {path: idx for path in data if (idx := _swapped(path, "bin", "idx")) is not None}
    unknown = [path for path in data if path not in sizes]
    unknown += [idx for idx in others.values() if idx not in sizes and (ask_servers or not is_url(idx))]
    sizes |= _sizes_if_there(unknown, storage_options)
    for path in data:
        if path not in sizes:
            raise FileNotFoundError(f"{redact(others[path])} has no {redact(path)} beside it.\nCopy both files.")
    indexes = {
        path: (idx if is_url(idx) else os.path.abspath(idx), sizes[idx] or 0)
        for path, idx in others.items()
        if idx in sizes
    }
    return Listing(tuple(data), tuple(sizes[path] for path in data)), indexes


def completed(pattern: Any) -> Any:
    """Megatron names a pair by what comes before `.bin` and `.idx`."""
    if isinstance(pattern, list | tuple):
        return [completed(each) for each in pattern]
    if isinstance(pattern, str | os.PathLike) and not is_url(pattern):
        path = os.path.expanduser(os.fsdecode(pattern))
        if not os.path.exists(path) and os.path.exists(f"{path}.idx"):
            return f"{path}.idx"
    return pattern


def _swapped(path: str, old: str, new: str) -> str | None:
    end = r"(?=\?|$)" if is_url(path) else "$"
    swapped, found = re.subn(rf"\.{old}{end}", f".{new}", path, count=1)
    return swapped if found else None


def _sizes_if_there(paths: list[str], storage_options: Mapping[str, Any] | None) -> dict[str, int | None]:
    sizes: dict[str, int | None] = {}

    def ask(url: str) -> None:
        try:
            sizes.update(list_remote(url, storage_options))
        except NetworkError as error:
            if error.status != 404:
                raise

    for path in paths:
        if not is_url(path):
            with suppress(FileNotFoundError):
                sizes[path] = os.path.getsize(path)
    if urls := list(filter(is_url, paths)):
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(16, "feedline-listing") as pool:
            list(pool.map(ask, urls))
    return sizes
