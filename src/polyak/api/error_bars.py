"""Choose the route to a fit's error bars, which depends on their kind and on the passes that are left."""

from dataclasses import replace

import numpy as np

from polyak.api.request import is_explicit, kind_of, obstacle, single_pass_method
from polyak.api.task import Task
from polyak.errors import InputError
from polyak.inference.error_bars import ErrorBars, Identified
from polyak.inference.estimate import FAR_TOGETHER, UNCONVERGED, Estimate
from polyak.inference.passes import from_passes, from_sample, passes_needed
from polyak.inference.running import RunningSums
from polyak.inference.scaled import scaled_error_bars
from polyak.inference.sums import Scorer, estimated
from polyak.model.fitted import Fitted
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import tries_single
from polyak.solvers.textbook.stochastic import is_kept

_EXACT_GAP = 1e-11  # within which any table of a practical size is a small part of a standard error from its optimum
_LEAST_PASSES = 2  # in which a fit can converge
_TELLING_ROWS = 1000
_MAY_COUNT = 'The error bars count each row once. If the weights count identical rows, pass weight_kind="frequency".'
_CLUSTER_PASSES = "`cluster` needs {} passes once the fit has converged; allow more passes"


def prepare_error_bars(task: Task, problem: Problem, monitor: Monitor) -> None:
    """Refuse error bars that were asked for and cannot be given, and arrange those that ride on the run."""
    options = task.options
    if reason := obstacle(task, problem):
        if is_explicit(options):
            raise InputError(f"there can be no error bars: {reason}")
    elif options.inference == "random_scaling":
        task.options = replace(options, method=single_pass_method(options, problem), passes=1)
    elif options.passes is None:
        if problem.loss.quadratic and options.method == "auto" and not (problem.design.wide or task.is_filled):
            problem.design.gram(tries_single(problem) and options.tol is None)  # the solver may as well have it too
    elif not is_kept(problem):
        if options.cluster is None:
            monitor.onlooker = RunningSums(scorer_for(task, problem, problem.free * 0.0), problem.design.centring)
        elif options.passes < _LEAST_PASSES + (needed := _passes(task, problem)):
            raise InputError(_CLUSTER_PASSES.format(needed))


def why_no_errors(task: Task, problem: Problem) -> str | None:
    """Give any reason that does not depend on the solution."""
    filled = 'filled gaps can bias every coefficient; missing="drop" gives those of the complete rows'
    return obstacle(task, problem) or (filled if task.is_filled else None)


def add_error_bars(
    model: Fitted, task: Task, problem: Problem, solution: Solution, monitor: Monitor, identified: Identified
) -> None:
    """Attach error bars to the model, or the reason why it has none."""
    if reason := why_no_errors(task, problem):
        model.set_errors(reason)
    elif solution.objective <= monitor.goal.good_enough:
        model.set_errors("the classes are separable, so the optimum is infinite")
    elif task.options.inference == "random_scaling":
        model.set_errors(scaled_error_bars(problem, solution, identified))
    else:
        with np.errstate(over="ignore", invalid="ignore"):
            model.set_errors(sandwich(task, problem, solution, monitor, identified))
        model.passes = float(monitor.passes)


def note_on_counts(model: Fitted, task: Task) -> list[str]:
    """Whole weights on whole targets may be a table's counts, as R would take them, and only the user can tell."""
    options = task.options
    if options.weights is None or options.weight_kind == "frequency" or model.errors is None:
        return []
    if kind_of(options) == "classical" or options.cluster is not None or task.class_weights is not None:
        return []
    rows = task.problem.design.sample(_TELLING_ROWS).block
    may_count = rows.weights.max() > 1 and not ((rows.weights % 1).any() or (rows.y % 1).any())
    return [_MAY_COUNT] * bool(may_count)


def sandwich(
    task: Task, problem: Problem, solution: Solution, monitor: Monitor, identified: Identified
) -> ErrorBars | str:
    design, kind, clusters = problem.design, kind_of(task.options), task.dataset.clusters
    by_default = task.options.tol is None  # which asks for a small part of a standard error, and no more
    converged = solution.converged and ((by_default and problem.penalty.is_prior) or solution.gap < _EXACT_GAP)
    converged &= monitor.unlimited or not problem.loss.can_separate  # or it may not have looked for separation
    rounding = np.finfo(float).eps ** 2 * design.targets.squares if problem.loss.quadratic else 0.0
    scorer, needed = scorer_for(task, problem, solution.theta), _passes(task, problem)
    estimate = Estimate(
        scorer,
        design.centring,
        problem.free,
        problem.penalty.l2,
        kind,
        identified,
        converged,
        rounding,
        problem.penalty.blocks,
    )
    if monitor.remaining >= needed:
        return from_passes(estimate, design, clusters, single=by_default and monitor.remaining > needed)
    if is_kept(problem):  # so few rows are held in memory, where they cost no pass
        return from_passes(estimate, design.on(design.sample(design.size).block), clusters)
    if clusters is not None:
        return _CLUSTER_PASSES.format(needed)
    running = monitor.onlooker
    if monitor.remaining >= 1 and design.source.sequential:
        running = RunningSums(scorer, design.centring)
        for block in design.blocks():
            running(block, solution.theta)
    if isinstance(running, RunningSums) and running.rows == design.size:
        return running.error_bars(estimate)
    if not solution.gap < np.inf:
        return "no pass was left to work them out; allow more passes, or use the automatic method"
    if isinstance(bars := from_sample(estimate, design), str) or converged:
        return bars
    # The gap over the sampling noise is the mean squared distance from the optimum, in standard errors.
    far = solution.objective * solution.gap / (1 + solution.gap) > FAR_TOGETHER**2 * (bars.noise or 0)
    return UNCONVERGED if far else bars


def _passes(task: Task, problem: Problem) -> int:
    return passes_needed(kind_of(task.options), task.dataset.clusters, estimated(problem.free).size)


def scorer_for(task: Task, problem: Problem, theta: np.ndarray) -> Scorer:
    frequencies, fisher = task.options.weight_kind == "frequency", kind_of(task.options) == "classical"
    return Scorer(
        problem.loss,
        theta,
        frequencies,
        task.class_weights,
        fisher,
        rates=task.options.weights is not None and task.has_rates,
        exposures=task.has_exposures,
    )
