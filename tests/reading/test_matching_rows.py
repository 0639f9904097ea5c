"""Targets, weights and the like stay with their rows, and their gaps stay gaps."""

import datetime

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
from data_support import columns, encoded, read, whole

import polyak
from polyak import InputError

FRAME = pd.DataFrame({"x": np.arange(40.0), "g": np.arange(40) * 7 % 5, "y": np.arange(40.0) + 1})
HIDDEN = np.ma.masked_equal(FRAME.y, 3)
ROLES = ["target", "weights", "offset", "exposure", "cluster"]


@pytest.mark.parametrize("role", ROLES)
@pytest.mark.parametrize(
    "gapped", [HIDDEN, np.array(FRAME.y.astype("Int64").mask(FRAME.y == 3), object)], ids=["masked", "NA"]
)
def test_a_hidden_value_is_never_used(role, gapped):
    roles = {"target": FRAME.y, role: gapped}
    with pytest.raises(InputError, match="row 2"):
        read(FRAME[["x"]].to_numpy(), **roles)
    if role == "target":
        assert read(FRAME[["x"]], **roles).dropped == 1
    else:
        with pytest.raises(InputError, match="row 2"):
            read(FRAME[["x"]], **roles)


@pytest.mark.filterwarnings("ignore:gaps in columns")
def test_a_masked_value_in_new_rows_is_a_gap():
    encoding = read(FRAME[["x", "y"]]).encoding
    assert encoded(encoding, np.ma.masked_equal([[-99], [4]], -99)).tolist() == [[19.5], [4]]


@pytest.mark.parametrize("role", ROLES)
def test_a_series_in_another_order_is_ambiguous(role):
    backwards, roles = FRAME[::-1], {"target": FRAME.y[::-1].to_numpy()}
    with pytest.raises(InputError, match="another order"):
        read(backwards[["x"]], **roles | {role: FRAME.y})
    for matching in (backwards.y, backwards.y.set_axis(range(100, 140))):
        assert whole(read(backwards[["x"]], **roles | {role: matching})).y[0] == 40


def test_scores_and_updates_refuse_a_target_in_another_order():
    with pytest.raises(InputError, match="another order"):
        polyak.Online("squared").update(FRAME[::-1][["x"]], FRAME.y)
    with pytest.raises(InputError, match="another order"):
        polyak.fit(FRAME[["x"]], FRAME.y).score(FRAME[::-1], FRAME.y)


@pytest.mark.parametrize("as_array", [False, True])
def test_dask_columns_follow_their_rows_through_a_shuffle(as_array):
    shuffled = dd.from_pandas(FRAME, npartitions=8).shuffle("g", shuffle_method="disk")
    if as_array:
        with pytest.raises(InputError, match="persist"):
            read(shuffled[["x"]].values, shuffled.y.values)
        shuffled = shuffled.persist()
    X, y = (shuffled[["x"]].values, shuffled.y.values) if as_array else (shuffled[["x"]], shuffled.y)
    block = whole(read(X, y, weights=2 * y))
    assert sorted(block.y) == FRAME.y.tolist()
    np.testing.assert_array_equal([block.rows.matrix[:, 0] + 1, block.weights / 2], [block.y, block.y])


@pytest.mark.parametrize("X", [FRAME[["x"]], FRAME[["x"]].to_numpy()], ids=["frame", "matrix"])
def test_a_declared_target_keeps_its_order(X):
    y = pd.Categorical(["low", "high", "mid", "low"] * 10, ["none", "low", "mid", "high"])
    dataset = read(X, y)
    assert (dataset.labels.tolist(), whole(dataset).y[:4].tolist()) == (["low", "mid", "high"], [0, 2, 1, 0])


def test_no_rows_give_no_predictions():
    model = polyak.fit(FRAME, target="y")
    assert (model.predict(FRAME[:0]).shape, model.predict_interval(FRAME[:0]).shape) == ((0,), (0, 2))
    with pytest.raises(InputError, match="no row"):
        model.score(FRAME[:0])


def test_numbers_may_name_columns():
    frame = FRAME.assign(w=np.cos(FRAME.x)).set_axis([0, 1, 2, 3], axis=1)
    model = polyak.fit(frame, target=2, drop=[1], interactions=[(0, 3)])
    assert list(model.names) == ["0", "3", "0:3"]
    assert model.score(frame)["r2"] == pytest.approx(1)


def test_a_column_of_mixed_objects_loses_no_value():
    found = columns(read({"c": [1, "a", pd.NA, 2.5], "n": [1, 2.5, None, True], "y": range(4)}))
    assert [name for name in found if name[0] == "c"] == ["c=1", "c=2.5", "c=a", "c=(missing)"]
    assert found["n"] == [1, 2.5, 1.5, 1]


@pytest.mark.parametrize("frame", [dict, pl.DataFrame, lambda columns: pd.DataFrame(columns, copy=False)])
def test_an_iterator_of_frames_may_fill_the_same_arrays_again(frame):
    whole = np.random.default_rng(0).normal(size=(2, 600))

    def batches():
        buffer = np.empty((2, 100))
        for part in np.split(whole, 6, axis=1):
            buffer[:] = part
            yield frame({"x": buffer[0], "y": buffer[1]})

    np.testing.assert_allclose(polyak.fit(batches(), target="y").coef, np.polyfit(*whole, 1)[:1])


def test_nan_in_a_list_of_text_is_a_gap_and_not_a_label():
    x, labels = np.sin(np.arange(90.0))[:, None], ["a", "b", np.nan] * 30
    for given in ({"y": labels}, {"y": np.cos(np.arange(90.0)), "cluster": labels}):
        with pytest.raises(polyak.InputError, match="row 2"):
            polyak.fit(x, **given)


def test_timestamps_keep_their_times_in_a_pandas_column_that_starts_with_a_date():
    times = [datetime.date(2024, 1, 1), *(datetime.datetime(2024, 1, 1 + k // 24, k % 24) for k in range(1, 48))]
    model = polyak.fit(pd.DataFrame({"t": pd.Series(times, dtype=object), "y": np.arange(48.0)}), target="y")
    np.testing.assert_allclose(model.coef, [24])
