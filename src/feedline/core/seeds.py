"""Random numbers as a hash of a key and a position.

Checkpoints depend on every bit that comes out of here, so it uses BLAKE2, SplitMix64 and integer arithmetic, and no
generator that a Python or NumPy release could change.
"""

from __future__ import annotations

import json
from functools import cache, lru_cache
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
_FEW_VALUES = 6
"""Up to here Python's integers are faster than an array."""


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

    return _mixed(positions.astype(np.uint64), key)


def _mixed(positions: NDArray[np.uint64], key: int, used: int = 64) -> NDArray[np.uint64]:
    """The highest `used` bits are right. It works in place, since with short arrays the time goes into making them."""
    gamma, first, second, by_30, by_27, by_31 = _constants()
    bits = positions * gamma
    bits += gamma.dtype.type((key + _GAMMA) & _MASK)
    bits ^= bits >> by_30
    bits *= first
    bits ^= bits >> by_27
    bits *= second
    if used > 31:  # The last step leaves the highest 31 bits as they are.
        bits ^= bits >> by_31
    return bits


@cache
def _constants() -> list[NDArray[np.uint64]]:
    """As arrays of no dimensions, which NumPy's operators take with the least ado."""
    import numpy as np

    return [np.array(each, np.uint64) for each in (_GAMMA, _FIRST, _SECOND, 30, 27, 31)]


def fractions(key: int, positions: Integers) -> NDArray[np.float64]:
    """Uniform numbers in [0, 1), exact in every bit."""
    import numpy as np

    return (draws(key, positions) >> np.uint64(11)).astype(np.float64) * 2.0**-53


@lru_cache(maxsize=8)
def permutation(key: int, n: int) -> Integers:
    """A uniform permutation of `range(n)`, as a read-only array."""
    import numpy as np

    # SplitMix64 gives no two positions the same bits, so every sorting algorithm finds the same order.
    order = np.argsort(draws(key, np.arange(n))).astype(np.int64)
    order.flags.writeable = False
    return order


def permute(key: int, n: int, positions: Integers) -> Integers:
    """The values at `positions` of a random permutation of `range(n)`, in memory that does not grow with `n`."""
    if n <= _SORTED_UP_TO:
        return permutation(key, n)[positions]
    network = _Feistel(key, (n - 1).bit_length())
    values = network.of_array(positions)
    # The network permutes a power of two. Feeding back what lands outside keeps it a permutation of the rest.
    while (outside := (values >= n).nonzero()[0]).size > _FEW_VALUES:
        values[outside] = network.of_array(values[outside])
    for at, value in zip(outside.tolist(), values[outside].tolist(), strict=True):
        while (value := network.of_number(value)) >= n:
            pass
        values[at] = value
    return values


class _Feistel:
    """A permutation of the numbers with so many bits. Each round swaps their halves, and adds noise to one of them."""

    def __init__(self, key: int, bits: int) -> None:
        halves = bits // 2, bits - bits // 2
        self._rounds = [(draw(key, turn), halves[turn % 2], halves[1 - turn % 2]) for turn in range(_FEISTEL_ROUNDS)]

    def of_number(self, value: int) -> int:
        for key, low, high in self._rounds:
            right = value & ((1 << low) - 1)
            value = (right << high) | ((value >> low) ^ (draw(key, right) >> (64 - high)))
        return value

    def of_array(self, values: Integers) -> Integers:
        import numpy as np

        low = self._rounds[0][1]
        left, right = (values >> low).astype(np.uint64), (values & ((1 << low) - 1)).astype(np.uint64)
        for key, _, high in self._rounds:
            left ^= _mixed(right, key, high) >> np.uint64(64 - high)
            left, right = right, left
        return ((left << np.uint64(low)) | right).astype(np.int64)
