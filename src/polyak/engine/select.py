"""Work on a subset of the columns."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from numpy import uint64

from polyak.engine.jit import kernel
from polyak.engine.rows import Dense, Rows, Sparse, entry, frozen, span

_LEFT_OUT = 2**32 - 1


def select_columns(rows: Rows, columns: np.ndarray) -> Rows:
    """A copy with only these columns, in this order."""
    if isinstance(rows, Dense):
        return Dense(frozen(rows.matrix.take(columns, axis=1)))
    size, width = rows.shape
    places = np.full(width, _LEFT_OUT, np.uint32)
    places[columns] = np.arange(len(columns))
    # Pages that are never written cost nothing, so there is no need to count first.
    values, kept, starts = np.empty(rows.stored + 1), np.empty(rows.stored + 1, np.uint32), np.zeros(size + 1, uint64)
    _filter_entries(rows, places, values, kept, starts)
    return Sparse(frozen(values[: starts[-1]]), frozen(kept[: starts[-1]]), frozen(starts), len(columns))


def transposed_gram(rows: Rows, shift: np.ndarray, scale: np.ndarray) -> Iterator[Callable[[], np.ndarray]]:
    """Tasks whose results add up to the rows' inner products, after each column is shifted and scaled."""
    if not isinstance(rows, Dense):
        yield partial(_sparse_products, rows, shift, scale)
        return
    band = max(2048, 2 * len(rows.matrix))
    for start in range(0, len(scale), band):
        yield partial(_dense_products, *(array[..., start : start + band] for array in (rows.matrix, shift, scale)))


def _dense_products(matrix: np.ndarray, shift: np.ndarray, scale: np.ndarray) -> np.ndarray:
    scaled = matrix - shift
    scaled *= scale
    return scaled @ scaled.T


def _sparse_products(rows: Rows, shift: np.ndarray, scale: np.ndarray) -> np.ndarray:
    from scipy.sparse import csr_array

    values, columns, starts, _ = select_columns(rows, np.arange(len(scale)))  # type: ignore[misc]
    scaled = csr_array(
        ((values - shift[columns]) * scale[columns], columns.astype(int), starts.astype(int)), rows.shape
    )
    return (scaled @ scaled.T).toarray()


@kernel
def _filter_entries(rows: Rows, places: np.ndarray, values: np.ndarray, kept: np.ndarray, starts: np.ndarray) -> None:
    filled = uint64(0)
    for i in range(len(starts) - 1):
        start, stop = span(rows, i)
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            values[filled], kept[filled] = x, places[j]
            filled += uint64(places[j] != _LEFT_OUT)  # no branch to mispredict
        starts[i + 1] = filled
