"""One adapter for each rival, all set to polyak's objective.

An entrant is a ladder: fits from the cheapest setting to the most exact. Each returns theta[output, 1 + column].
"""

from functools import partial

import cyanure.estimators as cyanure
import glum
import numpy as np
import scipy.sparse as sp
import skglm
import snapml
import statsmodels.api as sm
from sklearn import linear_model, svm

import polyak

TOLERANCES = [10.0**-power for power in range(1, 11)]
EPOCHS = [1, 2, 3, 5, 8, 12, 20, 30, 50, 80, 150, 300, 1000]
MANY = 100_000


def ours(race, threads):
    def fit(tol, X, y, exposure):
        options = {"loss": race.loss, "l2": race.l2, "l1": race.l1, "exposure": exposure, "inference": None}
        return polyak.fit(X, y, **options, tol=tol, threads=threads).theta

    return [partial(fit, gap) for gap in race.gaps]


def rivals(race, threads):
    """The likeliest winners come first, since a ladder is abandoned once it is slower than the best so far."""
    name = race.loss if isinstance(race.loss, str) else race.loss.name
    if race.l1:
        return _lasso(race, name, threads)
    return {"logistic": _classes, "softmax": _classes, "squared": _squared, "poisson": _poisson}.get(name, _robust)(
        race, name, threads
    )


def _ladder(model, setting="tol", values=TOLERANCES, **fixed):
    def fit(value, X, y, exposure):
        if exposure is None:
            fitted = model(**fixed, **{setting: value}).fit(X, y)
        elif model is glum.GeneralizedLinearRegressor:
            fitted = model(**fixed, **{setting: value}).fit(X, y, offset=np.log(exposure))
        else:  # rates weighted by exposure have the same deviance
            scaled = fixed | {"alpha": fixed["alpha"] / exposure.mean()}
            fitted = model(**scaled, **{setting: value}).fit(X, y / exposure, sample_weight=exposure)
        intercept = np.ravel(fitted.intercept_) * (fixed["intercept_scaling"] if "regularizer" in fixed else 1)
        coef = fitted.coef_.T if model.__module__.startswith("cyanure") else fitted.coef_
        return np.column_stack([intercept, np.reshape(coef, (len(intercept), -1))])

    return [partial(fit, value) for value in values]


def _glum(race, family):
    alpha = race.l1 + race.l2
    return _ladder(
        glum.GeneralizedLinearRegressor, "gradient_tol", family=family, alpha=alpha, l1_ratio=race.l1 / (alpha or 1)
    )


def _cyanure(model, threads, **fixed):
    common = {"fit_intercept": True, "verbose": False, "n_threads": threads, "tol": 1e-12, "duality_gap_interval": 1000}
    return _ladder(model, "max_iter", EPOCHS, **common, **fixed)


def _penalised_intercept(name, model, **fixed):
    """These fit the intercept as a penalised column, so a large constant there is needed to get near the optimum."""
    return {f"{name} ×{scale}": _ladder(model, intercept_scaling=scale, **fixed) for scale in (1, 10)}


def _classes(race, name, threads):
    n, d = race.X.shape
    sklearn = partial(_ladder, linear_model.LogisticRegression, C=1 / (n * race.l2), max_iter=MANY)
    found = {}
    if name == "logistic":
        if d < 2000:
            found |= {"newton-cholesky": sklearn(solver="newton-cholesky"), "glum": _glum(race, "binomial")}
        liblinear = {"C": 1 / (n * race.l2), "solver": "liblinear", "max_iter": 1000}
        snap = {"regularizer": n * race.l2, "fit_intercept": True, "n_jobs": threads}
        found |= _penalised_intercept("Snap ML", snapml.LogisticRegression, **snap)
        found |= _penalised_intercept("liblinear dual", linear_model.LogisticRegression, dual=True, **liblinear)
        found["liblinear"] = _ladder(linear_model.LogisticRegression, intercept_scaling=10, **liblinear)
        found["SGD"] = _ladder(linear_model.SGDClassifier, "max_iter", EPOCHS, loss="log_loss", alpha=race.l2, tol=None)
    loss = "logistic" if name == "logistic" else "multiclass-logistic"
    found["newton-cg"] = sklearn(solver="newton-cg")
    found["cyanure"] = _cyanure(cyanure.Classifier, threads, loss=loss, lambda_1=race.l2)
    found["lbfgs"] = sklearn(solver="lbfgs")
    found["saga"] = _ladder(
        linear_model.LogisticRegression, "max_iter", EPOCHS, C=1 / (n * race.l2), solver="saga", tol=0
    )
    return found


