"""Approximate Hessians that can be inverted. `solve` maps a gradient to the step that would cancel it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from polyak.objective.centring import Centring
from polyak.objective.cholesky import Cholesky
from polyak.objective.problem import Problem

_ROUNDING = 1e-12  # the share of a sum over rows that may be rounding
_CONFINEMENT = 1e-2  # the share of an l1 term's own curvature that keeps a flat coordinate from being flung away
_STIFF = 30  # curvature over ridge, at which a column's slow directions could pass for converged
_ALIKE = 10  # the spread of that ratio, within which one step in proportion to 1/l2 suits all columns
_NO_CENTRING = Centring(np.zeros(1))


class Metric(Protocol):
    centring: Centring  # further to the design's, at the means under which coefficients and intercept are uncoupled

    def solve(self, gradient: np.ndarray) -> np.ndarray: ...

    def solve_centred(self, gradient: np.ndarray) -> np.ndarray:
        """Do the same within that centring."""


def add_penalty(problem: Problem, matrix: np.ndarray) -> None:
    """Turn the loss's Hessian, for one output or all, into the objective's."""
    if not (diagonal := matrix.diagonal()).all():
        matrix.flat[:: len(matrix) + 1] += _constant_floor(problem, diagonal.reshape(-1, problem.free.shape[1])).ravel()
    problem.penalty.add_curvature(matrix)


def _constant_floor(problem: Problem, diagonal: np.ndarray) -> np.ndarray:
    """A constant column has no curvature but a gradient of rounding error, which a faint ridge would magnify."""
    sizes = np.r_[0, problem.design.centring.centre**2][: diagonal.shape[1]]  # it may leave out wide categories
    return (diagonal == 0) * ~problem.penalty.exempt * _ROUNDING * diagonal[:, :1] * sizes


class MatrixMetric:
    """One block over all parameters, or one for each output. It empties `blocks`, to hold few matrices at once."""

    def __init__(self, problem: Problem, blocks: list[np.ndarray]) -> None:
        self.symmetric, (count, size) = problem.symmetric, problem.free.shape
        self.centring, self.factors = _NO_CENTRING, []
        self.free = problem.free
        # Holding softmax's first class leaves the others free to move together, against its curvature alone.
        self.moves_together = len(blocks) > 1 and problem.penalty.is_none and not problem.free[0].any()
        masks = [problem.movable, *problem.free[1:]] if self.moves_together else problem.free.reshape(len(blocks), -1)
        for free in masks:
            add_penalty(problem, block := blocks.pop(0))
            if self.symmetric and len(block) > size:
                # No gradient ever points along the direction common to all classes, so any curvature there will do.
                pairs = block.reshape(count, size, count, size)
                pairs += np.einsum("kikj->ij", pairs)[:, None] / count**2
            self.factors.append(Cholesky(block, free))

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        if self.moves_together:
            step = self.solve_centred(np.vstack([-gradient[1:].sum(axis=0), gradient[1:]]))
            return (step - step[0]) * self.free
        step = self.solve_centred(gradient)
        return step - step.mean(axis=0) if self.symmetric else step

    def solve_centred(self, gradient: np.ndarray) -> np.ndarray:
        if len(self.factors) == 1:
            return self.factors[0].solve(gradient.ravel()).reshape(gradient.shape)
        parts = zip(self.factors, gradient.reshape(len(self.factors), -1), strict=True)
        return np.concatenate([factor.solve(part) for factor, part in parts]).reshape(gradient.shape)


class DiagonalMetric:
    """The diagonal of the Hessian after centring, plus the directions in which only the ridge curves.

    Raising every level of a category and lowering the intercept alike changes no margin. A diagonal alone would
    take such a direction for a steep one, and crawl along it.
    """

    def __init__(self, problem: Problem, moments: np.ndarray, fields: Sequence[slice], objective: float) -> None:
        self.problem, design, penalty = problem, problem.design, problem.penalty
        sums, squares = moments[:, 0], moments[:, 1]
        total = np.maximum(sums[:, :1], 1e-300)
        self.centring = Centring(sums[:, 1:] / total * problem.free[:, :1])
        diagonal = squares + penalty.diagonal + (0 if squares.all() else _constant_floor(problem, squares))
        diagonal[:, 1:] -= (1 - _ROUNDING) * self.centring.centre * sums[:, 1:]
        if penalty.has_l1:
            diagonal += _CONFINEMENT * penalty.confinement(objective)
        self.inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=problem.free & (diagonal > 0))
        # With more columns than rows, many directions change no margin and have only the ridge's curvature. Where that
        # is far under the diagonal, progress along them is slow enough to pass for convergence.
        l2, self.hides_valleys = penalty.l2[1:], False
        if design.size < design.width and penalty.is_ridge:
            used = (diagonal[:, 1:] / l2)[:, squares[0, 1:] > 0]
            self.hides_valleys = design.size < 1.2 * int((used[0] > _STIFF).sum())
            if self.hides_valleys and np.quantile(used, 0.98) < _ALIKE * np.median(used):
                # Steps in proportion to 1/l2 never enter those directions.
                self.inverse[:, 1:] = problem.free[:, 1:] / np.maximum(diagonal[:, 1:] / _ALIKE, l2 * np.median(used))
        # The parameters fall into runs, and `flat` is the inverse curvature of each run that is a category.
        edges = np.unique([0, sums.shape[1], *(end for columns in fields for end in (columns.start, columns.stop))])
        self.runs, self.lengths = edges[:-1], np.diff(edges)
        ridges = np.add.reduceat(penalty.diagonal, self.runs)
        is_flat = np.isin(self.runs, [columns.start for columns in fields]) & (ridges > _ROUNDING * total.max())
        self.flat = np.divide(1, ridges, out=np.zeros(len(ridges)), where=is_flat)
        # An output, some of its parameters, directions among them, and the factor less 1 on the step along each.
        self.corrections: list[tuple[int, np.ndarray | slice, np.ndarray, np.ndarray]] = []

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        centred = self.centring.centred_gradient(gradient)
        step = centred * self.inverse
        for k, columns, axes, gains in self.corrections:
            step[k, columns] += (axes @ centred[k, columns] * gains) @ axes
        step = self.centring.uncentred(step)
        if self.flat.any():
            along = (np.add.reduceat(gradient, self.runs, axis=1) - gradient[:, :1]) * self.flat
            step += along.repeat(self.lengths, axis=1)
            step[:, 0] -= along.sum(axis=1)
        return step - step.mean(axis=0) if self.problem.symmetric else step

    def solve_centred(self, gradient: np.ndarray) -> np.ndarray:
        return gradient * self.inverse

    def ridge_gap(self, gradient: np.ndarray) -> float:
        """The gap if the ridge were all the curvature there is, which it cannot exceed."""
        centred = self.centring.centred_gradient(gradient)[:, 1:]
        return float(np.vdot(centred, centred / self.problem.penalty.l2[1:])) / 2
