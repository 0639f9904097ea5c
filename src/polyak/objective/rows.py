"""Rows of a design that are at hand, and their products with vectors and matrices."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations_with_replacement, pairwise

import numpy as np
from numpy.typing import DTypeLike

from polyak.engine.classes import class_moments, suits_table
from polyak.engine.gram import add_extents, add_moments, expand, gram, picked_margins, squared_lengths
from polyak.engine.loss import CURVATURE, MARGIN, Loss
from polyak.engine.rows import frozen
from polyak.engine.sweep import fill_terms, margins, new_tile
from polyak.io.block import ABSENT, Block
from polyak.objective.centring import Centring


@dataclass(eq=False)
class DesignRows:
    """The rows u = (1, x − centre) of a block, or a subset of them. The centred values are never stored.

    Only stored values are centred, so the centre must be zero for any column that a row leaves out.
    """

    block: Block
    centring: Centring
    subset: np.ndarray | None = None  # positions in the block
    multipliers: np.ndarray | float = 1.0  # how many rows each stands for, if they are a sample

    @classmethod
    def uncentred(cls, block: Block) -> "DesignRows":
        return cls(block, Centring(frozen(np.zeros(block.rows.shape[1]))))

    @cached_property
    def picks(self) -> np.ndarray:
        return frozen(np.arange(self.block.size) if self.subset is None else self.subset, np.int64)

    @property
    def size(self) -> int:
        return self.block.size if self.subset is None else len(self.subset)

    @property
    def y(self) -> np.ndarray:
        return self._picked(self.block.y)

    @property
    def weights(self) -> np.ndarray:
        if len(self.block.weights):
            return self.multipliers * self._picked(self.block.weights)
        return np.full(self.size, self.multipliers, float)

    def take(self, which: np.ndarray | slice) -> "DesignRows":
        """Some of these rows, with no copy of their values."""
        multipliers = self.multipliers[which] if isinstance(self.multipliers, np.ndarray) else self.multipliers
        return DesignRows(self.block, self.centring, self.picks[which], multipliers)

    def split(self, count: int) -> list["DesignRows"]:
        return [self.take(slice(a, b)) for a, b in pairwise(self.size * k // count for k in range(count + 1))]

    def products(self, theta: np.ndarray) -> np.ndarray:
        """u·theta, as [output, row]."""
        if len(theta) > 2 * theta.shape[1]:  # the dense rows are then smaller than the answer
            return theta @ self.dense().T
        plain = self.centring.uncentred(theta)
        if self.subset is None and len(theta) == 1:
            return block_margins(Block(self.block.rows, self.block.y), plain).T
        out = np.empty((len(theta), self.size))
        picked_margins(self.block.rows, self.picks, frozen(plain), out)
        return out

    def margins(self, theta: np.ndarray) -> np.ndarray:
        """u·theta + offset, as [output, row]."""
        products = self.products(theta) if np.count_nonzero(theta) else np.zeros((len(theta), self.size))
        return products + self._picked(self.block.offsets) if len(self.block.offsets) else products

    def terms(self, loss: Loss, theta: np.ndarray, damping: float = 0.0) -> np.ndarray:
        """The rows' margins, losses, slopes and curvatures at theta, unweighted, as [layer, output, row]."""
        return loss_terms(loss, self.y, self.margins(theta), damping)

    def transposed(self, factors: np.ndarray) -> np.ndarray:
        """Σ factor·u for factors[output, row], as [output, 1 + column]."""
        return self.moments(factors)[:, 0]

    def moments(self, factors: np.ndarray) -> np.ndarray:
        """Σ factor·u and Σ factor·u² for factors[output, row], as [output, 2, 1 + column]."""
        if suits_table(self.block.rows, len(factors)):
            out = class_moments(self.block.rows, self.picks, frozen(factors), self.centring.centre)
        else:
            out = np.zeros((len(factors), 2, self.block.rows.shape[1]))
            centre = self.centring.centre if self.centring.moves else ABSENT
            for own, sums in zip(factors, out, strict=True):
                add_moments(self.block.rows, self.picks, frozen(own), centre, sums)
        return np.ascontiguousarray(np.concatenate([factors.sum(axis=1).repeat(2).reshape(-1, 2, 1), out], axis=2))

    def gram(self, factors: np.ndarray, single: bool = False) -> np.ndarray:
        """Σ factor·uuᵀ. `single` allows float32 products, which are twice as fast."""
        if not factors.min(initial=0) < 0:
            return gram(self.block.rows, self.picks, factors, self.centring.centre, single)
        if not factors.max() > 0:
            return -self.gram(-factors, single)
        positive, negative = factors > 0, factors < 0
        total = self.take(positive).gram(factors[positive], single)
        total -= self.take(negative).gram(-factors[negative], single)
        return total

    def block_gram(self, count: int, factors: Callable[[int, int], np.ndarray], single: bool = False) -> np.ndarray:
        """The symmetric matrix of count × count blocks, of which block (a, b) is the `gram` of factors(a, b)."""
        size = self.block.rows.shape[1] + 1
        matrix = np.empty((count, size, count, size))
        for a, b in combinations_with_replacement(range(count), 2):
            matrix[a, :, b] = matrix[b, :, a] = self.gram(factors(a, b), single)
        return matrix.reshape(count * size, count * size)

    def squared_lengths(self, thin: np.ndarray) -> np.ndarray:
        """‖u·thin‖² for a matrix of a few columns. Each row is made dense on the way."""
        return squared_lengths(self.block.rows, self.picks, self.centring.centre, thin)

    def dense(self, factors: np.ndarray | None = None, kind: DTypeLike = np.float64) -> np.ndarray:
        """The matrix whose rows are √factor·u."""
        out = np.empty((self.size, self.block.rows.shape[1] + 1), kind)
        factors = np.ones(self.size) if factors is None else factors
        expand(self.block.rows, self.picks, frozen(factors), self.centring.centre, out)
        return out

    def extents(self) -> np.ndarray:
        """For each column of the whole block, how many rows store it, and its largest centred magnitude."""
        out = np.zeros((2, self.block.rows.shape[1]))
        add_extents(self.block.rows, self.block.size, self.centring.centre, *out)
        return out

    def _picked(self, vector: np.ndarray) -> np.ndarray:
        return vector if self.subset is None else vector[self.subset]


