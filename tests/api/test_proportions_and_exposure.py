"""Grouped trials, and exposures of zero or of one number, however the rows arrive."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm

import polyak


@pytest.fixture
def trials():
    rng = np.random.default_rng(0)
    x, count = rng.normal(size=60), rng.integers(1, 30, 60)
    return pd.DataFrame({"x": x, "count": count, "share": rng.binomial(count, 1 / (1 + np.exp(-2 * x))) / count})


@pytest.fixture
def claims():
    rng = np.random.default_rng(1)
    x, years = rng.normal(size=90), rng.uniform(0.5, 3, 90) * (np.arange(90) % 9 > 0)
    return pd.DataFrame({"x": x, "years": years, "claims": rng.poisson(years * np.exp(x / 2))})


def written(table, folder):
    table.to_csv(folder / "rows.csv", index=False)
    return folder / "rows.csv"


@pytest.mark.parametrize(("inference", "covariance"), [("classical", "nonrobust"), ("hc0", "HC0")])
def test_proportions_agree_with_a_binomial_glm(trials, tmp_path, inference, covariance):
    family = sm.families.Binomial()
    exact = sm.GLM(trials.share, sm.add_constant(trials.x), family, var_weights=trials["count"]).fit(
        cov_type=covariance
    )
    path = written(trials, tmp_path)
    polyak.fit(path, target="share", weights="count", loss="logistic", inference=inference).save(tmp_path / "model")
    model = polyak.load(tmp_path / "model")
    assert model.predict(path) == pytest.approx(exact.fittedvalues, rel=1e-5)
    assert model.stderr[0] == pytest.approx(exact.bse["x"], rel=1e-4)
    trials.to_parquet(tmp_path / "trials.parquet")
    for rows in (trials, path, tmp_path / "trials.parquet"):
        assert model.score(rows)["deviance"] == pytest.approx(exact.deviance)
    unweighted = model.score(trials, weights=np.ones(len(trials)))
    assert model.score(trials.drop(columns="count")) == pytest.approx(unweighted)
    assert unweighted["deviance"] < exact.deviance / 2
    assert f"{exact.deviance:.6g}" in str(model.summary())


def test_two_proportions_are_not_taken_for_two_classes():
    X, y = np.array([[0.0], [0], [1], [1]]), np.array([0.2, 0.2, 0.7, 0.7])
    assert polyak.fit(X, y, loss="logistic", weights=np.full(4, 10)).predict(X) == pytest.approx(y)


def test_a_proportion_above_one_is_refused(trials):
    with pytest.raises(polyak.InputError, match="from 0 to 1"):
        polyak.fit(trials[["x"]], trials.share * 2, loss="binomial")
    with pytest.raises(polyak.InputError, match="from 0 to 1"):
        polyak.fit(trials[["x"]], trials.share, loss="binomial").score(trials, trials.share * 2)


@pytest.mark.parametrize("storage", ["matrix", "batches", "file"])
def test_rows_with_no_exposure_tell_nothing(claims, tmp_path, storage):
    def fit(table):
        X, y = table[["x"]].to_numpy(), table.claims.to_numpy()
        if storage == "file":
            return polyak.fit(written(table, tmp_path), target="claims", exposure="years", loss="poisson")
        data = (X, y) if storage == "matrix" else (iter([(X[:1], y[:1]), (X[1:], y[1:])]),)
        return polyak.fit(*data, exposure=table.years, loss="poisson")

    exposed, X = claims[claims.years > 0], claims[["x"]]
    exact = sm.GLM(exposed.claims, sm.add_constant(exposed.x), sm.families.Poisson(), exposure=exposed.years).fit()
    model = fit(claims)
    assert model.rows == len(exposed) and model.coef[0] == pytest.approx(exact.params["x"])
    assert model.score(X, claims.claims, exposure=claims.years)["deviance"] == pytest.approx(exact.deviance)
    assert not model.predict_interval(X, exposure=claims.years)[::9].any()

    claims.loc[9, "claims"] = 1
    with pytest.raises(polyak.InputError, match="must be 0 where the exposure is 0"):
        fit(claims)
    with pytest.raises(polyak.InputError, match="must be 0 where the exposure is 0"):
        model.score(X, claims.claims, exposure=claims.years)


def test_a_learner_passes_over_rows_with_no_exposure(claims):
    whole, exposed = (
        polyak.Online("poisson").update(table[["x"]].to_numpy(), table.claims, exposure=table.years)
        for table in (claims, claims[claims.years > 0])
    )
    assert whole.model.coef == pytest.approx(exposed.model.coef)
    assert not whole.predict(np.ones((2, 1)), exposure=0).any()


@pytest.mark.parametrize("role", ["exposure", "offset"])
@pytest.mark.parametrize("storage", [np.asarray, pd.DataFrame, lambda X: iter([X.to_numpy()])])
def test_one_number_holds_for_every_row(claims, role, storage):
    X = claims[["x"]]
    one, each = (polyak.fit(storage(X), claims.claims, loss="poisson", **{role: v}) for v in (2, np.full(90, 2)))
    assert one.predict(storage(X), **{role: 3}) == pytest.approx(each.predict(storage(X), **{role: np.full(90, 3)}))
