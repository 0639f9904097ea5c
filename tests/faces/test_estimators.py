"""The estimators, by scikit-learn's own checks and against its own models."""

import os
import pickle
import subprocess
import sys
import tracemalloc
from dataclasses import fields

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from sklearn import linear_model as lm
from sklearn import svm
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import SelectFromModel
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

import polyak
from polyak.api.options import Options
from polyak.estimators import Classifier, Regressor

N, RNG = 400, np.random.default_rng(0)
X = RNG.normal(size=(N, 3))
SIGNAL = X @ [1, -0.5, 0.05] + 0.7
NUMBERS, COUNTS = SIGNAL + RNG.normal(size=N), RNG.poisson(np.exp(SIGNAL / 2))
TWO, THREE = (SIGNAL + RNG.logistic(size=N) > 0).astype(int), np.digitize(NUMBERS, [0, 1.5])
WEIGHTS = RNG.uniform(0.5, 3, N)
FRAME = pd.DataFrame({"town": RNG.choice(["a", "b", "c"], N), "age": np.where(X[:, 1] > 2, np.nan, X[:, 0])})


@pytest.mark.filterwarnings("ignore:partial_fit cannot go on", "ignore:invalid value encountered")
@pytest.mark.parametrize("estimator", [Classifier(), Regressor()], ids=repr)
def test_check_estimator(estimator, monkeypatch):
    monkeypatch.setitem(os.environ, "SCIPY_ARRAY_API", "1")  # or scikit-learn skips a check
    results = check_estimator(estimator, on_fail=None)
    assert len(results) > 50
    assert {result["check_name"]: result["exception"] for result in results if result["status"] != "passed"} == {}
    check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


def test_the_parameters_are_the_options_of_fit():
    defaults = {field.name: field.default for field in fields(Options)}
    parameters = Classifier().get_params()
    assert {name for name in parameters if defaults.get(name, ...) != parameters[name]} == {"warm_start", "progress"}
    of_the_call = {"target", "weights", "cluster", "start"}
    of_files = {"separator", "encoding", "header"}
    assert defaults.keys() - parameters.keys() - of_the_call - of_files == {
        "offset",
        "exposure",
        "checkpoint",
        "client",
        "validation",
        "half_life",
    }


SGD = {"alpha": 0.1, "max_iter": 1500, "tol": None, "random_state": 0}
TRANSLATIONS = [
    (lm.LogisticRegression(C=0.1, tol=1e-10), Classifier(l2=1 / (0.1 * N)), TWO, 1e-6),
    (lm.LogisticRegression(C=0.1, tol=1e-10), Classifier(l2=1 / (0.1 * N)), THREE, 1e-6),
    (lm.LogisticRegression(C=np.inf, tol=1e-10), Classifier(l2=0), TWO, 1e-6),
    (lm.Ridge(30), Regressor(l2=30 / N), NUMBERS, 1e-9),
    (lm.Lasso(0.1, tol=1e-10), Regressor(l1=0.1), NUMBERS, 1e-6),
    (lm.ElasticNet(0.1, l1_ratio=0.3, tol=1e-10), Regressor(l1=0.03, l2=0.07), NUMBERS, 1e-6),
    (lm.PoissonRegressor(alpha=0.1, tol=1e-10), Regressor(loss="poisson", l2=0.1), COUNTS, 1e-6),
    (lm.QuantileRegressor(quantile=0.8, alpha=0.01), Regressor(loss=polyak.Quantile(0.8), l1=0.01), NUMBERS, 5e-3),
    (svm.SVC(kernel="linear", C=0.1, tol=1e-8), Classifier(loss="hinge", l2=1 / (0.1 * N)), TWO, 5e-3),
    (lm.SGDClassifier(**SGD), Classifier(loss="hinge", l2=0.1), TWO, 5e-3),
    (lm.SGDClassifier("log_loss", **SGD), Classifier(l2=0.1), TWO, 5e-3),
    (lm.SGDClassifier("squared_hinge", learning_rate="invscaling", eta0=0.01, **SGD),
     Classifier(loss="squared_hinge", l2=0.1), TWO, 5e-3),
    (lm.SGDRegressor(**SGD), Regressor(l2=0.1), NUMBERS, 1e-2),
    (lm.SGDRegressor("huber", epsilon=0.5, **SGD), Regressor(loss=polyak.Huber(0.5), l2=0.1), NUMBERS, 1e-2),
    (lm.SGDRegressor(penalty="elasticnet", l1_ratio=0.3, **SGD), Regressor(l1=0.03, l2=0.07), NUMBERS, 1e-2),
]  # fmt: skip


