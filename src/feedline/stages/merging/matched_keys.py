"""The keys that a join has matched lately, by which it knows a repeat."""

from __future__ import annotations

import base64
import struct
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from feedline.core import seeds
from feedline.core.marks import Deferred
from feedline.core.portable import stable_key

SAVED = 256
"""A checkpoint holds the hashes of this many of the latest keys."""


@dataclass(frozen=True)
class _Hashed:
    """A key from before the checkpoint."""

    bits: int


class MatchedKeys:
    """To know every repeat would take memory without bound, so it holds the last `window` keys."""

    def __init__(self, window: int | None, mark: Any) -> None:
        self._window = window
        raw = base64.b64decode(mark or "")
        # Marks share this log, so it is only appended to, and replaced when it has grown.
        self._latest: list[Hashable] = [_Hashed(bits) for (bits,) in struct.iter_unpack("<Q", raw[: len(raw) & ~7])]
        self._order = deque(self._latest)
        self._keys = set(self._latest)
        self._hashed = len(self._latest)
        """How many of the keys are known only by their hashes."""

    def __contains__(self, key: Hashable) -> bool:
        if key in self._keys:
            return True
        return self._hashed > 0 and (bits := _hash(key)) != 0 and _Hashed(bits) in self._keys

    def add(self, key: Hashable) -> None:
        self._keys.add(key)
        self._order.append(key)
        if self._window is not None and len(self._order) > self._window:
            self._keys.discard(self._order.popleft())
            self._hashed -= 1
        self._latest.append(key)
        if len(self._latest) > 4 * SAVED:
            self._latest = self._latest[-SAVED:]

    def mark(self) -> Deferred:
        return Deferred(_packed, self._latest, len(self._latest), min(SAVED, self._window or SAVED))


def _hash(key: Any) -> int:
    """0 stands for a key that has no hash which another process would agree on."""
    if isinstance(key, _Hashed):
        return key.bits
    try:
        return seeds.key(stable_key(key))
    except TypeError:
        return 0


def _packed(latest: list[Hashable], end: int, count: int) -> str:
    hashes = [_hash(key) for key in latest[max(0, end - count) : end]]
    return base64.b64encode(struct.pack(f"<{len(hashes)}Q", *hashes)).decode()
