"""Tiny least-squares problems, solved by QR. That keeps twice as many digits as any method that forms XᵀX."""

import numpy as np
from scipy.linalg import lapack

from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.driver import Stop
from polyak.solvers.monitor import Monitor, Solution

_TINY = 2_000_000  # rows × columns²
_SINGULAR = 1e-13  # a pivot of this share of its column's largest entry is rounding
_GAP_ROUNDING, _TARGET_ROUNDING = 1e-14, 1e-22  # shares of the objective, and of the targets' mean square


def is_tiny(problem: Problem) -> bool:
    design, penalty = problem.design, problem.penalty
    small = (design.size + design.width) * (design.width + 1) ** 2 <= _TINY and design.in_memory
    return bool(small and problem.loss.quadratic and penalty.smooth and not penalty.blocks and problem.free.any())


def solve_directly(problem: Problem, monitor: Monitor, start: np.ndarray | None = None) -> Solution | None:
    """Return None if the solution is not unique. A start is of no use to it."""
    rows, live, theta = problem.design.visit(), problem.free[0], np.zeros(problem.free.shape)
    y = rows.y - rows.margins(theta)[0]
    middle, matrix = y[len(y) // 2] * problem.design.has_intercept, _with_ridge(problem, rows)
    right = np.concatenate([(y - middle) * np.sqrt(rows.weights / problem.design.weight), np.zeros(matrix.shape[1])])
    packed, size = lapack.dgeqrf(np.column_stack([matrix, right]))[0], matrix.shape[1]
    root = np.asfortranarray(packed[:size, :size])
    if _is_singular(root, matrix):
        return None

    solution = lapack.dtrtrs(root, packed[:size, size])[0]
    residual = right - matrix @ solution
    whitened = lapack.dtrtrs(root, residual @ matrix, trans=1)[0]
    theta[0, live] = solution + lapack.dtrtrs(root, whitened)[0]  # a step of refinement
    theta[0, 0] += middle

    objective, goal = float(residual @ residual) / 2, monitor.goal
    goal.set_floor(float(right @ right), _TARGET_ROUNDING * float(y @ y) / len(y))
    gap = goal.relative(float(whitened @ whitened), objective) + _GAP_ROUNDING  # twice the exact gap of a quadratic
    monitor.record(objective, gap)
    reason = "it was solved directly" if gap <= goal.tol else Stop.STUCK.value
    return Solution(theta, objective, gap, gap <= goal.tol, gap <= goal.tol, reason, "QR factorisation")


def _with_ridge(problem: Problem, rows: DesignRows) -> np.ndarray:
    live, matrix = problem.free[0], rows.dense(rows.weights / problem.design.weight)
    if not np.isfinite(matrix).all():
        problem.design.check_finite()
    return np.concatenate([matrix[:, live], np.diag(np.sqrt(problem.penalty.l2[live]))])


def _is_singular(root: np.ndarray, matrix: np.ndarray) -> bool:
    return not (np.abs(root.diagonal()) > _SINGULAR * np.abs(matrix).max(axis=0)).all()
