"""How the columns of a frame become encoded columns."""

import datetime as dt

import numpy as np
import pandas as pd
import polars as pl
import pytest
from data_support import assert_same, columns, read, table, whole
from support.served import in_duckdb, in_sqlite

import polyak
from polyak.engine.rows import Coded, Dense
from polyak.errors import InputError
from polyak.features import tallies
from polyak.features.hashing import DistinctCount, hash_text, scramble


def test_each_kind_of_column():
    dataset = read(
        {
            "city": ["b", None, " a", "b"],
            "x": [1.0, None, 2.0, 6.0],
            "flag": [True, False, True, True],
            "day": [dt.date(1970, 1, k) for k in (1, 2, 3, 11)],
            "y": ["yes", "no", "no", "yes"],
        }
    )
    assert list(columns(dataset).items()) == [
        ("x", [1, 3, 2, 6]),
        ("flag", [1, 0, 1, 1]),
        ("day", [0, 1, 2, 10]),
        ("x=(missing)", [0, 1, 0, 0]),
        ("city=a", [0, 0, 1, 0]),
        ("city=b", [1, 0, 0, 1]),
        ("city=(missing)", [0, 1, 0, 0]),
    ]
    [city] = dataset.encoding.categories
    assert (city.name, city.start, city.stop, city.reference) == ("city", 4, 7, 4)
    assert dataset.labels.tolist() == ["no", "yes"]
    assert whole(dataset).y.tolist() == [1, 0, 0, 1]
    assert isinstance(whole(dataset).rows, Coded)


def test_numbers_alone_are_dense():
    assert isinstance(whole(read(table().drop("city"))).rows, Dense)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frame: frame.to_pandas(),
        lambda frame: frame.to_pandas().astype({"city": "category", "share": "Float64", "y": object}),
        lambda frame: frame.to_pandas(use_pyarrow_extension_array=True),
        lambda frame: frame.to_arrow(),
        lambda frame: frame.to_arrow().to_reader(7),
        lambda frame: frame.to_dict(as_series=False),
        lambda frame: frame.lazy(),
        lambda frame: frame.cast({"city": pl.Enum(["New York", "unused", "Paris", "Zürich"])}),
        lambda frame: frame.cast({"day": pl.String, "member": pl.String, "city": pl.Categorical}),
        lambda frame: frame.iter_slices(1),
        lambda frame: [frame[:100].to_pandas(), frame[100:].to_arrow()],
    ],
)
def test_the_container_does_not_matter(convert):
    assert_same(read(convert(table())), read(table()))


def test_the_target_may_be_an_array_or_half_of_a_pair():
    frame = table()
    assert_same(read(frame.drop("y"), frame["y"].to_numpy()), read(frame))
    assert_same(read(((part.drop("y"), part["y"]) for part in frame.iter_slices(70)), None), read(frame))


def test_row_order_does_not_change_the_encoding():
    frame = table(5000)
    assert read(frame.reverse()).encoding.to_state() == read(frame).encoding.to_state()


def test_a_weight_is_as_good_as_copies_and_zero_leaves_no_trace():
    weighted = {"x": [1, None, 4, np.inf], "c": list("abaz"), "y": list("pqpr"), "w": [2, 1, 1, 0]}
    copied = {"x": [1, 1, None, 4], "c": list("aaba"), "y": list("ppqp")}
    dataset = read(weighted, weights="w")
    assert dataset.encoding.terms == read(copied).encoding.terms
    assert dataset.labels.tolist() == ["p", "q"]
    assert whole(dataset).weights.tolist() == [2, 1, 1]


def test_rows_without_a_target_are_counted():
    dataset = read({"c": list("abcd"), "g": list("uvvt"), "y": ["p", None, None, "q"]}, cluster="g")
    assert (dataset.dropped, dataset.encoding.names(), dataset.clusters.tolist()) == (2, ["c=a", "c=d"], [1, 0])
    assert "2 of 4" in dataset.notes[0]


def test_offset_and_exposure_add():
    dataset = read({"x": [1, 2], "e": [1, np.e], "y": [0, 3]}, exposure="e", offset=np.array([5.0, 7.0]))
    assert whole(dataset).offsets.tolist() == pytest.approx([5, 8])
    assert dataset.encoding.names() == ["x"]


def test_overrides():
    frame = {"month": [10.0, 2.0, None], "zip": ["01", "02", "01"], "size": ["3", "big", "5"], "y": [1, 2, 1]}
    dataset = read(frame, categorical=["month", "y"], numeric=["size"])
    assert list(columns(dataset)) == [
        *("size", "size=(missing)", "month=2", "month=10", "month=(missing)", "zip=01", "zip=02")
    ]
    assert columns(dataset)["size"] == [3, 4, 5]
    assert dataset.labels.tolist() == ["1", "2"]


