"""`polyak.constants`: the constants of the theorems, for a data set and a loss."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from polyak.api.combinations import Face
from polyak.api.fit import fit_task, open_task
from polyak.api.guarantees.census import Census, CensusTotals
from polyak.api.guarantees.report import Constant, DataConstants, Status
from polyak.api.options import Options, takes_options
from polyak.api.progress import Progress
from polyak.api.task import Task, with_penalty
from polyak.bounds.checks import positive
from polyak.errors import InputError
from polyak.model.model import Model
from polyak.objective.penalty import Penalty
from polyak.objective.problem import Problem
from polyak.solvers.goal import DEFAULT_TOL

_MATRIX_LIMIT = 2000  # parameters, beyond which the eigenvalues would cost more than the fit
_SMOOTH_TOL, _KINKED_TOL = 1e-12, 1e-8  # for the optimum: about as close as each kind of loss can come
_SINGULAR = 1e-10  # an eigenvalue, of a matrix with unit diagonal, that rounding could have made


@takes_options(Face.CONSTANTS)
def constants(data: Any, y: Any = None, *, radius: float | None = None, **options: Any) -> DataConstants:
    """Measure the constants that `polyak.bounds` needs, for SGD from zero on rows drawn with replacement.

    The options are those of `polyak.fit` that describe the data and the objective. With `radius`, the constants
    are for iterates projected on that ball. The work is one accurate fit and one more pass.
    """
    settings = replace(Options.of(y, options, Face.CONSTANTS), inference=None)
    radius = None if radius is None else positive("radius", radius)
    with open_task(data, settings) as (task, progress):
        return measure(*find_optimum(task, progress), radius)


def find_optimum(task: Task, progress: Progress) -> tuple[Problem, Model]:
    """Pose the problem as `fit` does, with its choice of penalty and of columns to hold at zero, and solve it."""
    tol = _KINKED_TOL if task.problem.loss.kinked else _SMOOTH_TOL
    options = replace(task.options, method="auto", passes=None, tol=tol)
    model = fit_task(replace(task, options=options, notes=list(task.notes)), progress)
    if len(model.separated):
        raise InputError("the theorems need a minimiser, but some classes or zero counts are separable; add an `l2`")
    if not (model.converged or model.gap < DEFAULT_TOL):
        raise InputError(f"the constants are measured at the optimum, which was not found: {model.reason}")
    penalty = Penalty.of(task.problem.design.width, model.l2)
    problem = with_penalty(replace(task.problem, loss=model.loss), penalty)
    problem.free[:, 1 + model.aliased] = False
    return replace(problem, design=problem.design.uncentred()), model


def measure(problem: Problem, optimum: Model, radius: float | None) -> DataConstants:
    theta, ridge, rows = optimum.theta, problem.penalty.l2, problem.design.size
    delta0 = float(np.vdot(theta, theta))
    if radius is not None and delta0 > radius**2:
        raise InputError(f"the ball must hold the optimum, whose norm is {delta0**0.5:.4g}; `radius` is {radius:g}")
    moving = problem.movable
    fixed = ~moving & ~np.isin(np.arange(len(moving)), 1 + optimum.aliased)
    with_matrices = problem.outputs == 1 and len(moving) <= _MATRIX_LIMIT and not problem.loss.kinked
    mean_weight = problem.design.weight / rows
    census = Census(problem.loss, theta, ridge * theta, 1.0 * fixed[None], mean_weight, radius, with_matrices)
    sums = problem.design.reduce(census, CensusTotals.merge)
    matrices = sums.matrices[:, moving][:, :, moving] / rows if with_matrices else None

    table = {
        **_row_limits(problem, sums.peaks, radius, whole=not len(optimum.aliased)),
        "mu": _strong_convexity(problem, None if matrices is None else matrices[0], ridge[moving], radius),
        "delta0": Constant(delta0, "estimated", "the squared distance from zero to the optimum"),
        **_noise(problem, sums.noise / rows),
        **_at_optimum(matrices, ridge[moving], census.pull[0, moving]),
    }
    if table["L"].value and table["mu"].value:  # they are equal for one constant column, and rounding may swap them
        table["mu"] = table["mu"]._replace(value=min(table["mu"].value, table["L"].value))
    return DataConstants(table, optimum, radius)


def _row_limits(problem: Problem, peaks: np.ndarray, radius: float | None, whole: bool) -> dict[str, Constant]:
    """`whole` is false if the lengths of the rows include aliased columns, which never move."""
    loss, ridge = problem.loss, float(problem.penalty.l2.max())
    R, B, L, M = map(float, peaks)
    if ridge:
        L, B = L + ridge, B + ridge * (radius or math.inf)

    def limit(value: float, exact: bool, how: str, why_not: str) -> Constant:
        status: Status = "exact" if exact else "bounded"
        return Constant(value, status, how) if math.isfinite(value) else Constant.unknown(why_not)

    needs_ball = "none is known" if radius else "none is known without a radius"
    return {
        "R": limit(R, whole, "the length of the longest row, counting an intercept's 1", "it overflows"),
        "L": limit(L, loss.quadratic and whole and not ridge, "the most that any row's objective curves",
                   "the loss has a kink" if loss.kinked else f"a limit on the curvature: {needs_ball}"),
        "B": limit(B, False, "the longest gradient of any row", f"a limit on the gradients: {needs_ball}"),
        "M": limit(M, M == 0, "the fastest change in any row's Hessian", "none is known for this loss"),
    }  # fmt: skip


def _strong_convexity(problem: Problem, floor: np.ndarray | None, ridge: np.ndarray, radius: float | None) -> Constant:
    """`floor` lies under the loss's Hessian everywhere. The ridge alone counts only if it covers every parameter."""
    inverse = None if floor is None else _inverse(floor + np.diag(ridge))
    mu = float(ridge.min()) if inverse is None else _least_eigenvalue(inverse)
    if mu > 0:
        status: Status = "exact" if problem.loss.quadratic and inverse is not None else "bounded"
        return Constant(mu, status, f"the least curvature of the objective {'in the ball' if radius else 'anywhere'}")
    free = "the intercept and any exempt columns have no ridge" if ridge.any() else "there is no ridge"
    return Constant.unknown(f"no least curvature can be proved, as {free}")


