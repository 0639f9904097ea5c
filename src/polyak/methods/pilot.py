"""A rough solution on a sample of the rows, so that the far-off steps are cheap ones."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polyak.data.block import Block
from polyak.engine.loss import CURVATURE
from polyak.methods import costs
from polyak.methods.descent import Descent
from polyak.methods.hessian import Picked
from polyak.methods.monitor import Monitor
from polyak.methods.newton import NewtonGuide
from polyak.methods.problem import Problem, column_extents
from polyak.methods.shapes import newton_guide


class Pilot(NamedTuple):
    problem: Problem  # the full problem, with whatever smoothing was reached
    theta: np.ndarray
    expected: float  # an objective that theta ought to beat on all the rows
    guide: NewtonGuide


def newton_descent(problem: Problem, monitor: Monitor) -> Descent:
    """A descent that starts from a sixteenth of the rows if that saves time, and from the empty model otherwise."""
    source, guide = problem.source, newton_guide(problem, monitor)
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
    terms = Picked.whole(small.sample(500)).terms(problem.loss, start, 0.1)
    # A few rows' worth of ridge, by each column's largest value, keeps a level that the sample barely has from
    # running off to where the rest of its rows would make Newton's step useless.
    rows_worth = (1e-3 if problem.loss.quadratic else 2) * terms[CURVATURE].mean() / sample.size
    ridge = rows_worth * np.r_[0, column_extents(sample, problem.shift)[1] ** 2]
    if not np.isfinite(ridge).all():
        problem.check_finite()
    small = replace(small, penalty=problem.penalty.with_l2(problem.penalty.l2 + ridge))

    aside = monitor.aside(min(problem.free.size / sample.size, 0.1) / 2)  # about the gap that sampling leaves anyway
    null = small.evaluate(start, gradient=False).value
    aside.good_enough = 1e-3 * null
    descent = newton_descent(small, aside)
    solution = descent.run(30)
    monitor.floor = monitor.floor or aside.floor
    assert isinstance(descent.guide, NewtonGuide)
    return Pilot(replace(problem, loss=descent.problem.loss), solution.theta, 1.2 * null, descent.guide)


def rounded(problem: Problem) -> Problem:
    """The problem with any kink in its loss rounded, over about the spread of the targets, unless it already is."""
    if not problem.loss.kinked or problem.loss.width:  # type: ignore[attr-defined]
        return problem
    y = problem.sample(1000).y
    spread = float(np.abs(y - np.median(y)).mean()) or float(np.abs(y).max(initial=0)) or 1.0
    return replace(problem, loss=problem.loss.smoothed(1.0 if problem.loss.classifies else spread))
