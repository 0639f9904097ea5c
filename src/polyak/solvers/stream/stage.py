"""The problem solved at the end of a stage: the exact loss of the rows held, plus a quadratic for all else."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, Loss
from polyak.engine.rows import frozen
from polyak.engine.sweep import fill_terms

_CAUTION = 0.02
_MOST_STEPS = 25
_OVERFLOW = 1e170  # the engine's exponential levels off near the largest float, and derivatives need room


class Quadratic(NamedTuple):
    """pull·(θ − anchor) + ½(θ − anchor)ᵀ·hessian·(θ − anchor), over flattened parameters."""

    anchor: np.ndarray
    pull: np.ndarray
    hessian: np.ndarray

    def slope(self, theta: np.ndarray) -> np.ndarray:
        return self.pull + self.hessian @ (theta - self.anchor)

    def value(self, theta: np.ndarray) -> float:
        return float((self.pull + self.slope(theta)) @ (theta - self.anchor)) / 2


class Point(NamedTuple):
    theta: np.ndarray  # flattened
    tile: np.ndarray  # margins and terms of every row held
    loss: float  # their weighted sum
    objective: float


@dataclass
class Stage:
    loss: Loss
    rows: np.ndarray  # (1, x − shift)
    y: np.ndarray
    weights: np.ndarray
    offsets: np.ndarray
    picks: np.ndarray | slice  # the rows that estimate the Hessian
    boosts: np.ndarray | float  # 1 / each one's chance of being picked
    past: Quadratic  # the loss of earlier rows
    ridge: np.ndarray  # a precision about zero for each parameter, flattened
    moving: np.ndarray  # positions of the parameters to solve for

    def __post_init__(self) -> None:
        self.sample, self.sample_weights = self.rows[self.picks], self.weights[self.picks] * self.boosts

    def at(self, theta: np.ndarray) -> Point:
        matrix = theta.reshape(-1, self.rows.shape[1])
        tile = np.empty((4, len(matrix), len(self.y)))
        np.matmul(matrix, self.rows.T, out=tile[MARGIN])
        tile[MARGIN] += self.offsets
        fill_terms(self.loss.part, frozen(self.y), _CAUTION if len(matrix) == 1 else 0.0, tile)
        loss = float(self.weights @ tile[VALUE, 0])
        objective = loss + self.past.value(theta) + float(self.ridge @ theta**2) / 2
        return Point(theta, tile, loss, objective if abs(objective) < _OVERFLOW else np.inf)

    def solve(self, start: np.ndarray, enough: float) -> tuple[Point, Quadratic]:
        """Damped Newton steps, until a whole one gains at most `enough` in units of the noise's variance.

        Returns the solution, and the quadratic that stands for these rows and the earlier ones from now on.
        """
        point = self.at(start)
        if self.loss.log_link:  # from far up an exponential, Newton's method comes down only one unit a step
            point = self._retreat(point)
        for _ in range(_MOST_STEPS):
            data = self._expansion(point)
            gradient = (data.pull + self.ridge * point.theta)[self.moving]
            correlations, scale = standardised(data.hessian, self.ridge, self.moving)
            step = np.zeros(len(start))
            step[self.moving] = -scale * np.linalg.solve(correlations, scale * gradient)
            decrement, share = -float(gradient @ step[self.moving]), 1.0
            if not np.isfinite(decrement):  # better to learn nothing from these rows than to lose all others
                return point, self.past
            while (trial := self.at(point.theta + share * step)).objective > point.objective - share * decrement / 100:
                share /= 4
                if share < 1e-12 or decrement <= 1e-13 * point.loss:
                    return point, data
            point = trial
            noise = self.loss.dispersion(point.loss / self.weights.sum()) * self.weights.mean()
            if share == 1 and (decrement <= enough * noise or self.loss.quadratic):
                break
        return point, Quadratic(point.theta, data.slope(point.theta), data.hessian)

    def _retreat(self, point: Point) -> Point:
        """Halve the coefficients, but not the intercept, for as long as that helps."""
        factors = np.r_[1.0, np.full(len(point.theta) - 1, 0.5)]
        for _ in range(1000):
            trial = self.at(point.theta * factors)
            if trial.objective >= point.objective and point.objective < np.inf:
                break
            point = trial
        return point

    def _expansion(self, point: Point) -> Quadratic:
        """The loss of all rows so far, to second order about this point."""
        slopes, sample = point.tile[SLOPE], self.sample
        pull = self.past.slope(point.theta) + ((slopes * self.weights) @ self.rows).ravel()
        count, size = len(slopes), sample.shape[1]
        hessian = np.zeros((count * size, count * size))
        if count > 1:  # softmax: the class probabilities p give blocks −pₖpₗ off the diagonal
            shares = slopes[:, self.picks] + (np.arange(count)[:, None] == self.y[self.picks])
            hessian -= gram(per_output(shares * np.sqrt(self.sample_weights), sample))
        for k in range(count):
            own = slice(k * size, (k + 1) * size)
            hessian[own, own] = gram(
                sample * np.sqrt(point.tile[CURVATURE, k, self.picks] * self.sample_weights)[:, None]
            )
        return Quadratic(point.theta, pull, hessian + self.past.hessian)


def gram(matrix: np.ndarray) -> np.ndarray:
    return matrix.T @ matrix


def per_output(factors: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Each row times each of its factors[output, row], side by side."""
    return (factors.T[:, :, None] * rows[:, None, :]).reshape(len(rows), len(factors) * rows.shape[1])


def standardised(hessian: np.ndarray, ridge: np.ndarray, moving: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The penalised Hessian of the moving parameters with a unit diagonal, and the scale that made it so."""
    scale = 1 / np.sqrt(np.maximum((hessian.diagonal() + ridge)[moving], 1e-300))
    correlations = hessian[moving][:, moving] * scale * scale[:, None]
    np.fill_diagonal(correlations, 1 + 1e-11)  # duplicate columns must not make it singular
    return correlations, scale
