"""The compiled loop of half_life="auto": prediction with expert advice.

An expert is a fixed blend of the solvers' margins, plus a level of its own that follows the latest residuals. Its
regret is how far its log-likelihood has fallen behind the best one's. Regrets are capped, so any expert can come back
soon after the stream changes, and no time scale has to be chosen for the comparison.
"""

from typing import Any, NamedTuple

import numpy as np

from polyak.engine.jit import inline, kernel
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, VALUE, outputs, tile_terms
from polyak.engine.machine import exp
from polyak.engine.sweep import damped_curvature
from polyak.solvers.stream.solver import LOSS, WEIGHT

REGRET, SHARE, LEVELS = range(3)  # rows of standing[row, expert]; there is a level for each output
COUNT, MEAN_LOSS, MEAN_SQUARE, MEAN_CURVATURE = range(4)  # of the latest rows, summed over outputs
_TEMPER = 0.6  # log-likelihoods count for this much, since no expert is the truth
_CAP = 5.0  # on a regret: lower ones would follow noise, and higher ones be late
_HEAD_START = 9.0  # of the first expert, which forgets nothing, so that a steady stream follows it alone
_CUT = 4.0  # an expert this far behind has no share
_RECENT = 1000  # rows that measure the noise


class Panel(NamedTuple):
    blends: np.ndarray  # [solver, expert]
    gains: np.ndarray  # the share of each row's Newton step that an expert's level takes
    damping: float  # how far the loss's slopes may stand in for its curvature


@kernel
def weigh_experts(
    loss: Any,
    y: np.ndarray,
    weights: np.ndarray,
    forecasts: np.ndarray,
    panel: Panel,
    standing: np.ndarray,
    recent: np.ndarray,
    tile: np.ndarray,
    totals: np.ndarray,
) -> None:
    """Score forecasts[solver, row, output], and add the loss of the experts' mixture to `totals`.

    The tile has a place for each expert, and a last one for the mixture. Its last layer holds the target.
    """
    count, classes, targets = len(panel.gains), outputs(loss), tile[-1, 0]
    for i in range(len(y)):
        weight = weights[i] if len(weights) else 1.0
        for k in range(classes):
            z, mixed = tile[MARGIN, k], 0.0
            for e in range(count):
                z[e] = standing[LEVELS + k, e]
            for s in range(len(forecasts)):
                for e in range(count):
                    z[e] += panel.blends[s, e] * forecasts[s, i, k]
            for e in range(count):
                mixed += standing[SHARE, e] * z[e]
            z[count] = mixed
        for e in range(count + 1):
            targets[e] = y[i]
        tile_terms(loss, targets, count + 1, tile)
        totals[WEIGHT] += weight
        totals[LOSS] += weight * tile[VALUE, 0, count]

        curvature = _update_recent(tile, classes, weight, panel.damping, recent)
        for k in range(classes):
            for e in range(count):
                slope, gain = tile[SLOPE, k, e], weight * panel.gains[e]
                own = damped_curvature(tile[VALUE, 0, e], slope, tile[CURVATURE, k, e], 1.0)
                step = gain * slope / (curvature / classes + gain * own)
                standing[LEVELS + k, e] -= step if abs(step) < np.inf else 0.0
        if 0 < recent[MEAN_SQUARE] < np.inf:
            _update_shares(tile[VALUE, 0], _TEMPER * weight * curvature / recent[MEAN_SQUARE], standing)


@inline
def _update_recent(tile: np.ndarray, classes: int, weight: float, damping: float, recent: np.ndarray) -> float:
    """Take in the mixture's row, and return the mean weighted curvature, which the slopes supply under a kink."""
    square = curvature = 0.0
    for k in range(classes):
        square += (weight * tile[SLOPE, k, -1]) ** 2
        curvature += weight * tile[CURVATURE, k, -1]
    if square + curvature < np.inf:
        recent[COUNT] = min(recent[COUNT] + 1, _RECENT)
        recent[MEAN_LOSS] += (weight * tile[VALUE, 0, -1] - recent[MEAN_LOSS]) / recent[COUNT]
        recent[MEAN_SQUARE] += (square - recent[MEAN_SQUARE]) / recent[COUNT]
        recent[MEAN_CURVATURE] += (curvature - recent[MEAN_CURVATURE]) / recent[COUNT]
    return max(recent[MEAN_CURVATURE], damping * recent[MEAN_SQUARE] / (2 * recent[MEAN_LOSS] + 1e-300))


@inline
def _update_shares(losses: np.ndarray, scale: float, standing: np.ndarray) -> None:
    regrets, shares = standing[REGRET], standing[SHARE]
    least = np.inf
    for e in range(len(regrets)):
        regrets[e] += min(scale * losses[e], 1e100)
        least = min(least, regrets[e])
    for e in range(len(regrets)):
        regrets[e] = min(regrets[e] - least, _CAP + _HEAD_START * (e == 0))
    lead, total = min(regrets[0] - _HEAD_START, 0.0), 0.0
    for e in range(len(regrets)):
        shares[e] = max(exp(lead - regrets[e] + _HEAD_START * (e == 0)) - exp(-_CUT), 0.0)
        total += shares[e]
    for e in range(len(regrets)):
        shares[e] /= total
