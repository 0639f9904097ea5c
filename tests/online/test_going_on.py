"""Going on from an earlier model, with `start` or with `partial_fit` after `fit`."""

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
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
    assert learner.rows == 6000
    assert learner.model.stderr[0] == pytest.approx(exact.bse["price"], rel=0.1)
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


def test_the_error_bars_of_a_chain_of_daily_models_cover_the_truth():
    rng, ratios = np.random.default_rng(0), []
    for _ in range(40):
        X = rng.normal([0, 100, 0, 0], size=(3, 300, 4))
        y = X @ [1, 2, 3, 4] + rng.normal(size=(3, 300)) * (1 + np.abs(X[..., 0]))
        model = polyak.fit(X[0], y[0])
        for day in (1, 2):
            model = polyak.Online(start=model).update(X[day], y[day]).model
        ratios.append((model.coef - [1, 2, 3, 4]) / model.stderr)
    exact = sm.OLS(y.ravel(), sm.add_constant(X.reshape(-1, 4))).fit(cov_type="HC2")
    assert model.stderr == pytest.approx(exact.bse[1:], rel=0.05)
    assert np.std(ratios) == pytest.approx(1, abs=0.15)


@pytest.mark.parametrize("options", [{"l2": 0.01}, {"cluster": "shop", "formula": "sold ~ price"}])
def test_no_error_bars_go_on_from_a_ridge_or_from_clusters(options):
    frame, sold, _ = shops(500, "abcd", 0)
    frame = frame.assign(sold=sold)
    start = polyak.fit(frame, loss="poisson", **{"formula": "sold ~ price + shop"} | options)
    assert "began from a model" in polyak.Online(start=start).update(frame[:50]).model.why_no_errors


def curved(rows, users, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {"x": rng.uniform(0, 6, rows), "w": rng.lognormal(size=rows), "user": rng.integers(users, size=rows)}
    )
    truth = np.sin(frame.x) + np.log(frame.w) + np.cos(frame.user)
    return frame.assign(user="u" + frame.user.astype(str), y=truth + rng.normal(size=rows) / 2), truth


@pytest.mark.parametrize("users", [10, 400])
@pytest.mark.parametrize("formula", ["y ~ s(x) + log(w) + re(user)", "y ~ poly(x, 4) + log(w) | user"])
def test_a_stream_goes_on_from_curves_and_from_shrunk_or_absorbed_levels(formula, users, tmp_path):
    (old, _), (new, _), (test, truth) = curved(1500, users - 2, 0), curved(3000, users, 1), curved(500, users, 2)
    polyak.fit(old, formula=formula).save(tmp_path / "monday")
    learner = polyak.Online(start=tmp_path / "monday", formula=None if "|" in formula else formula).update(new[:1500])
    learner.model.save(tmp_path / "tuesday")
    learner = polyak.Online(start=tmp_path / "tuesday").update(new[1500:-20])
    for row in new[-20:].to_dict("records"):
        learner.update_one(row)
    models = learner.model, polyak.fit(pd.concat([old, new]), formula=formula)
    ours, best = (np.std(model.predict(test) - truth) for model in models)
    assert ours < 1.15 * best and learner.model.formula == models[1].formula
    assert learner.predict_one(test.iloc[0]) == pytest.approx(learner.model.predict(test[:1])[0], abs=1e-9)
    assert "x" in str(learner.model.summary()) and len(learner.model.terms()) == 3


def test_a_formula_keeps_adds_and_drops_terms_by_name():
    (old, _), (new, _) = curved(2000, 3, 0), curved(2000, 3, 1)
    start, both = polyak.fit(old, formula="y ~ x + log(w) + user"), pd.concat([old, new])
    fewer = polyak.Online(formula="y ~ user + x", start=start).update(new).model
    assert fewer.predict(both) == pytest.approx(smf.ols("y ~ user + x", both).fit().fittedvalues.tolist(), abs=0.01)
    more = (
        polyak.Online(formula="y ~ user + x + log(w)", start=polyak.fit(old, formula="y ~ x + user")).update(new).model
    )
    exact = smf.ols("y ~ user + x + np.log(w)", new).fit()
    assert more.predict(new) == pytest.approx(exact.fittedvalues.tolist(), abs=0.15)
    assert more.errors is None and fewer.errors is not None


def test_new_classes_may_turn_up():
    (old, _, tiers), (new, _, more) = shops(1000, "abc", 0), shops(3000, "abc", 1)
    two = polyak.fit(old[tiers != "top"], tiers[tiers != "top"])
    assert polyak.fit(new, more, start=two).predict(new) == pytest.approx(polyak.fit(new, more).predict(new), abs=1e-3)
    start = polyak.fit(old[tiers != "top"], tiers[tiers != "top"], loss="softmax")
    learner = polyak.Online(classes=["low", "mid", "top"], start=start)
    assert learner.predict(old)[:, :2] == pytest.approx(start.predict(old), abs=0.01)
    assert (
        learner.update(new, more).model.score(old, tiers)["loss"]
        < polyak.fit(new, more).score(old, tiers)["loss"] + 0.03
    )


