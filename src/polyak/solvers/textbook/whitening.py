"""A change of variables under which plain gradient steps work on raw columns."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polyak.engine.gram import expand
from polyak.engine.loss import CURVATURE
from polyak.engine.rows import Coded, Dense, Sparse, frozen
from polyak.io.block import Block
from polyak.objective.hessian import Curvature, Picked
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem, column_extents

_ROTATION_LIMIT = 1000  # columns
_DENSE_VALUES = 200_000_000


class Change(NamedTuple):
    """New columns (x − centre)·basis, where a basis that is a vector stands for a diagonal matrix."""

    centre: np.ndarray
    basis: np.ndarray

    def restore(self, theta: np.ndarray) -> np.ndarray:
        w = theta[:, 1:] @ self.basis.T if self.basis.ndim == 2 else theta[:, 1:] * self.basis
        return np.column_stack([theta[:, 0] - w @ self.centre, w])

    def enter(self, theta: np.ndarray) -> np.ndarray:
        w = theta[:, 1:]
        if self.basis.ndim == 1:
            return np.column_stack([theta[:, 0] + w @ self.centre, w / self.basis])
        sizes = np.abs(self.basis).max(axis=1, keepdims=True) + 1e-300  # so that no column's unit decides the rank
        inside = np.linalg.lstsq(self.basis / sizes, w.T / sizes)[0].T
        return np.column_stack([theta[:, 0] + inside @ self.basis.T @ self.centre, inside])


def whiten(problem: Problem, sample: Block) -> tuple[Problem, Change]:
    """The problem on a transformed copy of its rows.

    Narrow rows are centred and decorrelated, in a basis in which the ridge is still diagonal. Under an l1 penalty
    or bounds they are only centred and scaled, and wide rows only scaled, which keeps their zeros.
    """
    source, penalty = problem.source, problem.penalty
    start, rows = problem.start(), Picked.whole(sample)
    terms = rows.terms(problem.loss, start, 1.0)
    curvature = max(float(np.mean(terms[CURVATURE])), 1e-12) if not problem.loss.kinked else 1.0
    plain = Curvature.of_design(problem, sample.total_weight)
    ridge, active = penalty.l2[1:] / curvature, problem.movable[1:]
    narrow = source.width <= _ROTATION_LIMIT and source.size * source.width <= max(_DENSE_VALUES, source.stored)

    moments = plain.moments(rows)[0]
    means = moments[0, 1:] * (problem.has_intercept and (narrow or isinstance(sample.rows, Dense)))
    variances = np.maximum(moments[1, 1:] - means**2, 0)
    if not (narrow or isinstance(sample.rows, Dense)):
        # A rare column scaled to unit variance would make its few rows enormous, so use the size of its entries.
        variances *= sample.size / np.maximum(column_extents(sample)[0], 1)
        variances[variances == 0] = np.median(variances[variances > 0]) if variances.any() else 1
    scale = active / np.sqrt(np.where(variances + ridge > 0, variances + ridge, 1))
    centre = problem.shift + means

    if narrow and penalty.smooth and (problem.free[:, 1:] == active)[problem.free.any(axis=1)].all():
        covariance = plain.blocks(False, rows)[0, 1:, 1:] - np.outer(means, means) + np.diag(ridge)
        covariance[np.diag_indices_from(covariance)] += variances + ridge == 0
        sizes, directions = np.linalg.eigh(covariance * scale * scale[:, None])
        kept = sizes > 1e-13 * sizes.max(initial=0)
        basis = scale[:, None] * directions[:, kept] / np.sqrt(sizes[kept])
        l2, turn = np.linalg.eigh(basis.T @ (penalty.l2[1:, None] * basis))
        basis = basis @ turn
        free = np.column_stack([problem.free[:, :1], np.outer(problem.free.any(axis=1), np.ones(len(l2), bool))])
        new_penalty = Penalty.of(len(l2), np.maximum(l2, 0))
        change, back = partial(_rotate, frozen(problem.shift), means, basis), Change(centre, basis)
    else:
        scale, free = np.where(active, scale, 1), problem.free
        if isinstance(sample.rows, Coded) and not narrow:
            scale[sample.rows.numbers.shape[1] :] = 1
        factors = np.r_[1, scale]
        new_penalty = Penalty(
            penalty.l2 * factors**2, penalty.l1 * factors, penalty.lower / factors, penalty.upper / factors
        )
        change = partial(_rotate, frozen(problem.shift), means, scale) if narrow else partial(_rescale, centre, scale)
        back = Change(centre, scale)
    known = {"targets": problem.targets, "origin": source, "shift": frozen(np.zeros(free.shape[1] - 1))}
    changed = source.map(change)
    changed.width = free.shape[1] - 1
    return replace(problem, source=changed, penalty=new_penalty, free=free, categories=(), known=known), back


def _rotate(shift: np.ndarray, means: np.ndarray, basis: np.ndarray, block: Block) -> Block:
    out = np.empty((block.size, basis.shape[-1]))
    for start in range(0, block.size, 4096):
        picks = frozen(np.arange(start, min(start + 4096, block.size)))
        tile = np.empty((len(picks), len(shift) + 1))
        expand(block.rows, picks, frozen(np.ones(len(picks))), shift, tile)
        centred = tile[:, 1:] - means
        out[picks] = centred @ basis if basis.ndim == 2 else centred * basis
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
