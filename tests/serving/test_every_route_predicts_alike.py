"""A frame, a list of dicts, one dict and the SQL must all give the same prediction."""

import datetime
import multiprocessing
import os
import pickle
import sqlite3
import warnings
from contextlib import closing
from dataclasses import replace
from decimal import Decimal

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from support import served
from support.served import TERMS, awkward, in_duckdb, in_sqlite

import polyak
from polyak.cli import run
from polyak.errors import InputError, UnseenLevelWarning, UnusualValueWarning
from polyak.features.columns import Column
from polyak.model.sql import dates

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
rng = np.random.default_rng(0)
TABLE = pd.DataFrame({"x": rng.normal(size=200), "g": rng.choice(["red", "green", "blue"], 200)})
TABLE["y"] = TABLE.x * (TABLE.g == "red") + rng.normal(size=200)


def one_by_one(model, rows, **roles):
    return np.array([model.predict_one(row, **roles) for row in rows])


def assert_routes_agree(model, frame):
    expected, expression = model.predict(frame), model.to_sql()
    assert np.isfinite(expected).all() and expected.std() > 1e-3
    routes = [one_by_one(model, frame.to_dicts()), model.predict(frame.to_dicts())]
    for found in (*routes, in_duckdb(expression, frame), in_sqlite(expression, frame)):
        np.testing.assert_allclose(found, expected, rtol=1e-9, atol=1e-11)


