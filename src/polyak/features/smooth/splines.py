"""B-splines on knots at a column's quantiles, and the priors that keep their coefficients smooth.

The priors are on differences between neighbouring coefficients (Eilers and Marx 1996). With knots at quantiles they
measure roughness along the column's ranks, so a curve bends where the rows are, and skew and outliers do no harm.
"""

from collections.abc import Sequence

import numpy as np

from polyak.engine.jit import kernel
from polyak.engine.rows import frozen

_SLOPE = 1e-2  # first differences' share of a curve's prior, which leaves a line in the ranks freer than any bend
_LINE = 1e-3  # the share of its roughness that a line in the column's own units keeps, so that it is the last to go
_LEVEL = 1.0  # in a surface, the precision of an axis's mean level, over that of a step across the whole axis


def evaluate(knots: Sequence[float], degree: int, x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The first spline that is not zero at each x, and the values of it and the next `degree`, as [spline, row].

    Beyond the outer knots the splines stay as they are there, and at a gap they are all zero.
    """
    first, values = np.empty(len(x), np.int32), np.empty((degree + 1, len(x)))
    _evaluate(frozen([knots[0], *knots, knots[-1]], np.float64), frozen(x, np.float64), first, values)
    return first, values


def curve_precision(knots: Sequence[float]) -> np.ndarray:
    """The prior of a quadratic spline, which says nothing of its level."""
    identity = np.eye(len(knots) + 1)
    bends, steps = np.diff(identity, 2, axis=0), np.diff(identity, axis=0)
    rough = bends.T @ bends + _SLOPE * steps.T @ steps
    line = (
        np.r_[knots[0], np.array(knots[:-1]) + np.diff(knots) / 2, knots[-1]] - knots[len(knots) // 2]
    )  # Greville's points
    line /= np.abs(line).max()
    along = rough @ line
    return rough - (1 - _LINE) * np.outer(along, along) / (along @ line)


def axis_precision(knots: Sequence[float]) -> np.ndarray:
    """The prior along one axis of a surface: a random walk, whose level is held too."""
    steps = np.diff(np.eye(len(knots)), axis=0)
    return steps.T @ steps + _LEVEL / len(knots) ** 3


@kernel
def _evaluate(knots: np.ndarray, x: np.ndarray, first: np.ndarray, values: np.ndarray) -> None:
    """The knots have their ends repeated once. `values` has two rows for linear splines, and three for quadratic."""
    for i in range(len(x)):
        present = x[i] == x[i]
        at, k = min(max(x[i], knots[0]), knots[-1]) if present else knots[0], 0
        for j in range(2, len(knots) - 2):
            k += knots[j] <= at
        before, low, high, after = knots[k], knots[k + 1], knots[k + 2], knots[k + 3]
        rising, first[i] = (at - low) / (high - low), k
        if len(values) == 2:
            values[0, i], values[1, i] = present * (1 - rising), rising
        else:
            left, right = (1 - rising) * (high - at) / (high - before), rising * (at - low) / (after - low)
            values[0, i], values[1, i], values[2, i] = present * left, 1 - left - right, right
