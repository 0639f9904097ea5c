"""An interior-point method for the hinge, quantile, Huber and squared hinge losses (Portnoy & Koenker 1997).

It takes some twenty Hessians of all the rows, whatever the conditioning. That is the quickest way to a kink on a small
problem, and the sure one where Newton's method keeps being surprised by rows that cross a corner.
"""

from collections.abc import Iterator

import numpy as np

from polyak.objective.certificate import Plane, can_certify
from polyak.objective.cholesky import Cholesky
from polyak.objective.problem import Problem
from polyak.solvers.barrier import Kinks, PrimalDual, central_path, coefficient_kinks
from polyak.solvers.driver import Iterate, Solver, drive
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.smoothing import sharp

# Shares of the allowance that the duality gap must reach: for a first look at the true objective, for one when
# polishing, for a look that leaves every coefficient where it is, and for giving up.
_FIRST_LOOK, _POLISHED, _PLAIN_LOOK, _LAST_LOOK = 0.5, 0.01, 1e-3, 1e-6


def interior_point(problem: Problem, monitor: Monitor, start: np.ndarray | None = None) -> Solution:
    """A start is of no use to it."""
    return drive(_InteriorPoint(sharp(problem), monitor))


class _ProblemKinks(Kinks):
    """A kink for each row, then those of the penalty."""

    softness: np.ndarray

    def __init__(self, problem: Problem, ceiling: float) -> None:
        self.design, self.penalty, self.free = design, penalty, _ = problem.design, problem.penalty, problem.free[0]
        self.rows = rows = design.visit()
        corner = problem.loss.corner(rows.y)
        assert corner
        kink, low, high, width = corner
        self.extents, shares = np.r_[1, rows.extents()[1]], rows.weights / design.weight
        if width:  # no row's loss exceeds the whole objective, which bounds its slope
            steepest = 2 * np.sqrt(ceiling / (shares * width))
            low, high = np.maximum(low, -steepest), np.minimum(high, steepest)
        pull = self.extents * float(shares @ (high - low + np.zeros(rows.size)))
        wall = 2 * (pull + penalty.l1 + np.abs(penalty.gradient(problem.start())[0])) + 1e-100
        self.columns, *of_penalty = coefficient_kinks(penalty.l1, penalty.lower, penalty.upper, wall)
        of_rows = kink - rows.margins(np.zeros(problem.free.shape))[0], low * shares, high * shares
        self.kink, self.low, self.high = map(np.concatenate, zip(of_rows, of_penalty, strict=True))
        self.softness = np.r_[width / shares, np.zeros(len(self.columns))]

    def height(self, slopes: np.ndarray) -> float:
        """The value at zero of the plane that these slopes of the first kinks put under them."""
        return -float(slopes @ (self.kink[: len(slopes)] + self.softness[: len(slopes)] * slopes / 2))

    def times(self, point: np.ndarray) -> np.ndarray:
        return np.concatenate([self.design.visit().products(point[None])[0], point[self.columns]])

    def over_rows(self, slopes: np.ndarray) -> np.ndarray:
        return self.design.visit().transposed(slopes[None, : self.rows.size])[0]

    def transposed(self, slopes: np.ndarray) -> np.ndarray:
        return self.over_rows(slopes) + self._by_column(slopes)

    def gradient(self, point: np.ndarray) -> np.ndarray:
        return self.penalty.gradient(point[None])[0]

    def factor(self, stiffness: np.ndarray) -> Cholesky:
        matrix = self.design.visit().gram(stiffness[: self.rows.size])
        matrix.flat[:: len(matrix) + 1] += self._by_column(stiffness)
        self.penalty.add_curvature(matrix)
        return Cholesky(matrix, self.free)

    def _by_column(self, values: np.ndarray) -> np.ndarray:
        return np.bincount(self.columns, values[self.rows.size :], len(self.extents))


class _InteriorPoint(Solver):
    name = "an interior-point method"
    minds_quiet_rows = True

    def iterates(self) -> Iterator[Iterate]:
        problem, goal, size = self.problem, self.monitor.goal, self.problem.design.size
        start = problem.evaluate(problem.start(), gradient=False)
        kinks = _ProblemKinks(problem, start.value)
        if not np.isfinite(start.value + kinks.extents.sum()):
            problem.design.check_finite()
        goal.set_floor(start.value)
        best, loose = Iterate(start.theta, start.value, np.inf, 0.0, proved=start.value), None  # no loss is negative
        for at, residuals, imbalance in central_path(kinks, start.theta[0], start.value) if start.value > 0 else ():
            loose = at.compliance[size:] if loose is None else loose
            slopes = kinks.high - at.slack[0]
            dual = float(slopes @ (residuals - kinks.softness * slopes / 2) + at.point @ kinks.gradient(at.point) / 2)
            dual = max(dual - float(np.abs(imbalance) @ np.abs(at.point)), 0.0)
            objective = dual + at.duality
            share = at.duality / goal.allowance(objective)
            if share > (_POLISHED if goal.polish else _FIRST_LOOK) and objective > goal.good_enough:
                yield Iterate(at.point[None], objective, at.duality, allowance=0.0)  # its objective is not exact
                continue
            # A coefficient rests at its kink if its slope has stiffened and the move there is a small one.
            small = np.abs(residuals[size:]) * kinks.extents[kinks.columns] < np.sqrt(at.duality * objective)
            for resting in (small & (at.compliance[size:] < loose), small & False)[: 1 + (share < _PLAIN_LOOK)]:
                yield (found := self._judge(kinks, at, resting, dual))
                best = found if found.gap <= best.gap else best
            if share < _LAST_LOOK:
                break
        yield best

    def _judge(self, kinks: _ProblemKinks, at: PrimalDual, resting: np.ndarray, dual: float) -> Iterate:
        """The iterate with its resting coefficients put exactly at their kinks."""
        problem, goal, size, point = self.problem, self.monitor.goal, self.problem.design.size, at.point.copy()
        point[kinks.columns[resting]] = kinks.kink[size:][resting]
        theta = problem.penalty.clip(point[None])
        objective, proved = problem.evaluate(theta, gradient=False).value, np.inf
        slopes = (kinks.high - at.slack[0])[:size]
        room = at.slack[int(slopes.sum() > 0), :size]
        slopes -= problem.design.has_intercept * slopes.sum() * room / room.sum()  # a free intercept allows no tilt
        if can_certify(problem):
            plane = Plane(kinks.height(slopes), kinks.over_rows(slopes)[None])
            proved = objective - plane.bound(problem, objective) + goal.rounding
        return Iterate(theta, objective, abs(objective - dual), goal.allowance(objective), proved, row_slopes=slopes)
