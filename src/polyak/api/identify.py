"""What the data cannot determine in an unpenalised fit: aliased columns, and coefficients that run to infinity."""

from functools import partial

import numpy as np
from scipy.linalg import lapack

from polyak.engine.losses import RidgedLogistic
from polyak.io.block import Block
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.direct import is_tiny
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import MATRIX_LIMIT

# The share of a column's sum of squares that the columns before it must leave unexplained.
_GRAM_THRESHOLD, _QR_THRESHOLD = 1e-11, 1e-20


def aliased_parameters(problem: Problem, monitor: Monitor) -> np.ndarray:
    """Mark each unpenalised column that is a linear combination of earlier ones, the intercept coming first."""
    candidates = np.flatnonzero(problem.penalty.exempt & problem.movable)
    aliased, source = np.zeros(problem.free.shape[1], bool), problem.design.source
    if not candidates.any() or source.width >= MATRIX_LIMIT or problem.penalty.has_bounds:
        return aliased
    if is_tiny(problem) and source.resident and source.resident.rows[0].dtype == np.float64:
        aliased[candidates] = _dependent_columns(_matrix(problem)[:, candidates])
        return aliased
    task, within = _gram, np.ix_(candidates, candidates)
    sample = problem.design.sample(max(2000, 4 * source.width)).block
    gram = task(problem.design.rows(sample))
    if not np.isfinite(gram).all():
        problem.design.check_finite()
    dependent = _dependent_in_gram(gram[within])
    if dependent.any() and sample.size < source.size:  # rows outside the sample may yet tell the columns apart
        if monitor.remaining < 5:
            return aliased
        gram = problem.design.reduce(task)
        if not np.isfinite(gram).all():
            problem.design.check_finite()
        dependent = _dependent_in_gram(gram[within])
    aliased[candidates] = dependent
    return aliased


def separated_parameters(problem: Problem, solution: Solution, monitor: Monitor) -> np.ndarray:
    """Mark each coefficient whose optimum is infinite, as [output, parameter].

    At a finite optimum Newton's step has shrunk to nothing. Down an exponential tail it still moves some margins
    by about 1, although it gains next to nothing.
    """
    step, none = solution.step, np.zeros(problem.free.shape, bool)
    settled = solution.gap * solution.objective * problem.design.size < 0.05 * problem.loss.dispersion(
        solution.objective
    )
    if step is None or not (problem.loss.can_separate and problem.penalty.exempt[1:].any() and settled):
        return none
    if monitor.remaining < 2:
        return none
    if problem.design.reduce(partial(_largest_move, step), max) < 0.3:
        return none
    extents = problem.design.reduce(DesignRows.extents, _larger)
    sizes = np.r_[1, extents[1]]
    return (np.abs(problem.design.centring.uncentred(step)) * sizes > 0.15) & problem.penalty.exempt


def separable_below(problem: Problem) -> float:
    """An objective that shows the optimum to be at infinity.

    Under it, every row is on the right side of a classifier, or every zero count has a mean of next to nothing.
    """
    loss, row_loss = problem.loss, np.log(2)
    if isinstance(loss, RidgedLogistic) or not (problem.penalty.is_none and (loss.classifies or loss.can_separate)):
        return -np.inf
    if not loss.classifies:
        few = problem.design.sample(500).block
        if few.y.all():
            return -np.inf
        row_loss = 1e-5 * problem.on(few).evaluate(problem.start(), gradient=False).value
    resident = problem.design.source.resident
    lightest = _lightest(resident) if resident else problem.design.source.reduce(_lightest, min)
    return float(row_loss * lightest / problem.design.weight)


def _dependent_in_gram(gram: np.ndarray) -> np.ndarray:
    if not np.isfinite(gram).all():
        raise FloatingPointError
    scale = 1 / np.sqrt(np.where(gram.diagonal() > 0, gram.diagonal(), np.inf))
    gram = gram * scale * scale[:, None]
    root, failed = lapack.dpotrf(gram, lower=True)
    if not failed and root.diagonal().min() ** 2 > _GRAM_THRESHOLD:
        return np.zeros(len(gram), bool)
    root = np.zeros_like(gram)
    for j in range(len(gram)):  # Cholesky in the columns' own order, passing over each one that adds nothing
        column = gram[j:, j] - root[j:, :j] @ root[j, :j]
        if column[0] > _GRAM_THRESHOLD:
            root[j:, j] = column / np.sqrt(column[0])
    return root.diagonal() == 0


def _dependent_columns(matrix: np.ndarray) -> np.ndarray:
    squares = np.einsum("ij,ij->j", matrix, matrix)
    kept = np.flatnonzero(squares)
    while len(kept):
        pivots = np.zeros(len(kept))
        pivots[: len(matrix)] = lapack.dgeqrf(matrix[:, kept])[0].diagonal() ** 2
        weak = np.flatnonzero(pivots <= _QR_THRESHOLD * squares[kept])
        if not len(weak):
            break
        kept = np.delete(kept, weak[0])
    return ~np.isin(np.arange(len(squares)), kept)


def _largest_move(step: np.ndarray, rows: DesignRows) -> float:
    return float(np.abs(rows.products(step)).max(initial=0))


def _gram(rows: DesignRows) -> np.ndarray:
    return rows.gram(rows.weights)


def _matrix(problem: Problem) -> np.ndarray:
    rows = problem.design.sample(problem.design.size)
    if not np.isfinite(matrix := rows.dense(rows.weights)).all():
        problem.design.check_finite()
    return matrix


def _larger(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.maximum(a, b)


def _lightest(block: Block) -> float:
    return float(block.weights.min()) if len(block.weights) else 1.0
