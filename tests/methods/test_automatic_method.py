"""Each route that the default method can take, against an independent optimum."""

import numpy as np
import pytest
import scipy.sparse as sp
from support import hostile, reference
from support.examples import EVERY_LOSS, name_of, table, target

import polyak
from polyak.engine.losses import Logistic, Poisson, Squared


def true_gap(model, X, y, **shared):
    shared |= {"l2": model.l2, "l1": model.l1}
    ours = reference.objective(model.loss, X, y, model.theta, **shared)
    assert model.objective == pytest.approx(ours, rel=1e-8)
    return ours / reference.minimum(model.loss, X, y, model.theta, **shared) - 1


def wide(n, d, per_row, seed=0):
    X = sp.random_array((n, d), density=per_row / d, rng=np.random.default_rng(seed), format="csr")
    return X / np.sqrt(per_row / 3)


def one_hot(n, sizes):
    rng = np.random.default_rng(0)
    return sp.hstack([sp.eye_array(size, format="csr")[rng.zipf(1.3, n) % size] for size in sizes], format="csr")


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=name_of)
@pytest.mark.parametrize("penalty", [{"l2": 1e-3}, {"l1": 3e-3}], ids=str)
def test_every_loss_reaches_its_optimum(loss, penalty):
    X = table(600)[0]
    y, weights = target(loss, X), np.random.default_rng(0).uniform(0.5, 2, 600)
    model = polyak.fit(X, y, loss=loss, weights=weights, **penalty)
    assert model.converged
    assert true_gap(model, X, y, weights=weights) <= (model.gap + 1e-9 if model.certified else 1e-6) <= 1.001e-6
    assert model.certified or loss.kinked or loss.name == "softmax"


@pytest.mark.parametrize(
    ("X", "loss", "options", "route"),
    [
        (table(300)[0], Squared(), {"l2": 1e-3}, "QR"),
        (table(60_000)[0], Logistic(), {"l2": 1e-5}, "sampled Hessian"),
        (wide(800, 1200, 20), Logistic(), {"l2": 1e-3}, "dual"),
        (wide(800, 1200, 20), Logistic(), {"l1": 1e-3}, "working sets"),
        (one_hot(2500, [3, 8, 40, 1000]), Poisson(), {"l2": 1e-4}, "diagonal"),
        (np.cumsum(np.random.default_rng(0).normal(size=(60, 900)), axis=1), Poisson(), {"l2": 1e-2}, "row space"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_each_route_is_taken_and_arrives(X, loss, options, route):
    y = target(loss, X)
    model = polyak.fit(X, y, loss=loss, **options)
    assert route in model.method
    assert model.converged
    assert true_gap(model, X, y) <= 1e-6


def test_rare_columns_and_rare_reference_levels_cost_few_passes():
    rng = np.random.default_rng(0)
    level = np.r_[[0] * 6, [1] * 5, rng.integers(2, 8, 80_000)]
    X = np.c_[np.eye(8)[level][:, 1:], rng.normal(size=(len(level), 20))]
    y = target(Logistic(), X)
    y[:11] = np.arange(11) % 2
    model = polyak.fit(X, y, inference=None)
    assert model.passes < 14
    assert true_gap(model, X, y) < 1e-8


def test_one_outlier_does_not_pass_for_convergence():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(5000, 1))
    y = 1.0 * (2 * X[:, 0] + rng.logistic(size=5000) > 0)
    clean = polyak.fit(X, y).coef
    X[np.argmax(y)] = 1e6
    np.testing.assert_allclose(polyak.fit(X, y, tol=1e-3).coef, clean, rtol=0.1)


@pytest.mark.parametrize("ordered", [False, True])
def test_one_pass_lands_well_inside_the_sampling_error(ordered):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150_000, 20)) @ rng.normal(size=(20, 20)) * 10 ** rng.uniform(-2, 2, 20)
    y = target(Logistic(), X)
    X, y = (X[np.argsort(y)], np.sort(y)) if ordered else (X, y)
    model, best = polyak.fit(X, y, passes=1), polyak.fit(X, y).objective
    assert (model.passes, model.converged) == (1, False)
    assert 2 * len(y) * (reference.objective(Logistic(), X, y, model.theta) - best) / 20 < 0.1


@pytest.mark.parametrize("X", [table(60_000)[0], wide(6000, 9000, 20)], ids=["narrow", "wide"])
@pytest.mark.parametrize("passes", [1, 2, 3, 5])
def test_the_passes_are_a_limit(X, passes):
    y = target(Logistic(), X)
    model = polyak.fit(X, y, l2=1e-5, passes=passes, tol=1e-13)
    assert model.passes <= passes
    assert not model.converged
    assert reference.objective(Logistic(), X, y, model.theta, 1e-5) < 0.95 * np.log(2)


@pytest.mark.parametrize("first", [0, 40])
def test_hostile_problems_converge_with_no_false_claim(first):
    assert {
        seed: outcome for seed in range(first, first + 20) if (outcome := hostile.verdict(seed)[0]) != "converged"
    } == {}
