"""Small data sets, with each row's objective written out in NumPy."""

from dataclasses import dataclass

import numpy as np
from scipy.special import expit, huber

import polyak
from polyak.engine.losses import RidgedLogistic

EPSILON, DELTA = 0.05, 0.7

# Our loss, and its value, slope and curvature as functions of (y, z).
LOSSES = {
    "squared": ("squared", lambda y, z: ((z - y) ** 2 / 2, z - y, np.ones_like(z))),
    "huber": (
        polyak.Huber(DELTA),
        lambda y, z: (huber(DELTA, z - y), np.clip(z - y, -DELTA, DELTA), np.abs(z - y) < DELTA),
    ),
    "logistic": ("logistic", lambda y, z: logistic(y, z, 0)),
    "ridged": (RidgedLogistic(EPSILON), lambda y, z: logistic(y, z, EPSILON)),
}


def logistic(y, z, epsilon):
    p = expit(z)
    return np.logaddexp(0, z) - y * z + epsilon * z**2 / 2, p - y + epsilon * z, p * (1 - p) + epsilon


@dataclass
class Design:
    loss: str
    X: np.ndarray
    y: np.ndarray
    weights: np.ndarray
    offset: np.ndarray
    l2: np.ndarray
    intercept: bool

    @classmethod
    def random(cls, loss, seed, centre=0.0, l2=0.0, intercept=True, rows=60):
        """Weighted rows with an offset. A ridge, if any, covers both columns unless it is given as a pair."""
        rng = np.random.default_rng(seed)
        X = rng.normal(size=(rows, 2)) * [1, 0.5]
        y = X @ [1.0, -1.0] + 0.5 + rng.logistic(size=rows)
        y = (y > 0).astype(float) if loss in ("logistic", "ridged") else y
        weights, offset = rng.uniform(1, 5, rows), 0.2 * rng.normal(size=rows)
        return cls(loss, X + centre, y, weights, offset, np.broadcast_to(l2, 2).astype(float), intercept)

    @property
    def arguments(self):
        shared = {name: getattr(self, name) for name in ("y", "weights", "offset", "l2", "intercept")}
        return {"data": self.X, "loss": LOSSES[self.loss][0], "threads": 1, **shared}

    @property
    def U(self):
        return np.column_stack([np.ones(len(self.y)), self.X]) if self.intercept else self.X

    def parameters(self, model):
        return np.r_[model.intercept, model.coef] if self.intercept else model.coef

    def samples(self, theta):
        """Each row's objective, gradient and Hessian."""
        U, ridge = self.U, np.r_[0, self.l2] if self.intercept else self.l2
        terms = LOSSES[self.loss][1](self.y, U @ theta + self.offset)
        value, slope, curvature = self.weights / self.weights.mean() * np.array(terms)
        hessians = curvature[:, None, None] * U[:, :, None] * U[:, None] + np.diag(ridge)
        return value + theta @ (ridge * theta) / 2, slope[:, None] * U + ridge * theta, hessians

    def errors(self, theta, optimum):
        """The squared distance and the gap."""
        return np.sum((theta - optimum) ** 2), np.mean(self.samples(theta)[0] - self.samples(optimum)[0])
