"""Changes that a `DataLoader2` makes to its copy of the graph."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any

from feedline.core import checks
from feedline.dataloader2.graph import find_dps, list_dps, traverse_dps
from feedline.datapipes.iter import BucketBatcher, EndOnDiskCacheHolder, ShardingFilter

__all__ = ["Adapter", "CacheTimeout", "Shuffle"]


class Adapter(ABC):
    """Takes a datapipe, and returns it changed, or another."""

    @abstractmethod
    def __call__(self, datapipe: Any) -> Any: ...


class Shuffle(Adapter):
    """Switches all shuffles on or off. Switching on a graph that has none adds one at its end.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> list(Shuffle(False)(IterableWrapper("abc").shuffle()))
    ['a', 'b', 'c']
    """

    def __init__(self, enable: bool | None = True) -> None:
        self.enable = enable

    def __call__(self, datapipe: Any) -> Any:
        if self.enable is None:
            return datapipe
        graph = (each for each in list_dps(traverse_dps(datapipe)) if not isinstance(each, ShardingFilter))
        shuffles = [each for each in graph if hasattr(type(each), "set_shuffle")]
        for each in shuffles:
            each.set_shuffle(self.enable)
        has_shuffle = any(not isinstance(each, BucketBatcher) for each in shuffles)
        return datapipe.shuffle() if self.enable and not has_shuffle else datapipe


class CacheTimeout(Adapter):
    """Sets the `timeout` of every `end_caching`.

    >>> from feedline.datapipes.iter import IterableWrapper
    >>> CacheTimeout(600)(IterableWrapper("a").on_disk_cache().end_caching()).timeout
    600.0
    """

    def __init__(self, timeout: float | None = None) -> None:
        if timeout is None:
            raise ValueError("CacheTimeout needs a timeout, in seconds.")
        self.timeout = checks.seconds("timeout", timeout)

    def __call__(self, datapipe: Any) -> Any:
        for end in find_dps(traverse_dps(datapipe), EndOnDiskCacheHolder):
            end.timeout = self.timeout
        return datapipe
