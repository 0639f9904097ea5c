"""Least squares sees only means and covariances, so a few rows can stand for any number when it is solved often."""

from dataclasses import replace

import numpy as np
from scipy.linalg import lapack

from polyak.engine.rows import Dense, frozen
from polyak.io.block import Block
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Problem

_WIDEST = 1000  # columns
_SHRINKAGE = 20  # how many times the data must exceed a Gram matrix to repay the two passes
_RANK_ROUNDING, _LEAST_PIVOT = 1e-13, 1e-4  # a pivot's square that is rounding, and a pivot that keeps enough digits


def compressed(problem: Problem) -> Problem | None:
    """The same objective on two rows for each column, at the mean ± a factor of the covariance. It takes two passes.

    Return None if that would save nothing, or if the residuals are so small that covariances would lose them.
    """
    design = problem.design
    worthwhile = design.width <= _WIDEST and design.stored > _SHRINKAGE * (design.width + 10) ** 2
    if not (problem.loss.quadratic and worthwhile and problem.all_free) or (start := problem.start())[0, 1:].any():
        return None
    point, sums = problem.evaluate(start), design.reduce(Hessian.at(problem, start).whole)
    if not (np.isfinite(sums).all() and np.isfinite(point.value)):
        return None
    # The last column is the residual at the start, with which the gradient is the other columns' product.
    moments = np.block([[sums, point.gradient.T], [point.gradient[0], 2 * point.mean_loss]])
    means = moments[0, 1:]
    covariance = moments[1:, 1:] - np.outer(means, means)
    varies = covariance.diagonal() > 0
    scale = np.sqrt(np.where(varies, covariance.diagonal(), 1))
    root, pivots, rank, _ = lapack.dpstrf(covariance / scale / scale[:, None], lower=True, tol=_RANK_ROUNDING)
    # A category's columns add up to 1, so each costs a rank. Rounding in long sums can hide that from the pivots.
    rank = min(rank, varies.sum() - sum(varies[field.start : field.stop].any() for field in design.categories))
    if len(means) not in pivots[:rank] or root.diagonal()[:rank].min() < _LEAST_PIVOT:
        return None
    spread = np.sqrt(rank) * (np.tril(root[:, :rank])[np.argsort(pivots)] * scale[:, None]).T
    table = means + np.vstack([spread, -spread])
    block = Block(Dense(frozen(table[:, :-1])), frozen(start[0, 0] - table[:, -1]))
    return replace(problem, design=design.restated(block))
