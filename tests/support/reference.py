"""The objective and its minimum in plain NumPy and SciPy, sharing no code with the library."""

import numpy as np
import scipy.sparse as sp
from scipy import optimize, special


def terms(loss, y, z):
    """Value, slope and curvature of a scalar loss. Classes are 0 and 1."""
    name, r, sign = loss.name, z - y, 2 * y - 1
    with np.errstate(over="ignore", invalid="ignore"):
        mean = np.exp(np.clip(z, -700, 700))
        if name == "squared":
            return r**2 / 2, r, np.ones_like(z)
        if name == "logistic":
            return np.logaddexp(0, -sign * z), -sign * special.expit(-sign * z), special.expit(z) * special.expit(-z)
        if name == "binomial":
            p, q = special.expit(z), special.expit(-z)
            surprise = y * np.logaddexp(0, -z) + (1 - y) * np.logaddexp(0, z)
            return surprise - special.entr(y) - special.entr(1 - y), (1 - y) * p - y * q, p * q
        if name == "ridged_logistic":
            p, e = special.expit(z), loss.epsilon
            return np.logaddexp(0, z) - y * z + e * z**2 / 2, p - y + e * z, p * (1 - p) + e
        if name == "poisson":
            return special.xlogy(y, y) - y * z - y + mean, mean - y, mean
        if name == "gamma":
            return y / mean - np.log(y) + z - 1, 1 - y / mean, y / mean
        if name == "tweedie":
            p = loss.power
            value = y ** (2 - p) / ((1 - p) * (2 - p)) - y * mean ** (1 - p) / (1 - p) + mean ** (2 - p) / (2 - p)
            slope = mean ** (2 - p) - y * mean ** (1 - p)
            return value, slope, (2 - p) * mean ** (2 - p) + (p - 1) * y * mean ** (1 - p)
    if name == "huber":
        return special.huber(loss.delta, r), np.clip(r, -loss.delta, loss.delta), 1.0 * (np.abs(r) < loss.delta)
    if name == "quantile":
        slope = (r > 0) - loss.level
        return slope * r, slope * (r != 0), np.zeros_like(z)
    short = np.maximum(0, 1 - sign * z)
    if name == "hinge":
        return short, -sign * (short > 0), np.zeros_like(z)
    assert name == "squared_hinge", f"the reference does not know {name}"
    return short**2, -2 * sign * short, 2.0 * (short > 0)


def values_and_slopes(loss, y, z):
    """For margins z[row, output]."""
    if loss.name == "softmax":
        chosen = np.eye(z.shape[1])[y.astype(int)]
        return special.logsumexp(z, axis=1) - (chosen * z).sum(axis=1), special.softmax(z, axis=1) - chosen
    value, slope, _ = terms(loss, y, z[:, 0])
    return value, slope[:, None]


def objective(loss, X, y, theta, l2=0.0, l1=0.0, weights=None, offset=0.0):
    theta = np.atleast_2d(theta)
    w = theta[:, 1:]
    z = X @ w.T + theta[:, 0] + np.reshape(offset, (-1, 1))
    data = np.average(values_and_slopes(loss, y, z)[0], weights=weights)
    return data + (l2 * w**2).sum() / 2 + (l1 * np.abs(w)).sum()


def minimum(loss, X, y, start, l2=0.0, l1=0.0, weights=None, offset=0.0, intercept=True, lower=None):
    """The least objective that SciPy's solvers find from `start`, on standardised columns."""
    X = X.toarray() if sp.issparse(X) else np.asarray(X, float)
    shares = np.ones(len(y)) / len(y) if weights is None else weights / weights.sum()
    centre = np.median(X, axis=0) * intercept
    scale = np.sqrt(shares @ (X - centre) ** 2 + l2)
    scale[scale == 0] = 1
    Z = np.column_stack([np.full(len(y), float(intercept)), (X - centre) / scale])
    start = np.atleast_2d(start)
    start = np.column_stack([start[:, 0] + start[:, 1:] @ centre, start[:, 1:] * scale])
    ridge, lasso = np.r_[0, l2 / scale**2], np.r_[0, l1 / scale]

    def smooth(theta):
        values, slopes = values_and_slopes(loss, y, Z @ theta.T + np.reshape(offset, (-1, 1)))
        return shares @ values + (ridge * theta**2).sum() / 2, (slopes.T * shares) @ Z + ridge * theta

    if loss.kinked and not ridge.any() and lower is None:
        return _linear_programme(loss, Z, y, shares, lasso, offset)
    best = _split_lbfgs(smooth, start, lasso, lower)
    if lasso.any() or lower is not None or loss.kinked or loss.name == "softmax":
        return best
    return min(best, _newton(loss, Z, y, shares, ridge, offset, smooth, start))


def _split_lbfgs(smooth, start, lasso, lower):
    """With theta = plus − minus, the l1 term is linear."""

    def both(parts):
        plus, minus = parts.reshape(2, *start.shape)
        value, gradient = smooth(plus - minus)
        return value + (lasso * (plus + minus)).sum(), np.r_[lasso + gradient, lasso - gradient].ravel()

    upper = np.full((2, *start.shape), np.inf)
    if lower is not None:
        assert lower == 0
        upper[1, :, 1:] = 0
    first = np.r_[np.maximum(start, 0), np.maximum(-start, 0)].ravel()
    options = {"maxiter": 300, "ftol": 1e-15, "gtol": 1e-14}
    with np.errstate(all="ignore"):
        found = optimize.minimize(both, first, jac=True, bounds=optimize.Bounds(0, upper.ravel()), options=options)
    return np.fmin(both(found.x)[0], both(first)[0])


def _newton(loss, Z, y, shares, ridge, offset, smooth, theta):
    value, gradient = smooth(theta)
    for _ in range(40):
        hessian = (Z.T * shares * terms(loss, y, Z @ theta[0] + offset)[2]) @ Z + np.diag(ridge)
        size = np.sqrt(hessian.diagonal()) + 1e-150
        step = np.linalg.lstsq(hessian / size / size[:, None], gradient[0] / size, rcond=1e-13)[0] / size
        with np.errstate(all="ignore"):
            trials = ((theta - 0.5**k * step, *smooth(theta - 0.5**k * step)) for k in range(30))
            better = next((trial for trial in trials if trial[1] < value), None)
        if better is None:
            break
        theta, value, gradient = better
    return value


def _linear_programme(loss, Z, y, shares, lasso, offset):
    """The dual: each row's slope is bounded, and the columns' sums of slopes are within the l1 penalty."""
    low, high = (-y, 1 - y) if loss.name == "hinge" else (-loss.level, 1 - loss.level)
    kinks = (2 * y - 1 if loss.name == "hinge" else y) - offset
    size = np.abs(kinks).mean() or 1.0
    sums = optimize.LinearConstraint(Z.T * shares * len(y), -lasso * len(y), lasso * len(y))
    found = optimize.milp(shares * len(y) * kinks / size, constraints=sums, bounds=optimize.Bounds(low, high))
    return -found.fun * size / len(y) if found.success else np.inf
