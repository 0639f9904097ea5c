"""What the rows say about one block of coefficients, apart from that block's own prior."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import eigh

from polyak.objective.penalty import QuadraticBlock

_FLAT = 1e-9  # the rows' share of a direction's precision, under which they say nothing of it
# Strengths run from the first multiple of where the roughest direction is half shrunk, to the second of the smoothest.
_WEAKEST, _STRONGEST = 1e-3, 1e3
_GRID_STEP = 0.1  # in the strength's logarithm, which changes no term's degrees of freedom by over 3%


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
        root = np.linalg.cholesky(inverse)
        prior, turn = eigh(root.T @ shape @ root, driver="evd", check_finite=False)
        used = slice(len(block.constraints) * (len(shape) // len(block.shape)), None)  # the others are held at zero
        prior, turn = np.maximum(prior[used], 0), turn[:, used]
        axes = np.linalg.solve(root.T, turn)
        return cls(axes, np.maximum(1 - block.strength * prior, 0), prior, theta @ axes)

    def degrees_of_freedom(self, strength: float | np.ndarray) -> np.ndarray:
        return (self.information / self._precisions(strength)).sum(axis=-1)

    def estimates(self, strengths: np.ndarray) -> np.ndarray:
        """A row for each strength, with the optimum along each axis."""
        return self.scores / self._precisions(strengths)

    def strengths(self) -> np.ndarray:
        """A grid of all that make a difference, on fixed rungs so that it does not depend on the present one."""
        informed = (self.information > _FLAT) & (self.prior > 0)
        halves = np.log(self.information[informed] / self.prior[informed]) if informed.any() else np.zeros(1)
        low, high = halves.min() + np.log(_WEAKEST), halves.max() + np.log(_STRONGEST)
        return np.exp(_GRID_STEP * np.arange(np.floor(low / _GRID_STEP), np.ceil(high / _GRID_STEP)))

    def log_likelihood(self, strengths: np.ndarray, noise: float) -> np.ndarray:
        """The marginal one, less a constant. `noise` is the dispersion over the total weight."""
        priors = np.multiply.outer(strengths, self.prior) + 1e-300
        precisions = self.information + priors
        return (self.scores**2 / (noise * precisions) + np.log(priors / precisions)).sum(axis=-1) / 2

    def _precisions(self, strengths: float | np.ndarray) -> np.ndarray:
        return self.information + np.multiply.outer(strengths, self.prior) + 1e-300
