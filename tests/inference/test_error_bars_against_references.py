"""Standard errors against statsmodels, and least squares against NIST's certified answers."""

import re
import warnings

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from support.families import FAMILIES

import polyak
from polyak.io import spool

# loss: file, separator, target, features
TABLES = {
    "squared": ("california-housing.csv.gz", ",", "median_house_value", ["longitude", "population", "ocean_proximity"]),
    "logistic": ("bank-full.csv.gz", ";", "y", ["age", "balance", "duration", "marital", "contact"]),
    "poisson": ("beMTPL97.parquet", None, "nclaims", ["ageph", "bm", "power", "coverage", "fuel"]),
    "gamma": ("california-housing.csv.gz", ",", "median_house_value", ["latitude", "median_income", "ocean_proximity"]),
    "softmax": ("bank-full.csv.gz", ";", "marital", ["age", "balance", "education"]),
}


def design(table, names):
    """The columns that a model lists, built without its encoder."""
    pairs = (name.partition("=") for name in names)
    return np.column_stack([np.ones(len(table)), *(table[c] == level if level else table[c] for c, _, level in pairs)])


def all_stderr(model):
    return np.column_stack([np.atleast_1d(model.intercept_stderr), np.atleast_2d(model.stderr)])[len(model.theta) > 1 :]


def reference(loss, X, y, kind, groups=None, **given):
    covariance = {
        "classical": {},
        "hc0": {"cov_type": "HC0"},
        "cluster": {"cov_type": "cluster", "cov_kwds": {"groups": groups}},
    }[kind]
    if loss == "softmax":
        return sm.MNLogit(y, X).fit(disp=False, **covariance)
    return sm.GLM(y, X, FAMILIES[loss], **given).fit(tol=1e-10, rtol=1e-12, **covariance)


@pytest.mark.parametrize("loss", TABLES)
def test_real_tables_match_statsmodels_from_memory_and_from_files(loss, data, tmp_path, monkeypatch):
    file, separator, target, features = TABLES[loss]
    table = pd.read_csv(data / file, sep=separator) if separator else pd.read_parquet(data / file)
    roles = {"exposure": "expo"} if loss == "poisson" else {}
    table = table[[target, *features, *roles.values()]].iloc[:: len(table) // 8000].reset_index(drop=True)
    table["group"] = np.arange(len(table)) % 97
    table.to_parquet(tmp_path / "table.parquet")
    monkeypatch.setattr(spool, "MEMORY_BUDGET", 0)
    y = pd.factorize(table[target], sort=True)[0] if loss in ("logistic", "softmax") else table[target].to_numpy()
    for kind in ("classical", "hc0", "cluster"):
        options = (
            {"cluster": "group", "inference": "cr1"} if kind == "cluster" else {"inference": kind, "drop": ["group"]}
        )
        models = [
            polyak.fit(source, target=target, loss=loss, tol=1e-12, **roles, **options)
            for source in (table, tmp_path / "table.parquet")
        ]
        given = {name: table[column] for name, column in roles.items()}
        expected = reference(loss, design(table, models[0].names), y, kind, table["group"], **given)
        for model in models:
            np.testing.assert_allclose(all_stderr(model), np.atleast_2d(np.asarray(expected.bse).T), rtol=1e-4)


def counts(rows=400):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, 3)) + np.array([0, 5, 0])
    return X, rng.poisson(np.exp(0.3 * X[:, 0])).astype(float), rng.integers(1, 5, rows).astype(float)


@pytest.mark.parametrize("loss", ["squared", "poisson", "tweedie"])
@pytest.mark.parametrize(("weight_kind", "name"), [("frequency", "freq_weights"), ("sampling", "var_weights")])
def test_weights_and_offsets_match_statsmodels(loss, weight_kind, name):
    X, y, weights = counts()
    offset, given = X[:, 2] ** 2 / 9, {name: weights}
    for kind in ("classical", "hc0"):
        model = polyak.fit(X, y, loss=loss, weights=weights, weight_kind=weight_kind, offset=offset, inference=kind)
        if weight_kind == "frequency":
            rows = np.repeat(np.arange(len(y)), weights.astype(int))
            expected = reference(loss, sm.add_constant(X[rows]), y[rows], kind, offset=offset[rows])
        else:
            expected = reference(loss, sm.add_constant(X), y, kind, offset=offset, **given)
        np.testing.assert_allclose(model.covariance, expected.cov_params(), rtol=1e-4)


