"""What `Online` learns, against exact fits by other libraries."""

import inspect

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from scipy.optimize import minimize
from sklearn.linear_model import HuberRegressor, Lasso, LogisticRegression, Ridge, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.svm import LinearSVC

import polyak
from polyak.engine.losses import LOSSES
from polyak.solvers.stream import tiles

SCALES, ORIGINS = np.array([1e-5, 1, 1e5, 30]), np.array([0, 1e6, 0, -7])
TRUTH = np.array([0.5, -0.4, 0.3, 0.2])


def problem(loss, rows, seed=0):
    """Correlated columns of unit scale, the same on wild scales, and a target."""
    rng = np.random.default_rng(seed)
    Z = rng.normal(size=(rows, 4)) @ np.linalg.cholesky(0.8 + 0.2 * np.eye(4)).T
    z = Z @ TRUTH
    if loss == "softmax":
        y = (np.outer(z, [0, 1, -1]) + rng.gumbel(size=(rows, 3))).argmax(axis=1)
    elif LOSSES[loss].classifies:
        y = (z + rng.logistic(size=rows) > 0).astype(int)
    elif loss == "binomial":
        y = rng.binomial(5, 1 / (1 + np.exp(-z))) / 5
    elif LOSSES[loss].log_link:
        y = rng.gamma(2, np.exp(z + 5)) if loss == "gamma" else rng.poisson(np.exp(z))
    else:
        y = 500 + z + rng.normal(size=rows) * (0.5 + np.abs(Z[:, 0]))
    return Z, Z * SCALES + ORIGINS, y


def glm(family):
    return lambda Z, y, _: sm.GLM(y, sm.add_constant(Z), family).fit().params[1:]


def huber(Z, y, loss):
    start = HuberRegressor().fit(Z, y)
    fit = sm.RLM(y, sm.add_constant(Z), sm.robust.norms.HuberT(loss.delta))
    return fit.fit(start_params=np.r_[start.intercept_, start.coef_], scale_est=lambda *_: 1.0).params[1:]


def ridged_logistic(Z, y, loss):
    def objective(theta):
        z = theta[0] + Z @ theta[1:]
        return np.mean(np.logaddexp(0, z) - y * z + loss.epsilon * z**2 / 2)

    return minimize(objective, np.zeros(5)).x[1:]


REFERENCES = {
    "ridged_logistic": ridged_logistic,
    "squared": glm(sm.families.Gaussian()),
    "binomial": glm(sm.families.Binomial()),
    "logistic": glm(sm.families.Binomial()),
    "poisson": glm(sm.families.Poisson()),
    "gamma": glm(sm.families.Gamma(sm.families.links.Log())),
    "tweedie": glm(sm.families.Tweedie(var_power=1.5)),
    "softmax": lambda Z, y, _: np.vstack([np.zeros(4), sm.MNLogit(y, sm.add_constant(Z)).fit(disp=0).params[1:].T]),
    "huber": huber,
    "quantile": lambda Z, y, loss: sm.QuantReg(y, sm.add_constant(Z)).fit(loss.level).params[1:],
    "hinge": lambda Z, y, _: LinearSVC(loss="hinge", max_iter=100_000, random_state=0).fit(Z, y).coef_[0],
    "squared_hinge": lambda Z, y, _: LinearSVC().fit(Z, y).coef_[0],
}


@pytest.mark.parametrize("name", LOSSES)
def test_every_loss_lands_beside_the_exact_fit_on_raw_columns(name, monkeypatch):
    if name not in ("squared", "logistic", "poisson", "softmax"):  # quicker than compiling the same loop for each
        monkeypatch.setattr(tiles, "step_tiles", inspect.unwrap(tiles.step_tiles))
    Z, X, y = problem(name, 6000)
    loss = polyak.Quantile(0.8) if name == "quantile" else name
    model = polyak.Online(loss, classes=[0, 1, 2] if name == "softmax" else None).update(X, y).model
    # The coefficients' standard errors are 0.02 to 0.05.
    assert model.coef * SCALES == pytest.approx(
        REFERENCES[name](Z, y, model.loss), abs=0.025 if model.loss.kinked else 0.008
    )


