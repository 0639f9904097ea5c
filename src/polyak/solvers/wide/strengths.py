"""Choose the strengths of a penalty's blocks beside wide categories, on the Hessian that eliminating those leaves."""

from dataclasses import replace

import numpy as np

from polyak.objective.problem import Problem
from polyak.solvers.driver import drive
from polyak.solvers.marginal import LEAST_NOISE, SETTLED, TAIL_DAMPING, Dispersion, best_blocks
from polyak.solvers.monitor import Monitor
from polyak.solvers.outliers import has_linear_tails
from polyak.solvers.wide.newton import Elimination, first_system
from polyak.solvers.wide.system import WideSystem

_MOST_FITS, _MOST_ROUNDS = 8, 12  # the rounds of choosing on one fit's Hessian take no pass
_ROUGH = 1e-6  # the tolerance of those fits


def choose_blocks(
    problem: Problem, monitor: Monitor, start: np.ndarray, dispersion: Dispersion, df: float
) -> tuple[Problem, np.ndarray]:
    """Return the problem with its strengths chosen, and a point near its optimum. The levels take `df`."""
    system, narrow_df = first_system(problem, monitor.aside(_ROUGH), start), 0.0
    least = LEAST_NOISE * dispersion(problem, problem.start(), 1.0) or 1e-300
    for _ in range(_MOST_FITS):
        theta = drive(solver := Elimination(system, monitor.aside(_ROUGH))).theta
        system, gains = solver.system, list[float]()
        if has_linear_tails(problem.loss):
            system = WideSystem(system.problem, theta, system, damping=TAIL_DAMPING)
        noise = max(dispersion(system.problem, theta, df + narrow_df), least) / problem.design.weight
        while len(gains) < _MOST_ROUNDS and (not gains or gains[-1] > SETTLED):
            optimum, factor = system.theta + system.newton_step().step, system.factor(system.free)
            penalty, narrow_df, gain = best_blocks(system.problem, factor, theta.ravel(), optimum.ravel(), noise)
            system = system.with_penalty(penalty)
            gains.append(gain)
        if len(gains) == 1:
            break
    return replace(problem, penalty=system.problem.penalty), theta
