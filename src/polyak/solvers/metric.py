"""Approximate Hessians that can be inverted. `solve` maps a gradient to the step that would cancel it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from polyak.objective.factor import Factor
from polyak.objective.problem import Problem


class Metric(Protocol):
    def solve(self, gradient: np.ndarray) -> np.ndarray: ...


class CentredMetric(Metric, Protocol):
    shift: np.ndarray  # the columns' centres

    def solve_shifted(self, gradient: np.ndarray) -> np.ndarray:
        """The same in the coordinates of (1, x − shift)."""


def shift_gradient(gradient: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """The gradient in the coordinates of (1, x − shift), whose intercept is b + shift·w."""
    shifted = gradient.copy()
    shifted[:, 1:] -= gradient[:, :1] * shift
    return shifted


def unshift_step(step: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Turn a step in those coordinates back, in place."""
    step[:, 0] -= np.vecdot(step[:, 1:], shift)
    return step


def _constant_floor(problem: Problem, diagonal: np.ndarray) -> np.ndarray:
    """A constant column has no curvature but a gradient of rounding error, which a faint ridge would magnify."""
    if diagonal.all():
        return np.zeros(1)
    return (diagonal == 0) * ~problem.penalty.exempt * 1e-12 * diagonal[:, :1] * np.r_[0, problem.shift**2]


def add_ridge(problem: Problem, block: np.ndarray) -> None:
    diagonal = block.diagonal().reshape(-1, problem.free.shape[1])
    block.flat[:: len(block) + 1] = (diagonal + problem.penalty.l2 + _constant_floor(problem, diagonal)).ravel()


class MatrixMetric:
    """One block over all parameters, or one for each output. It takes ownership of `blocks`."""

    def __init__(self, problem: Problem, blocks: np.ndarray) -> None:
        self.problem, self.shift = problem, problem.shift
        count, size = problem.free.shape
        for block in blocks:
            add_ridge(problem, block)
        if problem.symmetric and len(blocks) == 1:
            # No gradient ever points along the direction common to all classes, so any curvature there will do.
            pairs = blocks[0].reshape(count, size, count, size)
            pairs += np.einsum("kikj->ij", pairs)[:, None] / count**2
        self.factors = list(map(Factor, blocks, problem.free.reshape(len(blocks), -1)))

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        step = unshift_step(self.solve_shifted(shift_gradient(gradient, self.shift)), self.shift)
        return step - step.mean(axis=0) if self.problem.symmetric else step

    def solve_shifted(self, gradient: np.ndarray) -> np.ndarray:
        parts = zip(self.factors, gradient.reshape(len(self.factors), -1), strict=True)
        return np.concatenate([factor.solve(part) for factor, part in parts]).reshape(gradient.shape)


class DiagonalMetric:
    """The diagonal of the Hessian after centring, plus the directions in which only the ridge curves.

    Raising every level of a category and lowering the intercept alike changes no margin. A diagonal alone would
    take such a direction for a steep one, and crawl along it.
    """

    def __init__(self, problem: Problem, moments: np.ndarray, fields: Sequence[slice], objective: float) -> None:
        self.problem = problem
        sums, squares = moments[:, 0], moments[:, 1]
        total = np.maximum(sums[:, :1], 1e-300)
        means = sums[:, 1:] / total * problem.free[:, :1]
        self.shift = problem.shift + means
        diagonal = squares + problem.penalty.l2 + _constant_floor(problem, squares)
        diagonal[:, 1:] -= (1 - 1e-12) * means * sums[:, 1:]
        if problem.penalty.has_l1:
            diagonal += 1e-2 * problem.penalty.confinement(objective)
        self.inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=problem.free & (diagonal > 0))
        # With more columns than rows, many directions change no margin and have only the ridge's curvature. Where that
        # is far under the diagonal, progress along them is slow enough to pass for convergence.
        l2, self.hides_valleys = problem.penalty.l2[1:], False
        if problem.source.size < problem.source.width and problem.penalty.smooth and l2.all():
            stiffness = diagonal[:, 1:] / l2
            used = stiffness[:, squares[0, 1:] > 0]
            self.hides_valleys = problem.source.size < 1.2 * int((used[0] > 30).sum())
            if self.hides_valleys and np.quantile(used, 0.98) < 10 * np.median(used):
                # Steps in proportion to 1/l2 never enter those directions.
                self.inverse[:, 1:] = problem.free[:, 1:] / np.maximum(diagonal[:, 1:] / 10, l2 * np.median(used))
        ridges = ((columns, problem.penalty.l2[columns].sum()) for columns in fields)
        self.flat = [(columns, ridge) for columns, ridge in ridges if ridge > 1e-12 * total.max()]
        # An output, some of its parameters, directions among them, and the factor less 1 on the step along each.
        self.corrections: list[tuple[int, np.ndarray | slice, np.ndarray, np.ndarray]] = []

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        step = shift_gradient(gradient, self.shift)
        changes = [(axes @ step[k, columns] * gains) @ axes for k, columns, axes, gains in self.corrections]
        step *= self.inverse
        for (k, columns, *_), change in zip(self.corrections, changes, strict=True):
            step[k, columns] += change
        unshift_step(step, self.shift)
        for columns, ridge in self.flat:
            along = (gradient[:, columns].sum(axis=1) - gradient[:, 0]) / ridge
            step[:, columns] += along[:, None]
            step[:, 0] -= along
        return step - step.mean(axis=0) if self.problem.symmetric else step

    def solve_shifted(self, gradient: np.ndarray) -> np.ndarray:
        return gradient * self.inverse

    def ridge_gap(self, gradient: np.ndarray) -> float:
        """The gap if the ridge were all the curvature there is, which it cannot exceed."""
        centred = shift_gradient(gradient, self.shift)[:, 1:]
        return float(np.vdot(centred, centred / self.problem.penalty.l2[1:])) / 2
