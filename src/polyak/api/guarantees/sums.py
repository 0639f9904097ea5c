"""The one pass over the rows from which every constant follows.

A step sees one row i, drawn uniformly, so its sample of the objective is ωᵢ·loss(yᵢ, uᵢ·θ + offsetᵢ) + ½ θᵀΛθ, where
ωᵢ is the row's weight over the mean weight, uᵢ = (1, xᵢ) without the parameters held at zero, and Λ is the ridge.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polyak.api.guarantees.shapes import shape_everywhere, shape_within
from polyak.engine.advance import squared_lengths
from polyak.engine.gram import gram
from polyak.engine.loss import CURVATURE, SLOPE, Loss
from polyak.engine.rows import frozen
from polyak.io.block import ABSENT, Block
from polyak.objective.rows import DesignRows, block_margins


class Sums(NamedTuple):
    peaks: np.ndarray  # the largest ‖u‖, and the largest first, second and third derivatives of ω·loss in θ
    noise: np.ndarray  # Σ ‖g‖² and Σ ‖g‖⁴, for the gradients g at the optimum
    matrices: np.ndarray  # Σ c·uuᵀ, with c each of: ω × the least curvature, ω × that at the optimum, (ω × slope)²

    def merge(self, other: "Sums") -> "Sums":
        return Sums(np.maximum(self.peaks, other.peaks), self.noise + other.noise, self.matrices + other.matrices)


@dataclass(frozen=True)
class Census:
    """The task of summing one block."""

    loss: Loss
    optimum: np.ndarray
    pull: np.ndarray  # Λθ at the optimum
    intercept: bool
    references: np.ndarray  # indicator columns that are held at zero
    mean_weight: float
    radius: float | None
    with_matrices: bool

    @np.errstate(all="ignore")
    def __call__(self, block: Block) -> Sums:
        rows, weights, squares = (
            DesignRows.uncentred(block),
            block.full_weights() / self.mean_weight,
            self._squares(block),
        )
        lengths = np.sqrt(squares)
        shape = (
            shape_everywhere(self.loss)
            if self.radius is None
            else shape_within(self.loss, block, self.radius * lengths)
        )
        limits = enumerate((shape.slope, shape.most_curvature, shape.twist), 1)
        derivatives = [np.where(lengths > 0, weights * limit * lengths**order, 0) for order, limit in limits]

        terms = rows.terms(self.loss, self.optimum)
        slopes = weights * terms[SLOPE]
        crossed = (slopes * _products(block, self.pull).T).sum(axis=0)
        noise = np.maximum((slopes**2).sum(axis=0) * squares + 2 * crossed + np.vdot(self.pull, self.pull), 0)

        matrices = []
        if self.with_matrices:
            no_shift = frozen(np.zeros(block.rows.shape[1]))
            factors = (weights * shape.least_curvature, weights * terms[CURVATURE, 0], slopes[0] ** 2)
            matrices = [gram(block.rows, rows.picks, factor, no_shift) for factor in factors]
        peaks = np.max([lengths, *derivatives], axis=1, initial=0)
        return Sums(peaks, np.array([noise.sum(), noise @ noise]), np.array(matrices))

    def _squares(self, block: Block) -> np.ndarray:
        squares = np.empty(block.size)
        squared_lengths(block.rows, squares)
        if len(self.references):
            marks = np.zeros((1, block.rows.shape[1] + 1))
            marks[0, 1 + self.references] = 1
            squares -= _products(block, marks)[:, 0]
        return squares + self.intercept


def _products(block: Block, vectors: np.ndarray) -> np.ndarray:
    return block_margins(block._replace(offsets=ABSENT), vectors)
