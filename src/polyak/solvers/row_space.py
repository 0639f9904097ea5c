"""A ridge problem with few rows and many columns, restated with one column for each row.

The optimum is a combination of the rows, so any rows with the same inner products give the same margins.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.linalg import lapack, solve_triangular

from polyak.engine.rows import Dense, frozen
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.smoothing import sharp

_MOST_ROWS = 3000
_SHRINKAGE = 3  # how many times smaller the square, dense restatement must be to repay making it
_RANK_ROUNDING = 1e-15  # the share of the largest inner product below which a pivot is rounding
_FAITHFUL = 0.1  # the share of the allowance by which the two problems' objectives may differ


def has_few_rows(problem: Problem) -> bool:
    design, ridged = problem.design, problem.penalty.is_ridge and problem.free[:, 1:].all()
    return bool(ridged and design.in_memory and design.size <= min(_MOST_ROWS, design.width))


def shrinks_in_row_space(problem: Problem) -> bool:
    return has_few_rows(problem) and problem.design.stored > _SHRINKAGE * problem.design.size**2


def solve_in_row_space(
    solver: Callable[[Problem, Monitor], Solution], problem: Problem, monitor: Monitor, start: np.ndarray | None = None
) -> Solution | None:
    """Return None if the restatement is unfaithful, as inner products lose small columns beside huge ones."""
    restated, restore = in_row_space(sharp(problem))
    inner = solver(restated, replace(monitor, keeper=None))  # its coefficients would mean nothing to a resumed run
    theta = restore(inner.theta)
    objective = sharp(problem).evaluate(theta, gradient=False).value
    if abs(objective - inner.objective) <= _FAITHFUL * monitor.goal.allowance(inner.objective):
        return replace(inner, theta=theta, step=None, certified=False, method=f"{inner.method} in the row space")
    return None


def in_row_space(problem: Problem) -> tuple[Problem, Callable[[np.ndarray], np.ndarray]]:
    """The restated problem, whose ridge is 1, and the map that takes its solution back."""
    design, variances = problem.design, 1 / problem.penalty.l2[1:]
    products = design.row_products(np.sqrt(variances))
    if not np.isfinite(products).all():
        design.check_finite()
    root, pivots, rank, _ = lapack.dpstrf(products, lower=True, tol=_RANK_ROUNDING * products.diagonal().max())
    root, order = np.tril(root[:, :rank]), pivots - 1
    block = design.visit(0).block._replace(rows=Dense(frozen(root[np.argsort(order)])))

    def restore(solution: np.ndarray) -> np.ndarray:
        shares = np.zeros((problem.outputs, design.size))
        shares[:, order[:rank]] = solve_triangular(root[:rank], solution[:, 1:].T, lower=True, trans="T").T
        return np.column_stack([solution[:, 0], design.visit().transposed(shares)[:, 1:] * variances])

    return problem.in_columns(design.restated(block), Penalty.of(rank, 1.0)), restore