@pytest.mark.parametrize("seed", range(12))
def test_generated_models_agree_on_awkward_rows(seed):
    """Between them the models have every kind of term. The dearest to plan, softmax, gets the plainest."""
    order = np.random.default_rng(0).permutation(TERMS).tolist()
    terms = order[seed - seed // 4 :: 9] if seed % 4 < 3 else ["x", "g", "z:C(h)", "share"][seed // 4 :]
    assert_routes_agree(served.model(seed, terms), awkward(seed))


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_plain_models_agree_on_awkward_rows(seed):
    """They take a shortcut for each row that has nothing amiss, and remember the values that they meet."""
    model = served.model(seed, ["x", "z", "n", "flag", "g", "C(h)", "many"])
    assert_routes_agree(model, pl.concat([awkward(seed)] * 2))
    usual = {"x": 0.5, "z": 1.0, "n": 1, "flag": True, "g": "AB", "many": "id1", "e": 1}
    rows = [usual | {"h": h} for h in (1, True, 1.0, "1")] + [usual | {"h": 2, "x": np.float32(0.1)}]
    np.testing.assert_allclose(one_by_one(model, rows), [model.predict([row])[0] for row in rows], rtol=1e-12)


def test_one_row_and_the_sql_agree_with_statsmodels():
    model, exact = polyak.fit(TABLE, formula="y ~ x * g"), smf.ols("y ~ x * g", TABLE).fit().predict()
    np.testing.assert_allclose(one_by_one(model, TABLE.to_dict("records")), exact, atol=1e-6)
    np.testing.assert_allclose(in_sqlite(model.to_sql(), pl.from_pandas(TABLE)), exact, atol=1e-6)


@pytest.mark.parametrize(
    ("values", "options", "new"),
    [
        (
            ["14:30", "09:15:30", "oops"],
            {"numeric": ["v"]},
            ["2 days 01:00:00", "7:05", "12", "junk", None, "$3", "1-2", "1e"],
        ),
        ([1.0, 2.0, -999.0], {"na_values": ["-999", "?"]}, [-999.0, 3.0, None]),
        (["a", "b", "-"], {"na_values": ["-"]}, ["-", "NA", "", " a", None]),
        (["İzmir", "Izmir", "ΒΟΛΟΣ"], {}, ["İzmir", "Izmir", "IZMIR", "ΒΟΛΟΣ", "βολος"]),
        (["İzmir", "Ankara", "Çorum"], {}, ["İzmir", "İZMIR", "ÇORUM"]),
        (["a", "NA", ""], {}, ["NA", "", " ", None, "a"]),
        (pd.Categorical(["a", " a", " b"]), {}, ["a", " a", "b", "a ", None]),
        (["true", "false", "TRUE"], {}, ["True", "0", "1", "false", "NA"]),
        (["true", "1", "maybe"], {}, ["1", "TRUE", "0", "1.0"]),
        ([True, False, True], {"categorical": ["v"]}, [True, False, None]),
        ([1e-5, 1 / 3, 3.0], {"categorical": ["v"]}, [1e-5, 1 / 3, 3.0, 4.0, np.nan]),
        ([20240131, 20231201, 20200229], {"date_format": "%Y%m%d"}, [20240229, 19991231, None]),
        (["12/31/2023", "01/02/2024", "03/04/2022"], {}, ["02/03/2024", "2024-02-03 04:05:06.5+0530", None]),
    ],
)
def test_each_way_of_reading_a_column_holds_on_every_route(values, options, new):
    model = polyak.fit(pd.concat([pd.DataFrame({"v": values, "y": [1.0, 2.5, 7.0]})] * 9), target="y", **options)
    assert_routes_agree(model, pl.DataFrame({"v": new}))


@pytest.mark.parametrize("unit", ["ms", "us", "ns"])
def test_timestamps_of_any_precision_are_found_as_levels_in_sql(unit):
    table = pl.from_pandas(TABLE).with_columns(day=pl.datetime(2024, 1, pl.int_range(200) % 5 + 1, time_unit=unit))
    model = polyak.fit(table, formula="y ~ x | day")
    np.testing.assert_allclose(np.ravel(in_duckdb(model.to_sql(), table)), model.predict(table), atol=1e-9)


def test_cells_of_a_cross_that_share_the_reference():
    table = TABLE.assign(h=rng.choice(["u", "v", "w"], 200))
    encoding = (model := polyak.fit(table, formula="y ~ g * h")).encoding
    *mains, cross = encoding.terms
    cells = ["", *(cell for cell in cross.levels if "blue" not in cell and not cell.endswith("u"))]
    encoding = replace(encoding, terms=(*mains, type(cross)(cross.left, cross.right, True, levels=cells)))
    model = replace(model, encoding=encoding, theta=rng.normal(size=(1, encoding.width + 1)))
    assert_routes_agree(model, pl.from_pandas(table).extend(pl.DataFrame({"x": 0.0, "g": "blue", "y": 0.0, "h": "?"})))


STAMP = datetime.datetime(2024, 3, 1, 23, 30, 1, 250_000)
RAW = {
    "z": [np.float32(0.3), np.int64(2), Decimal("1.25"), True, "1.5", "2,5", " 3 ", "$1,200.50", "４５％", "1_0", "NaN",
          pd.NA, np.nan, "inf", np.inf, "x", "1,234", [1], datetime.date(2024, 1, 1), datetime.timedelta(minutes=1)],
    "flag": [np.True_, 0, "FALSE", "1.0", "yes", "?"],
    "t": [STAMP, STAMP.date(), np.datetime64(STAMP, "ns"), pd.Timestamp(STAMP, tz="Asia/Tokyo"), pd.NaT, 19_000,
          np.datetime64("NaT"), "1 Mar 2024", "March 1, 2024 11:30 pm", "13/01/24", "01/13/2024", "01/02/2024",
          "1.2.2024", "2024-02-30", "2024/3/1T24:00z", "soon"],
    "g": [7, 7.0, np.float64(1.5), np.str_("Male"), "\u3000ｍale", np.nan, True, b"AB", Decimal("7.0"), "two\r\nlines"],
}  # fmt: skip


def outcome(predict):
    try:
        return float(np.squeeze(predict()))
    except InputError:
        return "refused"


def test_a_raw_value_is_read_as_a_frame_of_it_is_or_refused_alike():
    model, usual = served.model(0, list(RAW)), {"z": 1.0, "flag": True, "t": STAMP, "g": "AB"}
    rows = [usual | {name: value} for name, values in RAW.items() for value in values]
    expected = [outcome(lambda row=row: model.predict(pd.DataFrame([row]))) for row in rows]
    assert [outcome(lambda row=row: model.predict_one(row)) for row in rows] == pytest.approx(expected, abs=1e-12)
    assert 10 < expected.count("refused") < 15
    readable = {k: own for k, own in enumerate(expected) if own != "refused"}
    assert model.predict([rows[k] for k in readable]).tolist() == pytest.approx(list(readable.values()), abs=1e-12)


@pytest.mark.parametrize(
    ("date_format", "text"),
    [("%d %B %y at %H.%M", "3 March 69 at 07.30"), ("%F %T%.f", "2024-03-01 01:02:03"), ("%Y%j", "2024060")],
)
def test_one_date_in_a_stated_format(date_format, text):
    column = Column("t", "date", date_format=date_format, first_year=1980)
    assert column.number(text) == column.numbers(pl.Series([text]), None)[0][0]


def test_the_calendar_in_sql_is_polars_across_centuries():
    starts = [datetime.date(year, 12, 25) for year in (1599, 1899, 1999, 2099)]
    days = pl.concat(pl.date_range(start, start + datetime.timedelta(440), eager=True) for start in starts)
    value = dates.days_since_1970("t", Column("t", "date"))[0]
    parts = [dates.calendar(part, value) for part in ("year", "month", "weekday")]
    expected = np.c_[days.to_physical(), days.dt.year(), days.dt.month(), days.dt.weekday()]
    np.testing.assert_array_equal(in_sqlite(", ".join([value, *parts]), days.to_frame("t")), expected)


def test_keys_match_in_any_case_and_one_that_is_absent_is_a_gap_with_one_warning():
    model = polyak.fit(TABLE, target="y")
    rows = [{" X": 1.0, "G": "red", "other": [1]}, {"g": "red"}, {"x": 1.0, "g": "pink"}, {}]
    expected = model.predict({"x": [1.0, None, 1.0, None], "g": ["red", "red", "pink", None]})
    np.testing.assert_allclose(model.predict(rows), expected)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        np.testing.assert_allclose(one_by_one(model, 2 * rows), np.tile(expected, 2))
    assert [warning.category for warning in caught] == [UnusualValueWarning, UnseenLevelWarning]
    assert pickle.loads(pickle.dumps(model)).predict_one(TABLE.iloc[0]) == pytest.approx(model.predict(TABLE)[0])


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"formula": "y ~ x + text(g)"}, r"the term text\(g\)"),
        ({"target": "y", "hash_bits": 3}, "the term g: .*`hash_bits`"),
        ({"target": "y", "kernel": "rbf", "l2": 0.1}, "kernel"),
    ],
)
def test_what_sql_refuses_by_name_is_still_predicted_row_by_row(options, named):
    model = polyak.fit(TABLE, **options)
    np.testing.assert_allclose(one_by_one(model, TABLE[:20].to_dict("records")), model.predict(TABLE[:20]), atol=1e-9)
    with pytest.raises(InputError, match=named):
        model.to_sql()


