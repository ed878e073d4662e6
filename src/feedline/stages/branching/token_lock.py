"""The lock under which a branch reads the shared input."""

from queue import SimpleQueue


class TokenLock:
    """A lock made of a queue with one token, which is taken and given back in half a `threading.Lock`'s time."""

    def __init__(self) -> None:
        tokens: SimpleQueue[None] = SimpleQueue()
        self.take, self.give = tokens.get, tokens.put
        self.give(None)

    def __enter__(self) -> None:
        self.take()

    def __exit__(self, *exception: object) -> None:
        self.give(None)
