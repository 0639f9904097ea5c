"""Run a task's method on a problem, to the goal and within the budget that its options set."""

from dataclasses import replace
from typing import Any

import numpy as np

from polyak.api.checkpoint import checkpointed
from polyak.api.folds import Folds
from polyak.api.progress import Progress
from polyak.api.sample import count_distinct
from polyak.api.search import Family
from polyak.api.task import Task, with_penalty
from polyak.engine.losses import Huber, Quantile
from polyak.engine.rows import frozen
from polyak.io.block import ABSENT
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.goal import DEFAULT_TOL, Goal
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.plan import solve
from polyak.solvers.textbook.stochastic import run_method

_STANDARD_ERRORS = 0.05  # how close to the optimum an unpenalised fit comes by default
_TINY_VALUES = 50_000  # up to which every digit costs next to nothing
_HUBER_DEVIATIONS = 1.345  # the delta that keeps 95% of the efficiency of least squares under normal noise
_MEDIAN_DEVIATION = 0.6745  # the median size of a standard normal value
_FAR_DEVIATIONS = 3.0  # from the median, beyond which a target may be an outlier
_SCALE_ROWS, _SCALE_TOL = 20_000, 1e-3  # for the median regression behind that delta
_CLEAR = 30  # times the gap that this fit leaves, from which the spread of its residuals is believed
_ROWS_A_COLUMN, _MOST_COLUMNS = 2, 2000  # beyond which it would leave too few residuals, or be slow
_ROUNDING = 1e-13  # of the targets' size, under which residuals are those of an exact fit
_EXACT_SCALE = 1e-6  # of the targets' spread, which stands in for the noise that an exact fit lacks
_LEAST_WITH_PRIORS = 1e-8  # of that spread; the loss of a fainter noise is lost in the rounding of a prior's squares
_ENOUGH_HELD_OUT = 500  # rows, whose median residual is known within about 5%
_WEAKENING = {"l1": 2.0, "l2": 8.0}  # from one refit to the next
_FIRST_STEPS, _MOST_REFITS = 2, 60  # in the first steps, a penalty is too strong for the residuals to shrink
_STALLS, _SHRINKING = 2, 0.95  # the search ends after so many refits in a row leave over this share of the spread


def new_monitor(task: Task, progress: Progress) -> Monitor:
    options, design = task.options, task.problem.design
    goal = Goal(options.tol or DEFAULT_TOL, polish=options.tol is None and design.stored <= _TINY_VALUES)
    design.reads.count = 0.0  # a task may be fitted more than once
    monitor = Monitor(goal, options.passes or np.inf, design.reads)
    progress.watch(monitor, design.size)
    return monitor


def set_precision(task: Task, problem: Problem, monitor: Monitor) -> None:
    """By default, a fit that can have standard errors comes within a small part of one."""
    has_errors = task.options.tol is None and problem.penalty.is_prior and not problem.loss.kinked
    observations = max(problem.design.size, task.observations)
    monitor.goal.precision = _STANDARD_ERRORS**2 / (2 * observations) if has_errors else np.inf


def minimise(task: Task, problem: Problem, monitor: Monitor, start: np.ndarray | None = None) -> Solution:
    """The start and the solution are in the coordinates of the problem's design."""
    options = task.options
    set_precision(task, problem, monitor)
    monitor.history.clear()
    with checkpointed(problem, options, monitor):
        if (method := options.stochastic) is None:
            return solve(problem, monitor, start)
        solution = run_method(problem, method, monitor, start, scaled=options.inference == "random_scaling")
    return replace(solution, plan=[f"{method.name}, because it was asked for."])


def with_huber_scale(problem: Problem, monitor: Monitor, to_choose: str | None = None) -> Problem:
    """Give a Huber loss that has no delta one from the spread of the residuals of a rough, robust fit.

    `to_choose` is "l1" or "l2" if the strength of that penalty is still open.
    """
    if problem.loss != Huber():
        return problem
    rough = replace(problem.on_sample(_SCALE_ROWS), loss=Quantile(0.5))
    rows, width = rough.design.visit(), problem.design.width
    unit = _spread(rows.y - _median(rows.y, rows.weights), rows.weights) or 1.0
    rounding = _ROUNDING * max(_spread(rows.y, rows.weights), unit)
    # A given strength would shrink a median regression by another amount than it does the fit.
    is_given = problem.penalty.has_l1 or (problem.penalty.l2.any() and not problem.penalty.is_prior)
    if not is_given and width < _MOST_COLUMNS and (distinct := count_distinct(rows)) > _ROWS_A_COLUMN * width:
        # A median regression passes through as many rows as it has parameters, and those show no noise.
        scale = _fitted_spread(rough, monitor, rounding, (width + problem.design.has_intercept) / distinct)
    else:
        scale = _held_out_spread(problem, monitor, unit, rounding, to_choose or (None if is_given else "l2"))
    scale = scale if scale > rounding else max(_EXACT_SCALE * unit, rounding)
    if problem.penalty.blocks or problem.penalty.shrunk:
        scale = max(scale, _LEAST_WITH_PRIORS * unit)
    share = float(f"{scale / unit:.2g}")  # rounded, as the fit was rough, in a way that no unit of the target affects
    return replace(problem, loss=_huber(share * unit))


