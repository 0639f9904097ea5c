"""The compiled loop of the diagonal form: a Kalman filter that keeps only the diagonal of the covariance.

Each coefficient moves by its own uncertainty. A column's step shrinks with the curvature that it has seen, so frequent
levels settle while rare ones still move, whatever the columns' units.
"""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, outputs, proximal, terms, tile_terms
from polyak.engine.rows import Rows, add, entry, span

MEAN, VARIANCE = range(2)
_SHORT_MOVE = 0.5  # of a margin, within which one Newton step is as good as the exact implicit step
_LEAST_SHARE = 1e-9  # of a variance that one row may leave, so that rounding cannot make it negative


class GrowingPrior(NamedTuple):
    """A prior on each coefficient that tightens with the largest value that its column has shown."""

    extents: np.ndarray  # the largest (x − centre)² of each column; empty if no prior is to change
    variance: float  # of a column's effect on the margin at that value, times √(entries in the row)
    ridge: float  # the precision that a new column has from the penalty
    free: np.ndarray


@kernel
def filter_rows(
    rows: Rows,
    y: np.ndarray,
    weights: np.ndarray,
    offsets: np.ndarray,
    loss: Any,
    centre: np.ndarray,
    beliefs: np.ndarray,
    prior: GrowingPrior,
    sums: np.ndarray,
    tile: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Update beliefs[output, parameter, MEAN or VARIANCE], which are for the rows (1, x − centre).

    Each row is added to `sums` unless that is empty. Its weight, and its loss before it is learnt, go to `totals`.
    """
    spreads = tile[-1]
    for i in range(len(y)):
        weight = weights[i] if len(weights) else 1.0
        start, stop = span(rows, i)
        if len(prior.extents):
            _tighten(rows, i, outputs(loss), centre, beliefs, prior)
        if len(sums):
            add(rows, i, 1.0, sums)
        for k in range(outputs(loss)):
            own = beliefs[k, 1:]
            z, spread = beliefs[k, 0, MEAN] + (offsets[i] if len(offsets) else 0.0), beliefs[k, 0, VARIANCE]
            for position in range(start, stop):
                j, x = _centred(rows, i, position, centre)
                z += x * own[j, MEAN]
                spread += x * x * own[j, VARIANCE]
            tile[MARGIN, k, 0], spreads[k, 0] = z, spread
        tile_terms(loss, y[i:], 1, tile)
        totals[0] += weight
        totals[1] += weight * tile[VALUE, 0, 0] + 0 * tile[MARGIN, 0, 0]  # a margin that is not finite must show

        for k in range(outputs(loss)):
            z, reach = tile[MARGIN, k, 0], weight * spreads[k, 0]
            slope, curvature = tile[SLOPE, k, 0], tile[CURVATURE, k, 0]
            if outputs(loss) > 1 or reach * (curvature + abs(slope)) < _SHORT_MOVE * (curvature > 0):
                slope /= 1 + reach * curvature
            else:
                slope = proximal(loss, y[i], z, reach, z)[0]
                height, first, second = terms(loss, y[i], z - reach * slope)
                curvature = second if second > 0 else first * first / (2 * height + 1e-300) * (height > 0)
            pull, gain = weight * slope, weight * curvature / (1 + reach * curvature)
            own, intercept = beliefs[k, 1:], beliefs[k, 0]
            intercept[MEAN] -= pull * intercept[VARIANCE]
            intercept[VARIANCE] *= max(1 - gain * intercept[VARIANCE], _LEAST_SHARE)
            for position in range(start, stop):
                j, x = _centred(rows, i, position, centre)
                lever = x * own[j, VARIANCE]
                own[j, MEAN] -= pull * lever
                own[j, VARIANCE] *= max(1 - gain * lever * x, _LEAST_SHARE)


@kernel
def mean_margins(rows: Rows, beliefs: np.ndarray, out: np.ndarray) -> None:
    """Fill out[row, output] from the beliefs' means and uncentred rows, at the cost of the rows' entries alone."""
    for i in range(len(out)):
        start, stop = span(rows, i)
        for k in range(len(beliefs)):
            z, own = beliefs[k, 0, MEAN], beliefs[k, 1:]
            for position in range(start, stop):
                j, x = entry(rows, i, position)
                z += x * own[j, MEAN]
            out[i, k] = z


@inline
def _centred(rows: Rows, i: int, position: int, centre: np.ndarray) -> tuple[int, float]:
    j, x = entry(rows, i, position)
    return j, x - (centre[j] if len(centre) else 0.0)


@inline
def _tighten(rows: Rows, i: int, count: int, centre: np.ndarray, beliefs: np.ndarray, prior: GrowingPrior) -> None:
    """Tighten the prior of every column in which the row sets a record."""
    start, stop = span(rows, i)
    strength, extents = np.sqrt(stop - start) / prior.variance, prior.extents
    for position in range(start, stop):
        j, x = _centred(rows, i, position, centre)
        if x * x > extents[j]:
            added, extents[j] = strength * (x * x - extents[j]), x * x
            for k in range(count):
                belief = beliefs[k, 1:][j]
                if belief[VARIANCE]:
                    shrink = 1 / (1 + added * belief[VARIANCE])
                    belief[MEAN] *= shrink
                    belief[VARIANCE] *= shrink
                elif prior.free[k, 1:][j]:
                    belief[VARIANCE] = 1 / (added + prior.ridge)
