"""The diagonal form on targets whose scale is hard to read, against the truths that made them."""

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import mean_tweedie_deviance

import polyak


def share_of_a_constants_loss(truth, predictions, power=1):
    constant = np.full(len(truth), truth.mean())
    ours, theirs = (mean_tweedie_deviance(truth, own, power=power) for own in (predictions, constant))
    return ours / theirs


def levels_and_means(rng, levels):
    x = rng.normal(size=len(levels))
    return pl.DataFrame({"x": x, "level": levels.astype(str)}), np.exp(x / 2 + rng.normal(0, 0.6, 1000)[levels])


@pytest.mark.parametrize("half_life", [None, 1000])
def test_every_fee_of_a_tariff_is_reached(half_life):
    for rng in map(np.random.default_rng, range(4)):
        plans = rng.integers(4, size=6000)
        table = pl.DataFrame({"plan": np.array(list("abcd"))[plans], "x": rng.normal(size=6000)})
        fees = np.array([0, 5, 10, 20.0])[plans]
        learner = polyak.Online("quantile", method="diagonal", half_life=half_life)
        learner.update(table, fees * np.where(rng.random(6000) < 0.05, 0.8, 1))
        assert np.abs(learner.predict(table) - fees).mean() < 0.4


def test_amounts_that_are_sorted_by_their_size_are_followed():
    rng = np.random.default_rng(0)
    sizes = rng.lognormal(0, 0.2, (20_000, 1))
    measures, grades = sizes ** [3, 1, 1] * rng.lognormal(0, 0.01, (20_000, 3)), rng.integers(6, size=20_000)
    X, truth = np.c_[measures, np.eye(6)[grades, 1:]], 1000 * sizes[:, 0] ** 5 * np.exp(grades / 5)
    y = truth * rng.lognormal(0, 0.25, len(X))
    order = np.argsort(y)[:19_000]
    learner = polyak.Online("poisson", method="diagonal").update(X[order], y[order])
    assert share_of_a_constants_loss(truth[order], learner.predict(X[order])) < 0.05


@pytest.mark.parametrize("unit", [1e-4, 1e4])
def test_the_dispersion_is_measured_after_a_run_of_zeros(unit):
    rng = np.random.default_rng(0)
    table, means = levels_and_means(rng, rng.integers(400, size=8000))
    y = unit * means * rng.gamma(8, 1 / 8, 8000) * (np.arange(8000) >= 400)
    learner = polyak.Online("tweedie", method="diagonal").update(table, y)
    assert share_of_a_constants_loss(unit * means, learner.predict(table), 1.5) < 0.04


def test_new_levels_after_a_start_do_not_depend_on_the_unit_of_the_target():
    rng = np.random.default_rng(0)
    table, means = levels_and_means(rng, np.r_[rng.integers(300, size=3000), rng.integers(1000, size=3000)])
    y, margins = rng.poisson(500 * means), []
    for unit in (1.0, 1e-4):
        start = polyak.fit(table[:3000], unit * y[:3000], loss="poisson", l2=0.1 * unit)
        margins += [np.log(polyak.Online(start=start).update(table[3000:], unit * y[3000:]).predict(table) / unit)]
    assert margins[0] == pytest.approx(margins[1], abs=0.01)


@pytest.mark.parametrize("half_life", [None, "auto"])
def test_a_late_first_event_leaves_no_trace_of_the_chunks_or_a_pause(half_life, tmp_path):
    rng = np.random.default_rng(0)
    table, means = levels_and_means(rng, rng.integers(30, size=900))
    table = table.with_columns(y=1e-3 * rng.poisson(means) * (np.arange(900) >= 300))
    whole, parts = (polyak.Online("poisson", method="diagonal", half_life=half_life) for _ in range(2))
    parts.update(table[:290], "y")
    for row in table[290:330].iter_rows(named=True):
        parts.update_one(row, "y")
    parts.save(tmp_path / "learner")
    parts = polyak.Online.load(tmp_path / "learner").update(table[330:], "y")
    assert parts.margins(table) == pytest.approx(whole.update(table, "y").margins(table))
