"""The error bars of an endless stream, and the signs that its order or its drift has broken them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from polyak.engine.threads import use_threads
from polyak.inference.error_bars import Cause, ErrorBars, Identified
from polyak.inference.estimate import UNCONVERGED, Estimate
from polyak.inference.sums import Scorer, Sums, estimated
from polyak.solvers.stream.full import MOST_PARAMETERS
from polyak.solvers.stream.running import RunningFullCurvature
from polyak.solvers.stream.solver import StreamSolver, remembered
from polyak.solvers.stream.stage import Quadratic
from polyak.solvers.stream.tracking import DriftTracker

FEW_ROWS = 30  # below this, a level's interval needs a correction for leverage, and so rows that are no longer held
# In random order, the estimate's travel from where rows were folded is about one variance for each parameter and each
# e-fold of the rows. This allows for several times that, and for chance when there are few parameters.
_TRAVEL_A_PARAMETER, _SPARE_TRAVEL = 3, 40
_LONGEST_LAG = 4.5  # in standard errors, which a column's lag passes by chance less than once in 100,000 looks
_LONGEST_MOVE = 1.0  # of a typical row's margin, beyond which its quadratic says little about a curved loss
NO_ERROR_BARS = f"a stream gives them only with the automatic method, no kernel and up to {MOST_PARAMETERS} parameters"
_OUT_OF_ORDER = (
    "the truth drifts or the rows are not in random order, so the stream's summary of earlier rows does not hold at "
    'this estimate; to follow a drift give a `half_life`, such as "auto", and otherwise shuffle the rows or use '
    "polyak.fit"
)
_UNSETTLED = (
    "the estimate has not settled: the rows are too few, or not in random order, or a reference level has few events"
)
_TOO_FAST = "the truth moves too far within a half-life for the stream's summary of earlier rows; try a shorter one"
_FOLLOWING = (
    'half_life="auto" has found a drift and follows a changing mixture of models; for error bars, give a number of '
    "rows, such as half_life={:.0f}"
)


def has_error_bars(solver: StreamSolver) -> bool:
    """Whether it keeps the sums that they need."""
    return isinstance(solver.parts()[0], RunningFullCurvature)


def error_bars_later(
    solver: StreamSolver, basis: np.ndarray, scarce: np.ndarray, filled: bool
) -> Callable[[], ErrorBars | str]:
    """Return a function that gives the present error bars, or why there are none, whatever is learnt meanwhile."""
    if isinstance(solver, DriftTracker) and not solver.is_steady:
        return partial(_FOLLOWING.format, min(solver.followed.half_life, solver.solvers[1].half_life))
    first = solver.parts()[0]
    assert isinstance(first, RunningFullCurvature)
    return partial(_error_bars, first.moment(), basis, scarce, filled)


@np.errstate(over="ignore", invalid="ignore")  # a wild step can overflow the exponential of a level
def _error_bars(solver: RunningFullCurvature, basis: np.ndarray, scarce: np.ndarray, filled: bool) -> ErrorBars | str:
    """The basis takes the solver's parameters to the model's, of which `scarce` marks those with a rare reference."""
    theta, penalty, held = solver.theta, solver.penalty, solver.held()
    if not solver.has_meat:
        return "the stream began from a model, whose rows are gone"
    if filled:
        return "filled gaps can bias every coefficient; leave out the rows that have them, or use polyak.fit"
    if solver.loss.kinked or penalty.has_l1 or (len(theta) > 1 and not penalty.is_none):
        return "a stream gives none for a loss with a kink, a lasso or a penalised softmax"
    if solver.loss.can_separate and not solver.folded:
        # Between stages the steps can fit many more events than there were, which would overstate the information.
        with use_threads(1):
            theta = solver.optimum()
    scorer, settled = Scorer(solver.loss, theta), None
    past = solver.past_with_levels(held)
    if solver.folded:
        # Rows of unequal weights are worth this many equal ones.
        count = remembered(solver.folded, solver.rate) ** 2 / remembered(solver.folded, 2 * solver.rate)
        flat = estimated(np.arange(theta.size).reshape(theta.shape))
        hessian, meat = (
            sums.reshape(theta.size, -1)[np.ix_(flat, flat)] for sums in (past.hessian_at(theta), solver.meat)
        )
        gradient, weight = estimated(past.at(theta)[1]), max(solver.mass - held.total_weight, 0.0)
        settled = Sums.of(hessian, meat, gradient, count, weight, scorer.outputs)
    with use_threads(1):
        estimate = Estimate(scorer, solver.centring, solver.free, penalty.l2, identified=Identified(basis))
        bars = estimate.from_held(held, settled)
        # Where events are few, the prior alone keeps the estimate from the optimum, so that is no proof of a drift.
        is_unsettled = bars == UNCONVERGED
        if is_unsettled and solver.folded:
            bars = replace(estimate, converged=True).from_held(held, settled)
    if solver.folded and _is_out_of_order(solver, past, bars):
        return _TOO_FAST if solver.rate else _OUT_OF_ORDER
    if is_unsettled:
        return _TOO_FAST if solver.folded and solver.rate else _UNSETTLED
    if isinstance(bars, ErrorBars) and not solver.folded:
        _allow_for(solver.centring.uncentred(solver.theta - theta) @ basis.T, bars)
    elif isinstance(bars, ErrorBars):
        # A flag's curvature over the intercept's is the share of the rows that have it.
        folded = np.einsum("kpkp->p", solver.hessian)
        rare = (folded > 0) & (folded * count < FEW_ROWS * folded[0] * np.r_[0, solver.units])
        bars.withhold((bars.stderr > 0) & (scarce | (np.abs(basis) @ rare > 0)), Cause.RARE)
    return bars


def _allow_for(miss: np.ndarray, bars: ErrorBars) -> None:
    """Widen error bars for a known distance between the parameters that are reported and those that they are for."""
    if miss.any():
        miss = np.where(bars.stderr == 0, 0.0, miss)
        bars.root, bars.stderr = np.column_stack([bars.root, miss.ravel()]), np.hypot(bars.stderr, miss)


def _is_out_of_order(solver: RunningFullCurvature, past: Quadratic, bars: ErrorBars | str) -> bool:
    """Whether the estimate is further from where rows were folded than rows in random order would leave it.

    The travel shows a move in many directions at once. The lag shows one along a single column far sooner: in random
    order it is a sum of the rows' gradients, whose variance is at most the meat. With a half-life a drift is expected.
    """
    (travel, lag), loss = solver.travel_to(solver.theta, past), solver.loss
    if (loss.classifies or loss.log_link) and travel > _LONGEST_MOVE**2 * np.einsum("kk->", solver.hessian[:, 0, :, 0]):
        return True
    if isinstance(bars, str) or bars.noise is None or solver.rate:
        return False
    parameters = np.count_nonzero(solver.free)
    variance = 2 * bars.noise * solver.mass / parameters
    allowed = (_TRAVEL_A_PARAMETER * parameters + _SPARE_TRAVEL) * max(1.0, np.log(solver.rows / solver.pilot_end))
    # The meat is too small in a level that has had no event yet, so the Hessian gives it a floor, before the
    # latest move or after it.
    curvature = np.maximum(past.hessian.diagonal(), past.hessian_at(solver.theta).diagonal()).reshape(lag.shape)
    meat = np.maximum(np.einsum("kpkp->kp", solver.meat), variance * curvature)
    return bool(travel > allowed * variance or (lag**2 > _LONGEST_LAG**2 * meat)[solver.free].any())
