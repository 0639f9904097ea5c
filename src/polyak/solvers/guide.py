"""A guide keeps a model of the curvature for the descent, proposes its steps and estimates its gap."""

from abc import ABC, abstractmethod
from typing import NamedTuple

import numpy as np

from polyak.objective.problem import Point, Problem, Surveyor
from polyak.solvers.metric import shift_gradient
from polyak.solvers.monitor import Monitor

_LEAST_CAUTION = 1e-4


class Proposal(NamedTuple):
    step: np.ndarray
    fall: float  # what the quadratic model says the step gains
    gap: float  # a cautious estimate of f − f*
    # For a step that ignores the l1 kinks, so that coefficients must be stopped at zero: the columns' centres.
    centres: np.ndarray | None = None
    gap_after: float = np.inf  # if the model is exact, the gap once the step is taken


class Guide(ABC):
    sees_everything = False  # whether the model couples every pair of parameters

    def __init__(self, problem: Problem, monitor: Monitor) -> None:
        self.problem, self.monitor = problem, monitor
        self.caution = (
            0.0 if problem.loss.quadratic else _LEAST_CAUTION
        )  # the share of each row's safe curvature that it gets at least
        self.stale = True  # the model should be rebuilt at the next point
        self.built_value = np.inf  # the objective when it last was
        self.values: list[float] = []  # the objective at each point so far
        self.fall = np.inf  # predicted by the last proposal
        self.moments: np.ndarray | None = None  # the Hessian's first row and diagonal, when last measured
        self._first_diagonal: np.ndarray | None = None

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def surveyor(self, theta: np.ndarray) -> Surveyor | None:
        """What the pass at theta should collect besides the gradient."""

    @abstractmethod
    def propose(self, point: Point, previous: Point | None, allowance: float) -> Proposal:
        """`allowance` is the gap that would end the run; an estimate under it is checked harder."""

    @abstractmethod
    def distrust(self) -> None:
        """The last step failed, so rebuild the model with more care."""

    def retarget(self, problem: Problem) -> None:
        """Go on to a neighbouring problem over the same rows."""
        self.problem, self.values, self.fall, self.stale = problem, [], np.inf, True

    def took(self, length: float) -> None:
        """Learn from how much of the step the line search accepted."""
        if self.problem.loss.quadratic:
            return
        if length < 0.3:
            self.caution, self.stale = min(1.0, max(10 * self.caution, 0.01)), True
        elif length >= 1:
            self.caution = max(self.caution / 4, _LEAST_CAUTION)

    def moved_far(self, value: float, share: float) -> bool:
        """Whether the objective has fallen by this share since the model was built."""
        return not self.problem.loss.quadratic and self.built_value - value > share * abs(value)

    def hidden_gap(self, point: Point, before: np.ndarray | None, now: np.ndarray) -> np.ndarray:
        """What each parameter might still gain if its diagonal curvature, which is changing, were to vanish.

        One outlier can supply nearly all of a column's curvature and lose it over the next steps. Until it has,
        Newton's prediction is far too small.
        """
        l2 = self.problem.penalty.l2
        if self._first_diagonal is None:
            self._first_diagonal = now if before is None else np.maximum(now, before)
        changing = np.True_ if before is None else np.abs(now - before) > 0.3 * (np.maximum(now, before) + l2)
        if not changing.any():
            return np.zeros(now.shape)
        slopes = self.problem.penalty.steepest(point.theta, shift_gradient(point.gradient, self.problem.shift))
        least, free = l2 + 1e-10 * self._first_diagonal, self.problem.free
        if len(free) > 1 and not free[0].any():  # softmax's first class is held, but the others can all move from it
            slopes[0], free = -slopes[1:].sum(axis=0), self.problem.movable
        return np.divide(slopes**2, 2 * least, out=np.zeros(now.shape), where=changing & (least > 0) & free)

    def extrapolated_gap(self, fall: float) -> float:
        """For a model that is right only in shape: assume that the objective goes on falling as it has been."""
        window = max(2, len(self.values) // 4)
        if len(self.values) <= 2 * window:
            return np.inf if fall > 1e-15 * abs(self.values[-1]) else 100 * fall
        first, middle, last = self.values[-1 - 2 * window :: window]
        ratio = min((middle - last) / max(first - middle, 1e-300), 0.95)
        # A long run is one with plateaus, on which a window's fall can dip for a while and then return.
        windows = max(4 * ratio / (1 - ratio), min(len(self.values) / 50, 1.0))
        gap = max(windows * (middle - last), 4 * fall)
        return gap if gap < 0.01 * last else max(gap, first - last)  # far from the end, a trend says little
