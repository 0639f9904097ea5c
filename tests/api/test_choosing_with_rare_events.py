"""A penalty is chosen on all of a few events, however small a share of the rows the sample or a fold holds."""

import numpy as np
import pytest
import scipy.sparse as sp
from scipy.special import expit

import polyak
from polyak.api import folds


def rare_events(seed):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(60_000, 10))
    return X, rng.random(len(X)) < expit(1.4 * X[:, 0] + 1.4 * X[:, 1] - 9.5)


@pytest.mark.parametrize("loss", ["logistic", "poisson"])
@pytest.mark.parametrize("most_rows", [6000, 200_000])
def test_a_lasso_finds_strong_effects_in_thirty_events(monkeypatch, most_rows, loss):
    monkeypatch.setattr(folds, "_MOST_ROWS", most_rows)
    for seed in range(5):
        X, y = rare_events(seed)
        chosen, plain = (polyak.fit(X, y * 1.0, loss=loss, l1=l1).coef[:2] for l1 in ("auto", 0))
        assert chosen == pytest.approx(plain, rel=0.25)


def test_the_events_that_are_added_do_not_depend_on_order_or_storage(monkeypatch):
    monkeypatch.setattr(folds, "_MOST_ROWS", 6000)
    X, y = rare_events(0)
    order = np.argsort(y)
    assert polyak.fit(sp.csr_matrix(X[order]), y[order], l2="auto").l2 == pytest.approx(polyak.fit(X, y, l2="auto").l2)
