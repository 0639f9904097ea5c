"""A wide lasso, solved on the few columns that might be non-zero. The set grows until no other column wants in."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polyak.engine.loss import CURVATURE
from polyak.engine.rows import Dense
from polyak.objective.certificate import can_certify, proved_gap
from polyak.objective.design import Design
from polyak.objective.problem import Point, Problem
from polyak.solvers.active_set import WarmActiveSet, prefers_active_set
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.pricing import Pricing
from polyak.solvers.smoothing import rounded

_ROUGH = 1e-2  # the tolerance while columns are still queueing to get in
_NEAR = 0.85  # a column whose gradient is this share of its l1 is let in with those that exceed it
# A path's set is to last, so it takes columns that are less near, by where their pull will be in a few penalties.
_NEAR_ON_A_PATH, _GROWTH_ON_A_PATH, _AHEAD = 0.6, 1.6, 3
_MOST_ROUNDS, _CYCLING = 100, 8  # after the second of these, no column leaves, so that the sets cannot cycle
_FIRST_COLUMNS, _SPARSE_SHARE = 100, 1 / 12  # the room in a first set; sparse columns are cheap, so more get in
_SPARE_COLUMNS = 500  # a set is not worth shrinking until it has this many more than thrice the columns in use
_SAMPLE_ROWS, _DAMPING = 1000, 1e-3  # for the intercept's curvature


def suits_working_sets(problem: Problem) -> bool:
    penalty = problem.penalty
    mostly_l1 = penalty.has_l1 and 2 * np.count_nonzero(penalty.l1) > len(penalty.l1)
    return bool(mostly_l1 and not penalty.blocks and problem.design.in_memory)


class WorkingSets:
    """It keeps its columns and its last gradient, so that a path of penalties on one design can reuse both."""

    design: Design | None = None
    subset: Design | None = None
    pricing: Pricing
    theta: np.ndarray
    slopes: np.ndarray  # of the loss alone, at theta
    doubt: np.ndarray | float = 0.0  # the most by which each of those may be wrong

    def __init__(self, solver: Callable[[Problem, Monitor, np.ndarray], Solution], penalties: float = 0.25) -> None:
        """The `solver` takes the sets that the active-set method does not. A set should last for some `penalties`."""
        self.solver, self.penalties, self.active = solver, penalties, WarmActiveSet()
        self.columns = np.empty(0, np.intp)  # as parameters: 0, for the intercept, comes first
        self.pulls: list[np.ndarray] = []  # at the last two solutions

    def __call__(self, problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution:
        problem, goal, failures = rounded(problem), monitor.goal, 0
        if problem.design is not self.design:
            self.design, self.subset, self.theta = problem.design, None, problem.start() if start is None else start
            self.pricing, self.columns = Pricing(problem.design), np.flatnonzero(self.theta.any(axis=0))
            if not np.isfinite(value := self._look(problem).value):
                problem.design.check_finite()
            goal.set_floor_for(problem, value)
        pull = self._pull(problem)
        for attempt in range(_MOST_ROUNDS):
            complete = self._choose(problem, pull, keep=attempt > _CYCLING)
            inner = monitor.aside(goal.tol if complete else _ROUGH)
            inner.goal.rough = goal.rough or not complete
            solution = self._solve_subset(problem, inner)
            if solution.loss and solution.loss is not problem.loss:
                problem = replace(problem, loss=solution.loss)
            point = self._look(problem) if solution.row_slopes is None else None
            if solution.row_slopes is not None:
                self.slopes, self.doubt = self.pricing(solution.row_slopes)
            pull = self._pull(problem)
            done = complete and not self._leaves_out(pull)
            monitor.record(solution.objective, solution.gap if done else np.nan)
            monitor.keep(lambda centring=problem.design.centring: {"theta": centring.uncentred(self.theta)})  # type: ignore[misc]
            failures += complete and not solution.converged
            if done or failures > 1:
                break
        self.pulls = [*self.pulls[-1:], pull]
        method = f"{solution.method}, on working sets of columns"
        solution = replace(solution, theta=self.theta, step=None, converged=solution.converged and done, method=method)
        # That proof left out the other columns. It covers them only if they were priced by its own slopes.
        solution.certified &= done
        if solution.certified and point is not None and can_certify(problem):
            few = problem.design.sample(_SAMPLE_ROWS)
            curvature = np.average(few.terms(problem.loss, self.theta, _DAMPING)[CURVATURE, 0], weights=few.weights)
            gap = proved_gap(problem, point, float(curvature)) + goal.rounding
            solution.certified = gap <= goal.allowance(solution.objective)
            solution.gap = goal.relative(gap, solution.objective) if solution.certified else solution.gap
        return solution

    def _solve_subset(self, problem: Problem, monitor: Monitor) -> Solution:
        assert self.subset is not None
        penalty, free = problem.penalty.select(self.columns), problem.free[:, self.columns]
        subset, start = replace(problem, design=self.subset, penalty=penalty, free=free), self.theta[:, self.columns]
        solution = None
        if self.active.holds(subset) or prefers_active_set(subset, self.penalties):
            solution = self.active(subset, monitor, start)
        if solution and self.active.solver:
            solution.row_slopes = self.active.solver.dual_slopes()
        else:
            solution = self.solver(subset, monitor, solution.theta if solution else start)
        self.theta = np.zeros(problem.free.shape)
        self.theta[:, self.columns] = solution.theta
        return solution

    def _look(self, problem: Problem) -> Point:
        point = problem.evaluate(self.theta)
        self.slopes, self.doubt = point.gradient - problem.penalty.gradient(self.theta), 0.0
        return point

    def _pull(self, problem: Problem) -> np.ndarray:
        """How hard each column at zero may be pulled away from it, as a multiple of its l1."""
        penalty, slopes = problem.penalty, self.slopes
        pull = np.maximum(-slopes * (penalty.upper > 0), slopes * (penalty.lower < 0)) if penalty.has_bounds else slopes
        pull = np.abs(pull).max(axis=0) if len(pull) > 1 else np.abs(pull[0])
        pull += self.doubt + 1e-300  # so that a column with no l1 is pulled infinitely hard
        with np.errstate(divide="ignore"):
            return np.divide(pull, penalty.l1, out=pull)

    def _leaves_out(self, pull: np.ndarray) -> bool:
        return bool(np.count_nonzero(pull > 1) > np.count_nonzero(pull[self.columns] > 1))

    def _choose(self, problem: Problem, pull: np.ndarray, keep: bool) -> bool:
        """Update the set, and return whether it holds every column that wants in."""
        design, used = problem.design, self.columns if keep else self.columns[self.theta[:, self.columns].any(axis=0)]
        if self.subset and not self._leaves_out(pull) and len(self.columns) < 3 * len(used) + _SPARE_COLUMNS:
            return True
        pull = pull.copy()
        pull[used] = np.inf
        wanted, active = pull > 1, int(np.count_nonzero(pull == np.inf))
        if self.penalties > 1:
            near, room = _NEAR_ON_A_PATH, int(_GROWTH_ON_A_PATH * active) + _FIRST_COLUMNS
            if len(self.pulls) > 1:
                with np.errstate(invalid="ignore"):
                    pull = np.fmax(pull, pull + _AHEAD * (self.pulls[1] - self.pulls[0]))
            pull[wanted] += 1
        else:
            extra = 0 if isinstance(design.storage, Dense) else int(_SPARSE_SHARE * design.width)
            near, room = _NEAR, max(2 * active, _FIRST_COLUMNS + extra)
        self.columns = np.flatnonzero(pull > near)
        if len(self.columns) > room:
            self.columns = np.sort(self.columns[np.argpartition(-pull[self.columns], room)[:room]])
        self.subset = design.select(self.columns[1:] - 1)
        return bool(np.count_nonzero(wanted) <= room)
