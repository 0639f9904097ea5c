"""A change of variables under which plain gradient steps work on raw columns."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from polyak.engine.gram import expand
from polyak.engine.loss import CURVATURE
from polyak.engine.rows import Coded, Dense, Sparse, frozen
from polyak.engine.threads import in_parallel, thread_count
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.cholesky import Cholesky
from polyak.objective.hessian import choose, over_sample
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.textbook.settings import Method

_ROTATION_LIMIT, _DENSE_VALUES = 1000, 200_000_000  # columns and values, beyond which a dense copy costs too much
_SAMPLE_ROWS = 50_000  # 50 for each column at that limit, which gives a covariance to within about a third
_NULL = 1e-13  # for each column: the variance that rounding could give a combination of them, which is added to all
_CURVATURE_ROWS, _LEAST_CURVATURE = 2000, 1e-12  # the second keeps the ridge's share finite where the loss is flat
_TILE_VALUES, _FEWEST_TILE_ROWS, _TASK_TILES = 65_536, 512, 256  # Ctrl-C is heard between tasks
# float32 halves the time and the memory of a large copy. Its rounding is far under the noise of a method that keeps no
# table, unless the basis magnifies it by more than this gain, or the variances are beyond its range.
_FEWEST_COARSE_VALUES, _LARGEST_GAIN, _COARSE_RANGE = 2_000_000, 1e3, 1e40


class Change(NamedTuple):
    """The new columns are (x − centre)·basis, for the design's own x. A vector stands for a diagonal basis."""

    centre: np.ndarray
    basis: np.ndarray

    def restore(self, theta: np.ndarray) -> np.ndarray:
        w = theta[:, 1:] @ self.basis.T if self.basis.ndim == 2 else theta[:, 1:] * self.basis
        return np.concatenate([theta[:, :1] - w @ self.centre[:, None], w], axis=1)

    def enter(self, theta: np.ndarray) -> np.ndarray:
        w = theta[:, 1:]
        if self.basis.ndim == 1:
            return np.column_stack([theta[:, 0] + w @ self.centre, w / self.basis])
        sizes = np.abs(self.basis).max(axis=1, keepdims=True) + 1e-300  # so that no column's unit decides the rank
        inside = np.linalg.lstsq(self.basis / sizes, w.T / sizes)[0].T
        return np.column_stack([theta[:, 0] + inside @ self.basis.T @ self.centre, inside])


def coordinates_for(problem: Problem, method: Method) -> tuple[Problem, np.ndarray, Change]:
    """Return the problem on the rows that the method steps on, its start there, and the change that leads there.

    The textbooks start at zero, in the data's own units. A preconditioned run starts at the model with no columns.
    """
    design = problem.design
    if method.precondition:
        working, change = _whiten(problem, method)
        return working, working.start(), change
    working, zero = replace(problem, design=design.uncentred()), problem.penalty.clip(np.zeros(problem.free.shape))
    return working, zero, Change(-design.centring.centre, np.ones(design.width))


def _whiten(problem: Problem, method: Method) -> tuple[Problem, Change]:
    """Pose the problem on a transformed copy of its rows.

    Narrow rows are centred and decorrelated, in a basis in which the ridge is still diagonal. Under an l1 penalty
    or bounds they are only centred and scaled, and wide rows only scaled, which keeps their zeros.
    """
    design, penalty, active = problem.design, problem.penalty, problem.movable[1:]
    narrow = design.width <= _ROTATION_LIMIT and design.size * design.width <= max(_DENSE_VALUES, design.stored)
    rotates = narrow and penalty.smooth and (problem.free[:, 1:] == active)[problem.free.any(axis=1)].all()
    # The theorems cover independent draws only in coordinates that owe nothing to chance, or to rounding.
    is_exact = method.draws_independently and design.in_memory
    rows = _sample(problem, design.size if is_exact else _SAMPLE_ROWS, in_place=narrow)
    ridge, total = penalty.l2[1:] / _mean_curvature(problem, rows), rows.weights.sum()

    with np.errstate(all="ignore"):
        if rotates:
            gram = over_sample([rows], lambda part: part.gram(part.weights / total), rows.size * design.width)
        sums, squares = (gram[0], gram.diagonal()) if rotates else rows.moments(rows.weights[None] / total)[0]
    if not np.isfinite(squares).all():
        design.check_finite()
    is_centred = narrow or isinstance(design.storage, Dense)
    means = sums[1:] * (design.has_intercept and is_centred)
    variances = np.maximum(squares[1:] - means**2, 0)
    if not is_centred:
        # A rare column scaled to unit variance would make its few rows enormous, so use the size of its entries.
        variances *= rows.size / np.maximum(rows.extents()[0], 1)
        variances[variances == 0] = np.median(variances[variances > 0]) if variances.any() else 1
    variances = np.where(variances + ridge > 0, variances + ridge, 1)
    scale = np.where(active, 1 / np.sqrt(variances), 1)

    if rotates:
        covariance = gram[1:, 1:] - np.outer(means, means)
        covariance[np.diag_indices_from(covariance)] = variances
        basis, l2 = _decorrelating(covariance * scale * scale[:, None], penalty.l2[1:] * scale**2, active)
        is_coarse = not (is_exact or method.safe_step) and design.stored > _FEWEST_COARSE_VALUES
        is_coarse &= bool(np.abs(basis).max(initial=0) < _LARGEST_GAIN and _is_moderate(variances))
        free = np.column_stack([problem.free[:, :1], np.outer(problem.free.any(axis=1), np.ones(len(l2), bool))])
        back, new_penalty = Change(means, scale[:, None] * basis), Penalty.of(len(l2), l2)
    else:
        if isinstance(storage := design.storage, Coded) and not narrow:
            scale[storage.numbers.shape[1] :] = 1
        factors, free, back, is_coarse = np.r_[1, scale], problem.free, Change(means, scale), False
        new_penalty = Penalty(
            penalty.l2 * factors**2, penalty.l1 * factors, penalty.lower / factors, penalty.upper / factors
        )
    change = partial(_rescale, design.centring.centre + means, scale)
    if narrow:
        change = partial(_rotate, design.centring, back, np.float32 if is_coarse else np.float64, design.in_memory)
    return replace(problem, design=design.map(change, centred=False), penalty=new_penalty, free=free), back


