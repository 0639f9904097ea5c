"""Dual coordinate ascent: its loop against slow twins, and its fits of text against scikit-learn."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.optimize import root
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from support import reference
from support.examples import rows_of, target

import polyak
from polyak.engine.classes import class_lines
from polyak.engine.dual import DualState, SoftmaxDualState, ascend
from polyak.engine.losses import Softmax, Squared
from polyak.engine.rows import frozen
from polyak.io.block import ABSENT


def one_round(rows, y, weights, offsets, loss, state, order):
    ascend(rows, y, weights, offsets, loss.part, state, order.copy(), np.empty(len(order)), -np.inf, len(order))


def documents(n=300, words=1500, classes=9, seed=0):
    """Classes of very different sizes, and ten documents that recur with another class."""
    rng = np.random.default_rng(seed)
    y = np.r_[np.arange(classes), rng.zipf(1.5, n - classes) % classes]
    columns = (rng.zipf(1.3, (n, 30)) + (rng.random((n, 30)) < 0.4) * 100 * y[:, None]) % words
    X = sp.csr_array((rng.random(n * 30) / 5, (np.repeat(np.arange(n), 30), columns.ravel())), (n, words))
    return sp.vstack([X, X[:10]], format="csr"), np.r_[y, (y[:10] + 1) % classes]


def test_visits_solve_each_row_of_least_squares():
    (X, rows), rng = rows_of("sparse"), np.random.default_rng(0)
    y, weights, offsets = map(frozen, (target(Squared(), X), rng.uniform(0.5, 3, len(X)), rng.normal(size=len(X))))
    steps, order = np.linspace(0.1, 1, 38), rng.integers(len(X), size=500)
    U, theta, slopes = np.c_[np.ones(len(X)), X], np.zeros(38), np.zeros(len(X))
    for i in order:
        change = (U[i] @ theta + offsets[i] - y[i] - slopes[i]) / (1 + weights[i] * U[i] ** 2 @ steps)
        slopes[i] += change
        theta -= weights[i] * change * steps * U[i]
    records = np.tile([0, np.nan], (len(X), 1))
    state = DualState(np.zeros((38, 1)), np.zeros((len(X), 1)), records, frozen(steps[1:]), steps[:1])
    one_round(rows, y, weights, offsets, Squared(), state, order)
    np.testing.assert_allclose(state.table[:, 0], theta, atol=1e-12)
    np.testing.assert_allclose(state.slopes[:, 0], slopes, atol=1e-12)


@pytest.mark.parametrize("step", [1e-3, 1.0, 1e3])
def test_a_visit_solves_a_row_of_softmax_at_any_reach(step):
    (X, rows), rng, loss = rows_of("sparse"), np.random.default_rng(0), Softmax(3)
    y, weights = frozen(target(loss, X)), frozen(rng.uniform(0.5, 3, len(X)))
    table, slopes, intercept_steps, scratch = (class_lines(count, 3) for count in (38, len(X), 1, 5))
    table[0], table[:, :3], intercept_steps[0, :3] = -200, rng.normal(size=(38, 3)), step * rng.random(3)
    records = np.tile([0, np.nan], (len(X), 1))
    state = SoftmaxDualState(table, slopes, records, frozen([step]), intercept_steps[0], scratch)
    for i in range(20):
        u, label = np.r_[1, X[i]], np.eye(3)[int(y[i])]
        z, reaches = u @ table[:, :3], weights[i] * (step * X[i] @ X[i] + intercept_steps[0, :3])
        exact = root(lambda new: new - z + reaches * (softmax(new) - label), z, method="lm").x  # noqa: B023
        one_round(rows, y, weights, ABSENT, loss, state, np.array([i, i, i]))
        np.testing.assert_allclose(u @ table[:, :3], exact, atol=1e-6)
        np.testing.assert_allclose(slopes[i, :3], softmax(exact) - label, atol=1e-8)
        assert records[i, 0] == pytest.approx(softmax(exact) @ np.log(softmax(exact)), abs=1e-8)


@pytest.mark.parametrize(("C", "intercept"), [(0.01, True), (10, False), (100, True)])
def test_softmax_on_text_reaches_scikit_learns_optimum_in_few_passes(C, intercept):
    X, y = documents()
    weights = np.random.default_rng(0).uniform(0.2, 3, len(y))
    l2 = 1 / (C * weights.sum())
    peer = LogisticRegression(C=C, fit_intercept=intercept, solver="newton-cg", tol=1e-10).fit(X, y, weights)
    best = reference.objective(Softmax(9), X, y, np.c_[peer.intercept_, peer.coef_], l2, weights=weights)
    for tol in (1e-3, 1e-7):
        model = polyak.fit(X, y, loss="softmax", l2=l2, weights=weights, intercept=intercept, tol=tol)
        assert model.method == "dual coordinate ascent" and model.converged and model.passes < 80
        assert model.certified == (not intercept)
        assert reference.objective(Softmax(9), X, y, model.theta, l2, weights=weights) / best - 1 <= model.gap <= tol


@pytest.mark.parametrize("classes", [2, 9])
def test_raw_columns_with_no_ridge_beside_the_words_reach_the_optimum(classes):
    (words, y), rng = documents(classes=classes), np.random.default_rng(1)
    age = rng.normal(40, 10, len(y)) + 3 * (y % 2)
    others = np.c_[age, age + rng.normal(size=len(y)), rng.normal(2e6, 5, len(y))]
    options = {"loss": "softmax" if classes > 2 else "logistic", "l2": 1e-3, "exempt": [0, 1, 2]}
    model = polyak.fit(sp.hstack([others, words], format="csr"), y, **options)
    assert model.converged and model.plan[0].startswith("Dual")
    whitened = np.linalg.qr(others - others.mean(axis=0))[0] * 1e5  # so large that the peer's ridge misses them
    X = sp.hstack([whitened, words], format="csr")
    peer = LogisticRegression(C=1e3 / len(y), solver="newton-cg", tol=1e-9, max_iter=1000).fit(X, y)
    best = reference.objective(model.loss, X, y, np.c_[peer.intercept_, peer.coef_], 1e-3)
    assert model.objective == pytest.approx(best, rel=2e-6)
