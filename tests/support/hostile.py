"""Seeded problems that are legal but awkward, and a verdict on our answer to each."""

import warnings

import numpy as np
import scipy.sparse as sp
from support import reference

import polyak
from polyak.engine.losses import LOSSES


def problem(seed):
    """X, y, the options for `fit`, and the names of the traps that were laid."""
    rng = np.random.default_rng(seed)
    n, d = int(10 ** rng.uniform(1, 4.3)), int(10 ** rng.uniform(0, 2.1))
    if rng.random() < 0.08:
        n, d = int(10 ** rng.uniform(1.5, 3)), int(rng.uniform(520, 800))
    X, traps = rng.normal(size=(n, d)), []

    def lay(trap, chance=0.2):
        if laid := rng.random() < chance:
            traps.append(trap)
        return laid

    if lay("correlated", 0.4):
        X += rng.normal(size=(n, 1)) * 10 ** rng.uniform(-0.5, 2)
    if lay("heavy tails"):
        X *= np.abs(rng.standard_t(1.5, size=(n, d)))
    if lay("mostly zero", 0.8 if d > 500 else 0.3):
        X *= rng.random((n, d)) < 10 ** rng.uniform(-2.5, 0, size=d)
    if lay("binary"):
        X = 1.0 * (X > 0.5)
    signal = X @ (rng.normal(size=d) / (X.std(axis=0) + 1e-9) / np.sqrt(d))
    signal = np.clip((signal - signal.mean()) / (signal.std() + 1e-9) * 10 ** rng.uniform(-1, 0.7), -8, 8)
    if lay("outlier", 0.1):
        X[rng.integers(n), rng.integers(d)] = 10 ** rng.uniform(3, 6)
    if lay("duplicate", 0.15):
        X[:, -1] = X[:, 0]
    if lay("constant", 0.1):
        X[:, rng.integers(d)] = 3.0
    intercept = not lay("no intercept", 0.1)
    if intercept and lay("far from zero", 0.15):
        X[:, rng.integers(d)] += 10 ** rng.uniform(2, 6)
    if lay("mixed units", 0.3):
        X *= 10 ** rng.uniform(-5, 5, size=d)

    name = rng.choice([*LOSSES, "logistic", "squared"])
    y = _target(rng, name, signal - 5 * lay("rare events", 0.1))
    options = {"loss": str(name), "intercept": intercept}
    if lay("weights"):
        options["weights"] = 10 ** rng.uniform(0, rng.uniform(0, 4), size=n)
    if name != "softmax" and lay("offset", 0.1):
        options["offset"] = rng.normal(size=n)
    units = X.std(axis=0) + (X.std(axis=0) == 0) if lay("penalty in the columns' units", 0.5) else 1.0
    kind = rng.choice(["default", "l2", "l2", "l1", "both"])
    if kind in ("l2", "both"):
        options["l2"] = 10 ** rng.uniform(-2, 2) / n * units**2
    if kind in ("l1", "both"):
        options["l1"] = 10 ** rng.uniform(-1.5, 0) / np.sqrt(n) * units
    if name != "softmax" and lay("non-negative", 0.07):
        options["lower"] = 0
    if lay("loose tolerance", 0.3):
        options["tol"] = 1e-3
    if lay("sorted"):
        order = np.argsort(y, kind="stable")
        X, y = X[order], y[order]
    return sp.csr_array(X) if lay("sparse", 0.4) else X, y, options, traps


def _target(rng, name, signal):
    n = len(signal)
    if name == "softmax":
        y = np.argmax(signal[:, None] * [0, 1, -1] + rng.gumbel(size=(n, 3)), axis=1)
        return np.r_[0, 1, 2, y[3:]].astype(float)
    if LOSSES[name].classifies:
        return np.r_[0, 1, (signal + rng.logistic(size=n) > 0)[2:]].astype(float)
    if name == "binomial":
        return np.r_[0.5, rng.binomial(4, 1 / (1 + np.exp(-signal)))[1:] / 4]
    if name == "gamma":
        return np.exp(signal) * rng.gamma(2, size=n)
    if LOSSES[name].log_link:
        return np.r_[1, rng.poisson(np.exp(signal))[1:]] * (rng.gamma(2, size=n) if name == "tweedie" else 1.0)
    return (signal + rng.standard_t(3, size=n)) * 10 ** rng.uniform(-1, 2)


def verdict(seed):
    """ "converged", "stopped short", or a description of a false claim; and the model."""
    X, y, options, _ = problem(seed)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", polyak.ConvergenceWarning)
        model = polyak.fit(X, y, **options, inference=None, threads=1)
    if not np.isfinite(model.theta).all():
        return "not finite", model
    if not model.converged:
        return "stopped short", model
    shared = {"l2": model.l2, "l1": model.l1, "weights": options.get("weights"), "offset": options.get("offset", 0.0)}
    ours = reference.objective(model.loss, X, y, model.theta, **shared)
    best = reference.minimum(
        model.loss, X, y, model.theta, **shared, intercept=options["intercept"], lower=options.get("lower")
    )
    null = reference.objective(model.loss, X, y, 0 * model.theta, **shared)
    if len(columns := model.separated):  # a prior holds these back, and the claim is that all the others are optimal
        others = X @ (model.theta[:, 1:] * ~np.isin(np.arange(X.shape[1]), columns)).T
        held = {"weights": shared["weights"], "offset": (others + np.reshape(shared["offset"], (-1, 1))).squeeze()}
        start = model.theta[:, np.r_[0, columns + 1]]
        ours = reference.minimum(model.loss, X[:, columns], y, start, **held, intercept=options["intercept"])
        ours -= 1e-13 * null  # two runs of the reference towards an optimum at infinity agree no better
    gap = (ours - best) / max(best, 1e-9 * null)
    noise = 2e-8 if model.loss.kinked else 1e-9  # of the reference: its solvers, and sums that it does not centre
    if gap > options.get("tol", 1e-6) + noise:
        return f"false convergence: the gap is {gap:.2g}, reported as {model.gap:.2g}", model
    if model.certified and gap > model.gap + noise:
        return f"false certificate: the gap is {gap:.2g}, certified as {model.gap:.2g}", model
    return "converged", model
