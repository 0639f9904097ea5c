"""One part of the signal or of the noise may be far larger than the rest, which must still be fitted."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from support import hostile

import polyak

pytestmark = pytest.mark.filterwarnings("error::polyak.errors.ConvergenceWarning")


def groups(size, ratio, names=("b", "c", "a")):
    rng = np.random.default_rng(1)
    g = rng.choice(3, size, p=[0.6, 0.39, 0.01])
    return pd.DataFrame({"g": np.array(names)[g], "y": ratio ** (1 - g / 2) * rng.lognormal(size=size)})


@pytest.mark.parametrize("names", ["bca", "abc"], ids=["the quiet group first", "last"])
@pytest.mark.parametrize(("size", "ratio", "level"), [(30_000, 1e4, 0.1), (30_000, 1e6, 0.9), (5000, 1e10, 0.1)])
def test_each_group_gets_its_own_quantile(size, ratio, level, names):
    table = groups(size, ratio, list(names))
    model = polyak.fit(table, formula="y ~ g", loss=polyak.Quantile(level))
    below = (table.y <= model.predict(table)).groupby(table.g)
    errors = (below.mean() - level) / np.sqrt(level * (1 - level) / below.size())
    assert errors.abs().max() < 0.5


def test_a_group_within_hubers_delta_gets_its_mean():
    table = groups(100_000, 1e6)
    quiet = table[table.g == "a"]
    model = polyak.fit(table, formula="y ~ g", loss="huber")
    assert model.loss.delta > quiet.y.max()
    assert model.predict(quiet)[0] == pytest.approx(quiet.y.mean(), abs=0.25 * quiet.y.sem())


@pytest.mark.parametrize("offset", [0, 1e9])
def test_levels_that_are_fitted_exactly_ask_for_no_finer_gap(offset):
    table = groups(30_000, 1.0)
    table.loc[table.g == "a", "y"] = 0.0
    table.loc[:4, "g"] = list("01234")
    model = polyak.fit(table.assign(y=table.y + offset), formula="y ~ g", loss=polyak.Quantile(0.9))
    assert 1e-8 < model.gap <= 1e-6


@pytest.mark.parametrize(("slope", "outlier"), [(1e8, 50), (1e11, 50), (1, 1e9)])
def test_hubers_delta_follows_a_faint_noise(slope, outlier):
    rng = np.random.default_rng(0)
    X = np.c_[rng.normal(size=2000), rng.random(2000) < 0.3]
    rest = rng.normal(size=2000) + outlier * X[:, 1] * (rng.random(2000) < 0.15)
    model = polyak.fit(X, slope * X[:, 0] + rest, loss="huber")
    reference = sm.RLM(np.minimum(rest, 50), sm.add_constant(X)).fit()  # an outlier's size has no say
    assert model.loss.delta == pytest.approx(1.345 * reference.scale, rel=0.1)
    assert model.coef[1] == pytest.approx(reference.params[2], abs=0.03)


def test_hubers_delta_follows_a_faint_noise_beside_outliers_as_large_as_the_signal():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 2))
    y = X.sum(axis=1) + 1e-9 * rng.normal(size=2000) + 5 * (rng.random(2000) < 0.1)
    assert 1e-9 < polyak.fit(X, y, loss="huber").loss.delta < 2e-9


@pytest.mark.parametrize("outlier", [0, 5])
@pytest.mark.parametrize(("offset", "noise"), [(0, 0), (0, 1e-12), (1e9, 0), (1e9, 1e-6), (1e9, 1e-4)])
def test_a_huber_fit_at_the_limit_of_rounding_converges(offset, noise, outlier):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(500, 2))
    y = offset + X @ [0.7, -1.3] + noise * rng.normal(size=500) + outlier * (rng.random(500) < 0.1)
    assert polyak.fit(X, y, loss="huber").coef == pytest.approx([0.7, -1.3], abs=1e-4)


def one_strong_column(strength, size=1000, width=10):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(size, width))
    return X, X[:, :4] @ [strength, 2, -2, 2] + rng.normal(size=size)


@pytest.mark.parametrize(
    ("strength", "shape", "options"),
    [
        (3e4, (), {"l1": "auto"}),
        (1e8, (), {"l1": "auto"}),
        (1e6, (200, 400), {"l1": "auto"}),
        (1e8, (), {"l2": "auto"}),
        (1e7, (), {"l1": "auto", "loss": "huber"}),
        (1e9, (), {"l1": 0.01, "loss": "quantile"}),
        (1e9, (), {"l2": "auto", "loss": "huber"}),
    ],
)
def test_a_chosen_penalty_keeps_small_effects_beside_a_strong_one(strength, shape, options):
    model = polyak.fit(*one_strong_column(strength, *shape), **options)
    assert model.coef[:4] == pytest.approx([strength, 2, -2, 2], rel=0, abs=0.4)


@pytest.mark.parametrize("strength", [3e4, 1e6])
def test_a_path_that_one_column_uses_up_falls_at_every_step_and_says_so(strength):
    path = polyak.path(*one_strong_column(strength, 2000))
    assert path.still_falling and (np.diff(path.cv_loss[1:]) < 0).all()


def test_a_curve_is_found_beside_a_strong_column():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(-3, 3, 1000), "u": rng.normal(size=1000)})
    truth = 1e8 * table.u + np.sin(2 * table.x)
    model = polyak.fit(table.assign(y=truth + rng.normal(size=1000)), formula="y ~ u + s(x)")
    assert np.std(model.predict(table) - truth) < 0.2


@pytest.mark.parametrize("seed", [2247, 2958])
def test_a_search_survives_a_held_out_loss_of_zero(seed):
    assert hostile.verdict(seed)[0] == "converged"
