"""`polyak.constants`: the constants of the theorems, for a data set and a loss."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from polyak.api.combinations import Face
from polyak.api.fit import open_task
from polyak.api.guarantees.census import Census, CensusTotals
from polyak.api.guarantees.posing import Posed, covered_method, pose_run
from polyak.api.guarantees.report import Constant, DataConstants, Status
from polyak.api.options import Options, takes_options
from polyak.bounds.checks import positive
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows
from polyak.solvers.textbook.run import RowSmoothness
from polyak.solvers.textbook.settings import SGD

_MATRIX_LIMIT = 2000  # parameters, beyond which the eigenvalues would cost more than the fit
_SINGULAR = 1e-10  # an eigenvalue, of a matrix with unit diagonal, that rounding could have made


@takes_options(Face.CONSTANTS)
def constants(
    data: Any, y: Any = None, *, method: str | SGD | None = None, radius: float | None = None, **options: Any
) -> DataConstants:
    """Measure the constants that `polyak.bounds` needs. The work is one accurate fit and a few more passes.

    By default they are for SGD from zero, in the data's own units, on rows drawn uniformly with replacement. With
    method="sgd" they are for the preconditioned run of `polyak.guarantee`, and with an `SGD` object for its settings.
    With `radius`, they are for iterates projected on that ball.
    """
    settings = replace(Options.of(y, options, Face.CONSTANTS), inference=None)
    method = covered_method(SGD() if method is None else method)
    if radius is not None:
        method = replace(method, radius=positive("radius", radius), average=False)
    with open_task(data, settings) as (task, progress):
        return measure(pose_run(task, progress, method))


def measure(posed: Posed) -> DataConstants:
    problem, theta, radius = posed.working, posed.minimiser, posed.method.radius
    ridge, rows, moving = problem.penalty.l2, problem.design.size, problem.movable
    # Only an indicator's square is itself, so any other column that is held still counts towards its row's length.
    fixed = ~moving & ~np.isin(np.arange(len(moving)), 1 + posed.optimum.aliased)
    fixed[1:] &= not posed.method.precondition
    with_matrices = problem.outputs == 1 and len(moving) <= _MATRIX_LIMIT and not problem.loss.kinked
    smoothness = RowSmoothness.of(problem)
    mean = problem.design.reduce(partial(_total, smoothness)) / rows if posed.method.favours_rows else 0.0
    census = Census(problem.loss, theta, ridge * theta, 1.0 * fixed[None], smoothness, mean, radius, with_matrices)
    sums = problem.design.reduce(census, CensusTotals.merge)
    matrices = sums.matrices[:, moving][:, :, moving] / rows if with_matrices else None

    table = {
        **_row_limits(problem, sums.peaks, radius, whole=bool((moving | fixed).all())),
        "mu": _strong_convexity(problem, None if matrices is None else matrices[0], ridge[moving], radius),
        "dimension": Constant(int(problem.free.sum()), "exact", "the number of parameters that move"),
        "delta0": Constant(
            posed.error(posed.start, "dist2"), "estimated", "the squared distance from start to optimum"
        ),
        "gap0": Constant(posed.error(posed.start, "gap"), "estimated", "the gap at the start"),
        **_noise(problem, sums.noise / rows),
        **_at_optimum(matrices, ridge[moving], census.pull[0, moving]),
    }
    if table["L"].value and table["mu"].value:  # they are equal for one constant column, and rounding may swap them
        table["mu"] = table["mu"]._replace(value=min(table["mu"].value, table["L"].value))
    return DataConstants(table, posed.optimum, posed.method)


def _total(smoothness: RowSmoothness, rows: DesignRows) -> float:
    return float(smoothness(rows.block).sum())


def _row_limits(problem: Problem, peaks: np.ndarray, radius: float | None, whole: bool) -> dict[str, Constant]:
    """`whole` is false if the lengths of the rows include columns that never move."""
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
    root = None if floor is None else _inverse_root(floor + np.diag(ridge))
    mu = float(ridge.min()) if root is None else 1 / _largest_eigenvalue(root.T @ root)
    if mu > 0:
        status: Status = "exact" if problem.loss.quadratic and root is not None else "bounded"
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
    root = None if matrices is None else _inverse_root(matrices[1] + np.diag(ridge))
    if matrices is None or root is None:
        why = f"it needs a smooth loss, one output and at most {_MATRIX_LIMIT:,} parameters"
        unknown = Constant.unknown(why if matrices is None else "the Hessian is singular")
        return dict.fromkeys(("trace", "residual", "local_mu"), unknown)
    covariance = matrices[2] - np.outer(pull, pull)  # at the optimum, the loss's mean gradient is −pull
    relative, inverse = root.T @ covariance @ root, root.T @ root  # these are H⁻¹Σ and H⁻¹, in another basis
    return {
        "trace": Constant(max(float(np.vdot(relative, inverse)), 0.0), "estimated", "tr(H⁻¹ΣH⁻¹) at the optimum"),
        "residual": Constant(_largest_eigenvalue(relative) ** 0.5, "estimated", "the least r with Σ ≼ r²H there"),
        "local_mu": Constant(1 / _largest_eigenvalue(inverse), "estimated", "the least curvature at the optimum only"),
    }


def _inverse_root(matrix: np.ndarray) -> np.ndarray | None:
    """Return R such that RRᵀ is the inverse, or None if there is none.

    Scaling first keeps the digits of a small eigenvalue when columns differ in their units.
    """
    if not (np.isfinite(matrix).all() and matrix.diagonal().min() > 0):
        return None
    scale = matrix.diagonal() ** -0.5
    values, vectors = np.linalg.eigh(matrix * scale * scale[:, None])
    if values[0] < _SINGULAR:
        return None
    return scale[:, None] * vectors / np.sqrt(values)


def _largest_eigenvalue(matrix: np.ndarray) -> float:
    return max(float(np.linalg.eigvalsh(matrix)[-1]), 0.0)
