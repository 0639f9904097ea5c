"""`validation`: every penalty that a fit chooses is chosen on those rows."""

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge

import polyak

pytestmark = pytest.mark.filterwarnings("ignore::polyak.UnseenLevelWarning")


def two_periods(rows=240, columns=150):
    """The later period keeps only a third of each effect, so it calls for far more shrinkage than the first."""
    rng = np.random.default_rng(0)
    X, later, w = *rng.normal(size=(2, rows, columns)), rng.normal(size=columns) / 3
    return X, X @ w + rng.normal(size=rows), later, later @ w / 3 + rng.normal(size=rows)


def shops(levels):
    rng = np.random.default_rng(1)
    effects = rng.normal(size=levels + 20)

    def period(count, share):
        shop, x = rng.integers(count, size=3000), rng.normal(size=3000)
        return pl.DataFrame({"shop": shop, "x": x, "y": x + share * effects[shop] + rng.normal(size=3000)})

    return period(levels, 1.0), period(levels + 20, 0.4)


@pytest.mark.parametrize("shape", [(240, 150), (60, 600)])
def test_the_ridge_is_as_good_there_as_the_best_of_scikit_learns(shape):
    X, y, later, outcome = two_periods(*shape)
    model = polyak.fit(X, y, l2="auto", validation=(later, outcome))
    errors = [np.mean((Ridge(a).fit(X, y).predict(later) - outcome) ** 2) for a in np.geomspace(1, 1e5, 21)]
    assert np.mean((model.predict(later) - outcome) ** 2) < 1.02 * min(errors)
    assert "on the validation rows" in model.notes[-1]


def test_a_lasso_and_its_path_follow_the_validation_rows():
    X, y, later, outcome = two_periods()
    path = polyak.path(X, y, strengths=20, ratio=0.01, validation=(later, outcome))
    np.testing.assert_allclose(path.cv_loss, [model.score(later, outcome)["loss"] for model in path.models])
    chosen = polyak.fit(X, y, l1="auto", validation=(later, outcome)).score(later, outcome)["loss"]
    assert chosen < 1.01 * path.cv_loss.min() < 0.7 * polyak.fit(X, y, l1="auto").score(later, outcome)["loss"]


@pytest.mark.parametrize("levels", [40, 600])
def test_the_deviation_of_re_is_the_best_for_the_validation_rows(levels, tmp_path):
    first, later = shops(levels)
    later.write_csv(tmp_path / "later.csv")
    model = polyak.fit(first, formula="y ~ x + re(shop)", validation=tmp_path / "later.csv")
    plain = polyak.fit(first, formula="y ~ x + re(shop)")
    fixed = (polyak.fit(first, formula="y ~ x + C(shop)", l2={"shop": l2}) for l2 in np.geomspace(1e-3, 0.1, 12))
    best = min(other.score(later)["loss"] for other in fixed)
    assert model.score(later)["loss"] < 1.001 * best < 0.9 * plain.score(later)["loss"]
    assert model.shrinkage["re(shop)"]["df"] < 0.6 * plain.shrinkage["re(shop)"]["df"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "y ~ x"}, "no penalty to choose"),
        ({"target": "y", "l2": 0.1}, "no penalty to choose"),
        ({"formula": "y ~ x | shop"}, "absorbed levels"),
        ({"target": "y", "kernel": "rbf"}, "kernel"),
        ({"target": "y", "l2": "auto", "weights": np.ones(3000)}, "its own weights"),
        ({"target": "y", "l2": "auto", "validation": {"x": [1.0], "y": [1.0]}}, "in `validation`.*shop"),
    ],
)
def test_what_it_cannot_choose_is_refused_by_name(options, message):
    first, later = shops(40)
    with pytest.raises(polyak.InputError, match=message):
        polyak.fit(first, **{"validation": later} | options)
