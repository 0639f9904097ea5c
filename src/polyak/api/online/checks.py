"""What could make an update fail, tested before any of it is learnt. A fit can leave this to its first pass."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from polyak.api.online.labels import Labels
from polyak.engine.loss import Loss
from polyak.engine.rows import frozen
from polyak.errors import InputError
from polyak.io.arrays import check_finite, row_vector
from polyak.io.block import Block
from polyak.solvers.stream.solver import FEW_VALUES

_LARGEST = 1e60  # products of several values are summed
_LARGEST_LOG = 300


def is_empty(X: Any, y: Any) -> bool:
    """Whether a chunk has no rows. Such a chunk says nothing about its columns, not even their types."""
    if isinstance(X, Mapping) and not hasattr(X, "shape"):
        X = next(iter(X.values()), None)
    no_rows = X.shape[:1] == (0,) if hasattr(X, "shape") else isinstance(X, list) and not X
    return no_rows and (isinstance(y, str) or not np.size(y))


def check_values(block: Block, loss: Loss) -> None:
    if not _is_moderate(block.rows[0]):
        check_finite(block)
        raise InputError(f"X has values above {_LARGEST:g}, which are too large")
    if len(block.weights) and not _is_moderate(block.weights):
        raise InputError(f"some weights are above {_LARGEST:g}, which is too large")
    if len(block.offsets):
        check_offset(np.abs(block.offsets).max(initial=0, where=block.offsets > -np.inf), loss)


def numeric_target(y: np.ndarray, loss: Loss) -> np.ndarray:
    numbers = frozen(y, np.float64) if y.dtype.kind in "biuf" else row_vector(y, "y", len(y))
    if not _is_moderate(numbers):
        row_vector(numbers, "y", len(y))
        raise InputError(f"y has values above {_LARGEST:g}, which are too large")
    if type(loss).check is not Loss.check:
        check_range(numbers.min(), numbers.max(), loss)
    return numbers


def one_number(value: Any, name: str) -> float:
    """Read a target or a weight that comes by itself."""
    if type(value) is not float:
        from polyak.features.columns import Column

        value = Column(name, "boolean" if isinstance(value, bool) else "number").number(value)
    if not -_LARGEST < value < _LARGEST:
        raise InputError(f"{name} must be a finite number within ±{_LARGEST:g}, not {value}")
    return value


def check_range(least: float, most: float, loss: Loss) -> None:
    """A chunk may be all zeros, though a whole data set may not."""
    loss.check(least, most if most > 1 else np.inf)


def check_offset(size: float, loss: Loss) -> None:
    if size > (largest := _LARGEST_LOG if loss.log_link else _LARGEST):
        raise InputError(f"under the {loss.name} loss an offset must lie within ±{largest:g}")


def check_orientation(labels: Labels | None, has_offset: bool) -> None:
    if has_offset and labels and labels.backwards:
        raise InputError(f"an offset favours the second of the classes {labels.classes.tolist()}: pass `classes`")


def _is_moderate(values: np.ndarray) -> bool:
    """One product is the quickest test of a few values, but on many it would wake the threads of BLAS."""
    if values.size < FEW_VALUES and float(np.vdot(values, values)) < _LARGEST**2:
        return True
    return float(values.min()) > -_LARGEST and float(values.max()) < _LARGEST
