"""The default method: a plan of solvers, chosen from the problem's shape, which are run until one arrives.

A cheap solver gets as long as a sure one would take before that one takes over, so neither choice can cost much over
double.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polyak.io.block import ABSENT, Block
from polyak.objective.certificate import can_certify
from polyak.objective.problem import Problem
from polyak.solvers import costs
from polyak.solvers.anchors import loose_parameters
from polyak.solvers.descent import Descent
from polyak.solvers.diagonal import DiagonalModel
from polyak.solvers.direct import is_tiny, solve_directly
from polyak.solvers.driver import drive
from polyak.solvers.dual import dual_ascent, outruns_lbfgs, reach, suits_dual
from polyak.solvers.interior import interior_point
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import (
    DIAGONAL_PASSES,
    SMOOTHING_PASSES,
    NewtonModel,
    allows_matrix,
    prefers_matrix,
    rebuild_cost,
    splits_by_output,
)
from polyak.solvers.outliers import despite_outliers
from polyak.solvers.pilot import newton_descent
from polyak.solvers.row_space import has_few_rows, shrinks_in_row_space, solve_in_row_space
from polyak.solvers.small import is_small, solve_small
from polyak.solvers.smoothing import rounded
from polyak.solvers.stream.one_pass import one_pass
from polyak.solvers.working_set import WorkingSets, suits_working_sets

# Passes before giving up, when the caller sets no limit. Each of Newton's may bring a factorisation.
_PATIENCE, _NEWTON_PATIENCE, _DUAL_PATIENCE, _LEAST_PATIENCE = 3000, 1000, 300, 20
_FEW_PASSES = 7  # in a budget, under which the first is best spent on a stream solver
_FEW_KINKED_PASSES = 20  # the same for a kink, whose rounding takes about this long to narrow from a cold start
# Hessians that Newton's method usually takes: to be sure, and for a kink without and with an l1 term.
_SURE_REBUILDS, _KINK_REBUILDS, _KINK_LASSO_REBUILDS = 6, 30, 200
_KEPT_ROWS, _KEPT_ROWS_A_PARAMETER = 4000, 20  # that a stream solver would hold in any case
_FALLBACK_MATRIX = 1500  # a Hessian this size is worth having once a diagonal one has failed, however few the rows
_INTERIOR_ROWS = 2_000_000  # the interior-point method keeps some thirty numbers for each
_KINKED_REACH = 30  # the dual takes epochs in proportion to the reach, and beats a Hessian under this
_LASSO_COLUMNS, _TALL = 200, 4  # working sets pay from this many columns, unless there are this many rows for each


class Stage(NamedTuple):
    solver: Callable[[Problem, Monitor, np.ndarray | None], Solution | None]  # None if it proves not to apply
    reason: str
    needs_proof: bool = False  # whether its own estimate of the gap is too doubtful to end the plan


def solve(problem: Problem, monitor: Monitor, start: np.ndarray | None = None) -> Solution:
    """Minimise, from the start if one is given."""
    if monitor.resumed and monitor.resumed["theta"].shape == problem.free.shape:
        start = problem.design.centring.centred(monitor.resumed["theta"])
    return despite_outliers(solve_by_plan, problem, monitor, start)


def solve_by_plan(problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution:
    return follow(plan(problem, monitor, start is None), problem, monitor, start)


def follow(stages: Iterable[Stage], problem: Problem, monitor: Monitor, start: np.ndarray | None = None) -> Solution:
    """Run each stage from where the last ended, until one arrives. Failing that, return the lowest solution."""
    best, ran = None, []
    for solver, reason, needs_proof in stages:
        if (solution := solver(problem, monitor, start)) is None:
            continue
        ran.append(f"{solution.method[0].upper()}{solution.method[1:]}, because {reason}.")
        arrived = solution.converged and (solution.certified or not needs_proof)
        if arrived or best is None or np.isnan(best.gap) or solution.objective < best.objective:
            best = solution
        if arrived or monitor.remaining < 1 or solution.objective <= monitor.goal.good_enough:
            break
        start, problem = solution.theta, replace(problem, loss=solution.loss or problem.loss)
    assert best is not None
    best.plan = ran
    return best


def plan(problem: Problem, monitor: Monitor, cold: bool) -> Iterator[Stage]:
    """The stages in order. Each is worked out only once those before it have failed."""
    if is_tiny(problem):
        yield Stage(solve_directly, "the problem is tiny least squares")
    elif is_small(problem, monitor):
        yield Stage(solve_small, "the problem is small and smooth")
    few = _FEW_KINKED_PASSES if problem.loss.kinked and prefers_matrix(problem) else _FEW_PASSES
    if cold and monitor.remaining < few and problem.design.source.sequential:
        yield Stage(_stream, "few passes are allowed")
    if prefers_working_sets(problem, monitor):
        yield Stage(WorkingSets(solve_on_all_columns), "most of a wide lasso's coefficients are zero")
        return
    if cold and monitor.unlimited and _prefers_row_space(problem):
        yield Stage(partial(solve_in_row_space, thorough_newton), "there are few rows and many columns")
    if not monitor.resumed and _prefers_dual(problem) and _interior_cost(problem, monitor) > SMOOTHING_PASSES:
        patience = _DUAL_PATIENCE if problem.loss.kinked else min(_DUAL_PATIENCE, _sure_cost(problem))
        doubtful = len(loose_parameters(problem)) > 0 and not monitor.goal.rough  # nothing bounds what they may gain
        patience = min(patience, DIAGONAL_PASSES) if doubtful else patience  # as a descent is then likely to follow
        yield Stage(partial(dual_ascent, patience=patience), "the rows barely interact under this ridge", doubtful)
    yield from _general_stages(problem, monitor)


def solve_on_all_columns(problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution:
    """Solve by the stages that suit any problem."""
    return follow(_general_stages(problem, monitor), problem, monitor, start)


def newton(
    problem: Problem, monitor: Monitor, start: np.ndarray | None, patience: float = _NEWTON_PATIENCE
) -> Solution:
    return drive(newton_descent(problem, monitor, start), patience)


def thorough_newton(
    problem: Problem, monitor: Monitor, start: np.ndarray | None = None, patience: float = _NEWTON_PATIENCE
) -> Solution:
    """Newton's method with a Hessian that couples all the parameters, even those of different classes."""
    model = NewtonModel(rounded(problem), monitor.unlimited, thorough=True)
    return drive(Descent(model, monitor, problem.start() if start is None else start), patience)


