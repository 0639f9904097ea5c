"""Rows of the table for softmax and text. Every fit has scikit-learn's default ridge, l2 = 1/n, unless it says so."""

from functools import cache, partial

import numpy as np
import polars as pl
import problems
import scipy.sparse as sp
import snapml
from clock import timed
from contest import Outcome, Row, contest
from scipy.special import logsumexp
from sklearn.feature_extraction.text import TfidfTransformer, TfidfVectorizer
from sklearn.linear_model import LogisticRegression, SGDClassifier

import polyak
from polyak.engine.threads import thread_count

GAP = 1e-3
STEPS = [1, 2, 3, 4, 5, 6, 8, 10, 13, 16, 20, 26, 34, 45, 60, 80, 110, 150]  # epochs or iterations, for the peers


def reuters(classes):
    """The largest classes of Reuters R52, as tf-idf."""
    table = pl.read_csv(problems.DATA / "reuters-r52.csv.gz")
    y = np.unique(table["topic"].to_numpy(), return_inverse=True)[1]
    kept = np.isin(y, np.argsort(-np.bincount(y), kind="stable")[:classes])
    X = TfidfVectorizer(sublinear_tf=True, min_df=2).fit_transform(table.filter(kept)["body"].to_list())
    return X, np.unique(y[kept], return_inverse=True)[1]


def zipf_text(n, words, classes, length, topical, seed=0):
    """Words follow Zipf's law, and a `topical` share of them do so in an order that the class decides."""
    rng, frequencies = np.random.default_rng(seed), 1 / np.arange(1, words + 1)
    y, rows = rng.integers(classes, size=n), np.repeat(np.arange(n), length)
    ranks = rng.choice(words, n * length, p=frequencies / frequencies.sum())
    orders = rng.permuted(np.tile(np.arange(words), (classes, 1)), axis=1)
    columns = np.where(rng.random(n * length) < topical, orders[y[rows], ranks], ranks)
    counts = sp.csr_matrix((np.ones(n * length), (rows, columns)), (n, words))
    return TfidfTransformer(sublinear_tf=True).fit_transform(counts), y


def many_classes(n, width, classes, signal, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, width))
    margins = signal * X @ rng.normal(size=(width, classes)) + rng.gumbel(size=(n, classes))
    return X, np.unique(margins.argmax(axis=1), return_inverse=True)[1]


TOPICS = {
    "R52's 20 largest": cache(partial(reuters, 20)),
    "R8": cache(partial(problems.libsvm, "reuters-r8")),
    "Zipf, 20 classes": cache(partial(zipf_text, 20_000, 30_000, 20, 100, 0.04)),
    "Zipf, 14 classes": cache(partial(zipf_text, 9000, 60_000, 14, 160, 0.02, seed=1)),
}
CLASSES = {
    "300 classes": partial(many_classes, 20_000, 5, 300, 1.0),
    "100 sharp classes": partial(many_classes, 20_000, 5, 100, 3.0),
    "200 classes, 12 columns": partial(many_classes, 10_000, 12, 200, 0.5, seed=1),
}
TWO_CLASSES = {
    **{name: partial(problems.libsvm, name.lower()) for name in ("IMDB", "a9a", "w8a")},
    "Zipf": partial(zipf_text, 100_000, 50_000, 2, 40, 0.05),
    "Zipf, long": partial(zipf_text, 15_000, 100_000, 2, 300, 0.01, seed=1),
}


def objective(X, y, l2, theta):
    z = X @ theta[:, 1:].T + theta[:, 0]
    z = z if len(theta) > 1 else np.column_stack([np.zeros(len(y)), z])
    return np.mean(logsumexp(z, axis=1) - z[np.arange(len(y)), y]) + l2 * (theta[:, 1:] ** 2).sum() / 2


def ladder(model, setting, values, X, y, **fixed):
    def fit(value):
        fitted = model(**fixed, **{setting: value}).fit(X, y)
        intercept = np.ravel(fitted.intercept_)
        return np.column_stack([intercept, np.reshape(fitted.coef_, (len(intercept), -1))])

    return [partial(fit, value) for value in values]


def saga(X, y):
    return {"saga": ladder(LogisticRegression, "max_iter", STEPS[3:], X, y, solver="saga", tol=0, random_state=0)}


def lbfgs(X, y):
    return {"lbfgs": ladder(LogisticRegression, "max_iter", STEPS[7:], X, y, tol=0)}


def stochastic(X, y):
    snap = {"regularizer": 1.0, "fit_intercept": True, "n_jobs": thread_count(), "tol": 1e-12}
    sgd = {"loss": "log_loss", "alpha": 1 / len(y), "tol": None, "random_state": 0}
    return {
        "Snap ML": ladder(snapml.LogisticRegression, "max_iter", STEPS, X, y, **snap),
        "SGDClassifier": ladder(SGDClassifier, "max_iter", STEPS, X, y, **sgd),
    }


def race(name, X, y, rivals):
    loss, l2 = "softmax" if y.max() > 1 else "logistic", 1 / len(y)

    def ours(tol=GAP):
        return polyak.fit(X, y, loss=loss, l2=l2, tol=tol).theta

    goal = objective(X, y, l2, ours(GAP / 100)) * (1 + GAP)
    return contest(name, ours, rivals(X, y), lambda theta: objective(X, y, l2, theta) <= goal, limit=3.0)


def races(loaders, rivals, wanted):
    return (race(name, *loaders[name](), rivals) for name in filter(wanted, loaders))


def defaults(wanted):
    """The peer makes one fit at its own defaults, and polyak chooses the ridge first."""
    for name in filter(wanted, TOPICS):
        X, y = TOPICS[name]()
        polyak.fit(X[::20], y[::20], loss="softmax")  # which loads the compiled loops
        ours = timed(partial(polyak.fit, X, y, loss="softmax"))[0]
        yield Outcome(name, ours, "saga", timed(partial(LogisticRegression(solver="saga").fit, X, y))[0])


ROWS = [
    Row("Softmax on text, choosing the ridge, against one fit", 0.33, defaults),
    Row("Softmax on text, to 1e-3", 2, partial(races, TOPICS, saga)),
    Row("Softmax on a few columns, to 1e-3", 2, partial(races, CLASSES, lbfgs)),
    Row("Two classes, sparse, to 1e-3", 2, partial(races, TWO_CLASSES, stochastic)),
]