def pulled_in(values: np.ndarray, weights: np.ndarray, least: float) -> np.ndarray:
    """The values less their median, cut off at a few robust deviations, or at `least` if that is more."""
    centred = values - _median(values, weights)
    reach = max(least, _FAR_DEVIATIONS * _spread(centred, weights) / _MEDIAN_DEVIATION)
    return np.clip(centred, -reach, reach)


def _fitted_spread(rough: Problem, monitor: Monitor, rounding: float, skipped: float) -> float:
    """Return the spread of a median regression's residuals.

    Beside far outliers, a faint noise is lost in the fit's own error. The residuals, pulled in, are then fitted again.
    """
    for _ in range(_MOST_REFITS):
        rows, solution = rough.design.visit(), solve(rough, monitor.aside(_SCALE_TOL))
        residuals = rows.y - rows.margins(solution.theta)[0]
        scale, doubt = _spread(residuals, rows.weights, skipped), solution.gap * solution.objective
        if not rounding < scale < _CLEAR * doubt:
            break
        reach = _FAR_DEVIATIONS * scale / _MEDIAN_DEVIATION
        rough = rough.on(rows.block._replace(y=frozen(np.clip(residuals, -reach, reach)), offsets=ABSENT))
    return scale


def _held_out_spread(problem: Problem, monitor: Monitor, scale: float, rounding: float, kind: str | None) -> float:
    """Refit with the delta of the latest held-out residuals until they stop shrinking, and return their spread.

    Meanwhile the penalty falls from its strongest, since a fit that passes through the outliers cannot show them. With
    no `kind` left open, it falls no further than it was given. One ridge stands in for the priors of terms.
    """
    problem = replace(problem, loss=_huber(scale))
    if problem.penalty.is_prior:
        problem = with_penalty(problem, Penalty.of(problem.design.width))
    folds = Folds(problem, lambda block: np.ones(block.size), monitor.remaining)
    if not (splits := folds.splits(folds.sample, _ENOUGH_HELD_OUT)):
        return scale
    if kind:
        family, weakest = Family.of(kind, 1.0, folds.spread.units(problem.design)), 0.0
    else:
        kind = "l1" if problem.penalty.has_l1 else "l2"
        family, weakest = Family(kind, getattr(problem.penalty, kind)), 1.0
    strength = family.strongest(folds.sample)
    held = [own.design.visit() for _, own in splits]
    weights, stalls = np.concatenate([rows.weights for rows in held]), 0
    thetas: list[Any] = [None] * len(splits)
    for step in range(_MOST_REFITS):
        strength = max(strength / _WEAKENING[kind], weakest)
        fits = (replace(family.at(own, strength), loss=_huber(scale)) for own, _ in splits)
        thetas = [solve(fit, monitor.aside(_SCALE_TOL), theta).theta for fit, theta in zip(fits, thetas, strict=True)]
        residuals = [rows.y - rows.margins(theta)[0] for rows, theta in zip(held, thetas, strict=True)]
        latest = _spread(np.concatenate(residuals), weights) or scale
        stalls = stalls + 1 if latest > _SHRINKING * scale and step >= _FIRST_STEPS else 0
        scale = min(scale, latest)
        if stalls == _STALLS or scale <= rounding:
            break
    return scale


def _huber(spread: float) -> Huber:
    return Huber(_HUBER_DEVIATIONS * spread / _MEDIAN_DEVIATION)


def _median(values: np.ndarray, weights: np.ndarray, skipped: float = 0.0) -> float:
    """The median of the values that are left once the `skipped` share of the least are set aside."""
    return float(np.quantile(values, (1 + skipped) / 2, weights=weights, method="inverted_cdf"))


def _spread(residuals: np.ndarray, weights: np.ndarray, skipped: float = 0.0) -> float:
    sizes = np.abs(residuals)
    return _median(sizes, weights, skipped) or float(np.average(sizes, weights=weights))
