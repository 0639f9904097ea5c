"""A floor under the sandwich for small groups, where the residuals are so skewed that a few rows hold the noise.

A group that happens to lack such a row has both a low mean and a low scatter, so it passes for a sure effect. Residuals
of skewness γ behave like counts with one event in γ² rows, and a group with few of those borrows the pooled variance.
Groups are found in the Hessian: a column is a flag if its square sums to the same as it does.
"""

import numpy as np

from polyak.inference.leverage import FEW_EVENTS
from polyak.inference.sums import Skew
from polyak.objective.centring import Centring

_MILD_SKEW = 2  # squared. The floor begins there, and is whole from twice that, which is an exponential's.
_FLOOR = 0.5  # of the pooled variance; lucky groups keep a larger one, so with more a joint test would never reject
_SAME_SUMS = 1e-5  # the relative rounding of float32 products


def flag_groups(hessian: np.ndarray, centring: Centring) -> np.ndarray:
    """Return, as [parameter, group], the combinations of centred columns that mark the lesser side of each flag."""
    centre, total = centring.centre, hessian[0, 0]
    sums = hessian[0, 1:] + centre * total
    squares = hessian.diagonal()[1:] + centre * (hessian[0, 1:] + sums)
    is_flag = (np.abs(squares - sums) <= _SAME_SUMS * sums) & (sums > 0) & (sums < (1 - _SAME_SUMS) * total)
    columns = np.flatnonzero(is_flag)
    signs = np.where(sums[columns] > total / 2, -1.0, 1.0)
    groups = np.zeros((len(hessian), len(columns)))
    groups[columns + 1, np.arange(len(columns))], groups[0] = signs, signs * centre[columns] + (signs < 0)
    return groups


def is_skewed(skew: Skew) -> bool:
    return skew.rows_an_event > _MILD_SKEW


def shortfall(
    skew: Skew, groups: np.ndarray, plain: np.ndarray, hessian: np.ndarray, meat: np.ndarray, is_precise: bool
) -> np.ndarray:
    """Return what to add to the meat: for each group that falls short, as if one more row lay at its mean.

    Levels may have been partialled out of the Hessian and the meat, and `plain` is the Hessian's first row before that.
    `is_precise` says that weights are precisions.
    """
    sizes = np.array([own if np.ndim(own) else plain for own in (skew.rows, plain, skew.expected)])
    rows, curvatures, expected = np.maximum(sizes @ groups / sizes[:, :1], np.finfo(float).eps)
    events = rows * skew.observations / skew.rows_an_event
    heights = min(skew.rows_an_event / _MILD_SKEW - 1, 1) * np.clip(FEW_EVENTS / events - 1, 0, 1)
    # Counts are less overdispersed where they are small, which a low curvature for each row shows.
    dispersions = skew.squares / plain[0] * np.sqrt(np.minimum(curvatures / rows, 1))
    dispersions *= 1 if is_precise else expected / curvatures
    means = hessian @ groups
    left = np.vecdot(groups.T, means.T)
    wanted = _FLOOR * heights * dispersions * left - np.vecdot(groups.T, groups.T @ meat)
    short = np.flatnonzero((wanted > 0) & (left > _SAME_SUMS * curvatures * plain[0]))
    short = short[np.argsort(rows[short], kind="stable")]
    means, wanted = means[:, short] / left[short], wanted[short]
    for k, overlaps in enumerate(means.T @ groups[:, short]):  # what one group gains counts for those that hold it
        wanted[k + 1 :] -= max(wanted[k], 0) * overlaps[k + 1 :] ** 2
    return np.asarray((means * np.maximum(wanted, 0)) @ means.T)
