"""For any number of columns: the diagonal filter of `engine.filter`, at a cost of a row's non-zeros."""

import inspect
from dataclasses import dataclass
from typing import Any

import numpy as np

from polyak.engine.filter import MEAN, VARIANCE, filter_rows
from polyak.engine.jit import inline, kernel
from polyak.engine.loss import Loss, outputs
from polyak.engine.rows import Dense, Rows, Sparse, add, entry, frozen, span
from polyak.io.block import Block
from polyak.solvers.stream.narrow import StagedNewton
from polyak.solvers.stream.solver import LOSS, WEIGHT, Solver, padded, typical_size
from polyak.solvers.stream.tiles import DIAGONAL

_HEAD = 256  # first rows, whose targets set the scale of a loss that needs one
_PRIOR = 1.5  # over √(entries in a row): the prior variance of a column's effect on the margin, at its largest value
_MOST_DENSE = 1 << 20  # values made dense at a time

_filter_rows = inline(inspect.unwrap(filter_rows))


@dataclass(kw_only=True, eq=False)
class DiagonalFilter(Solver):
    """A column's prior comes from the largest value that it has shown, so neither units nor late columns matter."""

    beliefs: np.ndarray  # [output, parameter, MEAN or VARIANCE]
    extents: np.ndarray  # the largest (x − shift)² of each column
    sums: np.ndarray  # Σ x, for centring
    head: np.ndarray  # target less offset, of the first rows
    centring: int = 0  # how many leading columns are stored in every row, and so can be centred
    unit: float = 1.0  # of the prior variances: the scale of a quantile's residuals over that of the weights
    penalised: float = 0.0  # the weight of the rows whose share of the ridge has been applied

    name = "SGD with a step for each column"

    def __post_init__(self) -> None:
        self._tile = np.empty((5, len(self.free), 1))

    @classmethod
    def new(cls, loss: Loss, l2: float, free: np.ndarray, centring: int) -> "DiagonalFilter":
        arrays = {"extents": np.zeros(free.shape[1] - 1), "sums": np.zeros(free.shape[1] - 1), "head": np.zeros(_HEAD)}
        fields: dict[str, Any] = cls.first_fields(loss, l2, free) | arrays
        return cls(**fields, beliefs=np.zeros((*free.shape, 2)), centring=centring if free[:, 0].any() else 0)

    @classmethod
    def after(cls, narrow: StagedNewton, centring: int) -> "DiagonalFilter":
        """Take over from a solver that new levels have outgrown."""
        solver = cls.new(narrow.loss, narrow.l2, narrow.free, centring)
        solver.rows, solver.stage_end, solver.totals = narrow.rows, narrow.rows + 1, narrow.weight_and_loss
        solver.shift[: solver.centring] = narrow.shift[: solver.centring]
        solver.sums, solver.penalised = solver.shift * narrow.rows, float(solver.totals[WEIGHT])
        solver.unit = narrow.noise * narrow.rows / solver.penalised
        solver.extents = (narrow.spreads[1, 1:] / np.maximum(narrow.spreads[0, 1:], 1e-300)) ** 2
        solver.head, diagonal = solver.head[:0], narrow.vectors[DIAGONAL]
        solver.beliefs[..., MEAN] = narrow.theta
        solver.beliefs[:, 0, MEAN] += narrow.theta[:, 1:] @ solver.shift
        np.divide(narrow.free, diagonal, out=solver.beliefs[..., VARIANCE], where=diagonal > 0)
        return solver

    def shapes(self, count: int, size: int) -> dict[str, tuple[int, ...]]:
        return {"beliefs": (count, size, 2), "extents": (size - 1,), "sums": (size - 1,), "head": (len(self.head),)}

    def check(self) -> None:
        super().check()
        if not 0 <= self.centring <= self.width:
            raise ValueError("the solver centres columns that it does not have")

    @property
    def centred(self) -> np.ndarray:
        return self.beliefs[..., MEAN]

    def margins(self, block: Block) -> np.ndarray:
        """Without the copy of every coefficient that `theta` makes."""
        out = np.empty((block.size, len(self.free)))
        _margins(block.rows, self.beliefs, out)
        if self.centring:
            out -= self.beliefs[:, 1 : self.centring + 1, MEAN] @ self.shift[: self.centring]
        return out

    def begin(self, block: Block) -> None:
        self.unit = 1 / float(block.full_weights()[0])
        self.beliefs[:, 0, VARIANCE] = self.free[:, 0] * self.unit
        self.beliefs[:, 0, MEAN] = self._first_intercept(block)
        self.shift[: self.centring] = _as_dense(block.rows.between(0, 1)).matrix[0, : self.centring]

    def absorb(self, block: Block) -> None:
        if self.rows < len(self.head):
            residuals = (block.y - block.offsets if len(block.offsets) else block.y)[: _HEAD - self.rows]
            self.head[self.rows : self.rows + len(residuals)] = residuals
        if isinstance(block.rows, Sparse) and self.centring == self.width:  # the stream began dense
            step = max(1, _MOST_DENSE // max(1, self.width))
            for start in range(0, block.size, step):
                part = block.between(start, start + step)
                self._filter(part._replace(rows=_as_dense(part.rows)))
        else:
            self._filter(block)

    def end_stage(self) -> int:
        means, variances, count = self.beliefs[:, 1:, MEAN], self.beliefs[:, 1:, VARIANCE], self.centring
        if count:
            change = self.sums[:count] / self.rows - self.shift[:count]
            change *= self.extents[:count] > 0  # rounding must not make a constant column vary
            self.shift[:count] += change
            self.beliefs[:, 0, MEAN] += means[:, :count] @ change
        if self.rows <= len(self.head):
            self._rescale(self.head[: self.rows])
        if self.l2:
            shrink = 1 / (1 + self.l2 * (self.totals[WEIGHT] - self.penalised) * variances)
            means *= shrink
            variances *= shrink
            self.penalised = float(self.totals[WEIGHT])
        return 1 + self.rows // (32 if self.l2 else 4)

    def widen(self, count: int) -> None:
        super().widen(count)
        self.beliefs = padded(self.beliefs, count, 1)
        self.extents, self.sums = (padded(array, count, 0) for array in (self.extents, self.sums))

    def _rescale(self, targets: np.ndarray) -> None:
        residuals = targets - np.median(targets)
        self._set_delta(residuals)
        unit = self.rows / float(self.totals[WEIGHT])
        unit *= typical_size(residuals) if self.loss.kinked and not self.loss.classifies else 1.0
        self.beliefs[..., VARIANCE] *= unit / self.unit
        self.unit = unit

    def _filter(self, block: Block) -> None:
        shift, ridge = self.shift if self.centring else self.shift[:0], self.l2 * self.penalised
        _learn_rows(
            *block[:4], self.loss.part, np.arange(block.size), shift, self.beliefs, self._tile,
            self.free, self.extents, self.sums, _PRIOR * self.unit, ridge, self.totals,
        )  # fmt: skip


def _as_dense(rows: Rows) -> Dense:
    if isinstance(rows, Dense):
        return rows
    assert isinstance(rows, Sparse)
    matrix, stored = np.zeros(rows.shape), slice(rows.starts[0], rows.starts[-1])
    matrix[np.arange(len(matrix)).repeat(np.diff(rows.starts).astype(np.intp)), rows.columns[stored]] = rows.values[
        stored
    ]
    return Dense(frozen(matrix))


@kernel
def _learn_rows(
    rows: Rows,
    y: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    loss: Any,
    order: np.ndarray,
    shift: np.ndarray,
    beliefs: np.ndarray,
    tile: np.ndarray,
    free: np.ndarray,
    extents: np.ndarray,
    sums: np.ndarray,
    prior: float,
    ridge: float,
    totals: np.ndarray,
) -> None:
    """Before each row is filtered, tighten the prior of every column in which it sets a record."""
    for i in range(len(order)):
        start, stop = span(rows, i)
        strength = np.sqrt(stop - start) / prior
        for position in range(start, stop):
            j, x = entry(rows, i, position)
            square = (x - shift[j]) ** 2 if len(shift) else x * x
            if square > extents[j]:
                added, extents[j] = strength * (square - extents[j]), square
                for k in range(outputs(loss)):
                    belief = beliefs[k, 1:][j]
                    if belief[VARIANCE]:
                        shrink = 1 / (1 + added * belief[VARIANCE])
                        belief[MEAN] *= shrink
                        belief[VARIANCE] *= shrink
                    elif free[k, 1:][j]:
                        belief[VARIANCE] = 1 / (added + ridge)
        if len(shift):
            add(rows, i, 1.0, sums)
        totals[WEIGHT] += weights[i] if len(weights) else 1.0
        totals[LOSS] += _filter_rows(rows, y, weights, offsets, loss, order[i : i + 1], shift, beliefs, tile)


@kernel
def _margins(rows: Rows, beliefs: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        start, stop = span(rows, i)
        for k in range(len(beliefs)):
            z, own = beliefs[k, 0, MEAN], beliefs[k, 1:]
            for position in range(start, stop):
                j, x = entry(rows, i, position)
                z += x * own[j, MEAN]
            out[i, k] = z
