"""Limits on a loss's derivatives in the margin, over all margins or over those that a ball of parameters allows."""

import math
from typing import NamedTuple

import numpy as np

from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, Loss
from polyak.engine.losses import (
    Gamma,
    Hinge,
    Huber,
    Logistic,
    Poisson,
    Quantile,
    RidgedLogistic,
    Softmax,
    SquaredHinge,
    Tweedie,
)
from polyak.engine.rows import frozen
from polyak.engine.sweep import fill_terms
from polyak.io.block import Block

Limit = float | np.ndarray
_LOGISTIC_TWIST = 1 / (6 * math.sqrt(3))

# Over an interval of margins, these losses curve least, or most, at one of its ends.
_FLATTEST_AT_AN_END = (Logistic, RidgedLogistic, Huber, SquaredHinge, Poisson, Gamma)
_SHARPEST_AT_AN_END = (Poisson, Gamma, Tweedie)


class Shape(NamedTuple):
    """Each limit is one number for all rows or one for each. Infinity claims nothing."""

    slope: Limit = math.inf
    least_curvature: Limit = 0.0
    most_curvature: Limit = math.inf
    twist: float = math.inf  # the third derivative


def shape_everywhere(loss: Loss) -> Shape:
    """A subclass may have changed any formula, so a user's loss gets only what its own attributes state."""
    stated = Shape(most_curvature=loss.max_curvature or math.inf)
    if loss.quadratic and loss.max_curvature:
        return stated._replace(least_curvature=loss.max_curvature, twist=0.0)
    if not type(loss).__module__.startswith("polyak."):
        return stated
    match loss:
        case RidgedLogistic():
            return stated._replace(least_curvature=loss.epsilon, twist=_LOGISTIC_TWIST)
        case Logistic():
            return stated._replace(slope=1.0, twist=_LOGISTIC_TWIST)
        case Softmax():
            return stated._replace(slope=math.sqrt(2))
        case Huber():
            return stated._replace(slope=loss.delta)
        case Quantile():
            return stated._replace(slope=max(loss.level, 1 - loss.level))
        case Hinge():
            return stated._replace(slope=1.0)
    return stated


def shape_within(loss: Loss, block: Block, reach: np.ndarray) -> Shape:
    """For margins within `reach` of each row's offset."""
    shape = shape_everywhere(loss)
    if isinstance(loss, Softmax):
        return shape
    ends = np.empty((2, 4, 1, block.size))
    for tile, side in zip(ends, (-reach, reach), strict=True):
        tile[MARGIN] = side + block.offsets if len(block.offsets) else side
        fill_terms(loss.part, frozen(block.y), 0.0, tile)
    slopes, curvatures = ends[:, SLOPE, 0], ends[:, CURVATURE, 0]
    if not loss.kinked:  # a convex function is steepest at an end
        shape = shape._replace(slope=np.abs(slopes).max(axis=0))
    if type(loss) in _FLATTEST_AT_AN_END:
        shape = shape._replace(least_curvature=curvatures.min(axis=0))
    if type(loss) in _SHARPEST_AT_AN_END:
        shape = shape._replace(most_curvature=curvatures.max(axis=0))
    return shape
