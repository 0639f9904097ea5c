"""Gram matrices for several outputs. Where the rows are narrow or sparse, one reading of them serves many outputs."""

from collections.abc import Iterator

import numpy as np

from polyak.engine.classes import class_grams
from polyak.engine.rows import frozen
from polyak.objective.rows import DesignRows

_PIECE_VALUES = 65_000  # margins of a piece of the rows, whose terms then stay in the second-level cache
_FEWEST_ROWS = 512  # in a product, or adding it to the sum would take longer than the product itself
_NARROW = 32  # columns, up to which a row's products with itself cost less than reading it again for each output
# From the first to the second number of Gram matrices are summed side by side, for rows that are sparse enough, and
# narrow enough to keep the sums near the cache.
_FEWEST_LINES, _MOST_LINES, _DENSEST, _WIDEST = 12, 32, 0.4, 256


def is_narrow(rows: DesignRows) -> bool:
    return rows.block.rows.shape[1] < _NARROW


def cached_pieces(rows: DesignRows, outputs: int) -> list[DesignRows]:
    return rows.split(1 + rows.size * outputs // _PIECE_VALUES)


def output_grams(rows: DesignRows, factors: np.ndarray) -> np.ndarray:
    """Σ factor·uuᵀ for each line of factors[output, row], as [output, 1 + column, 1 + column]."""
    if not is_narrow(rows):
        return np.concatenate([_wide_grams(rows, own) for own in _batches(factors)])
    size = rows.block.rows.shape[1] + 1
    first, second = np.triu_indices(size)
    grams = np.zeros((len(factors), size, size))
    for own, u in _dense_pieces(rows, len(first)):
        grams[:, first, second] += factors[:, own] @ (u[first] * u[second]).T
    grams[:, second, first] = grams[:, first, second]
    return grams


def kronecker_gram(rows: DesignRows, vectors: np.ndarray, factors: np.ndarray, single: bool = False) -> np.ndarray:
    """Σ factor·(v ⊗ u)(v ⊗ u)ᵀ for v = vectors[output, row]."""
    count, size = len(vectors), rows.block.rows.shape[1] + 1
    matrix = np.zeros((count * size, count * size))
    if is_narrow(rows):
        for combine, kept in ((np.subtract, factors < 0), (np.add, ~(factors <= 0))):
            scaled = vectors[:, kept] * np.sqrt(np.abs(factors[kept]))
            for own, u in _dense_pieces(rows.take(kept), len(matrix), len(matrix)):
                lines = (scaled[:, None, own] * u).reshape(len(matrix), -1)
                combine(matrix, lines @ lines.T, out=matrix)
        return matrix
    blocks = matrix.reshape(count, size, count, size)
    for a, b in zip(*map(_batches, np.triu_indices(count)), strict=True):
        blocks[a, :, b] = blocks[b, :, a] = _wide_grams(rows, factors * vectors[a] * vectors[b], single)
    return matrix


def _wide_grams(rows: DesignRows, factors: np.ndarray, single: bool = False) -> np.ndarray:
    count, width = rows.block.rows.shape
    if len(factors) >= _FEWEST_LINES and width <= _WIDEST and rows.block.rows.stored < _DENSEST * count * width:
        return class_grams(rows.block.rows, rows.picks, frozen(factors), rows.centring.centre)
    return np.array([rows.gram(own, single) for own in factors])


def _batches(lines: np.ndarray) -> list[np.ndarray]:
    return np.array_split(lines, -(-len(lines) // _MOST_LINES))


def _dense_pieces(rows: DesignRows, values_a_row: int, fewest: int = 0) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield some of the rows at a time, as their positions and as u[1 + column, row]."""
    step = max(_PIECE_VALUES // values_a_row, _FEWEST_ROWS, fewest)
    for start in range(0, rows.size, step):
        yield (own := slice(start, start + step)), np.ascontiguousarray(rows.take(own).dense().T)
