"""How each column is read is settled once, whatever the order of the rows, and holds for new data."""

import datetime as dt
import io
import json
import sys
import warnings
from itertools import permutations

import numpy as np
import pandas as pd
import polars as pl
import pytest
from data_support import columns, encoded, read

import polyak
from polyak.cli import run
from polyak.errors import InputError
from polyak.features import tallies
from polyak.features.dataset import Roles
from polyak.features.load import encode, restore_encoding

EPOCH = dt.date(1970, 1, 1)


@pytest.fixture
def files(tmp_path):
    """Write each list of lines as a file under the same header."""

    def write(header, *parts):
        paths = [tmp_path / f"{len(list(tmp_path.iterdir())) + k}.csv" for k in range(len(parts))]
        for path, lines in zip(paths, parts, strict=True):
            path.write_text("\n".join([header, *lines]) + "\n")
        return paths

    return write


def days(*dates):
    return [(dt.date(*date) - EPOCH).days for date in dates]


def restored(dataset):
    return restore_encoding(dataset.encoding.to_state())


@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([["1.250", "2.500"], ["3,5"], ["7"]], {"x": [3.5, 7, 1250, 2500]}),
        ([["1,250", "2,500"], ["3.5"], ["7"]], {"x": [3.5, 7, 1250, 2500]}),
        ([["1,250"], ["0,125"]], {"x": [0.125, 1.25]}),
        ([["01/02/1970"], ["13/01/1970"]], {"x": [12, 31]}),
        ([["01/02/1970"], ["01/13/1970"]], {"x": [1, 12]}),
        ([["12", "7"], ["A7"]], {"x=12": [0, 0, 1], "x=7": [0, 0, 1], "x=A7": [0, 0, 1]}),
        ([["120", "120"], ["007"]], {"x=007": [0, 0, 1], "x=120": [0, 1, 1]}),
        ([["007"], ["1.5"]], {"x": [1.5, 7]}),
        ([["true"], ["maybe"]], {"x=maybe": [0, 1], "x=true": [0, 1]}),
        ([["NA"], ["2", "4"]], {"x": [2, 3, 4], "x=(missing)": [0, 0, 1]}),
        ([["１２"], ["３．５"]], {"x": [3.5, 12]}),
    ],
    ids=str,
)
def test_the_order_of_the_files_decides_nothing(files, parts, expected):
    paths = files("x;y", *([f"{value};1" for value in part] for part in parts))
    for order in permutations(paths):
        assert {name: sorted(values) for name, values in columns(read(list(order))).items()} == expected


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([["1.5"], ["2,5"]], "'1.5' in row 1 .* but '2,5' in row 1"),
        ([["1,250"], ["7"]], "'1,250' in row 1 .*`decimal`"),
        ([["01/02/2024"], ["03/03/2024"]], "'01/02/2024' in row 1 .*`date_format`"),
        ([["13/01/2024"], ["01/13/2024"]], "13/.*2024"),
        ([list(map(str, range(40))), ["4O"]], "'4O' in row 1 .*not a number"),
    ],
    ids=range(5),
)
def test_contradictions_and_ambiguities_are_refused_in_any_order(files, parts, message):
    for order in permutations(files("x;y", *([f"{value};1" for value in part] for part in parts))):
        with pytest.raises(InputError, match=message):
            read(list(order))


def test_a_column_follows_the_others_in_use(files):
    paths = files("km;price;y", ["2.000;15;1"], ["3.000;9,5;1"])
    assert columns(read(paths))["km"] == [2000, 3000]
    assert columns(read(paths, drop=["price"]))["km"] == [2, 3]
    paths = files("start,end,y", ["01/02/1970,25/02/1970,1"])
    assert columns(read(paths))["start"] == [31]


def test_rows_that_cannot_be_read_twice_are_refused_with_the_remedy():
    parts = [{"x": ["1.250"], "y": [1]}, {"x": ["3,5"], "y": [1.0]}]
    with pytest.raises(InputError, match=r"'x' was misread.*`decimal`"):
        read(iter(parts))
    assert columns(read(iter(parts), decimal=","))["x"] == columns(read(parts))["x"] == [1250, 3.5]


