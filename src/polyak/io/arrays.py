"""NumPy and SciPy input: checked, and wrapped without a copy wherever its layout allows."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
from numpy import uint64

from polyak.engine.jit import kernel
from polyak.engine.rows import Dense, Rows, Sparse, entry, frozen, span
from polyak.engine.threads import in_parallel
from polyak.errors import InputError
from polyak.io.block import Block
from polyak.io.reading import Layout
from polyak.io.source import MemorySource

_BAND_VALUES, _FEWEST_BAND_ROWS = 32_768, 16  # a transpose is quick while a band stays in cache and fills its lines
_COLUMNS_AN_ENTRY = 16  # beyond which sorting the rows is cheaper than keeping a mark for each column
_TASK_BANDS, _THREADED_VALUES = 64, 1_000_000  # less work than this does not repay waking a thread


@dataclass(frozen=True)
class MatrixBatch:
    rows: Rows
    target: Any = None
    origin: str = ""  # a LIBSVM file, if the rows come from one; their columns are then its indices
    done: float | None = None
    layout: Layout = field(default_factory=Layout)
    notes: tuple[str, ...] = ()
    omissions: tuple[str, ...] = ()  # as in a table's batch


def matrix_batches(items: Iterable[Any]) -> Iterator[MatrixBatch]:
    for item in items:
        matrix, target = item if isinstance(item, tuple) else (item, None)
        if np.shape(matrix)[:1] != (0,):
            rows = matrix_rows(matrix)
            yield MatrixBatch(rows.take(np.arange(rows.shape[0])), target)  # a copy, as an iterator may reuse arrays


def matrix_rows(data: Any) -> Rows:
    """Return rows from a dense or sparse matrix. Values are not checked here: the first pass finds NaN for free."""
    is_sparse = hasattr(data, "tocsr")
    if not is_sparse and np.ma.is_masked(data):
        raise InputError("X has masked values: fill them, or pass a data frame, which may have gaps")
    matrix = data if is_sparse else _numbers(data, "X")
    if matrix.ndim != 2:
        raise InputError(f"X must have two dimensions, rows by columns, but its shape is {matrix.shape}")
    if not matrix.shape[0]:
        raise InputError("X has no rows")
    if matrix.dtype.kind == "c":
        raise InputError("X holds complex numbers")
    dtype = np.float32 if matrix.dtype == np.float32 else np.float64
    return _sparse_rows(matrix, dtype) if is_sparse else _dense_rows(matrix, dtype)


def is_by_columns(data: Any) -> bool:
    """Say whether this is a sound matrix of float64, stored a column at a time."""
    if getattr(data, "format", None) == "csc" and data.dtype == np.float64:
        _check_indices(data)
        return bool(data.shape[0])
    return type(data) is np.ndarray and data.ndim == 2 and data.dtype == np.float64 and data.flags.fnc


def counted_rows(block: Block, target: np.ndarray) -> np.ndarray:
    """Mark the rows that tell a fit or a score anything. One with no exposure has a mean of 0 under every model."""
    counted = block.full_weights() > 0
    if len(block.offsets) and (unexposed := counted & (block.offsets == -np.inf)).any():
        has_events = unexposed & (target != 0) & (target == target)  # a gap is not an event
        refuse_rows(has_events, target, "y must be 0 where the exposure is 0", block.first)
        counted &= ~unexposed
    return counted


def is_constant(role: str, value: Any) -> bool:
    """Say whether this is an offset or exposure given as one number, which then holds for every row."""
    return role in ("offset", "exposure") and isinstance(value, Real)


def for_each_row(value: Any, size: int) -> Any:
    return np.full(size, value) if isinstance(value, Real) else value


def row_vector(values: Any, name: str, size: int) -> np.ndarray:
    """Return one finite float64 for each row."""
    vector = frozen(_numbers(one_per_row(values, name, size), name), np.float64)
    refuse_rows(~np.isfinite(vector), vector, f"{name} must not hold NaN or infinity")
    return vector


def code_target(values: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the target as float64, and for text or booleans the sorted labels that it indexes."""
    if values.dtype.kind == "O":
        refuse_rows(gaps_in(values), values, "y must not have missing values")
        values = np.array(values.tolist())
    if values.dtype.kind == "b":
        return frozen(values, np.float64), np.array([False, True])
    if values.dtype.kind in "UST":
        labels, codes = np.unique(values, return_inverse=True)
        return frozen(codes, np.float64), np.array(labels.astype(object).tolist()).astype(str)
    if values.dtype.kind in "iu":
        return frozen(values, np.float64), None
    return row_vector(values, "y", len(values)), None


