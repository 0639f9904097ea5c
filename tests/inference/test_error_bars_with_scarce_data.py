"""Error bars where few rows, events or clusters carry the information, and for contrasts of weak coefficients."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from scipy import stats

import polyak
from polyak.inference import clusters
from polyak.io import spool


def panel(sizes, seed=0):
    rng = np.random.default_rng(seed)
    group = np.repeat(np.arange(len(sizes)), sizes)
    level, slope = rng.normal(size=(2, len(sizes)))[:, group]
    x = rng.normal(size=len(group)) + level
    return pd.DataFrame(
        {"x": x, "treated": 1.0 * (group % 2), "group": group, "y": level + slope * x + rng.normal(size=len(x))}
    )


def jackknife(U, y, group):
    """Refit without each cluster in turn."""
    whole, count = np.linalg.lstsq(U, y)[0], group.max() + 1
    steps = np.array([np.linalg.lstsq(U[group != g], y[group != g])[0] - whole for g in range(count)])
    return steps.T @ steps * (count - 1) / count


def satterthwaite(U, group, j):
    """The exact df of the jackknife's variance of coefficient j, for independent errors."""
    solve = np.linalg.pinv(U)
    residual, columns = np.eye(len(U)) - U @ solve, []
    for own in group == np.unique(group)[:, None]:
        columns.append(residual[:, own] @ np.linalg.solve(residual[np.ix_(own, own)], solve[j, own]))
    products = np.array(columns) @ np.array(columns).T
    return products.trace() ** 2 / (products**2).sum()


def test_clusters_get_the_jackknife_from_memory_and_from_files(tmp_path, monkeypatch):
    table = panel(120 // np.arange(1, 21)).sample(frac=1, random_state=0)
    table.to_parquet(tmp_path / "panel.parquet", row_group_size=100)
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 0)
    U, group = sm.add_constant(table[["x", "treated"]].to_numpy()), table.group.to_numpy()
    for source in (table, tmp_path / "panel.parquet"):
        model = polyak.fit(source, target="y", cluster="group")
        np.testing.assert_allclose(model.covariance, jackknife(U, table.y.to_numpy(), group), rtol=1e-6)
        np.testing.assert_allclose(model.errors.df[0], [satterthwaite(U, group, j) for j in range(3)], rtol=0.1)


@pytest.mark.parametrize("loss", ["logistic", "softmax"])
def test_the_jackknife_of_a_classifier_is_close_to_refitting(loss):
    table = panel([600] + [200] * 11)
    X, group = table[["x", "treated"]].to_numpy(), table.group.to_numpy()
    noise = np.random.default_rng(1).logistic(size=len(X))
    y = np.digitize(table.y / 8 + noise, [0] if loss == "logistic" else [-0.7, 0.7])
    model = polyak.fit(X, y, loss=loss, cluster=group)
    steps = [polyak.fit(X[group != g], y[group != g], loss=loss).coef - model.coef for g in range(12)]
    np.testing.assert_allclose(model.stderr, np.sqrt(np.square(steps).sum(axis=0) * 11 / 12), rtol=0.05)


def test_equal_clusters_give_students_interval_for_their_means():
    table = panel([10] * 6)
    model = polyak.fit(np.empty((60, 0)), table.y, cluster=table.group)
    expected = stats.ttest_1samp(table.groupby("group").y.mean(), 0).confidence_interval()
    np.testing.assert_allclose(model.intercept_interval(), expected, rtol=1e-6)