def test_an_ordinary_pipe_is_read_once(monkeypatch):
    text = "km;price;when;y\n" + "150.000;9,5;01.02.2024;1.200\n90.500;12;13.02.2024;800\n" * 20
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(text.encode()))))
    dataset = read("-")
    assert (columns(dataset)["km"][:2], dataset.source.resident.y[:2].tolist()) == ([150_000, 90_500], [1200, 800])


def test_new_rows_are_read_as_the_fit_was(files):
    [path] = files("x;t;years;y", ["1.500;13/01/70;0,5;1", "2,5;14/03/70;1;2"])
    encoding = restored(read(path, exposure="years"))
    [new] = files("t;x;years", ["01/02/70;1.000;1.000"])
    [(block, _)] = encode(encoding, new, Roles(exposure="years"))
    assert (block.rows.matrix.tolist(), np.exp(block.offsets)) == ([[1000, 31]], pytest.approx([1000]))
    with pytest.raises(InputError, match=r"'2\.5' in row 1"):
        encoded(encoding, files("x;t", ["2.5;01/02/70"]))


def test_a_model_of_typed_data_reads_files_of_either_mark(files):
    encoding = read({"x": [0.0, 2000.0], "z": [0.0, 3.0], "y": [1, 2]}).encoding
    assert encoded(encoding, files("x;z", ["1.500;2,5"])).tolist() == [[1500, 2.5]]
    assert encoded(encoding, files("x;z", ["1.500;2.5"])).tolist() == [[1.5, 2.5]]


@pytest.mark.parametrize(
    ("written", "years"),
    [(["38", "69", "99", "04"], [1938, 1969, 1999, 2004]), (["19", "24", "45"], [2019, 2024, 2045])],
    ids=["births", "maturities"],
)
def test_years_of_two_digits_stay_together(files, written, years):
    for order in permutations(files("t,y", *([f"25/01/{year},1"] for year in written)), len(written)):
        dataset = read(list(order))
        assert sorted(columns(dataset)["t"]) == days(*((year, 1, 25) for year in years))
    assert encoded(restored(dataset), {"t": [f"25/01/{written[0]}"]}).tolist() == [days((years[0], 1, 25))]


def test_the_options_override_what_would_be_found(files):
    paths = files("x,region,t,stamp,y", ["-999,NA,01/02/1970,x,1", "4,EU,02/02/1970,x,1", "2,?,,x,1", "2,,,x,1"])
    dataset = read(paths, na_values=["-999"], date_format="%d/%m/%Y", drop=["stamp"])
    found = columns(dataset)
    assert (found["x"][0], found["x=(missing)"], found["t"][:2]) == (pytest.approx(8 / 3), [1, 0, 0, 0], [31, 32])
    assert [name for name in found if "region" in name] == [f"region={k}" for k in ("?", "EU", "NA", "(missing)")]
    new = encoded(restored(dataset), {"x": [-999], "region": ["NA"], "t": ["03/02/1970"]})
    assert dict(zip(found, new[0], strict=True)).items() >= {"x=(missing)": 1, "region=NA": 1, "t": 33}.items()
    assert columns(read(files("t,y", ["19700201,1", "19700111,1"]), date_format="%Y%m%d"))["t"] == [31, 10]
    assert columns(read(files("x,y", ["1.250,1"]), decimal=","))["x"] == [1250]
    with pytest.raises(InputError, match="no column has dates written as `date_format` says"):
        read(files("x,y", ["1,1"]), date_format="%d/%m/%Y")


