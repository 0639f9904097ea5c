"""Random scaling for a fit: choose a single pass that it holds for, and judge the coefficients one by one."""

import numpy as np

from polyak.api.options import Options
from polyak.errors import InputError
from polyak.inference.covariance import PRIOR_SHARE, RIDGE_BIAS
from polyak.inference.error_bars import Cause, ErrorBars
from polyak.inference.sums import scarce
from polyak.objective.hessian import Hessian
from polyak.objective.problem import Problem
from polyak.solvers.monitor import Solution
from polyak.solvers.textbook.scaling import why_unscalable
from polyak.solvers.textbook.settings import SGD, AdaGrad, Method

_FEWEST_VISITS = 300  # rows that must move a coefficient before its path looks like a Brownian motion
_WIDE = 1000  # columns
_SAMPLE_VALUES = 4_000_000


def single_pass_method(options: Options, problem: Problem) -> Method:
    """The user's method object if random scaling holds for it, or else one of our own."""
    if options.passes not in (None, 1):
        raise InputError(f"random scaling holds only if no row is reused, so it cannot take passes={options.passes}")
    if options.start is not None:
        raise InputError("random scaling cannot take `start`, which may have seen these rows already")
    method, rows, width = options.method, problem.design.size, problem.design.width
    # Wide rows are not whitened, so rare columns keep up only with steps of their own. Whitening, in turn, makes a
    # rare column's rows so long that they would freeze AdaGrad.
    wide = width > _WIDE and 8 * problem.design.stored < rows * width
    suitable = AdaGrad if wide else SGD
    if not isinstance(method, Method):
        if method not in ("auto", suitable.name):
            raise InputError(f'on these rows random scaling takes method="{suitable.name}" or "auto", not "{method}"')
        settings = {"average": True, "sampling": "shuffle", "precondition": True, "average_from": rows // 10}
        method = suitable(decay=0.0 if wide else 0.55, **settings)  # type: ignore[arg-type]
    elif wide and not isinstance(method, AdaGrad):
        raise InputError(
            'on wide sparse rows random scaling needs a step for each column: use AdaGrad or method="auto"'
        )
    if reason := why_unscalable(method, rows // method.batch):
        raise InputError(f"random scaling does not hold for this run: {reason}")
    if method.sampling not in ("shuffle", "order"):
        raise InputError(
            f'sampling="{method.sampling}" reuses rows, which random scaling cannot allow for; use sampling="shuffle"'
        )
    return method


def scaled_error_bars(problem: Problem, solution: Solution, aliased: np.ndarray) -> ErrorBars | str:
    theta, source = solution.theta, problem.design.source
    assert solution.stderr is not None
    bars = ErrorBars(
        kind="random_scaling",
        description="random scaling (one averaged pass)",
        stderr=np.where(problem.free, solution.stderr, 0),
        freedom=np.full(theta.shape, np.inf),
        causes=np.zeros(theta.shape, np.uint8),
    )
    bars.withhold(aliased, Cause.ALIASED)
    sample = problem.design.sample(max(1000, _SAMPLE_VALUES * source.size // max(source.stored, 1))).block
    if not problem.penalty.is_none:
        loss = problem.loss.smoothed(4 * solution.objective)  # a kink curves by the density of the rows near it
        sums, squares = Hessian(loss, problem.design.centring.centred(theta), sample.total_weight).moments(
            problem.design.rows(sample)
        )[0]
        spread = squares - np.r_[0, sums[1:] ** 2 / max(sums[0], 1e-300)] * problem.design.has_intercept
        shrinkage = problem.penalty.l2 / (np.maximum(spread, 1e-300) + problem.penalty.l2)
        bias = shrinkage * theta
        bias[:, 0] = -bias[:, 1:] @ (problem.design.centring.centre + sums[1:] / max(sums[0], 1e-300))
        shrunk = (shrinkage > PRIOR_SHARE) | (np.abs(bias) > RIDGE_BIAS * bars.stderr)
        for (
            category
        ) in problem.design.categories:  # with no reference level, only the ridge tells them from the intercept
            if problem.free[:, category.start + 1 : category.stop + 1].all():
                shrunk[:, 0] = shrunk[:, category.start + 1 : category.stop + 1] = True
        bars.withhold(shrunk & problem.free, Cause.SHRUNK)
    bars.withhold(scarce(problem, sample, _FEWEST_VISITS * sample.size / source.size), Cause.RARE)
    bars.withhold(np.isnan(bars.stderr) | ((bars.stderr == 0) & problem.free), Cause.DRIFTING)
    return bars
