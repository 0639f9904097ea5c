"""Sparse rows for a pass in which all the classes of one column lie side by side in memory.

A row's entry then meets one run of parameters, which vectorises, where a class at a time would gather them singly.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import uint64

from polyak.engine.rows.access import entry, span
from polyak.engine.rows.sparse import Sparse

# With fewer classes the runs are too short to gain, and with fewer entries transposing the parameters costs too much.
_FEWEST_OUTPUTS, _FEWEST_ENTRIES_A_COLUMN = 8, 3


class Interleaved(NamedTuple):
    """The parameters and the gradient that go with it must be in Fortran order."""

    sparse: Sparse
    classes: np.ndarray  # scratch space for one row's margins or slopes

    @staticmethod
    def suits(rows: Any, outputs: int) -> bool:
        is_sparse = isinstance(rows, Sparse)
        return is_sparse and outputs >= _FEWEST_OUTPUTS and rows.stored >= _FEWEST_ENTRIES_A_COLUMN * rows.width

    def span(self, i: Any) -> tuple[Any, Any]:
        return span(self.sparse, i)

    def entry(self, i: Any, k: Any) -> tuple[Any, Any]:
        return entry(self.sparse, i, k)

    def all_products(self, first: int, count: int, theta: np.ndarray, outputs: int, out: np.ndarray) -> None:
        z = self.classes
        for t in range(count):
            z[:] = 0.0
            start, stop = span(self, first + t)
            for k in range(start, stop):
                j, x = entry(self, first + t, k)
                w = theta[:, j + uint64(1)]
                for c in range(len(z)):
                    z[c] += x * w[c]
            for c in range(len(z)):
                out[c, t] = z[c]

    def accumulate_all(self, first: int, count: int, factors: np.ndarray, out: np.ndarray) -> None:
        slopes = self.classes
        for t in range(count):
            for c in range(len(slopes)):
                slopes[c] = factors[c, t]
            start, stop = span(self, first + t)
            for k in range(start, stop):
                j, x = entry(self, first + t, k)
                sums = out[:, j + uint64(1)]
                for c in range(len(slopes)):
                    sums[c] += x * slopes[c]