@pytest.mark.parametrize("name", ["crosses", "softmax", "quantile", "hashed", "lasso", "online-wide", "online-sgd"])
@pytest.mark.parametrize("first", [1, 200])
@pytest.mark.filterwarnings("ignore::polyak.UnseenLevelWarning")
def test_a_model_of_the_release_is_a_start_that_holds_its_ground(name, first, data, monkeypatch):
    monkeypatch.syspath_prepend(released := data.parent / "released")
    samples = pytest.importorskip("samples")
    columns, target, _ = (samples.FITS | samples.LEARNERS)[name]
    start, table = polyak.load(released / "1" / f"{name}.polyak"), samples.table(200, 3)
    X, y = samples.rows(table, columns), table[target].to_numpy()
    learner, before = polyak.Online(start=start), start.margins(X)
    assert learner.margins(X) == pytest.approx(before)
    after = learner.update(X[:first], y[:first]).update(X[first:], y[first:]).margins(X)
    assert learner.rows == 1700 and 0 < np.std(after - before) < np.std(before) / 2


@pytest.mark.parametrize("options", [{"weights": "size"}, {"class_weight": "balanced"}])
def test_a_weighted_start_needs_weights_for_the_new_rows(options):
    rng = np.random.default_rng(0)
    rows = [{"x": x, "size": 500, "y": bool(x > 1 + rng.logistic())} for x in rng.normal(size=100)]
    learner = polyak.Online(start=polyak.fit(rows, formula="y ~ x", **options))
    for update in (lambda: learner.update(rows), lambda: learner.update_one(rows[0])):
        with pytest.raises(polyak.InputError, match="had weights"):
            update()
    assert learner.update(rows, weights="size").rows == 200


def test_two_rare_twins_do_not_run_apart_after_a_start():
    """An amount is skewed, and mostly occurs with a rare flag."""
    rng, n = np.random.default_rng(63), 2400
    flag = rng.random(n) < 0.005
    amount = (flag * (rng.random(n) < 0.8) + (rng.random(n) < 0.002)) * rng.lognormal(5, 2, n)
    X, y = np.c_[rng.normal(size=n), flag, amount], rng.random(n) < 0.3
    learner = polyak.Online("logistic", start=polyak.fit(X[:1600], y[:1600]))
    learner.update(X[1600:], y[1600:])
    assert abs(learner.model.coef[1]) < 5


def test_rows_that_a_separable_start_gets_right_do_not_spoil_it():
    X = np.random.default_rng(0).normal(size=(1000, 4))
    X, y = X[abs(X[:, 0] - X[:, 1]) > 0.2], (X[:, 0] > X[:, 1])[abs(X[:, 0] - X[:, 1]) > 0.2]
    monday = polyak.fit(X[:200], y[:200])
    tuesday = polyak.Online(start=monday).update(X[200:300], y[200:300]).model
    assert tuesday.score(X, y)["loss"] < 1.1 * monday.score(X, y)["loss"]


def test_a_level_is_not_shrunk_again_at_each_start():
    rng = np.random.default_rng(0)

    def day(names):
        frame = pd.DataFrame({"shop": rng.choice(names, 500), "price": rng.normal(size=500)})
        return frame, (frame.price > rng.logistic(size=500)) | (frame.shop == "rare")

    unbroken = polyak.Online("logistic").update(*day(["a", "b"] * 20 + ["rare"]))
    model, rare = unbroken.model, pd.DataFrame({"shop": ["rare"], "price": [0.0]})
    for _ in range(20):
        rows = day(["a", "b"] * 100 + ["rare"])
        model = polyak.Online(start=model).update(*rows).model
        unbroken.update(*rows)
    assert model.margins(rare) == pytest.approx(unbroken.margins(rare), abs=0.4)


def test_new_levels_of_a_wide_start_are_shrunk_whatever_the_currency():
    rng = np.random.default_rng(0)
    level, x = rng.integers(0, 1500, 8000), rng.normal(size=8000)
    mean = 3000 * np.exp(x / 2 + rng.normal(0, 0.4, 1500)[level])
    amounts = rng.gamma(rng.poisson(mean / 10_000), 10_000)
    frame = pd.DataFrame({"y": amounts, "x": x, "level": [f"l{own}" for own in level]})
    start = polyak.fit(frame[:2000], formula="y ~ x + re(level)", loss="tweedie")
    model = polyak.Online(start=start).update(frame[2000:], "y").model
    assert np.sqrt(np.mean(np.log(model.predict(frame) / mean) ** 2)) < 0.8


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_new_levels_of_a_wide_start_are_learnt_from_small_rates(loss):
    rng = np.random.default_rng(0)
    level = rng.integers(0, 600, 12_000)
    logs, is_new = rng.normal(0, 0.7, 600)[level], ~np.isin(level, level[:600])
    frame = pd.DataFrame({"y": 1e-6 * rng.poisson(np.exp(logs)), "level": [f"l{own}" for own in level]})
    start = polyak.fit(frame[:600], formula="y ~ re(level)", loss=loss)
    assert np.std((polyak.Online(start=start).update(frame[600:], "y").margins(frame) - logs)[is_new]) < 0.4


def test_new_levels_of_a_wide_quantile_start_are_learnt_in_any_unit():
    rng = np.random.default_rng(0)
    level, errors = rng.integers(0, 1500, 12_000), []
    median, is_new = rng.normal(size=1500)[level], ~np.isin(level, level[:1500])
    frame = pd.DataFrame({"y": median + rng.normal(size=12_000) / 2, "level": [f"l{own}" for own in level]})
    for unit in (1e-6, 1e6):
        scaled = frame.assign(y=unit * frame.y)
        start = polyak.fit(scaled[:1500], formula="y ~ level", loss="quantile", l2=1e-3 / unit)
        model = polyak.Online(start=start).update(scaled[1500:], "y").model
        errors.append(np.std((model.predict(scaled) / unit - median)[is_new]))
    assert max(errors) < 0.55
