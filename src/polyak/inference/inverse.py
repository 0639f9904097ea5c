"""The inverse of the Hessian, kept as a square root, and the products of rows with it."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np
from numpy import uint64
from scipy.linalg import lapack

from polyak.engine.gram import expand, multiplies_densely
from polyak.engine.jit import kernel
from polyak.engine.rows import Rows, entry, frozen, span
from polyak.inference.error_bars import uncentred
from polyak.inference.sums import Sums
from polyak.objective.factor import Factor
from polyak.objective.rows import DesignRows

_SKETCH = 16  # directions; a squared length is then known to within about a third
_SINGLE_LIMIT = 1e-6  # the least eigenvalue, at a unit diagonal, that float32 sums leave good to three digits


@dataclass
class Inverse:
    """root·rootᵀ inverts the Hessian plus diag(prior). Parameters that are fixed or unseen have a row of zeros."""

    root: np.ndarray
    shift: np.ndarray
    prior: np.ndarray  # the ridge, and whatever a singular matrix needed to be factorised
    unseen: np.ndarray  # parameters that are free but have no curvature at all
    forgiving: bool = False  # whether float32 sums would have been accurate enough
    from_rows: bool = False  # whether the root comes from a QR factor, so that XᵀX may be too ill-conditioned to form

    @classmethod
    def of(cls, sums: Sums, shift: np.ndarray, free: np.ndarray, ridge: np.ndarray | float = 0.0) -> "Inverse":
        matrix, prior = sums.hessian.copy(), ridge * free.astype(float)
        matrix.flat[:: len(matrix) + 1] += prior
        factor = Factor(matrix, free)
        live, root, unseen = factor.live, np.zeros((len(free), len(factor.live))), free.copy()
        if len(live):
            root[live] = np.tril(lapack.dtrtri(factor.root, lower=True)[0]).T * factor.scale[:, None]
        prior[live] += factor.jitter / factor.scale**2
        unseen[live] = False
        sizes = np.r_[factor.scale**-2, [] if sums.products is None else sums.products.diagonal()[live]]
        in_range = bool(((sizes > 1e-20) & (sizes < 1e30)).all())
        return cls(root, shift, prior, unseen, in_range and factor.smallest_eigenvalue() > _SINGLE_LIMIT)

    @classmethod
    def of_triangle(cls, triangle: np.ndarray, shift: np.ndarray, free: np.ndarray, ridge: np.ndarray) -> "Inverse":
        """From R, where RᵀR is the Hessian of the free parameters."""
        root = np.zeros((len(free), len(triangle)))
        root[free] = np.triu(lapack.dtrtri(triangle)[0])
        return cls(root, shift, ridge * free, np.zeros(len(free), bool), from_rows=True)

    @property
    def rank(self) -> int:
        return self.root.shape[1]

    @cached_property
    def plain_root(self) -> np.ndarray:
        """The root for the parameters in the data's own units."""
        return uncentred(self.root, self.shift)

    @cached_property
    def diagonal(self) -> np.ndarray:
        return np.vecdot(self.plain_root, self.plain_root)

    @cached_property
    def response(self) -> np.ndarray:
        """A row's gradient times this is how far it moves each parameter, in the data's own units."""
        return self.root @ self.plain_root.T

    @cached_property
    def sketch(self) -> np.ndarray:
        """A thin stand-in for the root that keeps squared lengths on average. An unseen column makes them huge."""
        thin = self.root @ _directions(self.rank) if self.rank > _SKETCH else self.root
        return thin + 1e60 * self.unseen[:, None] if self.rank else 1e60 * self.unseen[:, None]


def project(rows: DesignRows, directions: np.ndarray, shift: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """(direction ⊗ (1, x − shift))·matrix for each row, at a cost in proportion to the values that it stores."""
    stored, picks = rows.block.rows, frozen(rows.picks)
    if multiplies_densely(stored):
        tile = np.empty((len(picks), len(shift) + 1))
        expand(stored, picks, frozen(np.ones(len(picks))), shift, tile)
        if len(directions) > 1 or (directions != 1).any():
            tile = (directions.T[:, :, None] * tile[:, None]).reshape(len(picks), len(matrix))
        return tile @ matrix
    out, parts = np.zeros((len(picks), matrix.shape[1])), matrix.reshape(len(directions), len(shift) + 1, -1)
    for factors, part in zip(directions, parts, strict=True):
        _add_projections(stored, picks, frozen(factors), shift, frozen(part), out)
    return out


@kernel
def _add_projections(
    rows: Rows, picks: np.ndarray, factors: np.ndarray, shift: np.ndarray, matrix: np.ndarray, out: np.ndarray
) -> None:
    for t in range(len(picks)):
        total, line = out[t], matrix[0]
        for c in range(len(total)):
            total[c] += factors[t] * line[c]
        start, stop = span(rows, picks[t])
        for k in range(start, stop):
            j, x = entry(rows, picks[t], k)
            factor, line = factors[t] * (x - shift[j]), matrix[j + uint64(1)]
            for c in range(len(total)):
                total[c] += factor * line[c]


@cache
def _directions(rank: int) -> np.ndarray:
    """Random, but the same in every fit, so that results depend on neither the seed nor the order of the rows."""
    return np.random.default_rng(0).normal(size=(rank, _SKETCH)) / np.sqrt(_SKETCH)