@pytest.mark.parametrize("count", [12, 200])
def test_nested_effects_are_as_if_taken_out_first(count):
    table = panel(4 + 40 // np.arange(1, count + 1)).drop(columns="treated")
    group, within = table.group.to_numpy(), table - table.groupby("group").transform("mean")
    model = polyak.fit(table, target="y", categorical=["group"], cluster=group)
    expected = polyak.fit(within[["x"]], within.y, intercept=False, cluster=group)
    exact = jackknife(within[["x"]].to_numpy(), within.y.to_numpy(), group)[0, 0] ** 0.5
    assert model.stderr[0] == pytest.approx(exact, rel=1e-6 if count == 12 else 1e-3)  # many small clusters get CR1
    np.testing.assert_allclose(np.diff(model.intervals()[0]), np.diff(expected.intervals()[0]), rtol=0.03)
    assert np.isnan(model.stderr[1:]).all() and np.isnan(model.predict_interval(table)).all()


def test_among_many_clusters_only_the_influential_need_the_jackknife(monkeypatch):
    table = panel([3] * 1000)
    table["rare"] = 1.0 * (table.group < 3)
    model, old = (polyak.fit(table, target="y", cluster="group", inference=kind) for kind in ("robust", "cr1"))
    np.testing.assert_allclose(np.diff(model.intervals()[:2]), np.diff(old.intervals()[:2]), rtol=0.02)
    monkeypatch.setattr(clusters, "_FEW", 1000)
    exact = polyak.fit(table, target="y", cluster="group")
    np.testing.assert_allclose(np.diff(model.intervals()), np.diff(exact.intervals()), rtol=0.02)
    assert model.errors.df[0, 3] == pytest.approx(2, rel=0.05)


@pytest.mark.parametrize("loss", ["logistic", "poisson", "softmax"])
def test_events_that_happen_to_be_alike_do_not_claim_a_precise_slope(loss):
    X, y = (
        np.random.default_rng(0).normal(size=(1000, 1)),
        np.arange(1000) % 2 + 1 if loss == "softmax" else np.zeros(1000),
    )
    X[:5, 0], y[:5] = np.linspace(0.5, 0.6, 5), loss != "softmax"
    robust, plain, classical = (polyak.fit(X, y, loss=loss, inference=kind) for kind in ("robust", "hc0", "classical"))
    assert plain.stderr.max() < classical.stderr.max() / 4
    assert robust.stderr.max() == pytest.approx(classical.stderr.max(), rel=0.05)


def test_trials_as_frequencies_are_their_zeros_and_ones():
    rng = np.random.default_rng(0)
    X, trials = rng.normal(size=(12, 2)), rng.integers(5, 60, 12)
    hits = rng.binomial(trials, 1 / (1 + np.exp(-X[:, 0])))
    grouped = polyak.fit(X, hits / trials, loss="logistic", weights=trials, weight_kind="frequency")
    single = polyak.fit(
        X.repeat(trials, axis=0), np.concatenate([np.arange(n) < k for n, k in zip(trials, hits, strict=True)])
    )
    np.testing.assert_allclose(grouped.intervals(), single.intervals(), rtol=1e-5)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_array])
def test_bands_keep_their_digits_and_their_zeros(storage):
    rng = np.random.default_rng(0)
    start, length = 1e6 + 1e3 * rng.random(300), rng.poisson(3, 300)
    X, y = np.column_stack([start, start + length / 10, length % 2]), rng.normal(size=300)
    new = np.vstack([X[:5], np.zeros(3)])
    plain = [sm.add_constant(np.column_stack([M[:, 0] - 1e6, M[:, 1] - M[:, 0], M[:, 2]])) for M in (X, new)]
    expected = sm.OLS(y, plain[0]).fit().get_prediction(plain[1]).conf_int()
    np.testing.assert_allclose(
        polyak.fit(X, y, inference="classical").predict_interval(storage(new)), expected, rtol=1e-5
    )


@pytest.fixture
def zones():
    rng = np.random.default_rng(0)
    return pd.DataFrame({"zone": np.repeat(list("abcd"), [1, 5, 300, 300]), "y": rng.normal(size=606)})


def test_each_row_and_contrast_has_its_own_support(zones):
    model, (b, c, d) = polyak.fit(zones, target="y"), (zones.y[zones.zone == zone] for zone in "bcd")
    assert np.isnan(model.stderr).all()  # each is measured from the one row of the reference level
    bands = model.predict_interval(pd.DataFrame({"zone": list("abc")}))
    assert np.isnan(bands[0]).all()
    expected = [stats.ttest_1samp(y, 0).confidence_interval() for y in (b, c)]
    np.testing.assert_allclose(np.diff(bands[1:]), np.diff(expected), rtol=0.03)
    assert model.wald({"zone=c": 1, "zone=d": -1}).p == pytest.approx(
        stats.ttest_ind(c, d, equal_var=False).pvalue, rel=0.01
    )
    assert model.wald("zone").left_out == ("zone=a",)
    assert model.wald("zone").df == 2


def test_a_level_that_the_fit_never_saw_gets_no_band(zones):
    bands = polyak.fit(zones[6:], target="y").predict_interval(pd.DataFrame({"zone": ["c", "elsewhere"]}))
    assert np.isfinite(bands).tolist() == [[True, True], [False, False]]


def test_a_dependency_costs_its_coefficients_their_intervals_but_not_its_predictions():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 3)), rng.normal(size=200)
    redundant = np.column_stack([X, X[:, 0] + X[:, 1]])
    model, expected = polyak.fit(redundant, y), polyak.fit(X, y)
    assert np.isfinite(model.stderr).tolist() == [False, False, True, False]
    np.testing.assert_allclose(model.predict_interval(redundant), expected.predict_interval(X), rtol=1e-6)
    assert model.wald({"x0": 1, "x3": 1}).stderr == pytest.approx(expected.stderr[0])
    assert np.isnan(model.predict_interval(np.ones((1, 4)))).all()
    with pytest.raises(polyak.InputError, match="does not support"):
        model.wald({"x0": 1, "x1": 1})


