"""A layout of the iterate for the commonest run: plain steps on one dense row at a time, with any diagonal ridge.

Each step waits for the last, so what counts is the delay from one margin to the next. Here the ridge, the gradient and
the average take one walk along the row, in whole aligned sets of lanes that the next margin can read without a stall.
"""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.iterates import SHARES, SUM, Step, W
from polyak.engine.lanes import LANES, load, spread, store
from polyak.engine.machine import CACHE_LINE
from polyak.engine.rows import Dense, dot


class SingleRowState(NamedTuple):
    """`vectors` and `scalars` are as in the other layouts, and are brought up to date by `flush`."""

    vectors: np.ndarray
    scalars: np.ndarray
    w: np.ndarray  # these three are padded with zeros, and leave out the intercept
    sums: np.ndarray
    l2: np.ndarray
    intercept: float  # 1 if there is one

    @classmethod
    def of(cls, vectors: np.ndarray, scalars: np.ndarray, l2: np.ndarray, intercept: bool) -> "SingleRowState":
        length = (len(l2) // LANES + 1) * LANES
        room = np.zeros(3 * length + LANES)
        w, sums, ridge = padded = room[-room.ctypes.data % CACHE_LINE // room.itemsize :][: 3 * length].reshape(3, -1)
        padded[:, : len(l2)] = vectors[W, 0, 1:], vectors[SUM, 0, 1:], l2
        return cls(vectors, scalars, w, sums, ridge, float(intercept))

    def margin(self, rule: Any, rows: Dense, i: int, k: int) -> float:
        return self.vectors[W, 0, 0] + dot(rows, i, self.w)

    def kick(self, rule: Any, step: Step, rows: Dense, i: int, k: int, g: float, h: float) -> None:
        width, v = rows.matrix.shape[1], self.vectors
        size, share, move = spread(step.size), spread(step.share), spread(step.size * g)
        for j in range(0, width, LANES):
            w, x = load(self.w, j, LANES), load(rows.matrix, i * width + j, min(width - j, LANES))
            store(self.sums, j, LANES, load(self.sums, j, LANES) + share * w)
            store(self.w, j, LANES, w - size * load(self.l2, j, LANES) * w - move * x)
        self.scalars[SHARES] += step.share
        v[SUM, 0, 0] += step.share * v[W, 0, 0]
        v[W, 0, 0] -= self.intercept * step.size * g

    def flush(self, rule: Any) -> None:
        for j in range(self.vectors.shape[2] - 1):
            self.vectors[W, 0, j + 1], self.vectors[SUM, 0, j + 1] = self.w[j], self.sums[j]
