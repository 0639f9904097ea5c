"""Approximate Hessians that can be inverted. `solve` maps a gradient to the step that would cancel it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from scipy.linalg import lapack

from polyak.engine.coordinates import cycle
from polyak.engine.rows import frozen
from polyak.methods.penalty import Penalty
from polyak.methods.problem import Problem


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


def _add_ridge(problem: Problem, block: np.ndarray) -> None:
    diagonal = block.diagonal().reshape(-1, problem.free.shape[1])
    block.flat[:: len(block) + 1] = (diagonal + problem.penalty.l2 + _constant_floor(problem, diagonal)).ravel()


class Factor:
    """The Cholesky factor of a matrix scaled to a unit diagonal, over those parameters that can move."""

    def __init__(self, matrix: np.ndarray, free: np.ndarray) -> None:
        diagonal = matrix.diagonal()
        self.size, self.live = len(matrix), np.flatnonzero(free & (diagonal > 0))
        self.scale = 1 / np.sqrt(diagonal[self.live])
        self.matrix = matrix if len(self.live) == len(matrix) else matrix[np.ix_(self.live, self.live)]
        self.matrix *= self.scale
        self.matrix *= self.scale[:, None]
        self.jitter, self.root = 0.0, self.matrix
        while len(self.live):
            self.root, failed = lapack.dpotrf(self.matrix.T, lower=True, clean=False)
            if not failed and self.root.diagonal().min() > 1e-7:
                break
            self.jitter = 100 * self.jitter or 1e-13
            self.matrix.flat[:: len(self.live) + 1] += self.jitter
            if not self.jitter < 1e3:
                raise FloatingPointError("the Hessian is not finite")

    def smallest_eigenvalue(self) -> float:
        """An estimate, in O(d²), that errs on the low side."""
        if self.jitter or not len(self.live):
            return 0.0 if self.jitter else 1.0
        return float(lapack.dpocon(self.root, 1.0, "L")[0])

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """A random vector whose covariance is the matrix's inverse."""
        out = np.zeros(self.size)
        if len(self.live):
            out[self.live] = self.scale * lapack.dtrtrs(self.root, rng.normal(size=len(self.live)), True, 1)[0]
        return out

    def solve(self, vector: np.ndarray) -> np.ndarray:
        out = np.zeros(len(vector))
        if len(self.live):
            out[self.live] = self.scale * lapack.dpotrs(self.root, self.scale * vector[self.live], lower=True)[0]
        return out


class MatrixMetric:
    """One block over all parameters, or one for each output. It takes ownership of `blocks`."""

    def __init__(self, problem: Problem, blocks: np.ndarray) -> None:
        self.problem, self.shift = problem, problem.shift
        count, size = problem.free.shape
        for block in blocks:
            _add_ridge(problem, block)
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


