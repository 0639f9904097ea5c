"""Far values that agree with the other rows must leave a stream's slopes at the truths that made them."""

import numpy as np
import pytest
import statsmodels.api as sm

import polyak

LOSSES = ["logistic", "softmax", "hinge", "huber", "quantile"]


def slopes_learnt(loss, X, rng, **options):
    """The true slopes are all 1, for softmax between its first two classes. The hinge's own are about 0.85."""
    z = X.sum(axis=1)
    if loss == "softmax":
        y = np.argmax(np.outer(z, [0, 1, 0]) + rng.gumbel(size=(len(z), 3)), axis=1)
        coef = polyak.Online(loss, classes=[0, 1, 2], **options).update(X, y).model.coef
        return coef[1] - coef[0]
    y = z > rng.logistic(size=len(z)) if loss in ("logistic", "hinge") else z + rng.normal(size=len(z))
    return polyak.Online(loss, **options).update(X, y).model.coef / (0.85 if loss == "hinge" else 1)


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize(("place", "value"), [(1000, 2**31 - 1), (19_000, 1e5)])
def test_one_far_row_does_not_undo_a_slope_in_the_diagonal_form(loss, place, value):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 2))
    X[place, 0] = value
    assert slopes_learnt(loss, X, rng, method="diagonal")[0] == pytest.approx(1, abs=0.25)


@pytest.mark.parametrize("loss", ["logistic", "softmax", "quantile"])
@pytest.mark.parametrize("method", ["auto", "diagonal"])
def test_a_skewed_column_keeps_its_slope(loss, method):
    for rng in map(np.random.default_rng, range(3)):
        X = np.c_[rng.lognormal(0, 2.5, 10_000) - 2, rng.normal(size=10_000)]
        assert slopes_learnt(loss, X, rng, method=method) == pytest.approx([1, 1], abs=0.25)


@pytest.mark.parametrize("loss", ["logistic", "softmax", "hinge"])
@pytest.mark.parametrize("place", [0, 5, 500])
def test_an_early_code_for_a_number_does_not_set_the_prior_of_the_full_form(loss, place):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10_000, 2))
    X[place, 0] = 2**31 - 1
    assert slopes_learnt(loss, X, rng) == pytest.approx([1, 1], abs=0.1)


def test_the_intervals_beside_an_early_code_are_those_of_the_other_rows():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(10_000, 2))
    y = X.sum(axis=1) > rng.logistic(size=10_000)
    X[5, 0], y[5] = 2**31 - 1, True
    others = sm.Logit(np.delete(y, 5), sm.add_constant(np.delete(X, 5, axis=0))).fit(disp=0)
    assert polyak.Online("logistic").update(X, y).model.intervals() == pytest.approx(others.conf_int()[1:], abs=0.01)


@pytest.mark.parametrize("loss", ["huber", "quantile"])
def test_a_lasso_does_not_hide_the_scale_of_the_first_residual(loss):
    rng = np.random.default_rng(0)
    slopes = slopes_learnt(loss, rng.normal(size=(5000, 2)), rng, method="diagonal", l1=1e-4)
    assert slopes == pytest.approx([1, 1], abs=0.1)