@pytest.mark.parametrize("rows", [60, 3000, 60_000])  # by QR, with every leverage exact, and with the sketch
def test_robust_is_hc2(rows):
    rng = np.random.default_rng(1)
    X = rng.standard_t(30 if rows < 100 else 3, size=(rows, 30 if rows == 3000 else 3))
    y = X[:, 0] + rng.normal(size=rows) * (1 + np.abs(X[:, 1]))
    expected = sm.OLS(y, sm.add_constant(X)).fit(cov_type="HC2").bse
    for matrix in (X, sp.csr_matrix(X)):
        np.testing.assert_allclose(all_stderr(polyak.fit(matrix, y))[0], expected, rtol=3e-3)


def test_classical_table_wald_test_and_bands_match_statsmodels():
    X, y, _ = counts(50)
    model, expected = polyak.fit(X, y, loss="squared", inference="classical"), sm.OLS(y, sm.add_constant(X)).fit()
    table = model.summary(0.9).to_pandas()
    np.testing.assert_allclose(table[["z", "p"]].T, [expected.tvalues, expected.pvalues], rtol=1e-7)
    np.testing.assert_allclose(table[["lower", "upper"]], expected.conf_int(0.1), rtol=1e-7)
    np.testing.assert_allclose(model.intervals(0.9), expected.conf_int(0.1)[1:], rtol=1e-7)
    contrasts = np.array([[1.0, 0, 2, 0], [0, 1, 0, -1]])
    test = model.wald([{"intercept": 1, "x1": 2}, {"x0": 1, "x2": -1}], [1, 0])
    assert test.p == pytest.approx(expected.f_test((contrasts, [1, 0])).pvalue) == model.wald(contrasts, [1, 0]).p
    bands = expected.get_prediction(sm.add_constant(X)).conf_int()
    np.testing.assert_allclose(model.predict_interval(X), bands, rtol=1e-7)


def test_bands_go_through_the_link():
    X, y, exposure = counts()
    model = polyak.fit(X, y, loss="poisson", exposure=exposure, inference="classical")
    fitted = reference("poisson", sm.add_constant(X), y, "classical", exposure=exposure)
    expected = fitted.get_prediction(sm.add_constant(X), exposure=exposure).conf_int()
    np.testing.assert_allclose(model.predict_interval(X, exposure=exposure), expected, rtol=1e-5)


def test_softmax_on_two_classes_is_logistic():
    X, y, _ = counts(80)
    logistic, softmax = (polyak.fit(X, y > 0, loss=loss) for loss in ("logistic", "softmax"))
    np.testing.assert_allclose(softmax.intervals()[1], logistic.intervals(), rtol=1e-5)
    np.testing.assert_allclose(softmax.predict_interval(X)[:, 1], logistic.predict_interval(X), rtol=1e-5)


def digits(found, certified):
    """The fewest correct ones, counted after the point where the answer is zero."""
    errors = np.abs(found - certified) / np.where(certified == 0, 1, np.abs(certified))
    return -np.log10(max(errors.max(), 1e-15))


def nist(path):
    """The columns, the target, whether there is an intercept, and the certified estimates and standard errors."""
    lines = path.read_text().splitlines()
    certified = np.array([line.split()[1:3] for line in lines[:60] if re.match(r"\s*B\d+\s+-?\d", line)], float)
    table, intercept = np.loadtxt(lines[60:]), not path.name.startswith("NoInt")
    X = table[:, 1:] if table.shape[1] > 2 else table[:, 1:] ** np.arange(1, len(certified) + (not intercept))
    return X, table[:, 0], intercept, certified.T


@pytest.mark.parametrize(
    "name", ["Norris", "Pontius", "NoInt1", "NoInt2", "Longley", "Filip", *(f"Wampler{k}" for k in range(1, 6))]
)
def test_nist_digits(name, data):
    X, y, intercept, certified = nist(data / "nist" / f"{name}.dat")
    model = polyak.fit(X, y, loss="squared", intercept=intercept, inference="classical")
    table = model.summary().to_dict()
    with warnings.catch_warnings(action="ignore"):
        peer = sm.OLS(y, sm.add_constant(X) if intercept else X).fit()
    for ours, theirs, truth in zip(
        (table["estimate"], table["stderr"]), (peer.params, peer.bse), certified, strict=True
    ):
        assert digits(ours, truth) >= max(digits(theirs, truth) - 1, 5)


@pytest.mark.parametrize("origin", [0, 1e7])
def test_bands_among_many_levels_match_statsmodels(origin):
    """Such rows take their variance from pairs of values, unless a column far from zero makes those cancel."""
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=3000), "a": rng.integers(60, size=3000), "b": np.arange(3000) % 20})
    table["y"] = table.x + rng.normal(size=3000)
    theirs = sm.formula.ols("y ~ x + C(a) + C(b)", table).fit().get_prediction().conf_int()
    table["x"] += origin
    ours = polyak.fit(table, "y", categorical=["a", "b"], inference="classical").predict_interval(table)
    np.testing.assert_allclose(ours, theirs, atol=1e-6)
