"""`polyak.fit`: read the data, pose the problem, solve it, and say what the data does and does not determine."""

import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polyak.api.combinations import Face
from polyak.api.empty_columns import without_empty_columns
from polyak.api.error_bars import add_error_bars, note_on_counts, prepare_error_bars
from polyak.api.gaps import for_rows_with_gaps, on_complete_rows, pose_usable_rows
from polyak.api.identify import identified_model, null_spaces
from polyak.api.likelihood import record_likelihood
from polyak.api.options import Options, is_auto, takes_options
from polyak.api.penalties import Columns, ridged_words, stated_penalty, why_ridge
from polyak.api.priors import describe_priors, with_best_strengths, with_priors
from polyak.api.progress import Progress
from polyak.api.rank import Rank, find_rank
from polyak.api.request import needs_covariance
from polyak.api.search import choose_penalty
from polyak.api.separation import find_separation, has_run_off, separable_below
from polyak.api.shrink.balance import balance
from polyak.api.solving import minimise, new_monitor, with_huber_scale
from polyak.api.spelling import given_data
from polyak.api.start import measure_curvature, starting_point
from polyak.api.task import Task, with_penalty
from polyak.api.words import choose_word_ridge
from polyak.engine.threads import use_threads
from polyak.errors import ConvergenceWarning, InputError
from polyak.features.load import load
from polyak.model.model import Model
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Monitor, Solution


@takes_options(Face.FIT)
def fit(data: Any = None, /, y: Any = None, **options: Any) -> Model:
    """Fit a convex linear model. `data` is a NumPy or SciPy matrix, a data frame, files, or a stream of batches."""
    data, notes = given_data(data, options), list[str]()
    if (settings := Options.of(y, options)).smooth:
        from polyak.api.smooth import as_table, choose_formula

        data = as_table(data)
        settings, notes = choose_formula(partial(open_task, data), fit_task, settings)
    with open_task(data, settings) as (task, progress):
        if task.options.kernel is not None:
            from polyak.api.kernel.fit import fit_kernel

            model = fit_kernel(task, progress)
        else:
            task = _with_default_terms(task)
            model = _fit_with_gaps(task, progress) if task.is_filled else fit_task(task, progress)
            measure_curvature(model, task.problem.design)
            notes += note_on_counts(model, task)
    model.notes += notes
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
                task = pose_usable_rows(*without_empty_columns(dataset, options))
                if options.validation is not None:
                    from polyak.api.validation import read_validation

                    task.validation = read_validation(task)
                yield task, progress
            except FloatingPointError:
                logged = ". An `offset` is on the log scale, unlike an `exposure`" * (options.offset is not None)
                raise InputError(
                    f"some values are too large to square; rescale the data to below 1e150{logged}"
                ) from None


def fit_task(task: Task, progress: Progress) -> Model:
    """Fit the task's rows as they are, with no regard to gaps."""
    model = _optimum(task, progress)
    balance(model, task)
    return model


def _optimum(task: Task, progress: Progress) -> Model:
    """Set the penalty, find the rank, minimise, and judge the solution."""
    options, monitor = task.options, new_monitor(task, progress)
    task.problem = replace(task.problem, penalty=stated_penalty(options, Columns(task.dataset.encoding)))
    by_default = options.may_add_ridge
    task.problem = replace(task.problem, penalty=with_priors(task))
    if any(category.absorbed for category in task.problem.design.wide):
        from polyak.api.absorb.fit import fit_absorbing

        return fit_absorbing(task, monitor)
    if task.problem.penalty.shrunk:
        from polyak.api.shrink.fit import fit_shrinking

        return fit_shrinking(task, monitor)
    because = why_ridge(task, needs_covariance(options)) if by_default else None

    rank = _ranked(task, _penalty(task, because, monitor, progress), monitor)
    prepare_error_bars(task, rank.problem, monitor)
    rank, solution = _minimise(task, rank, monitor)
    separation = find_separation(rank, solution, monitor, task)
    is_wild = bool(separation and separation.defies_prior and not needs_covariance(options))
    if by_default and (because := _why_no_optimum(rank.problem, solution, is_wild, monitor)):
        rank = _ranked(task, _penalty(task, because, monitor, progress), monitor)
        rank, solution = _minimise(task, rank, monitor)
        separation = find_separation(rank, solution, monitor, task)

    model = identified_model(task, rank, solution, separation, monitor)
    # Error bars belong to the maximum of the likelihood, at which the separated rows have no say.
    problem = replace(rank.problem, free=rank.problem.free & ~separation.pivots) if separation else rank.problem
    identified = null_spaces(rank, separation)
    add_error_bars(model, task, problem, solution, monitor, identified)
    if problem.penalty.blocks:
        from polyak.api.shrink.bias import judge_few_levels

        judge_few_levels(model, task, problem, solution, monitor, identified)
    record_likelihood(model, task, problem, solution)
    describe_priors(model, problem)
    return model


