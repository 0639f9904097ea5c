"""Currency and percent signs are stripped, so a column may not mix them by any route."""

import sqlite3

import numpy as np
import polars as pl
import pytest

import polyak

SIZES = np.arange(2, 42)


def table(form):
    return pl.DataFrame({"x": [form.format(k) if form else float(k) for k in SIZES], "y": 2.0 * SIZES})


def learn(route, tables, folder):
    paths = [folder / f"{k}.csv" for k in range(len(tables))]
    for part, path in zip(tables, paths, strict=True):
        part.write_csv(path)
    if route in ("files", "frames"):
        return polyak.fit(paths if route == "files" else iter(tables), target="y")
    if route == "one frame":
        return polyak.fit(pl.concat(tables, how="vertical_relaxed"), target="y")
    learner = polyak.Online("squared", start=polyak.fit(tables[0], target="y") if route == "start" else None)
    for part in tables:
        for rows in part.to_dicts() if route == "dicts" else [part]:
            (learner.update_one if route == "dicts" else learner.update)(rows, "y")
    return learner.model


ROUTES = ["files", "frames", "one frame", "stream", "start", "dicts"]


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    "forms", [("${}", "¥{}"), ("", "${}", "{} €"), ("{}%", "${}"), ("{}%", ""), ("", "{}%"), ("{}％", "{}.5")]
)
def test_mixed_units_are_refused(route, forms, tmp_path):
    with pytest.raises(polyak.InputError, match=r"column 'x' has .* but .* its units may differ"):
        learn(route, list(map(table, forms)), tmp_path)


@pytest.mark.parametrize("route", ROUTES)
def test_a_currency_may_be_left_off_and_so_may_the_percent_sign_of_zero(route, tmp_path):
    zero = pl.DataFrame({"x": ["0", "n/a"], "y": [0.0, 40.0]})
    for tables, row in ([table(""), table("${}"), table("")], "$20"), ([table("{}%"), zero], "20%"):
        assert learn(route, tables, tmp_path).predict_one({"x": row}) == pytest.approx(40, abs=1)


@pytest.mark.parametrize("numeric", [[], ["x"]])
def test_new_data_must_have_the_currency_of_the_fit(numeric, tmp_path):
    polyak.fit(table("${}"), target="y", numeric=numeric).save(tmp_path / "model")
    model, database = polyak.load(tmp_path / "model"), sqlite3.connect(":memory:")
    in_sql = [database.execute(f"SELECT {model.to_sql()} FROM (SELECT ? x)", [x]).fetchone()[0] for x in ("$5", "€5")]
    database.close()
    assert in_sql == [pytest.approx(10), None]
    assert model.predict([{"x": "$5"}, {"x": 5}]) == pytest.approx(10)
    for predict, rows in (model.predict_one, {"x": "€5"}), (model.predict, {"x": ["$5", "€5"]}):
        with pytest.raises(polyak.InputError, match="'€5'"):
            predict(rows)
