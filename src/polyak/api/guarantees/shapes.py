"""Limits on a loss's derivatives in the margin, over all margins or over those that a ball of parameters allows."""

import math
from typing import NamedTuple

import numpy as np

from polyak.engine import losses
from polyak.engine.loss import CURVATURE, SLOPE, Loss
from polyak.io.block import Block
from polyak.objective.rows import loss_terms

Limit = float | np.ndarray
_LOGISTIC_TWIST = 1 / (6 * math.sqrt(3))

# Over an interval of margins, these losses curve least, or most, at one of its ends.
_EXPONENTIAL = (losses.Poisson, losses.Gamma)
_FLATTEST_AT_AN_END = (losses.Logistic, losses.RidgedLogistic, losses.Huber, losses.SquaredHinge, *_EXPONENTIAL)
_SHARPEST_AT_AN_END = (*_EXPONENTIAL, losses.Tweedie)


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
        case losses.RidgedLogistic():
            return stated._replace(least_curvature=loss.epsilon, twist=_LOGISTIC_TWIST)
        case losses.Logistic():
            return stated._replace(slope=1.0, twist=_LOGISTIC_TWIST)
        case losses.Softmax():
            return stated._replace(slope=math.sqrt(2))
        case losses.Huber():
            return stated._replace(slope=loss.delta)
        case losses.Quantile():
            return stated._replace(slope=max(loss.level, 1 - loss.level))
        case losses.Hinge():
            return stated._replace(slope=1.0)
    return stated


def shape_within(loss: Loss, block: Block, reach: np.ndarray) -> Shape:
    """Return the limits for margins within `reach` of each row's offset."""
    shape = shape_everywhere(loss)
    if isinstance(loss, losses.Softmax):
        return shape
    offsets = block.offsets if len(block.offsets) else 0.0
    ends = np.array([loss_terms(loss, block.y, (offsets + side)[None]) for side in (-reach, reach)])
    slopes, curvatures = ends[:, SLOPE, 0], ends[:, CURVATURE, 0]
    if not loss.kinked:  # a convex function is steepest at an end
        shape = shape._replace(slope=np.abs(slopes).max(axis=0))
    if type(loss) in _FLATTEST_AT_AN_END:
        shape = shape._replace(least_curvature=curvatures.min(axis=0))
    if type(loss) in _SHARPEST_AT_AN_END:
        shape = shape._replace(most_curvature=curvatures.max(axis=0))
    return shape