def lbfgs(problem: Problem, monitor: Monitor, start: np.ndarray | None, patience: float = _PATIENCE) -> Solution:
    model = DiagonalModel(rounded(problem))
    return drive(Descent(model, monitor, problem.start() if start is None else start), patience)


def prefers_working_sets(problem: Problem, monitor: Monitor) -> bool:
    design = problem.design
    if not (monitor.unlimited and design.width > _LASSO_COLUMNS and suits_working_sets(problem)):
        return False
    return not (design.size > _TALL * design.width and prefers_matrix(problem))


def _stream(problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution:
    """A narrow problem with no more rows than a sample is read once, and then solved on the rows that were kept."""
    is_small = problem.design.size <= max(_KEPT_ROWS, _KEPT_ROWS_A_PARAMETER * problem.free.size)
    if not (is_small and prefers_matrix(problem) and not splits_by_output(problem)):
        return one_pass(problem, monitor)
    solution = solve(problem.on(Block.join(list(problem.design.blocks()))), Monitor(monitor.goal), None)
    monitor.record(solution.objective, solution.gap)
    return solution


def _general_stages(problem: Problem, monitor: Monitor) -> Iterator[Stage]:
    cost, kinked = _interior_cost(problem, monitor), problem.loss.kinked
    if cost == np.inf:
        yield from _descents(problem, _PATIENCE if monitor.unlimited else np.inf)
        return
    rebuilds = _KINK_REBUILDS if problem.penalty.smooth else _KINK_LASSO_REBUILDS
    if is_quicker := kinked and cost < SMOOTHING_PASSES + rebuilds * rebuild_cost(problem):
        yield from _interior_stages(problem, "the loss has a kink and the problem is small")
    # Rows that rest on a corner lend Newton's method a curvature that one more step would take away.
    doubtful = not monitor.goal.rough and can_certify(problem) and costs.is_cheap(problem)
    patience = max(cost / 2, SMOOTHING_PASSES) if kinked else max(cost / 4, DIAGONAL_PASSES)
    yield from (stage._replace(needs_proof=doubtful) for stage in _descents(problem, patience))
    if not is_quicker:
        yield from _interior_stages(problem, "the descent did not settle on the loss's corners")


def _interior_stages(problem: Problem, reason: str) -> Iterator[Stage]:
    if has_few_rows(problem) and 2 * problem.design.size < problem.design.width:
        yield Stage(partial(solve_in_row_space, interior_point), reason)
    yield Stage(interior_point, reason)


def _descents(problem: Problem, patience: float) -> Iterator[Stage]:
    """A descent with a cheap model of the curvature, and then with a thorough one."""
    is_narrow, newtons = prefers_matrix(problem), min(patience, _NEWTON_PATIENCE) if patience < np.inf else patience
    if is_narrow and not splits_by_output(problem):
        yield Stage(partial(newton, patience=newtons), "the Hessian is cheap to factorise")
        return
    switch, slow = _sure_cost(problem), "the cheaper steps were slow"
    if is_narrow:
        yield Stage(partial(newton, patience=min(switch, patience)), "each class's Hessian is cheap to factorise")
    else:
        yield Stage(partial(lbfgs, patience=min(switch, patience)), "there are too many columns for a Hessian to pay")
    if switch >= patience:
        return
    if has_few_rows(problem) and not allows_matrix(problem):
        yield Stage(partial(solve_in_row_space, partial(thorough_newton, patience=newtons)), slow)
    if allows_matrix(problem, _FALLBACK_MATRIX):
        yield Stage(partial(thorough_newton, patience=newtons), slow)
    else:
        yield Stage(partial(lbfgs, patience=patience), "no other solver applies")


def _prefers_row_space(problem: Problem) -> bool:
    """Whether the rows' inner products should beat a diagonal method, whose steps on so few rows cost double."""
    if problem.loss.kinked or not shrinks_in_row_space(problem) or costs.is_cheap(problem):
        return False
    return costs.row_space(problem, 1 if problem.loss.quadratic else _SURE_REBUILDS) < 2 * DIAGONAL_PASSES


def _prefers_dual(problem: Problem) -> bool:
    """A kink costs the dual nothing. But it uses one core, so a smooth loss must be done in few epochs."""
    if not suits_dual(problem):
        return False
    if problem.loss.kinked:
        return not prefers_matrix(problem) or reach(problem) < _KINKED_REACH
    return not prefers_matrix(problem) and outruns_lbfgs(problem)


def _interior_cost(problem: Problem, monitor: Monitor) -> float:
    """The cost in passes, which is infinite where the method does not apply."""
    applies = problem.loss.corner(ABSENT) and problem.design.in_memory and problem.design.size <= _INTERIOR_ROWS
    if applies and monitor.unlimited and allows_matrix(problem, _FALLBACK_MATRIX):
        return costs.interior(problem)
    return np.inf


def _sure_cost(problem: Problem) -> float:
    """What Newton's method would cost in passes, on the columns or on the rows; infinite if neither is possible."""
    rebuilds = 1 if problem.loss.quadratic else _SURE_REBUILDS
    if has_few_rows(problem) and not allows_matrix(problem):
        return max(_LEAST_PATIENCE, costs.row_space(problem, rebuilds))
    if allows_matrix(problem, _FALLBACK_MATRIX):
        return max(_LEAST_PATIENCE, rebuilds * rebuild_cost(problem, thorough=True))
    return np.inf
