"""Passes in which all the classes of one column lie side by side in memory.

A row's entry then meets one run of parameters, which fills whole vectors, where a class at a time would gather them
singly. Such a *table* is [1 + column, class], with the intercepts first and each line padded to whole sets of lanes.
"""

from typing import Any

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline, kernel
from polyak.engine.lanes import LANES, load, spread, store
from polyak.engine.machine import exp, log
from polyak.engine.rows import Dense, Rows, entry, span
from polyak.engine.sweep import RowCurvatures, damped_curvature

_NO_CHANCE = -1e9  # the margin of a class that is only padding
LEAST_LOG = -200.0  # of a probability, so that its products stay clear of subnormal numbers, which are slow
# With fewer classes the padding outweighs them, and with fewer entries transposing the parameters costs too much.
_FEWEST_CLASSES, _FEWEST_ENTRIES_A_COLUMN = 4, 3
_FEWEST_DENSE_CLASSES, _WIDEST_DENSE = 16, 32  # other dense rows fill the vectors better by themselves


def suits_table(rows: Rows, classes: int) -> bool:
    if isinstance(rows, Dense):
        return classes >= _FEWEST_DENSE_CLASSES and rows.shape[1] <= _WIDEST_DENSE
    return classes >= _FEWEST_CLASSES and rows.stored >= _FEWEST_ENTRIES_A_COLUMN * rows.shape[1]


