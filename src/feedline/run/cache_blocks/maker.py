"""From a source item to its cached paths."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from feedline.core.errors import DataError, FeedlineError
from feedline.core.stage import function_name
from feedline.io.cache.entry import Digest, Draft, is_plain_file, making, read_manifest
from feedline.io.remote import is_url, redact
from feedline.run.cache_blocks.interior import Interior

_CHUNK = 1 << 20
_INCOMPLETE = "an error was skipped"

PathFn = Callable[[Any], str | os.PathLike[str]]


@dataclass(frozen=True)
class Incomplete:
    """The paths of an item in whose making errors were skipped. It is made again next time."""

    paths: list[str]
    skips: list[str]

    def __iter__(self) -> Iterator[str]:
        return iter(self.paths)


@dataclass(frozen=True)
class Checks:
    hashes: Mapping[str, str] | None
    """By absolute path."""
    algorithm: str
    extra: Callable[[str], object] | None

    def digest(self, path: str) -> Digest | None:
        if self.hashes is None:
            return None
        if (expected := self.hashes.get(os.path.abspath(path))) is None:
            raise FeedlineError(f"hash_dict has no hash for {path}.\nAdd one for each path that the block writes.")
        return Digest(self.algorithm, expected)

    def passed_by(self, path: str) -> bool:
        if (digest := self.digest(path)) is not None and digest.of(path) != digest.expected:
            return False
        return self.extra is None or bool(self.extra(path))


@dataclass(frozen=True)
class Maker:
    key_fn: PathFn | None
    checks: Checks | None
    interior: Interior
    path_fn: PathFn | None
    skip_read: bool
    timeout: float
    height: int
    """How deep blocks nest in this one. Each level has locks of its own, so none waits for itself."""

    @property
    def __name__(self) -> str:
        return "" if self.key_fn is None else function_name(self.key_fn)

    def __call__(self, item: Any) -> list[str] | Incomplete:
        key = item if self.key_fn is None else self.key_fn(item)
        if type(key) is not str:
            key = _as_path(key, "on_disk_cache")
        if self.checks is None and is_plain_file(key):
            return [key]
        paths = self._cached(key)
        return self._make(item, _as_path(key, "on_disk_cache")) if paths is None else paths

    def _cached(self, key: str) -> list[str] | None:
        if is_plain_file(key):
            paths = [key]
        elif (manifest := read_manifest(key)) and manifest.whole and manifest.note != _INCOMPLETE:
            paths = manifest.paths
        else:
            return None
        return paths if self.checks is None or all(map(self.checks.passed_by, paths)) else None

    def _make(self, item: Any, key: str) -> list[str] | Incomplete:
        with making(key, self.timeout, lock=f"{self.height}.lock") as draft:
            if (paths := self._cached(key)) is not None:
                return paths
            skips = self.interior.run(item, lambda output: self._write(output, key, draft))
            return Incomplete(draft.commit(_INCOMPLETE), skips) if skips else draft.commit()

    def _write(self, output: Any, key: str, draft: Draft) -> None:
        if isinstance(output, tuple) and len(output) == 2:
            name, data = output
        else:
            name, data = output, output if isinstance(output, bytes | bytearray | memoryview) else str(output)
        try:
            path = _as_path(name if self.path_fn is None else self.path_fn(name), "end_caching")
            # Names often come out of archives. A `..` is the user's own only as far as the item's own path has it.
            if min(_climbs(path), _climbs(name)) > _climbs(key):
                raise DataError(
                    f"end_caching will not write {path}: the '..' in its name leads out of its folder.\n"
                    "Filter such names out, or take the '..' out in filepath_fn."
                )
            draft.add(path, self._chunks(data), self.checks.digest(path) if self.checks else None)
        finally:
            if hasattr(data, "close"):
                data.close()

    def _chunks(self, data: Any) -> Iterator[bytes]:
        if isinstance(data, str | bytes | bytearray | memoryview):
            parts: Iterable[Any] = [data]
        elif hasattr(data, "read") and not self.skip_read:
            parts = iter(lambda: data.read(_CHUNK) or None, None)
        else:
            parts = data if isinstance(data, Iterable) and not isinstance(data, Mapping) else [data]
        for part in parts:
            if not isinstance(part, str | bytes | bytearray | memoryview):
                raise TypeError(
                    f"end_caching cannot write a {type(part).__name__}.\n"
                    "Give it (name, data) pairs, whose data is bytes, text, a file or chunks; or use cached_map."
                )
            yield part.encode() if isinstance(part, str) else part  # type: ignore[misc]


def _as_path(value: Any, stage: str) -> str:
    if not isinstance(value, str | bytes | os.PathLike):
        raise TypeError(f"{stage} needs a path, and got a {type(value).__name__}.\nPass a filepath_fn that gives one.")
    if is_url(path := os.fsdecode(value)):
        raise ValueError(f"{stage} needs a local path, and got {redact(path)}.\nPass a filepath_fn that gives one.")
    return path


def _climbs(name: Any) -> int:
    return os.fsdecode(name).split("/").count("..") if isinstance(name, str | bytes | os.PathLike) else 0
