"""Everything that could make an update fail, tested before any of it is learnt."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyak.engine.jit import kernel
from polyak.engine.loss import Loss
from polyak.engine.losses import Softmax
from polyak.engine.rows import Dense, Rows, frozen
from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.features.matrix import attach
from polyak.io.arrays import check_finite, matrix_rows, row_vector
from polyak.io.block import Block
from polyak.solvers.stream.solver import SMALL

_LARGEST = 1e60  # fourth powers of values are summed
_LARGEST_LOG = 300


def rows_of(matrix: Any) -> Rows:
    """`matrix_rows`, with a short cut for the usual array. A stream may also bring a chunk with no rows."""
    shape: Any = getattr(matrix, "shape", ())
    if len(shape) == 2 and type(matrix) is np.ndarray and matrix.dtype == np.float64:
        return Dense(frozen(matrix))
    return Dense(np.empty(shape)) if len(shape) == 2 and not shape[0] else matrix_rows(matrix)


def is_frame(data: Any) -> bool:
    if isinstance(data, np.ndarray):
        return data.dtype.names is not None
    return hasattr(type(data), "columns") or (isinstance(data, Mapping) and not hasattr(data, "tocsr"))


def with_roles(rows: Rows, loss: Loss, y: Any, weights: Any, offset: Any, exposure: Any) -> Block:
    """The rows with their weights and offsets, and with the target as an array of whatever it holds."""
    size = rows.shape[0]
    plain = isinstance(y, np.ndarray) and y.shape == (size,)
    if plain and weights is None and offset is None and exposure is None:
        return Block(rows, y)
    if exposure is not None and not loss.log_link:
        raise InputError(f"`exposure` needs a log link (poisson, gamma or tweedie), but the loss is {loss.name}")
    if offset is not None and isinstance(loss, Softmax):
        raise InputError("one `offset` for all classes would cancel out of the softmax")
    block, target = attach(rows, Roles(y, weights, offset, exposure))
    if loss.log_link and np.abs(block.offsets).max(initial=0, where=block.offsets > -np.inf) > _LARGEST_LOG:
        raise InputError(f"under a log link an offset is a logarithm, and must lie within ±{_LARGEST_LOG}")
    return block if target is None else block._replace(y=target)


def numeric_target(y: np.ndarray, loss: Loss) -> np.ndarray:
    numbers = frozen(y, np.float64) if y.dtype.kind in "biuf" else row_vector(y, "y", len(y))
    if not _is_moderate(numbers):
        row_vector(numbers, "y", len(y))
        raise InputError(f"y has values above {_LARGEST:g}, which are too large")
    if type(loss).check is not Loss.check:
        loss.check(numbers.min(), numbers.max() if numbers.max() > 1 else np.inf)
    return numbers


def check_values(block: Block) -> None:
    rows: Any = block.rows
    if not _is_moderate(rows.matrix.reshape(-1) if isinstance(rows, Dense) else rows.values[: rows.starts[-1]]):
        check_finite(block)
        raise InputError(f"X has values above {_LARGEST:g}, which are too large")
    for vector in (block.weights, block.offsets):
        if len(vector) and not _is_moderate(vector[vector > -np.inf]):  # the logarithm of no exposure is allowed
            raise InputError(f"some weights or offsets are above {_LARGEST:g}, which is too large")


def _is_moderate(values: np.ndarray) -> bool:
    if len(values) < SMALL and float(np.vdot(values, values)) < _LARGEST**2:
        return True
    return _sum_of_squares(values) < _LARGEST**2


@kernel
def _sum_of_squares(values: np.ndarray) -> float:
    total = 0.0
    for k in range(len(values)):
        total += np.float64(values[k]) ** 2
    return total
