"""Tail quantiles in the diagonal form, against known truths."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import polyak


def pinball(level, residuals):
    return np.maximum(level * residuals, (level - 1) * residuals).mean()


@pytest.mark.parametrize(("half_life", "most_beyond", "most_loss"), [(None, 0.02, 1.25), (5000, 0.03, 1.4)])
@pytest.mark.parametrize("sign", [1, -1])
def test_levels_of_unequal_scales_keep_their_tail(sign, half_life, most_beyond, most_loss):
    rng, shares = np.random.default_rng(5), 1 / np.arange(1, 301)
    medians, endpoints = rng.lognormal(4, 1, 300), rng.choice(300, 140_000, p=shares / shares.sum())
    latencies = medians[endpoints] * rng.lognormal(0, 0.5, len(endpoints))
    table = pl.DataFrame({"endpoint": [f"/e{k}" for k in endpoints], "y": sign * latencies})
    learner = polyak.Online(polyak.Quantile(0.5 + 0.49 * sign), half_life=half_life).update(table[:100_000], "y")
    residuals = (latencies - sign * learner.predict(table))[100_000:]
    least = (latencies - medians[endpoints] * stats.lognorm(0.5).ppf(0.99))[100_000:]
    assert 0.005 < (residuals > 0).mean() < most_beyond
    assert pinball(0.99, residuals) < most_loss * pinball(0.99, least)


def test_steps_that_pass_their_rows_do_not_feed_on_each_other():
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(40_000, 20)), rng.normal(size=40_000)
    y = X @ rng.normal(size=20) + noise
    learner = polyak.Online(polyak.Quantile(0.999), method="diagonal").update(X[:30_000], y[:30_000])
    assert pinball(0.999, (y - learner.predict(X))[30_000:]) < 2 * pinball(0.999, noise - stats.norm.ppf(0.999))
