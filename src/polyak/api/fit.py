"""`polyak.fit`."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from polyak.api.assemble import assemble, listed
from polyak.api.combinations import Face
from polyak.api.error_bars import add_error_bars, prepare_error_bars
from polyak.api.identify import aliased_parameters, separable_below, separated_parameters
from polyak.api.options import Options, is_auto, takes_options
from polyak.api.penalties import Columns, stated_penalty, why_ridge
from polyak.api.progress import Progress
from polyak.api.rays import choose_penalty
from polyak.api.request import needs_covariance
from polyak.api.solving import minimise, new_monitor, with_huber_scale
from polyak.api.task import Task, pose, with_penalty
from polyak.engine.threads import use_threads
from polyak.errors import ConvergenceWarning, InputError
from polyak.features.load import load
from polyak.inference.error_bars import Cause, Identified
from polyak.model.model import Model
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution


@takes_options(Face.FIT)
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

    prepare_error_bars(task, problem, monitor)
    aliased = aliased_parameters(problem, monitor)
    solution = _minimise(task, replace(problem, free=problem.free & ~aliased), monitor)
    separable = solution.objective <= monitor.goal.good_enough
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
    null = 1.0 * (np.flatnonzero(separated)[:, None] == np.arange(separated.size)).reshape(-1, *separated.shape)
    problem = replace(problem, free=problem.free | (aliased & problem.free.any(axis=1)[:, None]))
    add_error_bars(model, task, problem, solution, monitor, Identified(null={Cause.SEPARATED: null}))
    return model


def _minimise(task: Task, problem: Problem, monitor: Monitor) -> Solution:
    monitor.goal.good_enough = separable_below(problem)
    return minimise(task, problem, monitor, None if task.options.start is None else _starting_point(task, problem))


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
    return problem.design.centring.centred(problem.penalty.clip(theta * problem.free))