def test_a_pandas_column_of_mixed_types_is_a_category():
    frame = pd.DataFrame({"c": [1, "a", None, np.nan], 7: [1, 2, 3, 4], "y": [0, 1, 0, 1]})
    assert read(frame).encoding.names() == ["7", "c=1", "c=a", "c=(missing)"]


def test_pandas_bins_periods_and_categories_of_numbers():
    frame = pd.DataFrame(
        {
            "bin": pd.cut([1, 7, 20], [0, 5, 10]),
            "month": pd.period_range("1970-01", periods=3, freq="M"),
            "code": pd.Categorical([10, 9, 10]),
        }
    )
    dataset = read(frame, [0, 1, 0])
    assert list(columns(dataset)) == ["month", "bin=(0, 5]", "bin=(5, 10]", "bin=(missing)", "code=9", "code=10"]
    assert columns(dataset)["month"] == [0, 31, 59]
    assert dataset.notes == ["Dates are counted in days since 1970: 'month'."]


def test_digits_stored_as_text_are_codes():
    dataset = read({"code": ["75001", "10115"], "y": [0, 1]})
    assert dataset.encoding.names() == ["code=10115", "code=75001"]
    assert "most levels are numbers" in dataset.notes[0]


@pytest.mark.parametrize(
    "spelling",
    [
        *("2024-03-25T14:30:00Z", "2024-03-25 16:30:00+02:00", "2024/3/25 14:30", "25.03.2024 14:30"),
        *("3/25/2024 2:30 PM", "25/03/24 14:30:00", "25-Mar-2024 14:30", "March 25, 2024 14:30"),
    ],
)
def test_spellings_of_a_date(spelling):
    expected = read({"t": [dt.datetime(2024, 3, 25, 14, 30)], "y": [1]})
    assert_same(read({"t": [spelling], "y": [1]}), expected)


def test_interactions_have_a_column_for_every_level():
    frame = {"x": [1, 2, 3, 4], "z": [5, 6, 7, 8], "a": list("ppqq"), "b": list("uvuv"), "y": [1, 2, 3, 5]}
    encoded = columns(read(frame, interactions=[("x", "z"), ("a", "b"), ("a", "x")]))
    assert {name: values for name, values in encoded.items() if ":" in name} == {
        "x:z": [5, 12, 21, 32],
        "a=p:b=u": [1, 0, 0, 0],
        "a=p:b=v": [0, 1, 0, 0],
        "a=q:b=u": [0, 0, 1, 0],
        "a=q:b=v": [0, 0, 0, 1],
        "x:a=p": [1, 2, 0, 0],
        "x:a=q": [0, 0, 3, 4],
    }


def test_identifiers_are_left_out_unless_asked_for():
    rows = np.arange(50)
    frame = {"key": [f"k{k}" for k in rows], "user_id": 3 * rows, "year": rows, "shop_id": rows % 4, "y": rows}
    dataset = read(frame)
    assert dataset.encoding.names() == ["year", *(f"shop_id={k}" for k in range(4))]
    assert "'key', 'user_id'" in dataset.notes[0]
    assert read(frame, categorical=["key"], numeric=["user_id"]).encoding.width == 56


def test_the_limit_on_levels_and_hashing_beyond_it(monkeypatch):
    monkeypatch.setattr(tallies, "MOST_LEVELS", 50)
    frame = {"c": [f"k{k % 100}" for k in range(400)], "y": np.arange(400)}
    with pytest.raises(InputError, match=r"'c' has more than 50 levels.*hash_bits"):
        read(frame)
    dataset = read(frame, hash_bits=4)
    assert dataset.notes == ["Hashing put 100 levels of 'c' in 16 columns: 84 collisions."]
    names = np.array(dataset.encoding.names())[whole(dataset).rows.codes[:, 0]]
    assert names.tolist() == [f"c=#{value % 16}" for value in hash_text(pl.Series(frame["c"]))]


def test_the_hash_matches_a_plain_version():
    def fnv1a(text):
        state = 0xCBF29CE484222325
        for byte in text.encode():
            state = (state ^ byte) * 0x100000001B3 % 2**64
        return state

    texts = ["", "a", "Zürich", "long " * 20]
    assert hash_text(pl.Series(texts)).tolist() == scramble(np.array([*map(fnv1a, texts)], np.uint64)).tolist()
    # The published first output of SplitMix64 from seed 0. Saved models depend on this never changing.
    assert scramble(np.array([0x9E3779B97F4A7C15], np.uint64))[0] == 0xE220A8397B1DCDAF


