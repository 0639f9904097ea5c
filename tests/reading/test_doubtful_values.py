"""Values that mean one thing or another by their company: bands, lone points, short years and blank text."""

import datetime
import sqlite3
from contextlib import closing

import duckdb
import numpy as np
import polars as pl
import pytest
import xlsxwriter

import polyak
from polyak.estimators import Regressor
from polyak.io.files import content

RNG = np.random.default_rng(0)
X, Y, GROUP = RNG.normal(size=120), RNG.normal(size=120), np.arange(120) % 4
MEANS = (np.bincount(GROUP, Y) / 30)[GROUP]
DATES = pl.Series([datetime.date(2019, 1, 1) + datetime.timedelta(15 * k) for k in range(120)])
DAYS = DATES.to_physical().to_numpy()


def saved(folder, **columns):
    pl.DataFrame(columns).write_csv(folder / "a.csv")
    return folder / "a.csv"


def line(x):
    return np.polyval(np.polyfit(x, Y, 1), x)


def assert_every_route(model, path, expected):
    text = pl.read_csv(path, infer_schema=False).select("g")
    np.testing.assert_allclose(model.predict(path), expected)
    np.testing.assert_allclose([model.predict_one(row) for row in text.to_dicts()], expected)
    for database in (duckdb.connect(), sqlite3.connect(":memory:")):
        with closing(database):
            database.execute("CREATE TABLE t (g TEXT)")
            database.execute(f"INSERT INTO t VALUES {', '.join(['(?)'] * text.height)}", text["g"].to_list())
            found = database.execute(f"SELECT {model.to_sql()} FROM t").fetchall()
            np.testing.assert_allclose(np.array(found, float).ravel(), expected)


def streamed(values, **options):
    rows, frames = polyak.Online("squared", **options), polyak.Online("squared", **options)
    for value, y in zip(values, Y.tolist(), strict=False):
        rows.update_one({"g": value}, y)
        frames.update(pl.DataFrame({"g": [value]}), [y])
    return rows.model.names, frames.model.names


@pytest.mark.parametrize(
    "labels", [["50-", "55-", "60-", "65-"], ["(1)", "(2)", "(3)", "(4)"], ["-19", "20-", "25-", "30-"]]
)
def test_bands_are_levels(labels, tmp_path):
    path = saved(tmp_path, g=(g := np.array(labels)[GROUP]), y=Y)
    assert_every_route(polyak.fit(path, target="y"), path, MEANS)
    np.testing.assert_allclose(polyak.fit({"g": g, "y": Y}, target="y").predict(path), MEANS)
    assert polyak.fit(path, target="y", numeric=["g"]).names == ["g"]
    assert all(f"g={labels[2]}" in names for names in streamed(labels[1:] * 3))


@pytest.mark.parametrize("place", [0, 19_999])
def test_one_plain_amount_makes_the_others_negative(place, tmp_path, monkeypatch):
    monkeypatch.setattr(content, "CHUNK_BYTES", 50_000)
    x = np.where(np.arange(20_000) == place, 7, -1 - np.arange(20_000) % 9)
    path = saved(tmp_path, g=[f"({-own})" if own < 0 else "7" for own in x], y=2 * x)
    assert polyak.fit(path, target="y", loss="squared").coef == pytest.approx([2])


def test_a_stream_of_amounts_may_begin_with_a_negative_one():
    assert all(names[0] == "g" for names in streamed(["(20)", "3.5", "(4)", "12"]))


@pytest.mark.parametrize("formula", ["y ~ x | g", "y ~ x + C(g)", "y ~ x + re(g)"])
def test_a_point_among_codes_is_a_gap(formula, tmp_path):
    path = saved(tmp_path, g=np.array(["1", "2", "3", "."])[GROUP], x=X, y=Y)
    whole = {"g": GROUP[GROUP < 3], "x": X[GROUP < 3], "y": Y[GROUP < 3]}
    model = polyak.fit(path, formula=formula, missing="drop")
    assert model.rows == 90 and model.coef[0] == pytest.approx(polyak.fit(whole, formula=formula).coef[0])
    with pytest.raises(polyak.InputError, match="every row needs a cluster"):
        polyak.fit(path, formula="y ~ x", cluster="g")


