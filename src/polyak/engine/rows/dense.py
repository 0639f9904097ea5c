"""Dense rows, eight values at a time."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline
from polyak.engine.lanes import LANES, four_totals, load, spread, store, total
from polyak.engine.machine import prefetch
from polyak.engine.rows.access import add, distance, dot, fetch_bytes, frozen


class Dense(NamedTuple):
    """A C-ordered matrix of float32 or float64."""

    matrix: np.ndarray

    def span(self, i: Any) -> tuple[Any, Any]:
        return uint64(0), uint64(self.matrix.shape[1])

    def entry(self, i: Any, k: Any) -> tuple[Any, Any]:
        return k, np.float64(self.matrix[uint64(i), k])

    def fetch(self, i: Any) -> None:
        size = self.matrix.strides[0]
        fetch_bytes(self.matrix, np.int64(i) * size, size)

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

    def write_centred(self, i: Any, factor: float, shift: np.ndarray, out: np.ndarray) -> None:
        x, (start, body, rest), a = self.matrix, _layout(self, i), spread(factor)
        for j in range(0, body, LANES):
            store(out, j, LANES, a * (load(x, start + j, LANES) - load(shift, j, LANES)))
        store(out, body, rest, a * (load(x, start + body, rest) - load(shift, body, rest)))

    # Four rows at a time share each load of `w` and each store to `out`. These two alternate on a tile that is in
    # cache, so each asks for half of the next tile: memory then never stands idle.
    def products(self, first: int, count: int, w: np.ndarray, out: np.ndarray) -> None:
        x, width, (_, body, rest) = self.matrix, self.matrix.shape[1], _layout(self, 0)
        tail = load(w, body, rest)
        for t in range(0, count - 3, 4):
            start = (first + t) * width
            s0 = s1 = s2 = s3 = spread(0.0)
            for j in range(0, body, LANES):
                _fetch_pair(x, start + count * width + 2 * j)
                s0, s1, s2, s3 = _four_products(x, start + j, LANES, load(w, j, LANES), s0, s1, s2, s3)
            if rest:
                s0, s1, s2, s3 = _four_products(x, start + body, rest, tail, s0, s1, s2, s3)
            store(out, t, 4, four_totals(s0, s1, s2, s3))
        for t in range(count & ~3, count):
            out[t] = dot(self, first + t, w)

    def accumulate(self, first: int, count: int, factors: np.ndarray, out: np.ndarray) -> None:
        x, width, (_, body, rest) = self.matrix, self.matrix.shape[1], _layout(self, 0)
        tail = load(out, body, rest)
        for t in range(0, count - 3, 4):
            start = (first + t) * width
            a = spread(factors[t]), spread(factors[t + 1]), spread(factors[t + 2]), spread(factors[t + 3])
            for j in range(0, body, LANES):
                _fetch_pair(x, start + (count + 2) * width + 2 * j)
                store(out, j, LANES, load(out, j, LANES) + _four_multiples(x, start + j, LANES, a))
            if rest:
                tail += _four_multiples(x, start + body, rest, a)
        store(out, body, rest, tail)
        for t in range(count & ~3, count):
            add(self, first + t, factors[t], out)

    def distances(self, first: int, count: int, shift: np.ndarray, precision: np.ndarray, out: np.ndarray) -> None:
        x, width, (_, body, rest) = self.matrix, self.matrix.shape[1], _layout(self, 0)
        tails = load(shift, body, rest), load(precision, body, rest)
        for t in range(0, count - 3, 4):
            start = (first + t) * width
            s0 = s1 = s2 = s3 = spread(0.0)
            for j in range(0, body, LANES):
                centre, scale = load(shift, j, LANES), load(precision, j, LANES)
                s0, s1, s2, s3 = _four_squares(x, start + j, LANES, centre, scale, s0, s1, s2, s3)
            if rest:
                s0, s1, s2, s3 = _four_squares(x, start + body, rest, tails[0], tails[1], s0, s1, s2, s3)
            store(out, t, 4, four_totals(s0, s1, s2, s3))
        for t in range(count & ~3, count):
            out[t] = distance(self, first + t, shift, precision)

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
def _four_squares(
    x: np.ndarray, at: int, count: int, centre: Any, scale: Any, s0: Any, s1: Any, s2: Any, s3: Any
) -> Any:
    x0, x1, x2, x3 = _four_rows(x, at, count)
    u0, u1, u2, u3 = x0 - centre, x1 - centre, x2 - centre, x3 - centre
    return s0 + u0 * u0 * scale, s1 + u1 * u1 * scale, s2 + u2 * u2 * scale, s3 + u3 * u3 * scale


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
