"""Fit a task whose formula absorbs categories: set aside what they decide alone, eliminate them, and judge the rest."""

from dataclasses import replace

import numpy as np

from polyak.api.absorb.rank import AbsorbedLevels, aliased_columns
from polyak.api.absorb.separated import find_separated_levels, finite_effects, without_levels
from polyak.api.assemble import assemble, listed
from polyak.api.error_bars import why_no_errors
from polyak.api.likelihood import record_likelihood
from polyak.api.priors import describe_priors, with_best_strengths
from polyak.api.request import is_explicit
from polyak.api.separation import PRIOR_DEVIATION
from polyak.api.solving import set_precision
from polyak.api.start import starting_point
from polyak.api.task import Task, with_penalty
from polyak.api.wide_error_bars import eliminated_error_bars, level_counts
from polyak.engine.losses import Logistic
from polyak.errors import InputError
from polyak.inference.error_bars import Cause, Identified
from polyak.inference.estimate import RIDGE_BIAS
from polyak.model.model import Model
from polyak.objective.problem import Problem
from polyak.objective.wide import WideLayout
from polyak.solvers.driver import drive
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import MATRIX_LIMIT
from polyak.solvers.wide.newton import Elimination, first_system
from polyak.solvers.wide.system import WideSystem

_TABLE_VALUES = 100_000_000  # levels × narrow columns, of which a fit holds about six tables
# The share by which small groups inflate a logistic fit's coefficients is about their levels over the observations.
_GROSS_BIAS, _MANY_LEVELS = 1 / 8, 10  # which is refused at once, if there are more levels than this
_SLIGHT_BIAS = 0.02  # which costs a coefficient its interval at most
_LONG_STEP, _LOST_PRECISION = 0.2, 5  # in first standard errors, the last step and the last error of a separated column


def fit_absorbing(task: Task, monitor: Monitor) -> Model:
    """The task's problem has its penalty, which is zero for the absorbed levels."""
    _check_size_and_loss(task)
    separated, sizes = find_separated_levels(task)
    whole, task = task, without_levels(task, separated) if separated.any() else replace(task, notes=list(task.notes))
    levels = AbsorbedLevels.of(task, sizes)
    size, inflation = levels.layout.narrow, _logistic_inflation(task, levels)

    first, plan = _first_system(task, monitor)
    aliased, null = aliased_columns(first)
    system, solution, unbounded = _minimise(task, first, first.free & ~aliased, monitor)
    biased = _biased(task, system, solution, system.free & ~aliased & ~unbounded, inflation)
    problem = system.problem
    theta = problem.design.centring.uncentred(levels.normalised(solution.theta))
    if separated.any():
        theta[0, size:][separated] = finite_effects(whole, separated, theta, monitor)

    stated = replace(problem, penalty=problem.penalty.with_l2(first.problem.penalty.l2))
    model = assemble(task, stated, replace(solution, plan=plan + solution.plan), monitor, theta)
    model.references = np.flatnonzero(~problem.free[0, 1:size] & stated.penalty.is_prior)
    model.aliased, model.separated = np.flatnonzero(aliased[1:]), np.flatnonzero(np.r_[unbounded[1:], separated])
    labels = {term.span.start: term.label for term in model.encoding.term_spans()}
    model.absorbed = {labels[problem.design.wide[k].start]: levels.df[k] for k in sorted(levels.df)}
    model.notes += _notes(task, levels, aliased, unbounded)
    if reason := why_no_errors(task, stated):
        model.set_errors(reason)
    else:
        identified = Identified(null={Cause.ALIASED: null[:, None], Cause.SEPARATED: np.eye(size)[unbounded, None]})
        _add_error_bars(model, task, system, solution, levels, system.free & ~aliased, identified)
    if model.errors:
        model.errors.withhold(np.pad(biased, (0, levels.layout.levels)), Cause.SMALL_GROUPS)
    model.passes = float(monitor.passes)
    record_likelihood(model, task, problem, solution)
    describe_priors(model, problem)
    return model


def _check_size_and_loss(task: Task) -> None:
    problem, layout = task.problem, WideLayout.of(task.problem.design)
    if not (problem.loss.quadratic or problem.loss.log_link or isinstance(problem.loss, Logistic)):
        raise InputError(
            f"the {problem.loss.name} loss cannot absorb effects, as that takes one margin with a curvature in every "
            "row: write C(g) or re(g) in place of | g"
        )
    if layout.narrow > MATRIX_LIMIT or layout.narrow * layout.levels > _TABLE_VALUES:
        raise InputError(
            f"{layout.first:,} columns are too many beside {layout.levels:,} absorbed levels. The limits are "
            f"{MATRIX_LIMIT:,} columns, and {_TABLE_VALUES:,} for the product: move the larger categories behind the |"
        )
    if is_explicit(task.options) and not task.is_filled and (reason := why_no_errors(task, problem)):
        raise InputError(f"there can be no error bars: {reason}")


