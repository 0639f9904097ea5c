"""Defaults on tables that are small, redundant or short of events, as many real ones are."""

import numpy as np
import polars as pl
import pytest

import polyak


@pytest.mark.filterwarnings("ignore::polyak.ConvergenceWarning")
def test_curves_of_columns_that_determine_each_other_and_the_target():
    before, after, other = np.random.default_rng(0).integers(0, 30, (3, 600))
    table = pl.DataFrame({"before": before, "after": after, "sum": before + after, "other": other})
    model = polyak.fit(table, after - before, loss="squared", smooth=True)
    np.testing.assert_allclose(model.predict(table), after - before, atol=1e-3)


def test_many_curves_on_few_rows_do_not_pass_through_them_all():
    rng = np.random.default_rng(1)
    X = rng.normal(size=(60, 30))
    y = X[:, :10].sum(axis=1) / 3 + rng.normal(size=60)
    model = polyak.fit(X, y, smooth=True)
    assert model.converged and model.score(X, y)["rmse"] > 0.2


def test_a_kernel_fits_a_class_that_one_flag_decides():
    flags = np.random.default_rng(0).integers(0, 2, (300, 3))
    assert polyak.fit(flags, flags[:, 0], kernel="rbf").score(flags, flags[:, 0])["loss"] < 0.1


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
@pytest.mark.parametrize("is_last", [True, False])
def test_levels_with_many_rows_but_few_events_are_shrunk(loss, is_last):
    rng, n = np.random.default_rng(0), 20_000
    x, site = rng.normal(size=n), {"site": rng.choice(list("abc"), n)}
    ad = {"ad": [f"a{k}" for k in rng.integers(200, size=n)]}
    table = pl.DataFrame({"x": x, **(site | ad if is_last else ad | site)})
    chance = 1 / (1 + np.exp(6 - x))
    model = polyak.fit(table, rng.random(n) < chance, loss=loss)
    assert not len(model.separated) and ("re(ad)" in model.formula) == is_last
    assert np.std(model.margins(table) - x) < 0.4


@pytest.mark.parametrize("formula", ["y ~ x + year | year", "y ~ year + x | firm + year"])
def test_a_column_cannot_be_on_both_sides_of_the_bar(formula):
    table = pl.DataFrame(np.random.default_rng(0).integers(0, 30, (200, 4)), ["y", "x", "firm", "year"])
    with pytest.raises(polyak.InputError, match="year is absorbed"):
        polyak.fit(table, formula=formula)


@pytest.mark.parametrize("loss", ["huber", polyak.Huber(0.05), "quantile"], ids=str)
def test_many_curves_are_kept_under_a_robust_loss(loss):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(700, 1)) + rng.normal(size=(700, 16))
    truth = X[:, :5].sum(axis=1)
    model = polyak.fit(X[:250], truth[:250] + rng.standard_t(4, 250), loss=loss, smooth=True)
    assert np.std(model.predict(X[250:]) - truth[250:]) < 0.2 * truth.std()


def test_a_lasso_finds_columns_that_help_only_together():
    rng = np.random.default_rng(0)
    city = rng.integers(22, size=132)
    flags = np.c_[np.eye(22)[city][:, 1:], rng.normal(size=(132, 3))]
    assert polyak.fit(flags, city == 0, l1="auto").score(flags, city == 0)["accuracy"] == 1


def test_levels_with_a_few_dozen_skewed_amounts_are_shrunk():
    rng = np.random.default_rng(0)
    table = pl.DataFrame({"postcode": rng.integers(100, size=2000), "paid": rng.lognormal(7, 1.6, 2000)})
    assert polyak.fit(table, target="paid", loss="gamma").formula == "paid ~ re(postcode)"


def test_one_curve_follows_a_few_precise_rows():
    x = np.linspace(0, 1, 8)
    table = pl.DataFrame({"x": x, "y": x**2 + 0.01 * np.random.default_rng(0).normal(size=8)})
    assert polyak.fit(table, formula="y ~ s(x)").score(table)["rmse"] < 0.02
