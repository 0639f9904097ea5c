"""Lasso paths of 100 points, against the fastest of adelie, glmnet and, for tall least squares, scikit-learn.

polyak gets the raw columns and its defaults, under which each point is proved to be within 1e-6 of its optimum. The
peers get the same strengths, columns that are already scaled and laid out as they like, and their own default
tolerances. A peer counts however far from the optimum it stops, and polyak must never be further.
"""

import subprocess
import tempfile
from contextlib import suppress
from functools import partial

import numpy as np
import problems
import scipy.sparse as sp
from clock import timed
from contest import Outcome, Row
from path_peers import commands, run_peer, write_problem
from sklearn.linear_model import LassoCV, lasso_path

import polyak

STARTING = 5.0  # seconds in which a peer's process starts and reads its data


def genes(loss, n=500, d=20_000):
    """Twenty of many correlated columns give the target."""
    rng = np.random.default_rng(0)
    X = 0.7 * rng.normal(size=(n, 50))[:, rng.integers(50, size=d)] + rng.normal(size=(n, d))
    margins = X[:, :20] @ rng.normal(size=20)
    numbers = margins + 2 * rng.normal(size=n)
    return X, numbers if loss == "squared" else problems.coin_flips(rng, margins)


def markers(n=1000, d=30_000):
    """Counts of 0, 1 or 2 that are correlated with their neighbours, as genotypes are, of which fifty matter."""
    rng = np.random.default_rng(1)
    latent = rng.normal(size=(d, n))
    for j in range(1, d):
        latent[j] = 0.8 * latent[j - 1] + 0.6 * latent[j]
    X = np.ascontiguousarray(np.digitize(latent.T, [0.0, 1.2]), float)
    return X, X[:, rng.choice(d, 50)] @ rng.normal(size=50) + 3 * rng.normal(size=n)


def earnings():
    X, topic = problems.libsvm("reuters-r8")
    return X, topic == np.bincount(topic).argmax()


def claim_counts():
    return problems.claims()[:2]


WIDE = {
    "genes, squared": partial(genes, "squared"),
    "genes, logistic": partial(genes, "logistic"),
    "imdb, squared": partial(problems.libsvm, "imdb"),
    "imdb, logistic": partial(problems.libsvm, "imdb"),
    "markers, squared": markers,
    "reuters, logistic": earnings,
}
TALL = {
    "flights, squared": problems.flight_delays,
    "flights, logistic": problems.flights,
    "wishart, squared": partial(problems.wishart, 200_000),
    "wishart, logistic": partial(problems.wishart, 200_000),
    "claims, squared": claim_counts,
    "a9a, logistic": partial(problems.libsvm, "a9a"),
}
VALIDATED = {name: (WIDE | TALL)[name] for name in ("genes, logistic", "imdb, squared", "flights, squared")}


def objectives(X, y, loss, strengths, thetas):
    z = X @ thetas[:, 1:].T + thetas[:, 0]
    losses = (z - y[:, None]) ** 2 / 2 if loss == "squared" else np.logaddexp(0, z) - y[:, None] * z
    return losses.mean(axis=0) + strengths * np.abs(thetas[:, 1:]).sum(axis=1)


def scikit_learn(X, y, strengths, folds):
    if folds:
        return LassoCV(alphas=strengths, cv=folds, precompute=True).fit(X, y)
    return lasso_path(X - X.mean(axis=0), y - y.mean(), alphas=strengths, precompute=True)


def outcomes(sets, folds, wanted):
    for name in filter(wanted, sets):
        (X, y), loss = sets[name](), name.split()[-1]
        y, call = np.asarray(y, float), partial(polyak.path, X, y, loss=loss, folds=folds or None)
        path = call()
        ours, scales = timed(call, 2.5)[0], np.broadcast_to(path.models[0].l1 / path.strengths[0], X.shape[1])
        least = np.array([model.objective for model in path.models])
        X = X @ sp.diags_array(1 / scales) if sp.issparse(X) else X / scales
        times = {}
        if loss == "squared" and not sp.issparse(X) and len(y) > X.shape[1]:
            times["scikit-learn"] = timed(partial(scikit_learn, np.asfortranarray(X), y, path.strengths, folds))[0]
        with tempfile.TemporaryDirectory() as folder:
            write_problem(folder, X, y, path.strengths)
            for peer, command in commands().items():
                with suppress(subprocess.TimeoutExpired):  # it is then not the fastest
                    limit = STARTING + min(times.values()) if times else None
                    times[peer], thetas = run_peer(command, folder, loss, folds, limit)
                    theirs = objectives(X, y, loss, path.strengths[: len(thetas)], thetas)
                    if not (least[: len(theirs)] <= theirs * (1 + 1e-6)).all():
                        raise AssertionError(f"{peer} found a lower objective than polyak on {name}")
        if times:
            yield Outcome(name, ours, *min(times.items(), key=lambda pair: pair[1]))


ROWS = [
    Row("lasso path, wide, `folds=None`", 2, partial(outcomes, WIDE, 0)),
    Row("lasso path, tall, `folds=None`", 3, partial(outcomes, TALL, 0)),
    Row("lasso path with its five folds", 2, partial(outcomes, VALIDATED, 5)),
]
