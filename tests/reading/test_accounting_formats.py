"""Amounts and totals as accountants' spreadsheets save them."""

import sqlite3

import duckdb
import numpy as np
import polars as pl
import pytest

import polyak


def point(x):
    return f"{abs(x):,.0f}"


def comma(x):
    return point(x).replace(",", ".")


STYLES = {
    "Dutch": lambda x: f"€ {'-' * (x < 0)}{comma(x)},-",
    "German": lambda x: f"{'-' * (x < 0)}{comma(x)},-- €" if x else " -   € ",
    "Swiss": lambda x: "-" * (x < 0) + point(x).replace(",", "'") + ".–",
    "US accounting": lambda x: f" ${point(x)}.00 " if x > 0 else f" $({point(x)}.00)" if x else " $-   ",
    "comma style": lambda x: f" {point(x)}.00 " if x > 0 else f" ({point(x)}.00)" if x else " -   ",
    "euro comma style": lambda x: f"{'-' if x < 0 else ' '}{comma(x)},00   " if x else " -     ",
    "French": lambda x: "-" * (x < 0) + point(x).replace(",", "\u202f") + ",00",
    "trailing minus": lambda x: f"{comma(x)},00{'-' * (x < 0)}",
}


@pytest.mark.parametrize("style", STYLES)
def test_every_route_reads_the_amounts(style, tmp_path):
    rng = np.random.default_rng(0)
    x = rng.integers(-3000, 20_000, 60) * (np.arange(60) % 3 > 0)
    y, written = x / 1000 + rng.normal(size=60), [STYLES[style](own) for own in x.tolist()]
    (table := pl.DataFrame({"x": written, "y": y})).write_csv(path := tmp_path / "sums.csv", separator=";")
    model, expected = polyak.fit(path, target="y"), np.polyval(np.polyfit(x, y, 1), x)
    np.testing.assert_allclose(model.predict(path), expected)
    np.testing.assert_allclose([model.predict_one({"x": own}) for own in written], expected)
    for database in (duckdb.connect(), sqlite3.connect(":memory:")):
        database.execute("CREATE TABLE t (x TEXT)")
        database.executemany("INSERT INTO t VALUES (?)", table.select("x").rows())
        np.testing.assert_allclose(np.ravel(database.execute(f"SELECT {model.to_sql()} FROM t").fetchall()), expected)
        database.close()


@pytest.mark.parametrize("footer", [",,\n" * 3, "Source: accounts,,\n", ",,\nSource: accounts,,\n,,\n"])
def test_a_total_above_a_footer_is_left_out(footer, tmp_path):
    x, y = np.random.default_rng(0).integers(100, size=(2, 30))
    rows = "".join(f"{'ab'[k % 2]},{x[k]},{y[k]}\n" for k in range(30))
    (path := tmp_path / "sums.csv").write_text(f"shop,x,y\n{rows}Total,{x.sum()},{y.sum()}\n{footer}")
    model = polyak.fit(path, formula="y ~ x", loss="squared")
    assert model.rows == 30 and model.coef[0] == pytest.approx(np.polyfit(x, y, 1)[0])
    assert any(note.startswith("Row 31 of") and "is a total" in note for note in model.notes)


def test_a_total_that_closes_a_frame_is_noted():
    x = np.arange(1.0, 21)
    frame = pl.DataFrame({"shop": [*"ab" * 10, "Total"], "x": np.r_[x, x.sum()], "y": np.r_[x % 3 / 7, 3]})
    for rows, is_noted in ((frame, True), (frame[:-1], False)):
        assert any("looks like a total" in note for note in polyak.fit(rows, target="y").notes) == is_noted
