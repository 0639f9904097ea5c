"""Levels whose targets are all zero, or all one. Their effects are infinite, so their rows say nothing of the rest.

Those rows are set aside for the fit. Afterwards a weak prior gives each such level a finite effect. The same
is done for the cells that two categories separate together.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from polyak.api.absorb.cells import SeparatedCells
from polyak.api.eliminating import PRIOR_TOL
from polyak.api.separation import PRIOR_DEVIATION
from polyak.api.task import Task
from polyak.engine.losses import RidgedLogistic
from polyak.engine.rows import Rows, frozen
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
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.plan import lbfgs


def find_separated_levels(task: Task) -> tuple[np.ndarray, np.ndarray]:
    """Mark the absorbed levels whose rows all lie at one end, and count each level's observations in the other rows."""
    design, loss, layout = task.problem.design, task.problem.loss, WideLayout.of(task.problem.design)
    separated = np.zeros(layout.levels, bool)
    if not _can_separate(task):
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


def find_separated_cells(task: Task, solution: Solution) -> SeparatedCells | None:
    """The task has no separated level left, and the solution is its own."""
    return SeparatedCells.of(task, solution) if _can_separate(task) else None


def without_levels(task: Task, separated: np.ndarray) -> Task:
    """Return the task on the rows that have none of these levels."""
    ends = "all zero" if task.problem.loss.log_link else "all zero or all one"
    keep = partial(_is_marked, WideLayout.of(task.problem.design), 1.0 * separated, False)
    return _on_rows(task, keep, f"Absorbed levels whose targets are {ends}: {np.count_nonzero(separated):,}.")


def without_cells(task: Task, cells: SeparatedCells) -> Task:
    keep, count = partial(cells.marks, False), np.count_nonzero(cells.levels)
    if not task.problem.design.reduce(lambda rows: bool(keep(rows).any()), max):
        raise InputError("the absorbed effects predict every target perfectly, so there is nothing to fit")
    return _on_rows(task, keep, f"Absorbed levels that two categories separate together from the rest: {count:,}.")


def finite_effects(
    task: Task, separated: np.ndarray, theta: np.ndarray, mean_loss: float, monitor: Monitor
) -> np.ndarray:
    """Fit the effects of these levels, with all else held at theta. That is uncentred, and has zeros for them."""
    layout = WideLayout.of(task.problem.design)
    aside = task.problem.design.where(partial(_is_marked, layout, 1.0 * separated, True))
    moves = partial(_only_columns, layout.first + np.flatnonzero(separated))
    return _under_prior(task, aside, moves, theta, mean_loss, monitor)


def finite_shifts(
    task: Task, cells: SeparatedCells, theta: np.ndarray, mean_loss: float, monitor: Monitor
) -> np.ndarray:
    """Return the change in each level's effect that draws the groups a finite distance apart."""
    aside, directions = task.problem.design.where(partial(cells.marks, True)), cells.directions()
    lengths = _under_prior(task, aside, partial(cells.moves, directions), theta, mean_loss, monitor)
    return np.asarray(directions @ lengths)


def _can_separate(task: Task) -> bool:
    return task.problem.loss.can_separate and not isinstance(task.problem.loss, RidgedLogistic)


def _on_rows(task: Task, keep: Callable[[DesignRows], np.ndarray], reason: str) -> Task:
    design, clusters = task.problem.design, task.dataset.clusters
    if clusters is not None:
        clusters = clusters[np.concatenate(design.reduce(lambda rows: [keep(rows)]))]
    kept = design.where(keep)
    note = (
        f"{reason} A weak prior gives their effects a finite value, and the rows that they predict perfectly are left "
        f"out of the fit: {design.size - kept.size:,}."
    )
    dataset, problem = replace(task.dataset, clusters=clusters), replace(task.problem, design=kept)
    return replace(task, dataset=dataset, problem=problem, notes=[*task.notes, note])


def _under_prior(
    task: Task, aside: Design, moves: Callable[[Block], Rows], theta: np.ndarray, mean_loss: float, monitor: Monitor
) -> np.ndarray:
    """Fit the columns that `moves` gives to the rows that were set aside, on top of their margins at theta."""
    source = aside.source.map(partial(_on_top_of, theta, moves))
    weight = task.prior_weight(max(mean_loss, monitor.goal.floor)) * task.problem.design.weight / aside.weight
    penalty = Penalty.of(source.width, weight / PRIOR_DEVIATION**2)
    problem = Problem.of(source, task.problem.loss, penalty, intercept=False)
    return lbfgs(problem, monitor.aside(PRIOR_TOL), np.zeros(problem.free.shape)).theta[0, 1:]


def _away_from_ends(copies: Callable[[Block], np.ndarray], top: float, block: Block) -> np.ndarray:
    return np.column_stack([copies(block), block.y > 0, block.y < top, np.zeros(block.size)])


def _is_marked(layout: WideLayout, marks: np.ndarray, wanted: bool, rows: DesignRows) -> np.ndarray:
    return has_level(layout, marks, rows.block) == wanted


def _only_columns(columns: np.ndarray, block: Block) -> Rows:
    return select_columns(block.rows, columns)


def _on_top_of(theta: np.ndarray, moves: Callable[[Block], Rows], block: Block) -> Block:
    return block._replace(rows=moves(block), offsets=frozen(block_margins(block, theta)[:, 0]))
