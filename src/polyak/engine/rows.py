"""Row storage. Loops see a row as entries (column, value) and never learn how it is kept.

Indices are unsigned, which spares Numba its fix-up for negative ones. Nothing is bounds-checked: whoever builds
rows from outside data validates them first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import uint64

from polyak.engine.jit import generic, inline, kernel
from polyak.engine.machine import CACHE_LINE, prefetch


def frozen(array: Any, dtype: Any = None) -> np.ndarray:
    """A C-ordered, read-only view, so that writable and read-only input share one compiled kernel."""
    view = np.ascontiguousarray(array, dtype).view(np.ndarray)
    view.flags.writeable = False
    return view


class Dense(NamedTuple):
    """A C-ordered matrix of float32 or float64."""

    matrix: np.ndarray

    def span(self, i: Any) -> tuple[Any, Any]:
        return uint64(0), uint64(self.matrix.shape[1])

    def entry(self, i: Any, k: Any) -> tuple[Any, Any]:
        return k, np.float64(self.matrix[uint64(i), k])

    def fetch(self, i: Any) -> None:
        size = self.matrix.strides[0]
        _fetch_bytes(self.matrix, np.int64(i) * size, size)

    # Four rows at a time share each load of `w` and each store to `out`.
    def products(self, first: int, count: int, w: np.ndarray, out: np.ndarray) -> None:
        x = self.matrix[first:]
        for t in range(0, count - 3, 4):
            x0, x1, x2, x3 = x[t], x[t + 1], x[t + 2], x[t + 3]
            s0 = s1 = s2 = s3 = 0.0
            for j in range(len(x0)):
                s0 += x0[j] * w[j]
                s1 += x1[j] * w[j]
                s2 += x2[j] * w[j]
                s3 += x3[j] * w[j]
            out[t], out[t + 1], out[t + 2], out[t + 3] = s0, s1, s2, s3
        for t in range(count & ~3, count):
            out[t] = dot(self, first + t, w)

    def accumulate(self, first: int, count: int, factors: np.ndarray, out: np.ndarray) -> None:
        x = self.matrix[first:]
        for t in range(0, count - 3, 4):
            x0, x1, x2, x3 = x[t], x[t + 1], x[t + 2], x[t + 3]
            a0, a1, a2, a3 = factors[t], factors[t + 1], factors[t + 2], factors[t + 3]
            for j in range(len(x0)):
                out[j] += a0 * x0[j] + a1 * x1[j] + a2 * x2[j] + a3 * x3[j]
        for t in range(count & ~3, count):
            add(self, first + t, factors[t], out)

    @property
    def shape(self) -> tuple[int, int]:
        return self.matrix.shape[0], self.matrix.shape[1]

    @property
    def stored(self) -> int:
        return self.matrix.size

    def between(self, start: int, stop: int) -> "Dense":
        return Dense(self.matrix[start:stop])

    def take(self, picks: np.ndarray) -> "Dense":
        return Dense(frozen(self.matrix.take(picks, axis=0)))

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        return cls(frozen(np.concatenate([part.matrix for part in parts])))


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
        _fetch_bytes(self.values, first * self.values.strides[0], count * self.values.strides[0])
        _fetch_bytes(self.columns, first * self.columns.itemsize, count * self.columns.itemsize)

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


class Coded(NamedTuple):
    """A table: numeric columns first, then for each category the one column in which this row has a 1."""

    numbers: np.ndarray  # float64, rows × numeric columns
    codes: np.ndarray  # uint32, rows × categories; column numbers, so all at least numbers.shape[1]
    width: int

    def span(self, i: Any) -> tuple[Any, Any]:
        return uint64(0), uint64(self.numbers.shape[1] + self.codes.shape[1])

    def entry(self, i: Any, k: Any) -> tuple[Any, Any]:
        numeric = uint64(self.numbers.shape[1])
        if k < numeric:
            return k, self.numbers[uint64(i), k]
        return uint64(self.codes[uint64(i), k - numeric]), 1.0

    def fetch(self, i: Any) -> None:
        _fetch_bytes(self.numbers, np.int64(i) * self.numbers.strides[0], self.numbers.strides[0])
        _fetch_bytes(self.codes, np.int64(i) * self.codes.strides[0], self.codes.strides[0])

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.codes), self.width

    @property
    def stored(self) -> int:
        return self.numbers.size + self.codes.size

    def between(self, start: int, stop: int) -> "Coded":
        return Coded(self.numbers[start:stop], self.codes[start:stop], self.width)

    def take(self, picks: np.ndarray) -> "Coded":
        return Coded(frozen(self.numbers.take(picks, axis=0)), frozen(self.codes.take(picks, axis=0)), self.width)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        numbers, codes, widths = zip(*parts, strict=True)
        return cls(frozen(np.concatenate(numbers)), frozen(np.concatenate(codes)), max(widths))


Rows = Dense | Sparse | Coded


@generic
def span(rows: Rows, i: Any) -> tuple[Any, Any]:
    """The range of positions that `entry` accepts for row i."""
    raise NotImplementedError


@generic
def entry(rows: Rows, i: Any, k: Any) -> tuple[Any, Any]:
    """The column and value at position k of row i."""
    raise NotImplementedError


@generic
def fetch(rows: Rows, i: Any) -> None:
    """Start loading row i. Shuffled access is bound by memory latency unless rows are asked for early."""


@generic
def locate(rows: Rows, i: Any) -> None:
    """Start loading whatever `fetch` must read to find row i."""


@generic
def dot(rows: Rows, i: Any, w: np.ndarray) -> float:
    """xᵢ·w."""
    total = 0.0
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        total += x * w[j]
    return total


@generic
def add(rows: Rows, i: Any, factor: float, out: np.ndarray) -> None:
    """out += factor·xᵢ."""
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        out[j] += factor * x


@generic
def squared_length(rows: Rows, i: Any) -> float:
    total = 0.0
    start, stop = span(rows, i)
    for k in range(start, stop):
        total += entry(rows, i, k)[1] ** 2
    return total


@generic
def products(rows: Rows, first: int, count: int, w: np.ndarray, out: np.ndarray) -> None:
    """`dot` for `count` consecutive rows."""
    for t in range(count):
        out[t] = dot(rows, first + t, w)


@generic
def accumulate(rows: Rows, first: int, count: int, factors: np.ndarray, out: np.ndarray) -> None:
    """`add` for `count` consecutive rows."""
    for t in range(count):
        add(rows, first + t, factors[t], out)


@inline
def _fetch_bytes(array: np.ndarray, start: Any, size: Any) -> None:
    # The hardware follows a long row by itself once it has seen the start.
    for byte in range(start, start + min(size, 16 * CACHE_LINE) + CACHE_LINE - 1, CACHE_LINE):
        prefetch(array, byte)


@kernel
def _copy_entries(rows: Sparse, picks: np.ndarray, values: np.ndarray, columns: np.ndarray) -> None:
    filled = uint64(0)
    for i in picks:
        start, stop = span(rows, i)
        for k in range(start, stop):
            columns[filled], values[filled] = entry(rows, i, k)
            filled += uint64(1)