def _first_system(task: Task, monitor: Monitor) -> tuple[WideSystem, list[str]]:
    """Choose the strengths of any priors, and eliminate the levels at the start. Also say what has run."""
    problem, start, plan = with_penalty(task.problem, task.problem.penalty), task.options.start, []
    problem.free[0, [j + 1 for j in task.unused if j < problem.design.wide[0].start]] = False
    if start is not None:
        start = problem.design.centring.centred(starting_point(start, task.dataset.encoding, task.classes, problem))
    if problem.penalty.blocks:
        problem, near = with_best_strengths(task, problem, monitor, start)
        start, plan = near.theta, [f"{near.method}, because some terms have one."]
    set_precision(task, problem, monitor)
    return first_system(problem, monitor, start), plan


def _minimise(
    task: Task, first: WideSystem, free: np.ndarray, monitor: Monitor
) -> tuple[WideSystem, Solution, np.ndarray]:
    """Also mark the narrow parameters that have no finite optimum, and which a weak prior then holds."""
    solution, unbounded = drive(solver := Elimination(first, monitor, free)), np.zeros(len(free), bool)
    problem: Problem = first.problem
    if problem.loss.can_separate and solution.step is not None:
        before, step = _standard_errors(task, first, free), np.abs(solution.step[0, : len(free)])
        after = _standard_errors(task, solver.system, free)
        unbounded = free & (step > _LONG_STEP * before) & (after > _LOST_PRECISION * before)
        if (
            unbounded.any()
        ):  # Newton's step moves the separated rows' margins by about 1, which gives the prior its unit
            l2 = problem.penalty.l2.copy()
            l2[: len(free)][unbounded] = 1 / (task.observations * (PRIOR_DEVIATION * step[unbounded]) ** 2)
            solution = drive(solver := Elimination(first.with_penalty(problem.penalty.with_l2(l2)), monitor, free))
    solution.plan = [f"{solution.method}, because the formula absorbs some."]
    return solver.system, solution, unbounded


def _standard_errors(task: Task, system: WideSystem, free: np.ndarray) -> np.ndarray:
    """These are what the model itself implies, at a dispersion of 1."""
    factor, variances = system.factor(free), np.zeros(len(free))
    variances[factor.live] = factor.inverse(factor.live).diagonal() if len(factor.live) else 0
    return np.sqrt(variances / task.observations)


def _logistic_inflation(task: Task, levels: AbsorbedLevels) -> float:
    """Each effect is fitted to its own rows' noise. Of the usual losses, only the logistic passes that on as a bias."""
    if not isinstance(task.problem.loss, Logistic):
        return 0.0
    inflation = (count := sum(levels.df.values())) / task.observations
    if inflation > _GROSS_BIAS and count > _MANY_LEVELS:
        raise _small_groups(task, inflation)
    return inflation


def _biased(task: Task, system: WideSystem, solution: Solution, free: np.ndarray, inflation: float) -> np.ndarray:
    """Mark the coefficients that the inflation moves too far for an interval, or refuse it if it is not slight."""
    if not inflation:
        return np.zeros(len(free), bool)
    biased = free & (
        inflation * np.abs(solution.theta[0, : len(free)]) > RIDGE_BIAS * _standard_errors(task, system, free)
    )
    if biased.any() and inflation > _SLIGHT_BIAS:
        raise _small_groups(task, inflation)
    return biased


def _small_groups(task: Task, inflation: float) -> InputError:
    name = max(task.problem.design.wide, key=lambda category: category.absorbed * (category.stop - category.start)).name
    return InputError(
        f"absorbing groups of about {1 / inflation:.0f} rows would inflate a logistic fit's coefficients by about "
        f'{inflation:.0%}: shrink them with re({name}), or absorb them under loss="squared" or "poisson"'
    )


def _add_error_bars(
    model: Model,
    task: Task,
    system: WideSystem,
    solution: Solution,
    levels: AbsorbedLevels,
    free: np.ndarray,
    identified: Identified,
) -> None:
    alone = [np.count_nonzero(levels.shared[span]) - 1.0 for span in levels.layout.spans]
    counts = level_counts(task, alone, 1 + sum(levels.df.values()) - levels.singletons, levels.singletons)
    if not free.any():
        model.set_errors("every term is absorbed")
    else:
        model.set_errors(eliminated_error_bars(task, system, solution, counts, free, identified))


def _notes(task: Task, levels: AbsorbedLevels, aliased: np.ndarray, unbounded: np.ndarray) -> list[str]:
    notes, wide = [], task.problem.design.wide
    if aliased.any():
        notes.append(
            f"Held at zero, as the absorbed effects and other columns determine them: {listed(task, aliased)}."
        )
    if unbounded.any():
        notes.append(f"Separable, so a weak prior gives these coefficients a finite value: {listed(task, unbounded)}.")
    if levels.singletons:
        notes.append(f"Rows that are alone in a level, and so bear on no other coefficient: {levels.singletons:,.0f}.")
    for category, larger, _, count in levels.ties:
        own, other = wide[category].name, wide[larger].name
        notes.append(
            f"The levels of {other} and {own} fall into {count:,} groups that no row connects, so their effects "
            f"compare only within a group. Those of {own} average zero in each."
        )
    return notes
