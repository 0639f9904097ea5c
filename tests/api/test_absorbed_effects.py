"""`y ~ x | g + h`, against statsmodels with a column for every level."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf
from statsmodels.stats.multivariate import test_mvmean as hotelling

import polyak
from polyak.errors import InputError, UnseenLevelWarning

DUMMIES, ABSORBED = "x + z + C(worker) + C(firm) + C(year)", "x + z | worker + firm + year"


def panel(workers=160, firms=12, periods=5, seed=0):
    rng, size = np.random.default_rng(seed), workers * periods
    worker, year = np.divmod(np.arange(size), periods)
    firm = rng.integers(firms, size=size)
    effects = rng.normal(size=workers)[worker] / 2 + rng.normal(size=firms)[firm] / 2 + year / 10
    x, z = rng.normal(size=size) + effects, rng.normal(size=size)
    margin = 0.3 * x - 0.2 * z + effects
    targets = {"y": margin + rng.normal(size=size) * (1 + abs(z)), "count": rng.poisson(np.exp(margin + 2))}
    ids = {"worker": worker, "firm": firm, "year": year, "region": rng.integers(200, size=size)}
    return pd.DataFrame({**targets, "x": x, "z": z, "w": rng.uniform(0.5, 2, size), **ids})


def assert_same(model, reference, tolerance=1e-4, factor=1.0):
    np.testing.assert_allclose(model.coef[:2], reference.params[["x", "z"]], atol=1e-2 * reference.bse["x"])
    np.testing.assert_allclose(model.stderr[:2], factor * reference.bse[["x", "z"]], rtol=tolerance)


@pytest.mark.parametrize("weighted", [False, True])
def test_least_squares_is_that_with_a_column_for_each_level(weighted):
    data, options = panel(), {"formula": f"y ~ {ABSORBED}", "weights": "w" if weighted else None}
    dummies = smf.wls(f"y ~ {DUMMIES}", data, weights=data.w if weighted else 1.0)
    model, reference = polyak.fit(data, inference="classical", **options), dummies.fit()
    assert (model.names, model.formula) == (["x", "z"], f"y ~ {ABSORBED}")
    assert_same(model, reference)
    np.testing.assert_allclose(model.predict(data), reference.fittedvalues, atol=1e-3)
    np.testing.assert_allclose(model.covariance[1:, 1:], reference.cov_params().loc[["x", "z"], ["x", "z"]], rtol=1e-3)
    assert model.aic == pytest.approx(reference.aic + 2)  # which counts the dispersion
    assert model.terms()["df"].sum() == reference.df_model
    assert_same(polyak.fit(data, inference="hc0", **options), dummies.fit(cov_type="HC0"))
    assert_same(polyak.fit(data, **options), dummies.fit(cov_type="HC2"), tolerance=5e-3)
    clustered = dummies.fit(cov_type="cluster", cov_kwds={"groups": data.region})
    assert_same(polyak.fit(data, cluster="region", inference="cr1", **options), clustered)


def test_levels_within_the_clusters_cost_no_degrees_of_freedom():
    data = panel()
    model = polyak.fit(data, formula=f"y ~ {ABSORBED}", cluster="worker", inference="cr1")
    reference = smf.ols(f"y ~ {DUMMIES}", data).fit(cov_type="cluster", cov_kwds={"groups": data.worker})
    assert_same(model, reference, factor=np.sqrt(reference.df_resid / (reference.df_resid + 159)))


def test_few_clusters_get_the_jackknife():
    data = panel(workers=8, periods=12)
    model = polyak.fit(data, formula="y ~ x + z | worker", cluster="worker")
    without = [smf.ols("y ~ x + z + C(worker)", data[data.worker != k]).fit().params[["x", "z"]] for k in range(8)]
    np.testing.assert_allclose(model.stderr, np.sqrt(7 / 8 * ((without - model.coef) ** 2).sum(axis=0)), rtol=0.01)
    assert (model.errors.df[0, 1:3] <= 7).all()


@pytest.mark.parametrize(("loss", "family"), [("poisson", sm.families.Poisson()), ("gamma", None)])
def test_a_log_link_is_that_with_a_column_for_each_level(loss, family):
    data = panel().assign(count=lambda frame: frame["count"] + 1)
    family = family or sm.families.Gamma(sm.families.links.Log())
    dummies = smf.glm(f"count ~ {DUMMIES}", data, family=family, exposure=data.w)
    options = {"formula": f"count ~ {ABSORBED}", "loss": loss, "exposure": "w"}
    model, reference = polyak.fit(data, inference="classical", **options), dummies.fit()
    assert_same(model, reference, tolerance=1e-3)
    assert model.deviance == pytest.approx(reference.deviance, rel=1e-5)
    clustered = dummies.fit(cov_type="cluster", cov_kwds={"groups": data.region})
    assert_same(polyak.fit(data, cluster="region", inference="cr1", **options), clustered, tolerance=5e-3)


def test_classical_tweedie_error_bars_have_the_expected_information_and_pearsons_dispersion():
    data = panel().assign(cost=lambda frame: frame["count"] * np.exp(frame.y / 2) * (frame.year != frame.worker % 5))
    data = data[data.groupby("worker").cost.transform("max") > 0]
    reference = smf.glm(f"cost ~ {DUMMIES}", data, family=sm.families.Tweedie(var_power=1.5), var_weights=data.w).fit()
    model = polyak.fit(data, formula=f"cost ~ {ABSORBED}", loss="tweedie", weights="w", inference="classical")
    assert_same(model, reference, tolerance=1e-3)


def test_clustered_counts_may_be_less_noisy_than_the_model_says():
    data = panel(workers=400).assign(count=lambda frame: np.rint(20 * np.exp(0.3 * frame.x + 0.02 * frame.y)))
    options = {"formula": "count ~ x | worker", "loss": "poisson"}
    classical = polyak.fit(data, inference="classical", **options)
    assert polyak.fit(data, cluster="worker", **options).stderr < classical.stderr / 2


def test_crosses_and_narrow_categories_go_with_absorbed_ones():
    data = panel().assign(kind=lambda frame: np.where(frame.w > 1, "a", "b"))
    model = polyak.fit(data, formula="y ~ x + z + kind + year:w | worker + firm:year", inference="classical")
    cells = data.assign(cell=data.firm * 10 + data.year)
    reference = smf.ols("y ~ x + z + kind + year:w + C(worker) + C(cell)", cells).fit()
    assert_same(model, reference)
    assert model.names == ["x", "z", "year:w", "kind=b"]
    np.testing.assert_allclose(polyak.fit(data, formula=model.formula).predict(data), reference.fittedvalues, atol=1e-3)
    dotted = polyak.fit(data[["y", "x", "firm", "year"]], formula="y ~ . | firm:year")
    assert dotted.formula == "y ~ x | firm:year"


def test_effects_average_zero_are_saved_and_a_new_level_gets_the_average(tmp_path):
    data = panel()
    polyak.fit(data, formula=f"y ~ {ABSORBED}").save(tmp_path / "model")
    model, reference = polyak.load(tmp_path / "model"), smf.ols(f"y ~ {DUMMIES}", data).fit()
    firms = model.effects("firm")["effect"].to_numpy()
    np.testing.assert_allclose(firms[1:] - firms[0], reference.params.filter(like="firm"), atol=1e-3)
    assert firms[data.firm].mean() == pytest.approx(0, abs=1e-12)
    with pytest.warns(UnseenLevelWarning):
        new = model.predict(data.assign(firm=99))
    np.testing.assert_allclose(new, model.predict(data) - firms[data.firm])
    assert model.predict_one(data.iloc[3].to_dict()) == pytest.approx(reference.fittedvalues[3], abs=1e-3)
    assert "160 levels absorbed" in str(model.summary())
    assert model.summary().to_polars()["name"].to_list() == ["intercept", "x", "z"]
    assert model.wald("x").p == pytest.approx(model.terms()["p"][0])


def test_singletons_change_nothing_but_their_own_effects():
    data = panel()
    lone = panel(workers=500, periods=1, seed=1).assign(worker=lambda frame: frame.worker + 1000)
    for options in ({}, {"inference": "classical"}, {"cluster": "worker"}, {"cluster": "region"}):
        plain, model = (polyak.fit(d, formula=f"y ~ {ABSORBED}", **options) for d in (data, pd.concat([data, lone])))
        np.testing.assert_allclose([model.coef, model.stderr], [plain.coef, plain.stderr], rtol=1e-3)
    np.testing.assert_allclose(model.predict(lone), lone.y, atol=1e-3)


def test_levels_with_only_zeros_are_set_aside_and_get_a_finite_effect():
    data = panel().assign(count=lambda frame: frame["count"] * (frame.worker >= 30) * (frame.firm != 3))
    options = {"formula": f"count ~ {ABSORBED}", "loss": "poisson", "cluster": "region"}
    model, rest = polyak.fit(data, **options), polyak.fit(data[(data.worker >= 30) & (data.firm != 3)], **options)
    np.testing.assert_allclose([model.coef, model.stderr], [rest.coef, rest.stderr], rtol=1e-4)
    assert len(model.separated) == 31
    # At the mode, a normal prior of deviation 2.5 balances the events that a level was expected to have.
    expected = pd.Series(model.predict(data)).groupby(data.worker).sum()[:30]
    np.testing.assert_allclose(expected, -model.effects("worker")["effect"][:30] / 2.5**2, rtol=0.02)


@pytest.mark.parametrize(("loss", "target"), [("poisson", "count"), ("logistic", "high")])
def test_cells_that_two_categories_separate_together_are_set_aside(loss, target):
    data = panel(workers=800, periods=8).assign(high=lambda frame: 1 * (frame.y > 0.5))
    early, small = data.year < 4, data.firm < 6
    data[target] *= early == small
    unseen, rest, data = data[~early & small], data[early == small], data[early | ~small]
    options = {"loss": loss, "inference": "classical"}
    model = polyak.fit(data, formula=f"{target} ~ x + z | firm + year", **options)
    without = polyak.fit(rest, formula=f"{target} ~ x + z | firm + year", **options)
    np.testing.assert_allclose([model.coef, model.stderr], [without.coef, without.stderr], rtol=1e-3)
    np.testing.assert_allclose(model.predict(rest), without.predict(rest), rtol=1e-3)
    assert (model.absorbed, len(model.separated)) == (without.absorbed, 10)
    dummies = polyak.fit(data, formula=f"{target} ~ x + z + C(firm) + C(year)", **options)
    assert (model.margins(unseen) < dummies.margins(unseen) + 0.5).all()
    assert 1 < model.predict(data[(data.year < 4) & (data.firm >= 6)]).sum() < 10  # of 1,600 rows with no event


def test_a_separated_column_gets_a_finite_value_and_no_interval():
    data = panel().assign(
        never=lambda frame: 1.0 * (frame.w > 1.9), count=lambda frame: frame["count"] * (frame.w <= 1.9)
    )
    model = polyak.fit(data, formula="count ~ x + z + never | worker", loss="poisson")
    rest = polyak.fit(data[data.never == 0], formula="count ~ x + z | worker", loss="poisson")
    assert -10 < model.coef[2] < -3
    assert np.isnan(model.stderr).tolist() == [False, False, True]
    np.testing.assert_allclose([model.coef[:2], model.stderr[:2]], [rest.coef, rest.stderr], rtol=1e-3)
    assert model.deviance == pytest.approx(rest.deviance, rel=1e-5)


@pytest.mark.parametrize("kind", [float, bool])
def test_an_event_study_is_measured_from_its_reference(kind):
    data = panel().assign(treated=lambda frame: (frame.worker < 70).astype(kind))
    model = polyak.fit(data, formula="y ~ treated:C(year, ref=2) | worker + year", inference="classical")
    leads = {f"t{year}": 1.0 * data.treated * (data.year == year) for year in (0, 1, 3, 4)}
    reference = smf.ols(f"y ~ {' + '.join(leads)} + C(worker) + C(year)", data.assign(**leads)).fit()
    np.testing.assert_allclose([model.coef, model.stderr], [reference.params[-4:], reference.bse[-4:]], rtol=1e-4)
    assert model.terms()["df"].sum() == reference.df_model


@pytest.mark.parametrize("never", [-1000, np.nan])
def test_an_event_study_keeps_its_reference_when_the_never_treated_have_a_level_of_their_own(never):
    data = panel().assign(treated=lambda frame: 1.0 * (frame.worker < 70))
    data["since"] = (data.year - 2 - data.worker % 2).where(data.treated == 1, never)
    model = polyak.fit(data, formula="y ~ treated:C(since, ref=-1) | worker + year", inference="classical")
    leads = {f"t{k + 3}": 1.0 * (data.since == k) for k in (-3, -2, 0, 1, 2)}
    reference = smf.ols(f"y ~ {' + '.join(leads)} + C(worker) + C(year)", data.assign(**leads)).fit()
    found = np.array([model.coef, model.stderr])[:, np.isfinite(model.stderr)]
    np.testing.assert_allclose(found, [reference.params[-5:], reference.bse[-5:]], rtol=1e-4)


@pytest.mark.parametrize("absorbed", ["worker + year", "firm + worker:late"])
def test_rows_with_a_gap_in_an_absorbed_column_do_not_bias_the_slopes(absorbed):
    data = panel().assign(worker=lambda frame: frame.worker.where(frame.region > 40), late=lambda frame: frame.year > 1)
    gappy, complete = (polyak.fit(d, formula=f"y ~ x + z | {absorbed}", cluster="firm") for d in (data, data.dropna()))
    np.testing.assert_allclose([gappy.coef, gappy.stderr], [complete.coef, complete.stderr], rtol=1e-4)
    assert np.isfinite(gappy.predict(data)).all()
    assert "bias" in polyak.fit(data, formula=f"y ~ x + z | {absorbed}", missing="fill").why_no_errors


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
def test_disconnected_groups_are_counted_and_their_effects_do_not_depend_on_the_order():
    data = panel().assign(firm=lambda frame: frame.firm + 100 * (frame.worker % 3))
    model = polyak.fit(data, formula=f"y ~ {ABSORBED}", inference="classical")
    assert_same(model, smf.ols(f"y ~ {DUMMIES}", data).fit())
    assert any("3 groups" in note for note in model.notes)
    respelt = polyak.fit(data[::-1].assign(firm=lambda frame: -frame.firm), formula=f"y ~ {ABSORBED}")
    np.testing.assert_allclose(respelt.effects("firm")["effect"][::-1], model.effects("firm")["effect"], atol=1e-3)


def test_columns_that_the_effects_absorb_are_aliased():
    data = panel().assign(born=lambda frame: 1950 + frame.worker % 31, age=lambda frame: 2000 + frame.year - frame.born)
    data["twin"], data["stamp"] = data.z + data.firm, 1e9 + 1e4 * data.worker + 100 * data.w
    model = polyak.fit(data, formula="y ~ x + z + born + age + twin + stamp | worker + firm + year")
    reference = smf.ols(f"y ~ {DUMMIES} + w", data).fit()
    assert [model.names[j] for j in model.aliased] == ["born", "age", "twin"]
    assert np.isfinite(model.stderr).tolist() == [True, False, False, False, False, True]
    np.testing.assert_allclose(model.coef[[0, 1, 5]] * [1, 1, 100], reference.params[["x", "z", "w"]], rtol=1e-3)


def test_frequencies_are_copies_and_gaps_leave_the_complete_rows():
    data = panel().assign(w=lambda frame: np.rint(frame.w * 2))
    counted = polyak.fit(data, formula=f"y ~ {ABSORBED}", weights="w", weight_kind="frequency")
    copied = polyak.fit(data.loc[data.index.repeat(data.w)], formula=f"y ~ {ABSORBED}")
    np.testing.assert_allclose([counted.coef, counted.stderr], [copied.coef, copied.stderr], rtol=1e-4)
    data.loc[(data.worker < 5) | (data.region < 20), "z"] = np.nan
    gappy, complete = (polyak.fit(d, formula=f"y ~ {ABSORBED}", cluster="firm") for d in (data, data.dropna()))
    np.testing.assert_allclose([gappy.coef[:2], gappy.stderr[:2]], [complete.coef, complete.stderr], rtol=1e-4)
    assert np.isfinite(gappy.predict(data)).all()


@pytest.mark.parametrize("has_separated_cells", [False, True])
def test_a_file_that_does_not_fit_in_memory_gives_the_same_fit(tmp_path, monkeypatch, has_separated_cells):
    data = panel().assign(count=lambda frame: frame["count"] * (frame.worker >= 30))
    if has_separated_cells:
        data.loc[data.worker >= 140, "firm"] += 12
        data.loc[data.worker.between(130, 139) & (data.year == 0), ["firm", "count"]] = 12, 0
    for k, part in enumerate((data[:300], data[300:500], data[500:])):
        part.to_csv(tmp_path / f"{k}.csv", index=False)
    options = {"formula": f"count ~ {ABSORBED}", "loss": "poisson", "cluster": ["firm", "worker"]}
    expected = polyak.fit(data, **options)
    monkeypatch.setattr("polyak.io.spool.MEMORY_BUDGET", 0)
    model = polyak.fit(str(tmp_path / "*.csv"), **options)
    np.testing.assert_allclose(model.theta, expected.theta, atol=1e-3)
    np.testing.assert_allclose(model.stderr, expected.stderr, rtol=1e-4)


def test_a_few_movers_do_not_inflate_the_errors_of_a_short_panel():
    stayers = panel(workers=4000, periods=2).assign(firm=lambda frame: frame.worker % 200)
    movers = stayers.assign(firm=stayers.firm.where(stayers.index % 100 > 0, stayers.region))
    nested, mixed = (polyak.fit(data, formula="y ~ x + z | worker", cluster="firm") for data in (stayers, movers))
    np.testing.assert_allclose(mixed.stderr, nested.stderr, rtol=0.1)
    customary = polyak.fit(movers, formula="y ~ x + z | worker", cluster="firm", inference="cr1")
    np.testing.assert_allclose(customary.stderr, np.sqrt(2) * nested.stderr, rtol=0.05)


def test_absorbed_levels_get_no_test_under_clusters():
    small, large = (polyak.fit(panel(), formula=f"y ~ x | {g}", cluster="firm") for g in ("worker", "worker + year"))
    assert np.isnan((found := polyak.compare(small, large)).p) and "C(g)" in found.notes[0]


def test_a_logistic_fit_absorbs_large_groups_and_refuses_small_ones():
    data = panel(workers=1000).assign(event=lambda frame: (frame.y > 0) | (frame.firm == 0))
    model = polyak.fit(data, formula="event ~ x + z | firm + year", inference="classical")
    rest = data[data.firm > 0].astype({"event": int})
    assert_same(model, smf.logit("event ~ x + z + C(firm) + C(year)", rest).fit(disp=0), tolerance=1e-3)
    for groups in ("worker", "region"):
        with pytest.raises(InputError, match=rf"inflate.*re\({groups}\)"):
            polyak.fit(data, formula=f"event ~ x + z | {groups}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"formula": "y ~ x |"}, "nothing to absorb"),
        ({"formula": "y ~ x - 1 | firm"}, "hold an intercept"),
        ({"formula": "y ~ x | firm^year"}, "written g:h"),
        ({"formula": "y ~ x | s(z)"}, "names of categories"),
        ({"loss": "quantile"}, "cannot absorb"),
        ({"l1": 0.1}, "only a ridge"),
        ({"hash_bits": 4}, "share one effect"),
        ({"method": "sgd"}, "only the default method"),
        ({"cluster": ["firm", "year", "worker"]}, "a list of two"),
        ({"formula": "I(y > 0) ~ x | worker:year"}, "never varies"),
    ],
)
def test_what_cannot_be_absorbed_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        polyak.fit(panel(), **{"formula": "y ~ x | firm", **options})


def test_a_joint_test_over_few_clusters_is_hotellings():
    data = panel(workers=12, periods=8)
    model = polyak.fit(data, formula="y ~ C(year) | worker", cluster="worker")
    wide = data.pivot(index="worker", columns="year", values="y").to_numpy()
    exact = hotelling(wide[:, 1:] - wide[:, :1])
    found = model.wald("C(year)")
    assert (found.df, found.denominator_df) == pytest.approx(exact.df)
    assert [found.p, model.terms()["p"][0]] == pytest.approx([exact.pvalue] * 2, rel=0.03)


def test_two_way_clusters_support_no_more_restrictions_than_the_fewer_clusters_do():
    model = polyak.fit(panel(), formula="y ~ x + C(firm) | worker", cluster=["region", "year"])
    with pytest.raises(InputError, match="too few clusters"):
        model.wald("C(firm)")


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
@pytest.mark.parametrize("terms", ["x | worker + firm", "x + I(firm == 3) | worker"])
def test_the_unit_of_an_amount_does_not_move_the_predictions_of_rows_that_are_all_zero(loss, terms):
    data = panel()
    amounts = data["count"] * (data.firm != 3)
    large, small = (
        polyak.fit(data.assign(amount=amounts * unit), formula=f"amount ~ {terms}", loss=loss).predict(data) / unit
        for unit in (1e-2, 1e-6)
    )
    np.testing.assert_allclose(small, large, rtol=0.02)
    assert small[data.firm == 3].mean() < 0.01 * amounts.mean()


def test_a_level_with_no_events_gets_credit_for_its_exposure_when_that_is_the_weight_of_a_rate():
    data = panel().assign(years=lambda d: 1000 * d.w, events=lambda d: d["count"] * (d.firm != 3))
    counts = polyak.fit(data, formula="events ~ x | worker + firm", loss="poisson", exposure="years")
    rates = polyak.fit(data, formula="I(events / years) ~ x | worker + firm", loss="poisson", weights="years")
    none = data[data.firm == 3]
    assert counts.predict(none).sum() < 2
    assert rates.predict(none) @ none.years < 4


@pytest.mark.parametrize(("scale", "events"), [(1, 1), (30, 5), (1000, 1), (1000, 5)])
def test_a_column_that_rests_on_a_few_events_is_not_taken_for_a_separated_one(scale, events):
    data = panel().assign(closed=lambda d: 1.0 * (d.firm == 3), events=lambda d: scale * d["count"] * (d.firm != 3))
    data.loc[data.closed.idxmax(), "events"] = events
    model = polyak.fit(data, formula="events ~ x + closed | worker", loss="poisson")
    theirs = smf.glm("events ~ x + closed + C(worker)", data, family=sm.families.Poisson()).fit()
    assert model.coef[1] == pytest.approx(theirs.params["closed"], abs=0.1)
    assert np.isfinite(model.stderr).all()


@pytest.mark.parametrize("terms", ["| worker + year", "+ C(year) | worker", "+ C(worker) + C(year)"])
def test_a_treatment_of_one_cluster_has_no_interval_however_the_years_enter(terms):
    data = panel(workers=80)
    data["one"], data["two"] = (1.0 * data.worker.isin(own) * (data.year > 2) for own in ([7], [8, 9]))
    model = polyak.fit(data, formula=f"y ~ one + two + x {terms}", cluster="worker")
    assert np.isnan(model.stderr[:3]).tolist() == [True, False, False]


@pytest.mark.parametrize(("target", "loss"), [("y", "squared"), ("count", "poisson"), ("exp(y / 4)", "gamma")])
def test_a_rate_that_differs_in_one_cluster_has_no_interval(target, loss):
    data = panel(workers=80)
    data["one"], data["two"] = (5 + data.year // 2 + data.worker.isin(own) * (data.year > 2) for own in ([7], [8, 9]))
    model = polyak.fit(data, formula=f"{target} ~ one + two + x | worker + year", loss=loss, cluster="worker")
    assert np.isnan(model.stderr).tolist() == [True, False, False]


def test_each_clusters_own_trend_has_no_interval_in_calendar_years():
    rng = np.random.default_rng(0)
    state, year = np.indices((12, 20)).reshape(2, -1)
    data = pd.DataFrame({"state": state, "year": 1980 + year, "x": rng.normal(size=240), "y": rng.normal(size=240)})
    model = polyak.fit(data, formula="y ~ x + C(state):year + C(state):I(year**2) | state + year", cluster="state")
    assert np.flatnonzero(np.isfinite(model.stderr)).tolist() == [0]


def test_a_curve_through_a_few_clusters_is_no_more_significant_beside_absorbed_effects():
    rng, year, state = np.random.default_rng(0), np.tile(np.arange(16), 40), np.repeat(np.arange(40), 16)
    alarms = 0
    for _ in range(12):
        series, shocks = rng.normal(size=(2, 16))
        rows = {"year": year, "state": state, "u": series[year], "y": 2 * shocks[year] + rng.normal(size=640)}
        alarms += polyak.fit(rows, formula="y ~ s(u) | state", cluster="year").shrinkage["s(u)"]["p"] < 0.05
    assert alarms <= 1


def test_gamma_intervals_allow_for_the_bias_of_small_groups():
    rng, policy = np.random.default_rng(0), np.arange(12_000) // 3
    x = rng.normal(size=len(policy))
    means = np.exp(rng.normal(0, 0.7, 4000)[policy] + 0.5 * x)
    table = {"policy": policy, "x": x, "y": rng.gamma(2 * means) + 1e-9}  # whose variance is as the mean
    model = polyak.fit(table, formula="y ~ x | policy", loss="gamma", cluster="policy")
    assert 0.3 < model.intervals()[0, 0] < 0.5 < 0.56 < model.coef[0] and 'loss="poisson"' in model.notes[-1]
    assert model.wald("x").stderr == pytest.approx(model.stderr)
    named = polyak.fit(table, formula="y ~ x | policy", loss="gamma", cluster="policy", inference="cr1")
    assert named.stderr < model.stderr / 3