class ProximalMetric:
    """A whole Hessian, for steps that keep to an l1 penalty or to bounds. It learns from gradients by BFGS."""

    def __init__(self, problem: Problem, matrix: np.ndarray) -> None:
        count, self.shape = problem.outputs, problem.free.shape
        _add_ridge(problem, matrix)
        matrix.flat[:: len(matrix) + 1] += 1e-200 * np.tile(
            problem.penalty.l1 > 0, count
        )  # the l1 alone can move these
        self.live = np.flatnonzero(problem.free.ravel() & (matrix.diagonal() > 0))
        matrix = matrix[np.ix_(self.live, self.live)]
        uncentred = matrix.diagonal().copy()
        # Coordinate descent crawls unless each intercept is uncoupled from its columns, so centre them exactly.
        self.shift = np.tile(problem.shift, (count, 1))
        output, column = np.divmod(self.live, self.shape[1])
        for place in np.flatnonzero(column == 0):
            own = (output == output[place]) & (column > 0)
            means = own * matrix[place] / matrix[place, place]
            matrix -= np.outer(means, matrix[place])
            matrix -= np.outer(matrix[:, place], means)
            self.shift[output[place], column[own] - 1] += means[own]
        matrix.flat[:: len(matrix) + 1] += 1e-13 * uncentred
        self.matrix, self.l2 = matrix, problem.penalty.l2[column]
        self.reweigh(problem.penalty)

    def reweigh(self, penalty: Penalty) -> None:
        """Keep the loss's curvature under another penalty."""
        column = self.live % self.shape[1]
        self.matrix.flat[:: len(self.matrix) + 1] += penalty.l2[column] - self.l2
        self.l2, self.l1, self.lower, self.upper = (
            frozen(side[column]) for side in (penalty.l2, penalty.l1, penalty.lower, penalty.upper)
        )

    def times(self, step: np.ndarray) -> np.ndarray:
        """The change of gradient that the model expects from this step."""
        change = np.zeros(self.shape)
        change.flat[self.live] = self.matrix @ self._shifted(step)
        return shift_gradient(change, -self.shift)

    def learn(self, step: np.ndarray, change: np.ndarray) -> None:
        shifted = self._shifted(step)
        change = shift_gradient(change, self.shift).ravel()[self.live]
        expected = self.matrix @ shifted
        modelled, observed = shifted @ expected, shifted @ change
        if 0.01 * modelled < observed < 100 * modelled:
            self.matrix += np.outer(change, change / observed) - np.outer(expected, expected / modelled)

    def step(self, theta: np.ndarray, gradient: np.ndarray) -> tuple[np.ndarray, float]:
        """The step that minimises the quadratic model plus the penalty, and the fall that the model predicts."""
        start = theta.ravel()[self.live]
        slope = shift_gradient(gradient, self.shift).ravel()[self.live]
        point, residual = start.copy(), slope.copy()

        def fall() -> float:
            return float(-(point - start) @ (slope + residual) / 2 - self.l1 @ (np.abs(point) - np.abs(start)))

        for _ in range(30):
            before = fall()
            if (
                cycle(self.matrix, self.l1, self.lower, self.upper, point, residual, 6, 1e-12 * before)
                <= 1e-12 * before
            ):
                break
            # The model is only a model: once a round adds little, the next pass is worth more than another.
            if not self._solve_face(point, residual) and fall() - before < 0.01 * before:
                break
        step = np.zeros(self.shape)
        step.flat[self.live] = point - start
        return unshift_step(step, self.shift), max(fall(), 0.0)

    def _shifted(self, step: np.ndarray) -> np.ndarray:
        return unshift_step(step.copy(), -self.shift).ravel()[self.live]

    def _solve_face(self, point: np.ndarray, residual: np.ndarray) -> bool:
        """Newton's step among coordinates at neither zero nor a bound, shortened until it helps. True if unhindered."""
        face = np.flatnonzero(((point != 0) | (self.l1 == 0)) & (self.lower < point) & (point < self.upper))
        at, l1, rows = point[face], self.l1[face], self.matrix[face]
        pull = residual[face] + l1 * np.sign(at)
        newton = -Factor(rows[:, face], np.ones(len(face), bool)).solve(pull)
        low = np.where((at > 0) & (l1 > 0), np.maximum(self.lower[face], 0), self.lower[face])
        high = np.where((at < 0) & (l1 > 0), np.minimum(self.upper[face], 0), self.upper[face])
        with np.errstate(divide="ignore", invalid="ignore"):
            first_wall = np.fmin.reduce(np.abs((np.where(newton > 0, high, low) - at) / newton), initial=1.0)
        for length in (1.0, max(0.25, first_wall), first_wall * (1 + 1e-12)):
            moved = np.clip(at + length * newton, low, high)
            change = (moved - at) @ rows
            if (moved - at) @ (pull + change[face] / 2) < 0:
                point[face] = moved
                residual += change
                break
        return bool(first_wall >= 1)


class DiagonalMetric:
    """The diagonal of the Hessian after centring, plus the directions in which only the ridge curves.

    Raising every level of a category and lowering the intercept alike changes no margin. A diagonal alone would
    take such a direction for a steep one, and crawl along it.
    """

    def __init__(self, problem: Problem, moments: np.ndarray, fields: Sequence[slice]) -> None:
        self.problem = problem
        sums, squares = moments[:, 0], moments[:, 1]
        total = np.maximum(sums[:, :1], 1e-300)
        means = sums[:, 1:] / total * problem.free[:, :1]
        self.shift = problem.shift + means
        diagonal = squares + problem.penalty.l2 + _constant_floor(problem, squares)
        diagonal[:, 1:] -= (1 - 1e-12) * means * sums[:, 1:]
        self.inverse = np.divide(1, diagonal, out=np.zeros_like(diagonal), where=problem.free & (diagonal > 0))
        # With more columns than rows, many directions change no margin and have only the ridge's curvature. Where that
        # is far under the diagonal, progress along them is slow enough to pass for convergence.
        l2, self.hides_valleys = problem.penalty.l2[1:], False
        if problem.source.size < problem.source.width and problem.penalty.smooth and l2.all():
            stiffness = diagonal[:, 1:] / l2
            used = stiffness[:, squares[0, 1:] > 0]
            self.hides_valleys = problem.source.size < 1.2 * np.count_nonzero(used[0] > 30)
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
