"""Encodings applied to new data, saved, restored and merged."""

import json
import pickle

import numpy as np
import polars as pl
import pytest
from data_support import encoded, read, sparse, table, whole

import polyak
from polyak import UnseenLevelWarning
from polyak.errors import InputError
from polyak.features.dataset import Roles
from polyak.features.learn import TableLoader
from polyak.features.load import encode, restore_encoding
from polyak.io.batch import Batch

OPTIONS = [
    {},
    {"categorical": ["member"], "interactions": [("city", "member"), ("price", "city"), ("share", "share")]},
    {"categorical": ["count"], "interactions": [("city", "count")], "hash_bits": 5},
]


@pytest.mark.parametrize("options", OPTIONS)
def test_a_restored_encoding_gives_the_rows_of_the_fit(options, tmp_path):
    frame = table()
    dataset = read(frame, **options)
    expected = sparse(whole(dataset).rows).toarray()
    rearranged = frame.select(pl.lit("extra"), *reversed(frame.columns[:-1]))
    rearranged.write_csv(tmp_path / "new.csv")
    restored = restore_encoding(json.loads(json.dumps(dataset.encoding.to_state())))
    assert restored.names() == dataset.encoding.names()
    for encoding in (restored, pickle.loads(pickle.dumps(dataset.encoding))):
        for data in (rearranged, rearranged.to_pandas(), tmp_path / "new.csv"):
            np.testing.assert_array_equal(encoded(encoding, data), expected)


def test_unseen_levels_contribute_nothing_and_new_gaps_are_filled():
    encoding = read({"x": [1, 3], "c": ["a", "b"], "y": [0, 1]}).encoding
    with (
        pytest.warns(UnseenLevelWarning, match="'c' in 2 of the rows, such as 'new'"),
        pytest.warns(polyak.UnusualValueWarning),
    ):
        rows = encoded(encoding, {"x": [5, None, 7], "c": ["new", "b", None]})
    assert rows.tolist() == [[5, 0, 0], [2, 0, 1], [7, 0, 0]]


def test_every_row_is_kept_with_its_target_as_given():
    encoding = read({"x": [1, 3], "y": ["a", "b"]}).encoding
    [(block, target)] = encode(encoding, {"x": [1, 2, 3], "y": [" b.", None, "a"]}, Roles("y", weights=[1, 1, 0]))
    assert target.tolist() == ["b.", None, "a"]
    assert block.weights.tolist() == [1, 1, 0]


def test_digits_in_a_new_file_stay_the_levels_and_labels_they_were(tmp_path):
    encoding = read({"c": ["007", "x"], "y": ["01", "b"]}).encoding
    (tmp_path / "new.csv").write_text("c,y\n007,01\n")
    [(block, target)] = encode(encoding, tmp_path / "new.csv", Roles("y"))
    assert (block.rows.codes.tolist(), target.tolist()) == ([[0]], ["01"])


def test_the_order_of_day_and_month_is_remembered():
    encoding = read({"t": ["13/01/1970", "13/02/1970"], "y": [1, 2]}).encoding
    assert encoded(restore_encoding(encoding.to_state()), {"t": ["01/02/1970"]}).tolist() == [[31]]


def test_matrices_and_numeric_tables_stand_in_for_each_other():
    X = np.array([[1.0, 2.0], [3.0, 4.0]])
    frame = {"a": X[:, 0], "b": X[:, 1]}
    by_position, by_name = read(X, [0, 1]).encoding, read(frame, [0, 1]).encoding
    for encoding, data in ((by_position, frame), (by_position, iter([X[:1], X[1:]])), (by_name, X)):
        np.testing.assert_array_equal(encoded(encoding, data), X)
    for encoding, data, message in [
        (by_position, {"a": [1.0]}, "matrix of 2 columns"),
        (by_position, {"a": [1.0, None], "b": [1, 2]}, "'a' has no value in row 1"),
        (by_name, X[:, :1], "uses 2 columns"),
        (by_name, {"a": [1.0]}, "no column 'b'"),
        (by_name, {"a": [1.0], "b": ["text"]}, "'b' has 'text'"),
        (by_name, {"a": [1.0], "b": [np.inf]}, "'b' has inf"),
        (read(table()).encoding, X, "has categories"),
    ]:
        with pytest.raises(InputError, match=message):
            encoded(encoding, data)


@pytest.mark.parametrize(
    "damage",
    [
        lambda state: state.pop("terms"),
        lambda state: state.update(kind="other"),
        lambda state: state.update(kind="matrix", width=-1),
        lambda state: state["terms"].append({"type": "onehot", "column": "absent"}),
        lambda state: state["terms"].append({"type": "onehot", "column": "price"}),
        lambda state: state["terms"].append({"type": "gapflag", "column": "price"}),
        lambda state: state["terms"].append({"type": "code", "column": "price"}),
        lambda state: state["terms"].insert(0, state["terms"][0]),
        lambda state: state["terms"][0].update(fill=float("nan")),
        lambda state: state["columns"][0].update(kind="category"),
        lambda state: state["columns"][0].update(decimal=";"),
        lambda state: state["terms"][-1].update(levels=["a", "a"]),
        lambda state: state["terms"][-1].update(levels="abc"),
        lambda state: state["terms"].append({"type": "hashed", "inner": state["terms"][-1], "bits": 99}),
    ],
)
def test_a_damaged_state_is_refused(damage):
    state = json.loads(json.dumps(read(table()).encoding.to_state()))
    damage(state)
    with pytest.raises(InputError, match="damaged"):
        restore_encoding(state)


