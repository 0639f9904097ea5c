"""Fit a task with wide shrunk categories.

A ridge leaves no level undetermined. So what is aliased or separated is just what would be without the levels, and a
fit of the narrow columns alone finds it. That fit is also the start from which the ridges are chosen.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polyak.api.assemble import listed
from polyak.api.error_bars import why_no_errors
from polyak.api.identify import identified_model, null_spaces
from polyak.api.likelihood import record_likelihood
from polyak.api.penalties import ridged_words
from polyak.api.priors import describe_priors, with_best_strengths
from polyak.api.rank import Rank, find_rank
from polyak.api.request import is_explicit
from polyak.api.separation import find_separation, has_run_off, prior_as_ridge, separable_below
from polyak.api.shrink.bias import judge_wide_levels, nearest_testable
from polyak.api.solving import set_precision, with_huber_scale
from polyak.api.start import starting_point
from polyak.api.task import Task, with_penalty
from polyak.api.wide_error_bars import eliminated_error_bars, level_counts
from polyak.api.words import choose_word_ridge
from polyak.errors import InputError
from polyak.inference.error_bars import Cause, ErrorBars, Identified
from polyak.model.model import Model
from polyak.objective.problem import Problem
from polyak.solvers.driver import drive
from polyak.solvers.goal import Goal
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.plan import solve
from polyak.solvers.shrunk.curvature import narrow_part
from polyak.solvers.shrunk.solve import solve_shrunk
from polyak.solvers.wide.newton import Elimination, first_system
from polyak.solvers.wide.system import WideSystem

_TEST_TOL = 1e-6  # of a fit that is made only for Hausman's test


class _Narrow(NamedTuple):
    """What the narrow columns show by themselves."""

    rank: Rank
    theta: np.ndarray
    separated: np.ndarray  # marks the parameters that have no finite optimum
    l2: np.ndarray  # the weak prior that holds those
    identified: Identified


def fit_shrinking(task: Task, monitor: Monitor) -> Model:
    """The task's problem has its penalty, in which the strengths and the ridges are still to be chosen."""
    stated = with_huber_scale(with_penalty(task.problem, task.problem.penalty), monitor)
    if (no_errors := why_no_errors(task, stated)) and is_explicit(task.options) and not task.is_filled:
        raise InputError(f"there can be no error bars: {no_errors}")
    narrow = _fit_narrow(task, stated, monitor)
    size, l2, free = len(narrow.l2), stated.penalty.l2.copy(), stated.free.copy()
    l2[:size] += narrow.l2
    free[:, :size] &= narrow.rank.problem.movable
    problem = replace(
        stated, penalty=replace(stated.penalty, l2=l2, blocks=narrow.rank.problem.penalty.blocks), free=free
    )

    problem, near = with_best_strengths(task, problem, monitor, _start(task, problem, narrow))
    if ridged_words(task).any():
        problem = replace(problem, penalty=choose_word_ridge(replace(task, problem=problem), monitor))
    stated = replace(problem, penalty=problem.penalty.with_l2(problem.penalty.l2 - _padded(narrow.l2, problem)))
    monitor.history.clear()
    if no_errors:
        solution = solve_shrunk(problem, monitor, near.theta)
    else:
        set_precision(task, stated, monitor)
        # Light passes come close enough for one elimination to confirm them, and a quadratic needs no more anyway.
        start = near.theta if problem.loss.quadratic else solve_shrunk(problem, monitor, near.theta).theta
        solution = drive(solver := Elimination(first_system(problem, monitor, start), monitor))
        solution.plan = [f"{solution.method}, because error bars need that."]
    solution.plan.insert(0, f"{near.method}, because some terms have one.")
    solution.objective -= float(narrow.l2 @ np.square(solution.theta[:, :size]).sum(axis=0)) / 2

    rank = Rank(stated, _padded(narrow.rank.aliased, problem), narrow.rank.null)
    model = identified_model(task, rank, solution, None, monitor)
    model.separated = np.flatnonzero(narrow.separated[1:])
    if narrow.separated.any():
        model.notes.append(f"Separable, so a weak prior gives these a finite value: {listed(task, narrow.separated)}.")
    model.set_errors(no_errors or "")
    if not no_errors:
        model.set_errors(_error_bars(task, solver.system, solution, narrow.identified))
        if model.errors:
            judge_wide_levels(model, model.errors, task, solver.system, solution.theta)
    elif nearest := nearest_testable(task, problem, solution.theta):
        _judge_nearest(model, *nearest, solution.theta, monitor.aside(_TEST_TOL), narrow.identified)
    model.passes = float(monitor.passes)
    record_likelihood(model, task, stated, solution)
    describe_priors(model, stated)
    return model


