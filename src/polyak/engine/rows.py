"""Row storage. Loops see a row as entries (column, value) and never learn how it is kept.

Indices are unsigned, which spares Numba its fix-up for negative ones. Nothing is bounds-checked: whoever builds
rows from outside data validates them first.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import uint64

from polyak.engine.jit import generic, inline, kernel
from polyak.engine.lanes import LANES, load, spread, store, total
from polyak.engine.machine import CACHE_LINE, prefetch

_LONG_ROW = 24  # on shorter rows, an extra loop costs more in mispredicted branches than it saves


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

    def dot(self, i: Any, w: np.ndarray) -> float:
        x, (start, body, rest) = self.matrix, _layout(self, i)
        sums = load(x, start + body, rest) * load(w, body, rest)
        for j in range(0, body, LANES):
            sums += load(x, start + j, LANES) * load(w, j, LANES)
        return total(sums)

    def add(self, i: Any, factor: float, out: np.ndarray) -> None:
        x, (start, body, rest), a = self.matrix, _layout(self, i), spread(factor)
        for j in range(0, body, LANES):
            store(out, j, LANES, load(out, j, LANES) + a * load(x, start + j, LANES))
        store(out, body, rest, load(out, body, rest) + a * load(x, start + body, rest))

    def add_twice(self, i: Any, a: float, first: np.ndarray, b: float, second: np.ndarray) -> None:
        add(self, i, a, first)
        add(self, i, b, second)

    def probe(self, i: Any, shift: np.ndarray, precision: np.ndarray, direction: np.ndarray) -> tuple[float, float]:
        x, (start, body, rest) = self.matrix, _layout(self, i)
        u = load(x, start + body, rest) - load(shift, body, rest)
        size, along = u * u * load(precision, body, rest), u * load(direction, body, rest)
        for j in range(0, body, LANES):
            u = load(x, start + j, LANES) - load(shift, j, LANES)
            size += u * u * load(precision, j, LANES)
            along += u * load(direction, j, LANES)
        return total(size), total(along)

    # Four rows at a time share each load of `w` and each store to `out`. These two alternate on a tile that is in
    # cache, so each asks for half of the next tile: memory then never stands idle.
    def products(self, first: int, count: int, w: np.ndarray, out: np.ndarray) -> None:
        x, width = self.matrix, self.matrix.shape[1]
        for t in range(0, count - 3, 4):
            start, body, rest = _layout(self, first + t)
            s0 = s1 = s2 = s3 = spread(0.0)
            for j in range(0, body, LANES):
                _fetch_pair(x, start + count * width + 2 * j)
                s0, s1, s2, s3 = _four_products(x, start + j, LANES, load(w, j, LANES), s0, s1, s2, s3)
            s0, s1, s2, s3 = _four_products(x, start + body, rest, load(w, body, rest), s0, s1, s2, s3)
            out[t], out[t + 1], out[t + 2], out[t + 3] = total(s0), total(s1), total(s2), total(s3)
        for t in range(count & ~3, count):
            out[t] = dot(self, first + t, w)

    def accumulate(self, first: int, count: int, factors: np.ndarray, out: np.ndarray) -> None:
        x, width = self.matrix, self.matrix.shape[1]
        for t in range(0, count - 3, 4):
            start, body, rest = _layout(self, first + t)
            a = spread(factors[t]), spread(factors[t + 1]), spread(factors[t + 2]), spread(factors[t + 3])
            for j in range(0, body, LANES):
                _fetch_pair(x, start + (count + 2) * width + 2 * j)
                store(out, j, LANES, load(out, j, LANES) + _four_multiples(x, start + j, LANES, a))
            store(out, body, rest, load(out, body, rest) + _four_multiples(x, start + body, rest, a))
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
    summed = 0.0
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        summed += x * w[j]
    return summed


@generic
def add(rows: Rows, i: Any, factor: float, out: np.ndarray) -> None:
    """out += factor·xᵢ."""
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        out[j] += factor * x


@generic
def add_twice(rows: Rows, i: Any, a: float, first: np.ndarray, b: float, second: np.ndarray) -> None:
    """first += a·xᵢ and second += b·xᵢ, in one walk along the row."""
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        first[j] += a * x
        second[j] += b * x


@generic
def squared_length(rows: Rows, i: Any) -> float:
    summed = 0.0
    start, stop = span(rows, i)
    for k in range(start, stop):
        summed += entry(rows, i, k)[1] ** 2
    return summed


@generic
def probe(rows: Rows, i: Any, shift: np.ndarray, precision: np.ndarray, direction: np.ndarray) -> tuple[float, float]:
    """Σⱼ precisionⱼuⱼ² and direction·u, for the stored values u = x − shift."""
    size = along = 0.0
    start, stop = span(rows, i)
    for k in range(start, stop):
        j, x = entry(rows, i, k)
        x -= shift[j]
        size += precision[j] * x * x
        along += direction[j] * x
    return size, along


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
def _layout(rows: Dense, i: Any) -> tuple[int, int, int]:
    """Where row i starts, how many of its values fill whole sets of lanes, and how many are left."""
    width = rows.matrix.shape[1]
    return np.int64(i) * width, width & -LANES, width & (LANES - 1)


@inline
def _four_products(x: np.ndarray, at: int, count: int, w: Any, s0: Any, s1: Any, s2: Any, s3: Any) -> Any:
    x0, x1, x2, x3 = _four_rows(x, at, count)
    return s0 + x0 * w, s1 + x1 * w, s2 + x2 * w, s3 + x3 * w


@inline
def _four_multiples(x: np.ndarray, at: int, count: int, a: Any) -> Any:
    x0, x1, x2, x3 = _four_rows(x, at, count)
    return (a[0] * x0 + a[1] * x1) + (a[2] * x2 + a[3] * x3)


@inline
def _four_rows(x: np.ndarray, at: int, count: int) -> Any:
    width = x.shape[1]
    return (
        load(x, at, count),
        load(x, at + width, count),
        load(x, at + 2 * width, count),
        load(x, at + 3 * width, count),
    )


@inline
def _fetch_pair(x: np.ndarray, at: int) -> None:
    prefetch(x, at * x.itemsize)
    prefetch(x, (at + LANES) * x.itemsize)


@inline
def _fetch_bytes(array: np.ndarray, start: Any, size: Any) -> None:
    # The hardware follows a long row by itself once it has seen the start.
    for byte in range(start, start + min(size, 32 * CACHE_LINE) + CACHE_LINE - 1, CACHE_LINE):
        prefetch(array, byte)


@kernel
def _copy_entries(rows: Sparse, picks: np.ndarray, values: np.ndarray, columns: np.ndarray) -> None:
    filled = uint64(0)
    for i in picks:
        start, stop = span(rows, i)
        for k in range(start, stop):
            columns[filled], values[filled] = entry(rows, i, k)
            filled += uint64(1)
