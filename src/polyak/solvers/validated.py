"""Move the strengths of a penalty's priors to where the loss on other rows is least.

One solve with the Hessian gives that loss's derivative in every strength at once (Bengio 2000), so the search costs
about the same however many terms there are.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.descent import Descent
from polyak.solvers.monitor import Monitor
from polyak.solvers.newton import NewtonModel
from polyak.solvers.response import respond, settle
from polyak.solvers.shrunk.curvature import ShrunkModel

_FIT_ERROR, _RESPONSE_ERROR = 1e-10, 1e-4  # as shares of the objective, and of the response's energy
_REACH, _MOST_FITS = 12.0, 30  # how far a strength's logarithm may move, and in how many fits
_SLACK = 4.0  # the deviation of a prior on each such move, which holds a strength that the rows do not care about
_SETTLED = 0.02  # a slope of the log likelihood, in that logarithm, which is not worth following


def validate_priors(problem: Problem, held: Problem, monitor: Monitor, theta: np.ndarray) -> tuple[Penalty, np.ndarray]:
    """Return the penalty, and its optimum. The search starts from the strengths that the problem has."""
    held = replace(held, penalty=Penalty.of(held.design.width))
    first = held.evaluate(theta, gradient=False).mean_loss
    scale = held.design.size / (problem.loss.dispersion(first) or 1.0)  # from a mean loss to a log likelihood

    def fitted(moves: np.ndarray) -> Descent:
        nonlocal theta
        posed = replace(problem, penalty=problem.penalty.scaled_priors(np.exp(moves)))
        model = ShrunkModel(posed) if posed.penalty.shrunk else NewtonModel(posed, thorough=True)
        settle(descent := Descent(model, monitor.aside(0.0), theta), _FIT_ERROR * descent.point.value)
        theta = descent.point.theta
        return descent

    def criterion(moves: np.ndarray) -> tuple[float, np.ndarray]:
        descent = fitted(moves)
        posed, point, metric = descent.problem, descent.point, descent.model.metric  # type: ignore[attr-defined]
        outcome = held.evaluate(theta)
        force = outcome.gradient
        tolerance = _RESPONSE_ERROR * float(np.vdot(force, metric.solve(force)))
        response, _ = respond(posed, point, metric, force, np.zeros(force.shape), tolerance)
        value = scale * (outcome.mean_loss - first) + moves @ moves / (2 * _SLACK**2)
        return value, moves / _SLACK**2 - scale * _pulls(posed.penalty, theta, response)

    count = len(problem.penalty.blocks) + len(problem.penalty.shrunk)
    limits = {"maxfun": _MOST_FITS, "gtol": _SETTLED, "ftol": _SETTLED**2}
    found = minimize(criterion, np.zeros(count), jac=True, bounds=[(-_REACH, _REACH)] * count, options=limits)
    return fitted(found.x).problem.penalty, theta


def _pulls(penalty: Penalty, theta: np.ndarray, along: np.ndarray) -> np.ndarray:
    """The gradient of each prior at theta, along a direction."""
    blocks = [np.vdot(theta[:, own.parameters] @ own.shape, along[:, own.parameters]) for own in penalty.blocks]
    levels = [np.vdot(theta[:, own.parameters], along[:, own.parameters]) for own in penalty.shrunk]
    return np.r_[blocks, levels] * np.r_[[own.strength for own in penalty.blocks], penalty.ridges]
