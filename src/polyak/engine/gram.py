"""Weighted sums over chosen rows: the Gram matrix Σ v·uuᵀ of u = (1, x − shift), or just its border and diagonal.

`shift` applies to stored values only, so it must be zero for any column that some row leaves out. Centring before
multiplying is what keeps a column such as a timestamp from cancelling away.
"""

import numpy as np
from numpy import uint64

from polyak.engine.blocks import BLOCK_ROWS, VECTOR_BYTES, add_block, line_start, padded
from polyak.engine.jit import inline, kernel
from polyak.engine.lanes import LANES, load, spread, total
from polyak.engine.machine import CACHE_LINE, uniform
from polyak.engine.rows import Dense, Rows, dot, entry, fetch, frozen, span, write_centred

_AHEAD = 6  # rows between a prefetch and its use
_BLAS_COLUMNS = 512  # from which BLAS multiplies faster than our own blocks
_TILE_BYTES, _TILE_ROWS = 24_000, 96  # a tile fits the first-level cache, unless it would then be too short


def gram(rows: Rows, picks: np.ndarray, weights: np.ndarray, shift: np.ndarray, single: bool = False) -> np.ndarray:
    """The matrix, for weights that are not negative. `single` allows float32 products, which are twice as fast."""
    size, kind = rows.shape[1] + 1, np.float32 if single else np.float64
    picks, weights, matrix = frozen(picks, np.int64), frozen(weights, np.float64), np.zeros((size, size))
    if not multiplies_densely(rows):
        _add_outer_products(rows, picks, weights, shift if np.count_nonzero(shift) else shift[:0], matrix)
        matrix += matrix.T
        matrix.flat[:: size + 1] /= 2
    elif size < _BLAS_COLUMNS:
        pitch, length = _tile_shape(size, 4 if single else 8)
        tile, sums = np.zeros(pitch * length + CACHE_LINE, kind), np.zeros(pitch * pitch + CACHE_LINE)
        _gram_by_blocks(rows, picks, weights, shift, pitch, length, tile, sums, matrix)
    else:
        expanded: np.ndarray = np.empty((min(2 * size, len(picks)), size), kind)
        with np.errstate(over="ignore", invalid="ignore"):  # callers check the sum
            for start in range(0, len(picks), 2 * size):
                part, own = expanded[: len(picks) - start], slice(start, start + 2 * size)
                expand(rows, picks[own], weights[own], shift, part)
                matrix += part.T @ part
    return matrix


def squared_lengths(rows: Rows, picks: np.ndarray, shift: np.ndarray, thin: np.ndarray) -> np.ndarray:
    """‖u·thin‖² for each of the rows, which are made dense."""
    (size, count), out = thin.shape, np.empty(len(picks))
    pitch, length = _tile_shape(size, 8)
    right = np.zeros((size, padded(count, 8)))
    right[:, :count] = thin
    tile, products = np.zeros(pitch * length + CACHE_LINE), np.empty(BLOCK_ROWS * right.shape[1])
    _lengths_by_blocks(rows, frozen(picks, np.int64), shift, right.ravel(), pitch, tile, products, out)
    return out


