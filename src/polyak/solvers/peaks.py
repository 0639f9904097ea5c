"""The second peak of a curve's marginal likelihood, which few rows can have.

A flat curve leaves a wave in the residuals, and beside so much noise the flat curve is the likeliest. So the search
ends there, although a rough curve with little noise may be far likelier still.
"""

from dataclasses import replace

import numpy as np

from polyak.objective.cholesky import Cholesky
from polyak.objective.hessian import Hessian
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.marginal import Dispersion, choose_strengths
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.plan import newton

_FEW_ROWS = 10  # for each coefficient of a curve; with more, the first prior is weak enough to show any wave
_MOST_PARAMETERS = 100  # beyond which a search for each curve would be felt
_FLAT_DF, _ROUGH_SHARE = 4.0, 0.6  # of a curve that is tried again, and its first df then, as a share of its most
_WEAKER = np.geomspace(1e-14, 1, 60)  # the multiples of its strength among which that is looked for
_SAME_PEAK = 0.5  # in log likelihood, by which two searches that end on one peak may differ
_HOPELESS = 6.0  # and by which a rough start may fall short, if a search from it is to be worth its time
_ROUGH, _DAMPING = 1e-4, 0.01  # the tolerance of the trial fits, and the curvature left to a robust loss's tails


def on_highest_peak(
    problem: Problem, found: tuple[Solution, Penalty], monitor: Monitor, dispersion: Dispersion, observations: float
) -> tuple[Solution, Penalty]:
    """Search again from a rough start for each curve that came out nearly straight. The dispersion is estimated."""
    for k in range(len(problem.penalty.blocks) if problem.free.sum() <= _MOST_PARAMETERS else 0):
        solution, penalty = found
        block, size = (blocks := list(penalty.blocks))[k], len(penalty.blocks[k].shape)
        if block.is_independent or not (block.df_at and block.df < _FLAT_DF and observations < _FEW_ROWS * size):
            continue
        misses = np.abs(block.df_at(block.strength * _WEAKER) - _ROUGH_SHARE * min(size, observations))
        blocks[k] = replace(block, strength=float(block.strength * _WEAKER[misses.argmin()]))
        trial = replace(problem, penalty=replace(penalty, blocks=tuple(blocks)))
        start, height = newton(trial, monitor.aside(_ROUGH), solution.theta), _likelihood(problem, *found, observations)
        if _likelihood(problem, start, trial.penalty, observations) < height - _HOPELESS:
            continue
        other = choose_strengths(trial, monitor.aside(_ROUGH), start.theta, dispersion)
        if _likelihood(problem, *other, observations) > height + _SAME_PEAK:
            found = other
    return found


def _likelihood(problem: Problem, solution: Solution, penalty: Penalty, observations: float) -> float:
    """The log marginal likelihood at the best dispersion, by Laplace's method, less a constant."""
    hessian = problem.design.reduce(Hessian.at(problem, solution.theta, _DAMPING).whole)
    penalty.add_curvature(hessian)
    factor = Cholesky(hessian, problem.free.ravel())
    unshrunk = len(factor.live) - sum(len(block.shape) for block in penalty.blocks)
    priors = sum((len(block.shape) - len(block.constraints)) * np.log(block.strength) for block in penalty.blocks)
    objective = max(replace(problem, penalty=penalty).evaluate(solution.theta).value, 1e-300)
    return float(priors - factor.log_determinant() - max(observations - unshrunk, 1) * np.log(objective)) / 2
