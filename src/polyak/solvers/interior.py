"""An interior-point method for the hinge, quantile, Huber and squared hinge losses (Portnoy & Koenker 1997).

It takes some twenty Hessians of all the rows, whatever the conditioning. That is the quickest way to a kink on a small
problem, and the sure one where Newton's method keeps being surprised by rows that cross a corner.
"""

from dataclasses import replace

import numpy as np

from polyak.engine.gram import gram
from polyak.engine.rows import frozen
from polyak.objective.certificate import Plane, can_certify
from polyak.objective.factor import Factor
from polyak.objective.hessian import weighted_moments
from polyak.objective.problem import Problem, block_margins, column_extents
from polyak.solvers.barrier import Iterate, Kinks, central_path, coefficient_kinks
from polyak.solvers.metric import unshift_step
from polyak.solvers.monitor import FLOOR, Monitor, Solution

_NAME, _WITHIN = "an interior-point method", "the gap is within the tolerance"


class _Objective(Kinks):
    """A kink for each row, then those of the penalty. A point is in the coordinates of (1, x − shift)."""

    softness: np.ndarray

    def __init__(self, problem: Problem, ceiling: float) -> None:
        block, penalty, self.free = problem.source.resident, problem.penalty, problem.free[0]
        corner = block and problem.loss.corner(block.y)
        assert block and corner
        self.block, self.shift, self.picks, self.ridge = block, problem.shift, frozen(np.arange(block.size)), penalty.l2
        self.extents = np.r_[1, column_extents(block, self.shift)[1]]
        self.offsets = block.offsets if len(block.offsets) else 0.0
        kink, low, high, width = corner
        shares = block.full_weights() / problem.weight
        if width:  # no row's loss exceeds the whole objective, which bounds its slope
            steepest = 2 * np.sqrt(ceiling / (shares * width))
            low, high = np.maximum(low, -steepest), np.minimum(high, steepest)
        pull = self.extents * float(shares @ (high - low + np.zeros(block.size)))
        wall = 2 * (pull + penalty.l1 + penalty.l2 * np.abs(problem.start()[0])) + 1e-100
        self.columns, *of_penalty = coefficient_kinks(penalty.l1, penalty.lower, penalty.upper, wall)
        of_rows = kink - self.offsets, low * shares, high * shares
        self.kink, self.low, self.high = map(np.concatenate, zip(of_rows, of_penalty, strict=True))
        self.softness = np.r_[width / shares, np.zeros(len(self.columns))]

    def height(self, slopes: np.ndarray) -> float:
        """At zero, of the plane that these slopes of the first kinks put under them."""
        return -float(slopes @ (self.kink[: len(slopes)] + self.softness[: len(slopes)] * slopes / 2))

    def times(self, point: np.ndarray) -> np.ndarray:
        margins = block_margins(self.block, unshift_step(point[None].copy(), self.shift))[:, 0]
        return np.concatenate([margins - self.offsets, point[self.columns]])

    def over_rows(self, slopes: np.ndarray) -> np.ndarray:
        return weighted_moments(self.block, self.picks, slopes[None, : self.block.size], self.shift)[0, 0]

    def transposed(self, slopes: np.ndarray) -> np.ndarray:
        return self.over_rows(slopes) + self._by_column(slopes)

    def gradient(self, point: np.ndarray) -> np.ndarray:
        return self.ridge * point

    def factor(self, stiffness: np.ndarray) -> Factor:
        matrix = gram(self.block.rows, self.picks, stiffness[: self.block.size], self.shift)
        matrix.flat[:: len(matrix) + 1] += self.ridge + self._by_column(stiffness)
        return Factor(matrix, self.free)

    def _by_column(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.columns, values[self.block.size :], len(self.extents))


def interior_point(problem: Problem, monitor: Monitor) -> Solution:
    start = problem.evaluate(problem.start(), gradient=False)
    kinks = _Objective(problem, start.value)
    if not np.isfinite(start.value + kinks.extents.sum()):
        problem.check_finite()
    monitor.floor = monitor.floor or FLOOR * start.value
    best = Solution(start.theta, start.value, np.inf, False, False, "the steps ran out", _NAME)
    if not start.value > 0:
        return replace(best, gap=0.0, certified=True, converged=True, reason=_WITHIN)
    size, loose = kinks.block.size, None
    for at, residuals, imbalance in central_path(kinks, unshift_step(start.theta.copy(), -kinks.shift)[0], start.value):
        loose = at.yielding[size:] if loose is None else loose
        slopes = kinks.high - at.slack[0]
        dual = float(slopes @ (residuals - kinks.softness * slopes / 2) + at.point @ kinks.gradient(at.point) / 2)
        dual = max(dual - float(np.abs(imbalance) @ np.abs(at.point)), 0.0)
        objective = dual + at.duality
        monitor.spend(7)
        monitor.record(objective, monitor.relative(at.duality, objective))
        excess = at.duality / monitor.allowance(objective)
        if excess <= (0.01 if monitor.polish else 0.5) or objective <= monitor.good_enough / 2:
            # A coefficient rests at its kink if its slope has stiffened and the move there is a small one.
            small = np.abs(residuals[size:]) * kinks.extents[kinks.columns] < np.sqrt(at.duality * objective)
            for resting in (small & (at.yielding[size:] < loose), small & False)[: 1 + (excess < 1e-3)]:
                found = _judged(problem, monitor, kinks, at, resting, dual)
                best = found if found.gap <= best.gap and not best.converged else best
            if best.converged or best.objective <= monitor.good_enough or excess < 1e-6:
                break
    monitor.record(best.objective, best.gap)
    return best


def _judged(
    problem: Problem, monitor: Monitor, kinks: _Objective, at: Iterate, resting: np.ndarray, dual: float
) -> Solution:
    """The iterate with its resting coefficients put exactly at their kinks, and its gap."""
    size, point = kinks.block.size, at.point.copy()
    point[kinks.columns[resting]] = kinks.kink[size:][resting]
    theta = unshift_step(problem.penalty.clip(point[None]), kinks.shift)
    objective, proved = problem.evaluate(theta, gradient=False).value, np.inf
    slopes = (kinks.high - at.slack[0])[:size]
    room = at.slack[int(slopes.sum() > 0), :size]
    slopes -= problem.has_intercept * slopes.sum() * room / room.sum()  # a free intercept allows no tilt
    if can_certify(problem):
        plane = Plane(kinks.height(slopes), kinks.over_rows(slopes)[None])
        proved = objective - plane.bound(problem, objective) + 1e-5 * monitor.floor
    monitor.spend(2)
    certified = proved <= monitor.allowance(objective)
    gap = proved if certified else abs(objective - dual)
    converged = gap <= monitor.allowance(objective)
    reason = _WITHIN if converged else "rounding error stops any further progress"
    reason = "the rows are separable" if objective <= monitor.good_enough else reason
    gap = monitor.relative(gap, objective)
    return Solution(theta, objective, gap, certified, converged, reason, _NAME, row_slopes=slopes)
