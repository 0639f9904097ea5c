"""Totals under any label, blank rows, and what new data passes over."""

import datetime
import warnings

import numpy as np
import polars as pl
import pytest
import xlsxwriter

import polyak
from polyak.cli import run
from polyak.features.kept import kept_columns
from polyak.io.batch import Batch
from polyak.io.files import content
from polyak.io.files.sheet import Header, table_within
from polyak.io.read import read_batches
from polyak.io.reading import Reading

RNG = np.random.default_rng(0)
X, Y = RNG.integers(1, 900, 40), RNG.gamma(2, 700, 40).round(2)
TABLE = pl.DataFrame({"id": [f"P{k}" for k in range(40)], "x": X, "y": Y})
SUMS, LINE = f"{X.sum()},{Y.sum():.2f}", np.polyval(np.polyfit(X, Y, 1), X)


def saved(folder, text, name="a.csv"):
    (folder / name).write_text(text)
    return folder / name


def workbook(path, **sheets):
    with xlsxwriter.Workbook(path, {"default_date_format": "dd/mm/yyyy"}) as book:
        for name, frame in sheets.items():
            sheet = book.add_worksheet(name)
            for k, row in enumerate([frame.columns, *frame.rows()]):
                sheet.write_row(k, 0, row)
    return path


@pytest.mark.parametrize(
    "footer",
    [
        f"Summe,{SUMS}\n",
        f",,{Y.sum():.2f}\n",
        f"Total 2024,{SUMS}\nAverage,{X.mean():.1f},{Y.mean():.2f}\n",
        f"Total,{SUMS}\n,,\nLedger,,{Y.sum():.2f}\nDifference,,0.01\nChecked,,\n",
    ],
)
def test_a_total_is_known_by_its_numbers(footer, tmp_path):
    model = polyak.fit(path := saved(tmp_path, TABLE.write_csv() + footer), formula="y ~ x")
    with pytest.warns(polyak.SkippedDataWarning, match="Row 41 .* is a total"):
        np.testing.assert_allclose(model.predict(path), [*LINE, *[np.nan] * footer.count("\n")])


def pivot(label, is_above, grand=True):
    """TABLE in four regions, each with a subtotal."""
    parts = [[f"Grand Total,,{SUMS}\n"] * grand]
    for k, part in enumerate(TABLE.iter_slices(10)):
        total = f"{label.format(k)},,{part['x'].sum()},{part['y'].sum():.2f}\n"
        rows = [f"R{k},{line}\n" for line in part.write_csv(include_header=False).split()]
        parts.insert(len(parts) if is_above else -1, [total, *rows] if is_above else [*rows, total])
    return "region,id,x,y\n" + "".join(line for part in parts for line in part)


@pytest.mark.parametrize("grand", [False, True])
@pytest.mark.parametrize("is_above", [False, True])
@pytest.mark.parametrize("label", ["R{} Total", "Total R{}", "Subtotal", "TOTAL:"])
def test_subtotals_are_left_out(label, is_above, grand, tmp_path):
    model = polyak.fit(path := saved(tmp_path, pivot(label, is_above, grand)), formula="y ~ x")
    with pytest.warns(polyak.SkippedDataWarning, match="is a total, and was left out with"):
        predictions = model.predict(path)
    assert len(predictions) == 44 + grand
    np.testing.assert_allclose(predictions[~np.isnan(predictions)], LINE)


@pytest.mark.parametrize("footer", ["Run date:,2024-12-31,,\n", "Count,40,40,40\nPrepared by,Accounts,,\n"])
def test_a_footer_hides_no_subtotal(footer, tmp_path):
    model = polyak.fit(saved(tmp_path, pivot("R{} Total", False) + footer), formula="y ~ x")
    np.testing.assert_allclose(model.predict(TABLE), LINE)


@pytest.mark.parametrize("rows", [8, 40])
def test_a_labelled_total_above_an_average_needs_neither_many_rows_nor_positive_ones(rows, tmp_path):
    table = TABLE.head(rows).with_columns(pl.col("y") - 500)
    x, y = table["x"].sum(), table["y"].sum()
    path = saved(tmp_path, table.write_csv() + f"Total,{x},{y:.2f}\nSchnitt,{x / rows},{y / rows:.2f}\nP40,3,4\n")
    assert polyak.fit(path, formula="y ~ x").rows == rows + 1


@pytest.mark.parametrize("label", ["R{} Ergebnis", "", "*"])
def test_subtotals_under_other_labels_are_refused(label, tmp_path):
    with pytest.raises(polyak.InputError, match="has subtotals"):
        polyak.fit(saved(tmp_path, pivot(label, False).replace("Grand Total", "All")), formula="y ~ x")


