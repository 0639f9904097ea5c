"""The curvature beside shrunk categories: the narrow columns' own Hessian, and the diagonal for the levels.

The ridges keep the levels well conditioned, so a step costs one pass however many categories and classes there are.
"""

from dataclasses import replace

import numpy as np

from polyak.objective.hessian import Hessian
from polyak.objective.problem import Point, Problem
from polyak.solvers.diagonal import DiagonalModel
from polyak.solvers.lbfgs import Lbfgs
from polyak.solvers.metric import DiagonalMetric, MatrixMetric

_PAIRS = 8  # which outlast a change of the ridges, so they are worth having even for a quadratic loss


def narrow_part(problem: Problem, count: int) -> Problem:
    """The problem over its first so many columns, which hold all the blocks of its penalty."""
    shrunk = tuple(term for term in problem.penalty.shrunk if term.parameters.start <= count)
    penalty = replace(problem.penalty.select(np.arange(count + 1)), blocks=problem.penalty.blocks, shrunk=shrunk)
    return replace(
        problem, design=problem.design.first_columns(count), penalty=penalty, free=problem.free[:, : count + 1]
    )


class _SplitMetric(DiagonalMetric):
    """The levels are centred, which leaves the intercept to the narrow columns' matrix."""

    def __init__(self, problem: Problem, moments: np.ndarray, narrow: MatrixMetric, size: int) -> None:
        super().__init__(problem, moments, [term.parameters for term in problem.penalty.shrunk], np.inf)
        self.narrow, self.size = narrow, size
        self.inverse[:, :size] = 0
        self.flat *= problem.design.has_intercept

    def solve(self, gradient: np.ndarray) -> np.ndarray:
        step = super().solve(gradient)
        step[:, : self.size] += self.narrow.solve(gradient[:, : self.size])
        return step


class ShrunkModel(DiagonalModel):
    name = "L-BFGS with a matrix for the narrow columns and a diagonal for the levels"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.lbfgs = Lbfgs(_PAIRS, rescale=True)
        self.size = problem.penalty.shrunk[0].parameters.start
        self._hessians: np.ndarray | None = None

    def retarget(self, problem: Problem) -> None:
        """What is known of the loss survives a change of the ridges."""
        if problem.loss != self.problem.loss:
            super().retarget(problem)
            return
        change, shape = problem.penalty.l2 - self.problem.penalty.l2, problem.free.shape
        for _ in range(len(pairs := self.lbfgs.pairs)):
            step, difference, _ = pairs.popleft()
            difference = difference + (change * step.reshape(shape)).ravel()
            pairs += [(step, difference, curvature)] if (curvature := float(step @ difference)) > 0 else []
        self.problem, self.values, self.fall = problem, [], np.inf
        self._assemble()

    def _rebuild(self, point: Point) -> None:
        problem = self.problem
        if self._hessians is None:
            narrow = narrow_part(problem, self.size - 1)
            hessian = Hessian.at(narrow, point.theta[:, : self.size], self.damping)
            self._hessians = narrow.design.reduce(hessian.blocks)
        self.moments = point.collected / problem.design.weight
        self.built_value, self.stale, self.hidden = point.value, False, 0.0
        self._assemble()

    def _assemble(self) -> None:
        """The narrow Hessian is measured once, and then only scaled to the curvature of the day."""
        assert self._hessians is not None and self.moments is not None
        problem, size = self.problem, self.size
        scales = self.moments[:, 0, 0] / np.maximum(self._hessians[:, 0, 0], 1e-300)
        penalty = replace(problem.penalty.select(np.arange(size)), blocks=problem.penalty.blocks)
        narrow = replace(problem, penalty=penalty, free=problem.free[:, :size])
        matrix = MatrixMetric(narrow, list(scales[:, None, None] * self._hessians))
        self.metric = _SplitMetric(problem, self.moments, matrix, size)
