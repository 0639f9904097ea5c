"""The slope of the loss along every column, given its slope on each row: what a wide lasso asks at each penalty.

On dense rows that takes as long as memory takes to deliver them. So a path that keeps asking gets a copy with sixteen
bits for each value, and with each answer a bound on its error. A column that is left in doubt joins the working set.
"""

from functools import partial

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.rows import Dense, Rows, accumulate, frozen
from polyak.engine.threads import in_parallel, thread_count
from polyak.objective.design import Design
from polyak.objective.rows import DesignRows

_EXACT_READS = 4  # that cost about as much as making the copy
_FEWEST_VALUES = 1_000_000  # under which the rows stay in the processor's cache anyway
_MOST_ROWS = 10_000  # the bound grows with their root, and here reaches a sixth of the slope of a column of noise
_RANGE = 1e20  # of a column's length, within which float32 neither overflows nor loses digits
_BAND = 4  # rows that share each load and store of the sums


class Pricing:
    def __init__(self, design: Design) -> None:
        self.design, self.reads = design, 0
        self.coarse: _CoarseRows | None = None

    def __call__(self, row_slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray | float]:
        """Return the slopes as [1, parameter], and the most by which each may be wrong."""
        design, self.reads = self.design, self.reads + 1
        if self.reads == _EXACT_READS and design.stored > _FEWEST_VALUES and design.size <= _MOST_ROWS:
            self.coarse = _CoarseRows.of(design)
        if self.coarse is None:
            return design.reduce(partial(_slopes, row_slopes, design.visit(0).block.first)), 0.0
        design.visit()
        return self.coarse.slopes(row_slopes)


def _slopes(row_slopes: np.ndarray, origin: int, rows: DesignRows) -> np.ndarray:
    own, sums = (
        frozen(row_slopes[rows.block.first - origin :][: rows.size]),
        np.zeros((1, rows.block.rows.shape[1] + 1)),
    )
    sums[0, 0] = own.sum()
    _add_rows(rows.block.rows, own, sums[0, 1:])
    return rows.centring.centred_gradient(sums)


class _CoarseRows:
    """The rows (1, x − centre) in bfloat16, which is the upper half of a float32, with a piece for each thread."""

    def __init__(self, matrix: np.ndarray, centre: np.ndarray) -> None:
        size, width = matrix.shape
        length = -(-size // (_BAND * thread_count())) * _BAND
        self.halves = np.zeros((thread_count(), length, width + 1), np.uint16)
        squares = np.zeros((len(self.halves), 2, width + 1))

        def fill(piece: int) -> None:
            _round_rows(matrix[piece * length : (piece + 1) * length], centre, self.halves[piece], squares[piece])

        list(in_parallel(fill, range(len(self.halves))))
        self.lengths, lost = np.sqrt(squares.sum(axis=0))
        # By Cauchy and Schwarz, for row slopes of length 1: what rounding the values, and then the sums, can lose.
        self.errors = lost + (size + _BAND) * np.finfo(np.float32).eps * (self.lengths + lost)

    @classmethod
    def of(cls, design: Design) -> "_CoarseRows | None":
        if not isinstance(rows := design.visit().block.rows, Dense):
            return None
        coarse = cls(rows.matrix, design.centring.centre)
        lengths = coarse.lengths[coarse.lengths != 0]
        return coarse if ((lengths > 1 / _RANGE) & (lengths < _RANGE)).all() else None

    def slopes(self, row_slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        (pieces, length, width), scale = self.halves.shape, np.linalg.norm(row_slopes) or np.float64(1)
        factors, sums = np.zeros((pieces, length), np.float32), np.zeros((pieces, width), np.float32)
        factors.flat[: len(row_slopes)] = row_slopes / scale
        list(in_parallel(lambda k: _add_coarse_rows(self.halves[k], factors[k], sums[k]), range(pieces)))
        return scale * sums.sum(axis=0, keepdims=True), scale * self.errors


@kernel
def _add_rows(rows: Rows, factors: np.ndarray, out: np.ndarray) -> None:
    for first in range(0, len(factors), _BAND):
        accumulate(rows, first, min(_BAND, len(factors) - first), factors[first:], out)


@kernel
def _round_rows(matrix: np.ndarray, centre: np.ndarray, halves: np.ndarray, squares: np.ndarray) -> None:
    """Also sum the squares of each column's values, and of what rounding takes from them."""
    whole, lost = squares[0, 1:], squares[1, 1:]
    for i in range(len(matrix)):
        row, out = matrix[i], halves[i, 1:]
        halves[i, 0] = _narrowed(1.0)
        squares[0, 0] += 1
        for j in range(len(row)):
            value = row[j] - centre[j]
            out[j] = half = _narrowed(value)
            whole[j] += value**2
            lost[j] += (value - _widened(half)) ** 2


@kernel
def _add_coarse_rows(halves: np.ndarray, factors: np.ndarray, out: np.ndarray) -> None:
    for i in range(0, len(halves), _BAND):
        a, b, c, d = factors[i], factors[i + 1], factors[i + 2], factors[i + 3]
        p, q, r, s = halves[i], halves[i + 1], halves[i + 2], halves[i + 3]
        for j in range(len(out)):
            out[j] += a * _widened(p[j]) + b * _widened(q[j]) + c * _widened(r[j]) + d * _widened(s[j])


@inline
def _narrowed(value: float) -> np.uint16:
    return np.uint16((np.float32(value).view(np.uint32) + np.uint32(0x8000)) >> np.uint32(16))


@inline
def _widened(half: np.uint16) -> np.float32:
    return np.uint32(np.uint32(half) << np.uint32(16)).view(np.float32)
