"""Run a task's method on a problem, to the goal and within the budget that its options set."""

from dataclasses import replace

import numpy as np

from polyak.api.checkpoint import checkpointed
from polyak.api.progress import Progress
from polyak.api.sample import count_distinct
from polyak.api.task import Task
from polyak.engine.losses import Huber, Quantile
from polyak.objective.problem import Problem
from polyak.solvers.goal import DEFAULT_TOL, Goal
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.plan import solve
from polyak.solvers.textbook.stochastic import run_method

_STANDARD_ERRORS = 0.05  # how close to the optimum an unpenalised fit comes by default
_TINY_VALUES = 50_000  # up to which every digit costs next to nothing
_HUBER_DEVIATIONS = 1.345  # the delta that keeps 95% of the efficiency of least squares under normal noise
_MEDIAN_DEVIATION = 0.6745  # the median size of a standard normal value
_SCALE_ROWS, _SCALE_TOL = 20_000, 1e-3  # for the median regression behind that delta
_ROWS_A_COLUMN, _MOST_COLUMNS = 2, 2000  # beyond which it would leave too few residuals, or be slow
_LEAST_SCALE = 1e-6  # of the targets' own, for a fit that is all but exact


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


def with_huber_scale(problem: Problem, monitor: Monitor) -> Problem:
    """Give a Huber loss that has no delta one from the spread of the residuals of a median regression."""
    if problem.loss != Huber():
        return problem
    rough = replace(problem.on_sample(_SCALE_ROWS), loss=Quantile(0.5))
    rows = rough.design.visit()

    def median(values: np.ndarray, skipped: float = 0.0) -> float:
        return float(np.quantile(values, (1 + skipped) / 2, weights=rows.weights, method="inverted_cdf"))

    def spread(residuals: np.ndarray, skipped: float = 0.0) -> float:
        sizes = np.abs(residuals)
        return median(sizes, skipped) or float(np.average(sizes, weights=rows.weights))

    unit = scale = spread(rows.y - median(rows.y)) or 1.0
    if (width := problem.design.width) < _MOST_COLUMNS and (distinct := count_distinct(rows)) > _ROWS_A_COLUMN * width:
        residuals = rows.y - rows.margins(solve(rough, monitor.aside(_SCALE_TOL)).theta)[0]
        # A median regression passes through as many rows as it has parameters, and those show no noise.
        scale = max(spread(residuals, (width + problem.design.has_intercept) / distinct), _LEAST_SCALE * scale)
    share = float(f"{scale / unit:.2g}")  # rounded, as the fit was rough, in a way that no unit of the target affects
    return replace(problem, loss=Huber(_HUBER_DEVIATIONS * share * unit / _MEDIAN_DEVIATION))
