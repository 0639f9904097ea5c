"""A model of the objective's curvature, from which a descent gets its steps and an estimate of its gap."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polyak.objective.centring import Centring
from polyak.objective.design import Collector
from polyak.objective.problem import Point, Problem
from polyak.objective.rows import DesignRows

# Damping starts at the least. A step cut to under `_SHORT` raises it tenfold, to at least `_ALARMED`, and a whole step
# quarters it, as in the Levenberg-Marquardt method.
_LEAST_DAMPING, _ALARMED, _SHORT = 1e-4, 0.01, 0.3
_CHANGING = 0.3  # the share by which a diagonal entry must move between two looks to count as unsettled
_VANISHED = 1e-10  # the share of its first curvature that an unsettled parameter is assumed to keep
_SLOWEST = 0.95  # the most that one window's fall is taken to be of the last one's
_MARGIN = 4  # a factor of safety on any extrapolation
_LONG_RUN = 50  # steps, by which plateaus are likely
_NEAR_THE_END = 0.01  # a relative gap below which the recent trend can be believed


class Proposal(NamedTuple):
    step: np.ndarray
    fall: float  # what the quadratic model says the step gains
    gap: float  # a cautious estimate of f − f*
    # For a step that ignores the l1 kinks, so that coefficients must be stopped at zero: the model's own centring.
    centring: Centring | None = None
    gap_after: float = np.inf  # if the model is exact, the gap once the step is taken


class CurvatureModel(ABC):
    couples_all = False  # whether it has an entry for every pair of parameters
    checks_hidden_gap = True  # which a rough answer can do without

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.damping = 0.0 if problem.loss.quadratic else _LEAST_DAMPING  # see `Hessian`
        self.stale = True  # whether to rebuild it at the next point
        self.built_value = np.inf  # the objective when it last was
        self.values: list[float] = []  # the objective at each point so far
        self.fall = np.inf  # predicted by the last proposal
        self.moments: np.ndarray | None = None  # the Hessian's first row and diagonal, when last measured
        self._first_diagonal: np.ndarray | None = None

    @property
    @abstractmethod
    def name(self) -> str: ...

    def collector(self, theta: np.ndarray) -> Collector | None:
        """What the pass at theta should collect besides the gradient."""
        return None

    @abstractmethod
    def propose(self, point: Point, previous: Point | None, allowance: float) -> Proposal:
        """`allowance` is the gap that would end the run; an estimate under it is checked harder."""

    @abstractmethod
    def distrust(self) -> None:
        """The last step failed, so rebuild the model with more care."""

    def total(self, task: Callable[[DesignRows], np.ndarray], row_cost: float = 0.0) -> np.ndarray:
        """Sum a task over the rows that the model is built from."""
        return self.problem.design.reduce(task)

    def retarget(self, problem: Problem) -> None:
        """Go on to a neighbouring problem over the same rows."""
        self.problem, self.values, self.fall, self.stale = problem, [], np.inf, True

    def took(self, length: float) -> None:
        """Learn from how much of the step the line search accepted."""
        if self.problem.loss.quadratic:
            return
        if length < _SHORT:
            self.damping, self.stale = min(1.0, max(10 * self.damping, _ALARMED)), True
        elif length >= 1:
            self.damping = max(self.damping / 4, _LEAST_DAMPING)

    @property
    def alarm(self) -> float:
        """The damping that short steps have added, from 0 to about 1."""
        return max(self.damping - _LEAST_DAMPING, 0.0)

    def moved_far(self, value: float, share: float) -> bool:
        """Whether the objective has fallen by this share since the model was built."""
        return not self.problem.loss.quadratic and self.built_value - value > share * abs(value)

    def hidden_gap(self, point: Point, before: np.ndarray | None, now: np.ndarray) -> np.ndarray:
        """What each parameter might still gain if its diagonal curvature, which is changing, were to vanish.

        One outlier can supply nearly all of a column's curvature and lose it over the next steps. Until it has,
        Newton's prediction is far too small.
        """
        penalty, free = self.problem.penalty, self.problem.free
        if self._first_diagonal is None:
            self._first_diagonal = now if before is None else np.maximum(now, before)
        changing = np.True_
        if before is not None:
            changing = np.abs(now - before) > _CHANGING * (np.maximum(now, before) + penalty.diagonal)
        if not changing.any():
            return np.zeros(now.shape)
        slopes, least = penalty.steepest(point.theta, point.gradient), penalty.l2 + _VANISHED * self._first_diagonal
        if len(free) > 1 and not free[0].any():  # softmax's first class is held, but the others can all move from it
            slopes, free = np.vstack([-slopes[1:].sum(axis=0), slopes[1:]]), self.problem.movable
        return np.divide(slopes**2, 2 * least, out=np.zeros(now.shape), where=changing & (least > 0) & free)

    def extrapolated_gap(self, fall: float) -> float:
        """For a model that is right only in shape, assume that the objective goes on falling as it has been."""
        window = max(2, len(self.values) // 4)
        if len(self.values) <= 2 * window:  # with no trend yet, only a fall that is all rounding can end the run
            return np.inf if fall > 1e-15 * abs(self.values[-1]) else 100 * fall
        first, middle, last = self.values[-1 - 2 * window :: window]
        ratio = min((middle - last) / max(first - middle, 1e-300), _SLOWEST)
        # On a plateau, a window's fall can dip for a while and then return.
        windows = max(_MARGIN * ratio / (1 - ratio), min(len(self.values) / _LONG_RUN, 1.0))
        gap = max(windows * (middle - last), _MARGIN * fall)
        return gap if gap < _NEAR_THE_END * last else max(gap, first - last)
