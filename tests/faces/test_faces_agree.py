"""One problem, put to every face in every storage, and each model applied to every storage."""

import logging
from functools import cache

import dask.array as da
import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from distributed import Client, LocalCluster
from sklearn.datasets import dump_svmlight_file

import polyak
from polyak.estimators import Classifier, Regressor

N, RNG, NAMES = 3000, np.random.default_rng(0), ["far", "rare", "half"]
# One column is far from zero and two are mostly zero, so centring and sparsity both matter. Float32 holds each value.
X = np.round(64 * (RNG.normal(size=(N, 3)) + np.array([20, 1, 2]))) / 64 * (RNG.random((N, 3)) < [1, 0.2, 0.5])
MARGINS = X @ [0.5, -0.4, 0.3] - 10
TARGETS = {"squared": MARGINS + RNG.normal(size=N), "logistic": (MARGINS + RNG.logistic(size=N) > 0).astype(float)}
FAMILIES = {"squared": sm.families.Gaussian(), "logistic": sm.families.Binomial()}
NEW = X[:40]

MATRICES = {
    "C": np.ascontiguousarray,
    "Fortran": np.asfortranarray,
    "float32": np.float32,
    "CSR": sp.csr_array,
    "CSC": sp.csc_array,
}
FRAMES = {
    "pandas": lambda rows: pd.DataFrame(rows, columns=NAMES),
    "Polars": lambda rows: pl.DataFrame(rows, NAMES, orient="row"),
}
IN_MEMORY, FILES = MATRICES | FRAMES, ["csv", "parquet", "svm"]


def written(folder, suffix, rows, y):
    path, table = folder / f"{len(rows)}.{suffix}", FRAMES["Polars"](rows).with_columns(y=y)
    if suffix == "svm":
        dump_svmlight_file(rows, y, str(path), zero_based=False)
    else:
        getattr(table, f"write_{suffix}")(path)
    return path


@cache
def reference(loss):
    """The coefficients, standard errors, new means and their intervals, all by statsmodels."""
    fitted = sm.GLM(TARGETS[loss], sm.add_constant(X), FAMILIES[loss]).fit(cov_type="HC0")
    new = fitted.get_prediction(sm.add_constant(NEW))
    return fitted.params, fitted.bse, new.predicted_mean, new.conf_int()


def check(model, loss, folder, within=0.05):
    """`within` is in standard errors. Our robust errors add small-sample terms of under 2% to those of statsmodels."""
    theta, stderr, means, bands = reference(loss)
    assert model.rows == N
    assert np.abs((np.r_[model.intercept, model.coef] - theta) / stderr).max() < within
    np.testing.assert_allclose(np.r_[model.intercept_stderr, model.stderr], stderr, rtol=0.02 + within / 10)
    is_table = model.names == NAMES
    storages = {name: store(NEW) for name, store in (FRAMES if is_table else MATRICES).items()}
    storages |= {suffix: written(folder, suffix, NEW, means) for suffix in (FILES[:2] if is_table else FILES[2:])}
    answers = {
        name: np.column_stack([model.predict(new), model.predict_interval(new)]) for name, new in storages.items()
    }
    first = next(iter(answers.values()))
    reach = np.diff(bands) / 2
    assert (np.abs(first - np.column_stack([means, bands])) / reach).max() < 0.03 + within
    for name, answer in answers.items():
        np.testing.assert_allclose(answer, first, atol=1e-5, err_msg=f"predicting from {name}")


def estimator(loss):
    return Regressor() if loss == "squared" else Classifier()


@pytest.fixture(params=TARGETS)
def loss(request):
    return request.param


@pytest.fixture(scope="module")
def client():
    local = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, processes=False, protocol="tcp", silence_logs=logging.CRITICAL, **local
        ) as ours,
        Client(ours, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.parametrize("storage", IN_MEMORY)
def test_fit_and_the_estimators(storage, loss, tmp_path):
    data, y = IN_MEMORY[storage](X), TARGETS[loss]
    model, fitted = polyak.fit(data, y, loss=loss), estimator(loss).fit(data, y)
    check(model, loss, tmp_path)
    np.testing.assert_allclose(fitted.coef_.ravel(), model.coef, rtol=1e-9)
    np.testing.assert_allclose(fitted.stderr_.ravel(), model.stderr, rtol=1e-9)
    for store in (FRAMES if storage in FRAMES else MATRICES).values():
        means = fitted.predict(store(NEW)) if loss == "squared" else fitted.predict_proba(store(NEW))[:, 1]
        np.testing.assert_allclose(means, model.predict(store(NEW)), atol=1e-9)


@pytest.mark.parametrize("storage", IN_MEMORY)
def test_online_and_partial_fit(storage, loss, tmp_path):
    learner, stream, y = polyak.Online(loss), estimator(loss), TARGETS[loss]
    for rows in np.split(np.arange(N), 3):
        learner.update(IN_MEMORY[storage](X[rows]), y[rows])
        stream.partial_fit(IN_MEMORY[storage](X[rows]), y[rows], **({} if loss == "squared" else {"classes": [0, 1]}))
    check(learner.model, loss, tmp_path, within=0.3)  # one pass does not reach the optimum exactly
    np.testing.assert_allclose(stream.coef_.ravel(), learner.model.coef, rtol=1e-9)
    np.testing.assert_allclose(stream.stderr_.ravel(), learner.model.stderr, rtol=1e-9)
    for store in (FRAMES if storage in FRAMES else MATRICES).values():
        np.testing.assert_allclose(learner.predict(store(NEW)), learner.model.predict(store(NEW)), atol=1e-5)


@pytest.mark.parametrize("suffix", FILES)
def test_files_here_and_on_a_cluster(suffix, loss, tmp_path, client):
    path, target = written(tmp_path, suffix, X, TARGETS[loss]), None if suffix == "svm" else "y"
    for where in (None, client):
        polyak.fit(path, target=target, loss=loss, client=where).save(tmp_path / "model")
        check(polyak.load(tmp_path / "model"), loss, tmp_path)


@pytest.mark.parametrize("storage", ["C", "Fortran", "float32", "CSR", "CSC", "pandas"])
def test_dask_collections(storage, loss, tmp_path, client):
    if storage == "pandas":
        data, y = dd.from_pandas(FRAMES[storage](X).assign(y=TARGETS[loss]), npartitions=3), "y"
    else:
        data = da.from_array(X, chunks=(1000, -1)).map_blocks(MATRICES[storage], dtype=MATRICES[storage](NEW).dtype)
        y = da.from_array(TARGETS[loss], chunks=1000)
    check(polyak.fit(data, y, loss=loss, client=client), loss, tmp_path)
