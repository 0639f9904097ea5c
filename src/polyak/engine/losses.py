"""The built-in losses. Those of generalised linear models are half the unit deviance."""

import dataclasses
from typing import Any

import numpy as np

from polyak.engine.jit import inline
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, Corner, Loss, Terms, corner
from polyak.engine.machine import exp, log, log1p_unit
from polyak.errors import InputError


class Squared(Loss):
    """½(y − z)²."""

    name = "squared"
    max_curvature = 1.0
    quadratic = True

    def terms(self, y: float, z: float) -> Terms:
        return (z - y) ** 2 / 2, z - y, 1.0

    def proximal(self, y: float, centre: float, reach: float, guess: float) -> tuple[float, float]:
        slope = (centre - y) / (1 + reach)
        return slope, slope * (y + slope / 2)


class Logistic(Loss):
    """ln(1 + eᶻ) − yz."""

    name = "logistic"
    classifies = can_separate = unit_dispersion = True
    max_curvature = 0.25

    def terms(self, y: float, z: float) -> Terms:
        sign = 1 - 2 * y
        wrong = sign * z  # positive when the row is misclassified
        tail = exp(-abs(z))
        larger = 1 / (1 + tail)
        miss = larger if wrong > 0 else tail * larger
        return (abs(z) + wrong) / 2 + log1p_unit(tail), sign * miss, tail * larger * larger

    def mean(self, z: np.ndarray) -> np.ndarray:
        with np.errstate(over="ignore"):
            return 1 / (1 + np.exp(-z))

    def link(self, mean: float) -> float:
        return float(np.log(mean / (1 - mean)))


_logistic_terms = inline(Logistic.terms)


class Binomial(Logistic):
    """y ln(y/p) + (1 − y) ln((1 − y)/(1 − p)): the logistic loss for a proportion, whose weight is its trials."""

    name = "binomial"
    classifies = False

    def terms(self, y: float, z: float) -> Terms:
        side = 1.0 if z > 0 else 0.0
        height, slope, curvature = _logistic_terms(self, side, z)
        least = -y * log(y if y > 0 else 1.0) - (1 - y) * log(1 - y if y < 1 else 1.0)
        return max(height + (side - y) * z - least, 0.0), slope + (side - y), curvature

    def check(self, lowest: float, highest: float) -> None:
        if lowest < 0 or 1 < highest < np.inf:
            raise InputError(f"a proportion lies from 0 to 1, but the target has {lowest if lowest < 0 else highest:g}")
        if highest == 0 or lowest == highest == 1:
            raise InputError(f"the binomial loss needs a target that is not {highest:g} in every row")


class RidgedLogistic(Logistic):
    """ln(1 + eᶻ) − yz + epsilon·z²/2, as in Bach and Moulines (2011).

    Unlike a ridge on the coefficients, this also curves along the intercept, and gives the same predictions in any
    units. Like one, it draws the probabilities towards ½.
    """

    epsilon: float = 0.01
    name = "ridged_logistic"
    can_separate = unit_dispersion = False

    def __post_init__(self) -> None:
        if not 0 < self.epsilon < np.inf:
            raise InputError(f"epsilon must be a positive number, not {self.epsilon!r}")

    @property
    def max_curvature(self) -> float:  # type: ignore[override]
        return 0.25 + self.epsilon

    def terms(self, y: float, z: float) -> Terms:
        height, slope, curvature = _logistic_terms(self, y, z)
        return height + self.epsilon * z * z / 2, slope + self.epsilon * z, curvature + self.epsilon


