import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
from sklearn.linear_model import Lasso, Ridge

import polyak


def example(n, d):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(n, d)) + rng.normal(size=(n, 1))
    return X, X[:, :4] @ [2, -2, 1, -1] + 3 + rng.normal(size=n)


@pytest.mark.parametrize(("n", "d", "form"), [(400, 20, np.asarray), (80, 600, np.asarray), (80, 600, sp.csr_array)])
def test_a_lasso_path_matches_scikit_learn(n, d, form):
    X, y = example(n, d)
    path = polyak.path(form(X), y, strengths=12, standardize=False, folds=None, tol=1e-10)
    assert not path.coefs[0].any()
    assert path.coefs[1].any()
    for strength, model in zip(path.strengths, path.models, strict=True):
        assert model.converged
        assert model.l1 == strength
        np.testing.assert_allclose(model.coef, Lasso(strength, tol=1e-12, max_iter=10**6).fit(X, y).coef_, atol=1e-4)


def test_a_ridge_path_takes_given_strengths():
    X, y = example(400, 20)
    path = polyak.path(X, y, penalty="l2", strengths=[0.01, 1.0], folds=3)
    np.testing.assert_allclose(path.coefs, [Ridge(400 * l2).fit(X, y).coef_ for l2 in (1.0, 0.01)], atol=1e-8)
    assert path.best is path.models[1]


def test_cross_validation_finds_the_signal_whatever_the_units():
    X, y = example(300, 60)
    units = np.geomspace(1e-3, 1e3, 60)
    path, chosen = polyak.path(X * units, y, strengths=30), polyak.fit(X * units, y, l1="auto")
    assert path.cv_loss.min() == pytest.approx(0.5, rel=0.25)  # half the noise's variance
    for model in (path.best, chosen):
        np.testing.assert_allclose(model.coef * units, np.r_[2, -2, 1, -1, np.zeros(56)], atol=0.3)
        assert (model.coef == 0).sum() > 25
    assert len(path.plot().axes) == 2


@pytest.mark.parametrize("options", [{"l1": 0.1}, {"passes": 3}, {"strengths": [-1.0]}, {"folds": 1}, {"ratio": 2}])
def test_options_that_cannot_apply_are_refused(options):
    with pytest.raises(polyak.InputError, match=next(iter(options))):
        polyak.path(*example(50, 5), **options)


def test_a_path_that_ends_before_the_best_penalty_says_so():
    X, y = example(400, 20)
    short, whole = polyak.path(X, y, strengths=5, ratio=0.3), polyak.path(X, y, strengths=20)
    assert short.still_falling and "still falling" in short.best.notes[-1] and "still falling" in str(short)
    assert not (whole.still_falling or whole.best.notes)


def test_a_path_prints_as_one_line():
    X, y = example(400, 20)
    assert str(polyak.path(X, y, strengths=[1, 0.01], folds=None)) == "<polyak.Path: 2 squared fits, l1 from 1 to 0.01>"
    path = polyak.path(X, y, strengths=[100, 0.4])
    assert str(path).endswith(
        f"least held-out loss {path.cv_loss[1]:.5g} at 0.4, with {sum(path.coefs[1] != 0)} of 20 coefficients>"
    )


def test_a_path_with_hundreds_of_columns_in_use_matches_scikit_learn():
    rng = np.random.default_rng(0)
    X = sp.random_array((1500, 3000), density=0.02, format="csr", rng=rng)
    y = X @ (rng.normal(size=3000) * (rng.random(3000) < 0.1)) + 0.3 * rng.normal(size=1500)
    last = polyak.path(X, y, strengths=30, ratio=0.05, standardize=False, folds=None, tol=1e-10).models[-1]
    assert last.converged and np.count_nonzero(last.coef) > 200
    np.testing.assert_allclose(last.coef, Lasso(last.l1, tol=1e-12, max_iter=10**5).fit(X, y).coef_, atol=1e-4)


