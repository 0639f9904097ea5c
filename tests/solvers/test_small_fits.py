"""The solvers of small problems: their answers, the gaps that they claim, and what they leave to others."""

import numpy as np
import pytest
import statsmodels.api as sm
from support import reference
from support.examples import name_of, target

import polyak
from polyak.engine.losses import Binomial, Gamma, Logistic, Poisson, Tweedie

FAMILIES = [
    (Logistic(), sm.families.Binomial()),
    (Binomial(), sm.families.Binomial()),
    (Poisson(), sm.families.Poisson()),
    (Gamma(), sm.families.Gamma(sm.families.links.Log())),
    (Tweedie(), sm.families.Tweedie(var_power=1.5)),
]


def was_small(model):
    return model.plan == ["Newton's method, because the problem is small and smooth."]


@pytest.mark.parametrize(("loss", "family"), FAMILIES, ids=[name_of(loss) for loss, _ in FAMILIES])
@pytest.mark.parametrize("rows", [150, 6000])  # without a pilot, and with one
def test_the_coefficients_are_those_of_statsmodels(loss, family, rows):
    rng = np.random.default_rng(rows)
    X = rng.normal(size=(rows, 4)) * [1, 1e3, 1e-3, 1] + [0, 0, 0, 100]
    y, weights, offset = target(loss, X / X.std(axis=0)), rng.uniform(0.5, 2, rows), rng.normal(size=rows) / 3
    model = polyak.fit(X, y, loss=loss, weights=weights, offset=offset, inference=None)
    theirs = sm.GLM(y, sm.add_constant(X), family, offset, var_weights=weights).fit(tol=1e-14)
    assert was_small(model) and model.converged
    np.testing.assert_allclose(model.theta[0], theirs.params, rtol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_a_loose_fit_is_no_further_off_than_it_claims(seed):
    rng = np.random.default_rng(seed)
    loss, X, l2 = FAMILIES[seed % 5][0], rng.standard_t(4, size=(80, 3)), 10 ** rng.uniform(-4, 0)
    y = target(loss, X, seed)
    model = polyak.fit(X, y, loss=loss, l2=l2, tol=0.1)
    least = reference.minimum(loss, X, y, model.theta, l2=l2)
    assert was_small(model) and model.certified
    assert reference.objective(loss, X, y, model.theta, l2=l2) / least - 1 <= model.gap


def test_an_outlier_that_holds_all_of_a_columns_curvature_is_not_taken_for_the_optimum():
    X = np.random.default_rng(0).normal(size=(300, 2))
    y = 1.0 * (X @ [2, 1] + np.random.default_rng(1).logistic(size=300) > 0)
    model = polyak.fit(np.r_[X, [[1e9, 0]]], np.r_[y, 1], inference=None)
    assert not was_small(model)
    assert (np.diff(model.history.objective) <= 1e-12).all()  # the first attempt leaves no record
    np.testing.assert_allclose(model.theta, polyak.fit(X, y).theta, rtol=1e-3)


@pytest.mark.parametrize(("likeness", "method"), [(1.0, "Cholesky"), (1e-2, "Cholesky"), (1e-6, "QR")])
def test_tiny_ridge_regression_keeps_its_digits_by_either_factorisation(likeness, method):
    rng, l2 = np.random.default_rng(0), 1e-14
    X = rng.normal(size=(200, 1)) + likeness * rng.normal(size=(200, 4))
    y = X @ [1, -2, 3, 4] + likeness * rng.normal(size=200)
    model = polyak.fit(X, y, l2=l2)
    stacked = np.r_[X - X.mean(axis=0), np.sqrt(200 * l2) * np.eye(4)]
    assert method in model.method
    exact = np.linalg.lstsq(stacked, np.r_[y - y.mean(), np.zeros(4)])[0]
    np.testing.assert_allclose(model.coef, exact, rtol=1e-13 / likeness)
