"""Huber's default delta follows the noise, not the signal, however the rows are counted."""

from functools import partial

import numpy as np
import polars as pl
import pytest
import scipy.sparse
import statsmodels.api as sm

import polyak


def with_an_outlier(size, width):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(size, width))
    return X, 20 * X.sum(axis=1) + rng.normal(size=size) + 50 * (np.arange(size) == 0)


@pytest.mark.parametrize(("size", "width"), [(15, 3), (30, 6), (100, 30)])
def test_an_outlier_is_resisted_with_few_rows_for_each_column(size, width):
    X, y = with_an_outlier(size, width)
    model = polyak.fit(X, y, loss="huber")
    assert 0.5 < model.loss.delta < 3
    assert model.coef == pytest.approx(sm.RLM(y, sm.add_constant(X)).fit().params[1:], abs=0.5)


@pytest.mark.parametrize("size", [6, 15])
def test_weights_give_the_delta_of_repeated_rows(size):
    (X, y), counts = with_an_outlier(size, 3), 2 + np.arange(size) % 3
    repeated = polyak.fit(X.repeat(counts, axis=0), y.repeat(counts), loss="huber")
    assert polyak.fit(X, y, loss="huber", weights=counts).loss.delta == pytest.approx(repeated.loss.delta)


def wide_sparse(rng):
    X = scipy.sparse.random_array((10_000, 2100), density=0.005, rng=rng, data_sampler=rng.normal, format="csr")
    return X, X @ rng.normal(0, 5, 2100)


def five_of(size, width, rng):
    X = rng.normal(size=(size, width))
    return X, 10 * X[:, :5].sum(axis=1)


@pytest.mark.parametrize(
    ("make", "options"),
    [
        (wide_sparse, {}),
        (partial(five_of, 300, 400), {"l1": "auto"}),
        (partial(five_of, 300, 400), {"l1": 0.2}),
        (partial(five_of, 1000, 5), {"l2": 0.02}),
    ],
    ids=["wide", "chosen lasso", "given lasso", "given ridge"],
)
def test_outliers_are_resisted_in_wide_and_penalised_fits(make, options):
    X, truth = make(rng := np.random.default_rng(0))
    y = truth + rng.normal(size=len(truth)) + 50 * (rng.random(len(truth)) < 0.1)
    model = polyak.fit(X, y, loss="huber", **options)
    assert 1 < model.loss.delta < 4
    assert np.median(np.abs(model.predict(X) - truth)) < 1


@pytest.mark.parametrize("seed", [2, 9, 10])
def test_rows_in_the_tails_do_not_inflate_the_error_bars_beside_a_curve(seed):
    rng = np.random.default_rng(seed)
    x, z = rng.uniform(size=32), rng.normal(size=32)
    y = 2 * np.sin(4 * x) + 0.5 * z + rng.normal(size=32)
    model = polyak.fit(pl.DataFrame({"x": x, "z": z, "y": y}), formula="y ~ z + s(x)", loss="huber")
    cubic = sm.RLM(y, np.column_stack([z, np.vander(x, 4)])).fit()
    assert 0.5 < model.stderr[0] / cubic.bse[0] < 2


def test_a_curve_beside_many_levels_does_not_chase_outliers():
    rng, pairs = np.random.default_rng(21), np.arange(160) // 2
    _, z = rng.uniform(size=160), rng.normal(size=160)
    noise = rng.normal(size=160) + (rng.random(160) < 0.08) * rng.choice([-15, 15], 160)
    x = rng.lognormal(size=160)
    y = 2 * np.log1p(x) + 0.5 * z + noise + rng.normal(size=160)[pairs]
    table = pl.DataFrame({"x": x, "z": z, "g": pairs, "y": y})
    assert polyak.fit(table, formula="y ~ z + s(x) + re(g)", loss="huber").shrinkage["s(x)"]["df"] < 5
