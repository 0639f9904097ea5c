"""Quantile and Huber streams whose targets are mostly tied or fitted exactly, against known truths."""

import numpy as np
import pytest
from scipy import stats

import polyak

LOSSES = {"median": polyak.Quantile(0.5), "upper": polyak.Quantile(0.9), "huber": "huber"}
each_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
each_form = pytest.mark.parametrize("method", ["auto", "diagonal"])


def late_sales(rate, before, after):
    rng = np.random.default_rng(0)
    y = np.r_[rng.poisson(rate, before), rng.poisson(20, after)].astype(float)
    return rng.normal(size=(len(y), 2)), y


@each_loss
@pytest.mark.parametrize("passes", [None, 1])
@pytest.mark.parametrize("kind", ["plane", "tariff", "discounts"])
def test_rows_that_can_be_fitted_exactly_are(kind, passes, loss):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=(6000, 3)), np.eye(4)[rng.integers(4, size=6000)][:, 1:]]
    truth = X @ ([1, 2, 3, 0, 0, 0] if kind == "plane" else [0, 0, 0, 5, 10, 20])
    y = truth * np.where(rng.random(6000) < 0.05 * (kind == "discounts"), 0.8, 1)
    model = polyak.fit(X, y, loss=loss, passes=1) if passes else polyak.Online(loss).update(X, y).model
    assert np.abs(model.predict(X) - truth).mean() < 0.01


@each_loss
@each_form
@pytest.mark.parametrize("half_life", [None, 2000])
@pytest.mark.parametrize("rate", [0, 0.2])
def test_a_stream_leaves_the_ties_that_it_began_with(rate, half_life, method, loss):
    model = polyak.Online(loss, method=method, half_life=half_life).update(*late_sales(rate, 5000, 45_000)).model
    truth = stats.poisson(20).ppf(getattr(loss, "level", 0.5))
    assert model.intercept == pytest.approx(truth, rel=0.03 if half_life else 0.2)
    if loss == "huber":
        assert 1 < model.loss.delta < 50


@each_loss
@each_form
def test_ties_leave_no_trace_of_the_chunks_a_pause_or_the_unit(method, loss, tmp_path):
    X, y = late_sales(0, 5000, 9000)
    whole = polyak.Online(loss, method=method, half_life=2000).update(X, y)
    parts = polyak.Online(loss, method=method, half_life=2000)
    for rows in np.split(np.arange(len(y)), [1, 300, 5000, 5001, 6900, 8950]):
        parts.update(X[rows], y[rows]).save(tmp_path / "learner")
        parts = polyak.Online.load(tmp_path / "learner")
    assert parts.predict(X) == pytest.approx(whole.predict(X), abs=1e-8)
    for unit in (1e-6, 1e6):
        other = polyak.Online(loss, method=method, half_life=2000).update(X, unit * (y + 100))
        assert other.predict(X) / unit - 100 == pytest.approx(whole.predict(X), abs=0.05)


@pytest.mark.parametrize("loss", ["quantile", "huber"])
def test_a_burst_of_wild_rows_does_not_outweigh_the_earlier_ones(loss):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30_000, 2)), rng.normal(size=30_000)
    y[20_000:25_000] = 1e6
    assert polyak.Online(loss).update(X, y).model.intercept == pytest.approx(np.median(y), abs=0.2)


@pytest.mark.parametrize("level", [0.1, 0.9])
def test_rows_on_the_side_that_a_quantile_pulls_from_lightly_do_not_outweigh_the_earlier_ones(level):
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(30_000, 2)), rng.normal(size=30_000)
    y[20_000:] += 100 * np.sign(0.5 - level)
    model = polyak.Online(polyak.Quantile(level)).update(X, y).model
    assert model.intercept == pytest.approx(np.quantile(y, level), abs=0.2)


def test_a_few_first_zeros_leave_a_quantile_its_coverage():
    X, y = late_sales(0, 139, 2000)
    model = polyak.Online(polyak.Quantile(0.9)).update(X, 1000 * y).model
    assert model.intercept == pytest.approx(1000 * np.quantile(y, 0.9), rel=0.03)


@each_form
def test_noise_that_grows_about_the_same_truth_leaves_the_precision_of_the_first_rows(method):
    rng = np.random.default_rng(0)
    X, noise = rng.normal(size=(20_000, 3)), rng.normal(size=20_000) * np.repeat([1, 30], [6000, 14_000])
    model = polyak.Online("quantile", method=method).update(X, X @ [1, 2, 3] + noise).model
    assert model.coef == pytest.approx([1, 2, 3], abs=0.1)
