"""A bounded memory of the values that were used last."""

import threading
from collections import OrderedDict
from collections.abc import Hashable
from typing import Any


class Recent:
    """Keeps values up to a total weight, and drops the one that was used longest ago. The newest always stays."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.dropped = 0
        """The weight of all that has been dropped."""
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self.peek = self._entries.get
        """The value and its weight, or `None`. It is faster than `get`, and does not count as a use."""
        self._weight = 0
        self._lock = threading.Lock()

    def get(self, key: Hashable) -> Any:
        """The value, or `None`."""
        try:
            self._entries.move_to_end(key)
            return self._entries[key][0]
        except KeyError:
            return None

    def put(self, key: Hashable, value: Any, weight: int = 1) -> None:
        with self._lock:
            self._weight += weight - self._entries.pop(key, (None, 0))[1]
            self._entries[key] = value, weight
            while self._weight > self.capacity and len(self._entries) > 1:
                _, (_, lost) = self._entries.popitem(last=False)
                self._weight -= lost
                self.dropped += lost

    def close(self) -> None:
        with self._lock:
            self._entries.clear()
            self._weight = 0
