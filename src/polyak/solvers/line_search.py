"""How far to go along a step. The whole step is nearly always right, and then costs one pass."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from polyak.objective.penalty import Penalty
from polyak.objective.problem import Point
from polyak.solvers.guide import Proposal


class _Trial(NamedTuple):
    length: float
    point: Point
    slope: float  # of the objective along the step


def search(
    evaluate: Callable[[np.ndarray], Point], penalty: Penalty, point: Point, proposal: Proposal, tries: int
) -> tuple[Point, float] | None:
    """A lower point and the length that reached it, or None if there is none.

    A shortened step goes on until the slope has eased. Stopping short of whatever blocked the whole step would leave
    it out of the next Hessian too, and the descent would zigzag.
    """
    slope, size = -2 * proposal.fall, abs(point.value)
    if penalty.has_l1 and proposal.centres is None:  # the model is not a parabola, and may fall as slowly as a line
        signs = np.sign(np.where(point.theta == 0, proposal.step, point.theta))
        slope = min(float(np.vdot(point.gradient + signs * penalty.l1, proposal.step)), -proposal.fall)
    low, high = _Trial(0.0, point, slope), None
    length = min(1.0, 4 * size / -slope) if slope < 0 else 0.0  # the objective cannot fall below zero
    for attempt in range(tries if length else 0):
        trial = _try(evaluate, penalty, point, proposal, length)
        rise = trial.point.value - point.value
        if -slope * length <= 1e-9 * size and rise <= 1e-11 * size:
            # Rounding hides the fall in value long before it hides the change in slope.
            falls, eased = trial.slope < -0.95 * slope, trial.slope > 0.95 * slope
            if falls and not eased and not rise < 0 and high is None:
                return None
        else:
            falls, eased = rise <= 1e-4 * length * slope, trial.slope > 0.7 * slope or high is None
        if not (falls and np.isfinite(trial.slope)):
            high = trial
        elif eased:
            return trial.point, length
        else:
            low = trial
        if high is None or (attempt >= 16 and low.length) or -slope * high.length <= 1e-22 * size:
            break
        length = _between(low, high, attempt % 2 == 0)
    return (low.point, low.length) if low.length else None


def parabola_bottom(penalty: Penalty, point: Point, trial: Point) -> Point:
    """The lowest point on the line through two points of a quadratic, whose gradient is linear: it needs no pass.

    With it, L-BFGS takes the same steps as conjugate gradients.
    """
    step, change = trial.theta - point.theta, trial.gradient - point.gradient
    slope, curvature = float(np.vdot(trial.gradient, step)), float(np.vdot(change, step))
    further = -slope / curvature if curvature > 0 else np.inf
    if not (abs(further) < 10 and -further * slope < trial.value):
        return trial
    theta, value = trial.theta + further * step, trial.value + further * slope / 2
    gradient = trial.gradient + further * change
    return trial._replace(theta=theta, value=value, gradient=gradient, mean_loss=value - penalty.value(theta))


def _try(
    evaluate: Callable[[np.ndarray], Point], penalty: Penalty, point: Point, proposal: Proposal, length: float
) -> _Trial:
    direction = proposal.step
    theta = point.theta + (direction if length == 1 else length * direction)
    if not penalty.smooth:
        unbounded, theta = theta, penalty.clip(theta)
        if proposal.centres is not None:
            theta = np.where((theta * point.theta < 0) & (penalty.l1 > 0), 0, theta)
            theta[:, 0] += np.vecdot((unbounded - theta)[:, 1:], proposal.centres)
        direction = (theta - point.theta) / length
    trial = evaluate(theta)
    with np.errstate(all="ignore"):
        slope = float(np.vdot(trial.gradient, direction))
        if penalty.has_l1:  # as the point is approached, not as it is left
            slope += float(((np.sign(np.where(theta == 0, point.theta, theta)) * direction) @ penalty.l1).sum())
    return _Trial(length, trial, slope)


def _between(low: _Trial, high: _Trial, smooth: bool) -> float:
    """Where the slope would be zero if it changed at a steady rate over one end of the bracket and nowhere else.

    That is exact for a parabola, for a flat stretch that meets a wall, and for a curve that straightens out. If not
    `smooth`, it is where the two tangents cross, which is exact for a kink.
    """
    width, change = high.length - low.length, high.slope - low.slope
    if not (np.isfinite(high.point.value) and np.isfinite(change) and high.slope > 0):
        return low.length + 0.1 * width
    stretch = 2 * (high.point.value - low.point.value - low.slope * width) / change
    kink = width - stretch / 2
    start, stretch = (width - stretch, stretch) if stretch <= width else (0.0, 2 * width - stretch)
    root = start - stretch * low.slope / change if smooth else kink
    if root > 0.8 * width and high.point.value > 10 * abs(low.point.value):  # an exponential, which is no wall
        root = 0.25 * width
    return low.length + min(max(root, 1e-6 * width), 0.95 * width)
