"""Least squares sees only means and covariances, so a few rows can stand for any number when it is solved often."""

import numpy as np
from scipy.linalg import lapack

from polyak.engine.rows import Dense, frozen
from polyak.io.block import Block
from polyak.objective.hessian import exact_hessian
from polyak.objective.problem import Problem
from polyak.solvers.metric import shift_gradient
from polyak.solvers.monitor import Monitor

_WIDEST = 1000


def compressed(problem: Problem, monitor: Monitor) -> Problem | None:
    """The same objective on two rows for each column, at the mean ± a factor of the covariance. It takes two passes.

    None if that would save nothing, or if the residuals are so small that covariances would lose them to rounding.
    """
    source = problem.source
    if not (problem.loss.quadratic and source.width <= _WIDEST and source.stored > 20 * (source.width + 10) ** 2):
        return None
    start = problem.start()
    point, sums = problem.evaluate(start), exact_hessian(problem, start)
    monitor.spend(2)
    if not (np.isfinite(sums).all() and np.isfinite(point.value)) or start[0, 1:].any() or not problem.all_free:
        return None
    # The last column is the residual at the start, with which the gradient is the other columns' product.
    products = shift_gradient(point.gradient, problem.shift)[0]
    moments = np.block([[sums, products[:, None]], [products, 2 * point.mean_loss]])
    means = moments[0, 1:]
    covariance = moments[1:, 1:] - np.outer(means, means)
    scale = np.sqrt(np.where(covariance.diagonal() > 0, covariance.diagonal(), 1))
    root, pivots, rank, _ = lapack.dpstrf(covariance / scale / scale[:, None], lower=True, tol=1e-13)
    # A category's columns add up to 1, so each costs a rank. Rounding in long sums can hide that from the pivots.
    varies = covariance.diagonal() > 0
    rank = min(rank, varies.sum() - sum(varies[field.start : field.stop].any() for field in problem.categories))
    if len(means) not in pivots[:rank] or root.diagonal()[:rank].min() < 1e-4:
        return None
    spread = np.sqrt(rank) * (np.tril(root[:, :rank])[np.argsort(pivots)] * scale[:, None]).T
    table = means + np.vstack([spread, -spread])
    return problem.on(Block(Dense(frozen(table[:, :-1] + problem.shift)), frozen(start[0, 0] - table[:, -1])))
