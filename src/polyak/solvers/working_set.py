"""A wide lasso, solved on the few columns that might be non-zero. The set grows until no other column wants in."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polyak.engine.loss import CURVATURE
from polyak.engine.rows import Dense, frozen
from polyak.engine.select import select_columns
from polyak.io.block import ABSENT
from polyak.objective.certificate import can_certify, proved_gap
from polyak.objective.hessian import Picked, weighted_moments
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Point, Problem
from polyak.solvers.metric import shift_gradient
from polyak.solvers.monitor import FLOOR, Monitor, Solution

Solver = Callable[[Problem, Monitor, np.ndarray], Solution]

_ROUGH = 1e-2  # the tolerance while columns are still queueing to get in
_NEAR = 0.85  # a column whose gradient is this share of its l1 is let in with those that exceed it


def suits_working_sets(problem: Problem) -> bool:
    penalty = problem.penalty
    return bool(penalty.has_l1 and problem.source.resident and 2 * np.count_nonzero(penalty.l1) > len(penalty.l1))


class WorkingSets:
    """It keeps its columns and its last gradient, so that a path of penalties can reuse both."""

    def __init__(self, solver: Solver, monitor: Monitor, theta: np.ndarray) -> None:
        self.solver, self.monitor, self.theta = solver, monitor, theta
        self.columns = np.empty(0, np.intp)  # as parameters: 0, for the intercept, comes first
        self.subset: Problem | None = None
        self.slopes: np.ndarray | None = None  # of the loss alone, at theta

    def solve(self, problem: Problem) -> Solution:
        monitor, penalty = self.monitor, problem.penalty
        if self.slopes is None:
            value = self._look(problem).value
            if not np.isfinite(value):
                problem.check_finite()
            monitor.floor = monitor.floor or FLOOR * value
        failures = 0
        for attempt in range(100):
            complete = self._choose(problem, keep=attempt > 8)
            assert self.subset is not None
            sides = (getattr(penalty, side)[self.columns] for side in ("l2", "l1", "lower", "upper"))
            subset = replace(
                self.subset, loss=problem.loss, penalty=Penalty(*sides), free=problem.free[:, self.columns]
            )
            inner = (
                Monitor(monitor.tol, floor=monitor.floor, rough=monitor.rough) if complete else monitor.aside(_ROUGH)
            )
            solution = self.solver(subset, inner, self.theta[:, self.columns])
            monitor.spend(inner.passes * subset.source.stored / max(problem.source.stored, 1))
            self.theta = np.zeros(problem.free.shape)
            self.theta[:, self.columns] = solution.theta
            problem = replace(problem, loss=solution.loss or problem.loss)
            point = self._look(problem, solution.row_slopes)
            waiting = self._pull(problem) > 1
            waiting[self.columns] = False
            done = complete and not waiting.any()
            monitor.record(solution.objective, solution.gap if done else np.nan)
            monitor.keep(lambda: {"theta": self.theta})
            failures += complete and not solution.converged
            if done or failures > 1:
                break
        solution = replace(solution, theta=self.theta, step=None, converged=solution.converged and done)
        # That proof left out the other columns. It covers them only if they were priced by its own slopes.
        solution.certified &= done
        if solution.certified and solution.row_slopes is None and can_certify(problem):
            few = Picked.whole(problem.sample(1000))
            curvature = np.average(
                few.terms(problem.loss, self.theta, 1e-3)[CURVATURE, 0], weights=few.block.full_weights()
            )
            gap = proved_gap(problem, point, float(curvature), monitor)
            solution.certified = gap <= monitor.allowance(solution.objective)
            solution.gap = monitor.relative(gap, solution.objective) if solution.certified else solution.gap
        solution.method += ", on working sets of columns"
        return solution

    def _look(self, problem: Problem, row_slopes: np.ndarray | None = None) -> Point:
        self.monitor.spend()
        point, block = problem.evaluate(self.theta), problem.source.resident
        self.slopes = point.gradient - problem.penalty.l2 * self.theta
        if block and row_slopes is not None:
            self.slopes = weighted_moments(block, Picked.whole(block).picks, row_slopes[None], ABSENT)[:, 0]
        return point

    def _pull(self, problem: Problem) -> np.ndarray:
        """How hard each column at zero is pulled away from it, as a multiple of its l1."""
        penalty, slopes = problem.penalty, self.slopes
        assert slopes is not None
        slopes = shift_gradient(slopes, problem.shift)
        pull = np.maximum(-slopes * (penalty.upper > 0), slopes * (penalty.lower < 0)) if penalty.has_bounds else slopes
        return np.divide(
            np.abs(pull).max(axis=0), penalty.l1, out=np.full(len(penalty.l1), np.inf), where=penalty.l1 > 0
        )

    def _choose(self, problem: Problem, keep: bool) -> bool:
        """Update the set. True if it holds every column that wants in."""
        block, pull = problem.source.resident, self._pull(problem)
        assert block is not None
        pull[self.theta.any(axis=0)] = np.inf
        if keep:
            pull[self.columns] = np.inf
        wanted, active = np.flatnonzero(pull > 1), int(np.count_nonzero(pull == np.inf))
        if self.subset and np.isin(wanted, self.columns).all() and len(self.columns) < 3 * active + 500:
            return True
        room = max(2 * active, 100 if isinstance(block.rows, Dense) else 100 + problem.source.width // 12)
        self.columns = np.flatnonzero(pull > _NEAR)
        if len(self.columns) > room:
            self.columns = np.sort(self.columns[np.argpartition(-pull[self.columns], room)[:room]])
        self.monitor.spend()
        self.subset = replace(
            problem.on(block._replace(rows=select_columns(block.rows, self.columns[1:] - 1))), categories=()
        )
        self.subset.known.update(shift=frozen(problem.shift[self.columns[1:] - 1]), targets=problem.targets)
        return len(wanted) <= room