@pytest.mark.parametrize("levels", [["z", "NA", "a"], ["Low", "low", "LOW"], ["2.0", "2", " 2"], ["b", "a", "true"]])
def test_declared_levels_are_kept_in_their_order(levels):
    values = [*reversed(levels), None]
    enum = pl.Series(values, dtype=pl.Enum([levels[0], "unused", *levels[1:]]))
    for column in (pd.Categorical(values, [*levels, "unused"]), enum):
        frame = (pd.DataFrame if isinstance(column, pd.Categorical) else pl.DataFrame)({"c": column, "y": column})
        dataset = read(frame[["c"]], [1, 2, 3, 4])
        assert dataset.encoding.names() == [*(f"c={level}" for level in levels), "c=(missing)"]
        assert encoded(restored(dataset), frame).argmax(axis=1).tolist() == [2, 1, 0, 3]
        assert read(frame).labels.tolist() == levels


def test_only_null_is_a_gap_in_typed_text(files):
    frame = pl.DataFrame({"c": ["NA", "", None, "EU"], "y": ["NA", "EU", "NA", None]})
    dataset = read(frame)
    assert (dataset.encoding.names(), dataset.labels.tolist()) == (["c=(empty)", "c=NA", "c=(missing)"], ["EU", "NA"])
    assert encoded(restored(dataset), files("c,x", ["NA,1", ",1", "null,1"])).argmax(axis=1).tolist() == [1, 2, 2]
    model = polyak.fit({"x": [1, 2, 3, 4], "y": ["NA", "EU", "EU", "NA"]}, target="y")
    assert model.score(files("x,y", ["1,NA", "2,EU"]))["rows"] == 2


@pytest.mark.parametrize("values", [["45%", "5%"], ["$12", "$7"], ["(20)", "3"], ["1 200", "35"]], ids=str)
def test_dressed_numbers_are_the_same_in_a_frame_and_in_a_file(files, values):
    in_file = columns(read(files("x;y", [f"{value};1" for value in values])))
    assert list(in_file) == ["x"] and columns(read({"x": values, "y": [1, 1]})) == in_file


def test_whole_numbers_under_the_name_of_an_identifier(files):
    rows = np.arange(60)
    frame = pl.DataFrame({"storeID": rows % 3, "order_id": rows, "id_score": rows / 7, "index": rows % 5, "y": rows})
    for data in (frame, files(",".join(frame.columns), frame.write_csv(include_header=False).splitlines())):
        assert read(data).encoding.names() == ["id_score", "index", "storeID=0", "storeID=1", "storeID=2"]
    assert read(files("shop_id,y", ["7,1", "NA,1", "7,1"])).encoding.names() == ["shop_id=7", "shop_id=(missing)"]


@pytest.mark.parametrize("name", ["Unnamed: 0", "...1", "_c0", ""])
def test_saved_row_numbers_are_left_out_though_each_file_counts_afresh(files, name):
    lines = [f"{k},{k % 7},1" for k in range(30)]
    assert read(files(f"{name},x,y", lines, lines)).encoding.names() == ["x"]


@pytest.mark.parametrize("prefix", ["u", ""])
def test_a_category_is_not_lost_for_starting_like_an_identifier(files, monkeypatch, prefix):
    monkeypatch.setattr(tallies, "_ENOUGH_IDENTIFIERS", 30)
    wave = [f"{prefix}{k},1" for k in range(1, 51)]
    assert read(files("user_id,y", wave, wave, wave)).encoding.width == 50


def test_a_fit_with_no_feature_left_is_refused_unless_asked_for():
    frame = {"key": [f"k{k}" for k in range(30)], "blank": [None] * 30, "y": np.arange(30.0) / 2}
    with pytest.raises(InputError, match=r"no column is left.*'key'.*'blank'"):
        polyak.fit(frame, target="y")
    assert polyak.fit(frame, target="y", drop=["key", "blank"]).intercept == pytest.approx(7.25)


