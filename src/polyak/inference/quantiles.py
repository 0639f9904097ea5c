"""When random scaling's intervals for a quantile would not cover. The limits were found by simulation."""

import math

import numpy as np

from polyak.engine.loss import MARGIN
from polyak.engine.losses import Quantile
from polyak.inference.error_bars import Cause, ErrorBars
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows

_ROWS_BEYOND = 5  # for each parameter, over the root of the share of the rows that lie beyond the quantile
_NEAR = 4  # standard deviations of the count of those rows; so many rows around the fit decide where it lies
_MOST_TIED = 0.3  # the share of them that may have one target
_MOST_DRIFTING = 1 / 3  # of the coefficients, beyond which the others only look settled
_EXACT_FIT = "leave out `inference` for the exact fit"


def rows_a_parameter(loss: Quantile) -> float:
    """A far quantile needs more rows beyond it, since the steps that return from an overshoot are so short."""
    return float(_ROWS_BEYOND / _tail(loss) ** 1.5)


def why_uncovered(problem: Problem, theta: np.ndarray, sample: DesignRows, bars: ErrorBars) -> str | None:
    loss = problem.loss
    assert isinstance(loss, Quantile)
    shares, parameters = sample.weights / sample.weights.sum(), np.count_nonzero(problem.free)
    rows = problem.design.size / sample.size / (shares @ shares)  # of equal weight, that would tell as much
    if round(rows) < round(needed := parameters * rows_a_parameter(loss)):
        return (
            f"about {rows * _tail(loss):,.0f} rows lie beyond the quantile, too few for one pass to settle "
            f"{parameters:,} parameters, which takes {needed:,.0f} rows of equal weight in all; {_EXACT_FIT}"
        )
    distances = np.abs(sample.y - sample.terms(loss, theta)[MARGIN, 0])
    near = np.argsort(distances)[: math.ceil(_NEAR * math.sqrt(sample.size * _tail(loss)))]
    values, counts = np.unique(sample.y[near], return_counts=True)
    if counts.max() > _MOST_TIED * len(near):
        return (
            f"many targets at the quantile are tied at {values[counts.argmax()]:g}, and the intervals hold only for "
            f"a continuous target; {_EXACT_FIT}"
        )
    if (drifting := np.count_nonzero(bars.causes == Cause.DRIFTING)) > _MOST_DRIFTING * parameters:
        return f"{drifting:,} of {parameters:,} parameters had not settled by the end of the pass; {_EXACT_FIT}"
    return None


def _tail(loss: Quantile) -> float:
    return min(loss.level, 1 - loss.level)
