"""Tiny least-squares problems, solved by QR. That keeps twice as many digits as any method that forms XᵀX."""

import numpy as np
from scipy.linalg import lapack

from polyak.engine.gram import expand
from polyak.engine.rows import frozen
from polyak.objective.problem import Problem, block_margins
from polyak.solvers.metric import unshift_step
from polyak.solvers.monitor import FLOOR, Monitor, Solution

_TINY = 2_000_000  # rows × columns²


def is_tiny(problem: Problem) -> bool:
    source = problem.source
    small = (source.size + source.width) * (source.width + 1) ** 2 <= _TINY
    return bool(small and source.resident and problem.loss.quadratic and problem.penalty.smooth and problem.free.any())


def design_matrix(problem: Problem) -> np.ndarray:
    """The rows as √(weight share)·(1, x − shift)."""
    block = problem.source.resident
    assert block is not None
    matrix = np.empty((block.size, problem.source.width + 1))
    expand(
        block.rows, frozen(np.arange(block.size)), frozen(block.full_weights() / problem.weight), problem.shift, matrix
    )
    if not np.isfinite(matrix).all():
        problem.check_finite()
    return matrix


def hessian_triangle(problem: Problem) -> np.ndarray | None:
    """R, where RᵀR is the Hessian of the free parameters with the ridge, in the upper triangle. None if singular."""
    matrix = _with_ridge(problem)
    root = lapack.dgeqrf(matrix)[0][: matrix.shape[1]]
    return None if _is_singular(root, matrix) else root


def solve_directly(problem: Problem, monitor: Monitor) -> Solution | None:
    """None if the solution is not unique."""
    block, live = problem.source.resident, problem.free[0]
    assert block is not None
    y = block.y - block.offsets if len(block.offsets) else block.y
    centre = y[len(y) // 2] * problem.has_intercept
    matrix = _with_ridge(problem)
    shares = np.sqrt(block.full_weights() / problem.weight)
    goal = np.r_[(y - centre) * shares, np.zeros(live.sum())]
    packed = lapack.dgeqrf(np.column_stack([matrix, goal]))[0]
    size = matrix.shape[1]
    root = np.asfortranarray(packed[:size, :size])
    if _is_singular(root, matrix):
        return None
    solution = lapack.dtrtrs(root, packed[:size, size])[0]
    residual = goal - matrix @ solution
    whitened = lapack.dtrtrs(root, residual @ matrix, trans=1)[0]

    theta = np.zeros(problem.free.shape)
    theta[0, live] = solution
    unshift_step(theta, problem.shift)[0, 0] += centre
    if problem.has_intercept:  # undoing the centring can cost it digits, which a step of refinement gives back
        misses = np.r_[(block.y - block_margins(block, theta)[:, 0]) * shares, residual[block.size :]]
        correction = np.zeros(theta.shape)
        correction[0, live] = lapack.dpotrs(root, misses @ matrix)[0]
        theta += unshift_step(correction, problem.shift)
    objective = float(residual @ residual) / 2
    monitor.floor = monitor.floor or max(FLOOR * float(goal @ goal), 1e-22 * float(y @ y) / len(y))
    # Half this squared norm is the gap of a quadratic exactly. The rest covers rounding.
    gap = monitor.relative(float(whitened @ whitened), objective) + 1e-14
    monitor.spend()
    monitor.record(objective, gap)
    close = gap <= monitor.tol
    reason = "it was solved directly" if close else "rounding error stops any further progress"
    return Solution(theta, objective, gap, close, close, reason, "QR factorisation")


def _with_ridge(problem: Problem) -> np.ndarray:
    live = problem.free[0]
    return np.vstack([design_matrix(problem)[:, live], np.diag(np.sqrt(problem.penalty.l2[live]))])


def _is_singular(root: np.ndarray, matrix: np.ndarray) -> bool:
    return not (np.abs(root.diagonal()) > 1e-13 * np.abs(matrix).max(axis=0)).all()
