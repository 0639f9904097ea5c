"""Whole-number ids take a quicker way to their levels than text does, and must end at the same ones."""

import pickle
import sqlite3
from itertools import permutations

import numpy as np
import polars as pl
import pytest

import polyak
from polyak.features.integer_codes import IntegerCodes
from polyak.features.levels import Vocabulary


@pytest.mark.parametrize("stride", [1, -1024, 2**40 + 1])
def test_integers_are_numbered_in_order_of_arrival(stride):
    numbers, table = np.random.default_rng(0).integers(-20_000, 30_000, 60_000) * stride, IntegerCodes()
    codes, first = np.concatenate([table.code(part) for part in np.split(numbers, [10, 25_000])]), {}
    assert codes.tolist() == [first.setdefault(number, len(first) + 1) for number in numbers.tolist()]
    assert table.numbers.tolist() == list(first)


def test_codes_survive_a_pickle_and_the_arrival_of_text():
    numbers, vocabulary = pl.Series([None, *range(20_000, 0, -1)]), Vocabulary()
    codes = vocabulary.code(numbers)
    for own in (pickle.loads(pickle.dumps(vocabulary)), vocabulary):
        assert own.code(pl.Series(["19999", "other", None])).tolist() == [2, 20_001, 0]
        assert own.values().gather(codes).equals(numbers.cast(pl.String))


@pytest.mark.parametrize("options", [{}, {"na_values": ["-3"]}])
def test_a_fit_is_the_same_whether_its_ids_are_numbers_or_text(options):
    rng = np.random.default_rng(0)
    ids = pl.Series(rng.integers(-5, 120, 12_000)).scatter([0, 7], None)
    data = pl.DataFrame({"y": rng.normal(size=12_000), "x": rng.normal(size=12_000), "g": ids})
    tables = data, data.cast({"g": pl.String})
    numbered, spelt = (polyak.fit(table, formula="y ~ x + C(g, ref=7)", **options) for table in tables)
    assert numbered.names == spelt.names
    np.testing.assert_allclose(numbered.coef, spelt.coef)


SPELLINGS = {
    "numbers": lambda ids: ids,
    "padded": lambda ids: ids.cast(pl.String).str.zfill(3),
    "declared": lambda ids: ids.cast(pl.String).str.zfill(3).cast(pl.Categorical),
    "declared floats": lambda ids: ids.cast(pl.Float64).cast(pl.String).cast(pl.Categorical),
}


def with_ids(spelling, seed=0):
    rng = np.random.default_rng(seed)
    ids, x = rng.integers(0, 12, 300), rng.normal(size=300)
    return pl.DataFrame({"id": SPELLINGS[spelling](pl.Series(ids)), "x": x, "y": ids + x + rng.normal(size=300)})


@pytest.mark.parametrize(("fitted", "new"), list(permutations(SPELLINGS, 2)))
def test_new_ids_find_their_levels_whatever_their_type_and_zeros(fitted, new):
    model, rows = polyak.fit(with_ids(fitted), formula="y ~ x * id"), with_ids(new)
    expected = model.predict(with_ids(fitted))
    np.testing.assert_allclose(model.predict(rows), expected)
    np.testing.assert_allclose([model.predict_one(row) for row in rows.iter_rows(named=True)], expected)


def test_validation_rows_choose_the_same_prior_whatever_the_type_of_their_ids():
    fits = (polyak.fit(with_ids("padded"), formula="y ~ x + re(id)", validation=with_ids(own, 1)) for own in SPELLINGS)
    assert len({model.shrinkage["re(id)"]["sd"] for model in fits}) == 1


@pytest.mark.parametrize(("fitted", "new"), [("padded", "numbers"), ("numbers", "padded")])
def test_sql_pads_ids_as_the_model_does(fitted, new):
    model, database = polyak.fit(with_ids(fitted), formula="y ~ x + id", l2=0.01), sqlite3.connect(":memory:")
    database.execute("CREATE TABLE new (id, x, y)").executemany(
        "INSERT INTO new VALUES (?, ?, ?)", with_ids(new).rows()
    )
    found = database.execute(f"SELECT {model.to_sql()} FROM new").fetchall()
    database.close()
    np.testing.assert_allclose(np.ravel(found), model.predict(with_ids(fitted)))


def test_zeros_count_in_new_data_if_they_did_in_the_fit():
    model = polyak.fit({"code": ["03", "003", "5"] * 20, "y": np.arange(60.0)}, target="y")
    with pytest.warns(polyak.UnseenLevelWarning):
        model.predict({"code": ["05"]})


def test_validation_rows_with_none_of_the_fits_levels_are_reported():
    later = with_ids("padded", 1).with_columns(id="no. " + pl.col("id"))
    with pytest.warns(polyak.UnseenLevelWarning, match="no row of `validation` has a level of 'id'"):
        polyak.fit(with_ids("padded"), formula="y ~ x + re(id)", validation=later)
