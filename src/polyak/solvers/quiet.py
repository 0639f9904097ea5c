"""The typical loss of the quietest rows that the columns can single out, such as a group on a scale of its own.

The objective is nearly all that of the loudest rows, so a gap that is small beside it may be all of a quiet group's.
A direction v of the parameters picks out rows with the weights (u·v)², and the least mean size of the residuals under
such weights is an eigenvalue. So no group needs a column of its own, which the reference level of a category lacks.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from scipy.linalg import eigh, lapack

from polyak.engine.loss import VALUE
from polyak.objective.cholesky import Cholesky
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows, loss_terms
from polyak.solvers import costs

_Sums = tuple[np.ndarray, np.ndarray]

QUIET_PASSES = 3  # the most that it takes
_QUIET = 10  # times under the mean residual; the parts of one population seldom differ by more
_DWARFING = 1000  # times the loss, which the penalty on one very large coefficient can reach
# Passes that the sums may cost, beyond which they are taken over a sample. A smooth loss's whole fit takes only a few.
_KINKED_COST, _SMOOTH_COST = 4.0, 0.5
_ROWS_A_COLUMN, _MOST_COLUMNS = 10, 1500  # the fewest rows that show a scale, and the largest affordable eigenproblem
_DEPENDENT = 1e-9  # the share of the diagonal that is added to it, for columns that repeat each other
_ROUNDING = 1e-13  # the share of its terms under which a residual, or a sum of them, is that of an exact fit
_LEAST_RESIDUAL = 1e-5  # as a share of the mean, for a row's weight in least squares


def quietest_loss(problem: Problem, theta: np.ndarray) -> float:
    """Return the loss at their mean residual, or infinity if no rows are far quieter than the objective."""
    design, free = problem.design, problem.free[0]
    if design.width > _MOST_COLUMNS or design.size < _ROWS_A_COLUMN * free.sum():
        return np.inf
    total = _summing(problem)
    counts, sizes = total(partial(_plain_and_by_size, theta))
    if not 0 < (mean := sizes[0, 0] / counts[0, 0]) < np.inf:
        return np.inf
    is_dwarfed = problem.penalty.value(theta) > _DWARFING * _loss_at(problem, mean)  # then all the rows are quiet
    bar = mean * _QUIET if is_dwarfed else mean / _QUIET
    used = free & (counts.diagonal() > 0)
    live, jitter = np.ix_(used, used), np.diag(_DEPENDENT * counts.diagonal()[used])
    if not lapack.dpotrf(sizes[live] - bar * counts[live] + mean * jitter)[1]:  # no eigenvalue is so small
        return np.inf
    # A level with one row, or with one target, has only the solver's error for residuals, and no scale. A step of least
    # squares takes that error away, and its weights keep the loud rows from moving the others.
    stiffness, pull = total(partial(_reweighted, theta, _LEAST_RESIDUAL * mean))
    sizes = total(partial(_plain_and_by_size, theta + Cholesky(stiffness, free).solve(pull)))[1][live]
    means, directions = eigh(sizes, counts[live] + jitter, subset_by_value=(-np.inf, bar))
    terms = (np.sqrt(sizes.diagonal()) @ np.abs(directions)) ** 2
    least = means[means > _ROUNDING * np.maximum(terms, mean)].min(initial=np.inf)
    return _loss_at(problem, least) if least < np.inf else np.inf


def _loss_at(problem: Problem, size: float) -> float:
    """The loss of a residual of this size, on its gentler side."""
    return float(loss_terms(problem.loss.smoothed(0.0), np.zeros(2), np.array([[-size, size]]))[VALUE].min())


def _summing(problem: Problem) -> Callable[[Callable[[DesignRows], _Sums]], _Sums]:
    """What sums a task over all the rows, or over as many as are affordable."""
    design, passes = problem.design, _KINKED_COST if problem.loss.kinked else _SMOOTH_COST
    affordable = passes * costs.one_pass(problem) / costs.gram_per_row(problem)
    if (size := int(max(affordable, _ROWS_A_COLUMN * design.width))) >= design.size:
        return design.reduce
    rows = design.sample(size)
    return lambda task: task(rows)


def _plain_and_by_size(theta: np.ndarray, rows: DesignRows) -> _Sums:
    weights, sizes, targets = rows.weights, np.abs(rows.y - rows.margins(theta)[0]), np.abs(rows.y)
    sizes *= sizes > _ROUNDING * np.maximum(targets, targets.sum() / max(rows.size, 1))
    return rows.gram(weights), rows.gram(weights * sizes)


def _reweighted(theta: np.ndarray, least: float, rows: DesignRows) -> _Sums:
    residuals = rows.y - rows.margins(theta)
    weights = rows.weights / np.maximum(np.abs(residuals), least)
    return rows.gram(weights[0]), rows.transposed(weights * residuals)[0]
