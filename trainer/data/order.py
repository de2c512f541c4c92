"""Which example comes at each position of a run.

A *position* counts the examples consumed before it, across epochs. Each epoch's order is a
Feistel permutation, which needs no table. Stored runs rely on this order: never change it.
"""

import numpy as np

_ROUNDS = 6
_BLOCK = 2**14
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def _mix(x: np.ndarray) -> np.ndarray:
    """SplitMix64's finaliser."""
    x = (x ^ (x >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    x = (x ^ (x >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return x ^ (x >> np.uint64(31))


def shuffled(positions: np.ndarray, length: int, seed: int) -> np.ndarray:
    """The index at each position, in a source of `length` that is shuffled anew each epoch."""
    epochs, values = np.divmod(positions.astype(np.uint64), np.uint64(length))
    keys = _mix(_mix(np.full(1, seed, np.uint64) + _GOLDEN) + epochs * _GOLDEN)
    bits = max((length - 1).bit_length(), 4)
    # The network permutes a power of two; whatever lands beyond the source goes round again.
    outside = np.arange(len(values))
    while len(outside):
        values[outside] = _feistel(values[outside], keys[outside], bits)
        outside = outside[values[outside] >= length]
    return values.astype(np.int64)


def _feistel(values: np.ndarray, keys: np.ndarray, bits: int) -> np.ndarray:
    high, low = np.uint64(bits // 2), np.uint64(bits - bits // 2)
    one = np.uint64(1)
    for _ in range(_ROUNDS):
        keys = keys + _GOLDEN
        left, right = values >> low, values & ((one << low) - one)
        values = (right << high) | ((left ^ _mix(keys ^ right)) & ((one << high) - one))
        high, low = low, high
    return values


class Order:
    """Maps positions to a source's indices. It shuffles in blocks, which is faster in NumPy."""

    def __init__(self, length: int, seed: int, shuffle: bool, share: float = 1) -> None:
        """A part of a mixture gives its `share`, so that many parts hold no more than one."""
        self._block = max(int(_BLOCK * share), 64)
        self.length, self.seed, self.shuffle = length, seed, shuffle
        self._start, self._indices = 0, np.empty(0, np.int64)

    def __getitem__(self, positions: np.ndarray) -> np.ndarray:
        if not self.shuffle:
            return positions % self.length
        first, last = int(positions.min()), int(positions.max())
        if first < self._start or last >= self._start + len(self._indices):
            block = np.arange(first, max(last + 1, first + self._block))
            self._start, self._indices = first, shuffled(block, self.length, self.seed)
        return self._indices[positions - self._start]
