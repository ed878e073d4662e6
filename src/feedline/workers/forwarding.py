"""Passing arrays from one worker to another, without the caller touching their data.

A large array comes back from a worker as a view of a segment of shared memory. If the caller puts that view into a new
task, it sends the segment's descriptor and the array's offset, and the next worker reads the data from there. That
worker makes a copy of its own, so it may change or keep the array, as it may any other payload.
"""

from __future__ import annotations

import ctypes
import mmap
import os
import resource
import sys
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

_SHARE_OF_OPEN_FILES = 0.25
"""How much of the process's limit may be in use before segments give up their descriptors, and arrays are copied."""
_SHARE_IN_FLIGHT = 1 / 32
"""Linux applies the same limit to the descriptors on their way through sockets, for all of a user's processes."""


class _Segment(NamedTuple):
    address: int
    fd: int
    mapping: mmap.mmap
    """Held so that no other memory can come to lie at `address`."""
    inbox: Hashable
    slot: int


class Span(NamedTuple):
    fd: int
    offset: int
    nbytes: int


class OpenSegments:
    """The segments of a pool's workers whose descriptors the caller has kept.

    Only the pool's thread changes them, or uses a descriptor. Any thread may call `find`.
    """

    def __init__(self) -> None:
        self.wanted = False
        """Whether the pool has a job whose payloads hold results."""
        self.tasks_in_flight = 1
        """The most that the pool's workers hold at a time."""
        self._by_address: Sequence[_Segment] = ()

    def offer(self, inbox: Hashable, slot: int, fd: int, mapping: mmap.mmap) -> None:
        """Take note of a slot's new segment. The caller still closes `fd`."""
        self.forget(inbox, slot)
        if not self.wanted:
            return
        # A new descriptor has the lowest free number, so at least that many are in use.
        if (kept := os.dup(fd)) >= _SHARE_OF_OPEN_FILES * _most_open_files():
            return os.close(kept)
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        self._by_address = sorted([*self._by_address, _Segment(address, kept, mapping, inbox, slot)], key=itemgetter(0))

    def forget(self, inbox: Hashable, slot: int | None = None) -> None:
        """Close one slot's descriptor, or all of an inbox."""
        gone = [each for each in self._by_address if each.inbox is inbox and slot in (None, each.slot)]
        self._by_address = [each for each in self._by_address if each not in gone]
        for segment in gone:
            os.close(segment.fd)

    def find(self, array: Any) -> Span | None:
        """Where a NumPy array's data is, if it lies in one piece in one of the segments."""
        if not (segments := self._by_address) or not array.flags.forc:
            return None
        address = array.ctypes.data
        segment = segments[bisect_right(segments, address, key=itemgetter(0)) - 1]
        offset = address - segment.address
        return Span(segment.fd, offset, array.nbytes) if 0 <= offset <= len(segment.mapping) - array.nbytes else None

    def to_forward(self, arrays: Sequence[Any]) -> dict[int, dict[int, Span]]:
        """For as many descriptors as one task may carry, the arrays that lie there, by index. The fullest go."""
        found: defaultdict[int, dict[int, Span]] = defaultdict(dict)
        for index, span in enumerate(map(self.find, arrays)):
            if span is not None:
                found[span.fd][index] = span
        most = max(2, int(_SHARE_IN_FLIGHT * _most_open_files() / self.tasks_in_flight))
        return dict(sorted(found.items(), key=lambda pair: -len(pair[1]))[:most])


def _most_open_files() -> int:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return sys.maxsize if limit == resource.RLIM_INFINITY else limit


def read_span(span: Span) -> memoryview:
    import numpy as np

    data, done = np.empty(span.nbytes, np.uint8).data, 0
    while done < span.nbytes:  # One call reads 2 GiB at most.
        done += os.preadv(span.fd, [data[done:]], span.offset + done)
    return data
