"""A Cholesky factorisation that takes any units, and a singular matrix."""

import numpy as np
from scipy.linalg import lapack

_LEAST_PIVOT = 1e-7  # its square is about the rounding in a matrix with a unit diagonal
_FIRST_JITTER = 1e-13  # added to the diagonal, and then a hundred times more until the pivots are sound


class Cholesky:
    """The Cholesky factor of a matrix scaled to a unit diagonal, over those parameters that can move."""

    def __init__(self, matrix: np.ndarray, free: np.ndarray) -> None:
        diagonal = matrix.diagonal()
        self.size, [self.live] = len(matrix), (free & (diagonal > 0)).nonzero()
        self.scale = 1 / np.sqrt(diagonal[self.live])
        if not self.scale.all():
            raise FloatingPointError("the Hessian is not finite")
        matrix = matrix if len(self.live) == len(matrix) else matrix[self.live[:, None], self.live]
        matrix *= self.scale
        matrix *= self.scale[:, None]
        self.jitter, self.root = 0.0, matrix
        while len(self.live):
            self.root, failed = lapack.dpotrf(matrix.T, lower=True, clean=False)
            if not failed and self.root.diagonal().min() > _LEAST_PIVOT:
                break
            self.jitter = 100 * self.jitter or _FIRST_JITTER
            matrix.flat[:: len(self.live) + 1] += self.jitter
            if not self.jitter < 1e3:
                raise FloatingPointError("the Hessian is not finite")

    def smallest_eigenvalue(self) -> float:
        """An estimate, in O(d²), that errs on the low side."""
        if self.jitter or not len(self.live):
            return 0.0 if self.jitter else 1.0
        return float(lapack.dpocon(self.root, 1.0, "L")[0])

    def log_determinant(self) -> float:
        return 2 * float(np.log(self.root.diagonal() / self.scale).sum())

    def draw(self, rng: np.random.Generator) -> np.ndarray:
        """A random vector whose covariance is the matrix's inverse."""
        out = np.zeros(self.size)
        if len(self.live):
            out[self.live] = self.scale * lapack.dtrtrs(self.root, rng.normal(size=len(self.live)), True, 1)[0]
        return out

    def inverse(self, positions: np.ndarray) -> np.ndarray:
        """These rows and columns of the inverse, for parameters that can move."""
        among, lower = np.searchsorted(self.live, positions), np.tril(lapack.dpotri(self.root, lower=True)[0])
        part = lower[among][:, among]
        part = part + part.T
        part.flat[:: len(part) + 1] /= 2
        return part * self.scale[among] * self.scale[among, None]

    def solve(self, vector: np.ndarray) -> np.ndarray:
        out = np.zeros(len(vector))
        if len(self.live):
            out[self.live] = self.scale * lapack.dpotrs(self.root, self.scale * vector[self.live], lower=True)[0]
        return out
