"""Gaps in numbers: coefficients come from the complete rows, and rows with gaps are still predicted well."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import polyak


def patients(n=1500, share=0.25, seed=0):
    """Weight is more often missing for the old, and age has no effect once weight is known."""
    rng = np.random.default_rng(seed)
    age = rng.normal(size=n)
    weight = 0.8 * age + 0.6 * rng.normal(size=n)
    table = pd.DataFrame({"age": age, "weight": weight, "ward": rng.choice(list("abc"), n)})
    table["y"] = 2 * weight + rng.normal(size=n)
    return table.assign(weight=table.weight.mask(age + rng.normal(size=n) > np.quantile(age, 1 - share) * 2**0.5))


@pytest.mark.parametrize("stored", [False, True], ids=["frame", "file"])
def test_coefficients_and_intervals_are_those_of_the_complete_rows(stored, tmp_path, monkeypatch):
    data = table = patients().assign(doctor=np.arange(1500) % 40)
    if stored:
        monkeypatch.setattr("polyak.io.spool.MEMORY_BUDGET", 0)
        table.to_csv(data := tmp_path / "patients.csv", index=False)
    exact = smf.ols("y ~ age + weight + ward", table).fit()
    model = polyak.fit(data, target="y", drop="doctor", inference="classical")
    assert (model.names, model.rows) == (["age", "weight", "ward=b", "ward=c"], exact.nobs)
    np.testing.assert_allclose(model.intervals(), exact.conf_int().to_numpy()[[3, 4, 1, 2]], atol=1e-6)
    assert f"{exact.nobs:,.0f} complete rows" in str(model.summary())
    assert "(missing)" not in str(model.summary())
    clustered = (polyak.fit(rows, target="y", cluster="doctor") for rows in (data, table.dropna()))
    np.testing.assert_allclose(*(fitted.stderr for fitted in clustered), rtol=1e-6)


@pytest.mark.parametrize("options", [{}, {"passes": 1}, {"method": "saga"}], ids=str)
def test_rows_with_gaps_are_predicted_by_a_fit_to_all_rows(options, tmp_path):
    table = patients()
    gaps = table.weight.isna()
    filled = table.assign(weight=table.weight.fillna(0), gap=gaps)
    expected = smf.ols("y ~ age + weight + gap + ward", filled).fit().predict(filled[gaps])
    polyak.fit(table, target="y", **options).save(tmp_path / "model.polyak")
    model = polyak.load(tmp_path / "model.polyak")
    np.testing.assert_allclose(model.predict(table)[gaps], expected, atol=1e-3)
    np.testing.assert_allclose(
        model.predict(table)[~gaps], polyak.fit(table[~gaps], target="y").predict(table[~gaps]), atol=0.02
    )
    assert (np.isnan(model.predict_interval(table)).all(axis=1) == gaps).all()


def test_intervals_cover_when_gaps_depend_on_another_column():
    ends = np.array([polyak.fit(patients(400, seed=seed), target="y").intervals()[0] for seed in range(200)])
    assert np.mean((ends[:, 0] < 0) & (ends[:, 1] > 0)) > 0.92


@pytest.mark.parametrize(("share", "options"), [(0.995, {}), (0.25, {"missing": "fill"})])
def test_a_filled_fit_uses_every_row_and_gives_no_intervals(share, options):
    model = polyak.fit(patients(share=share), target="y", **options)
    assert model.rows == 1500
    assert "weight=(missing)" in model.names
    assert np.isnan(model.stderr).all()
    assert "filled" in model.notes[-1]
    assert 'missing="drop"' in model.why_no_errors


@pytest.mark.parametrize("share", [0.6, 0.9])
def test_a_minority_of_complete_rows_gives_the_coefficients_and_predicts_as_well(share):
    table, new = patients(share=share), patients(5000, share, seed=1)
    model, exact = polyak.fit(table, target="y"), smf.ols("y ~ age + weight + ward", table).fit()
    assert model.rows == exact.nobs < 750
    np.testing.assert_allclose(model.coef, exact.params.to_numpy()[[3, 4, 1, 2]], atol=1e-6)
    filled = polyak.fit(table, target="y", missing="fill")
    assert np.std(model.predict(new) - new.y) < 1.01 * np.std(filled.predict(new) - new.y)


def test_a_category_that_is_wide_only_for_the_complete_rows():
    table = patients(3000, share=0.8).assign(ward=(np.arange(3000) % 100).astype(str))
    model, exact = polyak.fit(table, target="y", categorical="ward"), smf.ols("y ~ age + weight + ward", table).fit()
    assert model.coef[:2] == pytest.approx(exact.params[["age", "weight"]].to_numpy(), abs=1e-5)


def test_complete_rows_with_few_of_a_class_are_not_enough():
    table = patients(share=0.9)
    table["y"] = table.y > table.dropna().y.quantile(0.95)
    assert polyak.fit(table, target="y").rows == 1500


def test_the_share_of_complete_rows_counts_frequencies():
    table = patients(share=0.995)
    copies = np.where(table.weight.isna(), 1, 3)
    weighted = polyak.fit(table, target="y", weights=copies, weight_kind="frequency")
    assert weighted.coef == pytest.approx(polyak.fit(table.loc[table.index.repeat(copies)], target="y").coef, abs=1e-6)


def test_a_penalised_fit_keeps_every_row():
    assert polyak.fit(patients(), target="y", l2=0.1).rows == 1500


def test_a_level_or_class_that_has_no_complete_row():
    table = patients()
    table.loc[table.weight.isna() & (table.age > 1), "ward"] = "A1"  # which sorts first
    model, expected = polyak.fit(table, target="y"), polyak.fit(table.dropna(), target="y")
    assert model.names == expected.names
    np.testing.assert_allclose(model.intervals(), expected.intervals(), atol=1e-6)
    only_level = table[table.ward == "A1"].assign(weight=1.0)
    assert model.predict(only_level) == pytest.approx(polyak.fit(table, target="y", missing="fill").predict(only_level))
    assert polyak.fit(table.drop(columns="y").assign(x=table.y), target="ward").classes.tolist() == ["A1", *"abc"]


def test_drop_leaves_out_every_row_with_a_gap():
    table = patients(share=0.6)
    table.loc[:99, "ward"] = None
    model, expected = polyak.fit(table, target="y", missing="drop"), polyak.fit(table.dropna(), target="y")
    assert (model.names, model.rows) == (expected.names, expected.rows)
    np.testing.assert_allclose(model.intervals(), expected.intervals(), atol=1e-6)
    X, complete = table[["age", "weight"]].to_numpy(), table.weight.notna()
    assert polyak.fit(X, table.y, missing="drop").coef == pytest.approx(polyak.fit(X[complete], table.y[complete]).coef)


def test_gaps_can_be_refused():
    table = patients()
    with pytest.raises(polyak.InputError, match="gaps in weight"):
        polyak.fit(table, target="y", missing="error")
    assert polyak.fit(table.dropna(), target="y", missing="error").converged
    with pytest.raises(polyak.InputError, match="no complete row"):
        polyak.fit(table.assign(age=table.age.where(table.weight.isna())), target="y", missing="drop")


def test_a_bound_that_does_not_bind_leaves_the_coefficients_of_the_complete_rows():
    rng = np.random.default_rng(11)
    age, other, noise = rng.normal(size=(3, 2000))
    weight, known = age + other, rng.random(2000) < 0.7
    table, y = pd.DataFrame({"age": age, "weight": np.where(known, weight, np.nan)}), weight + noise
    expected = np.linalg.lstsq(np.c_[np.ones(2000), age, weight][known], y[known])[0]
    np.testing.assert_allclose(polyak.fit(table, y, lower={"weight": 0}).coef, expected[1:], atol=1e-5)


def test_a_gap_in_a_banded_number_does_not_bias_its_neighbours():
    rng = np.random.default_rng(0)
    age = rng.uniform(18, 80, 4000)
    table = {"age": np.where(rng.random(4000) < 0.2, np.nan, age), "licensed": age + 5 * rng.normal(size=4000)}
    table["y"] = 1.0 * (age < 40) + 0.3 * rng.normal(size=4000)
    formulas = "y ~ licensed + bins(age, [40])", "y ~ licensed + I(age >= 40)"
    banded, plain = (polyak.fit(table, formula=formula) for formula in formulas)
    assert banded.intervals()[0] == pytest.approx(plain.intervals()[0]) and np.prod(banded.intervals()[0]) < 0
    assert np.isfinite(banded.predict(table)).all()
    assert np.isfinite(polyak.fit(table, formula=formulas[0], missing="fill").stderr).sum() == 3