@pytest.mark.parametrize(("theirs", "ours", "y", "tolerance"), TRANSLATIONS, ids=range(len(TRANSLATIONS)))
def test_the_translated_settings_give_the_same_model(theirs, ours, y, tolerance):
    theirs, ours = clone(theirs).fit(X, y), clone(ours).fit(X, y)
    assert ours.coef_.shape == theirs.coef_.shape
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=tolerance)
    np.testing.assert_allclose(ours.intercept_, theirs.intercept_, atol=tolerance)


@pytest.mark.parametrize("y", [TWO, THREE])
@pytest.mark.parametrize("class_weight", ["balanced", {"NA": 4.0}])
def test_weights_and_awkward_labels(y, class_weight):
    labels = np.array([" x", "1.0", "NA"][-len(set(y)) :], object)[y]  # a file's reader would respell or drop these
    frame = pd.DataFrame(X, columns=list("abc"))
    theirs = lm.LogisticRegression(C=np.inf, class_weight=class_weight, tol=1e-12).fit(frame, labels, WEIGHTS)
    ours = Classifier(class_weight=class_weight).fit(frame, labels, WEIGHTS)
    assert ours.classes_.tolist() == ours.model_.classes.tolist() == theirs.classes_.tolist()
    np.testing.assert_allclose(ours.predict_proba(frame), theirs.predict_proba(frame), atol=1e-5)
    np.testing.assert_array_equal(ours.predict(frame), theirs.predict(frame))


def test_frames_with_text_and_gaps():
    fitted, model = Classifier().fit(FRAME, TWO), polyak.fit(FRAME, TWO)
    assert fitted.feature_names_in_.tolist() == ["town", "age"]
    assert fitted.coef_names_ == ["town=b", "town=c", "age"]
    assert fitted.coef_[0].tolist() == [model.coef[model.names.index(name)] for name in fitted.coef_names_]
    np.testing.assert_allclose(fitted.predict_proba(FRAME)[:, 1], model.predict(FRAME))


@pytest.mark.parametrize("names", [list("abcd"), [7, 5, 3, 1]])
@pytest.mark.parametrize(("estimator", "y"), [(Regressor, NUMBERS), (Classifier, TWO), (Classifier, THREE)])
def test_coefficients_line_up_with_the_columns_of_a_frame(estimator, y, names):
    columns = np.where(X[:, 2] > 0, "no", "yes"), WEIGHTS, X[:, 1], X[:, 0]
    frame = pd.DataFrame(dict(zip(names, columns, strict=True)))
    selector = SelectFromModel(estimator(drop=[names[1]]), max_features=1).fit(frame, y)
    assert selector.get_support().tolist() == [False, False, False, True]
    fitted, plain = selector.estimator_, estimator().fit(np.column_stack([X[:, 2] <= 0, X[:, 1], X[:, 0]]), y)
    np.testing.assert_allclose(fitted.coef_, np.insert(plain.coef_, 1, 0, axis=-1), atol=1e-4)
    np.testing.assert_allclose(fitted.stderr_, np.insert(plain.stderr_, 1, np.nan, axis=-1), atol=1e-3)
    np.testing.assert_allclose(fitted.feature_importances_, np.insert(plain.feature_importances_, 1, 0), atol=1e-4)


def test_a_category_is_selected_as_a_whole():
    frame, y = FRAME.assign(noise=X[:, 2])[["noise", "town", "age"]], NUMBERS + 3 * (FRAME.town == "c")
    selector = SelectFromModel(Regressor(), max_features=1, importance_getter="feature_importances_").fit(frame, y)
    assert selector.get_feature_names_out().tolist() == ["town"]
    # Were the dropped column not listed, two levels would make up the count, and a wrong column would be kept.
    with pytest.raises((IndexError, ValueError)):
        SelectFromModel(Regressor(drop="noise"), max_features=1).fit(frame.fillna(0), y).get_feature_names_out()


