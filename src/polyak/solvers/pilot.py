"""Newton's method from a rough solution on a sample of the rows, so that the far-off steps are cheap ones."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polyak.engine.loss import CURVATURE
from polyak.objective.design import Design
from polyak.objective.problem import Problem
from polyak.solvers import costs
from polyak.solvers.descent import Descent
from polyak.solvers.driver import drive
from polyak.solvers.monitor import Monitor
from polyak.solvers.newton import NewtonModel
from polyak.solvers.smoothing import rounded

# A pilot has this share of the rows, but no fewer than these for each parameter and in all.
_SHARE, _ROWS_A_PARAMETER, _FEWEST_ROWS = 1 / 16, 6, 1000
_LARGEST_SHARE, _CHEAP_PASS = 1 / 4, 4 * costs.CALL  # beyond the first or under the second, a pilot saves nothing
_PATIENCE = 30  # passes over the sample
_SCALE_ROWS, _DAMPING = 300, 0.1  # for the typical size of each column, and of the curvature
_NOISIEST = 0.2  # parameters a row, beyond which the pilot's ridge and tolerance stop growing
_TOLERANCE = 1 / 6  # of the gap that sampling leaves anyway
_SEPARABLE, _WORSE = 1e-3, 1.2  # shares of the empty model's objective: to stop at, and to reject the pilot at
# A few rows' worth of ridge keeps a level that the sample barely has from running off to where the rest of its rows
# would make Newton's step useless. With few rows for each column it takes more, by a power law found by trial.
_QUADRATIC_ROWS, _LEAST_ROWS, _MORE_ROWS, _POWER = 1e-3, 3, 800, 1.3


class Pilot(NamedTuple):
    problem: Problem  # the full problem, with whatever smoothing was reached
    theta: np.ndarray
    expected: float  # an objective that theta ought to beat on all the rows
    model: NewtonModel


def newton_descent(problem: Problem, monitor: Monitor, start: np.ndarray | None = None) -> Descent:
    """With no start, it begins from a pilot if that saves time, and from the empty model otherwise."""
    problem, rows = rounded(problem), problem.design.size
    model = NewtonModel(problem, monitor.unlimited)
    if start is not None:
        return Descent(model, monitor, start)
    size = max(int(_SHARE * rows), _ROWS_A_PARAMETER * problem.free.size, _FEWEST_ROWS)
    one_step = problem.loss.quadratic and model.exact
    if size > _LARGEST_SHARE * rows or model.rebuild.a_pass < _CHEAP_PASS or one_step:
        return Descent(model, monitor, problem.start())
    pilot = solve_sample(problem, monitor, size)
    model = NewtonModel(pilot.problem, monitor.unlimited)
    model.inherit(pilot.model)
    return Descent(model, monitor, pilot.theta, pilot.expected)


def solve_sample(problem: Problem, monitor: Monitor, size: int) -> Pilot:
    small, start = rounded(problem).on_sample(size), problem.start()
    design, noise = small.design, min(problem.free.size / small.design.size, _NOISIEST)
    curvature = design.sample(_SCALE_ROWS).terms(small.loss, start, _DAMPING)[CURVATURE].mean()
    rows_worth = _QUADRATIC_ROWS if problem.loss.quadratic else _LEAST_ROWS + _MORE_ROWS * noise**_POWER
    ridge = rows_worth * curvature / design.size * np.r_[0, entry_squares(design)]
    if not np.isfinite(ridge).all():
        design.check_finite()
    small = replace(small, penalty=problem.penalty.with_l2(problem.penalty.l2 + ridge))
    aside, null = monitor.aside(_TOLERANCE * noise), small.evaluate(start, gradient=False).value
    aside.goal.good_enough = _SEPARABLE * null
    descent = newton_descent(small, aside)
    solution = drive(descent, _PATIENCE)
    monitor.goal.set_floor(0.0, aside.goal.floor)
    assert isinstance(descent.model, NewtonModel)
    return Pilot(replace(problem, loss=descent.problem.loss), solution.theta, _WORSE * null, descent.model)


def entry_squares(design: Design) -> np.ndarray:
    """The mean square of each column where it is away from its usual value."""
    table = design.sample(_SCALE_ROWS).dense()[:, 1:]
    with np.errstate(over="ignore"):
        squares = np.einsum("ij,ij->j", table, table) / np.maximum(np.count_nonzero(table, axis=0), 1)
        return squares if squares.all() else np.where(squares, squares, design.visit().extents()[1] ** 2)
