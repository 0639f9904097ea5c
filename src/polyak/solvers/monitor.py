"""The record of a run, with its goal and its budget of passes, and the solution that it ends in."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from polyak.engine.loss import Loss
from polyak.io.block import Block
from polyak.objective.design import Reads
from polyak.solvers.goal import Goal


class Record(NamedTuple):
    """The state of a run at one moment. `gap` is NaN where it was not measured."""

    passes: float
    seconds: float
    objective: float
    gap: float


@dataclass
class Solution:
    theta: np.ndarray  # in the design's coordinates
    objective: float
    gap: float  # (f − f*)/f*
    certified: bool
    converged: bool
    reason: str
    method: str
    step: np.ndarray | None = None  # where Newton's method would move next
    loss: Loss | None = None  # as smoothed at the end, if it has a kink
    row_slopes: np.ndarray | None = None  # for a kink met exactly: each row's share of a subgradient that balances
    stderr: np.ndarray | None = None  # of the user's parameters by random scaling, if that was asked for
    details: dict[str, float] = field(default_factory=dict)  # settings that the method chose, and its by-products
    plan: list[str] = field(default_factory=list)  # each solver that ran, and why


@dataclass
class Monitor:
    goal: Goal = field(default_factory=Goal)
    budget: float = np.inf  # passes
    reads: Reads = field(default_factory=Reads)  # those of the design that the budget is for
    listener: Callable[[Record], None] | None = None
    onlooker: Callable[[Block, np.ndarray], None] | None = None  # sees each batch of one pass, and the theta after it
    keeper: Callable[[Callable[[], dict[str, Any]]], None] | None = None  # saves a method's state now and then
    resumed: dict[str, Any] | None = None  # the state that an interrupted run saved
    history: list[Record] = field(default_factory=list)
    began: float = field(default_factory=time.perf_counter)

    @property
    def passes(self) -> float:
        return round(self.reads.count, 9)  # the shares of a pass must add up to a whole one

    @property
    def remaining(self) -> float:
        return self.budget if self.unlimited else self.budget - self.passes

    @property
    def unlimited(self) -> bool:
        return self.budget == np.inf

    def record(self, objective: float, gap: float = np.nan) -> None:
        self.history.append(Record(self.passes, time.perf_counter() - self.began, objective, gap))
        if self.listener:
            self.listener(self.history[-1])

    def keep(self, state: Callable[[], dict[str, Any]]) -> None:
        if self.keeper:
            self.keeper(state)

    def aside(self, tol: float) -> "Monitor":
        """A monitor for a rough answer to a sub-problem, with no budget and a record of its own."""
        return Monitor(Goal(tol, floor=self.goal.floor, ceiling=self.goal.ceiling, rough=True))
