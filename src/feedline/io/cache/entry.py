"""The files that one source item gives, written so that they count only once all are whole.

An item is known by a path, its key. If its one file is at that path, the file is all there is. Otherwise a manifest
beside the key lists its files. While they are being put in place the manifest is there but empty, so a reader that
looks at the key first and then for a manifest never takes some of the files, or two versions of them, for the whole.
"""

import errno
import hashlib
import json
import os
import time
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from os import F_OK, access
from typing import Any, NamedTuple

from feedline.core.errors import DataError, FeedlineError
from feedline.io.cache.atomic import naming_full_disk
from feedline.io.cache.claim import Claim, beside

FORMAT = 1
MANIFEST = "feedline"


class Stuck(FeedlineError):
    """Whoever holds an item's lock is getting nowhere."""

    skippable = False


class Manifest(NamedTuple):
    paths: list[str]
    whole: bool
    """Every file is there, at the size that it was written with."""
    note: Any = None


class Digest(NamedTuple):
    algorithm: str
    expected: str | None

    def of(self, path: str) -> str:
        with open(path, "rb") as file:
            return hashlib.file_digest(file, self.algorithm).hexdigest()


def is_plain_file(key: str) -> bool:
    """Whether the item is the one file at its key. A warm pass spends its time here, and `stat` is slower."""
    return access(key, F_OK) and not access(beside(key, MANIFEST), F_OK) and not access(key + "/", F_OK)


def read_manifest(key: str) -> Manifest | None:
    """Return `None` if there is none. One that cannot be understood is not whole."""
    try:
        with open(beside(key, MANIFEST), "rb") as file:
            content = json.load(file)
        if content["format"] != FORMAT:
            return Manifest([], False)
        paths = [_folder(key) + path if relative else path for path, relative, _ in content["files"]]
        whole = all(_size(path) == size for path, (_, _, size) in zip(paths, content["files"], strict=True))
        return Manifest(paths, whole, content["note"])
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, LookupError, TypeError):
        return Manifest([], False)


def _folder(key: str) -> str:
    return key[: key.rfind("/") + 1]


def _size(path: str) -> int | None:
    try:
        return os.stat(path).st_size
    except (FileNotFoundError, NotADirectoryError):
        return None


@contextmanager
def making(
    key: str, timeout: float, sleep: Callable[[float], object] = time.sleep, *, lock: str = "lock"
) -> Iterator["Draft"]:
    """Wait until nobody else is making this item, and give a draft of it. What is not committed is removed."""
    try:
        with naming_full_disk(key):
            claim = Claim.wait(beside(key, lock), timeout, sleep)
    except OSError as error:
        # A folder that cannot be written to says nothing of the item. Skipping would leave only the cached ones.
        if error.errno != errno.ENAMETOOLONG:
            error.skippable = False  # type: ignore[attr-defined]
        raise
    if claim is None:
        raise Stuck(
            f"Another process or thread is making {key}, and has written nothing for {timeout:g} s.\n"
            "Raise timeout if the work is that slow, or end that process if it is stuck."
        )
    with claim:
        draft = Draft(key, claim)
        try:
            yield draft
        finally:
            draft.discard()


class Draft:
    def __init__(self, key: str, claim: Claim) -> None:
        self._key = key
        self._claim = claim
        self._progress_due = 0.0
        # Named after the lock, so that this item's next maker overwrites what a killed one left, and no other does.
        self._suffix = f"{zlib.crc32(os.fsencode(os.path.abspath(claim.path))):08x}.partial"
        self.paths: list[str] = []
        self._scratch: dict[str, str] = {}

    def scratch(self, path: str) -> str | None:
        """Where the bytes that were added for `path` are until the commit."""
        return self._scratch.get(path)

    def add(self, path: str, chunks: Iterable[bytes], digest: Digest | None = None, source: str | None = None) -> str:
        """Write one file, and return its hash if `digest` asks for one. A path that comes again replaces the file."""
        hasher = hashlib.new(digest.algorithm) if digest else None
        with naming_full_disk(path), self._create(path) as file:
            for chunk in chunks:
                file.write(chunk)
                if hasher is not None:
                    hasher.update(chunk)
                self.show_progress()
        if digest and hasher and digest.expected not in (None, hasher.hexdigest()):
            raise DataError(
                f"The {digest.algorithm} hash of {source or path} is {hasher.hexdigest()}, but {digest.expected} was "
                "expected. Nothing was kept.\nCheck the source, or correct the expected hash."
            )
        return hasher.hexdigest() if hasher else ""

    def _create(self, path: str) -> Any:
        if path not in self._scratch:
            self.paths.append(path)
        self._scratch[path] = scratch = beside(path, self._suffix)
        try:
            return open(scratch, "wb")
        except FileNotFoundError:
            os.makedirs(os.path.dirname(scratch), exist_ok=True)
            return open(scratch, "wb")

    def show_progress(self) -> None:
        if (now := time.monotonic()) > self._progress_due:
            self._progress_due = now + 0.1
            self._claim.show_progress()

    def commit(self, note: Any = None) -> list[str]:
        """Put the files in place, and return their paths. A `note` is kept in the manifest."""
        key, manifest, paths = self._key, beside(self._key, MANIFEST), list(self.paths)
        folder, listed = _folder(key), paths != [key] or note is not None
        if listed:
            # Relative to the key where possible, so that the folder can be moved.
            files = [[p.removeprefix(folder), p.startswith(folder), _size(self._scratch[p])] for p in paths]
            self.add(manifest, [json.dumps({"format": FORMAT, "files": files, "note": note}).encode()])
        for path, scratch in self._scratch.items():
            with naming_full_disk(path), open(scratch, "rb") as file:
                os.fsync(file)
            self.show_progress()
        if guarded := listed or os.path.lexists(manifest):
            with naming_full_disk(key):
                open(manifest, "wb").close()
        for path in list(self._scratch):
            with naming_full_disk(path):
                os.replace(self._scratch[path], path)
            del self._scratch[path]
        if guarded and not listed:
            os.unlink(manifest)
        return paths

    def discard(self) -> None:
        for scratch in self._scratch.values():
            with suppress(FileNotFoundError, NotADirectoryError):
                os.unlink(scratch)
