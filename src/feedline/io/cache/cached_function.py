"""The function that `cached_map` maps."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from feedline.core.stage import function_name
from feedline.io.cache import values
from feedline.io.cache.claim import Claim
from feedline.io.cache.store import Store

T = TypeVar("T")

_MISSING = object()


@dataclass(frozen=True)
class CachedFunction:
    fn: Callable[[Any], Any]
    store: Store
    key_fn: Callable[[Any], Any] | None
    version: str | int | None
    allow_pickle: bool

    @property
    def __name__(self) -> str:
        return function_name(self.fn)

    def clashes_with(self, other: "CachedFunction") -> bool:
        """Whether the two would keep different results under the same keys."""
        same_folder = os.path.abspath(self.store.directory) == os.path.abspath(other.store.directory)
        return same_folder and self.version == other.version and self.fn != other.fn

    def __call__(self, item: Any) -> Any:
        key = self._key(item)
        if (value := _unskippable(self._load, key)) is not _MISSING:
            return value
        if (claim := _unskippable(self.store.brief_claim, key)) is None:
            return self.fn(item)
        with claim:
            if (value := _unskippable(self._load, key)) is _MISSING:
                value = self.fn(item)
                _unskippable(self._save, key, claim, value)
        return value

    def _key(self, item: Any) -> str:
        key = item if self.key_fn is None else self.key_fn(item)
        try:
            return values.digest((self.version, key))
        except values.Unsupported as error:
            raise _mistake(
                f"cached_map cannot make a key out of a {error}.\n"
                "Pass a key_fn that returns strings, numbers, bytes, arrays or plain containers of them."
            ) from None

    def _save(self, key: str, claim: Claim, value: Any) -> None:
        try:
            blobs = values.encode(value, self.allow_pickle)
        except values.Unsupported as error:
            raise TypeError(
                f"cached_map cannot store a {error} without pickle.\nReturn arrays, bytes or plain containers, "
                "or pass allow_pickle=True if you trust everyone who can write to the cache's folder."
            ) from None
        # An entry that a power cut leaves short fails its checksum, so it need not be synced.
        self.store.put(key, claim, blobs, sync=False)

    def _load(self, key: str) -> Any:
        if (file := self.store.open(key)) is None:
            return _MISSING
        with file:
            entry = bytearray(os.fstat(file.fileno()).st_size)
            rest = memoryview(entry)
            while rest and (count := file.readinto(rest)):
                rest = rest[count:]
        with suppress(values.Unreadable):
            return values.decode(entry, self.allow_pickle)
        return _MISSING


def _unskippable(call: Callable[..., T], *arguments: Any) -> T:
    """A fault of the cache says nothing of the item. Skipping it would let the cache's state change the stream."""
    try:
        return call(*arguments)
    except Exception as error:
        error.skippable = False  # type: ignore[attr-defined]
        raise


def _mistake(message: str) -> TypeError:
    error = TypeError(message)
    error.skippable = False  # type: ignore[attr-defined]
    return error
