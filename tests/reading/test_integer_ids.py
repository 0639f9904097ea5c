"""Whole-number ids take a quicker way to their levels than text does, and must end at the same ones."""

import pickle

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
