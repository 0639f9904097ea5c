"""Minimise a problem that has wide shrunk categories, where no error bars need them eliminated."""

from functools import partial

import numpy as np

from polyak.objective.problem import Problem
from polyak.solvers.descent import Descent
from polyak.solvers.driver import drive
from polyak.solvers.monitor import Monitor, Solution
from polyak.solvers.outliers import despite_outliers
from polyak.solvers.plan import Stage, follow, solve_on_all_columns
from polyak.solvers.shrunk.curvature import ShrunkModel
from polyak.solvers.smoothing import rounded

_PATIENCE = 1000  # passes, after which the solvers that suit any problem get their turn


def solve_shrunk(problem: Problem, monitor: Monitor, start: np.ndarray) -> Solution:
    stages = [Stage(_descend, "the ridges keep the levels apart"), Stage(solve_on_all_columns, "that was slow")]
    return despite_outliers(partial(follow, stages), problem, monitor, start)


def _descend(problem: Problem, monitor: Monitor, start: np.ndarray | None) -> Solution:
    model = ShrunkModel(rounded(problem))
    return drive(Descent(model, monitor, problem.start() if start is None else start), _PATIENCE)
