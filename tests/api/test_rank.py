"""Columns that others determine are aliased, and those that they only nearly determine are kept."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm

import polyak

TARGETS = {
    "squared": lambda rng, z: z + rng.normal(size=len(z)),
    "huber": lambda rng, z: z + rng.standard_t(3, size=len(z)),
    "quantile": lambda rng, z: z + rng.normal(size=len(z)),
    "logistic": lambda rng, z: z > rng.logistic(size=len(z)),
    "poisson": lambda rng, z: rng.poisson(np.exp(z / 2)),
    "softmax": lambda rng, z: np.digitize(z + rng.logistic(size=len(z)), [-1, 1]),
}


def years(n, loss, degree=4):
    """Powers of the year, the same span from centred years, and a target that needs the highest power."""
    rng = np.random.default_rng(n)
    year, powers = rng.integers(2008, 2025, (n, 1)).astype(float), np.arange(1, degree + 1)
    scaled = (year - 2016) / 8
    return year**powers, scaled**powers, TARGETS[loss](rng, 2 * scaled[:, 0] ** degree - 0.5)


@pytest.mark.parametrize("n", [400, 30_000])
@pytest.mark.parametrize("loss", TARGETS)
def test_a_quartic_in_the_year_fits_as_well_as_a_centred_one(loss, n):
    raw, centred, y = years(n, loss)
    model, expected = polyak.fit(raw, y, loss=loss), polyak.fit(centred, y, loss=loss)
    assert model.converged
    assert not len(model.aliased)
    assert model.objective == pytest.approx(expected.objective, rel=1e-5)
    np.testing.assert_allclose(model.predict(raw), expected.predict(centred), atol=0.02)


@pytest.mark.parametrize("storage", ["dense", "sparse", "table", "file"])
def test_nearly_equal_times_get_the_error_bars_of_their_difference(storage, tmp_path, monkeypatch):
    rng, n = np.random.default_rng(0), 6000
    start, seconds, kind = 1.7e9 + rng.integers(0, 10**8, n), rng.integers(0, 30, n), rng.integers(0, 2, n)
    y = seconds / 10 - 1.5 + kind > rng.logistic(size=n)
    exact = sm.Logit(y, np.c_[np.ones(n), (start - 1.7e9) / 1e8, seconds, kind]).fit(disp=0)
    data = X = np.c_[start, start + seconds, kind]
    if storage == "sparse":
        data = sp.csr_array(X)
    elif storage != "dense":
        data = pd.DataFrame({"start": start, "end": start + seconds, "kind": np.where(kind, "b", "a")})
    if storage == "file":
        monkeypatch.setattr("polyak.io.spool.MEMORY_BUDGET", 0)
        data.to_parquet(data := tmp_path / "calls.parquet")
    model = polyak.fit(data, y, inference="classical")
    np.testing.assert_allclose(model.coef[1:], exact.params[2:], rtol=2e-3)
    np.testing.assert_allclose(model.stderr[1:], exact.bse[2:], rtol=2e-3)
    np.testing.assert_allclose(model.predict_interval(data), exact.get_prediction().conf_int(), atol=1e-3)


def test_a_level_that_a_number_nearly_determines_is_kept():
    rng, n = np.random.default_rng(1), 5000
    day, delay = rng.integers(0, 3, n), rng.random(n)
    table = pd.DataFrame({"time": 1.6e9 + 3e7 * day + delay, "day": np.array(list("abc"))[day]})
    model = polyak.fit(table, 2 * delay - 1 > rng.logistic(size=n))
    assert not len(model.aliased)
    assert abs(model.coef[0] - 2) < 3 * model.stderr[0] < 0.4


@pytest.mark.parametrize("spread", [1e3, 1e5, 1e8])
@pytest.mark.parametrize("n", [200, 20_000])
def test_an_exact_dependency_is_found_among_near_ones(n, spread):
    rng = np.random.default_rng(2)
    start, seconds, x = 1.6e9 + rng.uniform(0, spread, n), rng.exponential(20, n), rng.normal(size=n)
    y = seconds / 20 + x + rng.normal(size=n)
    X = np.c_[start, start + seconds, seconds, x]
    model, expected = polyak.fit(X, y), polyak.fit(X[:, [0, 2, 3]], y)
    assert len(model.aliased) == 1
    np.testing.assert_allclose(model.predict(X), expected.predict(X[:, [0, 2, 3]]), atol=1e-3)
    assert np.isnan(model.stderr[:3]).all()
    assert model.stderr[3] == pytest.approx(expected.stderr[2], rel=1e-3)


@pytest.mark.parametrize("store", [np.asarray, np.float64, lambda X: pd.DataFrame(X).add_prefix("x")])
@pytest.mark.parametrize("standardised", [False, True])
def test_a_sum_rounded_to_single_precision_is_aliased(store, standardised):
    X = np.random.default_rng(3).normal(30, 1, (3000, 3)).astype(np.float32)
    X[:, 2] = X[:, 0] + X[:, 1]
    X = (X - X.mean(axis=0)) / X.std(axis=0) if standardised else X
    assert polyak.fit(store(X), X[:, 0] + np.sin(np.arange(3000))).aliased.tolist() == [2]


def test_exact_powers_of_single_precision_values_are_kept():
    year = np.random.default_rng(3).uniform(1990, 2020, 3000).astype(np.float32).astype(float)
    assert not len(polyak.fit(year[:, None] ** [1, 2, 3, 4], np.sin(year / 5)).aliased)


def test_columns_that_differ_in_a_few_rows_are_kept():
    rng, n = np.random.default_rng(4), 50_000
    X = rng.normal(size=(n, 1)).repeat(2, axis=1)
    X[:3, 1] += 1
    assert polyak.fit(X, X @ [1, 2] + 0.01 * rng.normal(size=n)).coef == pytest.approx([1, 2], abs=0.03)


def test_a_dependency_has_no_intervals_but_what_it_leaves_determined_does():
    rng, n = np.random.default_rng(5), 900
    shop = rng.integers(0, 6, n)
    table = pd.DataFrame(
        {"x": rng.normal(size=n), "area": np.array([3.0, 3, 5, 8, 9, 4])[shop], "shop": np.array(list("abcdef"))[shop]}
    )
    y = table.x + shop + rng.normal(size=n)
    model, expected = polyak.fit(table, y), polyak.fit(table.drop(columns="area"), y)
    assert [name for name, error in zip(model.names, model.stderr, strict=True) if error > 0] == ["x", "shop=b"]
    np.testing.assert_allclose(model.predict_interval(table), expected.predict_interval(table), rtol=1e-6)
    assert model.wald({"area": 2, "shop=c": 1}).p == pytest.approx(expected.wald("shop=c").p, rel=1e-3)
    assert np.isnan(model.predict_interval(table[:1].assign(area=7.0))).all()


def test_a_start_and_a_single_pass_work_on_restated_columns():
    raw, _, y = years(80_000, "logistic", degree=3)
    model = polyak.fit(raw, y)
    again = polyak.fit(raw, y, start=model)
    assert again.history.objective[0] == pytest.approx(model.objective, rel=1e-6)
    assert polyak.fit(raw, y, passes=1).score(raw, y)["loss"] == pytest.approx(model.objective, rel=1e-3)


@pytest.mark.parametrize("passes", [1, 2, 3])
def test_a_dependency_is_aliased_in_small_least_squares_with_few_passes(passes):
    X = np.random.default_rng(0).normal(size=(5000, 3)) + 100
    X[:, 2] = X[:, 0] + X[:, 1]
    np.testing.assert_allclose(
        polyak.fit(X, X[:, 0] + np.sin(np.arange(5000)), passes=passes).coef, [1, 0, 0], atol=0.05
    )


def _stores(words=0):
    rng = np.random.default_rng(0)
    store = rng.integers(6, size=3000)
    table = pd.DataFrame({"store": np.array(list("abcdef"))[store], "area": store**2.0, "items": rng.normal(size=3000)})
    if words:
        table["comment"] = [" ".join(f"word{k}" for k in row) for row in rng.integers(words, size=(3000, 12))]
    return table.assign(spend=table.area + table["items"] + rng.normal(size=3000))


@pytest.mark.parametrize(
    ("words", "options"), [(0, {"inference": None}), (5000, {}), (5000, {"inference": "random_scaling"})]
)
def test_the_whole_dependency_is_marked_with_no_error_bars_and_beside_many_words(words, options):
    model = polyak.fit(_stores(words), target="spend", **options)
    notes = model.summary().to_pandas().set_index("name").note
    assert notes["area"] == notes["store=b"] == "aliased" != notes["items"]
    assert len(model.aliased) == 1


def test_a_plot_says_which_effects_are_arbitrary():
    titles = [panel.get_title() for panel in polyak.fit(_stores(), target="spend").plot_effects().axes]
    assert {title.split()[0]: "aliased" in title for title in titles} == {"area": True, "items": False, "store": True}
