"""Where shards go: a pattern of names, on a local disk or in a store."""

from __future__ import annotations

import glob
import hashlib
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from string import Formatter
from typing import Any, BinaryIO

from feedline.io.cache.atomic import atomic_write, naming_full_disk
from feedline.io.remote import is_url, list_remote, redact
from feedline.io.remote.urls import is_web, split_query


@dataclass(frozen=True)
class Destination:
    """A pattern with a place for the number of a shard, such as `{:05d}`, and perhaps one for `{lane}`."""

    pattern: str
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if is_web(self.pattern):
            raise ValueError(
                f"write_shards cannot write over HTTP, to {self}.\nUse the store's own URL, such as s3:// or gs://."
            )
        self.path(0, 0)

    def __str__(self) -> str:
        return redact(self.pattern)

    def path(self, number: int, lane: int) -> str:
        try:
            return self.pattern.format(number, lane=lane)
        except (LookupError, ValueError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{self} is not a pattern for shards ({error!r}).\n"
                'Write it like "part-{:05d}.tar" or "part-{lane:03d}-{:05d}.tar", and double any other braces.'
            ) from None

    @property
    def numbered(self) -> bool:
        return self.path(0, 0) != self.path(1, 0)

    @property
    def by_lane(self) -> bool:
        return self.path(0, 0) != self.path(0, 1)

    def note_path(self, kind: str, lane: int = 0) -> str:
        """A hidden file beside the first shard, which readers' patterns pass over."""
        path, query = split_query(self.path(0, lane)) if is_url(self.pattern) else (self.path(0, lane), "")
        folder, slash, name = path.rpartition("/")
        if len(os.fsencode(name)) > 200:
            name = hashlib.blake2b(os.fsencode(name), digest_size=16).hexdigest()
        return f"{folder}{slash}.{name}.{kind}{'?' if query else ''}{query}"

    def existing(self) -> list[str]:
        """The files that writing could replace."""
        pieces = [""]
        for text, name, _, _ in Formatter().parse(self.pattern):
            pieces[-1] += text
            pieces += [] if name is None else [""]
        fits = re.compile(r" *\d+".join(map(re.escape, pieces)))
        return [path for path in self.matching(pieces) if fits.fullmatch(path)]

    def matching(self, pieces: list[str]) -> list[str]:
        """The files whose names are these pieces with anything between them."""
        if not is_url(self.pattern):
            return sorted(glob.glob("*".join(map(glob.escape, pieces)), include_hidden=True))
        if len(pieces) == 1:
            return [pieces[0]] if self.exists(pieces[0]) else []
        return [url for url, _ in list_remote("*".join(pieces), self.storage_options)]

    def exists(self, path: str) -> bool:
        if not is_url(path):
            return os.path.exists(path)
        from feedline.io.remote.uploads import is_there

        return is_there(path, self.storage_options)

    @contextmanager
    def create(self, path: str) -> Iterator[BinaryIO]:
        """Give a file that appears at `path` when the block ends without an exception."""
        if not is_url(path):
            with atomic_write(path) as file:
                yield file
            return
        import tempfile

        from feedline.io.remote.uploads import upload

        # A whole local copy lets a failed upload be tried again. One with no name is gone after a kill.
        nameless = os.path.isdir("/proc/self/fd")
        with (
            naming_full_disk(f"a copy of {redact(path)} in {tempfile.gettempdir()}"),
            tempfile.TemporaryFile() if nameless else tempfile.NamedTemporaryFile() as copy,
        ):
            yield copy  # type: ignore[misc]
            copy.flush()
            upload(f"/proc/self/fd/{copy.fileno()}" if nameless else copy.name, path, self.storage_options)

    def read(self, path: str) -> bytes | None:
        if is_url(path):
            from feedline.io.remote.uploads import read_if_there

            return read_if_there(path, self.storage_options)
        with suppress(FileNotFoundError), open(path, "rb") as file:
            return file.read()
        return None

    def delete(self, path: str) -> None:
        if not is_url(path):
            with suppress(FileNotFoundError):
                os.unlink(path)
        elif self.exists(path):  # The right to write does not bring the right to delete, so ask only if need be.
            from feedline.io.remote.uploads import delete_if_there

            delete_if_there(path, self.storage_options)


def destination_of(pattern: str, storage_options: Mapping[str, Any] | None = None) -> Destination:
    pattern = pattern.removeprefix("file://")
    return Destination(pattern if is_url(pattern) else os.path.expanduser(pattern), storage_options)
