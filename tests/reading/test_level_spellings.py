"""A value is one level however each program has written it, while codes stay as they are written."""

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest

import polyak


@pytest.mark.parametrize("formula", ["y ~ C(g)", "y ~ 1 | g"])
@pytest.mark.parametrize(
    ("written", "typed"),
    [
        (["False", "True"], [0, 1]),
        (["0", "1"], [False, True]),
        (["1e-08", "1E-07"], [1e-8, 1e-7]),
        (["1e-05", "1.5e+05"], [1e-5, 150000.0]),
    ],
)
def test_files_that_spell_a_value_differently_share_its_level(written, typed, formula, tmp_path):
    files = [tmp_path / "a.csv", tmp_path / "b.parquet"]
    pl.DataFrame({"g": written * 10, "y": [0.0, 4.0] * 10}).write_csv(files[0])
    pl.DataFrame({"g": typed * 10, "y": [2.0, 8.0] * 10}).write_parquet(files[1])
    for data, means in (files, [1, 6]), (files[0], [0, 4]), (files[1], [2, 8]):
        model = polyak.fit(data, formula=formula, loss="squared")
        for file, values in zip(files, (written, typed), strict=True):
            in_sql = duckdb.connect().execute(f"SELECT {model.to_sql()} FROM '{file}' LIMIT 2").fetchall()
            for found in model.predict(file)[:2], [model.predict_one({"g": g}) for g in values], np.ravel(in_sql):
                assert found == pytest.approx(means, abs=1e-6)
    for order in (written, typed), (typed, written):
        learner = polyak.Online("squared", formula="y ~ C(g)")
        for g in (order[0][0], *order[1][::-1], order[0][1]):
            learner.update_one({"g": g}, 1.0)
        assert len(learner.model.names) == 1


@pytest.mark.parametrize("codes", [["12e4", "120000", "12E04"], ["1.10", "1.1", "1e-07"], ["true", "1", "2"]])
def test_codes_stay_apart(codes):
    model = polyak.fit({"g": codes * 5, "y": [1.0, 2.0, 3.0] * 5}, formula="y ~ C(g)", loss="squared")
    assert model.predict({"g": codes}) == pytest.approx([1, 2, 3])


@pytest.mark.parametrize("has_gap", [False, True])
def test_a_row_may_hold_an_interval_or_a_period_of_pandas(has_gap):
    ages = np.arange(60) + (17 if has_gap else 18)
    months = pd.period_range("2020-01", periods=60, freq="M")
    table = pd.DataFrame({"band": pd.cut(ages, [17, 30, 50, 90]), "month": months, "y": ages % 7})
    model = polyak.fit(table, target="y", loss="squared")
    for rows in table.to_dict("records"), [table.iloc[k] for k in range(60)]:
        assert list(map(model.predict_one, rows)) == pytest.approx(model.predict(table))
    assert model.predict(table.to_dict("records")) == pytest.approx(model.predict(table))
