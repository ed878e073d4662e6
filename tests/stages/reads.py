"""Counting what a restore reads again."""


class Reads:
    """A filter that keeps every item. Unlike a map, it sees those that are passed over too."""

    reads = 0

    def __call__(self, item):
        self.reads += 1
        return True