def test_a_path_over_a_long_table_matches_scikit_learn_on_its_dummies():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=50_000), **{name: rng.choice(list("abc"), 50_000) for name in "fgh"}})
    y = table.x + (table.f == "a") - 2 * (table.g == "c") + rng.normal(size=50_000)
    dummies = pd.get_dummies(table, dtype=float)
    for model in polyak.path(table, y, strengths=[0.1, 1e-3], folds=None, tol=1e-10).models:
        peer = Lasso(model.l1, tol=1e-10, precompute=True, max_iter=10**5).fit(dummies, y)
        np.testing.assert_allclose(model.predict(table), peer.predict(dummies), atol=1e-4)


@pytest.mark.parametrize("lower", [0, 0.5])
def test_a_column_held_at_its_bound_does_not_set_the_strongest_lasso(lower):
    X, y = example(400, 6)
    X -= X.mean(axis=1, keepdims=True) * 0.9
    y = 3 * X[:, 0] - 40 * X[:, 1]
    top = polyak.path(X, y, lower=lower, strengths=1, standardize=False, folds=None).strengths[0]
    assert top == pytest.approx(((X - X.mean(axis=0)).T @ (y - lower * X.sum(axis=1))).max() / 400, rel=1e-5)
    assert (polyak.fit(X, y, lower=lower, l1=top).coef == lower).all()
    assert (polyak.fit(X, y, lower=lower, l1=0.99 * top).coef > lower).any()


@pytest.mark.parametrize("form", [np.asarray, sp.csr_array])
@pytest.mark.parametrize("indicators", [False, True])
def test_one_column_in_large_units_does_not_empty_a_wide_model(form, indicators):
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((150, 200)) < 0.2) if indicators else rng.normal(size=(150, 200))
    y = X[:, :3].sum(axis=1) + 0.1 * rng.normal(size=150)
    X[:, 10] = 1e6 * rng.normal(size=150)
    for model in (polyak.fit(form(X), y, l1="auto"), polyak.path(form(X), y, strengths=20).best):
        np.testing.assert_allclose(model.coef[:3], 1, atol=0.15)
    assert polyak.path(form(X), y, penalty="l2", strengths=10).best.coef[:3].min() > 0.3


def test_common_and_rare_words_share_a_unit():
    rng = np.random.default_rng(0)
    X = rng.poisson(rng.exponential(size=(400, 1)) * 30 / np.arange(1, 3001) ** 1.2)
    path = polyak.path(sp.csr_array(X), X[:, 5] + rng.normal(size=400), strengths=2, folds=None)
    assert np.ndim(path.models[0].l1) == 0


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_exempt_columns_that_separate_the_classes_leave_no_path(loss):
    X = example(300, 10)[0]
    y = np.digitize(X[:, 0], [0] if loss == "logistic" else [0, 1])
    with pytest.raises(polyak.InputError, match="exempt columns separate"):
        polyak.path(X, y, loss=loss, exempt=["x0"], strengths=5)
    assert polyak.path(X, y, loss=loss, exempt=["x1"], strengths=5).best.converged


@pytest.mark.parametrize("width", [30, 80])
def test_every_route_to_a_lasso_finds_measurements_in_small_units(width):
    rng, units = np.random.default_rng(1), np.r_[0.02, 0.1, np.ones(width - 2)]
    X = rng.normal(size=(50, width))
    X, y = X * units, X[:, :4].sum(axis=1) + 0.5 * rng.normal(size=50)
    fitted = polyak.fit(X, y, l1="auto").coef * units
    assert fitted[:4] == pytest.approx(np.ones(4), abs=0.35)
    assert polyak.fit(pl.DataFrame(X), y, l1="auto").coef * units == pytest.approx(fitted, abs=1e-3)
    assert polyak.path(X, y).best.coef * units == pytest.approx(fitted, abs=0.05)