@pytest.mark.parametrize(("name", "named"), [("X", "'x' and 'X'"), ("a\0b", r"'a\\x00b'")])
def test_names_that_sql_cannot_hold_are_refused(name, named):
    with pytest.raises(InputError, match=named):
        polyak.fit(TABLE.assign(**{name: TABLE.x**2}), target="y").to_sql()


def test_what_sqlite_cannot_read_gives_null_and_no_other_number():
    model, usual = served.model(0, ["log(z)", "t", "price"]), {"z": "2", "t": "2024-01-02", "price": "2,5"}
    odd = {"z": ["45%", "0"], "t": ["2 Jan 2024", "2024-13-01", "2024-01-02 01:00 pm UTC"], "price": ["2.5", "1-2"]}
    frame = pl.DataFrame([usual, *(usual | {name: value} for name, values in odd.items() for value in values)])
    assert np.isnan(in_sqlite(model.to_sql(), frame)).tolist() == [False] + [True] * 7


def test_a_model_of_a_matrix_and_its_offset(tmp_path, capfd):
    X = rng.normal(size=(50, 2))
    (model := polyak.fit(X, X[:, 0] + rng.normal(size=50), offset=X[:, 1])).save(tmp_path / "m")
    np.testing.assert_allclose(one_by_one(model, X, offset=2), model.predict(X, offset=2))
    assert run(["export", str(tmp_path / "m"), "--sql", "--offset", "x1"]) == 0
    found = in_duckdb(capfd.readouterr().out, pl.DataFrame(X, ["x0", "x1"]))
    np.testing.assert_allclose(found, model.predict(X, offset=X[:, 1]))
    with pytest.raises(InputError, match="pass `offset`"):
        model.predict_one(X[0])
    with pytest.raises(InputError, match="2 finite numbers"):
        model.predict_one([1.0, np.nan], offset=0)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="there is no fork")
def test_a_forked_worker_loads_a_model_and_predicts(tmp_path):
    model, frame = served.model(0, ["log(z)", "s(x)", "g:hour(t)", "price", "day"]), awkward(0)
    model.save(tmp_path / "m")
    rows, context = frame.to_dicts(), multiprocessing.get_context("fork")
    answers = context.Queue()
    worker = context.Process(target=lambda: answers.put(one_by_one(polyak.load(tmp_path / "m"), rows)), daemon=True)
    worker.start()
    np.testing.assert_allclose(answers.get(timeout=120), model.predict(frame))
    worker.join()


def test_each_spelling_of_a_moment_is_one_level_in_sql():
    spellings = ["2024-03-0{}", "2024-03-0{} 00:00:00", "2024-03-0{}T00:00:00Z", "2024-03-0{}T05:30:00+05:30"]
    days = np.arange(240) % 3 + 1
    frame = pl.DataFrame({"day": [spellings[k % 4].format(day) for k, day in enumerate(days)], "y": 10.0 * days})
    model = polyak.fit(frame, formula="y ~ C(day)", loss="squared")
    assert model.predict(frame) == pytest.approx(frame["y"].to_numpy())
    assert_routes_agree(model, frame.head(12))


