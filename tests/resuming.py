"""Cutting a run and going on from its state, as a restarted job does."""

import json
from itertools import islice

import feedline as fl


def cut(pipe, after, **options):
    """The first items of a pass, and the state after them as it comes back from JSON."""
    with fl.Loader(pipe, **options) as loader:
        run = iter(loader)
        return list(islice(run, after)), json.loads(json.dumps(run.state_dict()))


def rest(pipe, state, **options):
    with fl.Loader(pipe, **options) as loader:
        loader.load_state_dict(state)
        return list(loader)


class Counter:
    """A streamed source that can seek, and counts what is read from it."""

    def __init__(self, n):
        self.n, self.at, self.reads = n, 0, 0

    def __iter__(self):
        while self.at < self.n:
            self.at += 1
            self.reads += 1
            yield self.at - 1
        self.at = 0

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = state["at"]


def streamed(values):
    return fl.items(list(values), indexed=False)


class Spy:
    """The identity function, which remembers its arguments."""

    def __init__(self):
        self.seen = []

    def __call__(self, item):
        self.seen.append(item)
        return item
