"""Listing and reading URLs. The modules that do the work are imported on first use."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, BinaryIO

from feedline.io.remote.errors import NetworkError
from feedline.io.remote.urls import identity, is_url, redact

if TYPE_CHECKING:
    from feedline.io.remote.ranges import RemoteObject

__all__ = [
    "NetworkError",
    "RemoteObject",
    "identity",
    "is_url",
    "list_remote",
    "list_remote_many",
    "open_remote",
    "redact",
    "stop_ahead_at",
]


def __getattr__(name: str) -> Any:
    if name != "RemoteObject":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from feedline.io.remote.ranges import RemoteObject

    return RemoteObject


def list_remote(pattern: str, storage_options: Mapping[str, Any] | None = None) -> list[tuple[str, int | None]]:
    """Return the sorted URLs and sizes of the files that one URL, folder or glob names."""
    return list_remote_many([pattern], storage_options)[0]


def list_remote_many(
    patterns: Sequence[str],
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
) -> list[list[tuple[str, int | None]]]:
    """Return `list_remote` of each pattern, with several requests under way at a time.

    With `cache_dir` the result is kept there, and stands in while a server is down.
    """
    from feedline.io.cache.store import Store
    from feedline.io.remote.listing import list_patterns, list_with_cache

    if cache_dir is None:
        return list_patterns(patterns, storage_options)
    return list_with_cache(patterns, storage_options, Store(os.fspath(cache_dir)))


def open_remote(
    url: str,
    storage_options: Mapping[str, Any] | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    cache_bytes: int | None = None,
    *,
    offset: int = 0,
    size: int | None = None,
    probing: bool = False,
) -> BinaryIO:
    """Start fetching `url` from `offset` in the background, and return it as a seekable file.

    This never waits, so a caller can open files before it needs them; a failure is raised by the read that meets it.
    `size` is the size that the object had when it was listed. Another size means that it has changed.
    `probing` says that the caller will read a little and then seek, so that little is fetched ahead at first.
    """
    import io

    from feedline.io.remote.cached import transfer_of
    from feedline.io.remote.reader import RemoteFile

    transfer = transfer_of(url, storage_options, size, cache_dir, cache_bytes)
    return io.BufferedReader(RemoteFile(transfer, offset, probing), 1 << 16)


def stop_ahead_at(file: BinaryIO, offset: int) -> None:
    """Fetch only a little ahead from `offset` on, where the caller expects to stop. Local files are left alone."""
    if (stop := getattr(getattr(file, "raw", None), "stop_ahead_at", None)) is not None:
        stop(offset)
