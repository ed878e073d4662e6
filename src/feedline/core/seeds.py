"""Random numbers as a hash of a key and a position.

Checkpoints depend on every bit that comes out of here, so it uses BLAKE2, SplitMix64 and integer arithmetic, and no
generator that a Python or NumPy release could change.
"""

from __future__ import annotations

import json
from functools import lru_cache
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

Integers: TypeAlias = "NDArray[np.int64]"

_MASK = 2**64 - 1
_GAMMA, _FIRST, _SECOND = 0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_SORTED_UP_TO = 65_536
_FEISTEL_ROUNDS = 6


def key(*parts: Any) -> int:
    """A 64-bit key from integers, strings and sequences of them."""
    return int.from_bytes(blake2b(json.dumps(parts).encode(), digest_size=8).digest(), "little")


def draw(key: int, position: int) -> int:
    """The 64 random bits at a position."""
    bits = (key + (position + 1) * _GAMMA) & _MASK
    bits = ((bits ^ (bits >> 30)) * _FIRST) & _MASK
    bits = ((bits ^ (bits >> 27)) * _SECOND) & _MASK
    return bits ^ (bits >> 31)


def draws(key: int, positions: Integers) -> NDArray[np.uint64]:
    """`draw` at many positions."""
    import numpy as np

    word = np.uint64
    bits = (positions.astype(word) + word(1)) * word(_GAMMA) + word(key)
    bits = (bits ^ (bits >> word(30))) * word(_FIRST)
    bits = (bits ^ (bits >> word(27))) * word(_SECOND)
    return bits ^ (bits >> word(31))


def fractions(key: int, positions: Integers) -> NDArray[np.float64]:
    """Uniform numbers in [0, 1), exact in every bit."""
    import numpy as np

    return (draws(key, positions) >> np.uint64(11)).astype(np.float64) * 2.0**-53


@lru_cache(maxsize=8)
def permutation(key: int, n: int) -> Integers:
    """A uniform permutation of `range(n)`, as a read-only array."""
    import numpy as np

    order = np.argsort(draws(key, np.arange(n)), kind="stable").astype(np.int64)
    order.flags.writeable = False
    return order


def permute(key: int, n: int, positions: Integers) -> Integers:
    """The values at `positions` of a random permutation of `range(n)`, in memory that does not grow with `n`."""
    if n <= _SORTED_UP_TO:
        return permutation(key, n)[positions]
    values = _feistel(key, (n - 1).bit_length(), positions)
    # The network permutes a power of two. Feeding back what lands outside keeps it a permutation of the rest.
    while (outside := (values >= n).nonzero()[0]).size:
        values[outside] = _feistel(key, (n - 1).bit_length(), values[outside])
    return values


def _feistel(key: int, bits: int, values: Integers) -> Integers:
    import numpy as np

    low = bits // 2
    for turn in range(_FEISTEL_ROUNDS):
        right, high = values & ((1 << low) - 1), bits - low
        noise = (draws(draw(key, turn), right) >> np.uint64(64 - high)).astype(np.int64)
        values = (right << high) | ((values >> low) ^ noise)
        low = high
    return values