def _why_no_optimum(problem: Problem, solution: Solution, is_wild: bool, monitor: Monitor) -> str | None:
    """So much may be separated that the search stalls, or ends where the weak prior cannot tame it."""
    if solution.objective <= monitor.goal.good_enough and monitor.remaining >= 1:
        return "the classes are separable"
    may_run_off = problem.loss.can_separate and problem.penalty.is_none and monitor.unlimited
    has_gone = may_run_off and (is_wild or has_run_off(problem, solution))
    return "the coefficients ran off without one" if has_gone else None


def _with_default_terms(task: Task) -> Task:
    if not (task.options.may_add_ridge and task.problem.design.categories):
        return task
    from polyak.api.shrink.default import with_many_levels

    return with_many_levels(task)


def _fit_with_gaps(task: Task, progress: Progress) -> Model:
    """Take the coefficients from the complete rows if they will do, and predict the others from a second fit."""
    if (complete := on_complete_rows(task)) is None:
        return fit_task(task, progress)
    model = fit_task(complete, progress)
    task.options = complete.options  # in which random scaling may have set the passes
    second = fit_task(for_rows_with_gaps(task, model), progress)
    model.gap_theta = second.theta
    model.passes += second.passes if task.options.passes is None else 0
    return model


def _penalty(task: Task, ridge_because: str | None, monitor: Monitor, progress: Progress) -> Penalty:
    """The penalty as stated, unless the options or the default ask for one to be chosen."""
    ridge = bool(ridge_because) or is_auto(task.options.l2)
    words = ridged_words(task).any()
    if not (ridge or is_auto(task.options.l1) or words):
        if task.options.validation is not None and not task.problem.penalty.blocks:
            raise InputError('`validation` has no penalty to choose in this fit: pass l2="auto" or l1="auto"')
        return task.problem.penalty
    progress.show("choosing the penalty")
    because = f", because {ridge_because}" if ridge_because else ""
    kind = "l2" if ridge or words else "l1"
    task.problem = with_huber_scale(task.problem, monitor, kind)
    if words and not ridge:
        return choose_word_ridge(task, monitor)
    task.notes.append(f"The {'ridge' if ridge else 'l1 penalty'} was chosen {task.how_chosen}{because}.")
    return choose_penalty(task, kind, monitor)


def _ranked(task: Task, penalty: Penalty, monitor: Monitor) -> Rank:
    """The problem to solve, in which whatever is redundant is held at zero."""
    options, problem = task.options, with_penalty(task.problem, penalty)
    problem.free[:, np.array(task.unused, int) + 1] = False
    as_given = options.stochastic is not None or options.inference == "random_scaling"  # their steps are the point
    as_given |= task.validation is not None  # whose rows are in the user's columns
    rank = find_rank(problem, monitor.remaining, may_replace=not as_given)
    return replace(rank, problem=with_huber_scale(rank.problem, monitor))


def _minimise(task: Task, rank: Rank, monitor: Monitor) -> tuple[Rank, Solution]:
    monitor.goal.good_enough = separable_below(rank.problem)
    start = starting_point(task, rank.problem, rank.from_user)
    if not rank.problem.penalty.blocks:
        return rank, minimise(task, rank.problem, monitor, start)
    problem, near = with_best_strengths(task, rank.problem, monitor, start)
    solution = minimise(task, problem, monitor, near.theta)
    solution.plan.insert(0, f"{near.method}, because some terms have one.")
    return replace(rank, problem=problem), solution
