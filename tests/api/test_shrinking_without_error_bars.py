"""A slope that shrinking has biased is named in a fit with no error bars too, and the advice can be followed."""

import numpy as np
import polars as pl
import pytest

import polyak

WIDE, DENSE = (100, 5), (30, 12)  # levels, and rows for each


def clinics(levels, rows, relation, deviation=1.0, seed=0):
    """The true slope of x is 0."""
    rng, level = np.random.default_rng(seed), np.arange(levels).repeat(rows)
    effect, size = rng.normal(size=levels)[level], levels * rows
    x = relation * effect + (1 - relation) * rng.normal(size=levels)[level] + 0.5 * rng.normal(size=size)
    return pl.DataFrame({"g": [f"c{k}" for k in level], "x": x, "y": deviation * effect + rng.normal(size=size)})


def bias_note(model):
    return next((note for note in model.notes if "related to x" in note), "")


@pytest.mark.parametrize("shape", [WIDE, DENSE])
@pytest.mark.parametrize("options", [{"loss": "quantile"}, {"loss": polyak.Quantile(0.8)}, {"inference": None}])
def test_a_biased_slope_is_named(shape, options):
    model = polyak.fit(clinics(*shape, relation=1), formula="y ~ x + re(g)", **options)
    assert model.errors is None and bias_note(model)


@pytest.mark.parametrize(("shape", "deviation"), [(WIDE, 1), (DENSE, 0)])
def test_false_alarms_are_few(shape, deviation):
    tables = (clinics(*shape, 0, deviation, seed) for seed in range(20))
    assert sum(bool(bias_note(polyak.fit(own, formula="y ~ x + re(g)", loss="quantile"))) for own in tables) <= 2


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_a_loss_that_cannot_absorb_is_told_to_add_the_means(loss):
    table = clinics(*WIDE, relation=1)
    model = polyak.fit(table, target="y", loss=loss)
    assert "add each group's mean" in bias_note(model) and "|" not in bias_note(model)
    cured = polyak.fit(table.with_columns(mean=pl.col("x").mean().over("g")), target="y", loss=loss)
    assert abs(cured.coef[0]) < 0.3 < model.coef[0] and not bias_note(cured)


def test_random_scaling_is_recommended_only_where_it_is_accepted():
    table = clinics(*WIDE, relation=0)
    assert "random_scaling" in polyak.fit(table, formula="y ~ x", loss="quantile").why_no_errors
    for options in ({"target": "y"}, {"formula": "y ~ s(x)"}):
        assert 'loss="huber"' in polyak.fit(table, loss="quantile", **options).why_no_errors
        assert polyak.fit(table, loss="huber", **options).errors
