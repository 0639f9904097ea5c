"""Problems that differ only in their penalties, each solved from where the last one ended."""

from collections.abc import Iterable, Iterator

import numpy as np

from polyak.objective.problem import Problem
from polyak.solvers.active_set import WarmActiveSet, prefers_active_set
from polyak.solvers.descent import Descent
from polyak.solvers.direct import is_tiny
from polyak.solvers.driver import drive
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.newton import prefers_matrix
from polyak.solvers.outliers import despite_outliers
from polyak.solvers.pilot import newton_descent
from polyak.solvers.plan import (
    Stage,
    follow,
    prefers_working_sets,
    solve_by_plan,
    solve_on_all_columns,
)
from polyak.solvers.working_set import WorkingSets

_PATIENCE = 300  # passes from a neighbour's solution, after which the surer solvers get their turn
_PENALTIES = 8  # that one Hessian of a lasso usually serves


def solve_sequence(problems: Iterable[Problem], monitor: Monitor) -> Iterator[Solution]:
    theta, continuation, active = None, _Continuation(), WarmActiveSet()
    sets = [Stage(WorkingSets(continuation, _PENALTIES), "most of a wide lasso's coefficients are zero")]
    resumed = [Stage(active, "the last penalty's factor is at hand"), Stage(solve_on_all_columns, "that was slow")]

    def solve_next(problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution:
        if not active.holds(problem) and prefers_working_sets(problem, monitor):
            return follow(sets, problem, monitor, start)
        if active.holds(problem) or prefers_active_set(problem, _PENALTIES):
            return follow(resumed, problem, monitor, start)
        return (continuation if _continues(problem) and not is_tiny(problem) else solve_by_plan)(
            problem, monitor, start
        )

    for problem in problems:
        solution = despite_outliers(solve_next, problem, monitor, theta)
        theta = solution.theta
        yield solution


def _continues(problem: Problem) -> bool:
    return not problem.loss.kinked and prefers_matrix(problem)


class _Continuation:
    """Newton's method that keeps its Hessian and its last gradient for as long as it is given the same design."""

    descent: Descent | None = None

    def __call__(self, problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution:
        stages = [Stage(self._resume, "the last penalty's Hessian is at hand")] * _continues(problem)
        return follow([*stages, Stage(solve_on_all_columns, "the penalty has changed")], problem, monitor, start)

    def _resume(self, problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution:
        if self.descent and self.descent.problem.design is problem.design:
            self.descent.monitor = monitor
            self.descent.retarget(problem)
        else:
            self.descent = newton_descent(problem, monitor, start)
        solution = drive(self.descent, _PATIENCE)
        self.descent = self.descent if solution.converged else None
        return solution