def _noise(problem: Problem, moments: np.ndarray) -> dict[str, Constant]:
    if problem.loss.kinked:
        return dict.fromkeys(("sigma", "tau"), Constant.unknown("the loss has a kink"))
    return {
        "sigma": Constant(float(moments[0] ** 0.5), "estimated", "the root mean square gradient at the optimum"),
        "tau": Constant(float(moments[1] ** 0.25), "estimated", "the same for the fourth moment"),
    }


def _at_optimum(matrices: np.ndarray | None, ridge: np.ndarray, pull: np.ndarray) -> dict[str, Constant]:
    inverse = None if matrices is None else _inverse(matrices[1] + np.diag(ridge))
    if matrices is None or inverse is None:
        why = f"it needs a smooth loss, one output and at most {_MATRIX_LIMIT:,} parameters"
        unknown = Constant.unknown(why if matrices is None else "the Hessian is singular")
        return {"trace": unknown, "local_mu": unknown}
    covariance = matrices[2] - np.outer(pull, pull)  # at the optimum, the loss's mean gradient is −pull
    trace = max(float(np.sum(inverse @ covariance * inverse)), 0.0)
    return {
        "trace": Constant(trace, "estimated", "tr(H⁻¹ΣH⁻¹) at the optimum"),
        "local_mu": Constant(_least_eigenvalue(inverse), "estimated", "the least curvature at the optimum only"),
    }


def _inverse(matrix: np.ndarray) -> np.ndarray | None:
    """Return None if it is singular. Scaling first keeps a small eigenvalue's digits when columns differ in units."""
    if not (np.isfinite(matrix).all() and matrix.diagonal().min() > 0):
        return None
    scale = matrix.diagonal() ** -0.5
    values, vectors = np.linalg.eigh(matrix * scale * scale[:, None])
    if values[0] < _SINGULAR:
        return None
    root = scale[:, None] * vectors / np.sqrt(values)
    return root @ root.T


def _least_eigenvalue(inverse: np.ndarray) -> float:
    return float(1 / np.linalg.eigvalsh(inverse)[-1])
