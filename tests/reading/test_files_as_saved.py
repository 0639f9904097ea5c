"""Files as spreadsheets, R, pandas and Dask save them give the rows and values that their writers meant."""

import datetime as dt
from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from data_support import columns, encoded, read, whole

import polyak
from polyak.errors import InputError
from polyak.features.load import restore_encoding


@pytest.fixture
def write(tmp_path):
    def write(name, *lines):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_text("\n".join(lines) + "\n")
        return path

    return write


def test_na_among_regions_is_north_america_in_any_order(write):
    parts = [["NA", "NA"], ["EU", "N/A"], ["APAC", ""]]
    paths = [write(f"{k}.csv", "region,y", *(f"{region},1" for region in part)) for k, part in enumerate(parts)]
    for order in permutations(paths):
        dataset = read(list(order))
        counts = {name: sum(values) for name, values in columns(dataset).items()}
        assert counts == {"region=APAC": 1, "region=EU": 1, "region=NA": 2, "region=(missing)": 2}
        as_target = read(list(order), target="region")
        assert (as_target.labels.tolist(), as_target.dropped) == (["APAC", "EU", "NA"], 2)
    restored = restore_encoding(dataset.encoding.to_state())
    assert encoded(restored, write("new.csv", "region", "NA")).tolist() == [[0, 0, 1, 0]]


def test_a_formula_can_test_for_the_region_na(write):
    path = write("a.csv", "region,y", "NA,5", "EU,1", "NA,7", "EMEA,3")
    assert polyak.fit(path, formula="y ~ I(region == 'NA')", loss="squared").coef == pytest.approx([4])


@pytest.mark.parametrize(("others", "options"), [(["NO", "YES"], {}), (["APAC", "EU"], {"na_values": ["NA"]})])
def test_na_is_otherwise_a_gap(write, others, options):
    dataset = read(write("a.csv", "x,y", "1,NA", *(f"2,{label}" for label in others)), **options)
    assert (dataset.labels.tolist(), dataset.dropped) == (others, 1)


def test_na_in_the_name_of_a_folder_is_a_level(write, tmp_path):
    for country in ("NA", "NL", "__HIVE_DEFAULT_PARTITION__"):
        write(f"country={country}/data.csv", "x,y", "1,2")
    found = columns(read(tmp_path))
    assert [found[f"country={level}"] for level in ("NA", "NL", "(missing)")] == np.eye(3).tolist()


def test_a_total_may_be_labelled_in_any_column(write):
    path = write("a.csv", "year,shop,y", "2020,a,1", "2021,b,2", "2022,a,4", ",Grand Total,7")
    assert whole(read(path)).y.tolist() == [1, 2, 4]


@pytest.mark.parametrize("header", ["shop,y", '"shop","y"', "\ufeffshop,y"])
@pytest.mark.parametrize("labels", [("no", "yes"), ("0", "1")])
def test_files_joined_end_to_end_have_one_header(write, header, labels):
    lines = [header, f"a,{labels[0]}", f"b,{labels[1]}", f"a,{labels[1]}"]
    dataset = read(write("a.csv", *lines, *lines))
    assert whole(dataset).y.tolist() == [0, 1, 1] * 2
    assert dataset.encoding.names() == ["shop=a", "shop=b"]


def test_internet_addresses_are_not_numbers_with_grouped_thousands(write):
    rows = ["192.168.100.101;1.200.100.200;1.5;1", "192.168.100.255;2.000.000.000;2.5;2"]
    path = write("a.csv", "host;sales;x;y", *rows, *(f"10.200.100.100;{k}.300.000.000;3.5;3" for k in range(1, 20)))
    assert read(path).encoding.names()[:3] == ["sales", "x", "host=10.200.100.100"]


def test_a_saved_index_is_no_feature_though_it_repeats(tmp_path):
    frame = pd.DataFrame({"x": [1.5, 2, 4], "y": [1, 2, 3]})
    pd.concat([frame] * 3).to_csv(tmp_path / "a.csv")
    assert list(columns(read(tmp_path / "a.csv"))) == ["x"]
    assert columns(read(tmp_path / "a.csv", numeric=["column_1"]))["column_1"] == [0, 1, 2] * 3


@pytest.mark.parametrize("name", ["zip", "ZipCode", "home_postal_code"])
def test_postcodes_are_levels_with_or_without_leading_zeros(write, name):
    path = write("a.csv", f"{name},zip_income,y", "98001,5,1", "10001,7,2", "98001,5,3")
    for data in (path, pd.read_csv(path)):
        assert list(columns(read(data))) == ["zip_income", f"{name}=10001", f"{name}=98001"]


def test_cells_that_a_spreadsheet_could_not_compute_are_gaps(write):
    found = columns(read(write("a.csv", "x,y", "1,1", "#DIV/0!,1", "3,1", "#VALUE!,1")))
    assert found == {"x": [1, 2, 3, 2], "x=(missing)": [0, 1, 0, 1]}


def test_thousands_may_be_grouped_as_in_india(write):
    assert columns(read(write("a.csv", "x,y", '"12,34,567",1', '"1,500",1')))["x"] == [1_234_567, 1500]


def test_a_model_of_times_and_durations_reads_the_file_of_its_frame(tmp_path):
    times, durations = [dt.time(1, 2), dt.time(14, 0, 5)], pd.to_timedelta(["-1h", "50.5h"])
    frame, path = pd.DataFrame({"at": times, "took": durations, "y": [1, 2]}), tmp_path / "a.csv"
    frame.to_csv(path, index=False)
    seconds = [[3720, -3600], [50_405, 181_800]]
    assert encoded(restore_encoding(read(frame).encoding.to_state()), path).tolist() == seconds
    assert whole(read(path, numeric=["at", "took"])).rows.matrix.tolist() == seconds


def test_a_comment_as_wide_as_the_table_is_not_its_header(write):
    assert columns(read(write("a.csv", "# Lab 3, May", "x,y", "4,1", "5,2"))) == {"x": [4, 5]}


def test_dask_s_parts_are_read_in_the_order_of_their_numbers(tmp_path):
    for k in range(12):
        pd.DataFrame({"x": [k], "y": [1]}).to_parquet(tmp_path / f"part.{k}.parquet")
    assert columns(read(tmp_path))["x"] == list(range(12))


def test_files_of_two_locales_are_refused_for_that(write):
    paths = [write("a.csv", "x,y", "0.5,1.25"), write("b.csv", "x;y", "1,5;1,250")]
    with pytest.raises(InputError, match="write them alike"):
        read(paths)


def test_points_that_may_group_thousands_are_stated(write):
    path = write("a.csv", "km;y", "1.250;3", "980;4")
    assert read(path).notes == ["Read with a decimal point, though it may group thousands (see `decimal`): 'km'."]
