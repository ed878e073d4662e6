"""Dealing files to lanes so that all get the same amount, and few files are divided."""

from collections.abc import Sequence
from typing import NamedTuple

_TOLERANCE = 0.01


class Part(NamedTuple):
    """The stretch from `start / whole` to `stop / whole` of the file with the index `file`."""

    file: int
    start: int = 0
    stop: int = 1
    whole: int = 1

    @property
    def is_whole(self) -> bool:
        return self.stop - self.start == self.whole


def deal(weights: Sequence[int], lane: int, lanes: int) -> list[Part]:
    """Return one lane's parts. The work grows with the number of files, and not with the number of lanes.

    Files are dealt in turn. If that leaves a lane more than 1% short, each lane keeps only its due, and the surpluses,
    laid end to end, fill up the others.

    >>> deal([10, 10, 10], 1, 2)
    [Part(file=1, start=0, stop=10, whole=10), Part(file=2, start=5, stop=10, whole=10)]
    """
    total, holders = sum(weights), min(lanes, len(weights))
    loads = [sum(weights[holder::lanes]) for holder in range(holders)]
    if holders == lanes and min(loads) >= (1 - _TOLERANCE) * total / lanes:
        return [Part(file, 0, weights[file], weights[file]) for file in range(lane, len(weights), lanes)]

    def due_before(number: int) -> int:
        return number * (total // lanes) + min(number, total % lanes)

    own: list[Part] = []
    surplus: list[Part] = []
    taken = 0
    wanted = due_before(lane + 1) - due_before(lane)
    for holder in range(holders):
        room = due_before(holder + 1) - due_before(holder)
        for file in range(holder, len(weights), lanes):
            weight = weights[file]
            kept = min(room, weight)
            room -= kept
            if holder == lane and (kept or not weight):
                own.append(Part(file, 0, kept, weight))
            if kept < weight:
                surplus.append(Part(file, kept, weight, weight))
        if holder < lane:
            taken += room
        elif holder == lane:
            wanted = room
    if lane > holders:
        taken += due_before(lane) - due_before(holders)

    for file, start, stop, whole in surplus:
        first = min(stop, start + taken)
        last = min(stop, first + wanted)
        taken -= first - start
        wanted -= last - first
        if first < last:
            own.append(Part(file, first, last, whole))
    return own