@pytest.mark.parametrize("options", OPTIONS)
def test_surveys_of_parts_merge_into_that_of_the_whole(options):
    frame = table().sort("city")
    surveys = []
    for part in frame.iter_slices(100):
        loader = TableLoader(Roles("y", **options))
        loader.add(Batch(part))
        surveys.append(pickle.loads(pickle.dumps(loader.finish())))
    for other in surveys[:-1]:
        surveys[-1].merge(other)
    merged, expected = surveys[-1].conclude(), read(frame, **options)
    assert (merged.encoding, merged.notes) == (expected.encoding, expected.notes)


def test_letter_case_changes_no_model(tmp_path):
    rng = np.random.default_rng(0)
    clean = pl.DataFrame(
        {
            "sex": rng.choice(["female", "male"], 300),
            "town": rng.choice(["Bath", "McAllen", "New York"], 300),
            "zip": rng.choice(["007", "x12"], 300),
            "y": rng.choice(["no", "yes"], 300),
        }
    )
    typed = pl.when(pl.int_range(300) % 7 == 0).then(pl.exclude("zip").str.to_uppercase()).otherwise(pl.exclude("zip"))
    dirty = clean.with_columns(typed).rename(str.upper)
    dirty.write_csv(tmp_path / "dirty.csv")
    options = {"target": "y", "interactions": [("sex", "town")], "categorical": ["zip"]}
    model, same = polyak.fit(clean, **options), polyak.fit(tmp_path / "dirty.csv", **options)
    assert (same.names, same.classes.tolist()) == (model.names, ["no", "yes"])
    np.testing.assert_allclose(same.theta, model.theta)
    for data in (dirty, dirty.to_pandas(), tmp_path / "dirty.csv"):
        assert model.score(data) == pytest.approx(model.score(clean))


@pytest.mark.parametrize("levels", [["AA", "Aa", "aa"], ["AABB", "AAbb", "AaBb", "aabb"], ["Abc1", "abc1"]], ids=str)
def test_case_counts_in_codes(levels):
    assert read({"c": levels, "y": range(len(levels))}).encoding.factors[0].levels == levels


@pytest.mark.parametrize("formula", ["y ~ I(c == 'NA')", "y ~ C(I(c != 'x'))", "I(c == 'NA') ~ y"])
@pytest.mark.parametrize("third", ["NA", "z"])
def test_a_tested_category_reads_na_in_a_file_as_the_frame_of_the_fit_had_it(formula, third, tmp_path):
    frame = pl.DataFrame({"c": ["x", "y", third, None] * 10, "y": np.arange(40.0) % 6.5})
    formula = formula.replace("NA", third)
    frame.write_csv(path := tmp_path / "rows.csv", null_value="" if third == "NA" else "NA")
    model = polyak.fit(frame, formula=formula)
    assert model.score(path) == pytest.approx(model.score(frame))


def test_a_stream_that_tests_for_na_finds_it_in_a_file(tmp_path):
    frame = pl.DataFrame({"c": ["x", "y", "NA", None] * 10, "y": np.arange(40.0) % 4})
    frame.write_csv(path := tmp_path / "rows.csv")
    model = polyak.Online("squared", formula="y ~ I(c == 'NA')").update(frame).model
    assert model.predict(path) == pytest.approx(model.predict(frame))


@pytest.mark.parametrize(
    "options", [{"formula": "y ~ g"}, {"formula": "y ~ I(g == 'a')"}, {"formula": "y ~ g", "hash_bits": 8}]
)
@pytest.mark.parametrize("meaning", ["NA", None])
def test_na_in_a_text_file_is_a_value_only_if_it_was_one_in_the_frame_of_the_fit(options, meaning, tmp_path):
    frame = pl.DataFrame({"g": ["a", "b", meaning] * 20, "y": [0.0, 1.0, 5.0] * 20 + np.sin(np.arange(60))})
    model = polyak.fit(frame, **options)
    frame.write_csv(tmp_path / "new.csv", null_value="NA")
    np.testing.assert_allclose(model.predict(tmp_path / "new.csv"), model.predict(frame))


def test_a_boolean_that_is_written_as_minus_one_is_warned_of():
    rng = np.random.default_rng(0)
    model = polyak.fit({"young": rng.random(50) < 0.5, "y": rng.normal(size=50)}, target="y")
    for predict, rows in ((model.predict, {"young": [-1, 0]}), (model.predict_one, {"young": 2})):
        with pytest.warns(polyak.UnusualValueWarning, match="young"):
            predict(rows)