def check_finite(block: Block) -> None:
    """Name the first NaN or infinity among the block's rows, if there is one."""
    row, column = _first_not_finite(block.rows, block.size)
    if row >= 0:
        raise InputError(f"X must not hold NaN or infinity, but does in row {block.first + row}, column {column}")


def _numbers(values: Any, name: str) -> np.ndarray:
    try:
        array = np.asarray(values)
        if array.dtype.kind in "OUST":
            array = array.astype(np.float64)
    except (ValueError, TypeError) as error:
        if isinstance(error, TypeError) and not any(map(is_gap, array.flat)):
            raise  # as scikit-learn expects of objects that are neither numbers nor text
        hint = "; for text columns pass a data frame" if name == "X" else ""
        raise InputError(f"{name} must be an array of numbers ({error}){hint}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def one_per_row(values: Any, name: str, size: int) -> np.ndarray:
    """Return the values as a vector, with NaN or None for any that is masked or missing."""
    if isinstance(values, str):
        raise InputError(f"{name} names the column {values!r}, but X is a matrix and has no named columns")
    array = np.asarray(values)
    if array.dtype.kind == "U" and isinstance(values, list | tuple):  # NumPy has made the text "nan" of any NaN
        array = np.asarray(values, object)
    if array.shape not in ((size,), (size, 1)):
        raise InputError(f"{name} must have one value for each of the {size} rows, but its shape is {array.shape}")
    if array.dtype.kind == "O" or np.ma.is_masked(values):
        gaps = np.ma.getmaskarray(values).ravel() if np.ma.is_masked(values) else list(map(is_gap, array.ravel()))
        return np.where(gaps, np.nan if array.dtype.kind in "iuf" else np.array(None), array.ravel())
    return array.reshape(size)


def gaps_in(values: np.ndarray) -> np.ndarray:
    """Mark the gaps in what `one_per_row` has returned."""
    return np.equal(values, np.array(None)) if values.dtype == object else values != values


def is_gap(value: Any) -> bool:
    """Say whether this is None, NaN, NaT, or pandas' NA, which has no truth value and cannot be compared."""
    if value is None or type(value).__name__ in ("NAType", "MaskedConstant"):
        return True
    return not isinstance(value, np.ndarray) and bool(value != value)


def plain_value(value: Any) -> Any:
    """Return a NumPy scalar as Python's own, a span of pandas as it is read in a column, and any gap as None."""
    if isinstance(value, np.generic):  # times in nanoseconds would otherwise become whole numbers
        value = (value.astype(f"{value.dtype.kind}8[us]") if value.dtype.kind in "Mm" else value).item()
    elif type(value).__name__ in ("Interval", "Period") and type(value).__module__.startswith("pandas"):
        value = value.to_timestamp() if hasattr(value, "to_timestamp") else str(value)
    return None if is_gap(value) else value


def require_same_order(given: Mapping[str, Any]) -> None:
    """Refuse pandas objects that have the same index labels in different orders, which could be matched either way."""
    indexed = [(name, value.index) for name, value in given.items() if hasattr(type(value), "iat")]
    for name, own in indexed[1:]:
        leader, index = indexed[0]
        if len(own) == len(index) and not own.equals(index) and set(own) == set(index):
            raise InputError(
                f"{name} has the index labels of {leader} in another order: to match rows by label pass "
                f"{name}.loc[{leader}.index], and to match them by position pass {name}.to_numpy()"
            )


def refuse_rows(bad: np.ndarray, values: np.ndarray, rule: str, first: int = 0) -> None:
    if bad.any():
        row = int(bad.argmax())
        raise InputError(f"{rule}, but row {first + row} has {values[row]}")


def _dense_rows(matrix: np.ndarray, dtype: type) -> Dense:
    if matrix.flags.c_contiguous and matrix.dtype == dtype:
        return Dense(frozen(matrix))
    copy: np.ndarray = np.empty(matrix.shape, dtype)
    band = max(_FEWEST_BAND_ROWS, _BAND_VALUES // max(1, matrix.shape[1]))

    def fill(start: int) -> None:
        for first in range(start, min(start + _TASK_BANDS * band, len(copy)), band):
            copy[first : first + band] = matrix[first : first + band]

    list(in_parallel(fill, range(0, len(copy), _TASK_BANDS * band)))
    return Dense(frozen(copy))


def _sparse_rows(matrix: Any, dtype: type) -> Sparse:
    if matrix.format != "csr":
        _check_indices(matrix)
        matrix = matrix.tocsr()
    size, width = matrix.shape
    starts, stored = matrix.indptr, min(len(matrix.data), len(matrix.indices))
    if len(starts) != size + 1 or starts[0] != 0 or starts[-1] > stored or (starts[1:] < starts[:-1]).any():
        raise InputError("X has a row pointer (indptr) out of range or out of order")
    columns = frozen(matrix.indices).view(f"u{matrix.indices.itemsize}")  # negative indices become huge
    rows = Sparse(frozen(matrix.data, dtype), columns, frozen(starts, uint64), int(width))
    check, block = partial(_has_repeats, width), Block(rows, frozen(np.zeros(size)))
    if check(block) if stored < _THREADED_VALUES else MemorySource(block).reduce(check):
        matrix = matrix.astype(dtype, copy=True)
        matrix.has_canonical_format = matrix.has_sorted_indices = False
        matrix.sum_duplicates()
        return _sparse_rows(matrix, dtype)
    return rows


def _check_indices(matrix: Any) -> None:
    """SciPy's products and conversions trust their indices as much as our kernels do."""
    try:
        if hasattr(matrix, "check_format"):
            matrix.check_format(full_check=True)
        elif matrix.format == "coo":
            type(matrix)((matrix.data, matrix.coords), matrix.shape)
    except ValueError as error:
        raise InputError(f"X has sparse indices out of range: {error}") from None


def _has_repeats(width: int, block: Block) -> bool:
    """Say whether a row may store some column twice. Indices out of range are refused."""
    assert isinstance(block.rows, Sparse)
    largest, unordered = _survey_indices(block.rows)
    if block.rows.stored and largest >= width:
        raise InputError(f"X has a sparse column index out of range for its {width} columns")
    is_vast = width > _COLUMNS_AN_ENTRY * block.rows.stored
    return bool(unordered and (is_vast or _repeats_a_column(block.rows, np.zeros(width, np.int64))))


@kernel
def _survey_indices(rows: Sparse) -> tuple[int, int]:
    """Find the largest index, and count the indices that fail to rise within a row, in loops that vectorise."""
    first, last = rows.starts[0], rows.starts[-1]
    columns = rows.columns[first:last]
    if not len(columns):
        return uint64(0), 0  # type: ignore[return-value]
    largest, falls = columns[0], 0
    for k in range(len(columns) - 1):
        largest = max(largest, columns[k + 1])
        falls += columns[k + 1] <= columns[k]
    for i in range(1, len(rows.starts) - 1):
        start = rows.starts[i]
        if rows.starts[i - 1] < start < last:
            falls -= rows.columns[start] <= rows.columns[start - uint64(1)]
    return uint64(largest), falls  # type: ignore[return-value]


@kernel
def _repeats_a_column(rows: Sparse, last_row: np.ndarray) -> bool:
    repeats = False
    for i in range(len(rows.starts) - 1):
        for k in range(rows.starts[i], rows.starts[i + 1]):
            repeats |= last_row[rows.columns[k]] == i + 1
            last_row[rows.columns[k]] = i + 1
    return repeats


@kernel
def _first_not_finite(rows: Rows, size: int) -> tuple[int, int]:
    for i in range(size):
        start, stop = span(rows, i)
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            if not abs(x) < np.inf:
                return i, np.int64(j)  # type: ignore[return-value]
    return -1, -1
