"""Newton's method for small generalised linear models, where the cost of a step is that of the calls around it.

The curvature of these losses changes by at most the factor e^δ when a margin moves by δ. So once a step moves no margin
by more than a small δ, its quadratic model is right to within that share: the optimum is finite, and the step leaves at
most 2δ of the fall that it predicts. That one test stands in for all the safeguards of the descent, to which any
problem that does not soon meet it is left.
"""

import numpy as np
from scipy.linalg import lapack

from polyak.engine.loss import MARGIN, VALUE
from polyak.engine.losses import Binomial, Gamma, Logistic, Poisson, Tweedie
from polyak.engine.sweep import fill_terms
from polyak.objective.certificate import can_certify
from polyak.objective.problem import Problem
from polyak.solvers import costs
from polyak.solvers.driver import Stop
from polyak.solvers.monitor import Monitor, Solution

_LOSSES = (Logistic, Binomial, Poisson, Gamma, Tweedie)  # whose third derivative is no larger than their second
_COSTLIEST_STEP = 12 * costs.CALL  # beyond which samples and threads gain more than the descent's calls cost
_TRIALS = 14  # points; a run that needs more is going down an exponential tail
_SMALL_MOVE, _POLISHED_MOVE = 0.1, 1e-7  # of a margin: for the bound to hold, and for the next move to be rounding
_LEAST_PIVOT = 1e-9  # squared, at a unit diagonal, under which a step has too few digits for a proof
_ROUNDING = 1e-13  # the share of the objective that may be rounding
# The first steps are taken on one row in so many, if that leaves enough rows in all and for each parameter.
_PILOT_SHARE, _PILOT_ROWS, _PILOT_ROWS_A_PARAMETER, _PILOT_TOLERANCE = 8, 600, 40, 0.1
_WIDE_MARGIN = 30  # how far under its allowance the gap ends, as a step costs so little


def is_small(problem: Problem, monitor: Monitor) -> bool:
    design, penalty = problem.design, problem.penalty
    if not (design.in_memory and type(problem.loss) in _LOSSES and monitor.unlimited and not monitor.keeper):
        return False
    is_plain = penalty.smooth and not penalty.blocks and bool(problem.free.any())
    return is_plain and costs.dense_step(problem) < _COSTLIEST_STEP


def solve_small(problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution | None:
    """Return None, and leave no record, if the steps do not soon settle."""
    recorded, few = len(monitor.history), problem.design.size // _PILOT_SHARE
    if start is None and few >= max(_PILOT_ROWS, _PILOT_ROWS_A_PARAMETER * problem.free.size):
        pilot = solve_small(problem.on_sample(few), monitor.aside(_PILOT_TOLERANCE), None)
        start = pilot.theta if pilot else None
    with np.errstate(all="ignore"):  # a step may overflow, and is then halved
        solution = _iterate(problem, monitor, (problem.start() if start is None else start)[0])
    if solution is None:
        del monitor.history[recorded:]
    return solution


def _iterate(problem: Problem, monitor: Monitor, theta: np.ndarray) -> Solution | None:
    design, loss, goal, l2 = problem.design, problem.loss, monitor.goal, problem.penalty.l2
    rows, live = design.visit(0), slice(None) if problem.all_free else problem.free[0]
    matrix, weights, tile = rows.dense(), rows.weights / design.weight, np.empty((4, 1, rows.size))
    margins, (values, slopes, curvatures) = tile[MARGIN, 0], tile[VALUE:, 0]
    offsets = rows.block.offsets if len(rows.block.offsets) else 0.0
    margins[:], step, moves, lowest = matrix @ theta + offsets, np.zeros(len(theta)), np.zeros(0), np.inf
    for _ in range(_TRIALS):
        design.reads.add(1.0)
        fill_terms(loss.part, rows.block.y, 0.0, tile)
        mean_loss, penalty = float(values.dot(weights)), float((pull := l2 * theta).dot(theta)) / 2
        if not (objective := mean_loss + penalty) < lowest * (1 + _ROUNDING) + goal.rounding:
            if lowest == np.inf:
                return None
            step, moves = step / 2, moves / 2
            theta = theta - step
            margins -= moves
            continue
        if lowest == np.inf:
            goal.set_floor_for(problem, objective)

        gradient, hessian = (slopes * weights).dot(matrix) + pull, rows.gram(curvatures * weights)
        hessian.ravel()[:: len(theta) + 1] += l2
        root, step[live], failed = lapack.dposv(hessian[live][:, live], -gradient[live])
        if failed or objective <= goal.good_enough:
            return None
        lowest, fall, moves = objective, -float(step.dot(gradient)) / 2, matrix.dot(step)
        monitor.record(objective, goal.relative(fall, objective))
        theta = theta + step
        margins += moves

        if (largest := float(np.abs(moves).max())) < (_POLISHED_MOVE if goal.polish else _SMALL_MOVE):
            if (root.diagonal() ** 2 < _LEAST_PIVOT * hessian.diagonal()[live]).any():
                return None
            objective, left, rounding = objective - fall, 2 * largest * fall, _ROUNDING * objective + goal.rounding
            if _WIDE_MARGIN * left + rounding <= goal.allowance(objective, loss.dispersion(mean_loss), penalty):
                monitor.record(objective, gap := goal.relative(left + rounding, objective))
                verdict = gap, can_certify(problem), True, Stop.CONVERGED.value, "Newton's method"
                return Solution(theta[None], objective, *verdict, loss=loss)
    return None