@pytest.mark.parametrize("rows", [400, 9000])
def test_error_bars_are_those_of_statsmodels(rows):
    Z, X, y = problem("poisson", rows)
    rng = np.random.default_rng(1)
    weights, exposure = rng.uniform(0.5, 2, rows), rng.uniform(0.8, 1.2, rows)
    model = polyak.Online("poisson").update(X, y, weights=weights, exposure=exposure).model
    exact = sm.GLM(y, sm.add_constant(Z), sm.families.Poisson(), exposure=exposure, var_weights=weights)
    exact = exact.fit(cov_type="HC0")
    assert model.stderr * SCALES == pytest.approx(exact.bse[1:], rel=0.05)
    assert (np.abs(model.coef * SCALES - exact.params[1:]) < 0.2 * exact.bse[1:]).all()


def test_intervals_cover():
    covered = []
    for seed in range(60):
        _, X, y = problem("logistic", 6000, seed)
        lower, upper = polyak.Online("logistic").update(X, y).model.intervals().T * SCALES
        covered.append((lower < TRUTH) & (upper > TRUTH))
    assert 0.91 < np.mean(covered) < 0.985


def test_the_ridge_is_that_of_the_mean_loss():
    Z, _, y = problem("squared", 9000)
    exact = Ridge(alpha=0.5 * len(y)).fit(Z, y).coef_
    assert polyak.Online("squared", l2=0.5).update(Z, y).model.coef == pytest.approx(exact, abs=0.003)
    assert polyak.Online("squared", l2=0.5, method="diagonal").update(Z, y).model.coef == pytest.approx(exact, abs=0.03)


def test_no_intercept():
    Z, _, y = problem("logistic", 3000)
    model = polyak.Online("logistic", intercept=False).update(Z + 1, y).model
    assert model.intercept == 0
    assert model.coef == pytest.approx(sm.Logit(y, Z + 1).fit(disp=0).params, abs=0.02)


@pytest.mark.parametrize("gaps", [False, True])
def test_late_levels_and_gaps_match_a_formula_fit(gaps):
    rng, rows = np.random.default_rng(0), 9000
    frame = pd.DataFrame({"when": 1e9 + rng.normal(size=rows), "shop": rng.choice(["b", "c"], rows)})
    frame.loc[6000::3, "shop"], frame.loc[8990, "shop"] = "a", "once"
    margin = frame.when - 1e9 + (frame.shop == "a") - 0.5 * (frame.shop == "c")
    frame["said"] = np.where(margin + rng.logistic(size=rows) > 0, "yes", "no")
    frame.loc[0, "said"] = "yes"
    if gaps:
        frame.loc[5000::7, "when"] = np.nan
    learner = polyak.Online("logistic")
    for start in range(0, rows, 2000):
        learner.update(frame[start : start + 2000], "said")
    model, usual = learner.model, frame[frame.shop != "once"]
    dummies = pd.get_dummies(usual.shop, dtype=float).drop(columns=frame.shop[0])
    design = sm.add_constant(dummies.assign(when=(usual.when - 1e9).fillna(0), gap=usual.when.isna() * 1.0))
    exact = sm.Logit(usual.said == "yes", design.loc[:, design.any()]).fit(disp=0, cov_type="HC0")

    assert model.classes.tolist() == ["no", "yes"]
    assert model.predict(usual) == pytest.approx(exact.predict().tolist(), abs=0.01)
    assert learner.predict(frame) == pytest.approx(model.predict(frame), abs=1e-6)
    stderr = dict(zip(model.names, model.stderr, strict=True))
    expected = [np.nan] * 2 if gaps else [exact.bse["a"], exact.bse["when"]]
    assert [stderr["shop=a"], stderr["when"]] == pytest.approx(expected, rel=0.05, nan_ok=True)
    assert np.isnan(stderr["shop=once"])
    assert model.score(frame)["auc"] > 0.7


