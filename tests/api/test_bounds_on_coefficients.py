"""Bounds beside reference levels and separation."""

import numpy as np
import polars as pl
import pytest

import polyak

DISTRICTS = pl.DataFrame({"district": list("abcd")})


def _claims(rates):
    district = np.arange(400) % 4
    return pl.DataFrame({"district": np.array(list("abcd"))[district], "claims": np.array(rates, float)[district]})


def _fit(rates, **bounds):
    return polyak.fit(_claims(rates), formula="claims ~ district", loss="poisson", **bounds)


@pytest.mark.parametrize("lower", [np.log(1.5), {"district": np.log(1.5)}])
def test_a_bound_that_excludes_zero_leaves_the_reference_there(lower):
    # Two levels rest on the bound, so they and the reference share one rate: (2 + 2 + 2) / (1 + 1.5 + 1.5).
    assert _fit([2, 2, 2, 6], lower=lower).predict(DISTRICTS) == pytest.approx([1.5, 2.25, 2.25, 6], rel=1e-4)


def test_a_bound_that_only_a_reference_has_is_refused():
    with pytest.raises(polyak.InputError, match="reference level of district"):
        _fit([2, 2, 2, 6], lower={"district=a": 0.1})
    with pytest.raises(polyak.InputError, match="first class"):
        polyak.fit(np.arange(30.0)[:, None], np.arange(30) % 3, loss="softmax", lower=0.1)


@pytest.mark.parametrize(("rates", "bounds"), [([2, 3, 1, 0], {"upper": 1}), ([0, 3, 1, 2], {"lower": 0})])
def test_a_bound_that_does_not_bind_does_not_hide_separation(rates, bounds):
    free, bounded = _fit(rates), _fit(rates, **bounds)
    assert bounded.separated.tolist() == free.separated.tolist() != []
    assert bounded.predict(DISTRICTS) == pytest.approx(free.predict(DISTRICTS), rel=0.01)


def test_the_prior_of_a_separated_level_stops_at_its_bound():
    assert _fit([2, 3, 1, 0], upper={"district=d": -12}).coef[-1] == pytest.approx(-12)
    held = _fit([2, 3, 1, 0], lower=-3)
    assert held.coef[-1] == -3 and not len(held.separated)


def test_a_bound_on_a_column_that_only_a_call_reads_names_the_call():
    with pytest.raises(polyak.InputError, match=r"name 'log\(x\)'"):
        polyak.fit({"x": [1.0, 2, 3, 4], "y": [1.5, 3, 2, 5]}, formula="y ~ log(x)", upper={"x": 0})


@pytest.mark.parametrize("penalty", [{"l2": 1e-6}, {"l2": "auto"}, {"l1": "auto"}], ids=str)
def test_a_penalty_does_not_free_the_reference_of_a_bounded_category(penalty):
    rates = _fit([4, 2, 5, 6], lower={"district": 0}, **penalty).predict(DISTRICTS)
    assert rates[1] == pytest.approx(rates[0]) and rates[3] > 1.5 * rates[0]
