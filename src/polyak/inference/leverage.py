"""What rows of high leverage do to the sandwich: their residuals are too small, and few of them carry a coefficient.

A row's squared gradient is divided by 1 − h for its leverage h (MacKinnon & White's HC2). If row i gives the share
qᵢ of a coefficient's variance, that variance has about 1 / Σ qᵢ²/(1 − hᵢ) degrees of freedom (Satterthwaite's rule).
For a level of m rows this is m − 1, which makes the interval Student's own.

Leverages sum to the number of parameters, so in a long table few rows have any to speak of. A sketch finds those,
and the others all get the mean leverage.
"""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import numpy as np

from polyak.inference.inverse import Inverse, project
from polyak.inference.sums import Scorer, Sums, pieces
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.centring import Centring
from polyak.objective.rows import DesignRows

NEGLIGIBLE = 0.005  # a leverage that changes no interval by more than 1%
_TILE_VALUES = 1 << 17


class Influence(NamedTuple):
    """Sums over the rows that were treated exactly. The vectors have one entry for each parameter."""

    products: np.ndarray  # to add to the plain ones; already whitened if the inverse is `from_rows`
    information: np.ndarray  # these rows' part of the inverse Hessian's diagonal
    variance: np.ndarray  # Σ q, before scaling to a sum of 1
    concentration: np.ndarray  # Σ q²/(1 − h), likewise
    observations: float


@dataclass(frozen=True)
class Leverage:
    scorer: Scorer
    inverse: Inverse
    inflation: float  # the factor for a row of mean leverage; 0 if there are no plain products, and all rows are exact
    threshold: float
    dispersion: float
    importance: float  # of a typical row

    @classmethod
    def of(cls, scorer: Scorer, sums: Sums, inverse: Inverse) -> "Leverage":
        mean = min(inverse.rank / scorer.outputs / sums.count, 0.5)
        inflation = 0.0 if sums.products is None else 1 / (1 - mean)
        threshold = min(max(3 * mean, NEGLIGIBLE), 0.03)
        expected = max(sums.expected, 1e-300)
        return cls(
            scorer, inverse, inflation, threshold, sums.squares / expected, expected / max(sums.curvature, 1e-300)
        )

    def influence(self, block: Block) -> Influence:
        picks = np.flatnonzero(sketched(self.scorer, self.inverse, block) > self.threshold) if self.inflation else None
        return reduce(add_up, map(self._exactly, pieces(block, self.scorer.shift, picks)))

    def freedom(self, sums: Sums, influence: Influence) -> np.ndarray:
        """The degrees of freedom of each parameter's variance."""
        rest = np.maximum(self.inverse.diagonal - influence.information, 0) / self._unit
        others = sums.count - influence.observations
        concentration = influence.concentration + (3 * rest**2 / others if others >= 1 else 0)  # as for normal columns
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(concentration > 0, (influence.variance + rest) ** 2 / concentration, np.inf)

    @property
    def _unit(self) -> np.ndarray:
        """Keeps fourth powers in range, whatever the columns' units."""
        return np.maximum(self.inverse.diagonal, 1e-300)

    def _exactly(self, rows: DesignRows) -> Influence:
        scorer, inverse = self.scorer, self.inverse
        slopes, curvatures, directions, importance, copies, _ = scorer.scores(rows)
        stiffness, weights = importance * curvatures, np.empty(len(slopes))
        moments, whitened_products = np.zeros((3, len(inverse.root))), np.zeros((inverse.rank,) * 2 * inverse.from_rows)
        length = max(256, _TILE_VALUES // len(inverse.root))
        for start in range(0, len(slopes), length):
            part = slice(start, start + length)
            tile = rows.take(part)
            whitened = project(tile, directions[:, part], scorer.shift, inverse.root)
            leverage = np.minimum(stiffness[part] * np.vecdot(whitened, whitened), 1 - 1e-10)
            # A few rows with equal targets leave no residual, yet they are not free of noise: hence the floor.
            floor = leverage**2 * self.dispersion * curvatures[part]
            squares = np.maximum(slopes[part] ** 2 / (1 - leverage), floor) - self.inflation * slopes[part] ** 2
            weights[part] = copies[part] * importance[part] ** 2 * squares
            if inverse.from_rows:
                whitened_products += (whitened.T * weights[part]) @ whitened
                moves = whitened @ inverse.plain_root.T
            else:
                moves = project(tile, directions[:, part], scorer.shift, inverse.response)
            moves *= np.sqrt(self.importance / self._unit)
            moves *= moves
            information = stiffness[part] * (scorer.outputs / self.importance)
            variance = information * (importance[part] / self.importance)
            moments[:2] += (copies[part] * [information, variance]) @ moves
            moves *= moves
            moments[2] += (copies[part] * variance**2 / (1 - leverage)) @ moves
        products = whitened_products if inverse.from_rows else scorer.products(rows, directions, weights)
        return Influence(products, moments[0] * self._unit, moments[1], moments[2], float(copies.sum()))


def sketched(scorer: Scorer, inverse: Inverse, block: Block) -> np.ndarray:
    """Each row's leverage, roughly."""
    out, length = np.empty(block.size), max(256, _TILE_VALUES // max(16, block.rows.stored // max(block.size, 1)))
    for start in range(0, block.size, length):
        rows = DesignRows(block.between(start, start + length), Centring(scorer.shift))
        scores = scorer.scores(rows)
        thin = project(rows, scores.directions, scorer.shift, inverse.sketch)
        out[start : start + length] = np.einsum("ij,ij->i", thin, thin) * scores.importance * scores.curvatures
    return out
