"""Shuffling as a pure function of a key and a position, so that any of it can be resumed at once.

The arithmetic is fixed here, rather than left to numpy's generators, because saved positions must
mean the same samples under every version of every library.
"""

import hashlib
from typing import Any

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]

_MASK = (1 << 64) - 1
_ROUNDS = 6


def key_of(*parts: int | str) -> int:
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8], "little")


def draw(key: int, counter: Any) -> Any:
    """Return the `counter`th output of SplitMix64, for an int or an array of uint64."""
    value = (counter * 0x9E3779B97F4A7C15 + key) & _MASK
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _MASK
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _MASK
    return value ^ value >> 31


def permutation(size: int, key: int) -> Indices:
    return np.argsort(draw(key, np.arange(size, dtype=np.uint64)), kind="stable")


def permuted(positions: Indices, size: int, key: int) -> Indices:
    """Return some entries of a permutation that may be too long to hold.

    A Feistel network permutes the next power of four; values past `size` go through it again.
    """
    if size <= 1024:  # The network mixes few bits badly, and lands outside them too often.
        return permutation(size, key)[positions]
    bits = ((size - 1).bit_length() + 1) // 2
    low = (1 << bits) - 1
    keys = [draw(key, turn) for turn in range(_ROUNDS)]
    values = positions.astype(np.uint64)
    outside = np.arange(len(values))
    while len(outside):
        left, right = values[outside] >> bits, values[outside] & low
        for each in keys:
            left, right = right, left ^ draw(each, right) & low
        values[outside] = left << bits | right
        outside = outside[values[outside] >= size]
    return values.astype(np.int64)