def test_error_bars():
    fitted = Classifier(inference="classical").fit(X, TWO)
    theirs = sm.Logit(TWO, sm.add_constant(X)).fit(disp=False)
    np.testing.assert_allclose(np.r_[fitted.intercept_stderr_, fitted.stderr_[0]], theirs.bse, rtol=1e-5)
    groups = np.arange(N) % 40
    theirs = sm.OLS(NUMBERS, sm.add_constant(X)).fit(cov_type="cluster", cov_kwds={"groups": groups})
    clustered = Regressor(inference="cr1")
    np.testing.assert_allclose(clustered.fit(X, NUMBERS, cluster=groups).stderr_, theirs.bse[1:], rtol=1e-5)
    relabelled = pd.Series(groups, index=np.arange(N)[::-1])  # matched by position, as in all of scikit-learn
    by_position = clustered.fit(pd.DataFrame(X), NUMBERS, cluster=relabelled)
    np.testing.assert_allclose(by_position.stderr_, theirs.bse[1:], rtol=1e-5)
    assert np.isnan(Regressor(l1=0.1).fit(X, NUMBERS).stderr_).all()


def test_a_kernel_separates_a_ring():
    inside = np.hypot(X[:, 0], X[:, 1]) < 1.2
    fitted = Classifier(kernel="rbf").fit(X[:300, :2], inside[:300])
    assert fitted.score(X[300:, :2], inside[300:]) > 0.9
    assert not hasattr(fitted, "coef_") and not hasattr(fitted, "partial_fit")


def test_a_warm_start_saves_passes():
    warm = Classifier(l2=0.01, tol=1e-8, warm_start=True).fit(X, TWO)
    cold = warm.model_.passes
    assert warm.fit(X, TWO).model_.passes < cold
    assert warm.set_params(warm_start=False).fit(X, TWO).model_.passes == cold


@pytest.mark.parametrize("names", [[1, 2, 3], ["a", "b", "c"]], ids=str)
def test_a_warm_start_matches_several_classes_by_label(names):
    labels = np.array(names)[np.digitize(X[:, 0] + X[:, 1], [-0.5, 0.5])]
    warm = Classifier(l2=0.01, warm_start=True).fit(X, labels)
    before = warm.predict_proba(X)
    warm.set_params(method=polyak.SGD(step=1e-9), passes=1).fit(X, labels)
    np.testing.assert_allclose(warm.predict_proba(X), before, atol=1e-4)


@pytest.mark.parametrize("streamed", [False, True])
def test_the_scores_of_three_classes_are_centred_as_scikit_learns_are(streamed):
    ours = Classifier().partial_fit(X, THREE, np.unique(THREE)) if streamed else Classifier().fit(X, THREE)
    theirs, scores = lm.LogisticRegression(C=1e9, tol=1e-9).fit(X, THREE), ours.decision_function(X)
    np.testing.assert_allclose(scores, theirs.decision_function(X), atol=0.3 if streamed else 0.01)
    plain = X @ ours.coef_.T + ours.intercept_
    np.testing.assert_allclose(scores, plain - plain.mean(axis=1, keepdims=True), atol=1e-9)


def test_partial_fit_approaches_fit_and_survives_pickling():
    labels, options = np.array(["no", "yes"])[TWO], {"class_weight": {"no": 3.0}}
    stream = Classifier(**options)
    for rows in np.split(np.arange(N), 8):
        stream = pickle.loads(pickle.dumps(stream.partial_fit(X[rows], labels[rows], ["yes", "no"], WEIGHTS[rows])))
    whole = Classifier(**options).fit(X, labels, WEIGHTS)
    np.testing.assert_allclose(stream.decision_function(X), whole.decision_function(X), atol=0.15)
    with pytest.raises(polyak.InputError, match="'maybe'"):
        stream.partial_fit(X[:1], ["maybe"])
    with pytest.raises(polyak.InputError, match="parameters have changed"):
        stream.set_params(l2=1.0).partial_fit(X, labels)
    before = whole.predict_proba(X)
    np.testing.assert_allclose(whole.partial_fit(X[:1], labels[:1]).predict_proba(X), before, atol=0.02)
    assert whole.model_.rows == len(X) + 1


