"""Two-way clustered error bars, against statsmodels."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import polyak


def trade(exporters, importers, size=3000, seed=0):
    rng = np.random.default_rng(seed)
    a, b = rng.integers(exporters, size=size), rng.integers(importers, size=size)
    x, noise = (rng.normal(size=exporters)[a] + rng.normal(size=importers)[b] + rng.normal(size=size) for _ in range(2))
    return pd.DataFrame({"y": x + noise, "x": x, "a": a, "b": b, "year": rng.integers(20, size=size)})


@pytest.mark.parametrize("years", ["+ C(year)", "| year"])
def test_the_variance_is_the_sum_of_both_ways_less_that_of_their_cells(years):
    data = trade(60, 40)
    model = polyak.fit(data, formula=f"y ~ x {years}", cluster=["a", "b"], inference="cr1")
    reference = smf.ols("y ~ x + C(year)", data).fit(cov_type="cluster", cov_kwds={"groups": data[["a", "b"]].values})
    assert model.stderr[0] == pytest.approx(reference.bse["x"], rel=1e-3)
    assert model.errors.df[0, 1] == 39


def test_arrays_serve_as_well_as_names_and_in_either_order():
    data = trade(60, 40)
    named = polyak.fit(data, formula="y ~ x", cluster=["a", "b"])
    given = polyak.fit(data[["x"]].to_numpy(), data.y.to_numpy(), cluster=[data.b.to_numpy(), data.a.to_numpy()])
    assert given.stderr == pytest.approx(named.stderr)


def test_with_few_clusters_the_variance_never_falls_under_the_mean_of_the_one_way_ones():
    for seed in range(10):
        data = trade(4, 5, size=200, seed=seed).assign(y=np.random.default_rng(seed).normal(size=200))
        both, *each = (
            polyak.fit(data, formula="y ~ x", cluster=ways).stderr[0] ** 2 for ways in (["a", "b"], "a", "b")
        )
        assert np.mean(each) * (1 - 1e-9) <= both <= sum(each) * (1 + 1e-9)
