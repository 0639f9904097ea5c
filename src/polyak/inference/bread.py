"""The sandwich's bread, which is the inverse of the Hessian, kept as a square root."""

from functools import cache, cached_property

import numpy as np
from numpy import uint64
from scipy.linalg import lapack, solve_triangular

from polyak.engine.gram import multiplies_densely
from polyak.engine.jit import kernel
from polyak.engine.rows import Rows, entry, frozen, span
from polyak.inference.sums import TINY, Sums
from polyak.objective.centring import Centring
from polyak.objective.rows import DesignRows

SKETCH = 16  # directions; a squared length is then known to within about a third
_SINGULAR = 1e-13  # a squared pivot, at a unit diagonal, that rounding in a long sum could explain
_DUST = 1e-6  # a smaller part of a null direction, at a unit diagonal, is rounding
_SINGLE_PIVOT = 1e-5  # the least squared pivot that float32 sums leave good to three digits
_SINGLE_RANGE = 1e-20, 1e30  # sums that float32 holds with room to spare


class Bread:
    """root·rootᵀ inverts the Hessian with its ridge. A parameter that is fixed or redundant has a row of zeros."""

    def __init__(
        self, sums: Sums, centring: Centring, free: np.ndarray, ridge: np.ndarray, basis: np.ndarray | None = None
    ) -> None:
        self.centring, self.basis = centring, basis
        matrix = sums.hessian + np.diag(ridge)
        sizes = np.sqrt(np.maximum(matrix.diagonal(), 0))
        triangle, order = _pivoted_cholesky(matrix, sizes * free, _SINGULAR)
        self.rank, self._least_pivot = triangle.shape[1], triangle.diagonal().min(initial=1)
        self.df = float(self.rank)  # the parameters that are fitted, less whatever priors take away
        live, self.root = order[: self.rank], np.zeros((len(free), self.rank))
        if self.rank:
            self.root[live] = lapack.dtrtri(triangle[: self.rank], lower=True)[0].T / sizes[live, None]

        # Each redundant parameter, less the combination of the others that mimics it, is a null direction.
        redundant = order[self.rank :][free[order[self.rank :]]]
        self.null, self._null_sizes = matrix[:, redundant], sizes[redundant]
        if len(redundant):
            self.null = -self.root @ (self.root.T @ self.null)
            self.null[np.abs(self.null) * sizes[:, None] < _DUST * self._null_sizes] = 0
            self.null[redundant, np.arange(len(redundant))] = 1

    def suits_float32(self, sums: Sums) -> bool:
        """Say whether sums like these would be accurate enough, and in range, in single precision."""
        seen = np.array([m.diagonal()[self.root.any(axis=1)] for m in (sums.hessian, sums.meat) if m is not None])
        in_range = ((seen > _SINGLE_RANGE[0]) & (seen < _SINGLE_RANGE[1])).all()
        return bool(in_range and not self.null.size and self._least_pivot**2 > _SINGLE_PIVOT)

    def reported(self, steps: np.ndarray, cancel: bool = False) -> np.ndarray:
        """Restate the columns of `steps` for the reported parameters. `cancel` makes a sum that nearly cancels zero."""
        size = len(self.centring.centre) + 1
        centred = steps.T.reshape(-1, len(steps) // size, size)
        plain = self.centring.uncentred(centred)
        plain = plain if self.basis is None else plain @ self.basis.T
        if cancel:
            terms = Centring(-np.abs(self.centring.centre)).uncentred(np.abs(centred))
            plain = plain * (np.abs(plain) > _DUST * (terms if self.basis is None else terms @ np.abs(self.basis.T)))
        return plain.reshape(len(plain), plain.shape[1] * plain.shape[2]).T

    @cached_property
    def reported_root(self) -> np.ndarray:
        return self.reported(self.root)

    @cached_property
    def variances(self) -> np.ndarray:
        """The diagonal of the inverse, for the reported parameters. It is never quite zero."""
        return np.maximum(np.vecdot(self.reported_root, self.reported_root), TINY)

    @cached_property
    def response(self) -> np.ndarray:
        """A gradient times this is how far it moves each reported parameter, in units of √variances."""
        return self.root @ (self.reported_root.T / np.sqrt(self.variances))

    @cached_property
    def sketch(self) -> np.ndarray:
        """A thin stand-in for the root that keeps squared lengths on average. Null directions make them long."""
        thin = self.root @ _directions(self.rank) if self.rank > SKETCH else self.root
        if not self.null.size:
            return thin
        lengths = _directions(len(self._null_sizes))[:, 0] / (_DUST * self._null_sizes + np.sqrt(_SINGLE_RANGE[0]))
        return np.column_stack([thin, self.null @ lengths])


def square_root(matrix: np.ndarray) -> np.ndarray:
    """Return R, with as few columns as will do, such that RRᵀ is this positive semi-definite matrix."""
    sizes = np.sqrt(np.maximum(matrix.diagonal(), 0))
    triangle, order = _pivoted_cholesky(matrix, sizes, len(matrix) * float(np.finfo(float).eps))
    return triangle[order.argsort()] * sizes[:, None]


def root_along(hessian: np.ndarray, marked: np.ndarray) -> np.ndarray:
    """Return a root of the part of the Hessian that the marked columns span, however alike they are."""
    own = np.flatnonzero(marked)
    if not len(own):
        return hessian[:, :0]
    sizes = np.sqrt(np.maximum(hessian.diagonal()[own], 0))
    triangle, order = _pivoted_cholesky(hessian[np.ix_(own, own)], sizes, _SINGULAR)
    live = order[: triangle.shape[1]]
    scaled = hessian[own[live]] / sizes[live, None]
    return np.asarray(solve_triangular(triangle[: len(live)], scaled, lower=True, check_finite=False).T)


def project(rows: DesignRows, matrix: np.ndarray, directions: np.ndarray | None = None) -> np.ndarray:
    """Return (direction ⊗ u)·matrix for each row u, at a cost in proportion to the values that it stores."""
    directions = np.ones((1, rows.size)) if directions is None else directions
    if multiplies_densely(rows.block.rows):
        tile = rows.dense(kind=matrix.dtype)
        if len(directions) > 1 or (directions != 1).any():
            tile = (directions.T[:, :, None].astype(tile.dtype) * tile[:, None]).reshape(rows.size, len(matrix))
        return tile @ matrix
    out = np.zeros((rows.size, matrix.shape[1]))
    for factors, part in zip(directions, np.split(matrix, len(directions)), strict=True):
        _add_projections(rows.block.rows, rows.picks, frozen(factors), rows.centring.centre, frozen(part), out)
    return out


@kernel
def _add_projections(
    rows: Rows, picks: np.ndarray, factors: np.ndarray, centre: np.ndarray, matrix: np.ndarray, out: np.ndarray
) -> None:
    for t in range(len(picks)):
        total, line = out[t], matrix[0]
        for c in range(len(total)):
            total[c] += factors[t] * line[c]
        start, stop = span(rows, picks[t])
        for k in range(start, stop):
            j, x = entry(rows, picks[t], k)
            factor, line = factors[t] * (x - centre[j]), matrix[j + uint64(1)]
            for c in range(len(total)):
                total[c] += factor * line[c]


def _pivoted_cholesky(matrix: np.ndarray, sizes: np.ndarray, least: float) -> tuple[np.ndarray, np.ndarray]:
    """Factorise at a unit diagonal, as far as the rank goes, and return the rows' order too. A size of 0 drops one."""
    scale = np.divide(1, sizes, out=np.zeros(len(sizes)), where=sizes > 0)
    packed, order, rank, _ = lapack.dpstrf((matrix * scale * scale[:, None]).T, least, lower=True, overwrite_a=True)
    return packed[:, :rank] * (np.arange(len(matrix))[:, None] >= np.arange(rank)), order - 1


@cache
def _directions(rank: int) -> np.ndarray:
    """These are random, but the same in every fit, so that results do not depend on the seed."""
    return np.random.default_rng(0).normal(size=(rank, SKETCH)) / np.sqrt(SKETCH)
