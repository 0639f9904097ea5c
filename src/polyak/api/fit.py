"""`polyak.fit`."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from polyak.api.assemble import assemble, listed
from polyak.api.checkpoint import checkpointed
from polyak.api.error_bars import add_error_bars, refuse_invalid_inference
from polyak.api.identify import aliased_parameters, separable_below, separated_parameters
from polyak.api.options import Options, is_auto
from polyak.api.penalties import Columns, stated_penalty, why_ridge
from polyak.api.progress import Progress
from polyak.api.rays import choose_penalty
from polyak.api.request import needs_covariance
from polyak.api.task import Task, pose, with_penalty
from polyak.engine.losses import Huber, Quantile
from polyak.engine.threads import use_threads
from polyak.errors import ConvergenceWarning, InputError
from polyak.features.load import load
from polyak.model.model import Model
from polyak.objective.problem import Problem, block_margins
from polyak.solvers.monitor import DEFAULT_TOL, Monitor, Solution
from polyak.solvers.routes import solve
from polyak.solvers.textbook.stochastic import run_method

_STANDARD_ERRORS = 0.05  # how close to the optimum an unpenalised fit comes by default


def fit(data: Any, y: Any = None, **options: Any) -> Model:
    """Fit a convex linear model. `data` is a NumPy or SciPy matrix, a data frame, files, or a stream of batches."""
    with open_task(data, Options.of(y, options)) as (task, progress):
        if task.options.kernel is None:
            model = fit_task(task, progress)
        else:
            from polyak.api.kernel.fit import fit_kernel

            model = fit_kernel(task, progress)
    if not model.converged and task.options.passes is None:
        warnings.warn(f"the fit did not converge: {model.reason}", ConvergenceWarning, stacklevel=2)
    return model


fit.__doc__ = f"{fit.__doc__}\n\n    {Options.__doc__}"
fit.__signature__ = inspect.Signature(  # type: ignore[attr-defined]
    [*list(inspect.signature(fit).parameters.values())[:2], *inspect.signature(Options).parameters.values()],
    return_annotation=Model,
)


@contextmanager
def open_task(data: Any, options: Options) -> Iterator[tuple[Task, Progress]]:
    """Read the data and pose the problem, holding the threads, the progress bar and any temporary files meanwhile."""
    with use_threads(options.threads), closing(Progress(options.progress)) as progress:
        if options.client is None:
            dataset = load(data, options.roles, on_progress=progress.reading)
        else:
            from polyak.features.cluster.load import load_on_cluster

            dataset = load_on_cluster(data, options.roles, options.client)
        with closing(dataset.source):
            try:
                yield pose(dataset, options), progress
            except FloatingPointError:
                raise InputError("some values are too large to square; rescale the data to below 1e150") from None


def fit_task(task: Task, progress: Progress) -> Model:
    options = task.options
    monitor = new_monitor(task, progress)
    columns = Columns(task.dataset.encoding)
    penalty, by_default = stated_penalty(options, columns), options.l1 is None and options.l2 is None
    task.problem = with_huber_scale(replace(task.problem, penalty=penalty), monitor)
    reason = why_ridge(task, needs_covariance(options)) if by_default else None

    def chosen_ridge(because: str | None) -> Problem:
        progress.show("choosing the penalty")
        task.notes.append("The ridge was chosen by cross-validation" + (f", because {because}." if because else "."))
        return with_penalty(task.problem, choose_penalty(task, "l2", monitor))

    if reason or is_auto(options.l2):
        problem = chosen_ridge(reason)
    elif is_auto(options.l1):
        progress.show("choosing the penalty")
        problem = with_penalty(task.problem, choose_penalty(task, "l1", monitor))
        task.notes.append("The l1 penalty was chosen by cross-validation.")
    else:
        problem = with_penalty(task.problem, penalty)

    refuse_invalid_inference(task, problem)
    aliased = aliased_parameters(problem, monitor)
    solution = _minimise(task, replace(problem, free=problem.free & ~aliased), monitor)
    separable = solution.objective <= monitor.good_enough
    parted = "classes" if problem.loss.classifies else "zeros"
    if separable and by_default and monitor.remaining >= 1:
        problem, aliased = chosen_ridge(f"the {parted} are separable"), np.zeros_like(aliased)
        solution, separable = _minimise(task, problem, monitor), False
    elif separable:
        task.notes.append(f"The {parted} are separable, so the unpenalised coefficients have no finite optimum.")

    hidden = ~problem.movable
    problem = replace(problem, free=problem.free & ~aliased)
    separated = problem.free.copy() if separable else separated_parameters(problem, solution, monitor)
    if aliased.any():
        task.notes.append(f"Aliased, so held at zero (a combination of earlier columns): {listed(task, aliased)}.")
    if separated.any() and not separable:
        names = listed(task, np.asarray(separated.any(axis=0)))
        where = " for some class" if problem.outputs > 1 else ""
        task.notes.append(f"Separated, so the optimum is infinite{where} and only its sign means anything: {names}.")
    model = assemble(task, problem, solution, monitor, hidden, aliased, separated)
    add_error_bars(model, task, problem, solution, monitor)
    return model


def new_monitor(task: Task, progress: Progress) -> Monitor:
    options = task.options
    monitor = Monitor(options.tol or DEFAULT_TOL, options.passes or np.inf)
    monitor.polish = options.tol is None and task.problem.source.stored <= 50_000
    progress.watch(monitor, task.problem.source.size)
    return monitor


def with_huber_scale(problem: Problem, monitor: Monitor) -> Problem:
    """Give a Huber loss that has no delta 1.345 robust standard deviations of the residuals of a median regression."""
    if problem.loss != Huber():
        return problem
    sample = problem.sample(20_000)
    rough = replace(problem.on(sample), loss=Quantile(0.5))

    def spread(residuals: np.ndarray) -> float:
        sizes = np.abs(residuals)
        return float(np.quantile(sizes, 0.5, weights=sample.full_weights(), method="inverted_cdf") or sizes.mean())

    total = spread(sample.y - np.quantile(sample.y, 0.5, weights=sample.full_weights(), method="inverted_cdf"))
    if 5 * problem.source.width < sample.size and problem.source.width < 2000:  # or the residuals would be overfitted
        theta = solve(rough, monitor.aside(1e-3)).theta
        total = max(spread(sample.y - block_margins(sample, theta)[:, 0]), 1e-6 * total)
    return replace(problem, loss=Huber(float(f"{1.345 * total / 0.6745:.2g}") or 1.0))


def _minimise(task: Task, problem: Problem, monitor: Monitor) -> Solution:
    options = task.options
    has_errors = options.tol is None and problem.penalty.is_none and not problem.loss.kinked
    monitor.precision = _STANDARD_ERRORS**2 / (2 * problem.source.size) if has_errors else np.inf
    monitor.good_enough = separable_below(problem)
    monitor.history.clear()
    method, theta = options.stochastic, None if options.start is None else _starting_point(task, problem)
    with checkpointed(problem, options, monitor):
        return run_method(problem, method, monitor, theta) if method else solve(problem, monitor, theta)


def _starting_point(task: Task, problem: Problem) -> np.ndarray:
    start = task.options.start
    if not isinstance(start, Model):
        raise InputError(f"`start` must be a fitted model, not a {type(start).__name__}")
    if start.theta.shape != problem.free.shape or (
        start.encoding.has_units and start.encoding.names() != task.dataset.encoding.names()
    ):
        raise InputError("`start` has other columns or classes than this fit")
    theta = start.theta - (start.theta[0] if problem.outputs > 1 and not problem.free[0].any() else 0)
    theta -= theta.mean(axis=0) * problem.symmetric
    return problem.penalty.clip(theta * problem.free)