def class_lines(count: int, classes: int) -> np.ndarray:
    """Return zeros for [line, class], padded and aligned so that no set of lanes straddles two cache lines."""
    width = -(-classes // LANES) * LANES
    memory = np.zeros(count * width + LANES)
    first = -memory.ctypes.data // memory.itemsize % LANES
    return memory[first : first + count * width].reshape(count, width)


def class_table(theta: np.ndarray, lines: int) -> np.ndarray:
    """Lay out softmax's theta[class, 1 + column], and zeros for any further columns."""
    table = class_lines(lines, len(theta))
    table[0] = _NO_CHANCE
    table[: theta.shape[1], : len(theta)] = theta.T
    return table


def sweep_classes(
    rows: Rows, y: np.ndarray, weights: np.ndarray, theta: np.ndarray, gradient: np.ndarray, found: RowCurvatures
) -> tuple[float, float, float]:
    """Do what `sweep` does for softmax, but for the rows' sizes."""
    classes, size = theta.shape
    table, sums, scratch = class_table(theta, size), class_lines(gradient.shape[1], classes), class_lines(2, classes)
    total = _sweep(rows, y, weights, table, sums, found.curvatures, found.damping, scratch)
    gradient += sums.T[: len(gradient)]
    return total, 0.0, 0.0


def class_moments(rows: Rows, picks: np.ndarray, factors: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Return Σ factor·(x − shift) and Σ factor·(x − shift)² for factors[class, pick], as [class, 2, column]."""
    classes, width = len(factors), rows.shape[1]
    sums = class_lines(2 * width, classes)
    _add_moments(rows, picks, factors, shift, sums, class_lines(1, classes)[0])
    return sums.reshape(width, 2, sums.shape[1]).T[:classes]


def class_grams(rows: Rows, picks: np.ndarray, factors: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """`gram` for each line of factors[line, row], of either sign, as [line, 1 + column, 1 + column]."""
    count, size = len(factors), rows.shape[1] + 1
    sums = class_lines(size * size, count)
    _add_outer_products(rows, picks, factors, shift, sums, class_lines(1, count)[0])
    halves = sums.reshape(size, size, -1)[..., :count]
    grams = halves + halves.swapaxes(0, 1)
    grams[range(size), range(size)] /= 2
    return np.asarray(grams.transpose(2, 0, 1))


@kernel
def _sweep(
    rows: Rows,
    y: np.ndarray,
    weights: np.ndarray,
    table: np.ndarray,
    sums: np.ndarray,
    curvatures: np.ndarray,
    damping: float,
    scratch: np.ndarray,
) -> float:
    z, chances, total = scratch[0], scratch[1], 0.0
    for i in range(len(y)):
        weight, label = weights[i] if len(weights) else 1.0, int(y[i])
        class_margins(rows, i, table, z)
        height = softmax(z, chances) - z[label]
        total += weight * height
        for c in range(len(curvatures)):
            p = chances[c]
            curvatures[c, i] = weight * damped_curvature(height, p - (c == label), p * (1 - p), damping)
        if len(sums):
            chances[label] -= 1
            add_to_line(sums, 0, weight, chances)
            start, stop = span(rows, i)
            for k in range(start, stop):
                j, x = entry(rows, i, k)
                add_to_line(sums, j + uint64(1), weight * x, chances)
    return total


@kernel
def _add_moments(
    rows: Rows, picks: np.ndarray, factors: np.ndarray, shift: np.ndarray, sums: np.ndarray, own: np.ndarray
) -> None:
    for t in range(len(picks)):
        _copy_factors(factors, t, own)
        start, stop = span(rows, picks[t])
        for k in range(start, stop):
            j, x = entry(rows, picks[t], k)
            x -= shift[j]
            add_to_line(sums, 2 * np.int64(j), x, own)
            add_to_line(sums, 2 * np.int64(j) + 1, x * x, own)


@kernel
def _add_outer_products(
    rows: Rows, picks: np.ndarray, factors: np.ndarray, shift: np.ndarray, sums: np.ndarray, own: np.ndarray
) -> None:
    """Each pair of a row's entries is added once, on either side of the diagonal."""
    for t in range(len(picks)):
        _copy_factors(factors, t, own)
        add_to_line(sums, 0, 1.0, own)
        start, stop = span(rows, picks[t])
        for a in range(start, stop):
            j, x = entry(rows, picks[t], a)
            x, first = x - shift[j], (np.int64(j) + 1) * (len(shift) + 1)
            add_to_line(sums, first, x, own)
            for b in range(a, stop):
                other, value = entry(rows, picks[t], b)
                add_to_line(sums, first + 1 + np.int64(other), x * (value - shift[other]), own)


@inline
def _copy_factors(factors: np.ndarray, t: int, line: np.ndarray) -> None:
    for c in range(len(factors)):
        line[c] = factors[c, t]


@inline
def softmax(z: np.ndarray, chances: np.ndarray) -> float:
    """Lower the margins until the largest is 0, fill in their probabilities, and return ln Σ exp(z)."""
    top, total = z[0], 0.0
    for c in range(len(z)):
        top = max(top, z[c])
    for c in range(len(z)):
        z[c] -= top
        chances[c] = exp(LEAST_LOG if z[c] < LEAST_LOG else z[c])
        total += chances[c]
    scale = 1 / total
    for c in range(len(z)):
        chances[c] *= scale
    return log(total) + 0 * total  # keeps NaN


@inline
def class_margins(rows: Any, i: Any, table: np.ndarray, z: np.ndarray) -> None:
    """z = (1, xᵢ)·table. Four entries at a time share each load and store of z."""
    (k, stop), width = span(rows, i), len(z)
    for c in range(0, width, LANES):
        store(z, c, LANES, load(table, c, LANES))
    while k + uint64(4) <= stop:
        a, b = _line(rows, i, k, width), _line(rows, i, k + uint64(1), width)
        d, e = _line(rows, i, k + uint64(2), width), _line(rows, i, k + uint64(3), width)
        for c in range(0, width, LANES):
            products = (_times(table, a, c) + _times(table, b, c)) + (_times(table, d, c) + _times(table, e, c))
            store(z, c, LANES, load(z, c, LANES) + products)
        k += uint64(4)
    for last in range(k, stop):
        a = _line(rows, i, last, width)
        for c in range(0, width, LANES):
            store(z, c, LANES, load(z, c, LANES) + _times(table, a, c))


@inline
def add_to_line(table: np.ndarray, line: Any, factor: float, classes: np.ndarray) -> None:
    """table[line] += factor·classes."""
    start = np.int64(line) * len(classes)
    for c in range(0, len(classes), LANES):
        store(table, start + c, LANES, load(table, start + c, LANES) + spread(factor) * load(classes, c, LANES))


@inline
def _line(rows: Any, i: Any, k: Any, width: int) -> tuple[Any, Any]:
    """Return where an entry's line starts in a table, and the entry's value in every lane."""
    j, x = entry(rows, i, k)
    return (np.int64(j) + 1) * width, spread(x)


@inline
def _times(table: np.ndarray, line: tuple[Any, Any], c: int) -> Any:
    return line[1] * load(table, line[0] + c, LANES)
