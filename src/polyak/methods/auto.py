"""The default method: choose a way to the optimum from the problem's shape, and change it if it proves slow."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from polyak.data.block import ABSENT
from polyak.methods import costs
from polyak.methods.certificate import can_certify
from polyak.methods.compress import compressed
from polyak.methods.descent import Descent
from polyak.methods.diagonal import DiagonalGuide
from polyak.methods.direct import is_tiny, solve_directly
from polyak.methods.dual import dual_ascent
from polyak.methods.interior import interior_point
from polyak.methods.monitor import Monitor, Solution
from polyak.methods.one_pass import filtered_pass, pilot_size, preconditioned_pass
from polyak.methods.pilot import newton_descent, rounded, solve_sample
from polyak.methods.problem import Problem
from polyak.methods.row_space import has_few_rows, solve_in_row_space
from polyak.methods.shapes import allows_matrix, newton_guide, prefers_dual, prefers_matrix
from polyak.methods.working_set import WorkingSets, suits_working_sets

_PATIENCE = 3000  # passes before giving up, when the caller sets no limit
_FALLBACK_MATRIX = 1500  # a Hessian this size is worth having once a diagonal one has failed, however few the rows
_SMOOTHING = 200  # passes that it usually takes to close in on a kink by any other method than interior points
_INTERIOR_ROWS = 2_000_000  # the interior-point method keeps some thirty numbers for each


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
        return WorkingSets(_refine, monitor, problem.start() if theta is None else theta).solve(rounded(problem))
    # The dual has no use for a start, but is quicker from none than the others are from a neighbour's solution.
    if prefers_dual(problem) and not resuming and _interior_cost(problem, monitor) > _SMOOTHING:
        solution = dual_ascent(problem, monitor, 300 if problem.loss.kinked else min(300, _sure_cost(problem)))
        if _is_final(solution, monitor):
            return solution
        theta = solution.theta if solution.gap < 1 else theta
    return _refine(problem, monitor, theta)


def solve_sequence(problems: Iterable[Problem], monitor: Monitor) -> Iterator[Solution]:
    """Solve problems that differ only in their penalties, each from where the last one ended."""
    descent: Descent | None = None
    sets: WorkingSets | None = None
    theta, twin = None, None
    for problem in problems:
        if theta is None:
            twin = compressed(problem, monitor)
        problem = replace(twin, penalty=problem.penalty, free=problem.free) if twin else problem
        if not twin and _wants_working_sets(problem, monitor):
            sets = sets or WorkingSets(_refine, monitor, problem.start())
            solution = sets.solve(rounded(problem))
        elif problem.loss.kinked or is_tiny(problem) or not prefers_matrix(problem):
            solution = solve(problem, monitor, theta)
        else:
            if descent:
                descent.retarget(problem)
            descent = descent or newton_descent(problem, monitor)
            solution = descent.run(_PATIENCE)
        theta = solution.theta
        yield solution


def _refine(problem: Problem, monitor: Monitor, theta: np.ndarray | None) -> Solution:
    """Give a cheap method as long as a sure one would take, then switch: neither choice can cost much over double."""
    cost, kinked = _interior_cost(problem, monitor), problem.loss.kinked
    if cost == np.inf:
        return _descend(problem, monitor, theta, _PATIENCE if monitor.budget == np.inf else np.inf)
    descent = partial(_descend, problem, monitor, theta, max(cost / 2, _SMOOTHING) if kinked else max(cost / 4, 60))
    interior = partial(_interior, replace(problem, loss=problem.loss.smoothed(0.0)), monitor)
    rebuilds = (30 if problem.penalty.smooth else 200) * newton_guide(problem, monitor).cost
    # Rows that rest on a corner lend Newton's method a curvature that one more step would take away.
    doubtful = not (kinked or monitor.rough) and can_certify(problem) and costs.is_cheap(problem)
    solutions = []
    for attempt in (interior, descent) if kinked and cost < _SMOOTHING + rebuilds else (descent, interior):
        solutions.append(attempt())
        if _is_final(solutions[-1], monitor) and (solutions[-1].certified or attempt is interior or not doubtful):
            return solutions[-1]
    return min(solutions, key=lambda solution: solution.objective)


def _interior(problem: Problem, monitor: Monitor) -> Solution:
    if has_few_rows(problem) and 2 * problem.source.size < problem.source.width:
        solution = solve_in_row_space(problem, monitor, interior_point)
        if solution and solution.converged:
            return solution
    return interior_point(problem, monitor)


def _interior_cost(problem: Problem, monitor: Monitor) -> float:
    """In passes; infinite where the method does not apply."""
    applies = problem.loss.corner(ABSENT) and problem.source.resident and problem.source.size <= _INTERIOR_ROWS
    if applies and monitor.budget == np.inf and allows_matrix(problem, _FALLBACK_MATRIX):
        return costs.interior(problem) / costs.one_pass(problem)
    return np.inf


def _descend(problem: Problem, monitor: Monitor, theta: np.ndarray | None, patience: float) -> Solution:
    """With a cheap guide first, and then with a thorough one."""
    problem = rounded(problem)
    if not prefers_matrix(problem):
        descent = Descent(DiagonalGuide(problem, monitor), problem.start() if theta is None else theta)
    elif theta is None:
        descent = newton_descent(problem, monitor)
    else:
        descent = Descent(newton_guide(problem, monitor), theta)
    sure_cost = np.inf if descent.guide.sees_everything else _sure_cost(problem)
    solution = descent.run(min(sure_cost, patience))
    if sure_cost >= patience or _is_final(solution, monitor):
        return solution

    def thorough(problem: Problem, monitor: Monitor, theta: np.ndarray | None = None) -> Solution:
        guide = newton_guide(problem, monitor, thorough=True)
        return Descent(guide, problem.start() if theta is None else theta).run(patience)

    if has_few_rows(problem) and not allows_matrix(problem):
        restated = solve_in_row_space(problem, monitor, thorough)
        if restated and restated.objective <= solution.objective + monitor.allowance(restated.objective) / 2:
            return restated
    if allows_matrix(problem, _FALLBACK_MATRIX):
        return thorough(descent.problem, monitor, solution.theta)
    return descent.run(patience)


def _sure_cost(problem: Problem) -> float:
    """In passes, what Newton's method would cost on the columns or on the rows; infinite if neither is possible."""
    rebuilds = 1 if problem.loss.quadratic else 6
    if has_few_rows(problem) and not allows_matrix(problem):
        return max(20, costs.row_space(problem, rebuilds) / costs.one_pass(problem))
    if allows_matrix(problem, _FALLBACK_MATRIX):
        return max(20, rebuilds * newton_guide(problem, Monitor(), thorough=True).cost)
    return np.inf


def _is_final(solution: Solution, monitor: Monitor) -> bool:
    return solution.converged or monitor.remaining < 4 or solution.objective <= monitor.good_enough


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
