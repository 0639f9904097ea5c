"""How the curvature of folded rows changes with the margins of their levels.

Where events are rare, a level's summed loss is an exponential of its margin, and that margin moves by whole units as
its first events come. A parabola has too little slope on both sides of where it was taken, so it would leave every
level too high. The Hessian itself says what is needed to restore the exponential. Its Cholesky factor, with the flags
first, splits it into one square for each level, of the move in that level's mean margin. For one category that is
exact. For any columns, the sum stays convex when each square gives way to an exponential of the same curvature.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from polyak.engine.loss import Loss

_FLAG_ROOM = 4 / 3  # the factor by which a column's mean entry may differ from its unit, if it is to count as a flag
_JITTER = 1e-10  # lets a Hessian with a unit diagonal be factorised though its columns are dependent
_LEAST_PIVOT = 1e-6  # the share of a column's curvature that the earlier ones must leave, or the rest is rounding
_LEAST_SKEW = 0.01  # with less, a parabola is as good, and the exponential would lose digits


class LevelCurves(NamedTuple):
    """Their loss is Σ mass·exp(rate·move), but for a straight line."""

    rates: np.ndarray  # [level, flattened parameter]
    masses: np.ndarray


def has_levels(loss: Loss) -> bool:
    """Whether a row's curvature is the variance that its margin implies, which vanishes where events are rare."""
    return loss.can_separate and loss.unit_dispersion


def find_levels(
    loss: Loss, theta: np.ndarray, offset: float, hessian: np.ndarray, free: np.ndarray, units: np.ndarray
) -> LevelCurves | None:
    """Split up a Hessian[output, parameter, output, parameter] at theta, if any of its columns is a flag."""
    own = np.einsum("kpkq->kpq", hessian)
    sums, squares = own[:, 0], np.einsum("kpp->kp", own)
    entries = np.sign(sums) * np.sqrt(np.r_[1.0, units])
    is_flag = free & (entries * sums < _FLAG_ROOM * squares) & (squares < _FLAG_ROOM * entries * sums)
    if not is_flag[:, 1:].any():
        return None
    # Rare levels go first, as they move most. The intercept comes last, and is left the reference level's rows.
    chosen = np.flatnonzero(is_flag)
    chosen = chosen[np.argsort(np.abs(sums[is_flag] / entries[is_flag]), kind="stable")]
    outputs, columns = np.unravel_index(chosen, free.shape)
    rows, sizes = hessian.reshape(free.size, -1)[chosen], np.sqrt(squares[outputs, columns])
    root, failed = lapack.dpotrf(rows[:, chosen] / sizes / sizes[:, None] + _JITTER * np.eye(len(chosen)), lower=True)
    if failed:
        return None
    factor = lapack.dtrtrs(root, rows / sizes[:, None], lower=True)[0]
    left = root.diagonal() ** 2
    margins = own[outputs, columns] @ theta.T / sums[outputs, columns, None] + offset
    # How fast the log of a row's curvature rises with its margin.
    skews = 1.0 if loss.log_link else 1 - 2 * loss.mean(margins)[np.arange(len(chosen)), outputs]
    # A flag that has a share q of the rows that the earlier ones leave is a contrast, whose skew is 1 − 2q.
    skews = skews * np.where(columns, np.maximum(2 * left - 1, 0), 1)
    bends = (np.abs(skews) > _LEAST_SKEW) & (left > _LEAST_PIVOT)
    scales = (skews * entries[outputs, columns] / (root.diagonal() * sizes))[bends]
    return LevelCurves(factor[bends] * scales[:, None], scales**-2)
