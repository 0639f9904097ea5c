"""The running steps of `StagedNewton`: one preconditioned, line-searched step for each tile of a few rows."""

from typing import Any

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, outputs, tile_terms
from polyak.engine.sweep import damped_curvature

LONGEST_TILE = 64

# Layers of vectors[layer, output, parameter]. A tile that is not yet full moves THETA but not SETTLED, and is stepped
# through again when more rows come. That is why the size of a chunk never matters.
THETA, SETTLED, DIAGONAL, FREE, GRADIENT, RAISED, SCALE, STEP = VECTORS = range(8)
TARGET, ROW_WEIGHT, OFFSET, LEVERAGE = NOTES = range(4)  # layers of notes[layer, row]
BEFORE, CHANGE = CURVATURE + 1, CURVATURE + 2  # spare layers of the tile: margins, and what a whole step adds to them


@kernel
def step_tiles(
    loss: Any,
    held: np.ndarray,
    notes: np.ndarray,
    first: int,
    stop: int,
    length: int,
    l2: float,
    vectors: np.ndarray,
    coupling: np.ndarray,
    tile: np.ndarray,
    totals: np.ndarray,
) -> tuple[float, float]:
    """Step through held[first:stop], whose rows are (1, x − shift).

    The preconditioner is D^−½ · coupling · D^−½, where the Hessian's diagonal D is kept up to date and the inverse
    `coupling` of its correlations is from the last stage. Full tiles add their weight and loss to `totals`; those of
    a last, partial tile are returned.
    """
    for start in range(first, stop, length):
        count = min(length, stop - start)
        rows, y, weights = held[start:], notes[TARGET, start:], notes[ROW_WEIGHT, start:]
        for k in range(outputs(loss)):
            for t in range(count):
                tile[BEFORE, k, t] = _dot(rows[t], vectors[SETTLED, k]) + notes[OFFSET, start + t]
                tile[CHANGE, k, t] = 0.0
        weight = 0.0
        for t in range(count):
            weight += weights[t]

        # Round 0 measures the loss and finds the step. Later rounds halve it until the tile's objective falls.
        share = before = inertia = drag = 0.0
        for attempt in range(40):
            for k in range(outputs(loss)):
                for t in range(count):
                    tile[MARGIN, k, t] = tile[BEFORE, k, t] + share * tile[CHANGE, k, t]
            tile_terms(loss, y, count, tile)
            value = _dot(weights[:count], tile[VALUE, 0])
            if attempt and value + share * (drag + share * inertia / 2) <= before:
                break
            if attempt:
                share = share / 2 if attempt < 39 else 0.0
                continue
            before = value
            _gather(rows, weights, count, l2 * weight, vectors, tile, notes[LEVERAGE, start:])
            inertia, drag = _precondition(l2 * weight, vectors, coupling)
            bend = 0.0
            for k in range(outputs(loss)):
                for t in range(count):
                    tile[CHANGE, k, t] = _dot(rows[t], vectors[STEP, k])
                    bend += weights[t] * tile[CURVATURE, k, t] * tile[CHANGE, k, t] ** 2
            share = inertia / (inertia + bend) if inertia > 0 else 0.0
            if not share > 0:  # nothing to learn, or a loss that overflows: the end of the stage sees to those rows
                share = 0.0
                break

        for k in range(outputs(loss)):
            for j in range(vectors.shape[2]):
                vectors[THETA, k, j] = vectors[SETTLED, k, j] + (share * vectors[STEP, k, j] if share else 0.0)
                if count == length and share:
                    vectors[SETTLED, k, j], vectors[DIAGONAL, k, j] = vectors[THETA, k, j], vectors[RAISED, k, j]
        if count < length:
            return weight, before
        totals[0] += weight
        totals[1] += before
    return 0.0, 0.0


@inline
def _dot(a: np.ndarray, b: np.ndarray) -> float:
    total = 0.0
    for j in range(len(a)):
        total += a[j] * b[j]
    return total


@inline
def _gather(
    rows: np.ndarray,
    weights: np.ndarray,
    count: int,
    ridge: float,
    vectors: np.ndarray,
    tile: np.ndarray,
    leverage: np.ndarray,
) -> None:
    """The tile's GRADIENT, the diagonal RAISED by its curvature, and each row's leverage.

    That is the length of the row's shares of the diagonal, which singles out a rare level better than their sum.
    """
    for k in range(vectors.shape[1]):
        gradient, raised, inverse = vectors[GRADIENT, k], vectors[RAISED, k], vectors[SCALE, k]
        for j in range(len(gradient)):
            penalty = ridge if j else 0.0
            gradient[j], raised[j] = penalty * vectors[SETTLED, k, j], penalty + vectors[DIAGONAL, k, j]
            inverse[j] = vectors[FREE, k, j] / (raised[j] + 1e-100)
        for t in range(count):
            row, slope, size = rows[t], tile[SLOPE, k, t], 0.0
            pull, bend = (
                weights[t] * slope,
                weights[t] * damped_curvature(tile[VALUE, 0, t], slope, tile[CURVATURE, k, t], 1.0),
            )
            for j in range(len(gradient)):
                square = row[j] * row[j]
                gradient[j] += pull * row[j]
                raised[j] += bend * square
                size += (square * inverse[j]) ** 2
            leverage[t] = bend * np.sqrt(size) + (leverage[t] if k else 0.0)


@inline
def _precondition(ridge: float, vectors: np.ndarray, coupling: np.ndarray) -> tuple[float, float]:
    """Fill in the STEP. Returns its squared length in the metric of past rows, and the ridge's slope along it."""
    count, size = vectors.shape[1], vectors.shape[2]
    for k in range(count):
        for j in range(size):
            raised = vectors[RAISED, k, j]
            vectors[SCALE, k, j] = vectors[FREE, k, j] / np.sqrt(raised) if raised > 0 else 0.0
            vectors[GRADIENT, k, j] *= vectors[SCALE, k, j]
    inertia = drag = 0.0
    for k in range(count):
        for j in range(size):
            mixed = 0.0
            for other in range(count):
                mixed += _dot(coupling[k, j, other], vectors[GRADIENT, other])
            vectors[STEP, k, j] = -mixed * vectors[SCALE, k, j]
            inertia += mixed * vectors[GRADIENT, k, j]
            drag += (ridge if j else 0.0) * vectors[SETTLED, k, j] * vectors[STEP, k, j]
    return inertia, drag