def test_wide_sparse_data_beats_scikit_learn_s_stream_and_nears_its_exact_fit():
    rng, rows, width = np.random.default_rng(0), 8000, 3000
    X = sp.csr_matrix(
        (np.ones(rows * 8), (np.arange(rows).repeat(8), (rng.zipf(1.3, rows * 8) - 1) % width)), (rows, width)
    )
    y = (X @ rng.normal(0, 0.7, width) + rng.logistic(size=rows) > 0).astype(int)
    (X, test), (y, truth) = (X[:6000], X[6000:]), (y[:6000], y[6000:])
    ours = log_loss(truth, polyak.Online("logistic").update(X, y).predict(test))
    assert ours < log_loss(
        truth, SGDClassifier("log_loss", random_state=0).partial_fit(X, y, [0, 1]).predict_proba(test)
    )
    assert ours < 1.03 * log_loss(truth, LogisticRegression(C=0.5, max_iter=500).fit(X, y).predict_proba(test))


def test_the_diagonal_method_ignores_units():
    Z, X, y = problem("logistic", 3000)
    plain, raw = (polyak.Online("logistic", method="diagonal").update(data, y).predict(data) for data in (Z, X))
    assert raw == pytest.approx(plain, abs=1e-6)


@pytest.mark.parametrize(("loss", "unit", "weight"), [("squared", 1e5, 1), ("squared", 1e-5, 1), ("logistic", 1, 1e4)])
def test_the_diagonal_method_ignores_the_units_of_target_and_weights(loss, unit, weight):
    Z, _, y = problem(loss, 3000)
    Z[np.arange(3000) % 300 > 0, 3] = 0  # a rare column, such as a pool's area, suffers most from too much doubt
    plain = polyak.Online(loss, method="diagonal").update(Z, y).margins(Z)
    scaled = polyak.Online(loss, method="diagonal").update(Z, y * unit, weights=np.full(3000, weight)).margins(Z)
    assert scaled / unit == pytest.approx(plain, abs=1e-6)


def test_the_diagonal_method_takes_softmax():
    Z, _, y = problem("softmax", 3000)
    ours = polyak.Online("softmax", classes=[0, 1, 2], method="diagonal").update(Z, y).predict(Z)
    assert log_loss(y, ours) < 1.01 * log_loss(y, LogisticRegression().fit(Z, y).predict_proba(Z))


def test_one_wild_row_does_not_wreck_a_count_model():
    Z, _, y = problem("poisson", 9000)
    Z[5000, 0] = 1e4
    model = polyak.Online("poisson").update(Z, y).model
    exact = sm.GLM(y, sm.add_constant(Z), sm.families.Poisson()).fit(start_params=np.zeros(5), method="newton")
    assert model.coef[1:] == pytest.approx(exact.params[2:], abs=0.2)
    assert abs(model.coef[0]) < 0.01


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
def test_small_rows_that_the_model_overstates_do_not_undo_the_large_ones(loss):
    """Amounts span seven orders of magnitude, as in trade, and a few lie far under what their columns predict."""
    rng = np.random.default_rng(0)
    X = np.column_stack([np.arange(9000) % 4 == 0, rng.normal(size=9000)])
    y = np.exp(14 * X[:, 0] + X[:, 1] / 2) * rng.gamma(5, 0.2, 9000)
    y[5000::200] = 1
    learner = polyak.Online(loss).update(X[:5000], y[:5000])
    for start in range(5000, 9000, 500):
        learner.update(X[start : start + 500], y[start : start + 500])
        assert learner.predict(X).sum() == pytest.approx(y.sum(), rel=0.2)


def test_constant_duplicate_and_separating_columns_give_a_finite_model():
    Z, _, _ = problem("logistic", 6000)
    X, y = np.column_stack([Z, Z[:, 0], np.full(6000, 3.3), np.zeros(6000)]), Z[:, 0] > 0
    model = polyak.Online("logistic").update(X, y).model
    assert model.score(X, y)["accuracy"] > 0.99
    assert model.coef[-2:].tolist() == [0, 0]


