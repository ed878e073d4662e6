"""The files that a reader's patterns matched, as a format sees them when it chooses those that hold its data."""

from __future__ import annotations

import os
import posixpath
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, BinaryIO

from feedline.io.remote import NetworkError, is_url, list_remote_many, redact
from feedline.io.remote.urls import split_query

_NOT_A_PLAIN_NAME = re.compile(r"^/|(^|/)\.\.(/|$)|[\0\\?#%*\[]|::|://")
_ASKED_AT_ONCE = 16


class FileList:
    """What `Format.select` is given. A path may be a URL with credentials, so only its `name` may be shown."""

    def __init__(
        self,
        paths: Sequence[str],
        sizes: Sequence[int | None],
        open: Callable[[str, int | None], BinaryIO],
        storage_options: Mapping[str, Any] | None,
        cache_dir: str | None,
    ) -> None:
        self.paths = paths
        self.sizes = dict(zip(paths, sizes, strict=True))
        """By path, for each file that is known to exist. `None` where a server does not tell."""
        self._open, self._options, self._cache_dir = open, storage_options, cache_dir

    @staticmethod
    def name(path: str) -> str:
        """The path without credentials and query. It is the `name` that the file has when it is read."""
        return redact(path)

    @staticmethod
    def is_url(path: str) -> bool:
        return is_url(path)

    @staticmethod
    def beside(path: str, name: str) -> str:
        """The path of `name` in the folder of `path`. A name that could lead out of that folder is a `ValueError`."""
        if not isinstance(name, str) or _NOT_A_PLAIN_NAME.search(name):
            raise ValueError(f"it names {name!r:.100}, which is not a plain name within its folder")
        path, query = split_query(path) if is_url(path) else (path, "")
        return f"{path[: path.rfind('/') + 1]}{posixpath.normpath(name)}{'?' if query else ''}{query}"

    def open(self, path: str) -> BinaryIO:
        return self._open(path, self.sizes.get(path))

    def look_for(self, paths: Iterable[str]) -> None:
        """Add to `sizes` those of these files that exist. Servers are asked about many at a time."""
        unknown = [path for path in dict.fromkeys(paths) if path not in self.sizes]
        for path in unknown:
            if not is_url(path):
                with suppress(FileNotFoundError):
                    self.sizes[path] = os.path.getsize(path)
        if (urls := list(filter(is_url, unknown))) and not self._ask(urls) and len(urls) > 1:
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(_ASKED_AT_ONCE, "feedline-listing") as pool:
                list(pool.map(self._ask, ([url] for url in urls)))

    def _ask(self, urls: list[str]) -> bool:
        """Return `False`, having learned nothing, if one of them is missing."""
        try:
            found = list_remote_many(urls, self._options, self._cache_dir)
        except NetworkError as error:
            if error.status != 404:
                raise
            return False
        self.sizes.update((url, files[0][1]) for url, files in zip(urls, found, strict=True) if files)
        return True
