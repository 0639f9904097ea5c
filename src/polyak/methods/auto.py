"""The default method: choose a way to the optimum from the problem's shape, and change it if it proves slow."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np

from polyak.data.block import Block
from polyak.methods import costs
from polyak.methods.descent import Descent
from polyak.methods.diagonal import DiagonalGuide
from polyak.methods.direct import is_tiny, solve_directly
from polyak.methods.dual import dual_ascent, reach, suits_dual
from polyak.methods.hessian import Curvature, Picked
from polyak.methods.monitor import Monitor, Solution
from polyak.methods.newton import NewtonGuide
from polyak.methods.one_pass import filtered_pass, pilot_size, preconditioned_pass
from polyak.methods.problem import Problem

MATRIX_LIMIT = 4000  # parameters beyond which no Hessian is ever formed
_WHOLE_SOFTMAX_LIMIT = 1000
_PATIENCE = 3000  # passes before giving up, when the caller sets no limit


def solve(problem: Problem, monitor: Monitor, theta: np.ndarray | None = None) -> Solution:
    """Minimise, from theta if one is given."""
    if is_tiny(problem) and (direct := solve_directly(problem, monitor)):
        return direct
    if theta is None and monitor.remaining < 4:
        first = _one_pass(problem, monitor)
        if first.converged or monitor.remaining < 1:
            return first
        theta = first.theta

    if _prefers_dual(problem):  # it has no use for a start, and is quicker from none than the others from a good one
        solution = dual_ascent(problem, monitor, 300)
        if solution.converged or monitor.remaining < 2:
            return solution
        theta = solution.theta if solution.gap < 1 else theta

    descent = begin(problem, monitor, theta)
    if isinstance(descent.guide, DiagonalGuide) and allows_matrix(problem):
        # Spend as long on the cheap method as the sure one would take; then neither choice can cost over double.
        guide = newton_guide(descent.problem, monitor)
        solution = descent.run(max(20, 6 * guide.cost))
        if solution.converged or monitor.remaining < 2 or solution.objective <= monitor.good_enough:
            return solution
        descent = Descent(newton_guide(descent.problem, monitor), solution.theta)
    return descent.run(_PATIENCE if monitor.budget == np.inf else np.inf)


def solve_sequence(problems: Iterable[Problem], monitor: Monitor) -> Iterator[Solution]:
    """Solve problems that differ only in their penalties, each from where the last one ended."""
    descent: Descent | None = None
    theta = None
    for problem in problems:
        if problem.loss.kinked or is_tiny(problem) or not prefers_matrix(problem):
            solution = solve(problem, monitor, theta)
        else:
            if descent:
                descent.retarget(problem)
            else:
                descent = begin(problem, monitor, theta)
            solution = descent.run(_PATIENCE)
        theta = solution.theta
        yield solution


def begin(problem: Problem, monitor: Monitor, theta: np.ndarray | None = None) -> Descent:
    """A descent at its first point: theta, or else the solution on a sample of the rows."""
    if problem.loss.kinked and not problem.loss.width:  # type: ignore[attr-defined]
        problem = replace(problem, loss=problem.loss.smoothed(_first_width(problem)))
    if not prefers_matrix(problem):
        return Descent(DiagonalGuide(problem, monitor), problem.start() if theta is None else theta)
    expected = np.inf
    if theta is None:
        problem, theta, expected = _pilot(problem, monitor)
    return Descent(newton_guide(problem, monitor), theta, expected)


def prefers_matrix(problem: Problem) -> bool:
    """Whether a factorised Hessian should beat some sixty passes with a diagonal one."""
    if not allows_matrix(problem):
        return False
    return problem.penalty.is_none or newton_guide(problem, Monitor()).cost < 15


def allows_matrix(problem: Problem) -> bool:
    size = problem.source.width + 1
    return size <= min(MATRIX_LIMIT, max(problem.source.size, 500)) and problem.outputs * size**2 <= MATRIX_LIMIT**2


def newton_guide(problem: Problem, monitor: Monitor) -> NewtonGuide:
    count, size = problem.free.shape
    whole = count * size <= _WHOLE_SOFTMAX_LIMIT * (2 if problem.penalty.is_none else 1) and count <= 30
    return NewtonGuide(problem, monitor, by_output=not whole)


def _prefers_dual(problem: Problem) -> bool:
    """The dual needs epochs in proportion to the rows' reach, unless there are so many columns that they never meet."""
    if not suits_dual(problem) or problem.loss.max_curvature is None and not problem.loss.kinked:
        return False
    if prefers_matrix(problem) or problem.shift.any():
        return False
    return problem.source.width > problem.source.size or reach(problem) * (problem.loss.max_curvature or 0.1) < 2


def _one_pass(problem: Problem, monitor: Monitor) -> Solution:
    narrow = prefers_matrix(problem) and not newton_guide(problem, monitor).by_output
    if not narrow:
        return filtered_pass(problem, monitor)
    size = pilot_size(problem)
    if problem.source.size <= size:  # the pilot is all the rows there are
        monitor.spend()
        aside = replace(monitor, budget=np.inf, passes=0.0, history=[], listener=None)
        solution = solve(problem, aside)
        monitor.record(solution.objective, solution.gap)
        return solution
    problem, theta, _ = _solve_sample(problem, monitor, problem.sample(size))
    return preconditioned_pass(problem, monitor, theta)


def _first_width(problem: Problem) -> float:
    """Round the kink over about the spread of the targets."""
    if problem.loss.classifies:
        return 1.0
    y = problem.sample(1000).y
    return float(np.abs(y - np.median(y)).mean()) or float(np.abs(y).max(initial=0)) or 1.0


def _pilot(problem: Problem, monitor: Monitor) -> tuple[Problem, np.ndarray, float]:
    """Start from a sixteenth of the rows if that saves time, so that the far-off steps are cheap ones."""
    source = problem.source
    size = max(source.size // 16, 6 * problem.free.size, 1000)
    one_step = problem.loss.quadratic and newton_guide(problem, monitor).exact
    if size > source.size / 4 or costs.one_pass(problem) < 4 * costs.CALL or one_step:
        return problem, problem.start(), np.inf
    sample = problem.sample(size)
    monitor.spend(sample.size / source.size if monitor.budget == np.inf else 0)
    return _solve_sample(problem, monitor, sample)


def _solve_sample(problem: Problem, monitor: Monitor, sample: Block) -> tuple[Problem, np.ndarray, float]:
    """The problem with the smoothing that was reached, a rough solution, and an objective that it ought to beat."""
    small = problem.on(sample)
    noise = problem.free.size / sample.size  # about the gap that sampling leaves anyway

    # A light ridge keeps columns that the sample all but misses from running off.
    start, few = problem.start(), Picked.whole(small.sample(1000))
    diagonal = Curvature.at(small, start).moments(few)[:, 1].mean(axis=0) * sample.size / few.block.size
    diagonal[0] = 0
    if not np.isfinite(diagonal).all():
        problem.check_finite()
    small = replace(small, penalty=problem.penalty.with_l2(problem.penalty.l2 + 1e-3 * noise * diagonal))
    aside = monitor.aside(noise / 2)
    null = small.evaluate(start, gradient=False).value
    aside.good_enough = 1e-3 * null
    descent = begin(small, aside)
    theta = descent.run(30).theta
    monitor.floor = monitor.floor or aside.floor
    return replace(problem, loss=descent.problem.loss), theta, 1.2 * null
