"""Levels whose targets are all zero, or all one. Their effects are infinite, so their rows say nothing of the rest.

Those rows are set aside for the fit. Afterwards a weak prior gives each such level a finite effect.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from polyak.api.eliminating import PRIOR_TOL
from polyak.api.separation import PRIOR_DEVIATION
from polyak.api.task import Task
from polyak.engine.losses import RidgedLogistic
from polyak.engine.rows import frozen
from polyak.engine.select import select_columns
from polyak.errors import InputError
from polyak.inference.census import has_level, level_sums
from polyak.io.block import Block
from polyak.objective.design import Design
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.objective.quads import QUAD
from polyak.objective.rows import DesignRows, block_margins
from polyak.objective.wide import WideLayout
from polyak.solvers.monitor import Monitor
from polyak.solvers.plan import lbfgs


def find_separated_levels(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Mark the absorbed levels whose rows all lie at one end, and count each level's observations in the other rows."""
    design, loss, layout = task.problem.design, task.problem.loss, WideLayout.of(task.problem.design)
    separated = np.zeros(layout.levels, bool)
    if not loss.can_separate or isinstance(loss, RidgedLogistic):
        return separated, level_sums(design, task.copies)
    is_absorbed = np.repeat([own.absorbed for own in design.wide], [own.stop - own.start for own in design.wide])
    values = partial(_away_from_ends, task.copies, np.inf if loss.log_link else 1.0)
    present = None
    while True:  # setting aside one level's ones may leave another level with only zeros
        sizes, above, below, _ = level_sums(design, values, QUAD, separated if separated.any() else None).T
        present = sizes > 0 if present is None else present
        if not sizes.any():
            raise InputError("the target never varies within the absorbed groups, so there is nothing to fit")
        if not (fresh := is_absorbed & (sizes > 0) & ((above == 0) | (below == 0))).any():
            return is_absorbed & present & (sizes == 0), sizes.copy()
        separated |= fresh


def without_levels(task: Task, separated: np.ndarray) -> Task:
    """Return the task on the rows that have none of these levels."""
    design, clusters = task.problem.design, task.dataset.clusters
    keep = partial(_is_marked, WideLayout.of(design), 1.0 * separated, False)
    if clusters is not None:
        clusters = clusters[np.concatenate(design.reduce(lambda rows: [keep(rows)]))]
    kept = design.where(keep)
    ends = "all zero" if task.problem.loss.log_link else "all zero or all one"
    note = (
        f"Absorbed levels whose targets are {ends}: {np.count_nonzero(separated):,}. A weak prior gives their effects "
        f"a finite value, and their rows are left out of the fit: {design.size - kept.size:,}."
    )
    dataset, problem = replace(task.dataset, clusters=clusters), replace(task.problem, design=kept)
    return replace(task, dataset=dataset, problem=problem, notes=[*task.notes, note])


def finite_effects(
    task: Task, separated: np.ndarray, theta: np.ndarray, mean_loss: float, monitor: Monitor
) -> np.ndarray:
    """Fit the effects of these levels, with all else held at theta. That is uncentred, and has zeros for them."""
    design: Design = task.problem.design
    layout = WideLayout.of(design)
    aside = design.where(partial(_is_marked, layout, 1.0 * separated, True))
    source = aside.source.map(partial(_only_columns, layout.first + np.flatnonzero(separated), theta))
    ridge = task.prior_weight(max(mean_loss, monitor.goal.floor)) * design.weight / aside.weight / PRIOR_DEVIATION**2
    problem = Problem.of(source, task.problem.loss, Penalty.of(source.width, ridge), intercept=False)
    return lbfgs(problem, monitor.aside(PRIOR_TOL), np.zeros(problem.free.shape)).theta[0, 1:]


def _away_from_ends(copies: Callable[[Block], np.ndarray], top: float, block: Block) -> np.ndarray:
    return np.column_stack([copies(block), block.y > 0, block.y < top, np.zeros(block.size)])


def _is_marked(layout: WideLayout, marks: np.ndarray, wanted: bool, rows: DesignRows) -> np.ndarray:
    return has_level(layout, marks, rows.block) == wanted


def _only_columns(columns: np.ndarray, theta: np.ndarray, block: Block) -> Block:
    return block._replace(rows=select_columns(block.rows, columns), offsets=frozen(block_margins(block, theta)[:, 0]))
