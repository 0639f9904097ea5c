"""The default method: choose a way to the optimum from the problem's shape."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from polyak.objective.problem import Problem
from polyak.solvers.compress import compressed
from polyak.solvers.descent import Descent
from polyak.solvers.direct import is_tiny, solve_directly
from polyak.solvers.dual import dual_ascent
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.pilot import newton_descent, rounded, solve_sample
from polyak.solvers.refine import (
    SMOOTHING,
    interior_cost,
    is_final,
    newton_on_everything,
    refine,
    sure_cost,
)
from polyak.solvers.row_space import solve_in_row_space
from polyak.solvers.shapes import newton_guide, prefers_dual, prefers_matrix, prefers_row_space
from polyak.solvers.stream.one_pass import filtered_pass, pilot_size, preconditioned_pass
from polyak.solvers.working_set import WorkingSets, suits_working_sets

_FOLLOWING = 300  # passes from a neighbour's solution, after which the surer methods get their turn


def solve(problem: Problem, monitor: Monitor, theta: np.ndarray | None = None) -> Solution:
    """Minimise, from theta if one is given."""
    resuming = monitor.resumed is not None and monitor.resumed["theta"].shape == problem.free.shape
    if monitor.resumed and resuming:
        theta = monitor.resumed["theta"]
    if is_tiny(problem) and (direct := solve_directly(problem, monitor)):
        return direct
    if theta is None and monitor.remaining < 7 and problem.source.sequential:
        first = _one_pass(problem, monitor)
        if first.converged or monitor.remaining < 1:
            return first
        theta = first.theta
    if _wants_working_sets(problem, monitor):
        return WorkingSets(refine, monitor, problem.start() if theta is None else theta).solve(rounded(problem))
    if theta is None and monitor.budget == np.inf and prefers_row_space(problem):
        solution = solve_in_row_space(problem, monitor, newton_on_everything)
        if solution and is_final(solution, monitor):
            return solution
    # The dual has no use for a start, but is quicker from none than the others are from a neighbour's solution.
    if prefers_dual(problem) and not resuming and interior_cost(problem, monitor) > SMOOTHING:
        solution = dual_ascent(problem, monitor, 300 if problem.loss.kinked else min(300, sure_cost(problem)))
        if is_final(solution, monitor):
            return solution
        theta = solution.theta if solution.gap < 1 else theta
    return refine(problem, monitor, theta)


def solve_sequence(problems: Iterable[Problem], monitor: Monitor) -> Iterator[Solution]:
    """Solve problems that differ only in their penalties, each from where the last one ended."""
    sets: WorkingSets | None = None
    theta, twin, follow = None, None, _Follower()
    for problem in problems:
        if theta is None:
            twin = compressed(problem, monitor)
        problem = replace(twin, penalty=problem.penalty, free=problem.free) if twin else problem
        if not twin and _wants_working_sets(problem, monitor):
            sets = sets or WorkingSets(follow, monitor, problem.start())
            solution = sets.solve(rounded(problem))
        elif is_tiny(problem) or not _Follower.suits(problem):
            solution = solve(problem, monitor, theta)
        else:
            solution = follow(problem, monitor, theta)
        theta = solution.theta
        yield solution


class _Follower:
    """A solver that keeps its Hessian and its last gradient for as long as it is given the same rows and columns."""

    descent: Descent | None = None

    @staticmethod
    def suits(problem: Problem) -> bool:
        return not problem.loss.kinked and prefers_matrix(problem)

    def __call__(self, problem: Problem, monitor: Monitor, theta: np.ndarray | None) -> Solution:
        if not self.suits(problem):
            return refine(problem, monitor, theta)
        if self.descent and self.descent.problem.source is problem.source:
            self.descent.guide.monitor = monitor
            self.descent.retarget(problem)
        else:
            self.descent = newton_descent(problem, monitor, theta)
        solution = self.descent.run(_FOLLOWING)
        if is_final(solution, monitor):
            return solution
        self.descent = None
        return refine(problem, monitor, solution.theta)


def _wants_working_sets(problem: Problem, monitor: Monitor) -> bool:
    wide = problem.source.width > 200 and not (
        prefers_matrix(problem) and problem.source.size > 4 * problem.source.width
    )
    return suits_working_sets(problem) and monitor.budget == np.inf and wide


def _one_pass(problem: Problem, monitor: Monitor) -> Solution:
    if not (prefers_matrix(problem) and newton_guide(problem, monitor).sees_everything):
        return filtered_pass(problem, monitor)
    size = pilot_size(problem)
    if problem.source.size <= size:  # the pilot is all the rows there are
        monitor.spend()
        aside = replace(monitor, budget=np.inf, passes=0.0, history=[], listener=None)
        solution = solve(problem, aside)
        monitor.record(solution.objective, solution.gap)
        return solution
    pilot = solve_sample(problem, monitor, problem.sample(size))
    return preconditioned_pass(pilot.problem, monitor, pilot.theta)
