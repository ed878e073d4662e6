"""The order in which items leave a sliding shuffle. It depends on their indices alone, and never on the items.

Each item is due at its index plus a random delay, and the item that is due first leaves. Only one that has been held
for `MAX_AGE` buffer lengths goes before its turn. Saved states depend on every detail of this.
"""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush, heappushpop

import numpy as np

from feedline.core import seeds
from feedline.core.backlog import MAX_AGE
from feedline.core.seeds import Integers

_FIRST_PLAN, _USUAL_PLAN = 128, 4096


def due_times(key: int, scale: int, indices: Integers) -> Integers:
    """When items are due, in millionths or so of an item. `scale` is the buffer's length."""
    u = seeds.fractions(key, indices)
    cube = u * u * u
    # Close to the exponential delay of a classic buffer, with the same mean, but bounded by MAX_AGE. A logarithm
    # would not give the same bits on every platform; sums and products do.
    delay = (1.25 * u + 2.7 * (cube * cube)) * scale
    # The items that fill the buffer start level, so an input that fits in it is permuted uniformly.
    return ((np.maximum(indices, scale) + delay) * 2.0**20).astype(np.int64)


def steady_order(key: int, scale: int, held: Sequence[int], read: int) -> Iterator[Sequence[int]]:
    """For a buffer in which one item leaves after each that comes, the indices that leave, many at a time, for ever.

    `held` are those in the buffer, in rising order, and `read` is the next to come.
    """
    indices = np.array(held, dtype=np.int64)
    due, steps = due_times(key, scale, indices), _FIRST_PLAN
    while True:
        # Each plan sorts the whole buffer, so it has to be long in proportion.
        steps = max(min(2 * steps, _USUAL_PLAN), scale // 8)
        coming = np.arange(read, read + steps)
        indices, due = np.concatenate((indices, coming)), np.concatenate((due, due_times(key, scale, coming)))
        by_due = np.argsort(due, kind="stable")
        indices, due = indices[by_due], due[by_due]
        # From here on an item is known by its rank in that order.
        is_new = indices >= read
        new, waiting = np.flatnonzero(is_new), np.flatnonzero(~is_new)
        arriving, arrives_at = np.empty(steps, np.int64), indices[new] - read
        arriving[arrives_at] = new
        # After how many steps each item has to have left.
        deadlines = indices + (MAX_AGE * scale - read)
        leaving = _ignoring_age(len(indices), arriving, arrives_at[new - np.arange(steps) < arrives_at])
        left_at = np.full(len(indices), steps + 1)
        left_at[leaving] = np.arange(1, steps + 1)
        if (deadlines < left_at).any():
            overdue = np.flatnonzero(deadlines <= steps)
            by_step = dict(zip(deadlines[overdue].tolist(), overdue.tolist(), strict=True))
            leaving = np.array(_minding_age(waiting[: 2 * steps].tolist(), arriving.tolist(), by_step))
        yield array("q", indices[leaving].tobytes())
        indices, due, read = np.delete(indices, leaving), np.delete(due, leaving), read + steps


def _ignoring_age(ranks: int, arriving: Integers, suspects: Integers) -> Integers:
    """The ranks that leave, if at each step one arrives and then the lowest leaves.

    Nearly all leave in the order of their ranks. The exceptions arrive after their turn, and leave at once. Only an
    item with fewer waiting ones ahead of it than steps before its arrival can be one. `suspects` are the steps at which
    such items arrive, in the order of their ranks.
    """
    steps = len(arriving)
    late: list[int] = []
    taken: list[int] = []  # A heap of the steps after `turn` at which a late item leaves.
    passed = 0
    for rank, step in zip(arriving[suspects].tolist(), suspects.tolist(), strict=True):
        turn = rank - len(late) + passed
        while taken and taken[0] <= turn:
            heappop(taken)
            turn, passed = turn + 1, passed + 1
        if step > turn:
            late.append(step)
            heappush(taken, step)
    leaving, in_turn = arriving.copy(), np.ones(steps, bool)
    in_turn[late] = False
    leaving[in_turn] = np.delete(np.arange(ranks), arriving[late])[: steps - len(late)]
    return leaving


def _minding_age(heap: list[int], arriving: list[int], overdue: dict[int, int]) -> list[int]:
    """The ranks that leave, where `overdue` gives for some steps a rank that has to go if it is still there."""
    left: dict[int, None] = {}
    for step, rank in enumerate(arriving, 1):
        if (leaving := overdue.get(step)) is not None and leaving not in left:
            heappush(heap, rank)
        else:
            leaving = heappushpop(heap, rank)
            while leaving in left:
                leaving = heappop(heap)
        left[leaving] = None
    return list(left)
