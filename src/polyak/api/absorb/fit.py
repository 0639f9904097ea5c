"""Fit a task whose formula absorbs categories: set aside what they decide alone, eliminate them, and judge the rest."""

import numpy as np

from polyak.api.absorb.bias import allow_for_wrong_power, inflated, logistic_inflation
from polyak.api.absorb.rank import AbsorbedLevels
from polyak.api.absorb.separated import (
    find_separated_cells,
    find_separated_levels,
    finite_effects,
    finite_shifts,
    without_cells,
    without_levels,
)
from polyak.api.eliminating import Eliminated, minimise_by_elimination
from polyak.api.error_bars import why_no_errors
from polyak.api.likelihood import record_likelihood
from polyak.api.priors import describe_priors, with_best_strengths
from polyak.api.request import TABLE_VALUES, can_absorb, is_explicit, obstacle
from polyak.api.start import starting_point
from polyak.api.task import Task, with_penalty
from polyak.api.wide_error_bars import eliminated_error_bars, level_counts
from polyak.errors import InputError
from polyak.features.terms import Number
from polyak.inference.census import level_sums
from polyak.inference.error_bars import Cause, ErrorBars
from polyak.model.model import Model
from polyak.objective.wide import WideLayout
from polyak.solvers.monitor import Monitor
from polyak.solvers.newton import MATRIX_LIMIT


def fit_absorbing(whole: Task, monitor: Monitor) -> Model:
    """The task's problem has its penalty, which is zero for the absorbed levels."""
    _check(whole)
    separated, sizes = find_separated_levels(whole)
    task = with_cells = without_levels(whole, separated) if separated.any() else whole
    levels = AbsorbedLevels.of(task, sizes)
    inflation, size = logistic_inflation(task, levels), levels.layout.narrow
    found = _minimise(task, monitor)
    if cells := find_separated_cells(task, found.solution):
        task = without_cells(task, cells)
        levels = AbsorbedLevels.of(task, level_sums(task.problem.design, task.copies))
        found = _minimise(task, monitor)
    biased = inflated(task, found, inflation)
    bars = why_no_errors(task, found.problem) or _error_bars(task, found, levels, biased)

    theta = task.problem.design.centring.uncentred(levels.normalised(found.theta))
    if cells:
        theta[0, size:] += finite_shifts(with_cells, cells, theta, found.solution.objective, monitor)
        theta = levels.centred(theta, sizes > 0)
    if separated.any():
        theta[0, size:][separated] = finite_effects(whole, separated, theta, found.solution.objective, monitor)
    model = found.model(task, monitor, theta)
    model.separated = np.r_[model.separated, size - 1 + np.flatnonzero(separated | (cells.levels if cells else False))]
    labels = {term.span.start: term.label for term in model.encoding.term_spans()}
    model.absorbed = {labels[task.problem.design.wide[k].start]: levels.df[k] for k in sorted(levels.df)}
    model.notes += _notes(task, levels, is_shifted=cells is not None)
    model.set_errors(bars)
    record_likelihood(model, task, found.system.problem, found.solution)
    allow_for_wrong_power(model, task, found, levels)
    describe_priors(model, found.problem)
    return model


def _check(task: Task) -> None:
    problem, layout = task.problem, WideLayout.of(task.problem.design)
    if not can_absorb(problem.loss):
        raise InputError(
            f"the {problem.loss.name} loss cannot absorb effects, as that takes one margin with a curvature in every "
            "row: write C(g) or re(g) in place of | g"
        )
    absorbed, slopes = {own.start for own in problem.design.wide if own.absorbed}, set[str]()
    for term in task.dataset.encoding.term_spans():  # numbers come first, and terms are known by their labels
        slopes |= {term.label} if isinstance(term.terms[0], Number) else set()
        if term.label in slopes and any(start in term.span for start in absorbed):
            raise InputError(f"{term.label} is absorbed, which leaves it no slope before the |: remove one")
    if layout.narrow > MATRIX_LIMIT or layout.narrow * layout.levels > TABLE_VALUES:
        raise InputError(
            f"{layout.first:,} columns are too many beside {layout.levels:,} absorbed levels. The limits are "
            f"{MATRIX_LIMIT:,} columns, and {TABLE_VALUES:,} for the product: move the larger categories behind the |"
        )
    if is_explicit(task.options) and (reason := obstacle(task, problem)):
        raise InputError(f"there can be no error bars: {reason}")


def _minimise(task: Task, monitor: Monitor) -> Eliminated:
    """The strengths of any priors are chosen first."""
    problem, plan = with_penalty(task.problem, task.problem.penalty), []
    problem.free[0, [j + 1 for j in task.unused if j < problem.design.wide[0].start]] = False
    start = starting_point(task, problem, problem.design.centring.centred)
    if problem.penalty.blocks or problem.penalty.shrunk:
        problem, near = with_best_strengths(task, problem, monitor, start)
        start, plan = near.theta, [f"{near.method}, because some terms have one."]
    found = minimise_by_elimination(task, problem, monitor, start, "the formula absorbs some")
    found.solution.plan[:0] = plan
    return found


def _error_bars(task: Task, found: Eliminated, levels: AbsorbedLevels, biased: np.ndarray) -> ErrorBars | str:
    if not found.free.any():
        return "every term is absorbed"
    alone = [int(np.count_nonzero(levels.shared[span])) - 1.0 for span in levels.layout.spans]
    shrunk = alone[: len(found.problem.penalty.shrunk)] = [term.df for term in found.problem.penalty.shrunk]
    counts = level_counts(task, alone, 1 + sum([*shrunk, *levels.df.values()]) - levels.singletons, levels.singletons)
    bars = eliminated_error_bars(task, found.system, found.solution, counts, found.free, found.identified)
    if biased.any() and not isinstance(bars, str):
        bars.withhold(np.pad(biased, (0, levels.layout.levels)), Cause.SMALL_GROUPS)
    return bars


def _notes(task: Task, levels: AbsorbedLevels, is_shifted: bool) -> list[str]:
    notes, wide = [], task.problem.design.wide
    if levels.singletons:
        notes.append(f"Rows that are alone in a level, and so bear on no other coefficient: {levels.singletons:,.0f}.")
    for category, larger, _, count in levels.ties:
        own, other = wide[category].name, wide[larger].name
        notes.append(
            f"The levels of {other} and {own} fall into {count:,} groups that no row connects, so their effects "
            f"compare only within a group.{'' if is_shifted else f' Those of {own} average zero in each.'}"
        )
    return notes
