"""Ranks as threads of one process, which agree through a transport that needs no framework."""

import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, zip_longest

from feedline.run.ranks.transport import Transport


class Meeting:
    def __init__(self, size):
        self.barrier, self.values = threading.Barrier(size, timeout=60), [None] * size

    def reduce(self, rank, values, operation):
        self.values[rank] = values
        self.barrier.wait()
        result = list(map(min if operation == "MIN" else sum, zip(*self.values, strict=True)))
        self.barrier.wait()
        return result


class ThreadTransport(Transport):
    def __init__(self, rank, size, meetings, lock):
        self.rank, self.size, self.meetings, self.lock, self.made = rank, size, meetings, lock, Counter()

    def connect(self, name, given_up):
        self.made[name] += 1
        with self.lock:
            meeting = self.meetings[name, self.made[name]]
        return lambda values, operation: meeting.reduce(self.rank, values, operation)


def transports(size):
    meetings, lock = defaultdict(lambda: Meeting(size)), threading.Lock()
    return [ThreadTransport(rank, size, meetings, lock) for rank in range(size)]


def together(loaders, steps=None):
    """The items of the ranks' next steps, in the global order. No rank leaves before all have taken them."""
    runs = [iter(loader) for loader in loaders]
    with ThreadPoolExecutor(len(runs)) as pool:
        parts = list(pool.map(lambda run: list(islice(run, steps)), runs))
    for run in runs:
        run.close()
    return [item for step in zip_longest(*parts) for item in step if item is not None]