def test_a_point_and_an_empty_field_are_one_gap(tmp_path):
    path = saved(tmp_path, g=[["1", "2", "3", ".", "1", "2", "3", None][k % 8] for k in range(120)], y=Y)
    assert_every_route(polyak.fit(path, formula="y ~ C(g)"), path, MEANS)
    assert "g=(missing)" in streamed(["1", ".", "2"], categorical=["g"])[0]


@pytest.mark.parametrize(("last", "rows"), [("1", 2001), ("NN", 3001)])
def test_a_point_beside_a_word_is_a_label(last, rows, tmp_path):
    path = saved(tmp_path, x=np.resize(X, 3002), y=["1", "2", "."] * 1000 + [None, last])
    assert polyak.fit(path, target="y", categorical=["y"], l2=0.1).rows == rows


def test_spaces_that_were_a_level_in_a_frame_are_one_in_a_file(tmp_path):
    table = {"g": [["a", "b", " ", None][k] for k in GROUP], "y": Y}
    assert_every_route(polyak.fit(pl.DataFrame(table), target="y"), saved(tmp_path, **table), MEANS)


@pytest.mark.parametrize("layout", ["%y-%m-%d", "%y/%m/%d", "%y.%m.%d"])
def test_a_short_year_that_may_come_first_is_refused(layout, tmp_path):
    path = saved(tmp_path, g=DATES.dt.to_string(layout), y=Y)
    typed = polyak.fit(pl.DataFrame({"g": DATES, "y": Y}), target="y")
    for use in (
        lambda: polyak.fit(path, target="y"),
        lambda: typed.predict(path),
        lambda: polyak.Online("squared").update(pl.read_csv(path), "y"),
    ):
        with pytest.raises(polyak.InputError, match="the year may come first"):
            use()
    assert_every_route(polyak.fit(path, target="y", date_format=layout), path, line(DAYS))
    monthly = saved(tmp_path, g=DATES.dt.month_start().dt.to_string(layout), y=Y)
    assert any("may come first" in note for note in polyak.fit(monthly, target="y").notes)


@pytest.mark.parametrize("layout", ["%-m/%-d/%y", "%-d/%-m/%Y 00:00", "%d-%m-%y", "%-d.%-m.%Y", "%d.%m.%y"])
def test_sql_reads_dates_as_the_fit_did(layout, tmp_path):
    model = polyak.fit(path := saved(tmp_path, g=DATES.dt.to_string(layout), y=Y), target="y")
    assert not any("may come first" in note for note in model.notes)
    assert_every_route(model, path, line(DAYS))


def test_a_failed_formula_is_named_unless_its_column_is_unused(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "a.xlsx") as book:
        sheet = book.add_worksheet()
        for k, row in enumerate([("y", "x", "z"), *zip(Y, X, DAYS, strict=True)]):
            sheet.write_row(k, 2, row)
        sheet.write_formula(7, 4, "=foo()", None, "#NAME?")
    assert polyak.fit(path, formula="y ~ x").coef[0] == pytest.approx(np.polyfit(X, Y, 1)[0])
    with pytest.raises(polyak.InputError, match=r"column 'z' .* failed with #NAME\?"):
        polyak.fit(path, target="y")


@pytest.mark.parametrize("term", ["bins(age, [30])", "bins(age / 10, [3])"])
def test_a_binned_number_far_out_of_range_is_warned_of(term):
    model = polyak.fit({"age": 20 + 10 * GROUP, "y": Y}, formula=f"y ~ {term}")
    for predict in (lambda age: model.predict({"age": [age]}), lambda age: model.predict_one({"age": age})):
        predict(70)
        with pytest.warns(polyak.UnusualValueWarning, match="far outside"):
            predict(9999)


@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_a_matrix_is_refused_where_it_could_be_in_either_order():
    table = pl.DataFrame({"a": X, "c": Y})
    matrix, y = table.to_numpy(), X + 5 * Y
    with pytest.raises(polyak.InputError, match="either order"):
        polyak.fit(table, y, formula="c + a").predict(matrix)
    for model in polyak.fit(table, y, interactions=[("c", "a")]), Regressor(formula="c + a").fit(table, y):
        np.testing.assert_allclose(model.predict(matrix), y, atol=1e-6)
