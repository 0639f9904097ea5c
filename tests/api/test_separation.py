"""A coefficient whose optimum is infinite takes a finite value from a weak prior, and the others are untouched."""

import importlib
import warnings
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from scipy.optimize import minimize_scalar

import polyak

LOSSES = ["logistic", "poisson", "tweedie", "softmax"]


def shops(loss, n=600, seed=0):
    """A table in which nothing is ever sold in the shop "m"."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame({"x": rng.normal(size=n), "shop": rng.choice(list("cmrt"), n, p=[0.3, 0.02, 0.4, 0.28])})
    table["day"] = rng.choice(["mon", "tue"], n)
    counts = rng.poisson(np.exp(0.5 * table.x)) * (table.shop != "m")
    return table, np.minimum(counts, {"logistic": 1, "softmax": 2}.get(loss, np.inf)).to_numpy()


@pytest.mark.parametrize(("loss", "family"), [("logistic", sm.families.Binomial()), ("poisson", sm.families.Poisson())])
@pytest.mark.parametrize("form", [np.asarray, sp.csr_array], ids=["dense", "sparse"])
def test_the_prior_sets_the_separated_coefficient_and_no_other(loss, family, form):
    table, y = shops(loss)
    rare, X = (table.shop == "m").to_numpy(), sm.add_constant(table.x.to_numpy())
    model = polyak.fit(form(np.c_[table.x, rare]), y, loss=loss, inference="classical")
    exact = sm.GLM(y[~rare], X[~rare], family).fit()
    assert model.separated.tolist() == [1]
    assert [model.intercept, model.coef[0]] == pytest.approx(exact.params, abs=1e-4)
    assert model.stderr == pytest.approx([exact.bse[1], np.nan], rel=5e-3, nan_ok=True)

    def log_posterior(effect):
        return family.loglike(y[rare], family.fitted(X[rare] @ exact.params + effect)) - (effect / 2.5) ** 2 / 2

    assert model.coef[1] == pytest.approx(minimize_scalar(lambda effect: -log_posterior(effect)).x, abs=1e-3)
    assert model.objective == pytest.approx(model.score(np.c_[table.x, rare], y)["loss"], rel=1e-9)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("interactions", [[], [("shop", "day")]], ids=["plain", "crossed"])
def test_spelling_units_and_copies_do_not_matter(loss, interactions):
    table, y = shops(loss)
    options = {"loss": loss, "interactions": interactions}
    expected = polyak.fit(table, y, **options).predict(table)
    assert expected.min() > 1e-4
    renamed = table.assign(shop=table.shop.replace("m", "a"), day=table.day.replace("mon", "z"), x=1e3 * table.x + 5e4)
    np.testing.assert_allclose(polyak.fit(renamed, y, **options).predict(renamed), expected, rtol=2e-3)
    reordered = y.max() - y if loss in ("logistic", "softmax") else y
    found = polyak.fit(table, reordered, weights=np.full(len(y), 0.01), **options).predict(table)
    np.testing.assert_allclose(
        {"logistic": 1 - found, "softmax": found[..., ::-1]}.get(loss, found), expected, rtol=2e-3
    )
    copies = np.arange(len(y)) % 30 + 1
    np.testing.assert_allclose(
        polyak.fit(table, y, weights=copies, weight_kind="frequency", **options).predict(table),
        polyak.fit(table.loc[table.index.repeat(copies)], y.repeat(copies), **options).predict(table),
        rtol=5e-3,
    )


def test_a_separated_reference_level_leaves_the_contrasts_of_the_others():
    table, y = shops("logistic")
    table["shop"] = table.shop.replace("m", "a")
    others = table.shop != "a"
    model, expected = polyak.fit(table, y), polyak.fit(table[others], y[others])
    assert model.wald({"shop=r": 1, "shop=c": -1}).p == pytest.approx(expected.wald("shop=r").p, rel=0.01)
    bands = model.predict_interval(table)
    np.testing.assert_allclose(bands[others], expected.predict_interval(table[others]), rtol=0.01)
    assert np.isnan(bands[~others]).all()


@pytest.mark.parametrize("n", [500, 60_000])
def test_a_combination_of_columns_can_be_separated(n, tmp_path, monkeypatch):
    rng = np.random.default_rng(1)
    paid, x = rng.normal(size=(2, n))
    late = np.arange(n) < 6
    table = pd.DataFrame({"paid": paid, "due": paid + late * rng.uniform(1, 2, n), "x": x})
    table["y"] = (x + paid > rng.logistic(size=n)) | late
    table.to_parquet(tmp_path / "bills.parquet")
    monkeypatch.setattr("polyak.io.spool.MEMORY_BUDGET", 0)
    model = polyak.fit(tmp_path / "bills.parquet", target="y")
    assert model.separated.tolist() == [0, 1]
    assert model.predict(table[late]).max() < 0.9999
    expected = polyak.fit(table[~late].drop(columns="due"), target="y")
    np.testing.assert_allclose(model.predict(table[~late]), expected.predict(table[~late]), atol=1e-3)


@pytest.mark.parametrize("options", [{"lower": {"x": 0}}, {"l2": {"x": 0.1}}, {"l1": {"x": 0.01}}], ids=str)
def test_a_bound_or_penalty_on_another_column_leaves_the_prior_in_force(options):
    table, y = shops("logistic")
    rare = table[table.shop == "m"].assign(x=0.0)
    assert polyak.fit(table, y, **options).predict(rare) == pytest.approx(polyak.fit(table, y).predict(rare), rel=0.1)


def test_a_class_that_is_absent_from_the_reference_level_or_from_all_others():
    table = pd.DataFrame({"g": ["a"] * 5 + ["b"] * 35})
    y = np.array([0, 0, 0, 0, 1] + [0] * 21 + [1] * 13 + [2])
    found, renamed = (polyak.fit(t, y, loss="softmax").predict(t) for t in (table, table.replace("a", "c")))
    assert found.min() > 1e-3
    np.testing.assert_allclose(found, renamed, rtol=1e-4)


def test_an_outlier_in_other_columns_does_not_move_a_separated_coefficient():
    table, y = shops("logistic")
    y = np.where(table.index == 0, 1, y)
    found, expected = (polyak.fit(table.assign(x=np.r_[far, table.x[1:]]), y).coef for far in (1e9, 50))
    assert found == pytest.approx(expected, abs=0.01)


def test_rare_events_are_not_taken_for_separation():
    rng = np.random.default_rng(2)
    X = rng.normal(size=(20_000, 6))
    X[0, 0] = -1e4
    model = polyak.fit(X, np.isin(np.arange(20_000), np.argsort(X[:, 0])[[-40, -300, -900, -2000]]))
    assert not len(model.separated)


def test_a_zero_cell_in_a_saturated_table_leaves_the_other_cells_exact():
    cells = pd.DataFrame({"a": list("xxyy"), "b": list("uvuv")})
    counts = np.array([12.0, 30, 7, 0])
    model = polyak.fit(cells, counts, loss="poisson", interactions=[("a", "b")])
    assert model.converged
    assert model.predict(cells)[:3] == pytest.approx(counts[:3], rel=0.01)
    assert 0.05 < model.predict(cells)[3] < 2


def test_proportions_separate_at_both_ends():
    dose = pd.DataFrame({"dose": list("aabbccdd")})
    shares = np.array([0, 0, 0.3, 0.4, 0.6, 0.5, 1, 1])
    found = polyak.fit(dose, shares, loss="logistic", weights=np.full(8, 10)).predict(dose)
    assert found[2:6] == pytest.approx([0.35, 0.35, 0.55, 0.55], abs=1e-4)
    assert 0.005 < found[0] < 0.05
    assert 0.95 < found[-1] < 0.995


@pytest.mark.parametrize("options", [{"passes": 1}, {"passes": 10}, {"passes": 20}, {"l1": 1e-3, "exempt": ["shop"]}])
def test_the_prior_also_holds_within_a_budget_and_beside_a_lasso(options):
    rng = np.random.default_rng(7)
    shop, price = np.r_[["a"] * 5, rng.choice(list("bcd"), 595)], rng.normal(size=600)
    table, sold = pd.DataFrame({"shop": shop, "price": price}), (price > rng.logistic(size=600)) & (shop != "a")
    expected = polyak.fit(table, sold).predict(table[:5])
    assert expected.min() > 1e-3
    np.testing.assert_allclose(polyak.fit(table, sold, **options).predict(table[:5]), expected, rtol=0.05)


def test_a_level_with_no_events_gets_credit_for_its_exposure_when_that_is_the_weight_of_a_rate():
    rng, zone = np.random.default_rng(0), np.arange(60) % 4
    years = rng.uniform(100, 500, 60)
    events, X = rng.poisson(0.1 * years) * (zone < 3), np.eye(4)[zone][:, 1:]
    rates = polyak.fit(X, events / years, loss="poisson", weights=years)
    assert rates.predict(X)[zone == 3] @ years[zone == 3] < 2


def test_the_prior_gives_way_if_the_determined_coefficients_need_a_huge_one_beside_them():
    """Only card holders spend. Among the others, a ratio that is all but zero matters, so its coefficient is vast."""
    rng = np.random.default_rng(0)
    spends, income = rng.random(1000) < 0.7, rng.uniform(1, 5, 1000)
    spent = spends * rng.exponential(200, 1000)
    X, card = np.c_[spent, (spent + 1) / income / 1000], spends | (rng.random(1000) < income**2 / 50)
    ridged, model = polyak.fit(X, card), polyak.fit(X, card, l2=0)
    assert np.any(ridged.l2) and ridged.score(X, card)["deviance"] < 0.5 * model.null_deviance
    assert list(model.separated) == [0]
    assert model.deviance < model.score(X, card)["deviance"] < model.deviance + 10 + model.null_deviance / 10


def test_an_empty_cell_of_a_saturated_table_is_separated():
    cells = pd.DataFrame({"a": list("ppqq"), "b": list("rsrs"), "n": [10, 5, 7, 0]})
    model = polyak.fit(cells, formula="n ~ a * b", loss="poisson", inference="classical")
    assert len(model.separated) == 1 and -5 < model.coef[-1] < 0
    np.testing.assert_allclose(model.stderr[:2], np.sqrt([1 / 10 + 1 / 7, 1 / 10 + 1 / 5]), rtol=1e-4)


@pytest.mark.parametrize("seed", [0, 1])
def test_the_prior_holds_every_class_when_a_column_beside_a_curve_separates_them_all(seed):
    x, z = np.random.default_rng(seed).normal(size=(2, 400))
    table = pd.DataFrame({"x": x, "z": z, "y": np.array(list("uvwx"))[np.digitize(x, [-0.7, 0, 0.7])]})
    model = polyak.fit(table, formula="y ~ x + s(z)")
    assert model.converged and list(model.separated) == [0] and np.abs(model.theta).max() < 100
    assert np.mean(model.classify(table) == table.y) > 0.97


@pytest.mark.parametrize("passes", [1, 6])
def test_a_dependent_column_beside_a_separated_one_within_few_passes(passes):
    rng = np.random.default_rng(1)
    X = rng.normal(size=(4000, 4))
    X[:, 2], X[:, 3] = X[:, 0] + X[:, 1], np.arange(4000) < 5
    y = (X[:, 0] > rng.logistic(size=4000)) & (X[:, 3] == 0)
    model = polyak.fit(X, y, passes=passes)
    assert (model.aliased.tolist(), model.separated.tolist()) == ([2], [3]) and model.passes <= passes
    np.testing.assert_allclose(model.coef[:2], sm.Logit(y[5:], sm.add_constant(X[5:, :2])).fit().params[1:], atol=1e-3)


@pytest.mark.parametrize(("gap", "signal", "is_ridged"), [(1e-3, 10, True), (1e-6, 10, False), (1e-3, 1, False)])
def test_a_search_that_stalls_too_early_to_show_separation_gets_a_ridge(monkeypatch, gap, signal, is_ridged):
    """Rounding stalls it on some splits of the soybean diseases, with coefficients in the millions."""
    module = importlib.import_module("polyak.api.fit")

    def stalling(task, problem, *rest, minimise=module.minimise):
        solution = minimise(task, problem, *rest)
        return replace(solution, converged=False, gap=gap) if problem.penalty.is_none else solution

    monkeypatch.setattr(module, "minimise", stalling)
    X = np.random.default_rng(0).normal(size=(500, 3))
    with warnings.catch_warnings(action="ignore", category=polyak.ConvergenceWarning):
        assert np.any(polyak.fit(X[:, :2], X @ [signal, signal, 1] > 0).l2) == is_ridged


@pytest.mark.parametrize("overlap", [0, 0.01])
def test_ordered_classes_beside_many_levels_are_neither_blurred_nor_certain(overlap):
    """The usual prior is far too tight for the steep slopes that tell eight classes apart along one column."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(0, 8, 1500), "z": rng.normal(size=1500), "g": np.arange(1500) % 80})
    table["y"] = (table.x + overlap * rng.normal(size=1500)).clip(0, 7.9).astype(int)
    model = polyak.fit(table[:450], formula="y ~ x + z + re(g)", loss="softmax")
    assert model.score(table[450:])["loss"] < 0.2 and "Separable" in model.notes[0]
