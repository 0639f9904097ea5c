"""The verdict on the coefficients that shrinking some levels has moved, by Hausman's test.

The test needs error bars. A fit that reports none borrows those of its nearest problem that can have them.
"""

from dataclasses import replace

import numpy as np
from msgspec import structs

from polyak.api.assemble import listed
from polyak.api.error_bars import sandwich, why_no_errors
from polyak.api.priors import with_curvature
from polyak.api.request import can_absorb, is_accepted
from polyak.api.task import Task
from polyak.engine.losses import Logistic
from polyak.features.terms import Factor
from polyak.inference.error_bars import Cause, ErrorBars, Identified
from polyak.inference.shrunk import Moved, ShrunkTerm, moved_by_blocks, moved_by_shrinking
from polyak.model.fitted import Fitted
from polyak.objective.cholesky import Cholesky
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.wide.system import WideSystem

_LARGE_GROUP = 50  # observations to a level, from which a logistic fit can absorb it
# Absorbing inflates a logistic fit, and the joint mode deflates it. Together that is so many times its levels over its
# rows, and shows no relation to the effects. A larger share of a coefficient is too much to pass over all the same.
_INFLATION, _MOST_EXCUSED = 2.5, 0.15


def nearest_testable(task: Task, problem: Problem, theta: np.ndarray) -> tuple[Task, Problem] | None:
    """Turn error bars on and round any kink. Return None if they would still not hold, or be slow."""
    task, problem = replace(task, options=replace(task.options, inference="auto")), with_curvature(problem, theta)
    has_slopes = (problem.movable & problem.penalty.exempt)[1:].any()
    return (task, problem) if has_slopes and not why_no_errors(task, problem) else None


def judge_wide_levels(model: Fitted, bars: ErrorBars, task: Task, system: WideSystem, theta: np.ndarray) -> None:
    terms, size = ShrunkTerm.all_of(system, theta), len(system.free)
    excused = _excused(model, task, system.layout.levels)[:size]
    moved = moved_by_shrinking(terms, system, system.free, bars.stderr[0, :size], excused)
    _report(model, bars, task, moved, system.layout.first)


def judge_few_levels(
    model: Fitted, task: Task, problem: Problem, solution: Solution, monitor: Monitor, identified: Identified
) -> None:
    """These have blocks of the penalty, and come after all other columns."""
    bars, blocks = model.errors, [block for block in problem.penalty.blocks if block.is_independent]
    if not blocks or problem.outputs > 1:
        return
    if why_no_errors(task, problem) and (nearest := nearest_testable(task, problem, solution.theta)):
        task, problem = nearest
        if problem.loss.kinked:
            solution = replace(solution, theta=_after_rounding(problem, solution.theta))
        found = sandwich(task, problem, solution, monitor, identified)
        bars, model.passes = None if isinstance(found, str) else found, float(monitor.passes)
    if not (bars and bars.bread.size):
        return
    first, tested = blocks[0].parameters.start - 1, problem.movable & problem.penalty.exempt
    excused = _excused(model, task, problem.design.width - first)
    weight, theta = problem.design.weight, solution.theta[0]
    moved = moved_by_blocks(blocks, weight, theta, bars.bread, tested, bars.stderr[0], excused)
    _report(model, bars, task, moved, first)


def _after_rounding(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """Take Newton's step from a kinked loss's optimum to the rounded one's. A solver would sharpen the kink again."""
    hessian = problem.design.reduce(Hessian.at(problem, theta, 0.0).whole)
    problem.penalty.add_curvature(hessian)
    return theta - Cholesky(hessian, problem.free.ravel()).solve(problem.evaluate(theta).gradient.ravel())


def _excused(model: Fitted, task: Task, levels: int) -> np.ndarray:
    inflation = min(_INFLATION * levels / task.observations, _MOST_EXCUSED) * isinstance(model.loss, Logistic)
    return inflation * np.abs(model.theta[0])


def _report(model: Fitted, bars: ErrorBars, task: Task, moved: Moved, first: int) -> None:
    """A formula that says re() vouches for its prior, so it keeps its intervals. The default has no such warrant."""
    if task.options.formula is None:
        bars.withhold(np.pad(moved.perhaps, (0, model.theta.size - len(moved.perhaps))), Cause.SHRUNK)
    named = moved.clearly if task.options.formula else moved.perhaps
    if not named[1:].any():
        return
    encoding = model.encoding
    if isinstance(model.loss, Logistic) and task.observations < _LARGE_GROUP * (encoding.width - first):
        cure = "The groups are too small for a logistic fit to absorb, so add each one's mean of those columns"
    elif not can_absorb(model.loss) or not is_accepted(task.options, formula="1 | g"):
        cure = "This fit cannot absorb them, so add each group's mean of those columns"
    else:
        terms = (
            structs.replace(term, shrunk=False, absorbed=True) if isinstance(term, Factor) and start >= first else term
            for term, start in zip(encoding.terms, encoding.starts, strict=False)  # type: ignore[attr-defined]
        )
        absorbing = replace(encoding, terms=tuple(terms))  # type: ignore[type-var]
        cure = f"This formula absorbs them: {absorbing.formula(model.roles.get('target'), True)}"
        if model.loss.log_link and not model.loss.unit_dispersion:
            cure += ', under loss="poisson" if the groups are small'
        if not any(category.absorbed for category in absorbing.categories):  # they are the cells of s(g, h)
            cure = "To absorb the cells of two categories, write | g:h"
    verb, names = "are" if moved.clearly[1:].any() else "may be", listed(task, np.r_[False, named[1:]])
    model.notes.append(f"The shrunk effects {verb} related to {names}, which biases their coefficients. {cure}")
