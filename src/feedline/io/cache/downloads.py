"""What `download` does for each URL."""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field, replace
from functools import wraps
from itertools import chain
from typing import Any, NamedTuple
from urllib.parse import unquote

from feedline.core.context import Context
from feedline.core.errors import FeedlineError
from feedline.core.progress import progress_bar
from feedline.core.stream import Cursor
from feedline.io.cache.atomic import atomic_write
from feedline.io.cache.claim import beside
from feedline.io.cache.entry import Digest, Draft, making, read_manifest
from feedline.io.remote import identity, redact
from feedline.io.remote.endpoint import Cancellation, Cancelled
from feedline.stages.maps import Map

FORMAT = 1

# A healthy download can be silent for as long as a server asks it to pause.
_PATIENCE = 1200.0
_PACKED = re.compile(r"(?<=.)(?:\.tar)?\.(?:tar|tgz|tbz2?|txz|zip|gz|bz2|xz|zstd?)$", re.IGNORECASE)


class _Record(NamedTuple):
    """Where a file came from, and what it was when it was last hashed."""

    format: int
    source: str
    sha256: str
    size: int
    mtime_ns: int


def file_names(urls: Sequence[str]) -> list[str]:
    """Name each URL's file by its last part, or by as many parts as it takes to tell them all apart."""
    parts = [[unquote(part).replace("/", "_") for part in redact(url).partition("://")[2].split("/")] for url in urls]
    parts = [[part for part in each if part not in ("", ".", "..")] or ["download"] for each in parts]
    distinct = {tuple(each) for each in parts}
    depth = 1
    while len({each[-depth:] for each in distinct}) < len(distinct):
        depth += 1
    names = ["/".join(each[-depth:]) for each in parts]
    sharing = Counter(name for name, _ in set(zip(names, map(identity, urls), strict=True)))
    return [
        name if sharing[name] == 1 else f"{_source(url)[:12]}/{name}" for name, url in zip(names, urls, strict=True)
    ]


def unpacked_name(name: str) -> str:
    stem = _PACKED.sub("", name)
    return f"{name}.extracted" if stem == name else stem


def _source(url: str) -> str:
    return hashlib.sha256(identity(url).encode()).hexdigest()


@dataclass(frozen=True, eq=False, repr=False)
class Download(Map):
    """Maps a method of `Downloader`, and breaks it off when the run closes."""

    def open(self, ctx: Context, mark: Any) -> Cursor:
        cancellation = Cancellation()
        ctx.on_interrupt(cancellation.cancel)

        @wraps(self.fn)
        def call(name: str) -> Any:
            try:
                return self.fn(name, cancellation)
            except Cancelled:
                raise FeedlineError("The run was closed while it was being read.") from None

        return Map.open(replace(self, fn=call), ctx, mark)


@dataclass(frozen=True)
class Downloader:
    """Takes a file's name, so that URLs, which may be signed, never travel as items."""

    directory: str
    urls: Mapping[str, str] = field(repr=False)
    hashes: Mapping[str, str]
    storage_options: Mapping[str, Any] | None = field(repr=False)
    progress: bool

    def fetch(self, name: str, cancellation: Cancellation) -> str:
        self._verified(name, cancellation)
        return os.path.join(self.directory, name)

    def extract(self, name: str, cancellation: Cancellation) -> list[str]:
        from feedline.io.cache.extraction import extract

        archive, sha256 = os.path.join(self.directory, name), self._verified(name, cancellation).sha256
        key = f"{archive}.extracted"

        def extracted() -> list[str] | None:
            manifest = read_manifest(key)
            return manifest.paths if manifest and manifest.whole and manifest.note == sha256 else None

        if (paths := extracted()) is None:
            with making(key, _PATIENCE, cancellation.sleep) as draft:
                if (paths := extracted()) is None:
                    packed = extract(archive, os.path.join(self.directory, unpacked_name(name)), draft)
                    paths = draft.commit(sha256) if packed else [archive]
        return sorted(paths)

    def _verified(self, name: str, cancellation: Cancellation) -> _Record:
        path = os.path.join(self.directory, name)
        if (record := self._current(name, path)) is not None:
            return record
        with making(path, _PATIENCE, cancellation.sleep, lock="download.lock") as draft:
            if (record := self._current(name, path)) is None:
                sha256 = self._adopt(name, path, draft) or self._download(name, path, draft, cancellation)
                status = os.stat(path)
                record = _Record(FORMAT, _source(self.urls[name]), sha256, status.st_size, status.st_mtime_ns)
                with atomic_write(beside(path, "download")) as file:
                    file.write(json.dumps(record._asdict()).encode())
        return record

    def _current(self, name: str, path: str) -> _Record | None:
        """Return the file's record if the file is the one wanted, and has not been touched since it was hashed."""
        try:
            record, status = _read_record(path), os.stat(path)
        except FileNotFoundError:
            return None
        if record is None:
            return None
        expected = self.hashes.get(name)
        if record.source != _source(self.urls[name]) and record.sha256 != expected:
            raise FeedlineError(
                f"{path} was downloaded from another URL than {redact(self.urls[name])}.\n"
                "Use another directory, delete the file, or pass its sha256 if both URLs serve the same bytes."
            )
        untouched = (record.size, record.mtime_ns) == (status.st_size, status.st_mtime_ns)
        return record if untouched and expected in (None, record.sha256) else None

    def _adopt(self, name: str, path: str, draft: Draft) -> str | None:
        """Return the hash of a file that is there already, unless it is known to be wrong."""
        hasher = hashlib.sha256()
        try:
            with open(path, "rb") as file:
                while chunk := file.read(1 << 20):
                    hasher.update(chunk)
                    draft.show_progress()
        except FileNotFoundError:
            return None
        record = _read_record(path)
        expected = self.hashes.get(name, record and record.sha256)
        return hasher.hexdigest() if expected in (None, hasher.hexdigest()) else None

    def _download(self, name: str, path: str, draft: Draft, cancellation: Cancellation) -> str:
        from feedline.io.remote.transfer import Transfer

        transfer = Transfer(self.urls[name], self.storage_options)
        digest = Digest("sha256", self.hashes.get(name))
        with closing(transfer.chunks(0, cancellation)) as chunks:
            first = next(chunks)  # The size is known once the server has answered.
            with progress_bar(name, transfer.size, in_bytes=True, show=self.progress) as show:
                sha256 = draft.add(path, _counted(chain([first], chunks), show), digest, transfer.name)
        with suppress(FileNotFoundError):
            os.unlink(beside(path, "download"))
        draft.commit()
        return sha256


def _counted(chunks: Iterator[bytes], show: Callable[[int], None]) -> Iterator[bytes]:
    done = 0
    for chunk in chunks:
        show(done := done + len(chunk))
        yield chunk


def _read_record(path: str) -> _Record | None:
    try:
        with open(beside(path, "download"), "rb") as file:
            record = _Record(**json.load(file))
    except (FileNotFoundError, ValueError, TypeError):
        return None
    return record if record.format == FORMAT else None
