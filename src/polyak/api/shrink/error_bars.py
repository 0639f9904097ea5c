"""Error bars beside wide shrunk categories, and the verdict on what the shrinkage has moved."""

from dataclasses import replace

import numpy as np
from msgspec import structs

from polyak.api.assemble import listed
from polyak.api.task import Task
from polyak.api.wide_error_bars import eliminated_error_bars, level_counts
from polyak.engine.losses import Logistic
from polyak.features.terms import Factor
from polyak.inference.error_bars import Cause, ErrorBars, Identified
from polyak.inference.shrunk import Moved, ShrunkTerm, moved_by_shrinking
from polyak.model.fitted import Fitted
from polyak.solvers.monitor import Solution
from polyak.solvers.wide.system import WideSystem

_LARGE_GROUP = 50  # observations to a level, from which a logistic fit can absorb it
# Absorbing inflates a logistic fit, and the joint mode deflates it. Together that is so many times its levels over its
# rows, and shows no relation to the effects. A larger share of a coefficient is too much to pass over all the same.
_INFLATION, _MOST_EXCUSED = 2.5, 0.15


def add_error_bars(model: Fitted, task: Task, system: WideSystem, solution: Solution, identified: Identified) -> None:
    df = [term.df for term in system.problem.penalty.shrunk]
    counts = level_counts(task, df, sum(df))
    model.set_errors(eliminated_error_bars(task, system, solution, counts, system.free, identified))
    if bars := model.errors:
        terms = ShrunkTerm.all_of(system, solution.theta)
        inflation = min(_INFLATION * system.layout.levels / task.observations, _MOST_EXCUSED)
        inflation *= isinstance(model.loss, Logistic)
        stderr, sizes = bars.stderr[0, : len(system.free)], np.abs(model.theta[0, : len(system.free)])
        moved = moved_by_shrinking(terms, system, system.free, stderr, inflation * sizes)
        _report_moved(model, bars, task, moved)


def _report_moved(model: Fitted, bars: ErrorBars, task: Task, moved: Moved) -> None:
    """A formula that says re() vouches for its prior, so it keeps its intervals. The default has no such warrant."""
    if task.options.formula is None:
        bars.withhold(np.pad(moved.perhaps, (0, model.theta.size - len(moved.perhaps))), Cause.SHRUNK)
    named = moved.clearly if task.options.formula else moved.perhaps
    if not named[1:].any():
        return
    encoding, wide = model.encoding, task.problem.design.wide
    if isinstance(model.loss, Logistic) and task.observations < _LARGE_GROUP * (encoding.width - wide[0].start):
        cure = "The groups are too small for a logistic fit to absorb, so add each one's mean of those columns"
    else:
        terms = (
            structs.replace(term, shrunk=False, absorbed=True)
            if isinstance(term, Factor) and start >= wide[0].start
            else term
            for term, start in zip(encoding.terms, encoding.starts, strict=False)  # type: ignore[attr-defined]
        )
        absorbing = replace(encoding, terms=tuple(terms))  # type: ignore[type-var]
        cure = f"This formula absorbs them: {absorbing.formula(model.roles.get('target'), True)}"
    verb, names = "are" if moved.clearly[1:].any() else "may be", listed(task, np.r_[False, named[1:]])
    model.notes.append(f"The shrunk effects {verb} related to {names}, which biases their coefficients. {cure}")