class Softmax(Loss):
    """ln Σₖ exp(zₖ) − z_y, with one margin for each class."""

    classes: int = 0  # set from the target
    name = "softmax"
    classifies = can_separate = unit_dispersion = True
    max_curvature = 0.5

    def outputs(self) -> int:
        return int(self.classes)

    def terms(self, y: float, z: float) -> Terms:
        return np.nan, np.nan, np.nan  # never used, but the branches for one output must still compile

    def tile_terms(self, y: np.ndarray, count: int, tile: np.ndarray) -> None:
        # Classes are the outer loop so that each inner one vectorises over rows. Spare rows of the tile are scratch.
        top, total = tile[VALUE, 0], tile[VALUE, 1]
        for t in range(count):
            top[t], total[t] = -np.inf, 0.0
        for k in range(int(self.classes)):
            z = tile[MARGIN, k]
            for t in range(count):
                top[t] = z[t] if z[t] > top[t] else top[t]
        for k in range(int(self.classes)):
            z, share = tile[MARGIN, k], tile[SLOPE, k]
            for t in range(count):
                share[t] = exp(z[t] - top[t])
                total[t] += share[t]
        for k in range(int(self.classes)):
            slopes, curvatures = tile[SLOPE, k], tile[CURVATURE, k]
            for t in range(count):
                probability = slopes[t] / total[t]
                slopes[t] = probability - (y[t] == k)
                curvatures[t] = probability * (1 - probability)
        for t in range(count):
            top[t] = max(top[t] - tile[MARGIN, int(y[t]), t], 0.0) + log(total[t]) + 0 * total[t]  # keeps NaN

    def mean(self, z: np.ndarray) -> np.ndarray:
        shares = np.exp(z - z.max(axis=-1, keepdims=True))
        return shares / shares.sum(axis=-1, keepdims=True)


class Poisson(Loss):
    """y ln(y/μ) − y + μ, with μ = eᶻ."""

    name = "poisson"
    log_link = can_separate = unit_dispersion = True

    def terms(self, y: float, z: float) -> Terms:
        mean = exp(z)
        return mean - y + y * (log(y if y > 0 else 1.0) - z), mean - y, mean

    def check(self, lowest: float, highest: float) -> None:
        _check_counts(self.name, lowest, highest)


class Gamma(Loss):
    """y/μ − ln(y/μ) − 1, with μ = eᶻ."""

    name = "gamma"
    log_link = True

    def terms(self, y: float, z: float) -> Terms:
        miss = log(y) - z
        ratio = exp(miss)
        return ratio - miss - 1, 1 - ratio, ratio

    def check(self, lowest: float, highest: float) -> None:
        if lowest <= 0:
            raise InputError(f"the gamma loss needs a positive target, but the target goes down to {lowest:g}")


class Tweedie(Loss):
    """The compound Poisson-gamma deviance with variance μ^power and μ = eᶻ. It is convex for powers from 1 to 2."""

    power: float = 1.5
    name = "tweedie"
    log_link = can_separate = True

    def __post_init__(self) -> None:
        if not 1 < self.power < 2:
            raise InputError(f"the Tweedie power must lie between 1 (poisson) and 2 (gamma), not {self.power}")

    def terms(self, y: float, z: float) -> Terms:
        up, down = 2 - self.power, self.power - 1
        rising, falling = exp(up * z), y * exp(-down * z)
        least = exp(up * log(y)) / (up * down) if y > 0 else 0.0
        return rising / up + falling / down - least, rising - falling, up * rising + down * falling

    def check(self, lowest: float, highest: float) -> None:
        _check_counts(self.name, lowest, highest)


class _Cornered(Loss):
    """A loss that its `corner` describes in full."""

    def terms(self, y: float, z: float) -> Terms:
        kink, low, high, width = corner(self, y)
        return _clipped(z - kink, low, high, width)

    def proximal(self, y: float, centre: float, reach: float, guess: float) -> tuple[float, float]:
        kink, low, high, width = corner(self, y)
        slope = _clipped(centre - kink, low, high, width + reach)[1]
        return slope, slope * (kink + width * slope / 2)


