"""The penalty: ½ Σ l2ⱼ wⱼ² + Σ l1ⱼ |wⱼ| + ½ Σ wᵀSw over blocks of columns, with bounds on each coefficient."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class QuadraticBlock:
    """½ strength·wᵀ·shape·w + ½ ‖constraints·w‖² for some consecutive parameters w, such as those of a smooth curve.

    Its first part is a normal prior. Its second pins the directions that `shape` leaves free and other terms mimic.
    """

    parameters: slice
    shape: np.ndarray  # positive semi-definite
    strength: float = 1.0
    constraints: np.ndarray = field(default_factory=lambda: np.empty((0, 0)))
    df: float = np.nan  # once the strength has been chosen: the effective degrees of freedom that it leaves,
    noise: float = np.nan  # and the dispersion over the total weight, which turns the strength into a precision
    df_at: Callable[[Any], Any] | None = None  # the degrees of freedom that another strength would leave
    # Under a robust loss, the log marginal likelihood by which it was chosen, at any strength over noise.
    likelihood_at: Callable[[np.ndarray], np.ndarray] | None = None

    @cached_property
    def matrix(self) -> np.ndarray:
        return self.strength * self.shape + (self.constraints.T @ self.constraints if len(self.constraints) else 0)

    @property
    def is_independent(self) -> bool:
        """Whether the prior treats each parameter alone and alike, as it does the levels of re()."""
        return np.array_equal(self.shape, np.eye(len(self.shape)))

    def positions(self, free: np.ndarray) -> np.ndarray:
        """Where its parameters lie in the flattened theta, for the outputs that are not held at zero."""
        return np.arange(free.size).reshape(free.shape)[free.any(axis=1), self.parameters].ravel()


class Shrinkage(NamedTuple):
    """Consecutive levels whose one ridge, which is in `Penalty.l2`, stands for a normal prior on them."""

    parameters: slice
    df: float = np.nan  # as those of a `QuadraticBlock`
    noise: float = np.nan
    df_at: Callable[[float], Any] | None = None


@dataclass(frozen=True)
class Penalty:
    """Each vector has one entry per parameter of an output. Entry 0 is the intercept's: unpenalised and unbounded.

    Its quadratic part has a `gradient` and a curvature. Its kinks, which are the l1 terms and the bounds, have a
    `proximal` map. `least_with` is its part of the dual objective.
    """

    l2: np.ndarray
    l1: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    blocks: tuple[QuadraticBlock, ...] = ()
    shrunk: tuple[Shrinkage, ...] = ()

    @classmethod
    def of(cls, width: int, l2: Any = 0.0, l1: Any = 0.0, lower: Any = -np.inf, upper: Any = np.inf) -> "Penalty":
        """Each part is a number, or a vector over the columns."""

        def vector(values: Any, neutral: float) -> np.ndarray:
            if isinstance(values, float | int) and values == neutral:  # one number will serve for any width
                return np.ndarray(width + 1, float, np.float64(neutral).tobytes(), strides=0)
            full = np.empty(width + 1)
            full[0], full[1:] = neutral, values
            return full

        return cls(vector(l2, 0.0), vector(l1, 0.0), vector(lower, -np.inf), vector(upper, np.inf))

    @cached_property
    def has_l1(self) -> bool:
        return bool(self.l1.strides[0] and self.l1.any())

    @cached_property
    def has_bounds(self) -> bool:
        return any(side.strides[0] and np.isfinite(side).any() for side in (self.lower, self.upper))

    @property
    def smooth(self) -> bool:
        return not (self.has_l1 or self.has_bounds)

    @cached_property
    def is_none(self) -> bool:
        return self.smooth and not (self.blocks or self.l2.any())

    @cached_property
    def is_prior(self) -> bool:
        """Whether it is nothing but blocks and shrunk levels, if that. Error bars can allow for those, as priors."""
        levels = sum(np.count_nonzero(self.l2[term.parameters]) for term in self.shrunk)
        return self.is_none or (self.smooth and np.count_nonzero(self.l2) == levels)

    @cached_property
    def is_ridge(self) -> bool:
        """Whether it is nothing but an l2 term on every coefficient."""
        return self.smooth and not self.blocks and bool(self.l2[1:].all())

    @cached_property
    def exempt(self) -> np.ndarray:
        """The parameters that the penalty does not hold back."""
        return (self.diagonal == 0) & (self.l1 == 0)

    @cached_property
    def diagonal(self) -> np.ndarray:
        """The diagonal of its curvature."""
        diagonal = self.l2.copy() if self.blocks else self.l2
        for block in self.blocks:
            diagonal[block.parameters] += block.matrix.diagonal()
        return diagonal

    def with_l2(self, l2: np.ndarray) -> "Penalty":
        return replace(self, l2=l2)

    def bounding_only(self, kept: Any) -> "Penalty":
        """Drop the bounds of all but the parameters marked."""
        return replace(self, lower=np.where(kept, self.lower, -np.inf), upper=np.where(kept, self.upper, np.inf))

    @property
    def ridges(self) -> np.ndarray:
        """The ridge of each term in `shrunk`."""
        return self.l2[[term.parameters.start for term in self.shrunk]]

    def with_priors_times(self, factor: float) -> "Penalty":
        """Return the same priors for a loss that is `factor` times as large."""
        blocks = tuple(replace(own, strength=factor * own.strength, noise=factor * own.noise) for own in self.blocks)
        scaled = replace(
            self, blocks=blocks, shrunk=tuple(own._replace(noise=factor * own.noise) for own in self.shrunk)
        )
        return scaled.with_ridges(factor * self.ridges) if self.shrunk else scaled

    def with_ridges(self, ridges: np.ndarray) -> "Penalty":
        l2 = self.l2.copy()
        for term, ridge in zip(self.shrunk, ridges, strict=True):
            l2[term.parameters] = ridge
        return self.with_l2(l2)

    def scaled_priors(self, factors: np.ndarray) -> "Penalty":
        """Multiply the chosen strength of each block, and then the ridge of each shrunk term, by a factor."""

        def df(term: QuadraticBlock | Shrinkage, strength: float) -> float:
            return float(term.df_at(strength)) if term.df_at else np.nan

        strengths, ridges = np.split(
            factors * [*(own.strength for own in self.blocks), *self.ridges], [len(self.blocks)]
        )
        blocks = (replace(own, strength=new, df=df(own, new)) for own, new in zip(self.blocks, strengths, strict=True))
        shrunk = (own._replace(df=df(own, new)) for own, new in zip(self.shrunk, ridges, strict=True))
        return replace(self.with_ridges(ridges), blocks=tuple(blocks), shrunk=tuple(shrunk))

    def select(self, parameters: np.ndarray) -> "Penalty":
        """The penalty on these parameters alone, which needs it to have no blocks."""
        return Penalty(self.l2[parameters], self.l1[parameters], self.lower[parameters], self.upper[parameters])

    def value(self, theta: np.ndarray, gradient: np.ndarray | None = None) -> float:
        """A caller that has the `gradient` at theta can save the work of finding it again."""
        quadratic = float(np.vdot(theta, self.gradient(theta) if gradient is None else gradient)) / 2
        return quadratic + float((np.abs(theta) @ self.l1).sum()) if self.has_l1 else quadratic

    def gradient(self, theta: np.ndarray) -> np.ndarray:
        """The gradient of the quadratic part."""
        gradient = self.l2 * theta
        for block in self.blocks:
            gradient[:, block.parameters] += theta[:, block.parameters] @ block.matrix
        return gradient

    def add_curvature(self, hessian: np.ndarray) -> None:
        """Add the quadratic part's Hessian to a matrix over the parameters of one output or of several."""
        size = len(self.l2)
        for first in range(0, len(hessian), size):
            own = hessian[first : first + size, first : first + size]
            own.flat[:: size + 1] += self.l2
            for block in self.blocks:
                own[block.parameters, block.parameters] += block.matrix

    def slope_along(self, direction: np.ndarray, side: np.ndarray) -> float:
        """The l1 terms' slope in a direction, where each coefficient has the sign that it has in `side`."""
        return float(((np.sign(side) * direction) @ self.l1).sum()) if self.has_l1 else 0.0

    def proximal(self, theta: np.ndarray, steps: np.ndarray | float) -> np.ndarray:
        """The minimum of the kinks plus (w − theta)²/(2·step), for each parameter."""
        return self.clip(np.sign(theta) * np.maximum(np.abs(theta) - steps * self.l1, 0) if self.has_l1 else theta)

    def clip(self, theta: np.ndarray) -> np.ndarray:
        return np.clip(theta, self.lower, self.upper) if self.has_bounds else theta

    def at_kink(self, theta: np.ndarray) -> np.ndarray:
        """The parameters that rest at an l1 term's zero or on a bound."""
        resting = (theta == 0) & (self.l1 > 0)
        return resting | (theta <= self.lower) | (theta >= self.upper) if self.has_bounds else resting

    def confinement(self, objective: float) -> np.ndarray:
        """No coefficient can exceed objective/l1. This is the curvature that would hold it about as close."""
        return self.l1**2 / np.clip(objective, 1e-100, 1e100)

    def steepest(self, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The objective's smallest subgradient, given the gradient of its smooth part. It is zero at the optimum."""
        if self.smooth:
            return gradient
        falling = np.where(theta >= self.upper, 0, np.minimum(gradient + np.where(theta < 0, -self.l1, self.l1), 0))
        rising = np.where(theta <= self.lower, 0, np.maximum(gradient + np.where(theta > 0, self.l1, -self.l1), 0))
        return falling + rising

    def confines(self, free: np.ndarray) -> bool:
        """Whether an l2 term, an l1 term or a box holds back each free coefficient, so that `least_with` is finite."""
        loose = (self.l2 == 0) & (self.l1 == 0)
        if self.has_bounds:
            loose &= np.isinf(self.lower) | np.isinf(self.upper)
        return not (self.blocks or (loose & free)[:, 1:].any())

    def least_with(self, slopes: np.ndarray, free: np.ndarray, ceiling: float) -> float:
        """A lower bound on slopes·w + penalty(w) over coefficients w whose penalty is at most `ceiling`, or −∞."""
        g = slopes[:, 1:] * free[:, 1:]
        l2, l1, lower, upper = (part[1:] for part in (self.l2, self.l1, self.lower, self.upper))
        if self.smooth:
            return -float(np.vdot(g, g / l2)) / 2 if l2.all() else -np.inf
        # An l1 term alone gives −∞ once |g| exceeds it by a hair. Raising it by a factor 1 + s, and taking s·ceiling
        # off again, leaves a valid bound that is finite.
        pull = np.maximum(np.where(np.isinf(upper), -g, 0), np.where(np.isinf(lower), g, 0))
        lasso = (l2 == 0) & (l1 > 0)
        stretch = float((pull[:, lasso] / l1[lasso]).max(initial=1.0))
        l1 = l1 * stretch * (1 + 1e-15)
        with np.errstate(divide="ignore", invalid="ignore"):
            surplus = np.maximum(np.abs(g) - l1, 0)
            w = np.clip(np.where(surplus > 0, -np.sign(g) * surplus / l2, 0), lower, upper) * free[:, 1:]
        if not np.isfinite(w).all():
            return -np.inf
        return float((g * w + l2 * w * w / 2 + l1 * np.abs(w)).sum()) - (stretch - 1) * ceiling
