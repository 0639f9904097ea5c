"""Limited-memory BFGS: recent steps and the changes of gradient they caused correct an approximate Hessian."""

from collections import deque

import numpy as np
from scipy.linalg.blas import daxpy

from polyak.methods.metric import Metric
from polyak.methods.penalty import Penalty
from polyak.methods.problem import Point


class Secants:
    def __init__(self, memory: int, rescale: bool) -> None:
        """`rescale` fits the metric's overall size to the last pair, for metrics that are right only in shape."""
        self.pairs: deque[tuple[np.ndarray, np.ndarray, float]] = deque(maxlen=memory)
        self.rescale = rescale

    def learn(self, old: Point, new: Point) -> None:
        step, change = (new.theta - old.theta).ravel(), (new.gradient - old.gradient).ravel()
        if (curvature := float(step @ change)) > 0:
            self.pairs.append((step, change, curvature))

    def forget(self) -> None:
        self.pairs.clear()

    def step(self, metric: Metric, penalty: Penalty, point: Point) -> tuple[np.ndarray, float]:
        """The step to take from this point, and the fall in the objective that it predicts."""
        steepest = penalty.steepest(point.theta, point.gradient)
        if penalty.smooth:
            step = self._apply(metric, -steepest, None)
        else:
            # Work within the current face: parameters that rest at zero or on a bound stay there.
            resting = (point.theta == 0) & (penalty.l1 > 0) | (point.theta <= penalty.lower)
            resting |= point.theta >= penalty.upper
            step = self._apply(metric, -steepest, ~resting | (steepest != 0))
            step[resting & (step * steepest >= 0)] = 0
        return step, -float(np.vdot(step, steepest)) / 2

    def _apply(self, metric: Metric, vector: np.ndarray, face: np.ndarray | None) -> np.ndarray:
        def solve(flat: np.ndarray) -> np.ndarray:
            solved = metric.solve(flat.reshape(vector.shape))
            return (solved if face is None else solved * face).ravel()

        pairs = list(self.pairs)
        if face is not None:
            mask = face.ravel()
            on_face = ((step * mask, change * mask) for step, change, _ in pairs)
            pairs = [(step, change, curvature) for step, change in on_face if (curvature := float(step @ change)) > 0]
        flat, shares = vector.ravel(), []
        for step, change, curvature in reversed(pairs):
            shares.append(step @ flat / curvature)
            flat = daxpy(change, flat, a=-shares[-1])
        flat = solve(flat)
        if self.rescale and pairs:
            _, change, curvature = pairs[-1]
            flat *= curvature / max(change @ solve(change), 1e-300)
        for (step, change, curvature), share in zip(pairs, reversed(shares), strict=True):
            flat = daxpy(step, flat, a=share - change @ flat / curvature)
        return flat.reshape(vector.shape)
