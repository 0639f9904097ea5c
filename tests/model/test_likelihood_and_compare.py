"""Likelihoods, deviances and comparisons, against statsmodels and SciPy's distributions."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats
from support.families import FAMILIES

import polyak
from polyak import InputError


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(0), 600
    frame = pd.DataFrame({"x": rng.normal(size=n), "z": rng.normal(size=n), "g": rng.choice(list("abc"), n)})
    frame = frame.assign(o=rng.normal(1, 0.7, n), w=rng.integers(1, 6, n), firm=rng.integers(40, size=n))
    margin = 0.4 * frame.x + 0.15 * (frame.g == "b") + frame.o - 1
    chance, mean = 1 / (1 + np.exp(-margin)), np.exp(margin)
    return frame.assign(
        squared=margin + rng.normal(size=n),
        logistic=rng.binomial(1, chance),
        share=rng.binomial(frame.w, chance) / frame.w,
        poisson=rng.poisson(100 * mean),
        gamma=rng.gamma(3, mean / 3),
        tweedie=rng.gamma(2, mean) * rng.poisson(1, n),
        label=rng.choice(["p", "q", "r"], n, p=[0.5, 0.3, 0.2]),
    )


@pytest.mark.parametrize("offset", [False, True])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("loss", FAMILIES)
def test_deviances_and_likelihoods_are_those_of_a_glm(table, loss, weighted, offset):
    ours = {"offset": "o"} if offset else {}
    ours |= {"weights": "w", "weight_kind": "frequency"} if weighted else {}
    rows = table.loc[table.index.repeat(table.w)].reset_index() if weighted else table
    model = polyak.fit(table, formula=f"{loss} ~ x + g", loss=loss, **ours)
    theirs, null = (
        smf.glm(f"{loss} ~ {terms}", rows, family=FAMILIES[loss], offset=rows.o * offset).fit()
        for terms in ("x + g", 1)
    )
    assert (model.deviance, model.null_deviance) == pytest.approx((theirs.deviance, null.deviance), rel=1e-6)
    if loss == "tweedie":
        with pytest.raises(InputError, match="closed form"):
            _ = model.aic
        return
    shape = len(rows) / theirs.deviance  # R's estimate
    loglik = stats.gamma.logpdf(rows.gamma, shape, scale=theirs.mu / shape).sum() if loss == "gamma" else theirs.llf
    assert model.loglik == pytest.approx(loglik, rel=1e-6)
    assert model.aic == pytest.approx(2 * (4 + (loss in ("squared", "gamma"))) - 2 * loglik, rel=1e-6)


def test_trials_variance_weights_classes_and_no_intercept(table):
    shares = polyak.fit(table, formula="share ~ x", loss="binomial", weights="w")
    wins = np.rint(table.share * table.w)
    assert shares.loglik == pytest.approx(stats.binom.logpmf(wins, table.w, shares.predict(table)).sum())
    weighted = polyak.fit(table, formula="squared ~ x", weights="w")
    assert weighted.loglik == pytest.approx(smf.wls("squared ~ x", table, weights=table.w).fit().llf)
    classes = polyak.fit(table, formula="label ~ x + g")
    theirs = smf.mnlogit("code ~ x + g", table.assign(code=pd.factorize(table.label)[0])).fit(disp=0)
    assert (classes.loglik, classes.aic, classes.null_deviance) == pytest.approx(
        (theirs.llf, theirs.aic, -2 * theirs.llnull)
    )
    assert polyak.fit(table, formula="squared ~ x - 1").null_deviance == pytest.approx((table.squared**2).sum())
    far = polyak.fit(table[["x"]].to_numpy(), table.squared.to_numpy() + 1e9)
    assert far.null_deviance == pytest.approx(table.squared.var() * (len(table) - 1), rel=1e-6)


def test_a_file_gives_the_same_sums_and_they_are_saved(table, tmp_path):
    table.to_csv(tmp_path / "rows.csv", index=False)
    options = {"formula": "gamma ~ x", "loss": "gamma", "offset": "o"}
    polyak.fit(tmp_path / "rows.csv", **options).save(tmp_path / "model")
    loaded, model = polyak.load(tmp_path / "model"), polyak.fit(table, **options)
    assert (loaded.aic, loaded.null_deviance) == pytest.approx((model.aic, model.null_deviance))


@pytest.mark.parametrize("loss", FAMILIES)
def test_compare_is_the_test_of_anova(table, loss):
    small, large = (polyak.fit(table, formula=f"{loss} ~ {terms}", loss=loss, offset="o") for terms in ("x", "x + g"))
    a, b = (
        smf.glm(f"{loss} ~ {terms}", table, family=FAMILIES[loss], offset=table.o).fit() for terms in ("x", "x + g")
    )
    gain, found = a.deviance - b.deviance, polyak.compare(small, large)
    if loss in ("logistic", "poisson"):
        assert (found.test, found.p) == ("likelihood ratio", pytest.approx(stats.chi2.sf(gain, 2), rel=1e-2))
    else:
        assert (found.test, found.p) == ("F", pytest.approx(stats.f.sf(gain / 2 / b.scale, 2, b.df_resid), rel=1e-2))
    assert (found.df, found.notes, polyak.compare(large, small).p) == (2, (), found.p)
    assert found.test in str(found)


@pytest.mark.parametrize("loss", ["logistic", "squared", "gamma", "tweedie"])
@pytest.mark.parametrize("options", [{"cluster": "firm"}, {"weights": "w"}])
def test_clusters_and_sampling_weights_get_a_wald_test(table, options, loss):
    small, large = (polyak.fit(table, formula=f"{loss} ~ {terms}", loss=loss, **options) for terms in ("x", "x + g"))
    found = polyak.compare(small, large)
    assert (found.test, found.p) == ("Wald", pytest.approx(large.wald("g").p))


@pytest.mark.parametrize("options", [{"inference": "classical"}, {"weight_kind": "frequency"}])
def test_inverse_variances_and_frequencies_get_an_f_test(table, options):
    formulas, counted = ("squared ~ x", "squared ~ x + g"), "weight_kind" in options
    rows = table.loc[table.index.repeat(table.w)].assign(w=1).reset_index() if counted else table
    a, b = (smf.wls(formula, rows, weights=rows.w).fit() for formula in formulas)
    found = polyak.compare(*(polyak.fit(table, formula=formula, weights="w", **options) for formula in formulas))
    assert (found.test, found.p) == ("F", pytest.approx(b.compare_f_test(a)[1]))


def test_models_that_are_not_nested_get_no_test_or_a_condition(table):
    def compared(*sides):
        return polyak.compare(*(polyak.fit(table, formula=f"squared ~ {terms}") for terms in sides))

    assert (found := compared("z", "x + g")).test is None and np.isnan(found.p) and "uses z" in found.notes[0]
    assert found.aic[1] < found.aic[0]
    assert (found := compared("x", "poly(x, 3)")).test == "F" and "special case" in found.notes[0]


def test_what_has_no_answer_is_refused(table):
    def fit(rows=table, formula="squared ~ x", **options):
        return polyak.fit(rows, formula=formula, **options)

    for other, cause in [
        (fit(table[1:]), "different rows"),
        (fit(formula="gamma ~ x + z"), "different rows, targets"),
        (fit(formula="gamma ~ x", loss="gamma"), "different losses"),
        (fit(l2=0.1), "ridge"),
        (fit(loss="huber"), "needs a likelihood"),
        (polyak.fit(table[["x"]].to_numpy(), table.squared.to_numpy(), kernel="rbf"), "kernel"),
        (polyak.load(Path(__file__).with_name("version-1.polyak")), "fit it again"),
    ]:
        with pytest.raises(InputError, match=cause):
            polyak.compare(fit(), other)
    penalised = fit(l2=0.1)
    assert penalised.deviance == pytest.approx(((table.squared - penalised.predict(table)) ** 2).sum())


def test_a_separated_level_leaves_the_deviance_of_the_other_rows(table):
    rows = table.assign(logistic=table.logistic * (table.g != "c"))
    model, rest = polyak.fit(rows, formula="logistic ~ x + g"), rows[rows.g != "c"]
    assert model.deviance == pytest.approx(-2 * smf.logit("logistic ~ x + g", rest).fit(disp=0).llf, rel=1e-5)


def test_models_with_different_arrays_as_offsets_are_not_known_to_be_nested(table):
    small = polyak.fit(table, formula="squared ~ x", offset=table.z.to_numpy() + 1)
    same, other = (polyak.fit(table, formula="squared ~ x + g", offset=o.to_numpy()) for o in (table.z + 1, table.o))
    assert not polyak.compare(small, same).notes
    assert "special case" in polyak.compare(small, other).notes[0]


@pytest.mark.parametrize(("inference", "test"), [("auto", "Wald"), ("classical", "likelihood ratio")])
def test_overdispersed_counts_are_not_compared_by_their_likelihood_unless_it_is_trusted(table, inference, test):
    rng = np.random.default_rng(0)
    table = table.assign(y=rng.poisson(rng.gamma(1, 100, len(table))))
    found = polyak.compare(
        *(polyak.fit(table, formula=f, loss="poisson", inference=inference) for f in ("y~x", "y~x+g"))
    )
    assert found.test == test and (found.p > 0.05) == (test == "Wald")


def test_rates_of_whole_counts_have_the_likelihood_of_those_counts(table):
    frame = table.assign(count=np.random.default_rng(0).poisson(table.w))
    frame["rate"] = (frame["count"] / frame.w).astype(np.float32)

    def compared(target, **options):
        return polyak.compare(
            *(polyak.fit(frame, formula=f"{target} ~ {terms}", loss="poisson", **options) for terms in ("x", "x + g"))
        )

    rates, counts = compared("rate", weights="w"), compared("count", exposure="w")
    assert rates.test == counts.test == "likelihood ratio"
    np.testing.assert_allclose([rates.p, *rates.aic], [counts.p, *counts.aic], rtol=1e-4)
    frame["thousandfold"] = 1000 * frame.w
    frame["rate"] = frame["count"] / frame.w
    assert compared("rate", weights="thousandfold").test == "Wald"


def test_compare_leaves_out_the_levels_that_terms_does(table):
    frame = table.assign(g=["lone", *table.g[1:]])
    small, large = (polyak.fit(frame, formula=f"poisson ~ {terms}", loss="poisson") for terms in ("x", "x + g"))
    found = polyak.compare(small, large)
    assert (found.test, found.df, found.p) == ("Wald", 2, pytest.approx(large.terms()["p"][1]))
    assert "g=lone" in found.notes[0]


@pytest.mark.parametrize(("offset", "tests"), [(None, ["Wald", None]), ("o", ["likelihood ratio"] * 2)])
def test_overdispersion_is_seen_beside_absorbed_levels(table, offset, tests):
    frame = table.assign(y=np.random.default_rng(0).poisson(3 * np.exp(table.o)))
    small, *larger = (
        polyak.fit(frame, formula=f"y ~ {terms}", loss="poisson", offset=offset)
        for terms in ("1 | firm", "z | firm", "1 | firm + g")
    )
    assert [polyak.compare(small, large).test for large in larger] == tests


@pytest.mark.parametrize(("target", "loss"), [("millions", "poisson"), ("share", "binomial"), ("logistic", "poisson")])
def test_targets_that_their_law_does_not_describe_get_the_test_of_terms(table, target, loss):
    frame = table.assign(millions=table.poisson / 1e6)
    small, large = (polyak.fit(frame, formula=f"{target} ~ {terms}", loss=loss) for terms in ("z", "z + x"))
    found = polyak.compare(small, large)
    assert (found.test, found.p) == ("Wald", pytest.approx(large.terms()["p"][1]))


@pytest.mark.parametrize(("offset", "test"), [(None, "shrunk term"), ("o", "likelihood ratio")])
def test_an_added_curve_is_not_taken_for_overdispersion(table, offset, test):
    frame = table.assign(y=np.random.default_rng(0).poisson(3 * np.exp(table.o)))
    models = (polyak.fit(frame, formula=f"y ~ {terms}", loss="poisson", offset=offset) for terms in ("x", "x + s(z)"))
    assert polyak.compare(*models).test == test


def test_a_curve_that_is_a_line_is_not_nearly_significant():
    rng, p = np.random.default_rng(0), []
    for _ in range(20):
        table = {"x": (x := rng.integers(7, size=1000) / 2), "y": 0.12 * x + rng.normal(size=1000)}
        p.append(polyak.compare(*(polyak.fit(table, formula=formula) for formula in ("y ~ x", "y ~ s(x)"))).p)
    assert np.nanmedian(p) > 0.3
