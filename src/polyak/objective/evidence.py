"""What the rows say about one block of coefficients, apart from that block's own prior."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from polyak.objective.cholesky import Cholesky
from polyak.objective.penalty import QuadraticBlock

_FLAT = 1e-9  # the rows' share of a direction's precision, under which they say nothing of it
# Strengths run from the first multiple of where the roughest direction is half shrunk, to the second of the smoothest.
_WEAKEST, _STRONGEST = 1e-3, 1e3
_LEAST = 1e-10  # the multiple under which a prior is lost in the rounding of the best informed direction
_GRID_STEP = 0.1  # in the strength's logarithm, which changes no term's degrees of freedom by over 3%
_GROUP_STEP = 0.25  # in the logarithm of a level's curvature, within which levels are taken together
_LEAST_SHARE, _SHARES = 1e-6, 400  # the grid on which the share of that curvature that informs is looked up
_LEAST_LEFT = 0.01  # of the noise, beyond which one term's levels are not believed to explain it in one step


class Evidence(NamedTuple):
    """In the directions `axes`, the rows' precision is `information` and the prior's is strength·`prior`.

    Each direction then stands alone, with the estimate score/(information + strength·prior). So the marginal likelihood
    of any other strength, given those of the other blocks, is a short sum.
    """

    axes: np.ndarray
    information: np.ndarray
    prior: np.ndarray
    scores: np.ndarray

    @classmethod
    def of(cls, block: QuadraticBlock, inverse: np.ndarray, theta: np.ndarray) -> "Evidence":
        """From the block's part of the inverse Hessian, and of the optimum, for one output or for several."""
        shape = np.kron(np.eye(len(theta) // len(block.shape)), block.shape)
        factor = Cholesky(inverse.copy(), np.ones(len(inverse), bool))  # rounding can leave an inverse indefinite
        root = np.tril(factor.root) / factor.scale[:, None]
        prior, turn = eigh(root.T @ shape @ root, driver="evd", check_finite=False)
        used = slice(len(block.constraints) * (len(shape) // len(block.shape)), None)  # the others are held at zero
        prior, turn = np.maximum(prior[used], 0), turn[:, used]
        axes = np.linalg.solve(root.T, turn)
        return cls(axes, np.maximum(1 - block.strength * prior, 0), prior, theta @ axes)

    def informed(self, least: float) -> "Evidence":
        """Keep the axes along which the rows bring over this share of the precision."""
        return Evidence(*(own[..., self.information > least] for own in self))

    def degrees_of_freedom(self, strength: float | np.ndarray) -> np.ndarray:
        return (self.information / self._precisions(strength)).sum(axis=-1)

    def estimates(self, strengths: np.ndarray) -> np.ndarray:
        """A row for each strength, with the optimum along each axis."""
        return self.scores / self._precisions(strengths)

    def strengths(self, down_to: float = np.inf) -> np.ndarray:
        """A grid of all that make a difference, on fixed rungs so that it does not depend on the present one.

        Weaker ones move no estimate. But for levels they still set the deviation, and so the error of whatever varies
        only between levels, and `down_to` takes them in.
        """
        informed = (self.information > _FLAT) & (self.prior > 0)
        halves = np.log(self.information[informed] / self.prior[informed]) if informed.any() else np.zeros(1)
        low, high = halves.min() + np.log(_WEAKEST), halves.max() + np.log(_STRONGEST)
        low = min(low, max(np.log(down_to), halves.max() + np.log(_LEAST)))
        return np.exp(_GRID_STEP * np.arange(np.floor(low / _GRID_STEP), np.ceil(high / _GRID_STEP)))

    def strength_at(self, df: float) -> float:
        """The one on that grid which leaves nearest to these degrees of freedom."""
        strengths = self.strengths()
        return float(strengths[np.abs(self.degrees_of_freedom(strengths) - df).argmin()])

    def log_likelihood(self, strengths: np.ndarray, noise: float) -> np.ndarray:
        """The marginal one, less a constant. `noise` is the dispersion over the total weight."""
        priors = np.multiply.outer(strengths, self.prior) + 1e-300
        precisions = self.information + priors
        return (self.scores**2 / (noise * precisions) + np.log(priors / precisions)).sum(axis=-1) / 2

    def _precisions(self, strengths: float | np.ndarray) -> np.ndarray:
        return self.information + np.multiply.outer(strengths, self.prior) + 1e-300


class LevelEvidence(NamedTuple):
    """The same for the levels of a wide category, taken as independent, in groups that have like information.

    A level's information is the curvature of its rows, less the share that other terms take. That share is taken to be
    the same for every level, and follows from the term's degrees of freedom.
    """

    counts: np.ndarray
    information: np.ndarray
    squares: np.ndarray  # the sum of each group's squared scores

    @classmethod
    def of(cls, curvatures: np.ndarray, levels: np.ndarray, ridge: float, df: float) -> "LevelEvidence":
        """From the levels' optimum under this ridge, at which they have these degrees of freedom."""
        relative = np.maximum(curvatures.ravel() / max(curvatures.max(), 1e-300), _FLAT)
        groups = (np.log(relative) / -_GROUP_STEP).astype(np.intp)
        counts, sums, squares = (np.bincount(groups, own) for own in (None, curvatures.ravel(), levels.ravel() ** 2))
        counts, sums, squares = (own[counts > 0] for own in (counts, sums, squares))
        shares = np.geomspace(_LEAST_SHARE, 1, _SHARES)
        candidates = np.outer(shares, sums / counts)
        share = float(np.interp(df, (candidates / (candidates + ridge)) @ counts, shares))
        information = share * sums / counts
        return cls(counts, information, squares * (information + ridge) ** 2)

    def degrees_of_freedom(self, ridge: float) -> float:
        return float(self.counts @ (self.information / (self.information + ridge)))

    def fisher_information(self, ridge: float) -> float:
        """How sharply the rows settle the ridge's logarithm."""
        return float(self.counts @ (self.information / (self.information + ridge)) ** 2) / 2

    def gains(self, ridges: np.ndarray, ridge: float, noise: float, observations: float = np.inf) -> np.ndarray:
        """The log marginal likelihood of each ridge over that of the present one.

        If the noise is estimated from so many observations, it falls by whatever the levels explain.
        """
        precisions, present = self.information + ridges[:, None], self.information + ridge
        explained = (1 / precisions - 1 / present) @ self.squares / noise
        if observations < np.inf:
            explained = -observations * np.log(np.maximum(1 - explained / observations, _LEAST_LEFT))
        return (explained + np.log(ridges[:, None] / ridge * present / precisions) @ self.counts) / 2