@pytest.mark.parametrize("levels", [("No", "Yes"), ("F", "T"), ("9:00", "10:30"), ("0.25", "2.50")])
@pytest.mark.parametrize("term", ["C(g)", "I(g == '{}')"])
def test_sql_finds_the_levels_that_duckdb_has_read_as_another_type(levels, term, tmp_path):
    import duckdb

    (path := tmp_path / "rows.csv").write_text("g,y\n" + f"{levels[0]},0.5\n{levels[1]},2.5\n" * 20)
    model = polyak.fit(path, formula="y ~ " + term.format(levels[1]), categorical=["g"])
    found = in_duckdb(model.to_sql(), duckdb.read_csv(str(path)).pl())
    assert found == pytest.approx([0.5, 2.5] * 20)


@pytest.mark.parametrize(
    ("spell", "strangers"),
    [
        (lambda k: f"id{k}", ["id", "d1", "id1][id2", "id1]", ""]),
        (lambda k: f"[{k}]{{'{k % 7}", ["[1]", "]", "<[1]{'1>"]),
        (lambda k: int(k) - 300, [10**6]),
        (lambda k: datetime.date(2020, 1, 1) + datetime.timedelta(int(k)), [datetime.date(1999, 1, 1)]),
    ],
)
@pytest.mark.parametrize("levels", [20, 1200])
def test_long_lists_of_levels_take_few_branches(spell, strangers, levels):
    """Each branch costs DuckDB a copy of the key, which for thousands of levels is gigabytes."""
    rng = np.random.default_rng(levels)
    ids = [spell(k) for k in rng.permutation(3 * levels) % levels]
    frame = pl.DataFrame({"id": ids, "y": rng.normal(size=len(ids))})
    model = polyak.fit(frame, formula="y ~ C(id)", l2=1e-3, inference=None)
    assert model.to_sql().count("WHEN") < 100
    assert_routes_agree(model, pl.DataFrame({"id": [*ids[:200], *strangers, None]}))


def test_a_cross_with_many_levels_takes_few_branches():
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"x": rng.normal(0, 15, 4000), "g": rng.choice(["a", "b"], 4000), "y": rng.normal(size=4000)})
    frame = frame.with_columns(id=pl.Series([f"id{k}" for k in rng.integers(0, 700, 4000)]))
    model = polyak.fit(frame, formula="y ~ id:g + C(ceil(x))", l2=1e-3, inference=None)
    assert model.to_sql().count("WHEN") < 100
    assert_routes_agree(model, frame.head(300))


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("treated & year >= start", pl.col("treated") & (pl.col("year") >= pl.col("start"))),
        ("g == 'a' | not year < pmin(start, 7)", (pl.col("g") == "a") | (pl.col("year") >= pl.col("start").clip(0, 7))),
        ("2 < year <= start", (pl.col("year") > 2) & (pl.col("year") <= pl.col("start"))),
        ("year * (treated | month(t) > 6)", pl.col("year") * (pl.col("treated") | (pl.col("t").dt.month() > 6))),
    ],
)
def test_one_side_of_a_test_settles_it_in_spite_of_a_gap(call, expected):
    """Polars has the three-valued logic of R and SQL."""
    rng = np.random.default_rng(0)
    columns = served.table(rng, 600) | {"treated": (rng.random(600) < 0.5).tolist(), "g": ["a", "b", "c"] * 200}
    columns |= {name: rng.integers(0, 10, 600).tolist() for name in ("year", "start")}
    frame = pl.DataFrame(served.with_gaps(rng, columns, ["treated", "start", "g", "t"], 0.15)).with_columns(w=expected)
    model, plain = polyak.fit(frame, formula=f"x ~ I({call})"), polyak.fit(frame, formula="x ~ w")
    assert model.rows == plain.rows == frame["w"].count()
    np.testing.assert_allclose(model.predict(frame), plain.predict(frame), atol=1e-9)
    assert_routes_agree(model, frame)


@pytest.mark.parametrize("role", [{}, {"numeric": ["wait"]}, {"exposure": "wait"}])
def test_sql_reads_a_duration_in_seconds_and_never_as_ticks(role, tmp_path):
    seconds = np.arange(1, 41) * 100
    table = pl.DataFrame({"wait": seconds.astype("m8[s]").astype("m8[ns]"), "y": seconds // 900})
    table.write_parquet(path := tmp_path / "waits.parquet")
    model = polyak.fit(path, target="y", loss="poisson", **role)

    def in_sql(wait):
        query = f"SELECT {model.to_sql()} FROM (SELECT {wait} AS wait FROM '{path}')"
        return np.ravel(duckdb.connect().execute(query).fetchall())

    for wait in ("wait / 1e9", "to_microseconds(wait // 1000)"):
        assert in_sql(wait) == pytest.approx(model.predict(path))
    with pytest.raises(duckdb.Error, match="column wait has whole numbers of an unknown unit"):
        in_sql("wait")
    with closing(sqlite3.connect(":memory:")) as database:
        assert database.execute(f"SELECT {model.to_sql()} FROM (SELECT 100 AS wait)").fetchall() == [(None,)]
