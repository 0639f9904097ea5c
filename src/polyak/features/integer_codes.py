"""Codes for whole numbers, such as ids, which would take ten times as long by way of their text.

Codes are also counted and translated here, as NumPy would first widen each to 64 bits.
"""

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline, kernel
from polyak.engine.machine import prefetch
from polyak.engine.rows import frozen

MANY_ROWS = 10_000  # from which a compiled loop repays the time that it takes to load
_KEY, _CODE = range(2)
_FIRST_BITS, _GROWTH_BITS = 14, 2
_AHEAD = 16  # numbers between asking for a slot and using it
_GOLDEN = 0x9E3779B97F4A7C15


class IntegerCodes:
    """Numbers integers from 1 in order of arrival, in a hash table that is never over half full."""

    def __init__(self) -> None:
        self._bits, self.count = _FIRST_BITS, 0
        self._slots, self._numbers = np.zeros((1 << self._bits, 2), np.int64), np.empty(1 << self._bits - 1, np.int64)

    @property
    def numbers(self) -> np.ndarray:
        """The number that has each code."""
        return self._numbers[: self.count]

    def code(self, numbers: np.ndarray) -> np.ndarray:
        numbers, codes, done = frozen(numbers, np.int64), np.empty(len(numbers), np.uint32), 0
        while True:
            read, self.count = _code(numbers[done:], self._slots, self._bits, self._numbers, self.count, codes[done:])
            if (done := done + read) == len(numbers):
                return codes
            known, self._bits, self.count = self.numbers, self._bits + _GROWTH_BITS, 0
            self._slots = np.zeros((1 << self._bits, 2), np.int64)
            self._numbers = np.empty(1 << self._bits - 1, np.int64)
            self.code(known)


def with_counted(counts: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Add these codes to their counts, which are changed in place unless they must grow."""
    if (extra := int(codes.max(initial=0)) + 1 - len(counts)) > 0:
        counts = np.concatenate([counts, np.zeros(extra, counts.dtype)])
    if len(codes) < MANY_ROWS:
        np.add.at(counts, codes, 1)
    else:
        _count(frozen(codes, np.uint32), counts)
    return counts


def translated(codes: np.ndarray, table: np.ndarray) -> np.ndarray:
    """Return table[codes], for a table of int32 that has every code."""
    if len(codes) < MANY_ROWS:
        return table.take(codes)
    _translate(frozen(codes, np.uint32), frozen(table, np.int32), out := np.empty(len(codes), np.int32))
    return out


def write_shifted(positions: np.ndarray, shift: int, matrix: np.ndarray, column: int) -> None:
    if len(positions) < MANY_ROWS:
        matrix[:, column] = positions + shift
    else:
        _write_shifted(frozen(positions, np.int32), shift, matrix, column)


@inline
def _home(number: int, bits: int) -> uint64:
    """Neighbouring numbers get neighbouring slots, so a run of ids has no collisions and fills few cache lines."""
    high = (uint64(number) >> uint64(bits)) * uint64(_GOLDEN)
    return (uint64(number) + (high >> uint64(64 - bits))) & uint64((1 << bits) - 1)


@kernel
def _code(
    numbers: np.ndarray, slots: np.ndarray, bits: int, known: np.ndarray, count: int, codes: np.ndarray
) -> tuple[int, int]:
    """Return how many numbers were coded before `known` filled up, and how many codes there now are."""
    for i in range(len(numbers)):
        prefetch(slots, np.int64(_home(numbers[min(i + _AHEAD, len(numbers) - 1)], bits)) * slots.strides[0])
        number, slot = numbers[i], _home(numbers[i], bits)
        while slots[slot, _CODE] and slots[slot, _KEY] != number:  # each number has its own stride, so runs never merge
            stride = (uint64(number) * uint64(_GOLDEN)) >> uint64(64 - bits) | uint64(1)
            slot = (slot + stride) & uint64((1 << bits) - 1)
        if not slots[slot, _CODE]:
            if count == len(known):
                return i, count
            known[count] = slots[slot, _KEY] = number
            count += 1
            slots[slot, _CODE] = count
        codes[i] = slots[slot, _CODE]
    return len(numbers), count


@kernel
def _count(codes: np.ndarray, counts: np.ndarray) -> None:
    for i in range(len(codes)):
        counts[codes[i]] += 1


@kernel
def _translate(codes: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(codes)):
        out[i] = table[codes[i]]


@kernel
def _write_shifted(positions: np.ndarray, shift: int, matrix: np.ndarray, column: int) -> None:
    for i in range(len(positions)):
        matrix[i, uint64(column)] = positions[i] + shift