def test_every_change_to_the_data_is_stated(files):
    lines = ["male;NA;1,5;01/02/99;3;007;;yes", "Male;DE;2;13/02/99;big;120;;Yes", "male;DE;2;13/02/99;4;120;;no"]
    notes = " ".join(read(files("sex;region;x;t;size;zip;blank;y", lines), numeric=["size"]).notes)
    for statement in [
        "merged in 'sex': 1, such as 'Male' as 'male'",
        "merged in 'y'",
        "gaps in 'region' (see `na_values`): 'NA'",
        "decimal comma: 'x'",
        "day first: 't'",
        "1950 to 2049: 't'",
        "not being numbers, 1 in all: 'size'",
        "most levels are numbers (see `numeric`): 'zip'",
        "no values: 'blank'",
    ]:
        assert statement in notes


def test_prediction_warns_of_values_unlike_those_of_the_fit():
    encoding = restored(read({"x": [0.0, 10.0, 5.0], "z": [1.0, None, 2.0], "y": [1, 2, 3]}))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        encoded(encoding, {"x": [-15, 25], "z": [None, 3]})
    with pytest.warns(polyak.UnusualValueWarning, match="gaps .*: 'x' in 2 of the rows$"):
        encoded(encoding, {"x": [None, 1, None], "z": [None, 1, 1]})
    with pytest.warns(polyak.UnusualValueWarning, match="far outside .*: 'x' in 2 of the rows, such as 5000$"):
        encoded(encoding, iter([{"x": [5000, 1], "z": [1, 1]}, {"x": [-40.0], "z": [1]}]))


def test_an_infinite_date_is_refused():
    with pytest.raises(InputError, match=r"'t' .* row 1, which is an infinite date"):
        read(pl.DataFrame({"t": pl.Series([0, 2**31 - 1], dtype=pl.Int32).cast(pl.Date), "y": [1, 2]}))


def test_the_columns_command_shows_what_a_fit_would_do(files, capsys):
    lines = [f"k{k};{k},5;{'NS'[k % 2]};{13 + k % 2}.01.2024;{'ab'[k % 2]}" for k in range(30)]
    [path] = map(str, files("key;x;side;day;y", lines))
    assert run(["columns", path, "--target", "y"]) == 0
    assert [line.split() for line in capsys.readouterr().out.splitlines()[1:6]] == [
        ["y", "target", "category", "2", "levels"],
        ["key", "left", "out"],
        ["x", "feature", "number", "0.5", "to", "29.5"],
        ["side", "feature", "category", "2", "levels"],
        ["day", "feature", "date", "2024-01-13", "to", "2024-01-14"],
    ]
    assert run(["columns", path, "--json", "--drop", "key"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["rows"], report["columns"][0]["decimal"], len(report["columns"])) == (30, ",", 4)


def test_a_key_that_json_lines_leave_out_is_a_gap(tmp_path):
    paths = [tmp_path / "a.jsonl", tmp_path / "b.jsonl"]
    paths[0].write_text('{"x": 1, "y": 1}\n{"x": 3, "y": 2}\n')
    paths[1].write_text('{"c": "u", "y": 3}\n')
    dataset = read(paths)
    assert columns(dataset) == {"x": [1, 3, 2], "x=(missing)": [0, 0, 1], "c=u": [0, 0, 1], "c=(missing)": [1, 1, 0]}
    assert encoded(dataset.encoding, paths[1]).tolist() == [[2, 1, 1, 0]]
    with pytest.raises(InputError, match="no row has a column 'z'"):
        read(paths, categorical=["z"])


def test_roles_given_as_arrays_are_not_read_with_the_mark_of_the_file(files):
    dataset = read(files("x;n", ["1,5;2", "2,5;3"]), [0.125, 1.5], weights=[1.25, 2.0])
    assert [vector.tolist() for vector in dataset.source.resident[1:3]] == [[0.125, 1.5], [1.25, 2]]


def test_the_dress_of_a_number_is_read():
    written = {"(5%)": -0.05, "4.1 %": 0.041, "$-1,200": -1200, "7-": -7, "−1e-3": -0.001, "+1'000.5 €": 1000.5}
    for text, number in written.items():
        unsigned = "0%" if "%" in text else "0.0"
        assert columns(read({"x": [text, unsigned], "y": [1, 1]}))["x"] == [number, 0]
