"""Going on from an earlier model, with `start` or with `partial_fit` after `fit`."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.formula.api as smf
from sklearn.linear_model import Lasso, LogisticRegression, Ridge
from sklearn.metrics import log_loss

import polyak
from polyak import InputError
from polyak.estimators import Classifier, Regressor


def shops(rows, names, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"price": rng.normal(50, 5, rows), "shop": rng.choice(list(names), rows)})
    margin = (50 - frame.price) / 10 + frame.shop.map({"a": -0.5, "b": 0.0, "c": 0.7, "d": 0.3})
    tier = np.digitize(margin + rng.logistic(size=rows), [-0.5, 1])
    return frame, rng.poisson(np.exp(margin)), np.array(["low", "mid", "top"])[tier]


def test_a_stream_from_a_saved_model_lands_on_the_fit_of_all_rows(tmp_path):
    (old, sold, _), (new, more, _) = shops(3000, "bc", 0), shops(3000, "acd", 1)
    polyak.fit(old, sold, loss="poisson").save(tmp_path / "monday.polyak")
    learner = polyak.Online("poisson", start=polyak.load(tmp_path / "monday.polyak"))
    both = pd.concat([old, new]).assign(sold=np.r_[sold, more])
    exact = smf.poisson("sold ~ price + shop", both).fit(disp=0)
    assert learner.predict(old) == pytest.approx(polyak.load(tmp_path / "monday.polyak").predict(old))
    assert learner.update(new, more).predict(both) == pytest.approx(exact.predict().tolist(), rel=0.015)
    assert learner.rows == 6000 and "began from a model" in learner.model.why_no_errors
    learner.save(tmp_path / "tuesday.polyak")
    resumed = polyak.Online.load(tmp_path / "tuesday.polyak")
    assert np.array_equal(resumed.update(old, sold).model.coef, learner.update(old, sold).model.coef)


@pytest.mark.parametrize(
    ("options", "peer"),
    [
        ({"l2": 0.05, "inference": None}, Ridge(0.05 * 3000)),
        ({"l1": 0.05}, Lasso(0.05)),
        ({"loss": polyak.Quantile(0.5)}, Ridge(0)),
        ({"method": polyak.SGD(step=0.05, decay=0.5, sampling="order"), "l2": 0.0}, None),
    ],
    ids=["ridge", "lasso", "quantile", "textbook"],
)
def test_partial_fit_keeps_a_column_that_the_new_rows_lack(options, peer):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(3000, 4))
    X[2000:, 0] = 0
    y = X @ [3, -1, 0, 0] + rng.normal(size=3000)
    estimator = Regressor(**options).fit(X[:2000], y[:2000])
    expected = peer.fit(X, y).coef_ if peer else estimator.coef_
    found = estimator.partial_fit(X[2000:], y[2000:]).coef_
    assert found == pytest.approx(expected, abs=0.06 if "loss" in options else 0.02)
    assert np.array_equal(found == 0, expected == 0)


def test_partial_fit_goes_on_with_several_text_classes():
    (old, _, tiers), (new, _, more) = shops(2000, "abc", 0), shops(2000, "bcd", 1)
    both = pd.concat([old, new])
    design = pd.get_dummies(both.assign(price=both.price - 50), dtype=float)
    exact = LogisticRegression(C=1e4, tol=1e-8, max_iter=1000).fit(design, np.r_[tiers, more]).predict_proba(design)
    assert Classifier().fit(old, tiers).partial_fit(new, more).predict_proba(both) == pytest.approx(exact, abs=0.02)


def test_partial_fit_improves_a_wide_fit():
    rng, rows, width = np.random.default_rng(0), 12_000, 2000
    columns = (rng.zipf(1.2, rows * 8) - 1) % width
    X = sp.csr_matrix((np.ones(rows * 8), (np.arange(rows).repeat(8), columns)), (rows, width))
    y = X @ rng.normal(0, 0.7, width) + rng.logistic(size=rows) > 0
    staged = Classifier(l2=3e-4).fit(X[:4000], y[:4000])
    before = log_loss(y[8000:], staged.predict_proba(X[8000:]))
    after = log_loss(y[8000:], staged.partial_fit(X[4000:8000], y[4000:8000]).predict_proba(X[8000:]))
    exact = LogisticRegression(C=1 / (3e-4 * 8000), max_iter=500).fit(X[:8000], y[:8000])
    best = log_loss(y[8000:], exact.predict_proba(X[8000:]))
    assert after - best < (before - best) / 3


def test_partial_fit_after_a_fit_with_gaps_still_flags_them():
    (old, sold, _), (new, more, _) = shops(2000, "bc", 0), shops(2000, "bc", 1)
    for frame, y in ((old, sold), (new, more)):
        frame.loc[np.flatnonzero(y > 3), "price"] = np.nan
    staged = Regressor().fit(old, sold).partial_fit(new, more)
    assert staged.predict(new[more > 3]).mean() == pytest.approx(more[more > 3].mean(), abs=0.15)


def test_chunks_with_no_rows_change_nothing():
    frame, sold, tiers = shops(200, "ab", 0)
    fitted = Regressor().fit(frame, sold)
    model = fitted.model_
    assert fitted.partial_fit(frame[:0], sold[:0]).model_ is model
    first = Classifier().partial_fit(frame[:0], tiers[:0], classes=np.unique(tiers)).partial_fit(frame, tiers)
    plain = Classifier().partial_fit(frame, tiers, classes=np.unique(tiers))
    assert np.array_equal(first.coef_, plain.coef_)
    learner = polyak.Online("squared").update({"price": []}, []).update([], []).update(frame[:0], "price")
    assert learner.update(frame, sold).rows == 200


def test_a_start_is_matched_by_name():
    frame, _, tiers = shops(3000, "abcd", 0)
    exact = polyak.fit(frame, tiers)
    # Other orders of the columns and classes, and another reference level, leave the same model.
    reordered = frame[["shop", "price"]].astype({"shop": pd.CategoricalDtype(list("dcba"))})
    labels = pd.Series(pd.Categorical(tiers, ["top", "low", "mid"]), name="tier")
    start = polyak.fit(reordered.assign(tier=labels), target="tier")
    resumed = polyak.fit(frame, tiers, start=start)
    assert resumed.history.objective[0] == pytest.approx(exact.objective, rel=1e-5)
    partial = polyak.fit(
        frame, tiers, start=polyak.fit(frame[["price"]][tiers != "mid"], tiers[tiers != "mid"], loss="softmax")
    )
    assert partial.predict(frame) == pytest.approx(exact.predict(frame), abs=0.005)


def test_a_start_that_cannot_serve_is_refused():
    frame, sold, _ = shops(200, "ab", 0)
    model = polyak.fit(frame, sold, loss="poisson")
    for call, message in [
        (lambda: polyak.fit(frame.add_prefix("other "), sold, loss="poisson", start=model), "other columns"),
        (lambda: polyak.Online("squared", start=model), "Poisson"),
        (lambda: polyak.Online("poisson", start=model, categorical="price"), "has settled"),
    ]:
        with pytest.raises(InputError, match=message):
            call()


def test_a_stream_goes_on_from_a_model_with_crosses():
    (old, sold, _), (new, more, _) = shops(3000, "bc", 0), shops(3000, "bcd", 1)
    start = polyak.fit(old, sold, loss="poisson", interactions=[("price", "shop")])
    both = pd.concat([old, new]).assign(sold=np.r_[sold, more])
    exact = smf.poisson("sold ~ price * shop", both).fit(disp=0)
    model = polyak.Online("poisson", start=start).update(new, more).model
    assert model.predict(both) == pytest.approx(exact.predict().tolist(), rel=0.03)
