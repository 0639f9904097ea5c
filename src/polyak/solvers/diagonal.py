"""The curvature of a wide problem: the Hessian's diagonal, corrected by L-BFGS. Its memory is linear in the columns."""

import numpy as np

from polyak.engine.rows import Sparse
from polyak.objective.design import Collector
from polyak.objective.hessian import MomentCollector
from polyak.objective.problem import Point, Problem
from polyak.solvers.curvature import CurvatureModel, Proposal
from polyak.solvers.lbfgs import Lbfgs
from polyak.solvers.metric import DiagonalMetric
from polyak.solvers.subspace import Subspace

_FAR = 0.15  # a fall in the objective that is worth measuring the diagonal again
_NEAR = 10  # allowances from the end, at which a diagonal that was still changing gets another look
_FEWEST_PAIRS, _MOST_PAIRS = 6, 20
_MOST_FIELDS, _CHECKED_ROWS = 1000, 50  # for one-hot fields that are guessed in a sparse matrix


class DiagonalModel(CurvatureModel):
    name = "L-BFGS with a diagonal preconditioner"

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self.lbfgs = Lbfgs(_memory(problem), rescale=True)
        self.fields: list[slice] = []
        self.subspace: Subspace | None = None
        self.metric: DiagonalMetric | None = None
        self.hidden = np.inf

    def collector(self, theta: np.ndarray) -> Collector | None:
        if self.stale or self.moved_far(self.values[-1] - self.fall, _FAR):
            return MomentCollector(self.problem.outputs, self.damping)
        return None

    def propose(self, point: Point, previous: Point | None, allowance: float) -> Proposal:
        self.values.append(point.value)
        if point.collected is not None:
            self._rebuild(point)
        if previous is not None:
            self.lbfgs.learn(previous, point)
        assert self.metric is not None
        step, self.fall = self.lbfgs.step(self.metric, self.problem.penalty, point)
        gap = self.extrapolated_gap(self.fall)
        if self.metric.hides_valleys:
            gap = max(gap, self.metric.ridge_gap(point.gradient))
        if self.hidden > allowance:
            self.stale |= gap < _NEAR * allowance
            gap = max(gap, min(self.hidden, 2 * allowance))
        return Proposal(step, self.fall, gap, self.metric.centring)

    def distrust(self) -> None:
        self.stale = True
        self.lbfgs.forget()

    def retarget(self, problem: Problem) -> None:
        super().retarget(problem)
        self.lbfgs.forget()

    def _rebuild(self, point: Point) -> None:
        problem, is_first = self.problem, self.metric is None
        before, self.moments = self.moments, point.collected / problem.design.weight
        self.fields = _one_hot_fields(problem, self.moments[0]) if is_first else self.fields
        self.metric = DiagonalMetric(problem, self.moments, self.fields, point.value)
        self.subspace = Subspace.of(problem, self.metric) if is_first else self.subspace
        if self.subspace:
            self.subspace.correct(self.metric, point.theta, self.damping)
        self.built_value, self.stale, self.hidden = point.value, False, 0.0
        if not problem.loss.quadratic:
            self.hidden = self.hidden_gap(point, None if before is None else before[:, 1], self.moments[:, 1]).sum()


def _memory(problem: Problem) -> int:
    """As many pairs as cost about a quarter of a pass. On a quadratic, exact line searches make more than two idle."""
    if problem.loss.quadratic and problem.penalty.smooth:
        return 2
    return min(max(problem.design.stored // (8 * problem.free.shape[1]), _FEWEST_PAIRS), _MOST_PAIRS)


def _one_hot_fields(problem: Problem, moments: np.ndarray) -> list[slice]:
    """Runs of free parameters whose columns add up to 1 in every row: a table's categories, or the like in a matrix."""
    design = problem.design
    if not (design.has_intercept and problem.penalty.smooth):
        return []
    fields = [slice(category.start + 1, category.stop + 1) for category in design.categories]
    if not fields and design.in_memory and isinstance(design.storage, Sparse):
        fields = _guess_fields(moments)
        probe, levels = np.zeros((1, moments.shape[1])), np.random.default_rng(0).random(len(fields))
        for columns, level in zip(fields, levels, strict=True):
            probe[0, columns] = level
        if fields and not np.allclose(design.sample(_CHECKED_ROWS).products(probe), levels.sum()):
            return []
    return [columns for columns in fields if problem.free[:, columns].all()]


def _guess_fields(moments: np.ndarray) -> list[slice]:
    """A field's columns hold only zeros and ones, and their means add up to 1."""
    sums, squares = moments[:, 1:]
    binary = sums == squares
    reached = np.cumsum(sums * binary) / max(moments[0, 0], 1e-300)
    ends = np.flatnonzero((np.abs(reached - np.rint(reached)) < 1e-10) & binary & (sums > 0))
    if len(ends) > _MOST_FIELDS or not np.array_equal(np.rint(reached[ends]), np.arange(1, len(ends) + 1)):
        return []
    used = np.flatnonzero(binary & (sums > 0))
    starts = [used[np.searchsorted(used, end + 1)] for end in [-1, *ends[:-1]]] if len(ends) else []
    return [slice(start + 1, end + 2) for start, end in zip(starts, ends, strict=True) if binary[start:end].all()]
