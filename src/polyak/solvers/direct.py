"""Tiny least-squares problems, solved by a factorisation and then refined from their residuals.

Where the columns are nearly dependent it is QR, which keeps twice as many digits as any method that forms XᵀX.
"""

from collections.abc import Callable

import numpy as np
from scipy.linalg import lapack

from polyak.objective.cholesky import Cholesky
from polyak.objective.problem import Problem
from polyak.solvers.driver import Stop
from polyak.solvers.monitor import Monitor, Solution

_Factorised = tuple[np.ndarray, Callable[[np.ndarray], np.ndarray], str]  # a solution, H⁻¹ times a vector, a name

_TINY = 2_000_000  # rows × columns²
_SOUND = 1e-6  # the least eigenvalue, at a unit diagonal, at which XᵀX leaves ten digits
_SINGULAR = 1e-14  # a pivot of this share of its column's size is rounding
_GAP_ROUNDING, _TARGET_ROUNDING = 1e-14, 1e-22  # shares of the objective, and of the targets' mean square


def is_tiny(problem: Problem) -> bool:
    design, penalty = problem.design, problem.penalty
    small = (design.size + design.width) * (design.width + 1) ** 2 <= _TINY and design.in_memory
    return bool(small and problem.loss.quadratic and penalty.smooth and not penalty.blocks and problem.free.any())


def solve_directly(problem: Problem, monitor: Monitor, start: np.ndarray | None = None) -> Solution | None:
    """Return None if the solution is not unique. A start is of no use to it."""
    design, l2 = problem.design, problem.penalty.l2
    rows = design.visit()
    y = rows.y - rows.block.offsets if len(rows.block.offsets) else rows.y
    middle, weights = y[len(y) // 2] * design.has_intercept, rows.weights / design.weight
    matrix, right = rows.dense(weights), (y - middle) * np.sqrt(weights)
    if not (found := _by_cholesky(problem, matrix, right) or _by_qr(problem, matrix, right)):
        return None

    theta, solve, method = found
    residual, pull = right - matrix @ theta, l2 * theta
    step = solve(downhill := residual @ matrix - pull)
    objective, goal = float(residual @ residual + pull @ theta) / 2, monitor.goal
    theta += step
    theta[0] += middle
    goal.set_floor(float(right @ right), _TARGET_ROUNDING * float(y @ y) / len(y))
    gap = goal.relative(float(step @ downhill), objective) + _GAP_ROUNDING  # twice the exact gap of a quadratic
    monitor.record(objective, gap)
    reason = "it was solved directly" if gap <= goal.tol else Stop.STUCK.value
    return Solution(theta[None], objective, gap, gap <= goal.tol, gap <= goal.tol, reason, method)


def _by_cholesky(problem: Problem, matrix: np.ndarray, right: np.ndarray) -> _Factorised | None:
    """Return None unless the columns are so far from dependent that one refinement restores every digit."""
    hessian = problem.design.gram().copy() if problem.design.has_gram() else matrix.T @ matrix
    if not np.isfinite(hessian).all():
        return None
    problem.penalty.add_curvature(hessian)
    factor = Cholesky(hessian, problem.free[0])
    if len(factor.live) < np.count_nonzero(problem.free) or factor.smallest_eigenvalue() < _SOUND:
        return None
    return factor.solve(right @ matrix), factor.solve, "Cholesky factorisation"


def _by_qr(problem: Problem, matrix: np.ndarray, right: np.ndarray) -> _Factorised | None:
    if not np.isfinite(matrix).all():
        problem.design.check_finite()
    live, theta = problem.free[0], np.zeros(matrix.shape[1])
    ridge, size = np.diag(np.sqrt(problem.penalty.l2[live])), np.count_nonzero(live)
    whole = np.block([[matrix[:, live], right[:, None]], [ridge, np.zeros((size, 1))]])
    packed = lapack.dgeqrf(whole)[0]
    root = np.asfortranarray(packed[:size, :size])
    # The stored values were themselves rounded, in proportion to their distance from zero.
    least = _SINGULAR * np.abs(np.triu(root)).max(axis=0)
    least += np.finfo(float).eps * np.abs(np.r_[0, problem.design.centring.centre][live])
    if not (np.abs(root.diagonal()) > least).all():
        return None

    def solve(vector: np.ndarray) -> np.ndarray:
        solution = np.zeros(len(vector))
        solution[live] = lapack.dpotrs(root, vector[live])[0]
        return solution

    theta[live] = lapack.dtrtrs(root, packed[:size, size])[0]
    return theta, solve, "QR factorisation"
