"""Parameters laid out with all the classes of one column side by side in memory.

A row's entry then meets one run of parameters, which fills whole vectors, where a class at a time would gather them
singly. Such a *table* is [1 + column, class], with the intercepts first and each line padded to whole sets of lanes.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from polyak.engine.jit import inline
from polyak.engine.lanes import LANES, load, spread, store
from polyak.engine.rows.access import entry, span
from polyak.engine.rows.sparse import Sparse

# With fewer classes the padding outweighs them, and with fewer entries transposing the parameters costs too much.
_FEWEST_OUTPUTS, _FEWEST_ENTRIES_A_COLUMN = 4, 3


def class_lines(count: int, classes: int) -> np.ndarray:
    """Return zeros for [line, class], padded and aligned so that no set of lanes straddles two cache lines."""
    width = -(-classes // LANES) * LANES
    memory = np.zeros(count * width + LANES)
    first = -memory.ctypes.data // memory.itemsize % LANES
    return memory[first : first + count * width].reshape(count, width)


class Interleaved(NamedTuple):
    """Sparse rows that bring the parameters of a pass as a table, and sum its gradient in another."""

    sparse: Sparse
    table: np.ndarray
    sums: np.ndarray
    classes: np.ndarray  # scratch space for one row's margins or slopes

    @staticmethod
    def suits(rows: Any, outputs: int) -> bool:
        is_sparse = isinstance(rows, Sparse)
        return is_sparse and outputs >= _FEWEST_OUTPUTS and rows.stored >= _FEWEST_ENTRIES_A_COLUMN * rows.width

    @classmethod
    def of(cls, sparse: Sparse, theta: np.ndarray, with_gradient: bool) -> "Interleaved":
        outputs, size = theta.shape
        table = class_lines(size, outputs)
        table[1:, :outputs] = theta.T[1:]  # the pass adds the intercepts itself
        return cls(sparse, table, class_lines(size * with_gradient, outputs), class_lines(1, outputs)[0])

    def span(self, i: Any) -> tuple[Any, Any]:
        return span(self.sparse, i)

    def entry(self, i: Any, k: Any) -> tuple[Any, Any]:
        return entry(self.sparse, i, k)

    def all_products(self, first: int, count: int, theta: np.ndarray, outputs: int, out: np.ndarray) -> None:
        for t in range(count):
            class_margins(self.sparse, first + t, self.table, self.classes)
            for c in range(outputs):
                out[c, t] = self.classes[c]

    def accumulate_all(self, first: int, count: int, factors: np.ndarray, out: np.ndarray) -> None:
        for t in range(count):
            for c in range(len(out)):
                self.classes[c] = factors[c, t]
            start, stop = span(self, first + t)
            for k in range(start, stop):
                j, x = entry(self, first + t, k)
                add_to_line(self.sums, j + uint64(1), x, self.classes)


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
