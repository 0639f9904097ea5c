"""What happens as n grows: the rates of the paper's Table 1, and the Cramér-Rao term that averaging attains."""

import numpy as np
from numpy.typing import ArrayLike

from polyak.bounds.checks import Floats, count, positive
from polyak.bounds.theorems import theorem_numbered
from polyak.errors import InputError

_ROUNDING = 1e-8  # the asymmetry or negative eigenvalue, relative to the largest entry, that a computed matrix may have


def rate(theorem: int, alpha: float, *, quadratic: bool = False, improved: bool = False) -> float | None:
    """Return the β for which a theorem's own quantity is O(n^−β), up to a logarithm, or None if it promises nothing.

    Args:
        alpha: strictly between 0 and 1. At 1 the rate depends on mu·C.
        quadratic: M = 0, which lifts Theorem 3 to 1/n for every alpha.
        improved: the rate of our closed forms instead of the paper's. They differ for Theorems 4 and 5.
    """
    theorem = theorem_numbered(theorem).number
    if positive("alpha", alpha) >= 1:
        raise InputError(f"the rates are for alpha strictly between 0 and 1, got {alpha:g}")
    if theorem in (1, 2):
        return alpha
    if theorem == 8:
        return 1 - alpha
    if theorem == 3:
        return 1.0 if quadratic else min(2 * alpha, 1.0)
    if theorem in (4, 6) and alpha <= 1 / 2:
        return None
    if theorem in (6, 7) or improved:
        return min(alpha, 1 - alpha)
    return min((3 * alpha - 1) / 2, alpha / 2, 1 - alpha) if alpha > 1 / 3 else None


def cramer_rao(hessian: ArrayLike, covariance: ArrayLike, n: float = 1) -> float:
    """Return tr(H⁻¹ΣH⁻¹)/n, to which the average's mean squared error tends. It is no bound at any finite n.

    H is the Hessian of f and Σ the covariance of one gradient, both at θ*. With n = 1 this is `Assumptions.trace`.
    """
    H, covariance = _symmetric("hessian", hessian), _symmetric("covariance", covariance)
    if H.shape != covariance.shape:
        raise InputError(f"the hessian has shape {H.shape} but the covariance has shape {covariance.shape}")
    variances = np.linalg.eigvalsh(covariance)
    if variances[0] < -_ROUNDING * variances[-1]:
        raise InputError("the covariance has a negative eigenvalue")
    try:
        half_inverse = np.linalg.inv(np.linalg.cholesky(H))
    except np.linalg.LinAlgError:
        raise InputError("the hessian must be positive definite: f is not strongly convex at its minimum") from None
    with np.errstate(all="ignore"):
        inverse = half_inverse.T @ half_inverse
        trace = float(np.sum(inverse @ covariance * inverse))
    return (np.inf if np.isnan(trace) else trace) / count("n", n)


def _symmetric(name: str, values: ArrayLike) -> Floats:
    matrix = np.atleast_2d(np.asarray(values, dtype=np.float64))
    finite_square = matrix.size > 0 and matrix.shape == (len(matrix), len(matrix)) and np.isfinite(matrix).all()
    if not (finite_square and np.abs(matrix - matrix.T).max() <= _ROUNDING * np.abs(matrix).max()):
        raise InputError(f"the {name} must be a symmetric matrix of finite numbers")
    return matrix
