"""An interior-point method for hinge and quantile losses (Mehrotra 1992; Portnoy & Koenker 1997).

It takes some twenty Hessians of all the rows, whatever the conditioning. That is the quickest way on a small problem,
and the sure one where smoothing the kink has stalled.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polyak.engine.gram import gram
from polyak.engine.rows import frozen
from polyak.methods.certificate import Plane, can_certify
from polyak.methods.hessian import weighted_moments
from polyak.methods.metric import Factor, unshift_step
from polyak.methods.monitor import FLOOR, Monitor, Solution
from polyak.methods.problem import Point, Problem, block_margins, column_extents

_NAME, _WITHIN = "an interior-point method", "the gap is within the tolerance"
_MOST_ITERATIONS = 100


class Kinks:
    """The objective less its ridge, as Σ max(low·r, high·r) over residuals r = a·point − kink.

    The rows come first. Each l1 term and each bound follows as one more residual, of a single coefficient: a bound is
    a slope too steep to be worth climbing. A point is in the coordinates of (1, x − shift).
    """

    def __init__(self, problem: Problem) -> None:
        block, penalty = problem.source.resident, problem.penalty
        assert block is not None
        self.block, self.shift, self.picks = block, problem.shift, frozen(np.arange(block.size))
        self.extents = np.r_[1, column_extents(block, self.shift)[1]]
        kink, low, high = problem.loss.corner(block.y)
        shares, free = block.full_weights() / problem.weight, problem.free[0]
        self.offsets = block.offsets if len(block.offsets) else 0.0
        terms = [(kink - self.offsets, low * shares, high * shares)]
        columns = [np.flatnonzero(free & (penalty.l1 > 0))]
        terms.append((np.zeros(len(columns[0])), -penalty.l1[columns[0]], penalty.l1[columns[0]]))
        for bound, side in ((penalty.lower, -1), (penalty.upper, 1)):
            columns.append(held := np.flatnonzero(free & np.isfinite(bound)))
            wall = side * 2 * ((self.extents + penalty.l1)[held] + penalty.l2[held] * np.abs(bound[held]) + 1e-100)
            terms.append((bound[held], np.minimum(wall, 0), np.maximum(wall, 0)))
        self.kink, self.low, self.high = map(np.concatenate, zip(*terms, strict=True))
        self.columns = np.concatenate(columns)

    def times(self, point: np.ndarray) -> np.ndarray:
        margins = block_margins(self.block, unshift_step(point[None].copy(), self.shift))[:, 0]
        return np.concatenate([margins - self.offsets, point[self.columns]])

    def over_rows(self, slopes: np.ndarray) -> np.ndarray:
        return weighted_moments(self.block, self.picks, slopes[None, : self.block.size], self.shift)[0, 0]

    def transposed(self, slopes: np.ndarray) -> np.ndarray:
        return self.over_rows(slopes) + self._by_column(slopes)

    def gram(self, stiffness: np.ndarray, ridge: np.ndarray) -> np.ndarray:
        matrix = gram(self.block.rows, self.picks, stiffness[: self.block.size], self.shift)
        matrix.flat[:: len(matrix) + 1] += ridge + self._by_column(stiffness)
        return matrix

    def _by_column(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.columns, values[self.block.size :], len(self.extents))


class _Iterate(NamedTuple):
    """Residual = parts[0] − parts[1], and slope = high − slack[0] = low + slack[1]. At the end, parts·slack = 0."""

    point: np.ndarray
    parts: np.ndarray
    slack: np.ndarray

    @property
    def stiffness(self) -> np.ndarray:
        """How fast each slope changes with its residual. It ends infinite at a kink, and zero elsewhere."""
        return 1 / (self.parts / self.slack).sum(axis=0)

    def towards(self, step: "_Iterate", share: float) -> "_Iterate":
        """As far along the step as keeps parts and slack positive, times `share`, and no further than its end."""
        length = share / max(-(step.parts / self.parts).min(), -(step.slack / self.slack).min(), share)
        return _Iterate(*(value + length * change for value, change in zip(self, step, strict=True)))


def interior_point(problem: Problem, monitor: Monitor) -> Solution:
    kinks, ridge = Kinks(problem), problem.penalty.l2
    start = problem.evaluate(problem.start(), gradient=False)
    if not np.isfinite(start.value + kinks.extents.sum()):
        problem.check_finite()
    monitor.floor = monitor.floor or FLOOR * start.value
    best = Solution(start.theta, start.value, np.inf, False, False, "rounding error stops any further progress", _NAME)
    if not start.value > 0:
        return replace(best, gap=0.0, certified=True, converged=True, reason=_WITHIN)
    at = _centred_start(kinks, start)
    loose = at.stiffness
    for _ in range(_MOST_ITERATIONS):
        slopes, residuals = kinks.high - at.slack[0], kinks.times(at.point) - kinks.kink
        imbalance = (kinks.transposed(slopes) + ridge * at.point) * problem.free[0]
        duality = float(np.vdot(at.parts, at.slack))
        dual = float(slopes @ residuals + at.point @ (ridge * at.point) / 2 - np.abs(imbalance) @ np.abs(at.point))
        objective = max(dual, 0.0) + duality
        monitor.spend(7)
        monitor.record(objective, monitor.relative(duality, objective))
        excess = duality / monitor.allowance(objective)
        if excess <= (0.01 if monitor.polish else 0.5) or objective <= monitor.good_enough / 2:
            # A coefficient rests at its kink if its slope has stiffened and the move there is a small one.
            small = np.abs(residuals[kinks.block.size :]) * kinks.extents[kinks.columns] < np.sqrt(duality * objective)
            resting = (at.stiffness > loose)[kinks.block.size :] & small & (excess > 1e-4)
            found = _judged(problem, monitor, kinks, at, resting, dual)
            best = found if found.gap <= best.gap else best
            if best.converged or best.objective <= monitor.good_enough or excess < 1e-6:
                break
        factor = Factor(kinks.gram(at.stiffness, ridge), problem.free[0])
        newton = partial(_newton_step, kinks, factor, at, imbalance, residuals - at.parts[0] + at.parts[1])
        # A step straight at the optimum shows how much of the gap can be closed, and what its linearisation misses.
        products = at.parts * at.slack
        direct = newton(-products)
        reached = at.towards(direct, 1.0)
        goal = (np.vdot(reached.parts, reached.slack) / duality) ** 3 * products.mean()
        at = at.towards(newton(goal - products - direct.parts * direct.slack), 0.99)
    monitor.record(best.objective, best.gap)
    return best


def _centred_start(kinks: Kinks, start: Point) -> _Iterate:
    point = unshift_step(start.theta.copy(), -kinks.shift)[0]
    residuals, slack = kinks.times(point) - kinks.kink, (kinks.high - kinks.low) / 2
    parts = np.maximum([residuals, -residuals], 0) + start.value / len(slack) / slack
    return _Iterate(point, parts, np.array([slack, slack]))


def _newton_step(
    kinks: Kinks, factor: Factor, at: _Iterate, imbalance: np.ndarray, miss: np.ndarray, change: np.ndarray
) -> _Iterate:
    """The step that cancels the gradient's `imbalance` and the residuals' `miss`, and changes parts·slack as given."""
    stiffness, direct = at.stiffness, change / at.slack
    wanted = direct[0] - direct[1] - miss
    move = factor.solve(kinks.transposed(stiffness * wanted) - imbalance)
    slack = stiffness * (kinks.times(move) - wanted) * [[-1], [1]]
    return _Iterate(move, direct - at.parts / at.slack * slack, slack)


def _judged(
    problem: Problem, monitor: Monitor, kinks: Kinks, at: _Iterate, resting: np.ndarray, dual: float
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
        plane = Plane(-float(slopes @ kinks.kink[:size]), kinks.over_rows(slopes)[None])
        proved = objective - plane.bound(problem, objective) + 1e-5 * monitor.floor
    monitor.spend(2)
    certified = proved <= monitor.allowance(objective)
    gap = proved if certified else abs(objective - max(dual, 0.0))
    converged = gap <= monitor.allowance(objective)
    reason = _WITHIN if converged else "rounding error stops any further progress"
    reason = "the rows are separable" if objective <= monitor.good_enough else reason
    gap = monitor.relative(gap, objective)
    return Solution(theta, objective, gap, certified, converged, reason, _NAME, row_slopes=slopes)
