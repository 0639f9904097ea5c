"""How close to the optimum is close enough."""

from dataclasses import dataclass

import numpy as np

from polyak.objective.problem import Problem

DEFAULT_TOL = 1e-6
# A relative gap means nothing once f* is zero to rounding, so f* counts as at least this share of the starting loss.
_FLOOR = 1e-10
_ROUNDING = 1e-5  # the share of the floor by which a small loss may be off, being a difference of larger terms
_QUIET_GAP = 0.03  # summed over the rows, in a quiet group's typical losses: about a tenth of its standard error
_QUIET_SHARE = 0.1  # of the rows, that such a group is taken to hold where the tolerance on its own scale is looser
_LAST_DIGITS = 1e-15  # the share of the objective under which no gap can be measured
_FINEST = 1e-7  # the share of the tolerance below which the standard errors may not push it
# The shares of the targets' size at which the objective is known to under six digits: under a log link, and if squared.
_LOG_LINK_ROUNDING, _SQUARED_ROUNDING = 1e-7, 1e-22
_HUBER_ROUNDING, _HUBER_DELTAS = 1e-23, 100  # the same under Huber's loss, and the most squared deltas that it comes to
_SOFTMAX_ROUNDING = 1e-8  # the same for softmax, whose slopes are differences from a probability near 1


@dataclass
class Goal:
    tol: float = DEFAULT_TOL  # on (f − f*)/f*
    precision: float = np.inf  # a further limit on (f − f*)/dispersion, which bounds the distance in standard errors
    penalty_share: float = 0.0  # a gap of this share of the penalty is enough, whatever the other two say
    good_enough: float = -np.inf  # an objective at which to stop whatever the gap, as it shows that there is no optimum
    polish: bool = False  # whether to go on to the limit of rounding, which a tiny problem can afford
    rough: bool = False  # whether a start or a comparison is all that is wanted, so that proofs would be wasted
    floor: float = 0.0  # the least that f* counts as
    ceiling: float = np.inf  # the most, where a large part of the objective says nothing of the precision that matters

    @property
    def rounding(self) -> float:
        """What a proof must add to its gap."""
        return _ROUNDING * self.floor

    def set_floor(self, start: float, rounding: float = 0.0) -> None:
        """Take the floor from the first objective that is seen, or from the rounding in it."""
        self.floor = self.floor or max(_FLOOR * start, rounding)

    def set_floor_for(self, problem: Problem, start: float) -> None:
        """Under a log link a poor start can be any number of times the optimum, so there the targets alone count."""
        self.set_floor(0.0 if problem.loss.log_link else start, _rounding_floor(problem))

    def allow_for(self, quietest: float, objective: float, rows: int) -> None:
        """Bring rows with this typical loss well within their sampling error, or as near as a looser `tol` asks."""
        wanted = quietest * max(_QUIET_GAP / rows, _QUIET_SHARE * max(self.tol, DEFAULT_TOL))
        self.ceiling = min(self.ceiling, max(max(wanted, _LAST_DIGITS * objective) / self.tol, self.floor))

    def allowance(self, objective: float, dispersion: float = np.inf, penalty: float = 0.0) -> float:
        """The largest absolute gap that counts as converged."""
        allowed = self.tol * min(max(objective / (1 + self.tol), self.floor), self.ceiling)
        if objective > self.floor:  # an exact fit has no standard errors
            allowed = min(allowed, max(self.precision * max(dispersion, 1e-300), _FINEST * allowed))
        return max(allowed, self.penalty_share * penalty)

    def relative(self, gap: float, objective: float) -> float:
        """An absolute gap as a share of the optimum that it implies."""
        if not gap > 0:
            return 0.0 if gap <= 0 else np.inf
        return gap / max(objective - gap, self.floor, 1e-300)


def _rounding_floor(problem: Problem) -> float:
    """An objective too small to be known to six digits, as it is a difference of terms the size of the targets."""
    loss, targets = problem.loss, problem.design.targets
    if problem.outputs > 1:
        return _SOFTMAX_ROUNDING
    if loss.log_link:
        power = getattr(loss, "power", 2 - loss.unit_dispersion)  # of the mean in the variance
        return _LOG_LINK_ROUNDING * float(targets.totals[0] / targets.weight) ** (2 - power)
    if delta := getattr(loss, "delta", None):  # Huber's, which also bounds the say of outliers in the targets' size
        return min(_HUBER_ROUNDING * targets.squares / targets.weight, _HUBER_DELTAS * delta**2)
    return _SQUARED_ROUNDING * targets.squares / targets.weight if loss.quadratic else 0.0
