"""The one place that counts passes, records the run, shows progress and decides when a gap is small enough."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from polyak.engine.loss import Loss

DEFAULT_TOL = 1e-6

# A relative gap means nothing once f* is zero to rounding, so f* counts as at least this share of the starting loss.
FLOOR = 1e-10


class Record(NamedTuple):
    """The state of a run at one moment. `gap` is NaN where it was not measured."""

    passes: float
    seconds: float
    objective: float
    gap: float


@dataclass
class Solution:
    theta: np.ndarray
    objective: float
    gap: float  # (f − f*)/f*
    certified: bool
    converged: bool
    reason: str
    method: str
    step: np.ndarray | None = None  # where Newton's method would move next
    loss: Loss | None = None  # as smoothed at the end, if it has a kink
    row_slopes: np.ndarray | None = None  # for a kink met exactly: each row's share of a subgradient that balances
    details: dict[str, float] = field(default_factory=dict)  # settings that the method chose, and its by-products


@dataclass
class Monitor:
    tol: float = DEFAULT_TOL
    budget: float = np.inf  # passes
    precision: float = np.inf  # also require (f − f*)/dispersion below this: a bound in standard errors
    good_enough: float = -np.inf  # an objective at which to stop whatever the gap
    polish: bool = False  # on a tiny problem, go on to the limit of rounding
    rough: bool = False  # a start or a comparison is all that is wanted, so spend nothing on proofs
    listener: Callable[[Record], None] | None = None
    keeper: Callable[[Callable[[], dict[str, Any]]], None] | None = None  # saves a method's state now and then
    resumed: dict[str, Any] | None = None  # the state that an interrupted run saved
    passes: float = 0.0
    floor: float = 0.0
    history: list[Record] = field(default_factory=list)
    began: float = field(default_factory=time.perf_counter)

    @property
    def remaining(self) -> float:
        return self.budget - self.passes + 1e-9

    def spend(self, passes: float = 1.0) -> None:
        self.passes += passes

    def record(self, objective: float, gap: float = np.nan) -> None:
        self.history.append(Record(self.passes, time.perf_counter() - self.began, objective, gap))
        if self.listener:
            self.listener(self.history[-1])

    def keep(self, state: Callable[[], dict[str, Any]]) -> None:
        if self.keeper:
            self.keeper(state)

    def relative(self, gap: float, objective: float) -> float:
        """An absolute gap as a share of the optimum that it implies."""
        if not gap > 0:
            return 0.0 if gap <= 0 else np.inf
        return gap / max(objective - gap, self.floor, 1e-300)

    def allowance(self, objective: float, dispersion: float = np.inf) -> float:
        """The largest absolute gap that counts as converged."""
        allowed = self.tol * max(objective / (1 + self.tol), self.floor)
        if objective <= self.floor:  # an exact fit has no standard errors
            return allowed
        return min(allowed, max(self.precision * max(dispersion, 1e-300), 1e-7 * allowed))

    def aside(self, tol: float) -> "Monitor":
        """A monitor for a sub-problem, whose reads and records are not this run's."""
        return Monitor(tol, floor=self.floor, rough=True)
