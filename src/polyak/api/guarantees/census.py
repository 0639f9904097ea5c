"""The one pass over the rows from which every constant follows.

A step sees one row i, with chance pᵢ/n, so its sample of the objective is (ωᵢ/pᵢ)·loss(yᵢ, uᵢ·θ + offsetᵢ) + ½ θᵀΛθ.
Here ωᵢ is the row's weight over the mean weight, uᵢ = (1, xᵢ) without the parameters held at zero, and Λ is the ridge.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polyak.api.guarantees.shapes import shape_everywhere, shape_within
from polyak.engine.advance import squared_lengths
from polyak.engine.loss import CURVATURE, SLOPE, Loss
from polyak.objective.rows import DesignRows
from polyak.solvers.textbook.run import RowSmoothness, importance


class CensusTotals(NamedTuple):
    peaks: np.ndarray  # the largest ‖u‖, and the largest first, second and third derivatives of a sample in θ
    noise: np.ndarray  # Σ p‖g‖² and Σ p‖g‖⁴, for the gradients g at the optimum
    matrices: np.ndarray  # Σ c·uuᵀ, with c each of: ω × the least curvature, ω × that at the optimum, (ω × slope)²/p

    def merge(self, other: "CensusTotals") -> "CensusTotals":
        peaks = np.maximum(self.peaks, other.peaks)
        return CensusTotals(peaks, self.noise + other.noise, self.matrices + other.matrices)


@dataclass(frozen=True)
class Census:
    """This task sums one block of rows, which must not be centred."""

    loss: Loss
    optimum: np.ndarray
    pull: np.ndarray  # Λθ at the optimum
    fixed: np.ndarray  # as one output's parameters: 1 for an absent intercept and for indicators that are held at zero
    smoothness: RowSmoothness
    mean_smoothness: float  # 0 if the draws are uniform
    radius: float | None
    with_matrices: bool

    @np.errstate(all="ignore")
    def __call__(self, rows: DesignRows) -> CensusTotals:
        chances = importance(self.smoothness(rows.block), self.mean_smoothness)
        weights, squares = rows.weights / (self.smoothness.mean_weight * chances), np.empty(rows.size)
        squared_lengths(rows.block.rows, squares)
        squares += 1 - rows.products(self.fixed)[0]
        lengths, shape = np.sqrt(squares), shape_everywhere(self.loss)
        if self.radius is not None:
            shape = shape_within(self.loss, rows.block, self.radius * lengths)
        limits = enumerate((shape.slope, shape.most_curvature, shape.twist), 1)
        derivatives = [np.where(lengths > 0, weights * limit * lengths**order, 0) for order, limit in limits]

        terms = rows.terms(self.loss, self.optimum)
        slopes = weights * terms[SLOPE]
        crossed = (slopes * rows.products(self.pull)).sum(axis=0)
        noise = np.maximum((slopes**2).sum(axis=0) * squares + 2 * crossed + np.vdot(self.pull, self.pull), 0)
        factors = (weights * shape.least_curvature, weights * terms[CURVATURE, 0], slopes[0] ** 2)
        matrices = np.array([rows.gram(chances * factor) for factor in factors if self.with_matrices])
        peaks = np.max([lengths, *derivatives], axis=1, initial=0)
        return CensusTotals(peaks, np.array([noise, noise**2]) @ chances, matrices)
