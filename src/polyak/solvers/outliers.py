"""Keep the size of outliers out of a robust loss's objective, where it would swamp any tolerance and any digits.

In its tails the loss is a straight line. Moving a target along one changes the objective by a constant, so long as the
fit stays well clear of it. So far targets are pulled in (winsorised), and the answer is checked to have stayed clear.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from polyak.engine.loss import VALUE, Loss
from polyak.engine.rows import frozen
from polyak.io.block import ABSENT, Block
from polyak.objective.centring import Centring
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows, loss_terms
from polyak.solvers.monitor import Monitor, Solution

_REACH = 50  # typical residuals from the fit, at which targets are held
_CLEARANCE = 0.1  # the share of that distance that the solution must keep from a moved target
_WIDENING = 100  # of the distance, after a solution has come too close
_INFLATED = 4  # how many times the objective may exceed what it would be with the targets held around the solution
_TIES = 100  # residuals within this many allowances are those of rows that are fitted exactly, and show no scale
_SAMPLE_ROWS, _ROUNDS = 2000, 8
_FEWEST_PASSES = 3  # to measure a solution, improve on it, and check the answer


def has_linear_tails(loss: Loss) -> bool:
    return not loss.classifies and loss.corner(ABSENT) is not None


def winsorised(problem: Problem) -> Problem:
    """The problem with its far targets pulled in towards their median, if the loss is robust."""
    window = _first_window(problem) if has_linear_tails(problem.loss) else None
    return window.applied_to(problem) if window else problem


def despite_outliers(
    solver: Callable[[Problem, Monitor, np.ndarray | None], Solution],
    problem: Problem,
    monitor: Monitor,
    start: np.ndarray | None,
) -> Solution:
    """Run the solver, on winsorised targets if the loss is robust and some targets are far out."""
    if not has_linear_tails(problem.loss):
        return solver(problem, monitor, start)
    window, verified = _first_window(problem) if monitor.remaining >= 2 else None, None
    if window and start is None and not monitor.unlimited:
        # One pass is not misled by outliers, and shows where the window belongs with no passes spent on widening it.
        budget, monitor.budget = monitor.budget, monitor.passes + 1
        first, monitor.budget = solver(problem, monitor, None), budget
        if first.converged or monitor.remaining < _FEWEST_PASSES:
            return first
        start, window = first.theta, _tighter_window(problem, first.theta, np.inf, 0.0)
    for _ in range(_ROUNDS):
        recorded, budget = len(monitor.history), monitor.budget
        monitor.budget -= window is not None  # for the check
        solution = solver(window.applied_to(problem) if window else problem, monitor, start)
        monitor.budget, start, held = budget, solution.theta, solution.objective
        if window:
            close, excess = problem.design.reduce(partial(window.check, problem.loss.smoothed(0.0), start))
            solution = _restored(solution, excess / problem.design.weight, monitor, recorded)
        if window and close:
            window = replace(window, theta=start, reach=_WIDENING * window.reach)
        else:
            verified, window = solution, _tighter_window(problem, start, held, monitor.goal.allowance(held))
            if window is None:
                return solution
        if monitor.remaining < _FEWEST_PASSES:
            return replace(solution, converged=False, reason="the passes ran out")
    return verified or solver(problem, monitor, start)


@dataclass(frozen=True)
class _Window:
    """Holds each target within `reach` of the margin that theta gives it."""

    theta: np.ndarray
    centring: Centring
    reach: float

    def __call__(self, block: Block) -> Block:
        if self.theta[:, 1:].any():
            middle = DesignRows(block, self.centring).margins(self.theta)[0]
        else:
            middle = self.theta[0, 0] + (block.offsets if len(block.offsets) else 0.0)
        return block._replace(y=frozen(np.clip(block.y, middle - self.reach, middle + self.reach)))

    def applied_to(self, problem: Problem) -> Problem:
        return replace(problem, design=problem.design.map(self))

    def distance_moved(self, block: Block) -> float:
        return float(block.full_weights() @ np.abs(self(block).y - block.y))

    def check(self, loss: Loss, theta: np.ndarray, rows: DesignRows) -> tuple[int, float]:
        """How many moved targets theta comes close to, and the summed loss that moving them took away."""
        held = self(rows.block).y
        moved = rows.take(held != rows.y)
        y, z = held[moved.picks], moved.margins(theta)
        close = np.sign(moved.y - y) * (y - z[0]) < _CLEARANCE * self.reach
        excess = loss_terms(loss, moved.y, z)[VALUE, 0] - loss_terms(loss, y, z)[VALUE, 0]
        return int(close.sum()), float(moved.weights @ excess)


def _first_window(problem: Problem) -> _Window | None:
    """A window around the constant that fits a sample best, or None if the targets beyond it are of little account."""
    design, theta = problem.design, np.zeros(problem.free.shape)
    few = design.sample(_SAMPLE_ROWS)
    residuals = few.y - few.margins(theta)[0]
    if not few.size:
        return None
    theta[0, 0] = _quantile(residuals, getattr(problem.loss, "level", 0.5), few.weights)
    residuals -= theta[0, 0]
    window = _Window(theta, design.centring, _reach(problem.loss, residuals, few.weights, 0.0))
    within = np.average(np.minimum(np.abs(residuals), window.reach), weights=few.weights)
    return window if design.scan(window.distance_moved) > (_INFLATED - 1) * within * design.weight > 0 else None


def _tighter_window(problem: Problem, theta: np.ndarray, objective: float, allowance: float) -> _Window | None:
    """A window around a solution, or None if that would leave its objective much as it is."""
    few, loss = problem.design.sample(_SAMPLE_ROWS), problem.loss.smoothed(0.0)
    z = few.margins(theta)
    if not (reach := _reach(loss, few.y - z[0], few.weights, _TIES * allowance)):
        return None
    losses = loss_terms(loss, np.clip(few.y, z[0] - reach, z[0] + reach), z)[VALUE, 0]
    expected = np.average(losses, weights=few.weights) + problem.penalty.value(theta)
    return _Window(theta, problem.design.centring, reach) if objective > _INFLATED * expected else None


def _reach(loss: Loss, residuals: np.ndarray, weights: np.ndarray, ties: float) -> float:
    """How far out to hold the targets, or zero if the residuals have no scale."""
    if delta := getattr(loss, "delta", 0.0):  # Huber's, within which the loss is not yet straight
        return _REACH * max(delta, _quantile(np.abs(residuals), 0.5, weights))
    inexact = np.abs(residuals) > ties
    return _REACH * _quantile(np.abs(residuals[inexact]), 0.5, weights[inexact]) if inexact.any() else 0.0


def _quantile(values: np.ndarray, level: float, weights: np.ndarray) -> float:
    order = np.argsort(values)
    reached = np.cumsum(weights[order])
    return float(values[order[np.searchsorted(reached, level * reached[-1])]])


def _restored(solution: Solution, excess: float, monitor: Monitor, recorded: int) -> Solution:
    """Put the constant back into a solution and into its part of the record. A proof was for the moved targets."""
    share = solution.objective / max(solution.objective + excess, 1e-300)
    monitor.history[recorded:] = [
        record._replace(objective=record.objective + excess, gap=record.gap * share)
        for record in monitor.history[recorded:]
    ]
    return replace(solution, objective=solution.objective + excess, gap=solution.gap * share, certified=False)
