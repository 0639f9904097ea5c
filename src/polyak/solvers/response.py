"""What the choice of a prior needs of an optimum: to come near it, and to see how it moves under a force."""

from itertools import islice

import numpy as np

from polyak.objective.problem import Point, Problem
from polyak.solvers.descent import Descent
from polyak.solvers.metric import Metric

_NUDGE = 1e-10  # the share by which a nudge raises the objective: far above rounding, and yet a straight line
_LEAST_VALUE = 1e-100  # since an exact fit's objective may round to zero or below
_MOST_STEPS = 200


def settle(descent: Descent, enough: float) -> None:
    """Step at least once, and until the next step would gain under `enough`.

    The descent's goal should be a gap of zero, under which a rounded kink stays as it is.
    """
    for step, _ in enumerate(islice(descent.iterates(), _MOST_STEPS)):
        if step and descent.model.fall < enough:
            return


def respond(
    problem: Problem, point: Point, metric: Metric, force: np.ndarray, start: np.ndarray, tolerance: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the inverse Hessian times the force, and the residual, once the error's energy seems under `tolerance`.

    This is conjugate gradients. Each product with the Hessian is the change of the gradient under a nudge, so it takes
    one ordinary pass.
    """

    def curved(direction: np.ndarray, energy: float) -> np.ndarray:
        length = np.sqrt(_NUDGE * max(point.value, _LEAST_VALUE) / energy)
        return (problem.evaluate(point.theta + length * direction).gradient - point.gradient) / length

    answer, direction, energy = start, np.zeros(force.shape), np.inf
    residual = force - curved(start, abs(float(np.vdot(force, start)))) if start.any() else force
    for _ in range(_MOST_STEPS):
        guess = metric.solve(residual)
        energy, last = float(np.vdot(guess, residual)), energy
        if not energy > tolerance:
            break
        direction = guess + energy / last * direction
        product = curved(direction, energy)
        if not (curvature := float(np.vdot(product, direction))) > 0:
            break
        answer, residual = answer + energy / curvature * direction, residual - energy / curvature * product
    return answer, residual
