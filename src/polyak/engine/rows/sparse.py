"""Rows that store only their non-zeros."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline, kernel
from polyak.engine.machine import prefetch
from polyak.engine.rows.access import add, entry, fetch_bytes, frozen, span

_LONG_ROW = 24  # on shorter rows, an extra loop costs more in mispredicted branches than it saves


class Sparse(NamedTuple):
    """Compressed sparse rows. No column appears twice in a row; the order within a row is free."""

    values: np.ndarray  # float32 or float64
    columns: np.ndarray  # uint32 or uint64
    starts: np.ndarray  # uint64, one more than there are rows; need not begin at 0
    width: int

    def span(self, i: Any) -> tuple[Any, Any]:
        return self.starts[uint64(i)], self.starts[uint64(i + 1)]

    def entry(self, i: Any, k: Any) -> tuple[Any, Any]:
        return uint64(self.columns[k]), np.float64(self.values[k])

    def fetch(self, i: Any) -> None:
        start, stop = span(self, i)
        first, count = np.int64(start), np.int64(stop - start)
        fetch_bytes(self.values, first * self.values.strides[0], count * self.values.strides[0])
        fetch_bytes(self.columns, first * self.columns.itemsize, count * self.columns.itemsize)

    def dot(self, i: Any, w: np.ndarray) -> float:
        # Four sums that do not wait for each other beat the gather instructions that the compiler would choose.
        (k, stop), x, j = span(self, i), self.values, self.columns
        one, two, three, four = uint64(1), uint64(2), uint64(3), uint64(4)
        a = b = c = d = 0.0
        long = stop - k >= _LONG_ROW
        while long and k + four <= stop:
            a += x[k] * w[j[k]]
            b += x[k + one] * w[j[k + one]]
            c += x[k + two] * w[j[k + two]]
            d += x[k + three] * w[j[k + three]]
            k += four
        for last in range(k, stop):
            a += x[last] * w[j[last]]
        return (a + b) + (c + d)

    def add(self, i: Any, factor: float, out: np.ndarray) -> None:
        k, stop = span(self, i)
        long = stop - k >= _LONG_ROW
        while long and k + uint64(4) <= stop:
            _add_four(self, k, factor, out)
            k += uint64(4)
        for last in range(k, stop):
            out[self.columns[last]] += factor * self.values[last]

    def add_twice(self, i: Any, a: float, first: np.ndarray, b: float, second: np.ndarray) -> None:
        k, stop = span(self, i)
        long = stop - k >= _LONG_ROW
        while long and k + uint64(4) <= stop:
            _add_four(self, k, a, first)
            _add_four(self, k, b, second)
            k += uint64(4)
        for last in range(k, stop):
            j, x = entry(self, i, last)
            first[j] += a * x
            second[j] += b * x

    def accumulate(self, first: int, count: int, factors: np.ndarray, out: np.ndarray) -> None:
        ahead = self.starts[first + count] - self.starts[first]
        long = ahead >= 2 * _LONG_ROW * count
        for t in range(count):
            start, stop = span(self, first + t)
            for k in range(start + ahead, stop + ahead if long else start, uint64(8)):
                prefetch(self.values, k * uint64(self.values.itemsize))
                prefetch(self.columns, k * uint64(self.columns.itemsize))
            add(self, first + t, factors[t], out)

    def locate(self, i: Any) -> None:
        prefetch(self.starts, i * 8)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.starts) - 1, self.width

    @property
    def stored(self) -> int:
        return int(self.starts[-1] - self.starts[0])

    def between(self, start: int, stop: int) -> "Sparse":
        return self._replace(starts=self.starts[start : stop + 1])

    def take(self, picks: np.ndarray) -> "Sparse":
        starts = np.zeros(len(picks) + 1, uint64)
        np.cumsum(self.starts[1:][picks] - self.starts[picks], out=starts[1:])
        values, columns = np.empty(starts[-1], self.values.dtype), np.empty(starts[-1], self.columns.dtype)
        _copy_entries(self, frozen(picks, np.int64), values, columns)
        return Sparse(frozen(values), frozen(columns), frozen(starts), self.width)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        lengths = np.concatenate([np.zeros(1, uint64), *(np.diff(part.starts) for part in parts)])
        values = np.concatenate([part.values[part.starts[0] : part.starts[-1]] for part in parts])
        columns = np.concatenate([part.columns[part.starts[0] : part.starts[-1]] for part in parts])
        return cls(frozen(values), frozen(columns), frozen(np.cumsum(lengths)), max(part.width for part in parts))


@inline
def _add_four(rows: Sparse, k: Any, factor: float, out: np.ndarray) -> None:
    """All loads come before any store. A row's columns differ, which the processor could only guess."""
    x, j, (k1, k2, k3) = rows.values, rows.columns, (k + uint64(1), k + uint64(2), k + uint64(3))
    a, b, c, d = j[k], j[k1], j[k2], j[k3]
    sums = out[a] + factor * x[k], out[b] + factor * x[k1], out[c] + factor * x[k2], out[d] + factor * x[k3]
    out[a], out[b], out[c], out[d] = sums


@kernel
def _copy_entries(rows: Sparse, picks: np.ndarray, values: np.ndarray, columns: np.ndarray) -> None:
    filled = uint64(0)
    for i in picks:
        start, stop = span(rows, i)
        for k in range(start, stop):
            columns[filled], values[filled] = entry(rows, i, k)
            filled += uint64(1)
