"""Mehrotra's (1992) predictor-corrector steps, for a quadratic plus a sum of kinks.

A kink is the largest s·(a·point − kink) − softness·s²/2 over slopes s in [low, high].
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from polyak.objective.cholesky import Cholesky

_MOST_STEPS = 100
_TO_THE_BOUNDARY = 0.99  # the share of the way to it that a step may go


class Kinks(ABC):
    kink: np.ndarray
    low: np.ndarray
    high: np.ndarray
    softness: np.ndarray | float = 0.0

    @abstractmethod
    def times(self, point: np.ndarray) -> np.ndarray:
        """Each a·point."""

    @abstractmethod
    def transposed(self, slopes: np.ndarray) -> np.ndarray:
        """Σ slope·a."""

    @abstractmethod
    def gradient(self, point: np.ndarray) -> np.ndarray:
        """The gradient of the quadratic."""

    @abstractmethod
    def factor(self, stiffness: np.ndarray) -> Cholesky:
        """The factor of the quadratic's Hessian plus Σ stiffness·aaᵀ."""


def coefficient_kinks(l1: np.ndarray, lower: np.ndarray, upper: np.ndarray, wall: np.ndarray) -> list[np.ndarray]:
    """The coordinate, kink, low and high of each l1 term and bound. A bound is a `wall` too steep to climb."""
    zeros, places = np.zeros(len(l1)), np.arange(len(l1))
    kinds = [(l1 > 0, zeros, -l1, l1), (lower > -np.inf, lower, -wall, zeros), (upper < np.inf, upper, zeros, wall)]
    chosen = ([field[present] for field in (places, *fields)] for present, *fields in kinds)
    return list(map(np.concatenate, zip(*chosen, strict=True)))


class PrimalDual(NamedTuple):
    """Residual − softness·slope = parts[0] − parts[1], and slope = high − slack[0] = low + slack[1].

    At the optimum, parts·slack = 0.
    """

    point: np.ndarray
    parts: np.ndarray
    slack: np.ndarray

    @property
    def duality(self) -> float:
        """The gap, once the residuals and the slopes balance."""
        return float(np.vdot(self.parts, self.slack))

    @property
    def compliance(self) -> np.ndarray:
        """How far each residual moves for a unit change of its slope. It ends zero at a kink and infinite elsewhere."""
        return (self.parts / self.slack).sum(axis=0)

    def towards(self, step: "PrimalDual", share: float) -> "PrimalDual":
        """As far along the step as keeps parts and slack positive, times `share`, and no further than its end."""
        length = share / max(-(step.parts / self.parts).min(), -(step.slack / self.slack).min(), share)
        return PrimalDual(*(value + length * change for value, change in zip(self, step, strict=True)))


def central_path(kinks: Kinks, point: np.ndarray, gap: float) -> Iterator[tuple[PrimalDual, np.ndarray, np.ndarray]]:
    """From a point with about this gap: each iterate, with its true residuals and its whole gradient."""
    residuals, slack = kinks.times(point) - kinks.kink, (kinks.high - kinks.low) / 2
    hard = residuals - kinks.softness * (kinks.high - slack)
    at = PrimalDual(point, np.maximum([hard, -hard], 0) + gap / len(slack) / slack, np.array([slack, slack]))
    for _ in range(_MOST_STEPS):
        slopes = kinks.high - at.slack[0]
        imbalance = kinks.transposed(slopes) + kinks.gradient(at.point)
        yield at, residuals, imbalance
        with np.errstate(all="ignore"):
            at = _step(kinks, at, imbalance, residuals - kinks.softness * slopes - at.parts[0] + at.parts[1])
            if not (np.isfinite(at.compliance.sum() + at.point.sum()) and at.compliance.min() > 1e-250):
                return
        residuals = kinks.times(at.point) - kinks.kink


def _step(kinks: Kinks, at: PrimalDual, imbalance: np.ndarray, miss: np.ndarray) -> PrimalDual:
    stiffness, products = 1 / (kinks.softness + at.compliance), at.parts * at.slack
    factor = kinks.factor(stiffness)

    def newton(change: np.ndarray) -> PrimalDual:
        """The step that cancels the imbalance and the residuals' miss, and changes parts·slack as given."""
        direct = change / at.slack
        wanted = direct[0] - direct[1] - miss
        move = factor.solve(kinks.transposed(stiffness * wanted) - imbalance)
        slack = stiffness * (kinks.times(move) - wanted) * [[-1], [1]]
        return PrimalDual(move, direct - at.parts / at.slack * slack, slack)

    # A step straight at the optimum shows how much of the gap can be closed, and what its linearisation misses.
    straight = newton(-products)
    goal = (at.towards(straight, 1.0).duality / at.duality) ** 3 * products.mean()
    return at.towards(newton(goal - products - straight.parts * straight.slack), _TO_THE_BOUNDARY)
