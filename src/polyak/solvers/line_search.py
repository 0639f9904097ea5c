"""How far to go along a step of a convex function. The whole step is nearly always right, and then costs one trial."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

_SUFFICIENT = 1e-4  # Armijo's share of the fall that the slope promises
_EASED = 0.7  # Wolfe's share of the first slope that may be left after a shortened step
# A fall under the first of these shares of the value is lost in rounding, if the value rose by less than the second.
_HIDDEN_FALL, _HIDDEN_RISE = 1e-9, 1e-11
_HIDDEN_EASED = 0.95  # the change of slope is then the only guide
_NOTHING = 1e-22  # a share of the value that no step could gain
_ENOUGH_TRIALS = 16  # after which any lower point will do
# A trial keeps these shares of the bracket away from its ends, and takes the last two after an overflow or a climb.
_NEAREST, _FURTHEST, _AFTER_OVERFLOW, _AFTER_STEEP = 1e-6, 0.95, 0.1, 0.25


class Trial(NamedTuple):
    length: float
    value: float
    slope: float  # along the step
    found: Any = None  # whatever else the caller worked out there


def search(
    along: Callable[[float], Trial], value: float, slope: float, tries: int, length: float = 1.0
) -> Trial | None:
    """From a point with this value and slope, find a lower one, or return None. The first trial is at `length`.

    A shortened step goes on until the slope has eased. Stopping short of whatever blocked the whole step would leave
    it out of the next Hessian too, and the descent would zigzag.
    """
    low, high, size = Trial(0.0, value, slope), None, abs(value)
    for attempt in range(tries if slope < 0 < length else 0):
        trial = along(length)
        rise = trial.value - value
        if -slope * length <= _HIDDEN_FALL * size and rise <= _HIDDEN_RISE * size:
            falls, eased = trial.slope < -_HIDDEN_EASED * slope, trial.slope > _HIDDEN_EASED * slope
            if falls and not eased and not rise < 0 and high is None:
                return None
        else:
            falls, eased = rise <= _SUFFICIENT * length * slope, trial.slope > _EASED * slope or high is None
        if not (falls and np.isfinite(trial.slope)):
            high = trial
        elif eased:
            return trial
        else:
            low = trial
        if high is None or (attempt >= _ENOUGH_TRIALS and low.length) or -slope * high.length <= _NOTHING * size:
            break
        length = _between(low, high, attempt % 2 == 0)
    return low if low.length else None


def _between(low: Trial, high: Trial, smooth: bool) -> float:
    """Where the slope would be zero if it changed at a steady rate over one end of the bracket and nowhere else.

    That is exact for a parabola, for a flat stretch that meets a wall, and for a curve that straightens out. If not
    `smooth`, it is where the two tangents cross, which is exact for a kink.
    """
    width, change = high.length - low.length, high.slope - low.slope
    if not (np.isfinite(high.value) and np.isfinite(change) and high.slope > 0):
        return low.length + _AFTER_OVERFLOW * width
    stretch = 2 * (high.value - low.value - low.slope * width) / change
    kink = width - stretch / 2
    start, stretch = (width - stretch, stretch) if stretch <= width else (0.0, 2 * width - stretch)
    root = start - stretch * low.slope / change if smooth else kink
    looks_like_a_wall, is_steep = root > 0.8 * width, high.value > 10 * abs(low.value)
    if looks_like_a_wall and is_steep:  # it is an exponential
        root = _AFTER_STEEP * width
    return low.length + min(max(root, _NEAREST * width), _FURTHEST * width)
