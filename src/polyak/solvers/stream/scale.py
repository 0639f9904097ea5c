"""The scale of a stream's residuals under the quantile and Huber losses, whose curvature is inverse to it."""

import numpy as np

from polyak.engine.loss import Loss
from polyak.engine.losses import Huber, Quantile

LOOSE_CURVATURE = 0.1  # of a row that others have left behind, in slopes over the distance: a fifth of the usual
_LEAST_NOISE = 1e-6  # of the targets' spread, for a fit that is all but exact
_TIED_SHARE = 0.01  # of the rows, above which those with one target are a tie
_MEDIAN_IN_MEANS = 0.5  # a median size is seldom under this share of the mean, unless ties make it so
_LEAST_PULL, _CHANCE_PULL = 0.02, 4  # columns must explain this share of the slopes, plus so many times chance's


def typical_slope(loss: Loss) -> float:
    """Return half the range of the loss's slope, or 0 unless that is bounded and the residuals have a unit."""
    return loss.delta if isinstance(loss, Huber) else 0.5 * isinstance(loss, Quantile)


def spread_of(targets: np.ndarray, has_intercept: bool = True) -> float:
    """Return the median distance from the usual target of those that differ from it, or 0 if none does."""
    sizes = np.abs(targets - np.median(targets) * has_intercept)
    return float(np.median(sizes[sizes > 0])) if sizes.any() else 0.0


def noise_of(residuals: np.ndarray, targets: np.ndarray, spread: float) -> float:
    """Return the residuals' median size, with floors for where ties or an exact fit bring that to nothing.

    Only ties let the mean size count, as outliers would otherwise hide a faint noise.
    """
    sizes = np.abs(residuals)
    median = float(np.median(sizes))
    _, places, counts = np.unique(targets, return_inverse=True, return_counts=True)
    is_tied = counts[places] > max(_TIED_SHARE * len(targets), 1)
    tied = _MEDIAN_IN_MEANS * is_tied[sizes <= median].mean() * np.minimum(sizes, spread).mean()
    return max(median, float(tied), _LEAST_NOISE * spread)


def share_to_prevail(loss: Loss, residual: float) -> float:
    """Return the share of the weight at which rows with such a residual outpull all others, which resist the move."""
    return 0.5 if not isinstance(loss, Quantile) else 1 - loss.level if residual > 0 else loss.level


def move_wanted(columns: np.ndarray, slopes: np.ndarray, residuals: np.ndarray, weights: np.ndarray) -> float:
    """Return the typical residual of the rows that pull a model one way, or 0 if they pull no more than by chance."""
    roots = np.sqrt(weights)
    columns, slopes = columns * roots[:, None], slopes * roots
    columns = columns / np.maximum(np.abs(columns).max(axis=0), 1e-300)
    if not np.isfinite(columns.sum() + slopes.sum()):
        return 0.0
    shared = columns @ np.linalg.lstsq(columns.T @ columns, columns.T @ slopes)[0]
    chance = columns.shape[1] * (weights @ weights) / weights.sum() ** 2
    if shared @ shared <= (_LEAST_PULL + _CHANCE_PULL * chance) * (slopes @ slopes):
        return 0.0
    order = np.argsort(np.abs(residuals))
    pulls = np.cumsum(np.maximum(shared * slopes, 0)[order])
    return float(residuals[order[np.searchsorted(pulls, pulls[-1] / 2)]])
