"""The loop that runs any iterative solver, and the rule that stops it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

import numpy as np

from polyak.engine.loss import Loss
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.outliers import has_linear_tails
from polyak.solvers.quiet import QUIET_PASSES, quietest_loss


class Stop(StrEnum):
    """Why a run ends, in the order in which the driver asks."""

    CONVERGED = "the gap is within the tolerance"
    SEPARABLE = "the rows are separable"
    BUDGET = "the passes ran out"
    SLOW = "the gap was falling too slowly"
    STUCK = "rounding error stops any further progress"


class Iterate(NamedTuple):
    """Where a solver has got to. The gaps are absolute."""

    theta: np.ndarray
    objective: float
    gap: float  # a cautious estimate of f − f*
    allowance: float  # what `Goal.allowance` makes of this point
    proved: float = np.inf  # an upper bound on f − f*
    refining: bool = False  # whether another step would cheaply bring a proof, or more digits
    step: np.ndarray | None = None  # these three are those of `Solution`
    loss: Loss | None = None
    row_slopes: np.ndarray | None = None


class Solver(ABC):
    step_passes = 1.0  # the least that a step reads
    gives_up = Stop.STUCK  # what it means when the iterates end
    minds_quiet_rows = False  # which takes a theta in the design's columns, and an allowance that follows the goal's

    def __init__(self, problem: Problem, monitor: Monitor) -> None:
        self.problem, self.monitor = problem, monitor

    @property
    @abstractmethod
    def name(self) -> str: ...

    @abstractmethod
    def iterates(self) -> Iterator[Iterate]:
        """Yield at least one iterate, and end only when no progress can be made."""


def drive(solver: Solver, patience: float = np.inf) -> Solution:
    """Take iterates until one is within its allowance, or until the budget or `patience` more passes are spent."""
    monitor, design = solver.monitor, solver.problem.design
    goal, limit, stop = monitor.goal, design.reads.count + patience, solver.gives_up
    lowest = None
    for at in solver.iterates():
        if min(at.gap, at.proved) <= at.allowance and not at.refining:
            at = _for_quiet_rows(solver, at)
        lowest = at if lowest is None or at.objective < lowest.objective else lowest
        certified = at.proved <= at.allowance
        gap = at.proved if certified else at.gap
        monitor.record(at.objective, goal.relative(gap, at.objective))
        monitor.keep(lambda at=at: {"theta": design.centring.uncentred(at.theta)})  # type: ignore[misc]
        if gap <= at.allowance and not at.refining:
            stop = Stop.CONVERGED
        elif at.objective <= goal.good_enough:
            stop = Stop.SEPARABLE
        elif monitor.remaining < solver.step_passes:
            stop = Stop.BUDGET
        elif design.reads.count >= limit:
            stop = Stop.SLOW
        else:
            continue
        break
    if gap <= at.allowance:
        stop = Stop.CONVERGED
    elif stop is Stop.BUDGET and lowest and lowest.objective < at.objective and solver.problem.loss.kinked:
        at, gap = lowest, lowest.gap  # a step down a rounded loss may go up the exact one
    # A run that rounding keeps from a twentieth of a standard error has still met `tol`.
    converged = stop is Stop.CONVERGED or (stop is Stop.STUCK and gap <= goal.allowance(at.objective))
    verdict = goal.relative(gap, at.objective), bool(certified), bool(converged), stop.value, solver.name
    return Solution(at.theta, at.objective, *verdict, at.step, at.loss, at.row_slopes)


def _for_quiet_rows(solver: Solver, at: Iterate) -> Iterate:
    """Lower the goal's ceiling, and with it this iterate's allowance, if some rows are on a far smaller scale."""
    problem, goal = solver.problem, solver.monitor.goal
    if goal.rough or not solver.minds_quiet_rows or not has_linear_tails(problem.loss):
        return at
    if solver.monitor.remaining < QUIET_PASSES or at.objective <= goal.floor:
        return at
    goal.allow_for(quietest_loss(problem, at.theta), at.objective, problem.design.size)
    return at._replace(allowance=min(at.allowance, goal.allowance(at.objective)))