def _tile_shape(size: int, itemsize: int) -> tuple[int, int]:
    """The distance between rows, and their number. A round distance would crowd them into part of the cache."""
    pitch = padded(size, itemsize)
    if pitch * itemsize % (4 * CACHE_LINE) == 0:
        pitch += CACHE_LINE // itemsize
    return pitch, max(_TILE_BYTES // (pitch * itemsize), _TILE_ROWS)


@kernel
def _gram_by_blocks(
    rows: Rows,
    picks: np.ndarray,
    weights: np.ndarray,
    shift: np.ndarray,
    pitch: int,
    length: int,
    tile: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> None:
    """Sum the lower triangle in `sums`, a tile of `length` rows at a time. Both have rows `pitch` apart."""
    tile, sums = tile[line_start(tile) :], sums[line_start(sums) :]
    size, lanes = len(out), VECTOR_BYTES // tile.itemsize
    share = 1 + length // max(1, size * size // (2 * BLOCK_ROWS * lanes))  # rows to fetch for each block
    for first in range(0, len(picks), length):
        count = min(length, len(picks) - first)
        for t in range(count):
            tile[t * pitch] = root = np.sqrt(weights[first + t])
            write_centred(rows, picks[first + t], root, shift, tile[t * pitch + 1 :])
        coming, last = first + count, min(first + 2 * count, len(picks))
        for i in range(0, size, BLOCK_ROWS):
            for j in range(0, min(i + BLOCK_ROWS, size), lanes):
                for t in range(coming, min(coming + share, last)):
                    fetch(rows, picks[t])
                coming += share
                add_block(tile[i:], 1, pitch, tile[j:], pitch, count, sums[i * pitch + j :])
    for i in range(size):
        for j in range(i + 1):
            out[i, j] = out[j, i] = sums[i * pitch + j]


@kernel
def _lengths_by_blocks(
    rows: Rows,
    picks: np.ndarray,
    shift: np.ndarray,
    thin: np.ndarray,
    pitch: int,
    tile: np.ndarray,
    products: np.ndarray,
    out: np.ndarray,
) -> None:
    tile, width = tile[line_start(tile) :], len(products) // BLOCK_ROWS
    for first in range(0, len(picks), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(picks) - first)
        for t in range(count):
            if first + t + 2 * BLOCK_ROWS < len(picks):
                fetch(rows, picks[first + t + 2 * BLOCK_ROWS])
            tile[t * pitch] = 1
            write_centred(rows, picks[first + t], 1.0, shift, tile[t * pitch + 1 :])
        for k in range(len(products)):
            products[k] = 0
        for j in range(0, width, VECTOR_BYTES // 8):
            add_block(tile, pitch, 1, thin[j:], width, len(shift) + 1, products[j:])
        for t in range(count):
            squares = spread(0.0)
            for j in range(t * width, (t + 1) * width, LANES):
                squares += load(products, j, LANES) * load(products, j, LANES)
            out[first + t] = total(squares)


def multiplies_densely(rows: Rows) -> bool:
    """BLAS is some 40 times faster per product than a scatter, so it wins unless most values are zero."""
    size, width = rows.shape
    return isinstance(rows, Dense) or rows.stored > size * (4 + width / 6)


@kernel
def expand(rows: Rows, picks: np.ndarray, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    """out[t] = √weights[t] · (1, x − shift) for row picks[t]."""
    for t in range(len(picks)):
        out[t, 0] = root = np.sqrt(weights[t])
        write_centred(rows, _pick(rows, picks, t), root, shift, out[t, 1:])


@kernel
def _add_outer_products(rows: Rows, picks: np.ndarray, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    """Each pair of a row's entries is added once, on either side of the diagonal. An empty shift is zero."""
    for t in range(len(picks)):
        i = _pick(rows, picks, t)
        out[0, 0] += weights[t]
        start, stop = span(rows, i)
        for a in range(start, stop):
            j, x = entry(rows, i, a)
            factor, line = weights[t] * (x - shift[j] if len(shift) else x), out[j + uint64(1)]
            line[0] += factor
            for b in range(a, stop):
                other, value = entry(rows, i, b)
                line[other + uint64(1)] += factor * (value - shift[other] if len(shift) else value)


@kernel
def add_moments(rows: Rows, picks: np.ndarray, weights: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
    """out[0, j] += Σ v·(xⱼ − shiftⱼ) and out[1, j] += Σ v·(xⱼ − shiftⱼ)². An empty shift is zero."""
    sums, squares = out[0], out[1]
    for t in range(len(picks)):
        i, weight = _pick(rows, picks, t), weights[t]
        start, stop = span(rows, i)
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            if len(shift):
                x -= shift[j]
            sums[j] += weight * x
            squares[j] += weight * x * x


@kernel
def add_extents(rows: Rows, size: int, shift: np.ndarray, counts: np.ndarray, largest: np.ndarray) -> None:
    """For each column, count its stored values and find their largest magnitude once shifted."""
    for i in range(size):
        start, stop = span(rows, i)
        for k in range(start, stop):
            j, x = entry(rows, i, k)
            counts[j] += 1
            magnitude = abs(x - shift[j])
            largest[j] = magnitude if magnitude > largest[j] else largest[j]


@kernel
def picked_margins(rows: Rows, picks: np.ndarray, theta: np.ndarray, out: np.ndarray) -> None:
    """out[output, t] = x·w + b for row picks[t]."""
    for t in range(len(picks)):
        i = _pick(rows, picks, t)
        for k in range(len(theta)):
            out[k, t] = theta[k, 0] + dot(rows, i, theta[k, 1:])


@kernel
def draw(chances: np.ndarray, key: int, picks: np.ndarray) -> int:
    """Keep each position with its own chance. Returns how many were written to `picks`."""
    kept = 0
    for i in range(len(chances)):
        picks[kept] = i
        kept += uniform(key + i) < chances[i]
    return kept


@inline
def _pick(rows: Rows, picks: np.ndarray, t: int) -> int:
    if t + _AHEAD < len(picks) and picks[t + _AHEAD] != picks[t] + _AHEAD:
        fetch(rows, picks[t + _AHEAD])
    return picks[t]