def test_distinct_values_are_estimated_in_bounded_memory():
    count = DistinctCount()
    for start in range(0, 400_000, 100_000):
        count.add(pl.Series(np.arange(start, start + 200_000)))
    assert count.count() == pytest.approx(500_000, rel=0.01)
    assert len(count.smallest) == 65_536


def test_names_are_distinct():
    assert read({"a=b": [1, 2], "a": ["b", "c"], "y": [0, 1]}).encoding.names() == ["a=b", "a=b'", "a=c"]


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"target": "yy"}, "no column 'yy'.*did you mean 'y'"),
        ({}, {"target": None}, "no target"),
        ({}, {"target": [1, 2]}, "target has 2 values.*3 rows"),
        ({}, {"weights": [1, 2, 3, 4]}, "weights has 4 values.*3 rows"),
        ({}, {"drop": ["nothing"]}, "no column 'nothing'.*drop"),
        ({}, {"drop": ["x"], "numeric": ["x"]}, "under `drop` and also"),
        ({}, {"categorical": ["x"], "numeric": ["x"]}, "under both"),
        ({}, {"weights": "x", "categorical": ["x"]}, "already has a role"),
        ({}, {"interactions": ["xy"]}, "pairs"),
        ({}, {"hash_bits": 40}, "from 1 to 24"),
        ({}, {"hash_bits": 4}, "has none"),
        ({"y": [None, 1, 2], "x": [1, 2, np.inf]}, {}, "'x' has inf in row 2"),
        ({"y": [1, -np.inf, 2]}, {}, "'y' has -inf in row 1"),
        ({"y": [None] * 3}, {}, "no row with both"),
        ({"w": [1, -1, 1]}, {"weights": "w"}, "'w' has -1.0 in row 1.*negative"),
        ({"w": [1, 1, None]}, {"weights": "w"}, "'w' has no value in row 2"),
        ({"e": [1, -1, 1]}, {"exposure": "e"}, "'e' has -1.0 in row 1.*negative"),
        ({"g": ["a", None, "b"]}, {"cluster": "g"}, "'g' has no value in row 1"),
        ({"x": [1, 2]}, {}, "'y' has 3 values, but 'x' has 2"),
        ({"x": [b"a", b"\xff", b"c"]}, {}, "'x' holds Binary"),
        ({"x": pl.Series([[1], [2], [3]])}, {}, "'x' holds List"),
        ({"x": ["01/02/2024", "03/04/2024", "05/05/2024"]}, {}, "'01/02/2024' in row 0.*day or the month"),
    ],
)
def test_bad_input_is_named(changes, options, message):
    with pytest.raises(InputError, match=message):
        read({"x": [1, 2, 3], "y": [1, 2, 3], **changes}, **options)


@pytest.mark.parametrize("formula", ["y ~ C(x)", "y ~ C(ceil(x) / 2)"])
def test_negative_zero_is_the_level_zero(formula):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"x": rng.normal(0, 0.1, 300).round(1), "y": rng.normal(size=300)})
    model = polyak.fit(frame, formula=formula)
    expected, sql = model.predict(frame), model.to_sql()
    assert np.ptp(expected[frame["x"].to_numpy() == 0]) == 0
    for found in ([model.predict_one(row) for row in frame.to_dicts()], in_duckdb(sql, frame), in_sqlite(sql, frame)):
        np.testing.assert_allclose(found, expected)


@pytest.mark.parametrize("order", [1, -1])
def test_true_and_one_from_two_exports_are_one_value(tmp_path, order):
    rng = np.random.default_rng(0)
    frame = pl.DataFrame({"flag": rng.random(400) < 0.4, "y": rng.normal(size=400)})
    files = [tmp_path / "words.csv", tmp_path / "digits.csv"]
    frame[:200].write_csv(files[0])
    frame[200:].cast({"flag": pl.Int8}).write_csv(files[1])
    model = polyak.fit(files[::order], "y")
    assert list(model.names) == ["flag"]
    np.testing.assert_allclose(model.coef, polyak.fit(frame, "y").coef)


@pytest.mark.parametrize("mark", ["..", ":"])
def test_the_gaps_of_statistical_offices_leave_a_column_numbers(tmp_path, mark):
    x = np.random.default_rng(0).normal(size=100)
    frame = pl.DataFrame({"x": np.where(np.arange(100) % 5, x, np.nan), "y": x**3}, nan_to_null=True)
    frame.write_csv(path := tmp_path / "table.csv", null_value=mark)
    model = polyak.fit(path, "y")
    np.testing.assert_allclose(model.predict(path), polyak.fit(frame, "y").predict(frame))
    assert model.predict_one({"x": mark}) == pytest.approx(model.predict(frame)[0])
