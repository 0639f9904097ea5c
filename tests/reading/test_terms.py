"""Crosses, what an encoding tells of its columns, and the encoder that grows with a stream."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from data_support import encoded, read, sparse, table

import polyak
from polyak.features.dataset import Roles
from polyak.features.growing import frames
from polyak.features.growing.blueprint import Blueprint
from polyak.features.growing.encoder import GrowingEncoder
from polyak.features.growing.outset import empty_encoder, inherited_encoder
from polyak.features.load import encode
from polyak.io.batch import Batch

RNG = np.random.default_rng(0)
FRAME = pd.DataFrame({"g": RNG.choice(list("abc"), 300), "x": RNG.normal(size=300), "h": RNG.choice(list("uv"), 300)})
FRAME["y"] = FRAME.x * (FRAME.g == "a") + (FRAME.g == "a") * (FRAME.h == "u") + RNG.normal(size=300)
CROSSES = [("g", "h"), ("g", "x")]


def test_unpenalised_crosses_are_coded_as_in_statsmodels():
    model, reference = polyak.fit(FRAME, target="y", interactions=CROSSES), smf.ols("y ~ g*h + x*g", FRAME).fit()
    expected = {name.replace("[T.", "=").replace("]", ""): value for name, value in reference.params[1:].items()}
    assert dict(zip(model.names, model.coef, strict=True)) == pytest.approx(expected)


@pytest.mark.parametrize("options", [{"l2": 0.1}, {"l1": 0.01}, {"l2": 0.1, "exempt": ["g", "x"]}], ids=str)
def test_penalised_crosses_do_not_depend_on_which_level_sorts_first(options):
    fits = [
        polyak.fit(frame, target="y", interactions=CROSSES, tol=1e-12, **options).predict(frame)
        for frame in (FRAME, FRAME.replace({"a": "z", "u": "w"}))
    ]
    np.testing.assert_allclose(*fits, atol=1e-4)


def test_what_an_encoding_tells_of_its_columns():
    frame = {"g": ["b", None, "c"], "x": [1.0, None, 3.0], "h": ["u", "v", "v"], "y": [1, 2, 3]}
    encoding = read(frame, interactions=[("x", "x")]).encoding
    names = np.array(encoding.names())
    assert encoding.sources() == [tuple(name.split("=")[0].split(":")) for name in names]
    assert [(names[column], names[flag], fill) for column, flag, fill in encoding.gaps] == [("x", "x=(missing)", 2)]
    assert names[encoding.gap_levels].tolist() == ["g=(missing)"]
    later = read({"g": ["a", "c"], "x": [1, 2], "y": [1, 2]}).encoding
    assert later.positions_in(encoding).tolist() == [0, -1, names.tolist().index("g=c")]


@pytest.mark.filterwarnings("ignore::polyak.UnseenLevelWarning")
def test_rows_with_an_unseen_level_or_pair_can_be_told():
    frame = {"g": list("aab"), "h": list("uvu"), "x": [1, 2, 3], "y": [1, 2, 3]}
    encoding = read(frame, interactions=[("g", "h"), ("x", "g")]).encoding
    [(block, _)] = encode(encoding, {"g": list("acbb"), "h": list("uuvu"), "x": [1, 2, 3, 0]}, Roles())
    assert encoding.lacks_level(block.rows).tolist() == [False, True, True, False]


def grown(encoder, chunks):
    """The rows that a solver was given, in the columns and units of the final encoding."""
    parts = []
    for frame in chunks:
        parts.append(sparse(frames.grow(encoder, frames.parse(encoder, Batch(frame), []))[0]).toarray())
    encoding, order = encoder.settled(), encoder.order()
    origin = np.pad(encoder.origins(), (0, encoding.width - encoding.singles))
    rows = np.vstack([np.pad(part, ((0, 0), (0, encoder.width - part.shape[1]))) for part in parts])
    return encoding, rows[:, order] + origin


@pytest.mark.parametrize("size", [7, 60])
def test_a_grown_encoding_gives_the_rows_that_were_learnt(size):
    frame = table(60).drop("y")
    encoding, rows = grown(empty_encoder(Blueprint(), True, False), frame.iter_slices(size))
    assert sorted(encoding.names()) == sorted(read(table(60)).encoding.names())
    np.testing.assert_allclose(rows, encoded(encoding, frame), atol=1e-9)


def test_a_fitted_encoding_grows_with_its_crosses():
    fitted = read(FRAME, interactions=CROSSES).encoding
    before, later = fitted.names(), pl.DataFrame({"g": ["d", "a"], "x": [2.0, None], "h": ["u", "u"]})
    encoder = GrowingEncoder.from_state(inherited_encoder(fitted, Blueprint(), True, None)[0].to_state())
    encoding, rows = grown(encoder, [later])
    assert set(encoding.names()) - set(before) == {"x=(missing)", "g=d", "g=d:h=u", "x:g=d"}
    np.testing.assert_array_equal(encoder.order()[fitted.positions_in(encoding)], np.arange(fitted.width))
    np.testing.assert_allclose(rows, encoded(encoding, later))
    assert fitted.names() == before


def test_a_stream_takes_up_a_column_once_its_values_repeat():
    users = [f"u{k % 40}" for k in range(120)]
    frame = pl.DataFrame({"event": [f"e{k}" for k in range(120)], "user": users, "x": np.arange(120) / 7})
    encoder = empty_encoder(Blueprint(), True, False)
    assert grown(encoder, [frame[:30]])[0].names() == ["x"]
    encoding, _ = grown(GrowingEncoder.from_state(encoder.to_state()), frame[30:].iter_slices(30))
    assert sorted(encoding.names()) == sorted(["x", "user=(missing)", *(f"user={user}" for user in set(users))])