@pytest.mark.parametrize(
    "footer",
    [
        f"Min,{X.min()},{Y.min()}\nMax,{X.max()},{Y.max()}\nTotal,{SUMS}\n",
        f"Total,{SUMS}\n" + "Checked by,,\nRun,7,\n" * 4,
        f"Odd Total,{X[1::2].sum()},{Y[1::2].sum():.2f}\nEven Total,{X[::2].sum()},{Y[::2].sum():.2f}\n",
    ],
)
def test_a_closing_block_of_summaries_is_left_out(footer, tmp_path):
    model = polyak.fit(saved(tmp_path, TABLE.write_csv() + footer), formula="y ~ x")
    np.testing.assert_allclose(model.predict(TABLE), LINE)


def test_a_person_called_max_is_no_summary(tmp_path):
    table = pl.DataFrame({"name": [*TABLE["id"], "Max", "Ida"], "y": [*Y, 1.5, 2.5]})
    path = saved(tmp_path, table.write_csv() + f"Total,{table['y'].sum():.2f}\n")
    assert polyak.fit(path, formula="y ~ 1").rows == 42


def test_a_total_at_the_top_is_left_out(tmp_path):
    path = saved(tmp_path, f"id,x,y\nTotal,{SUMS}\n" + TABLE.write_csv(include_header=False))
    np.testing.assert_allclose(polyak.fit(path, formula="y ~ x").predict(TABLE), LINE)


def test_subtotals_in_a_file_of_several_batches_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "CHUNK_BYTES", 50_000)
    header, rows = pivot("Subtotal", False, grand=False).split("\n", 1)
    with pytest.raises(polyak.InputError, match="has subtotals that cannot"):
        polyak.fit(saved(tmp_path, f"{header}\n{rows * 300}"), formula="y ~ x")


@pytest.mark.parametrize("sums", [False, True])
def test_a_total_that_is_a_level_is_data(sums, tmp_path):
    men, women = Y[:20], Y[20:]
    y = np.c_[men + women if sums else X[:20], men, women].ravel()
    table = pl.DataFrame({"sex": ["Total" if sums else "Total knee", "Male", "Female"] * 20, "y": y})
    assert polyak.fit(saved(tmp_path, table.write_csv()), target="y").rows == 60


def test_a_total_with_a_decimal_comma(tmp_path):
    text = (TABLE.write_csv() + f"Summe,5,{Y.sum():.2f}\n").replace(",", ";").replace(".", ",")
    assert polyak.fit(saved(tmp_path, text), formula="y ~ x").rows == 40


def test_a_total_of_several_batches(tmp_path, monkeypatch):
    monkeypatch.setattr(content, "CHUNK_BYTES", 50_000)
    path = saved(tmp_path, pl.concat([TABLE] * 300).write_csv() + f"Summe,{300 * X.sum()},{300 * Y.sum():.2f}\n")
    assert len(list(read_batches(path))) > 2
    assert polyak.fit(path, formula="y ~ x").rows == 12_000


@pytest.mark.parametrize("x", [[2**k for k in range(30)], [1] * 12 + [12], [-5, *range(100, 120), 2185], [70, 80, 150]])
def test_a_sum_by_chance_is_a_real_row(x, tmp_path):
    path = saved(tmp_path, pl.DataFrame({"x": x, "y": Y[: len(x)]}).write_csv())
    assert polyak.fit(path, formula="y ~ x").rows == len(x)


def test_real_rows_below_a_total_are_kept(tmp_path):
    path = saved(tmp_path, TABLE.write_csv() + f"Summe,{SUMS}\nP40,7,99.5\n")
    assert polyak.fit(path, formula="y ~ x").rows == 41


def test_rows_that_are_ready_do_not_wait_for_the_next():
    source = (Batch(TABLE[k : k + 4].cast({"x": pl.Float64}), first=k) for k in range(0, 40, 4))
    batches = table_within(source, Header(TABLE.columns, 1), Reading(prompt=True))
    assert [next(batches).first for _ in range(9)] == list(range(0, 36, 4))
    assert next(source).first == 36


@pytest.mark.filterwarnings("ignore::polyak.SkippedDataWarning")
@pytest.mark.parametrize("role", ["exposure", "weights"])
def test_a_blank_row_has_no_price_and_no_score(role, tmp_path):
    clean = TABLE.with_columns(w=pl.Series(X % 7 + 1.0))
    gappy = pl.concat([clean.clear(1), clean[:9], clean.clear(2), clean[9:], clean.clear(1)])
    path = saved(tmp_path, gappy[:-1].write_csv() + f"Total,{SUMS},{clean['w'].sum()}\n")
    model, blank = polyak.fit(path, formula="y ~ x", loss="poisson", **{role: "w"}), gappy["x"].is_null().to_numpy()
    for data in (path, gappy)[: 1 + (role == "exposure")]:
        for method in model.predict, model.predict_interval:
            assert np.isnan(method(data)[blank]).all()
            np.testing.assert_allclose(method(data)[~blank], method(clean))
    assert model.score(path) == pytest.approx(model.score(clean)) == model.score(gappy)
    assert np.isnan(model.predict(saved(tmp_path, "id,x,y,w\n,,,\n"))).all()


