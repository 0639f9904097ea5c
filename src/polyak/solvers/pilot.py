"""A rough solution on a sample of the rows, so that the far-off steps are cheap ones."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polyak.engine.gram import expand
from polyak.engine.loss import CURVATURE
from polyak.engine.rows import frozen
from polyak.io.block import Block
from polyak.objective.hessian import Picked
from polyak.objective.problem import Problem, column_extents
from polyak.solvers import costs
from polyak.solvers.descent import Descent
from polyak.solvers.monitor import Monitor
from polyak.solvers.newton import NewtonGuide
from polyak.solvers.shapes import newton_guide


class Pilot(NamedTuple):
    problem: Problem  # the full problem, with whatever smoothing was reached
    theta: np.ndarray
    expected: float  # an objective that theta ought to beat on all the rows
    guide: NewtonGuide


def newton_descent(problem: Problem, monitor: Monitor, theta: np.ndarray | None = None) -> Descent:
    """With no theta, it starts from a sixteenth of the rows if that saves time, and from the empty model otherwise."""
    source, guide = problem.source, newton_guide(problem, monitor)
    if theta is not None:
        return Descent(guide, theta)
    size = max(source.size // 16, 6 * problem.free.size, 1000)
    one_step = problem.loss.quadratic and guide.exact
    if size > source.size / 4 or costs.one_pass(problem) < 4 * costs.CALL or one_step:
        return Descent(guide, problem.start())
    sample = problem.sample(size)
    monitor.spend(sample.size / source.size if monitor.budget == np.inf else 0)
    pilot = solve_sample(problem, monitor, sample)
    guide = newton_guide(pilot.problem, monitor)
    guide.inherit(pilot.guide)
    return Descent(guide, pilot.theta, pilot.expected)


def solve_sample(problem: Problem, monitor: Monitor, sample: Block) -> Pilot:
    problem = rounded(problem)
    small, start = problem.on(sample), problem.start()
    few, noise = small.sample(300), problem.free.size / sample.size  # about the gap that sampling leaves anyway
    curvature = Picked.whole(few).terms(problem.loss, start, 0.1)[CURVATURE].mean()
    # A few rows' worth of ridge keeps a level that the sample barely has from running off to where the rest of its
    # rows would make Newton's step useless. With few rows for each column, it takes more to stop overfitting.
    rows_worth = 1e-3 if problem.loss.quadratic else 3 + 800 * min(noise, 0.2) ** 1.3
    ridge = rows_worth * curvature / sample.size * np.r_[0, _entry_squares(problem, sample, few)]
    if not np.isfinite(ridge).all():
        problem.check_finite()
    small = replace(small, penalty=problem.penalty.with_l2(problem.penalty.l2 + ridge))

    aside = monitor.aside(min(noise, 0.2) / 6)
    null = small.evaluate(start, gradient=False).value
    aside.good_enough = 1e-3 * null
    descent = newton_descent(small, aside)
    solution = descent.run(30)
    monitor.floor = monitor.floor or aside.floor
    assert isinstance(descent.guide, NewtonGuide)
    return Pilot(replace(problem, loss=descent.problem.loss), solution.theta, 1.2 * null, descent.guide)


def _entry_squares(problem: Problem, sample: Block, few: Block) -> np.ndarray:
    """The mean square of each column where it is away from its usual value."""
    table = np.empty((few.size, problem.source.width + 1))
    expand(few.rows, frozen(np.arange(few.size)), frozen(np.ones(few.size)), problem.shift, table)
    with np.errstate(over="ignore"):
        squares = np.einsum("ij,ij->j", table, table)[1:] / np.maximum(np.count_nonzero(table, axis=0)[1:], 1)
        return squares if squares.all() else np.where(squares, squares, column_extents(sample, problem.shift)[1] ** 2)


def rounded(problem: Problem) -> Problem:
    """The problem with any kink in its loss rounded, over about the spread of the targets, unless it already is."""
    if not problem.loss.kinked or problem.loss.width:  # type: ignore[attr-defined]
        return problem
    y = problem.sample(1000).y
    spread = float(np.abs(y - np.median(y)).mean()) or float(np.abs(y).max(initial=0)) or 1.0
    return replace(problem, loss=problem.loss.smoothed(1.0 if problem.loss.classifies else spread))
