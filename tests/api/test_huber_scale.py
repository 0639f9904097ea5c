"""Huber's default delta follows the noise, not the signal, however the rows are counted."""

import numpy as np
import pytest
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
