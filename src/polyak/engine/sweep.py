"""The pass that deterministic solvers spend their time in: loss and gradient of a block, in one read of it.

Parameters are a matrix theta[output, 1 + column], with each output's intercept first.
"""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, excess, outputs, safe_curvature, tile_terms
from polyak.engine.rows import Rows, accumulate, distances, frozen, products

_TILE_VALUES = 2200  # a tile is read twice, so it should stay in the first-level cache


class Survey(NamedTuple):
    """What a sweep also records about each row, for choosing the rows that estimate the Hessian."""

    shift: np.ndarray  # subtracted from stored values
    precision: np.ndarray  # per column, 1 / the Hessian's diagonal; empty to skip the sizes
    curvatures: np.ndarray  # out: [output, row], weighted
    sizes: np.ndarray  # out: Σⱼ precisionⱼ(xⱼ − shiftⱼ)² + (probe·(1, x))²: two cheap stand-ins for leverage
    caution: float  # see `_steadied`
    probe: np.ndarray = frozen(np.empty(0))


def new_tile(output_count: int, rows: Rows) -> np.ndarray:
    """Scratch space for a kernel that works on several rows at a time."""
    per_row = max(1, rows.stored // max(1, rows.shape[0]))
    length = min(max(_TILE_VALUES // per_row // 16 * 16, 8 if output_count == 1 else 16), 128)
    return np.empty((4, output_count, length))


@kernel
def sweep(
    rows: Rows,
    y: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    loss: Any,
    theta: np.ndarray,
    tile: np.ndarray,
    gradient: np.ndarray,
    survey: Survey,
) -> tuple[float, float, float]:
    """Add the block's weighted gradient to `gradient`, unless that is empty. Returns the sums of loss and `excess`."""
    total = above = raised = 0.0
    for first in range(0, len(y), tile.shape[2]):
        count = min(tile.shape[2], len(y) - first)
        tile_margins(rows, offsets, theta, outputs(loss), first, count, tile)
        targets = y[first:]
        tile_terms(loss, targets, count, tile)
        if survey.curvatures.size:
            _record(rows, y, weights, loss, survey, first, count, tile)

        heights, z, scale = tile[VALUE, 0], tile[MARGIN, 0], weights[first:]
        for t in range(count):
            weight = scale[t] if len(weights) else 1.0
            rounding, room = excess(loss, targets[t], z[t])
            total += weight * heights[t] + 0 * z[t]  # a margin that is not finite must spoil the sum
            above += weight * rounding
            raised += weight * room

        for k in range(len(gradient)):
            slopes, slope_sum = tile[SLOPE, k], 0.0
            for t in range(count):
                if len(weights):
                    slopes[t] *= scale[t]
                slope_sum += slopes[t]
            gradient[k, 0] += slope_sum
            accumulate(rows, first, count, slopes, gradient[k, 1:])
    return total, above, raised


@inline
def tile_margins(
    rows: Rows, offsets: np.ndarray, theta: np.ndarray, output_count: int, first: int, count: int, tile: np.ndarray
) -> None:
    shifts = offsets[first:]
    for k in range(output_count):
        z, intercept = tile[MARGIN, k], theta[k, 0]
        products(rows, first, count, theta[k, 1:], z)
        for t in range(count):
            z[t] += intercept + (shifts[t] if len(offsets) else 0.0)


@inline
def cautious(height: float, slope: float, curvature: float, caution: float) -> float:
    return max(curvature, caution * slope * slope / (2 * height + 1e-300) if height > 0 else 0.0)


@inline
def _steadied(loss: Any, y: float, tile: np.ndarray, k: int, t: int, caution: float) -> float:
    """A row's curvature, but at least `caution` times its safe one."""
    safe = safe_curvature(loss, y, tile[MARGIN, k, t], tile[VALUE, 0, t], tile[SLOPE, k, t])
    return max(tile[CURVATURE, k, t], caution * safe)


@inline
def _record(
    rows: Rows, y: np.ndarray, weights: np.ndarray, loss: Any, survey: Survey, first: int, count: int, tile: np.ndarray
) -> None:
    targets, scale = y[first:], weights[first:]
    for k in range(outputs(loss)):
        out = survey.curvatures[k, first:]
        for t in range(count):
            out[t] = (scale[t] if len(weights) else 1.0) * _steadied(loss, targets[t], tile, k, t, survey.caution)
    if len(survey.precision):
        sizes, along = survey.sizes[first:], tile[CURVATURE, 0]
        distances(rows, first, count, survey.shift, survey.precision, sizes)
        products(rows, first, count, survey.probe[1:], along)
        for t in range(count):
            sizes[t] += (along[t] + survey.probe[0]) ** 2


@kernel
def margins(rows: Rows, offsets: np.ndarray, theta: np.ndarray, tile: np.ndarray, out: np.ndarray) -> None:
    """out[row, output] = x·w + b + offset."""
    for first in range(0, len(out), tile.shape[2]):
        count = min(tile.shape[2], len(out) - first)
        tile_margins(rows, offsets, theta, len(theta), first, count, tile)
        for k in range(len(theta)):
            for t in range(count):
                out[first + t, k] = tile[MARGIN, k, t]


@kernel
def fill_terms(loss: Any, y: np.ndarray, caution: float, tile: np.ndarray) -> None:
    """Complete one tile that holds the margins of all these targets."""
    tile_terms(loss, y, len(y), tile)
    if caution:
        for k in range(outputs(loss)):
            for t in range(len(y)):
                tile[CURVATURE, k, t] = _steadied(loss, y[t], tile, k, t, caution)
