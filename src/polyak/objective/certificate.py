"""Proved lower bounds on the optimum, from planes that lie under the loss."""

from typing import NamedTuple

import numpy as np

from polyak.objective.centring import Centring
from polyak.objective.problem import Point, Problem

# To find a plane that tilts the other way, the intercept moves by this many Newton steps, plus this share of its scale.
_OVERSHOOT, _NUDGE = 3, 1e-7


class Plane(NamedTuple):
    """mean loss(theta) ≥ height + slopes·theta for every theta. Each such plane is a point of the dual problem."""

    height: float
    slopes: np.ndarray

    @classmethod
    def tangent(cls, problem: Problem, point: Point) -> "Plane":
        slopes = point.gradient - problem.penalty.gradient(point.theta)
        return cls(point.mean_loss + point.room - float(np.vdot(slopes, point.theta)), slopes)

    @property
    def tilt(self) -> float:
        """The slope along the intercept."""
        return float(self.slopes[0, 0])

    def bound(self, problem: Problem, ceiling: float) -> float:
        """The least of plane plus penalty, for a plane with no tilt. `ceiling` is any objective that was attained."""
        rounding = 1e-13 * ceiling + 1e-15 * abs(self.height)
        return self.height + problem.penalty.least_with(self.slopes, problem.free, ceiling) - rounding


def can_certify(problem: Problem) -> bool:
    """Two planes can be mixed to level the slope of one intercept, but not those of several."""
    return problem.penalty.confines(problem.free) and (problem.outputs == 1 or not problem.design.has_intercept)


def forecast_gap(problem: Problem, point: Point, moments: np.ndarray) -> float:
    """The duality gap that this point would give once its intercepts were optimal, to second order."""
    plane, curvatures = Plane.tangent(problem, point), np.maximum(moments[:, 0, :1], 1e-300)
    slopes = Centring(moments[:, 0, 1:] / curvatures).centred_gradient(plane.slopes).copy()
    slopes[:, 0] = 0
    intercepts_gain = float((plane.slopes[:, :1] ** 2 / curvatures).sum())
    level = Plane(plane.height + float(np.vdot(plane.slopes - slopes, point.theta)) - intercepts_gain, slopes)
    objective = point.value + point.excess
    return objective - level.bound(problem, objective)


def proved_gap(problem: Problem, point: Point, curvature: float) -> float:
    """A proved bound on f − f*, or infinity. A free intercept, of about this curvature, costs a pass."""
    plane, other, objective = Plane.tangent(problem, point), None, point.value + point.excess
    if plane.tilt and curvature > 0:
        past = point.theta.copy()
        past[0, 0] -= _OVERSHOOT * plane.tilt / curvature + np.sign(plane.tilt) * _NUDGE * np.sqrt(
            point.value / curvature
        )
        other = Plane.tangent(problem, problem.evaluate(past))
    return max(objective - lower_bound(problem, plane, other, objective), 0.0)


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
