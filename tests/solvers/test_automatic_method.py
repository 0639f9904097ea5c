"""Each route that the default method can take, against an independent optimum."""

import numpy as np
import pytest
import scipy.sparse as sp
from sklearn.linear_model import LogisticRegression
from support import hostile, reference
from support.examples import EVERY_LOSS, name_of, table, target

import polyak
from polyak.engine.losses import Hinge, Logistic, Poisson, Quantile, Squared
from polyak.engine.threads import thread_count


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
        (table(300)[0], Squared(), {"l2": 1e-3}, "Cholesky"),
        (np.vander(np.linspace(1, 2, 300), 7), Squared(), {"l2": 1e-12}, "QR"),
        (table(60_000)[0], Logistic(), {"l2": 1e-5}, "sampled Hessian"),
        (wide(800, 1200, 20), Logistic(), {"l2": 1e-3, "threads": 1}, "dual"),
        (table(300)[0], Quantile(0.8), {"l1": 1e-2}, "interior"),
        (wide(100, 1200, 200), Hinge(), {"l1": 1e-3}, "interior-point method, on working sets"),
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


@pytest.mark.parametrize(("shape", "most"), [((2500, 2100), 40), ((300, 4500), 25)], ids=str)
def test_a_factor_common_to_wide_dense_columns_costs_few_passes_and_hides_no_gap(shape, most):
    rng = np.random.default_rng(0)
    X = rng.normal(size=shape) + rng.normal(size=(shape[0], 1))
    y, l2 = target(Squared(), X), 0.05 if shape[0] > shape[1] else 1e-3
    model, centred = polyak.fit(X, y, l2=l2, tol=1e-3), X - X.mean(axis=0)
    w = np.linalg.solve(centred @ centred.T + len(y) * l2 * np.eye(len(y)), y - y.mean()) @ centred
    assert model.objective <= 1.001 * reference.objective(Squared(), centred, y, np.r_[y.mean(), w], l2)
    assert model.passes < most


@pytest.mark.parametrize(("threads", "most"), [(1, 60), (2, 25)])
def test_correlated_numbers_beside_a_large_category_cost_few_passes(threads, most):
    if thread_count() < threads:
        pytest.skip("there is only one core")
    rng = np.random.default_rng(0)
    numbers = np.cumsum(rng.normal(size=(6000, 12)) * 0.4 ** np.arange(12), axis=1)
    X = sp.hstack([numbers, one_hot(6000, [5000])], format="csr")
    y = (numbers[:, 11] - numbers[:, 8]) * 1000 + rng.normal(size=6000)
    model = polyak.fit(X, y, l2=[0] * 12 + [1e-3] * 5000, threads=threads)
    assert model.converged
    assert model.passes < most


def test_counts_that_can_be_fitted_exactly_end_quickly():
    X = np.random.default_rng(0).normal(size=(80, 12))
    one_event = polyak.fit(X, X[:, 0] == X[:, 0].max(), loss="poisson")
    assert one_event.converged
    assert "the zeros are separable" in one_event.notes[-1]
    exact = polyak.fit(X, 2000 * np.exp(X[:, 0] / 100), loss="poisson")
    assert exact.converged
    assert exact.passes < 30


@pytest.mark.parametrize("penalty", [{}, {"l2": 1e-3}, {"l1": 1e-3}])
def test_a_wild_start_under_a_log_link_does_not_loosen_the_tolerance(penalty):
    X = (rng := np.random.default_rng(0)).normal(size=(5000, 3))
    y = rng.poisson(np.exp(X[:, 0] / 2))
    cold, wild = (polyak.fit(X, y, loss="poisson", start=start, **penalty) for start in (None, np.r_[0, 12.0, 0, 0]))
    np.testing.assert_allclose(wild.coef, cold.coef, atol=2e-3)
    assert hostile.verdict(1860)[0] == "converged"  # a pilot's start, which one outlying row makes wild


@pytest.mark.parametrize(
    "seed", [63, 80, 98, 910, 1066, 1309, 1635, 2551, 4999, 6877, 7364, 7621, 8308, 8676, 19324, 26927]
)
def test_lassos_corners_and_plateaus_on_dependent_columns_converge(seed):
    assert hostile.verdict(seed)[0] == "converged"


@pytest.mark.parametrize("seed", [7877, 8706])
def test_the_search_reaches_the_infimum_when_every_coefficient_is_separated(seed):
    (X, y, options, _), (outcome, model) = hostile.problem(seed), hostile.verdict(seed)
    assert outcome == "converged"
    model = polyak.fit(X, y, **options | {"l2": 0}, inference=None)  # the default may take a ridge instead
    least = reference.minimum(model.loss, X, y, model.theta, weights=options.get("weights"))
    assert model.history.objective[-1] == pytest.approx(least, rel=1e-6, abs=1e-11)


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


def test_few_dense_rows_go_straight_to_the_row_space():
    X = np.random.default_rng(0).normal(size=(200, 6000))
    y = target(Logistic(), X)
    model, peer = (
        polyak.fit(X, y, l2=0.1, tol=1e-10),
        LogisticRegression(C=0.05, solver="newton-cg", tol=1e-10).fit(X, y),
    )
    assert model.method == "Newton's method in the row space"
    np.testing.assert_allclose(model.coef, peer.coef_[0], atol=1e-6)