def test_inside_other_estimators():
    def best(estimator, grid, y):
        name = f"{type(estimator).__name__.lower()}__{next(iter(grid))}"
        pipeline = make_pipeline(StandardScaler(), estimator)
        return GridSearchCV(pipeline, {name: grid.popitem()[1]}, cv=2, n_jobs=2, error_score="raise").fit(X, y)

    assert best(Regressor(), {"l2": [100, 1e-3]}, NUMBERS).best_index_ == 1
    assert best(Classifier(), {"l2": [100, 1e-3]}, TWO).best_index_ == 1
    hinge = Classifier(loss="hinge", l2=0.01)
    assert not hasattr(hinge, "predict_proba")
    calibrated = CalibratedClassifierCV(hinge, cv=3).fit(X, TWO).predict_proba(X)
    assert np.abs(calibrated - Classifier().fit(X, TWO).predict_proba(X)).mean() < 0.03


def test_large_input_is_neither_copied_nor_scanned(monkeypatch):
    wide, y = np.tile(X, (50, 40)), np.tile(TWO, 50)
    model, seen = polyak.fit(X, TWO), []
    monkeypatch.setattr("polyak.estimators.base.fit", lambda data, *_, **__: seen.append(data) or model)
    wide[0, 0] = np.nan  # which a scan would find
    tracemalloc.start()
    Classifier().fit(wide, y), Regressor().fit(wide, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert seen[0] is seen[1] is wide
    assert peak < wide.nbytes / 50


@pytest.mark.parametrize(
    ("estimator", "data", "y", "message"),
    [
        (Classifier(loss="squared"), X, TWO, "use Regressor"),
        (Regressor(loss="logistic"), X, TWO, "use Classifier"),
        (Classifier(loss="hinge"), X, THREE, "OneVsRestClassifier"),
        (Classifier(loss="logit"), X, THREE, "must be one of"),
        (Classifier(class_weight={"1": 2}), X, TWO, "names '1'"),
        (Classifier(), FRAME, np.where(TWO, "a", None), "missing values"),
        (Regressor(), FRAME, np.where(TWO, NUMBERS, np.nan), "NaN"),
        (Regressor(), np.ma.masked_greater(X, 2), NUMBERS, "masked"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals(estimator, data, y, message):
    with pytest.raises(polyak.InputError, match=message):
        estimator.fit(data, y)


def test_a_missing_extra_is_named():
    script = """
import importlib, sys, polyak.errors
sys.modules.update(sklearn=None, distributed=None)
for module in ("polyak.estimators", "polyak.features.cluster.load"):
    try:
        importlib.import_module(module)
    except polyak.errors.MissingExtraError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "`sklearn` extra" in printed and "`dask` extra" in printed


def test_the_target_stays_out_of_the_terms_beside_absorbed_effects():
    frame = FRAME.assign(y=NUMBERS)
    assert Regressor(formula="y ~ . | town").fit(frame, frame.y).model_.formula == "y ~ age | town"


def test_an_absorbed_category_is_as_important_as_a_plain_one():
    y = NUMBERS + 3 * (FRAME.town == "c")
    absorbed, plain = (Regressor(formula=formula).fit(FRAME, y) for formula in ("age | town", "age + town"))
    np.testing.assert_allclose(absorbed.feature_importances_, plain.feature_importances_, rtol=1e-4)


@pytest.mark.parametrize("labels", [("no", "yes"), ("10", "9"), ("NA", "ok"), (False, True), (2, 10)])
@pytest.mark.parametrize("how", ["fit", "kernel", "partial_fit", "fit and partial_fit"])
def test_the_model_scores_the_labels_that_the_classifier_was_given(labels, how, tmp_path):
    frame, y = pd.DataFrame(X, columns=list("abc")), np.array(labels)[(X[:, 0] > X[::-1, 1]) * 1]
    estimator = Classifier(kernel="rbf", l2=0.01) if how == "kernel" else Classifier()
    if how != "partial_fit":
        estimator.fit(frame, y)
    if "partial_fit" in how:
        estimator.partial_fit(frame, y, classes=labels)
    estimator.model_.save(tmp_path / "model")
    frame.assign(y=y).to_csv(tmp_path / "rows.csv", index=False)
    expected = pytest.approx(estimator.score(frame, y))
    assert estimator.model_.score(frame, y)["accuracy"] == expected
    assert polyak.load(tmp_path / "model").score(tmp_path / "rows.csv", "y")["accuracy"] == expected
