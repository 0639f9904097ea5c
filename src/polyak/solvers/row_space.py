"""A ridge problem with few rows and many columns, restated with one column for each row.

The optimum is a combination of the rows, so any rows with the same inner products give the same margins.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from scipy.linalg import lapack, solve_triangular

from polyak.engine.losses import Squared
from polyak.engine.rows import Dense, frozen
from polyak.engine.select import transposed_gram
from polyak.engine.threads import in_parallel
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.metric import unshift_step
from polyak.solvers.monitor import Monitor, Solution

ROW_LIMIT = 3000


def has_few_rows(problem: Problem) -> bool:
    source, penalty = problem.source, problem.penalty
    ridged = penalty.smooth and problem.free[:, 1:].all() and penalty.l2[1:].all()
    return bool(ridged and source.resident and source.size <= min(ROW_LIMIT, source.width))


def shrinks_in_row_space(problem: Problem) -> bool:
    """Whether the restated problem, which is square and dense, would be much the smaller."""
    return has_few_rows(problem) and problem.source.stored > 3 * problem.source.size**2


def solve_in_row_space(
    problem: Problem, monitor: Monitor, solver: Callable[[Problem, Monitor], Solution]
) -> Solution | None:
    """None if the restatement proves unfaithful: inner products lose the smaller columns when units differ wildly."""
    restated, restore = in_row_space(problem)
    monitor.spend(2)
    inner = solver(restated, monitor)
    theta = restore(inner.theta)
    point = replace(problem, loss=inner.loss or problem.loss).evaluate(theta, gradient=False)
    if abs(point.value + point.excess - inner.objective) <= monitor.allowance(inner.objective) / 10:
        return replace(inner, theta=theta, step=None, certified=False, method=f"{inner.method} in the row space")
    return None


def in_row_space(problem: Problem) -> tuple[Problem, Callable[[np.ndarray], np.ndarray]]:
    """The restated problem, whose ridge is 1, and the map that takes its solution back."""
    block, yields = problem.source.resident, 1 / problem.penalty.l2[1:]
    assert block is not None
    products: Any = sum(in_parallel(lambda task: task(), transposed_gram(block.rows, problem.shift, np.sqrt(yields))))
    if not np.isfinite(products).all():
        problem.check_finite()
    root, pivots, rank, _ = lapack.dpstrf(products, lower=True, tol=1e-15 * products.diagonal().max())
    root, order = np.tril(root[:, :rank]), pivots - 1
    rows = Dense(frozen(root[np.argsort(order)]))
    free = np.column_stack([problem.free[:, 0], np.ones((problem.outputs, rank), bool)])
    restated = problem.on(block._replace(rows=rows))
    restated = replace(restated, penalty=Penalty.of(rank, 1.0), free=free, categories=(), known={})

    def restore(solution: np.ndarray) -> np.ndarray:
        theta = np.column_stack([solution[:, 0], np.zeros((problem.outputs, len(yields)))])
        for own, inner in zip(theta, solution, strict=True):
            # Σ aᵢxᵢ is the gradient at zero of a squared loss whose targets are −a.
            shares = np.zeros(block.size)
            shares[order[:rank]] = solve_triangular(root[:rank], inner[1:], lower=True, trans="T")
            plain = problem.on(type(block)(block.rows, frozen(-shares * block.size)))
            sums = Problem.of(plain.source, Squared(), Penalty.of(len(yields))).evaluate(0 * own[None]).gradient[0]
            own[1:] = (sums[1:] - sums[0] * problem.shift) * yields
        return unshift_step(theta, problem.shift)

    return restated, restore
