"""The change of coordinates between rows (1, x) and rows (1, x − centre)."""

import numpy as np


class Centring:
    """Moving the columns' origin changes the intercept of a model, and all but the intercept of a gradient.

    Each method takes [..., output, 1 + column], and may return the array that it was given.
    """

    def __init__(self, centre: np.ndarray) -> None:
        """`centre` is [column], or [output, column]."""
        self.centre, self.moves = centre, bool(np.count_nonzero(centre))

    def centred(self, theta: np.ndarray) -> np.ndarray:
        return self._with_intercept(np.add, theta)

    def uncentred(self, theta: np.ndarray) -> np.ndarray:
        return self._with_intercept(np.subtract, theta)

    def centred_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return self._with_slopes(np.subtract, gradient)

    def _with_intercept(self, combine: np.ufunc, theta: np.ndarray) -> np.ndarray:
        if not self.moves:
            return theta
        moved = theta.copy()
        combine(theta[..., 0], np.vecdot(theta[..., 1:], self.centre), moved[..., 0])
        return moved

    def _with_slopes(self, combine: np.ufunc, gradient: np.ndarray) -> np.ndarray:
        if not self.moves:
            return gradient
        moved = gradient.copy()
        combine(gradient[..., 1:], gradient[..., :1] * self.centre, moved[..., 1:])
        return moved
