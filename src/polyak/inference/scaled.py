"""Error bars by random scaling, which has no covariance, so that the coefficients are judged one by one."""

import numpy as np

from polyak.engine.losses import Quantile
from polyak.inference.error_bars import Cause, ErrorBars, Identified
from polyak.inference.estimate import PRIOR_SHARE, RIDGE_BIAS
from polyak.inference.passes import rare_columns
from polyak.inference.quantiles import rows_a_parameter, why_uncovered
from polyak.inference.sums import TINY
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Solution

_FEWEST_VISITS = 300  # rows that must move a coefficient before its path looks like a Brownian motion
_SAMPLE_ROWS, _SAMPLE_VALUES = 1000, 4_000_000  # the least rows to count those in, and the most values to afford
_KINK_WIDTH = 4  # mean losses; a kink curves by the density of the rows about this near to it


def scaled_error_bars(problem: Problem, solution: Solution, identified: Identified) -> ErrorBars | str:
    design, theta, free = problem.design, solution.theta, problem.free
    assert solution.stderr is not None
    bars = ErrorBars(
        kind="random_scaling",
        description="random scaling (one averaged pass)",
        stderr=np.where(free, solution.stderr, 0),
        df=np.full(theta.shape, np.inf),
        causes=np.zeros(theta.shape, np.uint8),
    )
    for cause, directions in sorted(identified.null.items()):
        words = theta.shape[1] - directions.shape[-1]  # which have no part in any
        bars.withhold(np.pad(np.count_nonzero(directions, axis=0) > 0, [(0, 0), (0, words)]), cause)
    sample = design.sample(max(_SAMPLE_ROWS, _SAMPLE_VALUES * design.size // max(design.stored, 1)))
    if not problem.penalty.is_none:
        hessian = Hessian(problem.loss.smoothed(_KINK_WIDTH * solution.objective), theta, sample.block.total_weight)
        sums, squares = hessian.moments(sample)[0]
        means = sums[1:] / max(sums[0], TINY) * design.has_intercept
        shrinkage = problem.penalty.l2 / (np.maximum(squares - np.r_[0, sums[1:] * means], TINY) + problem.penalty.l2)
        bias = shrinkage * theta
        bias[:, 0] = -bias[:, 1:] @ (design.centring.centre + means)
        shrunk = (shrinkage > PRIOR_SHARE) | (np.abs(bias) > RIDGE_BIAS * bars.stderr)
        for category in design.categories:  # with no reference level, only the ridge tells them from the intercept
            if free[:, category.start + 1 : category.stop + 1].all():
                shrunk[:, 0] = shrunk[:, category.start + 1 : category.stop + 1] = True
        bars.withhold(shrunk & free, Cause.SHRUNK)
    quantile = problem.loss if isinstance(problem.loss, Quantile) else None
    visits = max(_FEWEST_VISITS, rows_a_parameter(quantile) if quantile else 0)
    bars.withhold(rare_columns(design, sample.block, visits * sample.size / design.size) & free, Cause.RARE)
    bars.withhold(np.isnan(bars.stderr) | ((bars.stderr == 0) & free), Cause.DRIFTING)
    return (quantile and why_uncovered(problem, solution.theta, sample, bars)) or bars
