"""`guarantee` as a user calls it: on raw columns, with nothing to choose."""

import numpy as np
import polars as pl
import pytest

import polyak


@pytest.fixture(scope="module")
def frame():
    """Mixed units, a rare level, a copied column, gaps, uneven weights and noise of uneven size."""
    rng = np.random.default_rng(0)
    x, z = rng.lognormal(size=400), rng.normal(size=400)
    group = rng.choice(list("abc"), 400, p=[0.7, 0.27, 0.03])
    y = 1e3 * (x + z + (group == "b") + x * rng.normal(size=400))
    columns = {"x": 1e-4 * x, "time": 1.7e9 + 1e3 * z, "twice": 2e-4 * x, "group": group, "w": rng.uniform(0.1, 5, 400)}
    return pl.DataFrame(columns | {"gappy": np.where(rng.random(400) < 0.1, np.nan, rng.normal(size=400)), "y": y})


def test_the_bound_for_least_squares_holds_and_is_sharp(frame):
    report = polyak.guarantee(frame, target="y", weights="w", method="sgd", passes=20, replications=200)
    assert (report.bound.theorem, report.bound.n, report.bound.quantity) == (8, 8000, "gap_avg")
    assert np.all(report.observed - 3 * report.stderr <= report.curve.values)
    assert report.observed[-1] < report.bound.value < 2 * report.observed[-1]
    residuals = [frame["y"].to_numpy() - model.predict(frame) for model in (report.model, report.constants.optimum)]
    assert report.errors[0, -1] == pytest.approx(
        np.average(residuals[0] ** 2 - residuals[1] ** 2, weights=frame["w"]) / 2, rel=1e-4
    )


@pytest.mark.parametrize("confidence", [None, 0.99])
@pytest.mark.parametrize("quantity", [None, "gap_last"])
def test_plan_and_guarantee_agree(frame, confidence, quantity):
    data, asked = {"data": frame, "target": "y", "drop": ["w"]}, {"confidence": confidence, "quantity": quantity}
    report = polyak.guarantee(**data, **asked, passes=100, replications=1)
    best = polyak.bounds.plan(polyak.constants(**data, method="sgd").assumptions, n=40_000, **asked)
    assert (best.C, best.alpha, best.bound.quantity) == (report.method.step, report.method.decay, report.bound.quantity)
    assert report.bound.value == pytest.approx(best.bound.value, rel=0.05)


def test_a_logistic_fit_is_promised_progress_in_every_run():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 3))
    data = X * [1e-3, 1, 1e4] + [5, 0, 0], X[:, 0] + X[:, 2] + rng.logistic(size=2000) > 1
    mean, single = (polyak.guarantee(*data, passes=20, confidence=level) for level in (None, 0.99))
    assert mean.observed[-1] < mean.bound.value < mean.bound.start / 10
    assert single.errors[:, -1].max() < single.bound.value < min(20 * mean.bound.value, single.bound.start)
    np.testing.assert_allclose(polyak.fit(*data, method=mean.method, passes=20).theta, mean.model.theta)


def test_a_separated_level_gets_a_ridge_unless_the_penalty_was_given(frame):
    labelled = frame.with_columns(y=(pl.col("y") > 1500) | (pl.col("group") == "c")).drop("twice")
    report = polyak.guarantee(labelled, target="y", passes=50, replications=2)
    assert "l2" in str(report) and report.observed[-1] < report.bound.value < report.bound.start
    with pytest.raises(polyak.InputError, match="minimiser"):
        polyak.guarantee(labelled, target="y", passes=50, l2=0)


def test_a_cubic_in_the_year_keeps_all_its_directions():
    rng = np.random.default_rng(0)
    year = rng.integers(2015, 2025, (3000, 1)) * 1.0
    y = (year[:, 0] - 2019) ** 3 / 30 + rng.normal(size=3000)
    report = polyak.guarantee(year ** [1, 2, 3], y, passes=50)
    assert report.observed[-1] < report.bound.value < report.bound.start / 100
    assert report.model.objective < 1.01 * np.var(y - np.polynomial.Polynomial.fit(year[:, 0], y, 3)(year[:, 0])) / 2


def test_a_useless_bound_says_so_and_what_to_change(frame):
    raw = polyak.guarantee(frame, target="y", method=polyak.SGD(), passes=2, replications=1)
    assert "worse than not moving at all" in str(raw) and 'method="sgd"' in str(raw)
    short = polyak.guarantee(frame, target="y", passes=1, confidence=0.9999, replications=1)
    assert "more `passes`" in str(short) and "`confidence`" in str(short)


def exact_gap(X, y, step, n):
    """Return the mean gap of preconditioned SGD with importance sampling, over all its possible runs.

    A step acts linearly on (θ − θ*, the sum of those, 1), and so on that vector's second moments.
    """
    U = np.linalg.qr(np.c_[np.ones(len(y)), X])[0] * np.sqrt(len(y))
    (rows, d), best = U.shape, U.T @ y / len(y)
    chances = (1 + np.vecdot(U, U) / d) / 2
    moves, pulls = np.tile(np.eye(2 * d + 1), (rows, 1, 1)), step * U / chances[:, None]
    moves[:, :d, :d] -= pulls[:, :, None] * U[:, None]
    moves[:, :d, -1], moves[:, d:-1, :d] = pulls * (y - U @ best)[:, None], np.eye(d)
    mean_move = np.tensordot(moves * chances[:, None, None] / rows, moves, (0, 0)).swapaxes(1, 2)
    state = np.r_[0, -best[1:], np.zeros(d), 1]
    moments = np.linalg.matrix_power(mean_move.reshape(state.size**2, -1), n) @ np.outer(state, state).ravel()
    return np.trace(moments.reshape(state.size, -1)[d:-1, d:-1]) / (2 * n**2)


@pytest.mark.parametrize("colour", ["red", "white"])
def test_the_bound_on_wine_is_just_above_the_exact_mean_gap(data, colour):
    file = data / f"winequality-{colour}.csv.gz"
    report = polyak.guarantee(file, target="quality", loss="squared", passes=20)
    table = np.loadtxt(file, delimiter=";", skiprows=1)
    exact = exact_gap(table[:, :-1], table[:, -1], report.method.step, report.bound.n)
    assert report.method.decay == 0 and exact < report.bound.value < 1.6 * exact
    assert report.observed[-1] == pytest.approx(exact, abs=4 * report.stderr[-1])
