"""The logistic loss, made strongly convex in the margin."""

import math
from numbers import Real

from polyak.engine.jit import inline
from polyak.engine.loss import Terms
from polyak.engine.losses import Logistic
from polyak.errors import InputError

_logistic_terms = inline(Logistic.terms)


class RidgedLogistic(Logistic):
    """ln(1 + eᶻ) − yz + epsilon·z²/2, as in Bach and Moulines (2011).

    Unlike a ridge on the coefficients, this also curves along the intercept, and gives the same predictions in any
    units. Like one, it draws the probabilities towards ½.
    """

    epsilon: float = 0.01
    name = "ridged_logistic"
    can_separate = unit_dispersion = False

    def __post_init__(self) -> None:
        if not (isinstance(self.epsilon, Real) and 0 < self.epsilon < math.inf):
            raise InputError(f"epsilon must be a positive number, not {self.epsilon!r}")

    @property
    def max_curvature(self) -> float:  # type: ignore[override]
        return 0.25 + self.epsilon

    def terms(self, y: float, z: float) -> Terms:
        height, slope, curvature = _logistic_terms(self, y, z)
        return height + self.epsilon * z * z / 2, slope + self.epsilon * z, curvature + self.epsilon
