"""The pass that deterministic solvers spend their time in: loss and gradient of a block, in one read of it.

Parameters are a matrix theta[output, 1 + column], with each output's intercept first.
"""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, excess, outputs, safe_curvature, tile_terms
from polyak.engine.rows import Rows, accumulate_all, all_products, distances, frozen, products

_TILE_VALUES = 2200  # a tile is read twice, so it should stay in the first-level cache
_TILE_MARGINS = 4800  # and the terms of many outputs in the second


class RowCurvatures(NamedTuple):
    """What a sweep also records about each row, for choosing the rows that estimate the Hessian."""

    shift: np.ndarray  # subtracted from stored values
    precision: np.ndarray  # per column, 1 / the Hessian's diagonal; empty to skip the sizes
    curvatures: np.ndarray  # out: [output, row], weighted
    sizes: np.ndarray  # out: Σⱼ precisionⱼ(xⱼ − shiftⱼ)² + (probe·(1, x))²: two cheap stand-ins for leverage
    damping: float  # see `_damped`
    probe: np.ndarray = frozen(np.empty(0))


NO_CURVATURES = RowCurvatures(frozen(np.empty(0)), frozen(np.empty(0)), np.empty((0, 0)), np.empty(0), 0.0)


def new_tile(output_count: int, rows: Rows) -> np.ndarray:
    """Scratch space for a kernel that works on several rows at a time."""
    per_row = max(1, rows.stored // max(1, rows.shape[0]))
    fitting = min(_TILE_VALUES // per_row, _TILE_MARGINS // output_count) // 16 * 16
    length = min(max(fitting, 8 if output_count == 1 else 16), 128)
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
    found: RowCurvatures,
) -> tuple[float, float, float]:
    """Add the block's weighted gradient to `gradient`, unless that is empty. Returns the sums of loss and `excess`."""
    total = above = raised = 0.0
    for first in range(0, len(y), tile.shape[2]):
        count = min(tile.shape[2], len(y) - first)
        tile_margins(rows, offsets, theta, outputs(loss), first, count, tile)
        targets = y[first:]
        tile_terms(loss, targets, count, tile)
        if found.curvatures.size:
            _record(rows, y, weights, loss, found, first, count, tile)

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
        if len(gradient):
            accumulate_all(rows, first, count, tile[SLOPE], gradient)
    return total, above, raised


@inline
def tile_margins(
    rows: Rows, offsets: np.ndarray, theta: np.ndarray, output_count: int, first: int, count: int, tile: np.ndarray
) -> None:
    shifts = offsets[first:]
    all_products(rows, first, count, theta, output_count, tile[MARGIN])
    for k in range(output_count):
        z, intercept = tile[MARGIN, k], theta[k, 0]
        for t in range(count):
            z[t] += intercept + (shifts[t] if len(offsets) else 0.0)


@inline
def damped_curvature(height: float, slope: float, curvature: float, damping: float) -> float:
    return max(curvature, damping * slope * slope / (2 * height + 1e-300) if height > 0 else 0.0)


@inline
def _damped(loss: Any, y: float, tile: np.ndarray, k: int, t: int, damping: float) -> float:
    """A row's curvature, but at least `damping` times its safe one."""
    safe = safe_curvature(loss, y, tile[MARGIN, k, t], tile[VALUE, 0, t], tile[SLOPE, k, t])
    return max(tile[CURVATURE, k, t], damping * safe)


@inline
def _record(
    rows: Rows,
    y: np.ndarray,
    weights: np.ndarray,
    loss: Any,
    found: RowCurvatures,
    first: int,
    count: int,
    tile: np.ndarray,
) -> None:
    targets, scale = y[first:], weights[first:]
    for k in range(outputs(loss)):
        out = found.curvatures[k, first:]
        for t in range(count):
            out[t] = (scale[t] if len(weights) else 1.0) * _damped(loss, targets[t], tile, k, t, found.damping)
    if len(found.precision):
        sizes, along = found.sizes[first:], tile[CURVATURE, 0]
        distances(rows, first, count, found.shift, found.precision, sizes)
        products(rows, first, count, found.probe[1:], along)
        for t in range(count):
            probed = along[t] + found.probe[0]
            sizes[t] += probed * probed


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
def fill_terms(loss: Any, y: np.ndarray, damping: float, tile: np.ndarray) -> None:
    """Complete one tile that holds the margins of all these targets."""
    tile_terms(loss, y, len(y), tile)
    if damping:
        for k in range(outputs(loss)):
            for t in range(len(y)):
                tile[CURVATURE, k, t] = _damped(loss, y[t], tile, k, t, damping)