def _sample(problem: Problem, size: int, in_place: bool) -> DesignRows:
    design = problem.design
    if not (in_place and design.in_memory and size < design.size):
        return design.sample(size)
    return design.visit(0).take(choose(np.full(design.size, size / design.size), (problem.seed << 40) % 2**62))


def _mean_curvature(problem: Problem, rows: DesignRows) -> float:
    if problem.loss.kinked or not problem.penalty.l2.any():  # it only sets the ridge's share
        return 1.0
    few = rows.take(slice(None, None, 1 + rows.size // _CURVATURE_ROWS))
    return max(float(few.terms(problem.loss, problem.start(), 1.0)[CURVATURE].mean()), _LEAST_CURVATURE)


def _decorrelating(correlations: np.ndarray, l2: np.ndarray, active: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a basis for the active columns in which they have unit covariance, and the ridge, which is diagonal."""
    kept, basis = correlations[np.ix_(active, active)], np.zeros((len(active), np.count_nonzero(active)))
    if not len(kept):
        return basis, l2[active]
    kept.flat[:: len(kept) + 1] += _NULL * len(kept)
    basis[active] = np.tril(lapack.dtrtri(Cholesky(kept, active[active]).root, lower=True)[0]).T
    if not l2.any():
        return basis, l2[active]
    ridged = np.sqrt(l2)[:, None] * basis
    l2, turn = np.linalg.eigh(ridged.T @ ridged)
    return basis @ turn, np.maximum(l2, 0)


def _is_moderate(variances: np.ndarray) -> bool:
    return bool(((variances > 1 / _COARSE_RANGE) & (variances < _COARSE_RANGE)).all())


def _rotate(centring: Centring, change: Change, dtype: type, threaded: bool, block: Block) -> Block:
    """Work through the rows a cacheful at a time, so that no second copy of the block is made."""
    (means, basis), width = change, len(change.basis)
    out: np.ndarray = np.empty((block.size, basis.shape[-1]), dtype)
    length = max(_TILE_VALUES // (width + 1), _FEWEST_TILE_ROWS)
    picks, ones = frozen(np.arange(block.size), np.int64), frozen(np.ones(length))
    # The leading 1 of each expanded row takes the means off.
    matrix: np.ndarray | None = np.vstack([-means @ basis, basis]).astype(dtype) if basis.ndim == 2 else None

    @np.errstate(all="ignore")  # a value that is not finite is named once it spoils a sum
    def fill(piece: range) -> None:
        tile: np.ndarray = np.empty((length, width + 1), dtype)
        for start in piece:
            own = picks[start : start + length]
            expand(block.rows, own, ones, centring.centre, part := tile[: len(own)])
            if matrix is None:
                np.multiply(part[:, 1:] - means, basis, out=out[start : start + length])
            else:
                np.matmul(part, matrix, out=out[start : start + length])

    starts = range(0, block.size, length)
    share = min(-(-len(starts) // thread_count()), _TASK_TILES) or 1
    list((in_parallel if threaded else map)(fill, [starts[k : k + share] for k in range(0, len(starts), share)]))
    return block._replace(rows=Dense(frozen(out)))


def _rescale(centre: np.ndarray, scale: np.ndarray, block: Block) -> Block:
    rows = block.rows
    if isinstance(rows, Sparse):
        rows = Sparse.join([rows])
        rows = rows._replace(values=frozen((rows.values - centre[rows.columns]) * scale[rows.columns]))
    else:
        count = rows[0].shape[1]
        rows = type(rows)(frozen((rows[0] - centre[:count]) * scale[:count]), *rows[1:])
    return block._replace(rows=rows)
