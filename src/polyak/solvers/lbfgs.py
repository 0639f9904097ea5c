"""Limited-memory BFGS: recent steps and the changes of gradient they caused correct an approximate Hessian."""

from collections import deque
from collections.abc import Callable, Sequence

import numpy as np
from scipy.linalg.blas import daxpy

from polyak.objective.penalty import Penalty
from polyak.objective.problem import Point
from polyak.solvers.metric import Metric

Pair = tuple[np.ndarray, np.ndarray, float]  # a step, the change of gradient, and their product


class Lbfgs:
    def __init__(self, memory: int, rescale: bool) -> None:
        """`rescale` fits the metric's overall size to the last pair, for metrics that are right only in shape."""
        self.pairs: deque[Pair] = deque(maxlen=memory)
        self.rescale = rescale

    def learn(self, old: Point, new: Point) -> None:
        step, change = (new.theta - old.theta).ravel(), (new.gradient - old.gradient).ravel()
        if (curvature := float(step @ change)) > 0:
            self.pairs.append((step, change, curvature))

    def forget(self) -> None:
        self.pairs.clear()

    def step(self, metric: Metric, penalty: Penalty, point: Point) -> tuple[np.ndarray, float]:
        """The step to take from this point, and the fall in the objective that it predicts."""
        if not penalty.smooth:
            return self._step_on_face(metric, penalty, point)
        step = self._two_loops(metric.solve, -point.gradient, self.pairs)
        return step, -float(np.vdot(step, point.gradient)) / 2

    def _step_on_face(self, metric: Metric, penalty: Penalty, point: Point) -> tuple[np.ndarray, float]:
        """Parameters that rest at zero or on a bound stay there, unless pulled away (Andrew & Gao 2007).

        All of it is done on centred columns, where holding a coefficient does not disturb the intercept.
        """
        theta, centring = point.theta, metric.centring
        steepest = penalty.steepest(theta, centring.centred_gradient(point.gradient))
        resting = penalty.at_kink(theta)
        face, pairs = ~resting | (steepest != 0), []
        if self.pairs:
            steps, changes = (np.array([pair[k] for pair in self.pairs]).reshape(-1, *theta.shape) for k in (0, 1))
            steps, changes = centring.centred(steps), centring.centred_gradient(changes)
            steps, changes = ((part * face).reshape(len(part), -1) for part in (steps, changes))
            pairs = [pair for pair in zip(steps, changes, np.vecdot(steps, changes), strict=True) if pair[2] > 0]
        step = self._two_loops(lambda vector: metric.solve_centred(vector) * face, -steepest, pairs)
        step[resting & (step * steepest >= 0)] = 0
        fall = -float(np.vdot(step, steepest)) / 2
        return centring.uncentred(step), fall

    def _two_loops(
        self, solve: Callable[[np.ndarray], np.ndarray], vector: np.ndarray, pairs: Sequence[Pair]
    ) -> np.ndarray:
        flat, shares = vector.ravel(), []
        for step, change, curvature in reversed(pairs):
            shares.append(step @ flat / curvature)
            flat = daxpy(change, flat, a=-shares[-1])
        flat = solve(flat.reshape(vector.shape)).ravel()
        if self.rescale and pairs:
            _, change, curvature = pairs[-1]
            flat *= curvature / max(change @ solve(change.reshape(vector.shape)).ravel(), 1e-300)
        for (step, change, curvature), share in zip(pairs, reversed(shares), strict=True):
            flat = daxpy(step, flat, a=share - change @ flat / curvature)
        return flat.reshape(vector.shape)
