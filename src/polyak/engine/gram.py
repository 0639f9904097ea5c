"""Weighted sums over chosen rows: the Gram matrix Σ v·uuᵀ of u = (1, x − shift), or just its border and diagonal.

`shift` applies to stored values only, so it must be zero for any column that some row leaves out. Centring before
multiplying is what keeps a column such as a timestamp from cancelling away.
"""

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline, kernel
from polyak.engine.machine import uniform
from polyak.engine.rows import Dense, Rows, dot, entry, fetch, frozen, span

_AHEAD = 6  # rows between a prefetch and its use


def gram(rows: Rows, picks: np.ndarray, weights: np.ndarray, shift: np.ndarray, single: bool = False) -> np.ndarray:
    """The matrix, for weights that are not negative. `single` allows float32 products, which are twice as fast."""
    size = rows.shape[1] + 1
    picks, weights, total = frozen(picks, np.int64), frozen(weights, np.float64), np.zeros((size, size))
    if not multiplies_densely(rows):
        _add_outer_products(rows, picks, weights, shift if np.count_nonzero(shift) else shift[:0], total)
        total += total.T
        total.flat[:: size + 1] /= 2
        return total
    length = min(max(256, 2 * size, 32_768 // size), max(1, len(picks)))
    tile = np.empty((length, size), np.float32 if single else np.float64)
    with np.errstate(over="ignore", invalid="ignore"):  # callers check the sum
        for start in range(0, len(picks), length):
            part = tile[: len(picks) - start]
            expand(rows, picks[start : start + length], weights[start : start + length], shift, part)
            total += part.T @ part
    return total


def multiplies_densely(rows: Rows) -> bool:
    """BLAS is some 40 times faster per product than a scatter, so it wins unless most values are zero."""
    size, width = rows.shape
    return isinstance(rows, Dense) or rows.stored > size * (4 + width / 6)


@kernel
def expand(rows: Rows, picks: np.ndarray, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    """out[t] = √weights[t] · (1, x − shift) for row picks[t]."""
    for t in range(len(picks)):
        i = _pick(rows, picks, t)
        root, row = np.sqrt(weights[t]), out[t, 1:]
        out[t, 0] = root
        start, stop = span(rows, i)
        if stop - start < len(row):
            for j in range(len(row)):
                row[j] = 0
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            row[j] = root * (x - shift[j])


@kernel
def _add_outer_products(rows: Rows, picks: np.ndarray, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    """Each pair of a row's entries is added once, on either side of the diagonal. An empty shift is zero."""
    for t in range(len(picks)):
        i = _pick(rows, picks, t)
        out[0, 0] += weights[t]
        start, stop = span(rows, i)
        for a in range(start, stop):
            j, x = entry(rows, i, a)
            factor, line = weights[t] * (x - shift[j] if len(shift) else x), out[j + uint64(1)]
            line[0] += factor
            for b in range(a, stop):
                other, value = entry(rows, i, b)
                line[other + uint64(1)] += factor * (value - shift[other] if len(shift) else value)


@kernel
def add_moments(rows: Rows, picks: np.ndarray, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    """out[0, j] += Σ v·(xⱼ − shiftⱼ) and out[1, j] += Σ v·(xⱼ − shiftⱼ)². An empty shift is zero."""
    sums, squares = out[0], out[1]
    for t in range(len(picks)):
        i, weight = _pick(rows, picks, t), weights[t]
        start, stop = span(rows, i)
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            if len(shift):
                x -= shift[j]
            sums[j] += weight * x
            squares[j] += weight * x * x


@kernel
def add_extents(rows: Rows, size: int, shift: np.ndarray, counts: np.ndarray, largest: np.ndarray) -> None:
    """For each column, count its stored values and find their largest magnitude once shifted."""
    for i in range(size):
        start, stop = span(rows, i)
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            counts[j] += 1
            magnitude = abs(x - shift[j])
            largest[j] = magnitude if magnitude > largest[j] else largest[j]


@kernel
def picked_margins(rows: Rows, picks: np.ndarray, theta: np.ndarray, out: np.ndarray) -> None:
    """out[output, t] = x·w + b for row picks[t]."""
    for t in range(len(picks)):
        i = _pick(rows, picks, t)
        for k in range(len(theta)):
            out[k, t] = theta[k, 0] + dot(rows, i, theta[k, 1:])


@kernel
def draw(chances: np.ndarray, key: int, picks: np.ndarray) -> int:
    """Keep each position with its own chance. Returns how many were written to `picks`."""
    kept = 0
    for i in range(len(chances)):
        picks[kept] = i
        kept += uniform(key + i) < chances[i]
    return kept


@inline
def _pick(rows: Rows, picks: np.ndarray, t: int) -> int:
    if t + _AHEAD < len(picks) and picks[t + _AHEAD] != picks[t] + _AHEAD:
        fetch(rows, picks[t + _AHEAD])
    return picks[t]
