"""Read the rows of `validation`, on which a fit then chooses its penalties."""

import warnings

import numpy as np

from polyak.api.assemble import assemble
from polyak.api.task import Task
from polyak.engine.rows import Coded, Sparse, frozen
from polyak.engine.select import select_columns
from polyak.errors import InputError, UnseenLevelWarning
from polyak.features.dataset import Roles
from polyak.io.block import Block
from polyak.io.read import is_matrix
from polyak.model.metrics import labelled_batches
from polyak.solvers.monitor import Monitor, Solution

_MOST_VALUES = 12_000_000  # that are kept; of more, every second row is, or every fourth, and so on


def read_validation(task: Task) -> Block:
    """Return the rows in the task's columns, with their targets and weights as its loss takes them."""
    options, data, target = task.options, task.options.validation, None
    if isinstance(data, tuple) and len(data) == 2 and (is_matrix(data[1]) or np.ndim(data[1]) == 1):
        data, target = data
    for role in ("weights", "offset", "exposure"):
        if np.ndim(getattr(options, role)):
            raise InputError(f"`validation` needs its own {role}, so give `{role}` as the name of a column")
    blank = Solution(task.problem.free * 0.0, 0.0, 0.0, False, False, "", "")
    model = assemble(task, task.problem, blank, Monitor())
    roles = {name: getattr(options, name) for name in ("weights", "offset", "exposure")}
    layout = {name: getattr(options, name) for name in ("separator", "encoding", "header")}
    given = Roles(model.roles.get("target") if target is None else target, **roles, **layout)
    blocks, stride, seen = list[Block](), 1, 0
    try:
        with warnings.catch_warnings(action="ignore", category=UnseenLevelWarning):
            for block, y, _ in labelled_batches(model, data, given, with_rows=True):
                blocks.append(_as_fitted(task, block, y).take(np.arange(-seen % stride, len(y), stride)))
                seen += len(y)
                while sum(own.rows.stored for own in blocks) > _MOST_VALUES:
                    blocks, stride = [own.take(np.arange(0, own.size, 2)) for own in blocks], 2 * stride
    except InputError as error:
        raise InputError(f"in `validation`, {error}") from None
    _warn_if_all_unseen(task, block := Block.join(blocks))
    return block


def _warn_if_all_unseen(task: Task, block: Block) -> None:
    """A later period is sure to have some new levels. If it has no others, they may only be written otherwise."""
    if isinstance(block.rows, Sparse):
        counts = np.bincount(block.rows.columns, minlength=block.rows.width)
        for category in task.dataset.encoding.categories:
            if not counts[category.start : category.stop].any():
                problem = f"no row of `validation` has a level of {category.name!r} that the fit has"
                warnings.warn(f"{problem}, so that term has no effect on them", UnseenLevelWarning, 2)


def _as_fitted(task: Task, block: Block, y: np.ndarray) -> Block:
    """A row with an unseen level is stored sparse, so all of a table's rows are."""
    block = block._replace(y=frozen(y, np.float64))
    if isinstance(block.rows, Coded):
        block = block._replace(rows=select_columns(block.rows, np.arange(block.rows.width)))
    if task.class_weights is None:
        return block
    return block._replace(weights=frozen(block.full_weights() * task.class_weights[y.astype(int)]))
