"""Designs on which a careless cross-validation goes wrong, each judged against the truth that made the data."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy.special import expit

import polyak

LEVELS = 1050
EVERY_LEVEL = pd.DataFrame({"shop": pd.Categorical(np.arange(LEVELS))})


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def effects(rng):
    return rng.normal(size=LEVELS)


@pytest.fixture
def small_sample(monkeypatch):
    monkeypatch.setattr("polyak.api.folds._MOST_ROWS", 8000)


def shops(codes):
    return pd.DataFrame({"shop": pd.Categorical(codes)})


def prior_deviation(model, observations):
    """The standard deviation of the prior that the chosen ridge stands for, if the noise has a dispersion of 1."""
    return (np.max(model.l2) * observations) ** -0.5


@pytest.mark.parametrize("base", [0, -4], ids=["even", "rare"])
def test_copies_of_a_level_are_separate_draws(rng, effects, base, small_sample):
    codes = rng.integers(LEVELS, size=150_000)
    model = polyak.fit(shops(codes), rng.random(len(codes)) < expit(effects[codes] + base))
    assert prior_deviation(model, len(codes)) == pytest.approx(1, rel=0.35)


def test_a_sample_keeps_both_classes_of_the_same_columns(rng, effects, small_sample):
    codes, days = rng.integers(LEVELS, size=150_000), rng.integers(20, size=150_000)
    table = shops(codes).assign(day=pd.Categorical(days))
    model = polyak.fit(table, rng.random(len(codes)) < expit(effects[codes] + rng.normal(size=20)[days]))
    assert prior_deviation(model, len(codes)) == pytest.approx(1, rel=0.35)


def test_a_sample_keeps_a_share_of_every_levels_zeros(rng, effects, small_sample):
    codes = rng.integers(LEVELS, size=150_000)
    claims = rng.poisson(np.exp(effects[codes] / 2 - 1))
    model = polyak.fit(shops(codes), rng.gamma(2 * claims, 0.5), loss="tweedie")
    assert np.std(model.margins(EVERY_LEVEL) - effects / 2) < 0.2  # a constant has 0.5


def test_a_class_that_a_level_determines_is_learnt(rng, effects):
    codes = rng.integers(LEVELS, size=20_000)
    assert polyak.fit(shops(codes), effects[codes] > 0).score(EVERY_LEVEL, effects > 0)["loss"] < 0.015


def test_a_lasso_keeps_the_strong_columns_of_a_factorial(rng, small_sample):
    X, truth = rng.integers(3, size=(60_000, 3)) * 1.0, [0.5, -0.5, 0]
    y = rng.poisson(np.exp(X @ truth))
    for model in polyak.fit(X, y, loss="poisson", l1="auto"), polyak.path(X, y, loss="poisson", strengths=20).best:
        assert model.coef == pytest.approx(truth, abs=0.02)


def test_counts_trials_and_single_rows_get_one_ridge(rng, effects):
    trials = rng.integers(2, 30, LEVELS)
    hits = rng.binomial(trials, expit(effects))
    codes, y, counts = np.tile(np.arange(LEVELS), 2), np.repeat([1, 0], LEVELS), np.r_[hits, trials - hits]
    single = polyak.fit(shops(codes.repeat(counts)), y.repeat(counts))
    assert prior_deviation(single, trials.sum()) == pytest.approx(1, rel=0.35)
    assert polyak.fit(shops(codes), y, weights=counts).l2 == pytest.approx(single.l2, rel=0.02)
    grouped = polyak.fit(EVERY_LEVEL, hits / trials, weights=trials, loss="logistic", categorical="shop")
    assert grouped.l2 == pytest.approx(single.l2, rel=0.06)


def ridge_errors(codes, y, truth, **options):
    """The squared error in the levels' chances under the chosen ridge, and the least under any of a range."""
    levels = sp.eye(len(truth), format="csr")
    models = (polyak.fit(levels[codes], y, l2=l2, **options) for l2 in ("auto", 1e-4, 2e-4, 4e-4, 8e-4, 16e-4))
    chosen, *others = (np.mean((model.predict(levels) - truth) ** 2) for model in models)
    return chosen, min(others)


@pytest.mark.parametrize("kind", ["decay", "log-normal"])
def test_a_heavy_row_is_not_spread_over_the_folds(rng, effects, kind):
    codes, truth = rng.integers(LEVELS, size=25_000), expit(0.6 * effects - 2)
    weights = 0.5 ** np.linspace(0, 10, len(codes)) if kind == "decay" else rng.lognormal(0, 1.5, len(codes))
    chosen, least = ridge_errors(codes, rng.random(len(codes)) < truth[codes], truth, weights=weights)
    assert chosen < 1.2 * least


@pytest.mark.parametrize("form", ["weights", "class weights", "class weights on a table"])
def test_weights_that_restore_dropped_negatives_give_no_target_away(rng, effects, form):
    codes, truth = rng.integers(LEVELS, size=25_000), expit(0.6 * effects - 2)
    y = rng.random(len(codes)) < truth[codes]
    kept = y | (rng.random(len(y)) < 0.1)
    codes, y = codes[kept], y[kept]
    options = {"weights": np.where(y, 1, 10)} if form == "weights" else {"class_weight": {False: 10}}
    if form == "class weights on a table":
        (codes, y), options["weights"] = np.unique([codes, y], axis=1, return_counts=True)
    chosen, least = ridge_errors(codes, y > 0, truth, **options)
    assert chosen < 1.3 * least
    levels = sp.eye(LEVELS, format="csr")
    path = polyak.path(levels[codes], y > 0, penalty="l2", **options)
    assert np.mean((path.best.predict(levels) - truth) ** 2) < 1.3 * least


def test_copies_of_a_measurement_do_not_leak_between_folds(rng):
    X = rng.normal(size=(60, 90))
    y = X @ rng.normal(size=90) / 10 + rng.normal(size=60) > 0
    assert polyak.fit(X.repeat(7, axis=0), y.repeat(7)).l2 == pytest.approx(polyak.fit(X, y).l2)


def test_the_search_crosses_a_flat_stretch_when_most_columns_are_exempt(rng):
    rows, names = 30_000, [f"x{j}" for j in range(5)]
    table = pd.DataFrame(rng.normal(size=(rows, 5)), columns=names).assign(shop=pd.Categorical(np.arange(rows) % 300))
    y = table[names].sum(axis=1) + np.tile(rng.normal(size=300) / 10, rows // 300) + rng.normal(size=rows)
    assert prior_deviation(polyak.fit(table, y, l2="auto", exempt=names), rows) == pytest.approx(0.1, rel=0.5)


def test_frequencies_count_towards_leaving_a_model_unpenalised(rng):
    X, y = rng.normal(size=(50, 30)), rng.normal(size=50)
    assert np.all(polyak.fit(X, y, weights=np.full(50, 40)).l2 > 0)
    assert polyak.fit(X, y, weights=np.full(50, 40), weight_kind="frequency").l2 == 0


def test_a_saturated_table_is_not_penalised():
    cells = pd.DataFrame({"a": list("xxyy"), "b": list("uvuv"), "count": [10, 25, 40, 5]})
    model = polyak.fit(cells, target="count", loss="poisson", interactions=[("a", "b")])
    assert model.predict(cells) == pytest.approx(cells["count"])


def test_a_large_design_in_which_no_column_matters(small_sample):
    table = shops(np.arange(5000).repeat(2))
    assert polyak.fit(table, np.tile([0, 1], 5000), categorical="shop").predict(table) == pytest.approx(0.5)
