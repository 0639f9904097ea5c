"""Rounding the kink of a hinge or a quantile loss, over a width that shrinks as the optimum comes near."""

from dataclasses import replace

import numpy as np

from polyak.objective.problem import Point, Problem
from polyak.solvers.curvature import Proposal

_SAMPLE_ROWS = 1000
# Rounding may cost the first share of the allowance, and a new width aims for the second.
_TOLERATED, _AIMED = 1 / 3, 1 / 5
_FASTEST, _SLOWEST = 0.2, 0.6  # the factors between one width and the next, so that the last Hessian stays of use
_FALLS_LEFT = 4  # a smoothed problem is as good as solved once the rounding costs more than this many steps gain


def sharp(problem: Problem) -> Problem:
    return replace(problem, loss=problem.loss.smoothed(0.0))


def rounded(problem: Problem) -> Problem:
    """The problem with any kink in its loss rounded, over about the spread of the targets, unless it already is."""
    if not problem.loss.kinked or problem.loss.width:  # type: ignore[attr-defined]
        return problem
    y = problem.design.sample(_SAMPLE_ROWS).y
    spread = float(np.abs(y - np.median(y)).mean()) or float(np.abs(y).max(initial=0)) or 1.0
    return replace(problem, loss=problem.loss.smoothed(1.0 if problem.loss.classifies else spread))


def exact_gap(point: Point, gap: float) -> float:
    """From a gap in the smoothed objective to one in the exact objective, through the smoothed dual solution."""
    return gap + point.excess - max(np.sqrt(point.room) - np.sqrt(gap), 0) ** 2 if point.excess else gap


def sharpening(problem: Problem, point: Point, proposal: Proposal, allowance: float) -> float | None:
    """A narrower width, if the rounding is now what keeps the gap over the allowance."""
    cost = point.excess - point.room
    if not (cost > _TOLERATED * allowance > 0 and min(proposal.gap, _FALLS_LEFT * proposal.fall) < cost):
        return None
    factor = np.sqrt(_AIMED * allowance / cost)  # the cost falls with the square of the width
    return problem.loss.width * min(max(factor, _FASTEST), _SLOWEST)  # type: ignore[attr-defined]
