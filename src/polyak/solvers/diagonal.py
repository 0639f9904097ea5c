"""The guide for wide problems: the Hessian's diagonal, corrected by secants. Its memory is linear in the columns."""

from dataclasses import dataclass

import numpy as np

from polyak.engine.rows import Sparse, frozen
from polyak.engine.sweep import Survey
from polyak.io.block import ABSENT, Block
from polyak.objective.hessian import weighted_moments
from polyak.objective.problem import Point, Problem, Surveyor, block_margins
from polyak.solvers.guide import Guide, Proposal
from polyak.solvers.metric import DiagonalMetric
from polyak.solvers.monitor import Monitor
from polyak.solvers.secants import Secants
from polyak.solvers.subspace import Subspace

_FAR = 0.15


class DiagonalGuide(Guide):
    name = "L-BFGS with a diagonal preconditioner"

    def __init__(self, problem: Problem, monitor: Monitor) -> None:
        super().__init__(problem, monitor)
        self.secants = Secants(_memory(problem), rescale=True)
        self.fields: list[slice] = []
        self.subspace: Subspace | None = None
        self.metric: DiagonalMetric | None = None
        self.hidden = np.inf

    def surveyor(self, theta: np.ndarray) -> Surveyor | None:
        if self.stale or self.moved_far(self.values[-1] - self.fall, _FAR):
            return _MomentSurveyor(self.problem.outputs, self.problem.shift, self.caution)
        return None

    def propose(self, point: Point, previous: Point | None, allowance: float) -> Proposal:
        problem = self.problem
        self.values.append(point.value)
        if point.surveyed is not None:
            before, self.moments = self.moments, point.surveyed / problem.weight
            first = self.metric is None
            self.fields = one_hot_fields(problem, self.moments[0]) if first else self.fields
            self.metric = DiagonalMetric(problem, self.moments, self.fields, point.value)
            self.subspace = Subspace.of(problem, self.metric) if first else self.subspace
            if self.subspace:
                self.subspace.correct(self.metric, point.theta, self.caution)
            self.built_value, self.stale, self.hidden = point.value, False, 0.0
            if not problem.loss.quadratic:
                self.hidden = self.hidden_gap(point, None if before is None else before[:, 1], self.moments[:, 1]).sum()
        if previous is not None:
            self.secants.learn(previous, point)
        assert self.metric is not None
        step, self.fall = self.secants.step(self.metric, problem.penalty, point)
        gap = self.extrapolated_gap(self.fall)
        if self.metric.hides_valleys:
            gap = max(gap, self.metric.ridge_gap(point.gradient))
        if self.hidden > allowance:  # the diagonal was still changing when last seen, so look again before the end
            self.stale |= gap < 10 * allowance
            gap = max(gap, min(self.hidden, 2 * allowance))
        return Proposal(step, self.fall, gap, self.metric.shift)

    def distrust(self) -> None:
        self.stale = True
        self.secants.forget()

    def retarget(self, problem: Problem) -> None:
        super().retarget(problem)
        self.secants.forget()


def _memory(problem: Problem) -> int:
    """As many pairs as cost about a quarter of a pass. On a quadratic, exact line searches make more than two idle."""
    if problem.loss.quadratic and problem.penalty.smooth:
        return 2
    return min(max(problem.source.stored // (8 * problem.free.shape[1]), 6), 20)


@dataclass(frozen=True)
class _MomentSurveyor:
    outputs: int
    shift: np.ndarray
    caution: float

    def prepare(self, block: Block) -> Survey:
        return Survey(ABSENT, ABSENT, np.empty((self.outputs, block.size)), np.empty(0), self.caution)

    def digest(self, block: Block, survey: Survey) -> np.ndarray:
        return weighted_moments(block, frozen(np.arange(block.size)), survey.curvatures, self.shift)


def one_hot_fields(problem: Problem, moments: np.ndarray) -> list[slice]:
    """Runs of free parameters whose columns add up to 1 in every row: a table's categories, or the like in a matrix."""
    if not (problem.has_intercept and problem.penalty.smooth):
        return []
    fields = [slice(category.start + 1, category.stop + 1) for category in problem.categories]
    resident = problem.source.resident
    if not fields and resident and isinstance(resident.rows, Sparse):
        fields = _guess_fields(moments)
        probe, levels = np.zeros((1, moments.shape[1])), np.random.default_rng(0).random(len(fields))
        for columns, level in zip(fields, levels, strict=True):
            probe[0, columns] = level
        if fields and not np.allclose(block_margins(problem.sample(50)._replace(offsets=ABSENT), probe), levels.sum()):
            return []
    return [columns for columns in fields if problem.free[:, columns].all()]


def _guess_fields(moments: np.ndarray) -> list[slice]:
    """A field's columns hold only zeros and ones, and their means add up to 1."""
    sums, squares = moments[:, 1:]
    binary = sums == squares
    reached = np.cumsum(sums * binary) / max(moments[0, 0], 1e-300)
    ends = np.flatnonzero((np.abs(reached - np.rint(reached)) < 1e-10) & binary & (sums > 0))
    if len(ends) > 1000 or not np.array_equal(np.rint(reached[ends]), np.arange(1, len(ends) + 1)):
        return []
    used = np.flatnonzero(binary & (sums > 0))
    starts = [used[np.searchsorted(used, end + 1)] for end in [-1, *ends[:-1]]] if len(ends) else []
    return [slice(start + 1, end + 2) for start, end in zip(starts, ends, strict=True) if binary[start:end].all()]