@pytest.mark.parametrize("classes", [2, 3])
def test_a_blank_row_has_no_label(classes, tmp_path):
    model = polyak.fit(TABLE.with_columns(y=pl.Series(["abc"[k % classes] for k in range(40)])), formula="y ~ x")
    labels = model.classify(saved(tmp_path, "id,x\nP1,5\n,\nP2,7\n"))
    assert [label is None for label in labels] == [False, True, False]


def test_new_data_warns_of_skipped_sheets_and_files_but_not_of_markers(tmp_path):
    model = polyak.fit(TABLE, formula="y ~ x")
    for name, text in {"a.csv": TABLE.write_csv(), "_SUCCESS": "", "README.md": "Read me"}.items():
        saved(tmp_path, text, name)
    with warnings.catch_warnings(action="error"):
        model.predict(tmp_path)
    book = workbook(tmp_path / "b.xlsx", Jan=TABLE, Feb=TABLE)
    with pytest.warns(polyak.SkippedDataWarning, match="not 'Feb'"):
        model.predict(book)
    with pytest.warns(polyak.SkippedDataWarning, match="b.xlsx"):
        model.score(tmp_path)


def test_the_settings_of_a_windows_folder_are_not_data(tmp_path):
    workbook(tmp_path / "a.xlsx", Jan=TABLE)
    saved(tmp_path, "[.ShellClassInfo]\nIconIndex=3\n", "desktop.ini")
    assert polyak.fit(tmp_path, formula="y ~ x").rows == 40


def test_kept_cells_are_written_as_a_workbook_shows_them(tmp_path):
    day, noon = datetime.datetime(2024, 1, 31), datetime.datetime(2024, 1, 31, 12)
    frame = pl.DataFrame({"policy": [100234, 4000123456789], "x": [1.0, 2.5], "start": [day, day], "at": [day, noon]})
    (batch,) = read_batches(workbook(tmp_path / "a.xlsx", Jan=frame))
    assert kept_columns(batch, frame.columns).rows() == [
        ("100234", "1", "2024-01-31", "2024-01-31 00:00:00"),
        ("4000123456789", "2.5", "2024-01-31", "2024-01-31 12:00:00"),
    ]


def test_dashes_read_as_gaps_are_counted(tmp_path):
    path = saved(tmp_path, TABLE.write_csv() + "A,1,-\nB,2, - \nC,3,NA\nD,4, -     \n")
    assert "Lone dashes read as gaps and not as zeros, 2 in all: 'y'." in polyak.fit(path, formula="y ~ x").notes


def test_months_written_with_a_point_follow_the_date_format(tmp_path):
    months = pl.Series([datetime.date(2020 + k // 12, k % 12 + 1, 1) for k in range(40)])
    path = saved(tmp_path, TABLE.with_columns(x=months.dt.to_string("%m.%Y")).write_csv())
    model, days = polyak.fit(path, formula="y ~ x", date_format="%m.%Y"), months.to_physical().to_numpy()
    np.testing.assert_allclose(model.predict(path), np.polyval(np.polyfit(days, Y, 1), days))


SHOWN = np.arange(20, 60)  # each was a little more before it was rounded


@pytest.mark.parametrize(
    ("scale", "footer", "rows"),
    [
        (1, f",,{SHOWN.sum() + 4}", 40),
        (1, f"Total claims,5,{SHOWN.sum() + 4}", 40),
        (100, f"Gesamt,5,{100 * SHOWN.sum() + 4}", 40),
        (1, f"Total,5,{SHOWN.sum() + 4}\nTotals may not add up,,", 40),
        (1, f",,{SHOWN.sum() + 15}", 40),
        (1, f"P40,5,{SHOWN.sum() + 4}", 41),
        (1, f",,{SHOWN.sum() + 19}", 41),
        (1, "Total Wine,,33", 41),
    ],
)
def test_a_total_of_digits_that_are_not_shown(scale, footer, rows, tmp_path):
    path = saved(tmp_path, TABLE.with_columns(y=scale * SHOWN).write_csv() + footer + "\n")
    assert polyak.fit(path, formula="y ~ 1").rows == rows


def test_a_stream_passes_over_a_total_that_has_an_exposure(tmp_path):
    path, output = saved(tmp_path, TABLE.write_csv() + f"Total,{SUMS}\n"), tmp_path / "model.polyak"
    flags = ["--formula", "y ~ 1", "--loss", "poisson", "--exposure", "x", "--save-rows", "7", "--output", str(output)]
    assert run(["learn", str(path), *flags]) == 0
    assert np.exp(polyak.load(output).intercept) == pytest.approx(Y.sum() / X.sum(), rel=0.02)
