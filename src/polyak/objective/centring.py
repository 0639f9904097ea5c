"""The change of coordinates between rows (1, x) and rows (1, x − centre)."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np


@dataclass(frozen=True, eq=False)
class Centring:
    """Moving the columns' origin changes the intercept of a model, and all but the intercept of a gradient.

    Each method takes [..., output, 1 + column], and may return the array that it was given.
    """

    centre: np.ndarray  # [column], or [output, column]

    @cached_property
    def moves(self) -> bool:
        return bool(self.centre.any())

    def centred(self, theta: np.ndarray) -> np.ndarray:
        return self._move_intercept(theta, 1.0)

    def uncentred(self, theta: np.ndarray) -> np.ndarray:
        return self._move_intercept(theta, -1.0)

    def centred_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return self._move_slopes(gradient, -1.0)

    def uncentred_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return self._move_slopes(gradient, 1.0)

    def _move_intercept(self, theta: np.ndarray, sign: float) -> np.ndarray:
        if not self.moves:
            return theta
        moved = theta.copy()
        moved[..., 0] += sign * np.vecdot(theta[..., 1:], self.centre)
        return moved

    def _move_slopes(self, gradient: np.ndarray, sign: float) -> np.ndarray:
        if not self.moves:
            return gradient
        moved = gradient.copy()
        moved[..., 1:] += sign * gradient[..., :1] * self.centre
        return moved