@pytest.mark.parametrize(
    ("options", "line"),
    [
        ({"weights": np.full(606, 2)}, "sampling"),
        ({"weights": np.full(606, 2), "weight_kind": "frequency"}, "frequency"),
        ({"class_weight": "balanced"}, "by class"),
    ],
)
def test_the_summary_names_the_weights(zones, options, line):
    text = str(polyak.fit(zones[["y"]], np.arange(606) % 3 == 0, **options).summary())
    assert line in next(row for row in text.splitlines() if row.startswith("Weights"))


def test_the_summary_heads_a_t_statistic_t(zones):
    for kind, letter in (("robust", "t"), ("classical", "t"), ("hc0", "z")):
        text = str(polyak.fit(zones[6:], target="y", inference=kind).summary())
        assert next(row for row in text.splitlines() if "std. error" in row).split()[3] == letter
        assert "Weights" not in text


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
@pytest.mark.parametrize(("rows", "clusters"), [(3000, 0), (30_000, 0), (3000, 50)])
def test_a_slope_in_a_group_with_few_of_the_events_is_covered(rows, clusters, loss):
    covered, cluster = [], np.arange(rows) % clusters if clusters else None
    for seed in range(120 if rows == 3000 else 60):
        rng = np.random.default_rng(seed)
        x, group = rng.normal(size=rows), np.arange(rows) < 200
        rate = np.exp(np.where(group, -4, -1) + 0.5 * x)  # about four events in the group
        y = rng.poisson(rate) if loss == "poisson" else rng.random(rows) < rate / (1 + rate)
        lower, upper = polyak.fit(np.c_[group, x * ~group, x * group], y, loss=loss, cluster=cluster).intervals()[2]
        covered += [lower <= 0.5 <= upper] if np.isfinite(lower) else []
    assert len(covered) > 50
    assert np.mean(covered) >= 0.93


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
@pytest.mark.parametrize("cluster", [None, np.arange(80) // 2])
def test_few_events_among_many_trials_are_worth_as_much_as_any_others(loss, cluster):
    young = np.arange(80) < 20
    people = np.where(young, 20_000, 200)
    deaths = np.random.default_rng(0).poisson(np.where(young, 0.4, 10))
    model = polyak.fit(1.0 * young[:, None], deaths / people, loss=loss, weights=people, cluster=cluster)
    assert model.stderr[0] == pytest.approx(deaths[young].sum() ** -0.5, rel=0.3)


@pytest.mark.parametrize("cluster", [None, np.arange(2000) // 5])
@pytest.mark.parametrize("formula", ["y ~ x + minority", "y ~ x + minority | region"])
@pytest.mark.parametrize("loss", ["logistic", "poisson"])
def test_an_oversampled_group_keeps_the_precision_of_its_own_events(loss, cluster, formula):
    rng = np.random.default_rng(0)
    x, minority = rng.normal(size=2000), np.arange(2000) < 1000
    table = pd.DataFrame({"x": x * minority, "minority": minority, "y": rng.random(2000) < 0.05})
    table["region"] = np.arange(2000) % 7
    plain = polyak.fit(table, formula=formula, loss=loss, cluster=cluster)
    weighted = polyak.fit(table, formula=formula, loss=loss, weights=np.where(minority, 1, 10), cluster=cluster)
    assert weighted.stderr[0] == pytest.approx(plain.stderr[0], rel=0.15)


def test_the_unit_of_a_rate_does_not_change_its_error():
    young = np.arange(80) < 20
    people, deaths = np.where(young, 20_000, 200), np.random.default_rng(0).poisson(np.where(young, 0.4, 10))
    for unit in (1, 1e3):
        model = polyak.fit(1.0 * young[:, None], deaths / people * unit, loss="poisson", weights=people / unit)
        assert model.stderr[0] == pytest.approx(deaths[young].sum() ** -0.5, rel=0.3)


def test_a_few_rows_of_many_trials_are_not_taken_for_noisy_ones():
    people = np.r_[np.full(3, 200_000), np.full(600, 200)]
    deaths = np.r_[15, 20, 25, np.random.default_rng(0).binomial(200, 0.3, 600)]
    model = polyak.fit(1.0 * (people[:, None] > 200), deaths / people, loss="logistic", weights=people)
    assert model.stderr[0] == pytest.approx(60**-0.5, rel=0.3)
