"""Proved lower bounds on the optimum, from planes that lie under the loss."""

from typing import NamedTuple

import numpy as np

from polyak.objective.problem import Point, Problem
from polyak.solvers.metric import shift_gradient
from polyak.solvers.monitor import Monitor


class Plane(NamedTuple):
    """mean loss(theta) ≥ height + slopes·theta for every theta. Each such plane is a point of the dual problem."""

    height: float
    slopes: np.ndarray

    @classmethod
    def tangent(cls, problem: Problem, point: Point) -> "Plane":
        slopes = point.gradient - problem.penalty.l2 * point.theta
        return cls(point.mean_loss + point.room - float(np.vdot(slopes, point.theta)), slopes)

    @property
    def tilt(self) -> float:
        """The slope along the intercept."""
        return float(self.slopes[0, 0])

    def bound(self, problem: Problem, ceiling: float) -> float:
        """The least of plane plus penalty, for a plane with no tilt. `ceiling` is any objective that was attained."""
        rounding = 1e-13 * ceiling + 1e-15 * abs(self.height)
        return self.height + problem.penalty.lowest_with(self.slopes, problem.free, ceiling) - rounding


def can_certify(problem: Problem) -> bool:
    """Two planes can be mixed to level the slope of one intercept, but not those of several."""
    return is_confined(problem) and (problem.outputs == 1 or not problem.has_intercept)


def is_confined(problem: Problem) -> bool:
    """Every free coefficient must be held back by a penalty or a box, or else no plane bounds anything."""
    loose = problem.penalty.exempt
    if problem.penalty.has_bounds:
        loose = loose & (np.isinf(problem.penalty.lower) | np.isinf(problem.penalty.upper))
    return not (loose & problem.free)[:, 1:].any()


def forecast_gap(problem: Problem, point: Point, moments: np.ndarray) -> float:
    """The duality gap that this point would give once its intercepts were optimal, to second order."""
    plane, curvatures = Plane.tangent(problem, point), np.maximum(moments[:, 0, :1], 1e-300)
    slopes = shift_gradient(plane.slopes, problem.shift + moments[:, 0, 1:] / curvatures)
    slopes[:, 0] = 0
    intercepts_gain = float((plane.slopes[:, :1] ** 2 / curvatures).sum())
    level = Plane(plane.height + float(np.vdot(plane.slopes - slopes, point.theta)) - intercepts_gain, slopes)
    objective = point.value + point.excess
    return objective - level.bound(problem, objective)


def proved_gap(problem: Problem, point: Point, curvature: float, monitor: Monitor) -> float:
    """A proved bound on f − f*, or infinity. A free intercept, of about this curvature, costs a pass."""
    plane, other, objective = Plane.tangent(problem, point), None, point.value + point.excess
    if plane.tilt and monitor.remaining >= 1 and curvature > 0:
        past = point.theta.copy()
        past[0, 0] -= 3 * plane.tilt / curvature + np.sign(plane.tilt) * 1e-7 * np.sqrt(point.value / curvature)
        monitor.spend()
        other = Plane.tangent(problem, problem.evaluate(past))
    rounding = 1e-5 * monitor.floor  # a small loss may be the difference of terms as large as at the start
    return max(objective - lower_bound(problem, plane, other, objective), 0.0) + rounding


def lower_bound(problem: Problem, plane: Plane, other: Plane | None, ceiling: float) -> float:
    """A proved bound on f*, or −∞.

    A free intercept can slide down any tilted plane for ever. Two planes that tilt opposite ways mix to a level one.
    """
    if plane.tilt:
        if other is None or plane.tilt * other.tilt >= 0:
            return -np.inf
        share = plane.tilt / (plane.tilt - other.tilt)
        plane = Plane(
            plane.height + share * (other.height - plane.height), plane.slopes + share * (other.slopes - plane.slopes)
        )
    return plane.bound(problem, ceiling)