def _squared(race, name, threads):
    n, d = race.X.shape
    ridge, found = partial(_ladder, linear_model.Ridge, alpha=n * race.l2), {}
    if not sp.issparse(race.X):
        found["Ridge cholesky"] = ridge(values=[1e-4], solver="cholesky")
    found |= {"Ridge sparse_cg": ridge(solver="sparse_cg"), "Ridge lsqr": ridge(solver="lsqr")}
    if d < 2000:
        found["glum"] = _glum(race, "normal")
    found |= _penalised_intercept(
        "Snap ML", snapml.LinearRegression, regularizer=n * race.l2, fit_intercept=True, n_jobs=threads
    )
    liblinear = {"C": 0.5 / (n * race.l2), "loss": "squared_epsilon_insensitive", "dual": True}
    found |= _penalised_intercept("liblinear dual", svm.LinearSVR, **liblinear)
    found["cyanure"] = _cyanure(cyanure.Regression, threads, lambda_1=race.l2)
    found["SGD"] = _ladder(linear_model.SGDRegressor, "max_iter", EPOCHS, alpha=race.l2, tol=None)
    found["saga"] = ridge("max_iter", EPOCHS, solver="saga", tol=0)
    return found


def _poisson(race, name, threads):
    sklearn = partial(_ladder, linear_model.PoissonRegressor, alpha=race.l2, max_iter=MANY)
    return {"glum": _glum(race, "poisson"), "newton-cholesky": sklearn(solver="newton-cholesky"), "lbfgs": sklearn()}


def _lasso(race, name, threads):
    n, d = race.X.shape
    found = {"glum": _glum(race, "normal" if name == "squared" else "binomial")} if d < 2000 else {}
    if name == "squared":
        found["Lasso"] = _ladder(linear_model.Lasso, alpha=race.l1, max_iter=MANY, precompute=not sp.issparse(race.X))
        found["skglm"] = _ladder(skglm.Lasso, alpha=race.l1)
        found["cyanure"] = _cyanure(cyanure.Regression, threads, penalty="l1", lambda_1=race.l1)
        return found
    sklearn = partial(_ladder, linear_model.LogisticRegression, C=1 / (n * race.l1), l1_ratio=1)
    found["liblinear"] = sklearn(solver="liblinear", intercept_scaling=100, max_iter=1000)
    found["skglm"] = _ladder(skglm.SparseLogisticRegression, alpha=race.l1, max_iter=100)
    found["cyanure"] = _cyanure(cyanure.Classifier, threads, loss="logistic", penalty="l1", lambda_1=race.l1)
    found["saga"] = sklearn("max_iter", EPOCHS, solver="saga", tol=0)
    return found


def _robust(race, name, threads):
    n = len(race.y)
    if name == "hinge":
        found = _penalised_intercept(
            "liblinear",
            svm.LinearSVC,
            values=[3, 1, 0.3, *TOLERANCES],
            loss="hinge",
            C=1 / (n * race.l2),
            max_iter=MANY,
        )
        snap = {"regularizer": n * race.l2, "fit_intercept": True, "n_jobs": threads, "max_iter": MANY}
        return found | _penalised_intercept("Snap ML", snapml.SupportVectorMachine, **snap)

    def statsmodels(iterations, X, y, _):
        design = sm.add_constant(X, has_constant="add")
        if name == "quantile":
            return sm.QuantReg(y, design).fit(race.loss.level, max_iter=iterations).params[None]
        model = sm.RLM(y, design, sm.robust.norms.HuberT(race.loss.delta))
        return model.fit(maxiter=iterations + 1, tol=0, update_scale=False, scale_est=lambda *_: 1.0).params[None]

    found = {"statsmodels": [partial(statsmodels, count) for count in EPOCHS]}
    if name == "quantile":
        found["QuantileRegressor"] = _ladder(
            linear_model.QuantileRegressor, "solver", ["highs-ipm"], quantile=race.loss.level, alpha=0
        )
    else:
        sgd = {"loss": "huber", "epsilon": race.loss.delta, "alpha": 0, "tol": None}
        found["SGD"] = _ladder(linear_model.SGDRegressor, "max_iter", EPOCHS, **sgd)
    return found
