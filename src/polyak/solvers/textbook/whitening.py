"""A change of variables under which plain gradient steps work on raw columns."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polyak.engine.loss import CURVATURE
from polyak.engine.rows import Coded, Dense, Sparse, frozen
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.textbook.settings import Method

_ROTATION_LIMIT, _DENSE_VALUES = 1000, 200_000_000  # columns and values, beyond which a dense copy costs too much
_SAMPLE_ROWS = 50_000  # 50 for each column at that limit, which gives a covariance to within about a third
_NULL = 1e-13  # an eigenvalue, as a share of the largest, that rounding could have made; none counts as less
_LEAST_CURVATURE = 1e-12  # keeps the ridge's share finite where the loss is flat at the start
_TILE_ROWS = 4096  # rotated at a time, so that no second copy of the block is made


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
        # The theorems cover independent draws only in coordinates that owe nothing to chance.
        every_row = method.draws_independently and design.in_memory
        working, change = _whiten(problem, design.sample(design.size if every_row else _SAMPLE_ROWS))
        return working, working.start(), change
    working, zero = replace(problem, design=design.uncentred()), problem.penalty.clip(np.zeros(problem.free.shape))
    return working, zero, Change(-design.centring.centre, np.ones(design.width))


def _whiten(problem: Problem, rows: DesignRows) -> tuple[Problem, Change]:
    """Pose the problem on a transformed copy of its rows.

    Narrow rows are centred and decorrelated, in a basis in which the ridge is still diagonal. Under an l1 penalty
    or bounds they are only centred and scaled, and wide rows only scaled, which keeps their zeros.
    """
    source, penalty, sample = problem.design.source, problem.penalty, rows.block
    curvatures = 1.0 if problem.loss.kinked else rows.terms(problem.loss, problem.start(), 1.0)[CURVATURE]
    curvature = max(float(np.mean(curvatures)), _LEAST_CURVATURE)
    shares = rows.weights / sample.total_weight
    ridge, active = penalty.l2[1:] / curvature, problem.movable[1:]
    narrow = source.width <= _ROTATION_LIMIT and source.size * source.width <= max(_DENSE_VALUES, source.stored)

    moments = rows.moments(shares[None])[0]
    if not np.isfinite(moments).all():
        problem.design.check_finite()
    means = moments[0, 1:] * (problem.design.has_intercept and (narrow or isinstance(sample.rows, Dense)))
    variances = np.maximum(moments[1, 1:] - means**2, 0)
    if not (narrow or isinstance(sample.rows, Dense)):
        # A rare column scaled to unit variance would make its few rows enormous, so use the size of its entries.
        variances *= sample.size / np.maximum(rows.extents()[0], 1)
        variances[variances == 0] = np.median(variances[variances > 0]) if variances.any() else 1
    scale = active / np.sqrt(np.where(variances + ridge > 0, variances + ridge, 1))
    centre = problem.design.centring.centre + means

    if narrow and penalty.smooth and (problem.free[:, 1:] == active)[problem.free.any(axis=1)].all():
        covariance = rows.gram(shares)[1:, 1:] - np.outer(means, means) + np.diag(ridge)
        covariance[np.diag_indices_from(covariance)] += variances + ridge == 0
        sizes, directions = np.linalg.eigh((covariance * scale * scale[:, None])[np.ix_(active, active)])
        basis = np.zeros((len(active), len(sizes)))
        basis[active] = scale[active, None] * directions / np.sqrt(np.maximum(sizes, _NULL * sizes.max(initial=1)))
        l2, turn = np.linalg.eigh(basis.T @ (penalty.l2[1:, None] * basis))
        basis = basis @ turn
        free = np.column_stack([problem.free[:, :1], np.outer(problem.free.any(axis=1), np.ones(len(l2), bool))])
        new_penalty = Penalty.of(len(l2), np.maximum(l2, 0))
        change, back = partial(_rotate, rows.centring, means, basis), Change(means, basis)
    else:
        scale, free = np.where(active, scale, 1), problem.free
        if isinstance(sample.rows, Coded) and not narrow:
            scale[sample.rows.numbers.shape[1] :] = 1
        factors = np.r_[1, scale]
        new_penalty = Penalty(
            penalty.l2 * factors**2, penalty.l1 * factors, penalty.lower / factors, penalty.upper / factors
        )
        change = partial(_rotate, rows.centring, means, scale) if narrow else partial(_rescale, centre, scale)
        back = Change(means, scale)
    return replace(problem, design=problem.design.map(change, centred=False), penalty=new_penalty, free=free), back


def _rotate(centring: Centring, means: np.ndarray, basis: np.ndarray, block: Block) -> Block:
    out = np.empty((block.size, basis.shape[-1]))
    for start in range(0, block.size, _TILE_ROWS):
        stop = min(start + _TILE_ROWS, block.size)
        centred = DesignRows(block.between(start, stop), centring).dense()[:, 1:] - means
        out[start:stop] = centred @ basis if basis.ndim == 2 else centred * basis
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
