"""Give a cheap method as long as a sure one would take, then switch: neither choice can cost much over double."""

from dataclasses import replace
from functools import partial

import numpy as np

from polyak.io.block import ABSENT
from polyak.objective.certificate import can_certify
from polyak.objective.problem import Problem
from polyak.solvers import costs
from polyak.solvers.descent import Descent
from polyak.solvers.diagonal import DiagonalGuide
from polyak.solvers.interior import interior_point
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.pilot import newton_descent, rounded
from polyak.solvers.row_space import has_few_rows, solve_in_row_space
from polyak.solvers.shapes import allows_matrix, newton_guide, prefers_matrix

PATIENCE = 3000  # passes before giving up, when the caller sets no limit
_FALLBACK_MATRIX = 1500  # a Hessian this size is worth having once a diagonal one has failed, however few the rows
SMOOTHING = 200  # passes that it usually takes to close in on a kink by any other method than interior points
_INTERIOR_ROWS = 2_000_000  # the interior-point method keeps some thirty numbers for each


def refine(problem: Problem, monitor: Monitor, theta: np.ndarray | None) -> Solution:
    cost, kinked = interior_cost(problem, monitor), problem.loss.kinked
    if cost == np.inf:
        return _descend(problem, monitor, theta, PATIENCE if monitor.budget == np.inf else np.inf)
    descent = partial(_descend, problem, monitor, theta, max(cost / 2, SMOOTHING) if kinked else max(cost / 4, 60))
    interior = partial(_interior, replace(problem, loss=problem.loss.smoothed(0.0)), monitor)
    rebuilds = (30 if problem.penalty.smooth else 200) * newton_guide(problem, monitor).cost
    # Rows that rest on a corner lend Newton's method a curvature that one more step would take away.
    doubtful = not (kinked or monitor.rough) and can_certify(problem) and costs.is_cheap(problem)
    solutions = []
    for attempt in (interior, descent) if kinked and cost < SMOOTHING + rebuilds else (descent, interior):
        solutions.append(attempt())
        if is_final(solutions[-1], monitor) and (solutions[-1].certified or attempt is interior or not doubtful):
            return solutions[-1]
    return min(solutions, key=lambda solution: solution.objective)


def _interior(problem: Problem, monitor: Monitor) -> Solution:
    if has_few_rows(problem) and 2 * problem.source.size < problem.source.width:
        solution = solve_in_row_space(problem, monitor, interior_point)
        if solution and solution.converged:
            return solution
    return interior_point(problem, monitor)


def interior_cost(problem: Problem, monitor: Monitor) -> float:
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
    else:
        descent = newton_descent(problem, monitor, theta)
    switch = np.inf if descent.guide.sees_everything else sure_cost(problem)
    solution = descent.run(min(switch, patience))
    if switch >= patience or is_final(solution, monitor):
        return solution

    thorough = partial(newton_on_everything, patience=patience)
    if has_few_rows(problem) and not allows_matrix(problem):
        restated = solve_in_row_space(problem, monitor, thorough)
        if restated and restated.objective <= solution.objective + monitor.allowance(restated.objective) / 2:
            return restated
    if allows_matrix(problem, _FALLBACK_MATRIX):
        return thorough(descent.problem, monitor, solution.theta)
    return descent.run(patience)


def newton_on_everything(
    problem: Problem, monitor: Monitor, theta: np.ndarray | None = None, patience: float = PATIENCE
) -> Solution:
    """With a Hessian that couples all the parameters, even those of different classes."""
    guide = newton_guide(problem, monitor, thorough=True)
    return Descent(guide, problem.start() if theta is None else theta).run(patience)


def sure_cost(problem: Problem) -> float:
    """In passes, what Newton's method would cost on the columns or on the rows; infinite if neither is possible."""
    rebuilds = 1 if problem.loss.quadratic else 6
    if has_few_rows(problem) and not allows_matrix(problem):
        return max(20, costs.row_space(problem, rebuilds) / costs.one_pass(problem))
    if allows_matrix(problem, _FALLBACK_MATRIX):
        return max(20, rebuilds * newton_guide(problem, Monitor(), thorough=True).cost)
    return np.inf


def is_final(solution: Solution, monitor: Monitor) -> bool:
    return solution.converged or monitor.remaining < 4 or solution.objective <= monitor.good_enough