def test_a_method_object_takes_the_textbook_steps():
    Z, _, y = problem("logistic", 200)
    theta, total = np.zeros(5), np.zeros(5)
    for t, (row, label) in enumerate(zip(sm.add_constant(Z), y, strict=True), 1):
        total += theta
        theta = theta - 0.5 * t**-0.6 * ((1 / (1 + np.exp(-row @ theta)) - label) * row + 0.1 * np.r_[0, theta[1:]])
    learner = polyak.Online("logistic", l2=0.1, method=polyak.SGD(step=0.5, decay=0.6))
    model = learner.update(Z[:77], y[:77]).update(Z[77:], y[77:]).model
    assert np.r_[model.intercept, model.coef] == pytest.approx(total / 200, abs=1e-9)


@pytest.mark.parametrize("loss", ["squared", "logistic", "poisson"])
@pytest.mark.parametrize("order", ["rising target", "falling target", "drift"])
def test_intervals_are_withheld_when_the_order_breaks_them(loss, order):
    Z, _, y = problem(loss, 30_000)
    if order == "drift":
        Z[15_000:, 0] *= -1
    rows = np.arange(len(y)) if order == "drift" else np.argsort(y if order == "rising target" else -y, kind="stable")
    model = polyak.Online(loss).update(Z[rows], y[rows]).model
    assert np.isnan(model.stderr).all() and "random order" in model.why_no_errors


def test_rows_in_order_of_a_column_keep_their_intervals():
    Z, _, y = problem("logistic", 30_000)
    rows = np.argsort(Z[:, 0])
    model, exact = polyak.Online("logistic").update(Z[rows], y[rows]).model, sm.Logit(y, sm.add_constant(Z)).fit(disp=0)
    assert model.stderr == pytest.approx(exact.bse[1:], rel=0.06)
    assert (np.abs(model.coef - exact.params[1:]) < 0.4 * exact.bse[1:]).all()


@pytest.mark.parametrize("method", ["auto", "diagonal", polyak.AdaGrad(step=0.1)], ids=str)
def test_a_lasso_has_the_exact_fit_s_zeros(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(12_000, 20))
    y = X[:, :3] @ [1, -1, 0.5] + rng.normal(size=len(X))
    learner, exact = polyak.Online("squared", l1=0.1, method=method).update(X, y), Lasso(0.1).fit(X, y).coef_
    assert np.array_equal(learner.model.coef == 0, exact == 0)
    assert learner.model.coef == pytest.approx(exact, abs=0.003 if method == "auto" else 0.04)
    assert learner.predict(X) == pytest.approx(learner.model.predict(X))


def test_a_gap_is_filled_with_a_mean_even_under_a_ridge():
    rng = np.random.default_rng(0)
    x = np.r_[-6, rng.normal(size=3000)]
    frame = pd.DataFrame({"x": np.where(np.arange(len(x)) % 200 == 199, np.nan, x)})
    learner = polyak.Online("squared", l2=0.1).update(frame, x + rng.normal(size=len(x)))
    assert abs(learner.predict(frame[199:200])[0]) < 0.2


@pytest.mark.parametrize(
    "options", [{"l1": 0.01}, {"lower": 0.0}, {"l2": [0, 0.5, 0.1, 0]}, {"loss": "huber"}], ids=str
)
def test_one_pass_takes_what_a_fit_takes(options):
    Z, _, y = problem("squared", 30_000)
    rng = np.random.default_rng(1)
    options = options | {"weights": rng.uniform(0.5, 2, len(y)), "offset": rng.normal(size=len(y)), "inference": None}
    exact, once = polyak.fit(Z, y, **options), polyak.fit(Z, y, passes=1, **options)
    assert once.passes == 1 and np.array_equal(once.coef == 0, exact.coef == 0)
    assert once.coef == pytest.approx(exact.coef, abs=0.003)  # the standard errors are about 0.02


def test_one_pass_of_a_quantile_narrows_its_rounding_to_faint_noise():
    Z = np.random.default_rng(0).normal(size=(30_000, 4))
    y = Z[:, :3] @ [1, 2, 3] + Z[:, 3] / 1000
    once, exact = (
        polyak.fit(Z[:, :3], y, loss=polyak.Quantile(0.9), passes=1),
        sm.QuantReg(y, sm.add_constant(Z[:, :3])),
    )
    exact = exact.fit(0.9, p_tol=1e-10)
    assert (np.abs(once.theta[0] - exact.params) < 0.5 * exact.bse).all()