def loss_terms(loss: Loss, y: np.ndarray, z: np.ndarray, damping: float = 0.0) -> np.ndarray:
    """The margins z[output, row] with their losses, slopes and curvatures, as [layer, output, row]."""
    tile = np.empty((4, *z.shape))
    tile[MARGIN] = z
    fill_terms(loss.part, frozen(y), float(damping), tile)
    return tile


def curvature_at_mean(loss: Loss, mean: float) -> float:
    """Under a log link, that of a row whose target and fitted mean are both this."""
    y = np.array([mean], float)
    return float(loss_terms(loss, y, np.log(y)[None])[CURVATURE, 0, 0])


def block_margins(block: Block, theta: np.ndarray) -> np.ndarray:
    """x·w + b + offset for the columns as they are stored, as [row, output]."""
    out = np.empty((block.size, len(theta)))
    margins(block.rows, block.offsets, frozen(theta), new_tile(len(theta), block.rows), out)
    return out


def has_any(columns: Sequence[int] | np.ndarray, block: Block) -> np.ndarray:
    """Mark the rows that have a 1 in any of these columns of indicators."""
    if not len(columns):
        return np.zeros(block.size, bool)
    chosen = np.zeros((1, block.rows.shape[1] + 1))
    chosen[0, 1:][columns] = 1
    return block_margins(block._replace(offsets=ABSENT), chosen)[:, 0] > 0
