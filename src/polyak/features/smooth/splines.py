"""B-splines on knots at a column's quantiles, and the priors that keep their coefficients smooth.

The priors are on differences between neighbouring coefficients (Eilers and Marx 1996). With knots at quantiles they
measure roughness along the column's ranks, so a curve bends where the rows are, and skew and outliers do no harm.
"""

from collections.abc import Sequence

import numpy as np

from polyak.features.shapes import Pieces

_SLOPE = 1e-2  # first differences' share of a curve's prior, which leaves a line in the ranks freer than any bend
_LINE = 1e-3  # the share of its roughness that a line in the column's own units keeps, so that it is the last to go
_LEVEL = 1.0  # in a surface, the precision of an axis's mean level, over that of a step across the whole axis


def basis(column: str, knots: list[float], degree: int) -> Pieces:
    """Write the linear or quadratic B-splines as polynomials."""
    if degree == 1:
        return Pieces(column, knots, np.tile([[1.0, -1.0], [0.0, 1.0]], (len(knots) - 1, 1, 1)))
    ends, widths = np.array([knots[0], *knots, knots[-1]]), np.diff(knots)
    falling = np.outer(widths / (ends[2:-1] - ends[:-3]), [1, -2, 1])
    rising = np.outer(widths / (ends[3:] - ends[1:-2]), [0, 0, 1])
    return Pieces(column, knots, np.stack([falling, [1, 0, 0] - falling - rising, rising], axis=1))


def curve_precision(knots: Sequence[float], curves: int = 1) -> np.ndarray:
    """The prior of a quadratic spline, which says nothing of its level. So many curves share its strength.

    A strength that lets one of them bend leaves all their lines far freer than they need, and the marginal likelihood
    charges for each. So they share the one line's freedom, or straight lines would win against a plain curve.
    """
    identity = np.eye(len(knots) + 1)
    bends, steps = np.diff(identity, 2, axis=0), np.diff(identity, axis=0)
    rough = bends.T @ bends + _SLOPE * steps.T @ steps
    greville = np.r_[knots[0], np.array(knots[:-1]) + np.diff(knots) / 2, knots[-1]]  # the coefficients of a line
    line = greville - knots[len(knots) // 2]
    line /= np.abs(line).max()
    along = rough @ line
    return rough - (1 - _LINE ** (1 / curves)) * np.outer(along, along) / (along @ line)


def axis_precision(knots: Sequence[float]) -> np.ndarray:
    """The prior along one axis of a surface: a random walk, whose level is held too."""
    steps = np.diff(np.eye(len(knots)), axis=0)
    return steps.T @ steps + _LEVEL / len(knots) ** 3
