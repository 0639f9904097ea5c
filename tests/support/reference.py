"""The objective and its minimum by NumPy, SciPy and Clarabel, sharing no code with the library."""

import clarabel
import numpy as np
import scipy.sparse as sp
from scipy import optimize, special


class JudgeError(Exception):
    """The reference could not find the minimum, so it can vouch for nothing."""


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
    """The least objective that other solvers find from `start`, on standardised columns."""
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
        values, slopes = values_and_slopes(loss, y, Z @ theta.T + np.atleast_2d(np.transpose(offset)).T)
        return shares @ values + (ridge * theta**2).sum() / 2, (slopes.T * shares) @ Z + ridge * theta

    if loss.kinked:
        return _kinked_minimum(loss, Z, y, shares, ridge, lasso, offset, start[0], lower)
    best = _split_lbfgs(smooth, start, lasso, lower)
    if lasso.any() or lower is not None or (loss.name == "softmax" and ridge.any()):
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
    least, bounds = both(first)[0], optimize.Bounds(0, upper.ravel())
    for _ in range(5):  # down an exponential tail its memory goes stale, and it stops early
        with np.errstate(all="ignore"):
            first = optimize.minimize(both, first, jac=True, bounds=bounds, options=options).x
        before, least = least, np.fmin(both(first)[0], least)
        if not least < before * (1 - 1e-4):
            break
    return least


def _newton(loss, Z, y, shares, ridge, offset, smooth, theta):
    value, gradient = smooth(theta)
    for _ in range(200):
        hessian = _hessian(loss, Z, y, shares, offset, theta) + np.diag(np.tile(ridge, len(theta)))
        size = np.sqrt(hessian.diagonal()) + 1e-150
        scaled, slopes = hessian / size / size[:, None], gradient.ravel() / size
        # Separated rows far down their tails curve the loss so little that the first cut-off takes them for rounding.
        steps = (np.linalg.lstsq(scaled, slopes, rcond=cut)[0] / size for cut in (1e-13, 1e-15))
        with np.errstate(all="ignore"):
            points = (theta - 0.5**k * step.reshape(theta.shape) for step in steps for k in range(30))
            trials = ((point, *smooth(point)) for point in points)
            better = next((trial for trial in trials if trial[1] < value), None)
        if better is None:
            break
        theta, value, gradient = better
    return value


def _hessian(loss, Z, y, shares, offset, theta):
    if loss.name != "softmax":
        return (Z.T * shares * terms(loss, y, Z @ theta[0] + offset)[2]) @ Z
    p = special.softmax(Z @ theta.T + np.atleast_2d(np.transpose(offset)).T, axis=1).T
    return np.block([[(Z.T * shares * a * ((j == k) - b)) @ Z for k, b in enumerate(p)] for j, a in enumerate(p)])


def _kinked_minimum(loss, Z, y, shares, ridge, lasso, offset, start, lower):
    """The minimum as a quadratic programme. It raises unless an objective and a lower bound agree.

    Rows that `start` leaves far from their kink are first taken as straight lines, which lie under their loss.
    """
    low, high = np.broadcast_arrays(*((-y, 1 - y) if loss.name == "hinge" else (-loss.level, 1 - loss.level)), y)[:2]
    residuals = Z @ start + offset - (2 * y - 1 if loss.name == "hinge" else y)

    def exact(move):
        theta, r = start + move, residuals + Z @ move
        return shares @ np.maximum(low * r, high * r) + ridge @ theta**2 / 2 + lasso @ np.abs(theta)

    best, null = exact(0 * start), exact(-start)
    unit, order = max(best, 1e-9 * null), np.argsort(np.abs(residuals) / (np.abs(Z).sum(axis=1) + 1e-300))
    sizes = np.sqrt(shares @ Z**2 + ridge) + lasso
    per_move = np.divide(unit / (high - low).max(), sizes, out=np.zeros(len(sizes)), where=sizes > 0)
    whole = [(len(y), stretch) for stretch in (1, 1e-3, 1e3)]
    for count, stretch in ((3 * len(start) + 200, 1), (12 * len(start) + 800, 1), *whole):
        near, slopes = order[:count], np.where(residuals > 0, high, low)
        slopes[near] = low[near]
        # The variables are the move, each near row's positive part, and each coefficient's magnitude, in units of 1.
        p, m, scale = len(start), len(near), per_move * stretch
        linear = np.r_[
            ((shares * slopes) @ Z + ridge * start) * scale, (shares * (high - low))[near] * unit, lasso * scale
        ]
        constant = shares @ (slopes * residuals) + ridge @ start**2 / 2
        eye, at = sp.eye_array(p), np.divide(start, scale, out=np.zeros(p), where=scale > 0)
        blocks = [[sp.csr_array(Z[near] * scale / unit), -sp.eye_array(m), None], [None, -sp.eye_array(m), None]]
        blocks += [[eye, None, -eye], [-eye, None, -eye]] + [[-eye.tocsr()[1:], None, None]] * (lower is not None)
        limits = np.r_[-residuals[near] / unit, np.zeros(m), -at, at, at[1:] if lower is not None else []]
        needed = np.r_[np.ones(2 * m), lasso, lasso, np.ones(len(limits) - 2 * m - 2 * p)] > 0
        settings = clarabel.DefaultSettings()
        settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel, settings.tol_feas = False, 1e-10, 1e-10, 1e-10
        found = clarabel.DefaultSolver(
            sp.csc_matrix(sp.diags_array(np.r_[ridge * scale**2 / unit, np.zeros(m + p)])),
            linear / unit,
            sp.csc_matrix(sp.block_array(blocks, format="csr")[needed]),
            limits[needed],
            [clarabel.NonnegativeConeT(int(needed.sum()))],
            settings,
        ).solve()
        move = np.array(found.x[:p]) * scale
        if lower is not None:
            move[1:] = np.maximum(move[1:], -start[1:])
        best = np.fmin(best, exact(move))
        if "Solved" in str(found.status) and best - max(constant + unit * found.obj_val_dual, 0) <= 1e-7 * unit:
            return best
    raise JudgeError(f"the quadratic programme ended as {found.status}")
