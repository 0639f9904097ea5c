"""Each loss, under each kind of model, predicts a known truth when weights, offsets and gaps all come at once."""

from functools import cache

import numpy as np
import polars as pl
import pytest

import polyak

ROWS = 1500
MODELS = {
    "smooth": {"formula": "y ~ s(x) + z + re(g)"},
    "absorbed": {"formula": "y ~ x + z | g"},
    "kernel": {"target": "y", "kernel": "rbf"},
    "lasso": {"target": "y", "l1": "auto"},
    "one pass": {"target": "y", "passes": 1},
}
LOSSES = "squared", "huber", "quantile", "logistic", "binomial", "poisson", "gamma", "tweedie"
REFUSED = {("huber", "absorbed"), ("quantile", "absorbed"), ("quantile", "kernel")}


@cache
def problem(loss):
    """Return the rows to fit, new rows, and the true means of those."""
    rng, n = np.random.default_rng(0), 2 * ROWS
    (x, z), offset, g = rng.normal(size=(2, n)), rng.normal(0.3, 0.3, n), rng.integers(5, size=n)
    weights, margin = rng.integers(1, 6, n), 0.7 * x + 0.4 * z + 0.2 * g + offset
    if loss in ("logistic", "binomial"):
        trials, mean = weights if loss == "binomial" else 1, 1 / (1 + np.exp(-margin))
        y = rng.binomial(trials, mean) / trials
    elif loss in ("poisson", "gamma", "tweedie"):
        mean = np.exp(margin)
        y = rng.gamma(3, mean / 3) if loss == "gamma" else rng.poisson(mean)
    else:
        y, mean = margin + rng.standard_t(4, n), margin
    z[:ROWS][rng.random(ROWS) < 0.1] = np.nan
    table = pl.DataFrame({"y": y, "x": x, "z": z, "g": [f"g{k}" for k in g], "offset": offset, "weights": weights})
    return table[:ROWS], table[ROWS:], mean[ROWS:]


@pytest.mark.parametrize("kind", MODELS)
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.filterwarnings("ignore::polyak.UnusualValueWarning")
def test_the_truth_is_found_or_the_model_is_refused(loss, kind):
    old, new, truth = problem(loss)
    options = {"loss": loss, "weights": "weights", "offset": "offset", **MODELS[kind]}
    if (loss, kind) in REFUSED:
        with pytest.raises(polyak.InputError, match=loss):
            polyak.fit(old, **options)
        return
    errors = polyak.fit(old, **options).predict(new) - truth
    assert np.mean(np.abs(errors)) < 0.25 * np.mean(np.abs(truth - truth.mean()))


@pytest.mark.parametrize(
    ("loss", "formula", "noise"),
    [
        ("huber", "y ~ s(x) + re(many)", 1e-3),
        ("squared", "y ~ x + re(many)", 0),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_target_with_next_to_no_noise_is_fitted_quietly(loss, formula, noise):
    rng = np.random.default_rng(0)
    x, many = rng.gamma(2, 10, 2400).round(1), rng.integers(400, size=2400)
    y = x + (many % 7 + noise * rng.normal(size=2400) if noise else 0)
    table = pl.DataFrame({"y": y, "x": x, "many": many.astype(str)})
    model = polyak.fit(table, formula=formula, loss=loss)
    assert np.std(model.predict(table) - y) < max(noise, 1e-6)


def test_curves_that_fit_exactly_converge():
    rng = np.random.default_rng(0)
    table = pl.DataFrame(rng.gamma(2, 10, (2000, 6)).round(1)).with_columns(g=rng.choice(list("abcde"), 2000))
    model = polyak.fit(table.with_columns(y=pl.col("column_0") + pl.col("column_1")), target="y", smooth=True)
    assert model.converged