class _Kinked(_Cornered):
    """One whose corner is sharp, until a solver gives it a width."""

    kinked = True

    def excess(self, y: float, z: float) -> tuple[float, float]:
        kink, low, high, width = corner(self, y)
        height, slope, _ = _clipped(z - kink, low, high, width)
        return (high if z > kink else low) * (z - kink) - height, width * slope * slope / 2

    def safe_curvature(self, y: float, z: float, height: float, slope: float) -> float:
        """That of the flattest parabola that touches the loss here and lies above it everywhere."""
        kink, _, _, width = corner(self, y)
        return 1 / (2 * abs(z - kink) + width + 1e-12)

    def smoothed(self, width: float) -> Loss:
        return dataclasses.replace(self, width=width)  # type: ignore[call-arg]


class Huber(_Cornered):
    """½r² for a residual within ±delta, and linear beyond. With no delta, it is set from the residuals' spread."""

    delta: Any = None
    name = "huber"
    max_curvature = 1.0

    def __post_init__(self) -> None:
        if self.delta is not None and not 0 < self.delta < np.inf:
            raise InputError(f"Huber's delta must be a positive number, not {self.delta}")

    def dispersion(self, mean_loss: float) -> float:
        return min(2 * mean_loss, self.delta**2)  # no slope exceeds delta, however large the loss

    def corner(self, y: Any) -> Corner:
        return y, -self.delta, self.delta, 1.0


class Quantile(_Kinked):
    """The pinball loss: level·r for a residual r = y − z above zero, (level − 1)·r below."""

    level: float = 0.5
    width: float = dataclasses.field(default=0.0, kw_only=True, repr=False)
    name = "quantile"

    def __post_init__(self) -> None:
        if not 0 < self.level < 1:
            raise InputError(f"the quantile level must lie between 0 and 1, not {self.level}")

    def corner(self, y: Any) -> Corner:
        return y, -self.level, 1 - self.level, self.width


class Hinge(_Kinked):
    """max(0, 1 − tz), with t = ±1 for the class."""

    width: float = dataclasses.field(default=0.0, kw_only=True, repr=False)
    name = "hinge"
    classifies = True

    def corner(self, y: Any) -> Corner:
        return 2 * y - 1, -y, 1 - y, self.width

    def link(self, mean: float) -> float:
        return 2 * mean - 1


class SquaredHinge(_Cornered):
    """max(0, 1 − tz)², with t = ±1 for the class."""

    name = "squared_hinge"
    classifies = True
    max_curvature = 2.0

    def safe_curvature(self, y: float, z: float, height: float, slope: float) -> float:
        return 2 / (1 + 4 * abs(z - (2 * y - 1))) ** 2

    def corner(self, y: Any) -> Corner:
        return 2 * y - 1, -1e300 * y, 1e300 * (1 - y), 0.5

    def link(self, mean: float) -> float:
        return 2 * mean - 1


def _public_kinds(base: type[Loss]) -> list[type[Loss]]:
    below = [kind for child in base.__subclasses__() for kind in (child, *_public_kinds(child))]
    return [kind for kind in below if kind.__module__ == __name__ and not kind.__name__.startswith("_")]


LOSSES = {loss.name: loss for loss in _public_kinds(Loss)}


@inline
def _clipped(residual: float, low: float, high: float, width: float) -> Terms:
    """The largest s·residual − width·s²/2 over slopes s in [low, high]."""
    unclipped = residual / (width + 1e-300)
    slope = low if unclipped < low else (high if unclipped > high else unclipped)
    inside = (low < unclipped) & (unclipped < high) & (width > 0)
    return slope * (residual - width * slope / 2), slope, 1 / width if inside else 0.0


def _check_counts(name: str, lowest: float, highest: float) -> None:
    if lowest < 0:
        raise InputError(f"the {name} loss needs a target that is never negative, but it goes down to {lowest:g}")
    if highest == 0:
        raise InputError(f"the {name} loss needs a target that is not zero in every row")
