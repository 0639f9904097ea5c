"""A wide lasso, solved on the few columns that might be non-zero. The set grows until no other column wants in."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from polyak.engine.loss import CURVATURE
from polyak.engine.rows import Dense
from polyak.objective.certificate import can_certify, proved_gap
from polyak.objective.design import Design
from polyak.objective.problem import Point, Problem
from polyak.solvers.goal import Goal
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.smoothing import rounded

_ROUGH = 1e-2  # the tolerance while columns are still queueing to get in
_NEAR = 0.85  # a column whose gradient is this share of its l1 is let in with those that exceed it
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

    def __init__(self, solver: Callable[[Problem, Monitor, np.ndarray], Solution]) -> None:
        self.solver = solver
        self.design: Design | None = None
        self.subset: Design | None = None
        self.columns = np.empty(0, np.intp)  # as parameters: 0, for the intercept, comes first
        self.theta: np.ndarray = np.empty(0)
        self.slopes: np.ndarray = np.empty(0)  # of the loss alone, at theta

    def __call__(self, problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution:
        problem, goal, failures = rounded(problem), monitor.goal, 0
        if problem.design is not self.design:
            self.design, self.subset, self.theta = problem.design, None, problem.start() if start is None else start
            if not np.isfinite(value := self._look(problem).value):
                problem.design.check_finite()
            goal.set_floor(value)
        for attempt in range(_MOST_ROUNDS):
            complete = self._choose(problem, keep=attempt > _CYCLING)
            assert self.subset is not None
            penalty, free = problem.penalty.select(self.columns), problem.free[:, self.columns]
            inner = Monitor(Goal(goal.tol, floor=goal.floor, rough=goal.rough)) if complete else monitor.aside(_ROUGH)
            subset = replace(problem, design=self.subset, penalty=penalty, free=free)
            solution = self.solver(subset, inner, self.theta[:, self.columns])
            self.theta = np.zeros(problem.free.shape)
            self.theta[:, self.columns] = solution.theta
            problem = replace(problem, loss=solution.loss or problem.loss)
            point = self._look(problem, solution.row_slopes)
            waiting = self._pull(problem) > 1
            waiting[self.columns] = False
            done = complete and not waiting.any()
            monitor.record(solution.objective, solution.gap if done else np.nan)
            monitor.keep(lambda centring=problem.design.centring: {"theta": centring.uncentred(self.theta)})  # type: ignore[misc]
            failures += complete and not solution.converged
            if done or failures > 1:
                break
        method = f"{solution.method}, on working sets of columns"
        solution = replace(solution, theta=self.theta, step=None, converged=solution.converged and done, method=method)
        # That proof left out the other columns. It covers them only if they were priced by its own slopes.
        solution.certified &= done
        if solution.certified and solution.row_slopes is None and can_certify(problem):
            few = problem.design.sample(_SAMPLE_ROWS)
            curvature = np.average(few.terms(problem.loss, self.theta, _DAMPING)[CURVATURE, 0], weights=few.weights)
            gap = proved_gap(problem, point, float(curvature)) + goal.rounding
            solution.certified = gap <= goal.allowance(solution.objective)
            solution.gap = goal.relative(gap, solution.objective) if solution.certified else solution.gap
        return solution

    def _look(self, problem: Problem, row_slopes: np.ndarray | None = None) -> Point:
        point = problem.evaluate(self.theta)
        self.slopes = point.gradient - problem.penalty.gradient(self.theta)
        if row_slopes is not None:
            self.slopes = problem.design.visit().transposed(row_slopes[None])
        return point

    def _pull(self, problem: Problem) -> np.ndarray:
        """How hard each column at zero is pulled away from it, as a multiple of its l1."""
        penalty, slopes = problem.penalty, self.slopes
        pull = np.maximum(-slopes * (penalty.upper > 0), slopes * (penalty.lower < 0)) if penalty.has_bounds else slopes
        unpenalised = np.full(len(penalty.l1), np.inf)
        return np.divide(np.abs(pull).max(axis=0), penalty.l1, out=unpenalised, where=penalty.l1 > 0)

    def _choose(self, problem: Problem, keep: bool) -> bool:
        """Update the set, and return whether it holds every column that wants in."""
        design, pull = problem.design, self._pull(problem)
        pull[self.theta.any(axis=0)] = np.inf
        if keep:
            pull[self.columns] = np.inf
        wanted, active = np.flatnonzero(pull > 1), int(np.count_nonzero(pull == np.inf))
        if self.subset and np.isin(wanted, self.columns).all() and len(self.columns) < 3 * active + _SPARE_COLUMNS:
            return True
        extra = 0 if isinstance(design.storage, Dense) else int(_SPARSE_SHARE * design.width)
        room, self.columns = max(2 * active, _FIRST_COLUMNS + extra), np.flatnonzero(pull > _NEAR)
        if len(self.columns) > room:
            self.columns = np.sort(self.columns[np.argpartition(-pull[self.columns], room)[:room]])
        self.subset = design.select(self.columns[1:] - 1)
        return len(wanted) <= room
