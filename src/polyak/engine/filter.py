"""A one-pass rule for wide data that needs no step size: each coefficient moves by its own uncertainty.

It is a Kalman filter that keeps only the diagonal of the covariance. A column's step shrinks with the curvature it
has seen, so frequent levels settle while rare ones still move, whatever the columns' units.
"""

from typing import Any

import numpy as np

from polyak.engine.jit import kernel
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, outputs, proximal, terms, tile_terms
from polyak.engine.order import look_ahead
from polyak.engine.rows import Rows, entry, span

MEAN, VARIANCE = range(2)


@kernel
def filter_rows(
    rows: Rows,
    y: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    loss: Any,
    order: np.ndarray,
    shift: np.ndarray,
    beliefs: np.ndarray,
    tile: np.ndarray,
) -> float:
    """Update beliefs[output, parameter, MEAN or VARIANCE], which are for the coordinates of (1, x − shift).

    Returns the weighted sum of each row's loss just before it was learnt. `tile` is one row long, with a spare layer.
    """
    total, spreads = 0.0, tile[-1]
    for t in range(len(order)):
        i = look_ahead(rows, order, t, y, weights)
        weight = weights[i] if len(weights) else 1.0
        start, stop = span(rows, i)
        for k in range(outputs(loss)):
            own = beliefs[k, 1:]
            z, spread = beliefs[k, 0, MEAN] + (offsets[i] if len(offsets) else 0.0), beliefs[k, 0, VARIANCE]
            for position in range(start, stop):
                j, x = entry(rows, i, position)
                x -= shift[j] if len(shift) else 0.0
                z += x * own[j, MEAN]
                spread += x * x * own[j, VARIANCE]
            tile[MARGIN, k, 0], spreads[k, 0] = z, spread
        tile_terms(loss, y[i:], 1, tile)
        total += weight * tile[VALUE, 0, 0] + 0 * tile[MARGIN, 0, 0]

        for k in range(outputs(loss)):
            z, reach = tile[MARGIN, k, 0], weight * spreads[k, 0]
            slope, curvature = tile[SLOPE, k, 0], tile[CURVATURE, k, 0]
            if outputs(loss) > 1 or reach * (curvature + abs(slope)) < 0.5 * (curvature > 0):
                slope /= 1 + reach * curvature  # one Newton step is enough for a short move
            else:
                slope = proximal(loss, y[i], z, reach, z)[0]
                height, first, second = terms(loss, y[i], z - reach * slope)
                curvature = second if second > 0 else first * first / (2 * height + 1e-300) * (height > 0)
            pull, gain = weight * slope, weight * curvature / (1 + reach * curvature)
            own, intercept = beliefs[k, 1:], beliefs[k, 0]
            intercept[MEAN] -= pull * intercept[VARIANCE]
            intercept[VARIANCE] *= max(1 - gain * intercept[VARIANCE], 1e-9)
            for position in range(start, stop):
                j, x = entry(rows, i, position)
                x -= shift[j] if len(shift) else 0.0
                lever = x * own[j, VARIANCE]
                own[j, MEAN] -= pull * lever
                own[j, VARIANCE] *= max(1 - gain * lever * x, 1e-9)
    return total
