"""The penalty ½ Σ l2ⱼ wⱼ² + Σ l1ⱼ |wⱼ|, with bounds on each coefficient."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np


@dataclass(frozen=True)
class Penalty:
    """Each field has one entry per parameter of an output. Entry 0 is the intercept's: unpenalised and unbounded."""

    l2: np.ndarray
    l1: np.ndarray
    lower: np.ndarray
    upper: np.ndarray

    @classmethod
    def of(cls, width: int, l2: Any = 0.0, l1: Any = 0.0, lower: Any = -np.inf, upper: Any = np.inf) -> "Penalty":
        """From a number or a vector over the columns for each field."""

        def vector(values: Any, neutral: float) -> np.ndarray:
            if isinstance(values, float | int) and values == neutral:
                return np.ndarray(
                    width + 1, float, np.float64(neutral).tobytes(), strides=0
                )  # one number for any width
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
        return self.smooth and not self.l2.any()

    @cached_property
    def exempt(self) -> np.ndarray:
        """Parameters that the penalty does not hold back."""
        return (self.l2 == 0) & (self.l1 == 0)

    def with_l2(self, l2: np.ndarray) -> "Penalty":
        return replace(self, l2=l2)

    def value(self, theta: np.ndarray) -> float:
        return float(np.vdot(theta, self.l2 * theta)) / 2 + self.l1_value(theta)

    def l1_value(self, theta: np.ndarray) -> float:
        return float((np.abs(theta) @ self.l1).sum()) if self.has_l1 else 0.0

    def confinement(self, objective: float) -> np.ndarray:
        """No coefficient can exceed objective/l1. This is the curvature that would hold it about as close."""
        return self.l1**2 / np.clip(objective, 1e-100, 1e100)

    def clip(self, theta: np.ndarray) -> np.ndarray:
        return np.clip(theta, self.lower, self.upper) if self.has_bounds else theta

    def steepest(self, theta: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        """The smallest subgradient of the objective, given the gradient of its smooth part. Zero at the optimum."""
        if self.smooth:
            return gradient
        falling = np.where(theta >= self.upper, 0, np.minimum(gradient + np.where(theta < 0, -self.l1, self.l1), 0))
        rising = np.where(theta <= self.lower, 0, np.maximum(gradient + np.where(theta > 0, self.l1, -self.l1), 0))
        return falling + rising

    def lowest_with(self, slopes: np.ndarray, free: np.ndarray, ceiling: float) -> float:
        """The least of slopes·w + penalty(w) over coefficients w whose penalty is at most `ceiling`, or −∞."""
        g = slopes[:, 1:] * free[:, 1:]
        l2, l1, lower, upper = (field[1:] for field in (self.l2, self.l1, self.lower, self.upper))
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
