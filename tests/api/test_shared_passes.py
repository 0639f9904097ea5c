"""The checks and error bars of a large fit share passes or do without them, and still give the right answers."""

import numpy as np
import pytest
import statsmodels.api as sm

import polyak
from polyak.objective import design


@pytest.fixture
def gram_rows(monkeypatch):
    """The number of rows in each of the design's Gram matrices."""
    counts, gram = [], design._gram
    monkeypatch.setattr(design, "_gram", lambda single, rows: counts.append(rows.size) or gram(single, rows))
    return counts


def test_least_squares_sums_one_gram_matrix_for_the_rank_the_fit_and_the_error_bars(gram_rows):
    rng = np.random.default_rng(0)
    X, weights = rng.normal(size=(30_000, 12)) + 50, rng.uniform(1, 3, 30_000)
    y = X[:, 0] + X[:, 1] / 50 * rng.standard_t(5, size=len(X))
    model, theirs = polyak.fit(X, y, weights=weights), sm.WLS(y, sm.add_constant(X), weights).fit(cov_type="HC1")
    assert sum(gram_rows) == len(X)
    np.testing.assert_allclose(model.coef, theirs.params[1:], atol=1e-10)
    np.testing.assert_allclose(model.stderr, theirs.bse[1:], rtol=1e-3)


@pytest.mark.parametrize("copied", [False, True])
def test_a_rare_column_is_told_from_a_dependent_one(copied, gram_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 260))
    X[:, -1] = X[:, 0] - X[:, 1]
    if not copied:
        X[[17, 9001], -1] += 1
    model = polyak.fit(X, X[:, 2] + rng.logistic(size=len(X)) > 0, inference=None, tol=0.01)
    assert model.aliased.tolist() == [259] * copied
    assert (sum(gram_rows) < len(X)) != copied


@pytest.mark.parametrize("rare_rows", [0, 3, 3000])
def test_a_sample_rules_out_separation_only_where_there_is_none(rare_rows):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(200_000, 3))
    y = 1.0 * (X[:, 0] + rng.logistic(size=len(X)) > 0)
    if rare_rows:
        X[:, 2] = 0
        X[rng.choice(np.flatnonzero(y), rare_rows, replace=False), 2] = 1
    assert polyak.fit(X, y, inference=None).separated.tolist() == [2] * bool(rare_rows)
