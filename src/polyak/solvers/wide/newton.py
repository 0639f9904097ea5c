"""Newton's method for a problem with wide categories, each step of which eliminates them."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from polyak.objective.problem import Problem
from polyak.solvers.driver import Iterate, Solver
from polyak.solvers.line_search import Trial, search
from polyak.solvers.monitor import Monitor
from polyak.solvers.wide.levels import ROUNDING
from polyak.solvers.wide.system import FINE, WideSystem

_ROUGH = 1e-3  # the share of a step's gain that its solve may miss, where the model is not exact anyway
_OF_ALLOWANCE = 0.2  # for an exact model, the share of the allowance, as the narrow columns add to the error
_MOST_STEPS, _TRIALS = 100, 25


def first_system(problem: Problem, monitor: Monitor, start: np.ndarray | None) -> WideSystem:
    """Eliminate the levels at the start, finely enough to show which columns they absorb."""
    theta = problem.start() if start is None else start
    system = WideSystem(problem, theta, near_targets=start is None and problem.loss.log_link)
    if not np.isfinite([system.point.value, system.hessian.sum()]).all():
        problem.design.check_finite()
        raise FloatingPointError
    monitor.goal.set_floor_for(system.problem, system.point.value)
    system.eliminate(FINE, _step_tolerance(system, monitor))
    return system


class Elimination(Solver):
    """Afterwards, `system` has the Hessian of the last iterate."""

    name = "Newton's method with the wide categories eliminated"

    def __init__(self, system: WideSystem, monitor: Monitor, free: np.ndarray | None = None) -> None:
        """`free` marks the narrow parameters that may move, if some have been found redundant."""
        super().__init__(system.problem, monitor)
        self.system, self.free = system, free

    def iterates(self) -> Iterator[Iterate]:
        for _ in range(_MOST_STEPS):
            system, point = self.system, self.system.point
            system.eliminate(_ROUGH, _step_tolerance(system, self.monitor))
            step, gain, error = system.newton_step(self.free)
            if self.problem.loss.quadratic:  # its model is exact, so the step needs no pass to confirm it
                value = max(point.value - gain, 0.0)
                yield Iterate(point.theta + step, value, error, _allowance(system, self.monitor, value))
            elif not system.near_targets:
                allowance = _allowance(system, self.monitor, point.value)
                yield Iterate(point.theta, point.value, 2 * gain + error, allowance, step=step)
            if trial := search(partial(self._try, step), point.value, float(np.vdot(point.gradient, step)), _TRIALS):
                self.system = trial.found
            elif system.near_targets:
                self.system = WideSystem(self.problem, point.theta, system)
            else:
                return

    def _try(self, step: np.ndarray, length: float) -> Trial:
        system = WideSystem(self.problem, self.system.theta + length * step, self.system)
        with np.errstate(all="ignore"):
            return Trial(length, system.point.value, float(np.vdot(system.point.gradient, step)), system)


def _allowance(system: WideSystem, monitor: Monitor, value: float) -> float:
    return monitor.goal.allowance(value, system.problem.loss.dispersion(value))


def _step_tolerance(system: WideSystem, monitor: Monitor) -> float:
    if not (system.problem.loss.quadratic and (value := system.point.value) > 0):
        return _ROUGH
    return max(_OF_ALLOWANCE * _allowance(system, monitor, value) / value, ROUNDING)
