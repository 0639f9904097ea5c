"""Pose a run of SGD as the theorems see it: a fixed objective in fixed coordinates, a start and a minimiser."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from polyak.api.fit import fit_task
from polyak.api.progress import Progress
from polyak.api.task import Task, with_penalty
from polyak.bounds.theorems import is_gap
from polyak.errors import InputError
from polyak.model.model import Model
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.goal import DEFAULT_TOL
from polyak.solvers.textbook.settings import SGD
from polyak.solvers.textbook.whitening import coordinates_for

_SMOOTH_TOL, _KINKED_TOL = 1e-12, 1e-8  # for the optimum: about as close as each kind of loss can come


class Posed(NamedTuple):
    method: SGD
    problem: Problem  # as `fit` poses it
    optimum: Model
    working: Problem  # on the rows that the method steps on; the rest is in these coordinates
    start: np.ndarray
    minimiser: np.ndarray
    least: float

    @np.errstate(all="ignore")
    def error(self, theta: np.ndarray, quantity: str) -> float:
        """Return the gap or the squared distance at theta. An overflow is infinite."""
        if is_gap(quantity):
            error = self.working.evaluate(theta, gradient=False).value - self.least
        else:
            error = float(np.sum((theta - self.minimiser) ** 2))
        return np.inf if np.isnan(error) else max(error, 0.0)


def covered_method(given: object) -> SGD:
    """Return the method if the theorems cover it. By name, it gets the settings that suit both them and raw columns."""
    method = SGD(precondition=True, sampling="importance") if given == "sgd" else given
    if not isinstance(method, SGD):
        name = getattr(method, "name", method)
        raise InputError(f'the theorems cover plain SGD, not the method {name}: pass method="sgd" or polyak.SGD(...)')
    broken = {
        'independent draws (sampling="replacement" or "importance")': not method.draws_independently,
        "explicit steps (implicit=False)": method.implicit,
        "an average with equal weights (average_power=0)": method.average_power,
    }
    if any(broken.values()):
        raise InputError(f"the theorems assume {' and '.join(filter(broken.get, broken))}")
    return method


def pose_run(task: Task, progress: Progress, method: SGD) -> Posed:
    """Settle the penalty and the columns to hold at zero as `fit` does, and then enter the method's coordinates."""
    optimum = _optimum(task, progress)
    problem = with_penalty(replace(task.problem, loss=optimum.loss), Penalty.of(task.problem.design.width, optimum.l2))
    problem.free[:, 1 + np.r_[optimum.aliased, task.unused].astype(int)] = False
    working, start, change = coordinates_for(problem, method)
    minimiser = change.enter(problem.design.centring.centred(optimum.theta)) * working.free
    least = working.evaluate(minimiser, gradient=False).value
    if method.radius is not None and (reach := max(map(np.linalg.norm, (minimiser, start)))) > method.radius:
        raise InputError(f"the ball must hold the optimum and the start, so `radius` must be at least {reach:.4g}")
    return Posed(method, problem, optimum, working, start, minimiser, least)


def _optimum(task: Task, progress: Progress) -> Model:
    tol = _KINKED_TOL if task.problem.loss.kinked else _SMOOTH_TOL
    options, notes = replace(task.options, method="auto", passes=None, tol=tol), list(task.notes)
    model = fit_task(replace(task, options=options, notes=list(notes)), progress)
    if len(model.separated) and options.l2 is None:
        notes.append("Some coefficients have no finite optimum, so the theorems need a ridge.")
        model = fit_task(replace(task, options=replace(options, l2="auto"), notes=notes), progress)
    if len(model.separated):
        raise InputError("the theorems need a minimiser, but some classes or zero counts are separable; add an `l2`")
    if not (model.converged or model.gap < DEFAULT_TOL):
        raise InputError(f"the constants are measured at the optimum, which was not found: {model.reason}")
    return model
