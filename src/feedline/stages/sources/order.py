"""Noticing that a list has been put into another order since a checkpoint.

A position in an indexed source is an index. Over `os.listdir`, a set's items or an unseeded shuffle, the same index
names another item in the next process, so a resume would repeat some items and lose others. A checkpoint holds the
hashes of a few items. A list whose items have been replaced, as when a bad record is mended, is not refused.
"""

from __future__ import annotations

import os
import zlib
from collections import Counter
from collections.abc import Sequence
from itertools import islice
from numbers import Integral
from typing import Any

_SAMPLED_ITEMS = 12
_SAMPLED_CHARACTERS = 200


def order_sample(data: Sequence[Any]) -> list[int]:
    """The hashes of some items, evenly spread."""
    count = min(len(data), _SAMPLED_ITEMS)
    return [_hash(data[n * (len(data) - 1) // max(1, count - 1)]) for n in range(count)]


def is_reordered(data: Sequence[Any], saved: Sequence[int]) -> bool:
    """Whether the sampled items are all still there, and some of them in other places."""
    if sum(now != then for now, then in zip(order_sample(data), saved, strict=False)) < 2:
        return False
    wanted = set(saved)
    return Counter(saved) <= Counter(filter(wanted.__contains__, map(_hash, data)))


def _hash(item: Any) -> int:
    """A path counts by its base name, so that files may move. A tuple, list or dict counts by its first few values."""
    if isinstance(item, str | os.PathLike):
        text = os.fsdecode(item)[-_SAMPLED_CHARACTERS:].partition("?")[0]
        return zlib.crc32(text.rpartition("/")[2].encode(errors="surrogatepass"))
    if type(item) in (tuple, list, dict):
        parts = islice(item.values() if type(item) is dict else item, 4)
        return sum(_hash(part) for part in parts if type(part) not in (tuple, list, dict)) % 2**32
    return int(item) % 2**32 if isinstance(item, Integral) else 0
