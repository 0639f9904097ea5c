"""Streams with few events in each of many levels. The exact fit predicts just as many events as each level had."""

import numpy as np
import polars as pl
import pytest

import polyak

LEVELS = 120


def clicks(rows: int = 80_000) -> tuple[pl.DataFrame, np.ndarray, np.ndarray]:
    rng = np.random.default_rng(0)
    level = rng.integers(LEVELS, size=rows)
    event = rng.random(rows) < np.exp(rng.normal(-5, 0.7, LEVELS))[level]
    return pl.DataFrame({"item": [f"i{k}" for k in level]}), level, event


@pytest.mark.parametrize(("loss", "is_flipped"), [("logistic", False), ("logistic", True), ("poisson", False)])
def test_levels_predict_the_events_that_they_had(loss, is_flipped):
    frame, level, event = clicks()
    learner = polyak.Online(loss).update(frame, (event ^ is_flipped).astype(int))
    chances = np.abs(is_flipped - learner.predict(frame))
    observed, predicted = np.bincount(level, event), np.bincount(level, chances)
    assert predicted.sum() == pytest.approx(observed.sum(), rel=0.04)
    assert np.median(np.abs(predicted - observed) / np.sqrt(observed + 1)) < 0.12
    assert "drifts" not in (learner.model.why_no_errors or "")


def test_a_real_drift_in_rare_events_is_still_reported():
    frame, _, event = clicks()
    later = np.random.default_rng(1).random(len(event)) < np.linspace(0, 0.02, len(event))
    assert "drifts" in polyak.Online("logistic").update(frame, event | later).model.why_no_errors


@pytest.mark.parametrize("levels", [10, 300])
@pytest.mark.parametrize("as_outcomes", [False, True])
def test_a_stream_of_low_rates_over_many_trials_keeps_their_ratio(levels, as_outcomes):
    rng = np.random.default_rng(0)
    ad = np.r_[0, rng.integers(levels, size=9999)]
    clicks = rng.binomial(10_000, 0.001 * (1 + ad % 2))
    rows = {"ad": ad, "y": clicks / 10_000, "trials": np.full(len(ad), 10_000)}
    if as_outcomes:
        rows = {"ad": ad.repeat(2), "y": np.tile([1.0, 0], len(ad)), "trials": np.c_[clicks, 10_000 - clicks].ravel()}
    rates = polyak.Online("binomial", formula="y ~ C(ad)").update(rows, weights="trials").predict({"ad": ad})
    assert [rates[ad % 2 == k].mean() for k in (0, 1)] == pytest.approx([0.001, 0.002], rel=0.05)
