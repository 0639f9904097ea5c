"""Decide which rows a fit uses when some have gaps. The encoder has already filled and flagged them.

A filled value biases the coefficient of every column that is correlated with it, so an unpenalised fit takes its
coefficients from the complete rows where there are enough. A second fit, to all rows, then predicts those with gaps.
The same goes for a gap in an absorbed column, as one level for all such rows leaves their own effects in the residuals.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from polyak.api.options import Options, is_auto
from polyak.api.penalties import Columns, ridged_words, stated_penalty, why_ridge
from polyak.api.request import needs_covariance
from polyak.api.task import Task, pose, with_penalty
from polyak.engine.rows import Sparse, frozen
from polyak.errors import InputError
from polyak.features.dataset import Dataset
from polyak.io.block import Block
from polyak.model.model import Model
from polyak.model.text import listing
from polyak.objective.rows import DesignRows, block_margins, has_any

_MOSTLY_COMPLETE = 0.5  # a share of the observations that gives the coefficients however few they are
# A smaller share needs so many for each coefficient, as new rows may all be complete. Under least squares, the noise of
# the coefficients then adds about a quarter to their squared error. Other losses need more.
_ROWS_FOR_SQUARES, _ROWS_FOR_OTHERS = 5, 10
_SAMPLE_ROWS = 250_000  # for the second fit, if the passes are limited


class _Marks(NamedTuple):
    """The encoded columns that show a row to have a gap."""

    flags: list[int]  # of numbers
    levels: list[int]  # of categories

    @property
    def columns(self) -> list[int]:
        return self.flags + self.levels


def pose_usable_rows(dataset: Dataset, options: Options) -> Task:
    """Pose the task, once `missing` has refused or dropped the rows with gaps if it is to."""
    flags = [gap.flag for gap in dataset.encoding.gaps]
    marks = _Marks(flags, list(dataset.encoding.gap_levels))
    if options.missing == "error" and marks.columns:
        raise InputError(f'there are gaps in {_inputs(dataset, marks.columns)}, and `missing` is "error"')
    if options.missing != "drop" or (dataset.encoding.has_units and not marks.columns):
        task = pose(dataset, options)
        if flags:
            task.notes.append(f"Gaps are filled with the mean, and flagged, in {_inputs(dataset, flags)}.")
        if pooled := list(dataset.encoding.absorbed_gaps):
            task.notes.append(f"The rows with gaps in {_inputs(dataset, pooled)} share one absorbed effect.")
        return task
    if not dataset.source.reduce(partial(_count_complete, marks, Block.full_weights)):
        raise InputError('there is no complete row, so missing="drop" leaves nothing to fit')
    task = _pose_complete(dataset, options, marks)
    if left_out := dataset.source.size - task.dataset.source.size:
        task.notes.append(f"Rows left out for having a gap: {left_out:,} of {dataset.source.size:,}.")
    return task


def on_complete_rows(task: Task) -> Task | None:
    """The task on the rows with no gap in a number or an absorbed column, if they are to give the coefficients."""
    options, encoding = task.options, task.dataset.encoding
    marks = _Marks([gap.flag for gap in encoding.gaps], [*encoding.absorbed_gaps, *encoding.binned_gaps])
    if options.missing != "auto" or not _is_unpenalised(task):
        return None
    complete = task.problem.design.source.reduce(partial(_count_complete, marks, task.copies))
    if not complete:
        return None
    try:
        subset = _pose_complete(task.dataset, replace(options, loss=task.problem.loss), marks)
    except InputError:  # the complete rows lack a class that the loss or the class weights need
        return None
    is_plain = _is_unpenalised(subset)
    are_most = is_plain and complete >= _MOSTLY_COMPLETE * task.observations
    if subset.problem.outputs != task.problem.outputs or not (are_most or _has_enough_rows(subset)):
        return None
    if not is_plain:  # it is all the rows that decide whether the default is a ridge
        subset.options = replace(subset.options, l2=0.0)
    if task.validation is not None:
        usable = task.validation.where(partial(_is_complete, marks))
        subset.validation = usable if usable.size else task.validation
    subset.notes.append(
        f"The coefficients are those of the {subset.dataset.source.size:,} complete rows. Rows with gaps in "
        f"{_inputs(task.dataset, marks.columns)} are predicted by a second fit to all {task.dataset.source.size:,}."
    )
    return subset


def for_rows_with_gaps(task: Task, first: Model) -> Task:
    """The second fit. It serves only to predict, and the run that the user described is the first."""
    problem = task.problem if task.options.passes is None else task.problem.on_sample(_SAMPLE_ROWS)
    plain = replace(task.options, inference=None, cluster=None, method="auto", passes=None, checkpoint=None)
    plain.validation = None  # the first fit has used it, and the task keeps its rows
    l2 = first.l2 * first.rows / task.problem.design.size  # a ridge stands for a prior, which more rows outweigh
    if np.any(l2) or not plain.may_add_ridge:  # or else it may yet turn out to need one
        plain.l2 = l2
    return replace(task, options=replace(plain, start=first), problem=problem, notes=[])


def _has_enough_rows(task: Task) -> bool:
    """Of classes, only the rows outside the commonest count."""
    problem, rows, targets = task.problem, task.observations, task.problem.design.targets
    if problem.loss.classifies:
        shares = targets.totals / targets.weight
        rows *= 1 - max(shares.max(), 1 - shares.sum())
    free = with_penalty(problem, problem.penalty).free
    free[:, np.array(task.unused, int) + 1] = False
    return bool(rows >= (_ROWS_FOR_SQUARES if problem.loss.quadratic else _ROWS_FOR_OTHERS) * free.sum())


def _is_unpenalised(task: Task) -> bool:
    options = task.options
    if is_auto(options.l1) or is_auto(options.l2) or ridged_words(task).any():
        return False
    if options.may_add_ridge and why_ridge(task, needs_covariance(options)):
        return False
    return bool(stated_penalty(options, Columns(task.dataset.encoding)).exempt.all())


def _pose_complete(dataset: Dataset, options: Options, marks: _Marks) -> Task:
    """Pose the task on the rows that have none of these columns. Levels that they lack are left out, as in R."""
    is_complete, clusters = partial(_is_complete, marks), dataset.clusters
    if clusters is not None:
        clusters = clusters[np.concatenate(dataset.source.reduce(lambda block: [is_complete(block)]))]
    task = pose(replace(dataset, source=dataset.source.where(is_complete), clusters=clusters), options)
    design, unused = task.problem.design, set(marks.columns)
    counts = design.source.reduce(lambda block: DesignRows.uncentred(block).extents()[0]) if design.categories else ()
    categories = []
    for category in design.categories:
        levels = np.arange(category.start, category.stop)
        unused.update(levels[counts[levels] == 0].tolist())
        first = int(levels[counts[levels].astype(bool).argmax()])
        categories.append(replace(category, reference=first) if category.reference in unused else category)
    for crossing in design.crossings if design.categories else ():
        unused.update(crossing.columns[counts[crossing.columns] == 0].tolist())
    for prior in dataset.encoding.priors:  # which holds an empty level at zero by itself
        unused.difference_update(prior.span)
    design.categories, task.unused = categories, sorted(unused)
    return task


def _is_complete(marks: _Marks, block: Block) -> np.ndarray:
    """A table marks its gaps by these columns, and a matrix by NaN."""
    if marks.levels and isinstance(rows := block.rows, Sparse):  # a slope within a level may be 0 or less
        stored = block._replace(rows=rows._replace(values=frozen(np.ones_like(rows.values))))
        return ~(has_any(marks.flags, block) | has_any(marks.levels, stored))
    if marks.columns:
        return ~has_any(marks.columns, block)
    return ~np.isnan(block_margins(block, np.ones((1, block.rows.shape[1] + 1)))[:, 0])


def _count_complete(marks: _Marks, copies: Callable[[Block], np.ndarray], block: Block) -> float:
    return float(_is_complete(marks, block) @ copies(block))


def _inputs(dataset: Dataset, columns: list[int]) -> str:
    every = dataset.encoding.sources()
    sources = list(dict.fromkeys(tuple(every[column]) for column in columns))
    return listing([" or ".join(own) for own in sources if not any({*other} < {*own} for other in sources)])