def _error_bars(task: Task, system: WideSystem, solution: Solution, identified: Identified) -> ErrorBars | str:
    df = [term.df for term in system.problem.penalty.shrunk]
    return eliminated_error_bars(task, system, solution, level_counts(task, df, sum(df)), system.free, identified)


def _judge_nearest(
    model: Model, task: Task, problem: Problem, start: np.ndarray, monitor: Monitor, identified: Identified
) -> None:
    """The error bars serve only the test, and the model keeps its own coefficients."""
    solution = drive(solver := Elimination(first_system(problem, monitor, start), monitor))
    if isinstance(bars := _error_bars(task, solver.system, solution, identified), ErrorBars):
        judge_wide_levels(model, bars, task, solver.system, solution.theta)


def _fit_narrow(task: Task, problem: Problem, monitor: Monitor) -> _Narrow:
    narrow = narrow_part(problem, problem.penalty.shrunk[0].parameters.start - 1)
    narrow.design.crossings = [own for own in narrow.design.crossings if own.columns.max() < narrow.design.width]
    narrow = with_penalty(narrow, narrow.penalty)
    narrow.free[:, [j + 1 for j in task.unused if j < narrow.design.width]] = False
    rank, aside = find_rank(narrow, np.inf, may_replace=False), Monitor(Goal(), reads=monitor.reads)
    separated = np.zeros(narrow.design.width + 1, bool)
    if not rank.problem.movable.any():
        return _Narrow(rank, np.zeros(narrow.free.shape), separated, 0.0 * separated, null_spaces(rank, None))
    start = None
    if narrow.penalty.blocks:
        chosen, near = with_best_strengths(replace(task, validation=None), rank.problem, aside, None)
        rank, start = replace(rank, problem=chosen), near.theta
    set_precision(replace(task, options=replace(task.options, tol=None)), rank.problem, aside)
    aside.goal.good_enough = separable_below(rank.problem)
    solution = solve(rank.problem, aside, start)
    separation = find_separation(rank, solution, aside, task)
    theta, identified = solution.theta, null_spaces(rank, separation)
    is_wild = separation.defies_prior if separation else narrow.loss.can_separate and has_run_off(narrow, solution)
    if is_wild or solution.objective <= aside.goal.good_enough:
        theta, separated = rank.problem.start(), rank.problem.movable
        identified = Identified(null={Cause.SEPARATED: np.eye(len(separated))[separated, None]})
    elif separation:
        theta, separated = separation.theta, np.asarray(separation.null.any(axis=(0, 1)))
    l2 = prior_as_ridge(task, rank.problem, separated, solution.objective, aside) if separated[1:].any() else 0.0
    return _Narrow(rank, theta, separated, l2 * separated, identified)


def _start(task: Task, problem: Problem, narrow: _Narrow) -> np.ndarray:
    if (start := starting_point(task, problem, problem.design.centring.centred)) is not None:
        return start
    return _padded(narrow.theta - narrow.theta.mean(axis=0) * problem.symmetric, problem)


def _padded(values: np.ndarray, problem: Problem) -> np.ndarray:
    """Give what is laid out like the narrow parameters a zero for each of the others."""
    whole = np.zeros((*values.shape[:-1], problem.design.width + 1), values.dtype)
    whole[..., : values.shape[-1]] = values
    return whole
