"""s(), re() and smooth=True."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy.interpolate import BSpline
from scipy.optimize import minimize_scalar
from support.examples import EVERY_LOSS, name_of, target

import polyak
from polyak.estimators import Regressor
from polyak.features.smooth import splines
from polyak.features.smooth.quantiles import Histogram
from polyak.inference.priors import p_value
from polyak.objective.evidence import Evidence
from polyak.objective.penalty import QuadraticBlock

FORMULA = "y ~ s(x) + w + re(g) + s(z, g)"


def table(n=1500, seed=0, noise=0.5):
    rng = np.random.default_rng(seed)
    columns = {"x": rng.uniform(0, 6, n), "z": rng.lognormal(size=n), "g": rng.choice(list("abcde"), n)}
    rows = pd.DataFrame(columns).assign(w=lambda rows: rows.x / 3 + rng.normal(size=n))
    truth = np.sin(rows.x) + 0.5 * rows.w + (rows.g == "b")
    return rows.assign(y=truth + noise * rng.normal(size=n)), truth


@pytest.mark.parametrize("degree", [1, 2])
def test_the_splines_are_scipys_and_stay_level_beyond_the_knots(degree):
    knots, x = [0.0, 0.1, 0.15, 2.0, 50.0], np.r_[np.random.default_rng(0).lognormal(0, 2, 200), -5, 0, 2, 50, np.nan]
    first, values = splines.basis("x", knots, degree).values({"x": x})
    ours = np.zeros((len(x), len(knots) + degree - 1))
    np.put_along_axis(ours, first[:, None] + np.arange(degree + 1), values.T, axis=1)
    theirs = BSpline.design_matrix(np.clip(x[:-1], 0, 50), np.pad(knots, degree, "edge"), degree).toarray()
    np.testing.assert_allclose(ours, np.vstack([theirs, np.zeros(len(ours.T))]), atol=1e-14)


@pytest.mark.parametrize("change", [np.exp, lambda x: x**3, lambda x: 1.7e9 + x], ids=["skewed", "signed", "far"])
def test_quantiles_are_close_and_ignore_the_order_of_the_rows(change):
    values = change(3 * np.random.default_rng(0).normal(size=60_000))
    whole, merged = Histogram(), Histogram()
    whole.add(np.r_[values, np.nan], np.empty(0))
    for part in np.array_split(np.sort(values)[::-1], 7):
        (own := Histogram()).add(part, np.ones(len(part)))
        merged.merge(own)
    np.testing.assert_array_equal(whole.quantiles(11), merged.quantiles(11))
    assert len(whole.values) <= 8192
    np.testing.assert_allclose(np.mean(values[:, None] < whole.quantiles(11), axis=0), np.linspace(0, 1, 11), atol=2e-3)


def test_a_shrunk_category_is_statsmodels_mixed_model():
    rng = np.random.default_rng(0)
    g = rng.zipf(1.3, 3000) % 60
    rows = pd.DataFrame({"g": g, "x": rng.normal(size=3000)})
    rows["y"] = rows.x + 0.6 * rng.normal(size=60)[g] + rng.normal(size=3000)
    model, peer = polyak.fit(rows, formula="y ~ x + re(C(g))"), smf.mixedlm("y ~ x", rows, groups="g").fit()
    assert model.shrinkage["re(C(g))"]["sd"] == pytest.approx(peer.cov_re.iloc[0, 0] ** 0.5, rel=0.04)
    np.testing.assert_allclose(model.predict(rows), peer.fittedvalues, atol=0.02)
    assert (model.stderr[0], model.intercept_stderr) == pytest.approx(
        peer.bse_fe[["x", "Intercept"]].tolist(), rel=0.06
    )


def test_the_smoothness_maximises_the_marginal_likelihood_of_the_gaussian_process():
    rows = table(250)[0]
    model = polyak.fit(rows, formula="y ~ s(x)")
    (prior,), (term,) = model.encoding.priors, model.encoding.terms
    knots = np.pad(term.axes[0].knots, 2, "edge")
    basis, y = BSpline.design_matrix(rows.x, knots, 2).toarray(), rows.y - rows.y.mean()
    basis -= basis.mean(axis=0)
    sizes, axes = np.linalg.eigh(basis @ np.linalg.pinv(prior.precision, hermitian=True) @ basis.T)

    def deviance(log_ratio):
        variances = 1 + np.exp(log_ratio) * sizes
        return (len(y) - 1) * np.log(np.sum((axes.T @ y) ** 2 / variances)) + np.log(variances).sum()

    ratio = np.exp(minimize_scalar(deviance, bounds=(-15, 5)).x)
    shares = ratio * sizes / (1 + ratio * sizes)
    assert model.shrinkage["s(x)"]["df"] == pytest.approx(shares.sum(), rel=0.03)
    np.testing.assert_allclose(model.predict(rows), rows.y.mean() + axes @ (shares * (axes.T @ y)), atol=0.01)


def test_bands_and_slopes_cover_and_noise_is_seldom_significant():
    bands, slopes, alarms = [], [], []
    for seed in range(120):
        rows, truth = table(400, seed)
        model = polyak.fit(rows, formula="y ~ s(x) + w + g + s(z)")
        low, high = model.predict_interval(rows).T
        bands.append(np.mean((low <= truth) & (truth <= high)))
        slopes.append(abs(model.coef[0] - 0.5) / model.stderr[0])
        alarms.append(model.shrinkage["s(z)"]["p"])
        assert model.shrinkage["s(x)"]["p"] < 1e-9
    assert 0.93 < np.mean(bands) < 0.985
    assert np.sqrt(np.mean(np.square(slopes))) == pytest.approx(1, abs=0.15)
    assert np.mean(np.less(alarms, 0.05)) < 0.1 and 0.35 < np.median(alarms) < 0.65


@pytest.mark.parametrize("loss", EVERY_LOSS, ids=name_of)
def test_every_loss_finds_a_curve(loss):
    x = np.random.default_rng(0).uniform(0, 6, 4000)
    rows = pd.DataFrame({"x": x, "hidden": np.sin(2 * x), "y": target(loss, np.sin(2 * x)[:, None])})
    curved, straight, known = (
        polyak.fit(rows[:2000], formula=f"y ~ {term}", loss=loss).score(rows[2000:])["loss"]
        for term in ("s(x)", "x", "hidden")
    )
    assert curved - known < 0.15 * (straight - known)


def test_a_straight_line_stays_straight_and_outlying_rows_get_tame_predictions():
    rng = np.random.default_rng(0)
    x = rng.lognormal(0, 1.5, 2000)
    model = polyak.fit({"x": x, "y": 3 * x + rng.normal(size=2000)}, formula="y ~ s(x)")
    np.testing.assert_allclose(model.predict({"x": [0.01, 1, 50]}), [0.03, 3, 150], atol=0.7)
    with pytest.warns(Warning, match="far outside"):
        assert model.predict({"x": [1e9]}) == pytest.approx(model.predict({"x": [x.max()]}))


def test_a_curve_for_each_level_has_its_own_height():
    rows = table(3000)[0].assign(h=lambda rows: np.where(rows.g < "c", "u", "v"))
    truth = np.where(rows.h == "u", np.sin(rows.x), 2 + rows.x / 3)
    model = polyak.fit(rows.assign(y=truth + 0.3 * rows.w - 0.1 * rows.x), formula="y ~ s(x, by=h)")
    assert model.formula == "y ~ h + s(x, by=h)"
    assert np.std(model.predict(rows) - truth) < 0.05


def test_the_model_is_the_same_by_every_route(tmp_path):
    rows = table()[0]
    model, shuffled = polyak.fit(rows, formula=FORMULA), rows.sample(frac=1, random_state=0)
    expected = model.predict_interval(rows)
    for k, part in enumerate((shuffled[:400], shuffled[400:])):
        part.to_csv(tmp_path / f"{k}.csv", index=False)
    model.save(tmp_path / "model")
    for other in (polyak.load(tmp_path / "model"), polyak.fit(tmp_path / "*.csv", formula=model.formula)):
        np.testing.assert_allclose(other.predict_interval(rows), expected, atol=1e-6)
        assert other.shrinkage["s(x)"]["df"] == pytest.approx(model.shrinkage["s(x)"]["df"])
    np.testing.assert_allclose(model.predict(rows[7:8]), model.predict(rows)[7:8])
    changed = rows.assign(x=1e6 + 1000 * rows.x, y=rows.y * 1e4, g=rows.g.map(dict(zip("abcde", "qzkam", strict=True))))
    np.testing.assert_allclose(
        polyak.fit(changed, formula=FORMULA).predict_interval(changed) / 1e4, expected, atol=0.01
    )


def test_frequencies_equal_copies():
    rows = table(500)[0].assign(k=np.arange(500) % 3 + 1)
    counted = polyak.fit(rows, formula="y ~ s(x) + re(g)", weights="k", weight_kind="frequency")
    copied = polyak.fit(rows.loc[rows.index.repeat(rows.k)], formula="y ~ s(x) + re(g)")
    np.testing.assert_allclose(counted.predict_interval(rows), copied.predict_interval(rows), atol=1e-3)


def test_rows_with_gaps_are_predicted_and_do_not_bias_the_slope():
    rows, truth = table(4000)
    rows.loc[rows.w > 2, "x"] = np.nan
    model = polyak.fit(rows, formula="y ~ s(x) + w + g")
    assert abs(model.coef[0] - 0.5) < 3 * model.stderr[0] < 0.05
    assert np.std((model.predict(rows) - truth)[rows.x.isna()]) < 0.8


def test_smooth_chooses_curves_calendar_terms_and_the_pair_that_matters():
    rows, truth = table(4000)
    rng = np.random.default_rng(1)
    rows["t"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(rng.integers(60, size=4000), "D")
    rows["flag"] = rng.integers(2, size=4000)
    extra = (rows.t.dt.day_of_week == 5) + np.where(rows.g == "c", np.cos(rows.x), 0)
    rows["y"] += extra
    model = polyak.fit(rows, target="y", smooth=True)
    terms = set(model.formula.removeprefix("y ~ ").split(" + "))
    assert terms - {"s(x, g)", "s(g, x)"} == {"flag", "s(x)", "s(z)", "s(w)", "s(t)", "re(g)", "re(weekday(t))"} < terms
    assert np.std(model.predict(rows) - truth - extra) < 0.09
    np.testing.assert_allclose(polyak.fit(rows, formula=model.formula).predict(rows), model.predict(rows), atol=1e-9)


def test_smooth_takes_a_matrix_through_an_estimator():
    X = np.random.default_rng(0).uniform(-2, 2, (2000, 3))
    y = X[:, 0] ** 2 + X[:, 1] * X[:, 2]
    assert Regressor(smooth=True).fit(X[:1500], y[:1500]).score(X[1500:], y[1500:]) > 0.99


def test_many_terms_that_stand_in_for_each_other_settle():
    rng = np.random.default_rng(0)
    size = rng.lognormal(size=600)
    rows = pd.DataFrame({f"x{j}": (size * rng.lognormal(0, 0.05, 600) * 4).round() for j in range(12)})
    rows["y"] = 1e5 * (np.log(size) + 0.1 * rng.normal(size=600))
    model = polyak.fit(rows[:500], target="y", smooth=True)
    assert model.converged and model.passes < 20
    assert np.std(model.predict(rows[500:]) - rows.y[500:]) < 0.2 * rows.y.std()


@pytest.mark.parametrize("formula", ["y ~ x + re(g)", "y ~ x + s(x, g)"])
def test_missing_reaches_a_category_that_only_a_prior_uses(formula):
    rows = table()[0]
    rows.loc[:99, "g"] = None
    with pytest.raises(polyak.InputError, match="gaps in g"):
        polyak.fit(rows, formula=formula, missing="error")
    dropped, complete = polyak.fit(rows, formula=formula, missing="drop"), polyak.fit(rows[100:], formula=formula)
    assert dropped.rows == 1400
    np.testing.assert_allclose(dropped.predict(rows[100:]), complete.predict(rows[100:]), atol=0.05)


def test_smooth_takes_clusters():
    rows = table()[0].assign(site=np.arange(1500) // 15)
    model = polyak.fit(rows, target="y", smooth=True, cluster="site")
    assert "site" not in model.formula
    assert model.shrinkage["s(x)"]["p"] < 1e-6


def test_a_curve_that_separates_the_classes_stays_moderate():
    rows = table()[0]
    model = polyak.fit(rows.assign(y=(rows.x > 2) & (rows.x < 4)), formula="y ~ s(x)")
    chances = model.predict(pd.DataFrame({"x": [1.0, 3.0, 5.0]}))
    assert model.converged
    np.testing.assert_allclose(chances, [0, 1, 0], atol=0.01)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": "y", "smooth": True, "intercept": False}, "leave the level to the intercept"),
        ({"formula": "y ~ s(g)"}, r"re\(g\)"),
        ({"formula": "y ~ x + re(x)"}, r"re\(C\(x\)\)"),
        ({"formula": "y ~ s(x, by=w)"}, "must be a category"),
        ({"formula": "y ~ s(x):g"}, "cannot be crossed"),
        ({"formula": "y ~ s(I(0 * x))"}, "varies"),
        ({"formula": "y ~ s(x)", "l1": 0.1}, "their own penalty"),
        ({"formula": "y ~ s(x, z, k=70)"}, r"largest term is s\(x, z, k=70\)"),
        ({"formula": "y ~ x", "smooth": True}, "writes the formula"),
        ({"target": "y", "smooth": True, "passes": 1}, "default method"),
    ],
)
def test_what_cannot_be_smoothed_is_refused_by_name(options, message):
    with pytest.raises(polyak.InputError, match=message):
        polyak.fit(table(200)[0], **options)


@pytest.mark.filterwarnings("ignore::polyak.UnseenLevelWarning")
@pytest.mark.parametrize("terms", ["re(g)", "s(x, g)", "s(x, by=g)", "x:g"])
def test_a_level_that_the_fit_never_saw_gets_no_interval_from_any_term(terms):
    model = polyak.fit(table(400)[0], formula=f"y ~ w + {terms}")
    new = {"x": [0, 2.5, 0, 2.5], "w": [0, 1, 0, 1], "g": ["b", "b", "new", "new"]}
    term, unseen = model.terms()["term"][-1], [False, False, True, True]
    assert np.isnan(model.predict_interval(new)[:, 0]).tolist() == unseen
    assert model.effects(term, at=new)["lower"].is_nan().to_list() == unseen
    assert model.effects(term, relative_to={"x": 1, "g": "new"})["upper"].is_nan().all()


def test_levels_are_tested_both_within_the_clusters_and_across_them():
    rows = table(600)[0].assign(site=np.arange(600) % 20)
    rows["y"] += rows.site % 3
    shrinkage = polyak.fit(rows, formula="y ~ s(x) + re(g) + re(C(site))", cluster="site").shrinkage
    assert shrinkage["re(C(site))"]["p"] < 1e-6
    assert shrinkage["re(g)"]["p"] < 1e-3


def test_the_classical_test_of_noise_agrees_with_the_robust_one_where_the_model_holds():
    rows, truth = table(2000)
    rows["y"] = np.random.default_rng(1).poisson(np.exp(truth / 2))
    rows["h"] = np.arange(2000) % 7
    options = {"formula": "y ~ s(x) + w + g + s(z) + re(C(h))", "loss": "poisson"}
    classical, robust = (polyak.fit(rows, inference=kind, **options).shrinkage for kind in ("classical", "robust"))
    for term in ("s(z)", "re(C(h))"):
        assert classical[term]["p"] == pytest.approx(robust[term]["p"], abs=0.06)


def test_the_band_of_a_faint_curve_does_not_collapse_with_its_estimate():
    covered, at = [], np.linspace(0.2, 5.8, 15)
    for seed in range(25):
        rng = np.random.default_rng(seed)
        x = rng.uniform(0, 6, 600)
        band = polyak.fit({"x": x, "y": np.sin(x) + 3 * rng.normal(size=600)}, formula="y ~ s(x)").effects(
            "x", at={"x": at}
        )
        truth = np.sin(at) - np.sin(x).mean()
        covered.append((band["lower"].to_numpy() <= truth) & (truth <= band["upper"].to_numpy()))
    assert np.mean(covered) > 0.8  # against under 0.6 if the chosen smoothness is taken for known


@pytest.mark.parametrize(
    ("written", "fitted"),
    [
        (". + s(x) + re(g)", "w + s(x) + re(g)"),
        (". + s(x, by=g) + re(C(w))", "g + s(x, by=g) + re(C(w))"),
        (". + x + s(x) + s(x, w)", "x + w + g + s(x) + s(x, w)"),
    ],
)
def test_the_dot_does_not_bring_a_column_that_would_undo_its_shrinking(written, fitted):
    rows = table(300)[0].drop(columns="z").round({"w": 0})
    assert polyak.fit(rows, formula=f"y ~ {written}").formula == f"y ~ {fitted}"


def test_a_lone_outlier_does_not_open_a_prior_to_wild_predictions():
    rng = np.random.default_rng(0)
    area, pool, roof = rng.normal(size=2500), np.zeros(2500), np.full(2500, "tile", object)
    pool[:6], roof[:3], roof[10:40] = [1, 5, 5.01, 5.02, 8, 9], ["slate", "glass", "reed"], "tin"
    price = 3 * np.tanh(area) + rng.normal(size=2500) - 40 * np.isin(np.arange(2500), [0, 2])
    model = polyak.fit({"area": area, "pool": pool, "roof": roof.tolist()}, price, smooth=True)
    assert "roof" in model.notes[-1] and "s(pool)" not in model.formula
    new = {"area": [0.0] * 3, "pool": [0.0, 0.0, 3.0], "roof": ["slate", "reed", "tile"]}
    assert np.abs(model.predict(new)).max() < 5


def test_a_rare_level_that_several_rows_agree_on_is_kept():
    rng = np.random.default_rng(0)
    area, roof = rng.normal(size=2500), ["slate"] + ["gold"] * 6 + ["tile"] * 2493
    model = polyak.fit(
        {"area": area, "roof": roof}, rng.normal(size=2500) + 20 * (np.array(roof) == "gold"), smooth=True
    )
    assert model.predict({"area": [0.0], "roof": ["gold"]}) == pytest.approx([20], abs=1.5)


def test_a_curve_through_every_row_gets_no_test():
    table = pd.DataFrame({"x": [0.1, 0.3, 0.5, 0.6, 0.7, 0.9], "y": [0.086, 0.269, 0.446, 0.538, 0.626, 0.782]})
    model = polyak.fit(table, formula="y ~ s(x)", inference="classical")  # R's Formaldehyde
    assert model.shrinkage["s(x)"]["df"] > 4.9
    assert np.isnan(model.shrinkage["s(x)"]["p"]) and "too few" in model.why_no_errors


@pytest.mark.parametrize("loss", ["squared", "poisson", "gamma"])
def test_a_flat_curve_has_a_band_little_wider_than_a_line(loss):
    ratios, grid = [], {"t": np.linspace(0.1, 9.9, 9)}
    for seed in range(15):
        rng = np.random.default_rng(seed)
        table = {"t": rng.uniform(0, 10, 2000), "y": rng.poisson(2, 2000) + 1.0}
        line, curve = (polyak.fit(table, formula=f"y ~ {term}", loss=loss) for term in ("t", "s(t)"))
        ratios.append(np.diff(curve.predict_interval(grid)).mean() / np.diff(line.predict_interval(grid)).mean())
    assert min(ratios) > 0.9 and np.quantile(ratios, 0.75) < 1.5


def test_a_plain_curve_that_turns_many_times_is_significant():
    for seed in range(5):
        rng = np.random.default_rng(seed)
        years = rng.uniform(0, 6, 2000)
        table = {"years": years, "y": 0.4 * np.cos(2 * np.pi * years) + rng.normal(size=2000)}
        assert polyak.fit(table, formula="y ~ s(years)").shrinkage["s(years)"]["p"] < 1e-6


def test_rounding_in_the_axes_that_a_prior_has_flattened_is_no_evidence():
    information = np.array([1e-3, 1.4e-7, 9.6e-8, 1.5e-8, 0, 0])  # of a curve over six values that was shrunk to zero
    scores = np.sqrt([4.2e-4, 1.7e-7, 6.3e-8, 1.2e-9, 2.2e-9, 1e-11])
    evidence = Evidence(np.eye(6), information, 1 - information, scores)
    block = QuadraticBlock(slice(1, 7), np.diag(np.arange(1.0, 7)), 1.0, np.zeros((0, 6)), noise=1.0)
    assert p_value(block, evidence, np.eye(6), 600, []) > 0.2


def test_a_column_that_mimics_a_curve_is_seldom_credited_with_it():
    alarms, widths = 0, []
    for seed in range(30):
        rng = np.random.default_rng(seed)
        (noise, weather, other), day = rng.normal(size=(3, 400)), rng.uniform(size=400)
        season = np.sin(6 * day)
        table = pd.DataFrame({"y": season + noise, "day": day, "heat": season + 0.2 * weather, "other": other})
        model = polyak.fit(table, formula="y ~ heat + other + s(day)")
        alarms += model.wald("heat").p < 0.05
        widths.append(model.stderr[model.names.index("other")] * 400**0.5)
    assert alarms <= 6
    assert np.mean(widths) == pytest.approx(1, abs=0.05)


def test_compare_takes_the_own_tests_of_what_is_added_beside_a_curve():
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.uniform(size=400), "g": rng.integers(20, size=400)})
    table["step"] = 1.0 * (table.x > 0.5)
    table["y"] = 2 * table.step + rng.normal(size=400)
    curve, step, levels = (polyak.fit(table, formula=f"y ~ s(x){more}") for more in ("", " + step", " + re(g)"))
    assert polyak.compare(curve, step).p == pytest.approx(step.wald("step").p) and step.wald("step").p < 1e-3
    assert polyak.compare(curve, levels).p == levels.shrinkage["re(g)"]["p"]


def test_one_level_that_bends_is_not_flattened_by_the_others():
    peaks = []
    for seed in range(1, 5):
        rng = np.random.default_rng(seed)
        table = pd.DataFrame({"x": rng.uniform(size=2400), "g": np.tile(list("abcdefgh"), 300)})
        table["y"] = 1.2 * np.sin(2 * np.pi * table.x) * (table.g == "a") + rng.normal(size=2400)
        peaks.append(polyak.fit(table, formula="y ~ s(x, by=g)").predict_one({"x": 0.25, "g": "a"}))
    assert np.mean(peaks) == pytest.approx(1.2, abs=0.3)


@pytest.mark.parametrize("loss", ["squared", "poisson", "gamma", "huber"])
def test_a_plain_wave_on_few_rows_is_not_taken_for_noise(loss):
    rng, x = np.random.default_rng(0), np.linspace(0, 19, 32)
    truth = np.exp(4 + np.sin(x)) if loss in ("poisson", "gamma") else 3 + np.sin(x)
    y = rng.poisson(truth) if loss == "poisson" else truth * rng.gamma(400, 1 / 400, 32)
    model = polyak.fit({"x": x, "y": y}, formula="y ~ s(x)", loss=loss)
    np.testing.assert_allclose(model.predict({"x": x}), truth, rtol=0.35)
    assert np.corrcoef(model.predict({"x": x}), truth)[0, 1] > 0.95


@pytest.mark.parametrize("by_class", [False, True])
def test_thinned_negatives_that_are_weighted_up_keep_their_effects(by_class):
    rng, size = np.random.default_rng(0), 200_000
    x, g, effects = rng.uniform(0, 12, size), rng.integers(200, size=size), 0.8 * rng.normal(size=200)
    rows = pd.DataFrame({"x": x, "g": g.astype(str), "y": rng.logistic(size=size) < np.sin(x) + effects[g] - 5.5})
    kept = rows[rows.y | (rng.random(size) < 0.02)]
    weights = {"class_weight": {False: 50, True: 1}} if by_class else {"weights": np.where(kept.y, 1, 50.0)}
    model = polyak.fit(kept, formula="y ~ s(x) + re(g)", **weights)
    assert model.shrinkage["re(g)"]["sd"] == pytest.approx(0.8, abs=0.2)
    grid = pd.DataFrame({"x": np.linspace(0.5, 11.5, 50), "g": "0"})
    assert (model.margins(grid).ravel() - np.sin(grid.x)).std() < 0.2


@pytest.mark.parametrize("pair", ["s(x, z)", "s(z, by=g)", "s(z, g)"])
def test_a_pair_leaves_the_main_effects_to_their_own_terms(pair):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(10):
        x, z = rng.uniform(size=(2, 400))
        y = np.sin(6 * x) + 8 * (z - 0.5) ** 2 + rng.normal(size=400)
        rows = {"x": x, "z": z, "g": rng.choice(list("abc"), 400), "y": y}
        model = polyak.fit(rows, formula=f"y ~ g + s(x) + s(z) + {pair}")
        contrast = model.effects("s(z)", at={"z": [0.05]}, relative_to={"z": 0.5})["effect"][0]
        assert contrast == pytest.approx(8 * 0.45**2, abs=0.7)
        alarms += model.shrinkage[pair]["p"] < 0.05
    assert alarms <= 2
    rows["y"] = y + 6 * (z - 0.5) * ((x - 0.5) * 2 if pair == "s(x, z)" else rows["g"] == "a")
    assert polyak.fit(rows, formula=f"y ~ g + s(x) + s(z) + {pair}").shrinkage[pair]["p"] < 1e-4


def test_a_lone_surface_leaves_its_height_to_the_intercept():
    rng = np.random.default_rng(0)
    x, z = rng.uniform(size=(2, 1000))
    y = 10 + 4 * x * z + rng.normal(size=1000)
    model = polyak.fit({"x": x, "z": z, "y": y}, formula="y ~ s(x, z)")
    assert model.intercept == pytest.approx(y.mean(), abs=0.05)
    effects = model.effects("s(x, z)")
    assert np.median(effects["upper"] - effects["lower"]) < 0.7


@pytest.mark.parametrize("missing", ["auto", "drop"])
def test_a_curve_is_laid_out_for_the_rows_that_give_the_coefficients(missing):
    rng, day = np.random.default_rng(0), np.arange(3650.0)
    season, g = np.sin(2 * np.pi * day / 365), rng.choice(["a", "b"], 3650)
    x = np.where(day < 1825, np.nan, season + rng.normal(size=3650))
    y = 2 * season + (g == "b") * day / 1000 + rng.normal(size=3650)
    rows = pd.DataFrame({"day": day, "x": x, "g": g, "y": y})
    gappy, clean = (polyak.fit(own, formula="y ~ x + s(day, by=g)", missing=missing) for own in (rows, rows.dropna()))
    np.testing.assert_allclose(gappy.coef[:2], clean.coef[:2], atol=0.02)
    np.testing.assert_allclose(gappy.stderr[:2], clean.stderr[:2], rtol=0.1)


def test_a_gap_on_one_side_of_a_surface_keeps_the_other():
    rng = np.random.default_rng(0)
    x, z = rng.uniform(size=(2, 1500))
    rows = pd.DataFrame(
        {"x": x, "z": np.where(rng.random(1500) < 0.2, np.nan, z), "y": 5 * x + z + rng.normal(size=1500)}
    )
    model, gappy = polyak.fit(rows, formula="y ~ s(x, z)"), rows[rows.z.isna()]
    assert np.abs(model.predict(gappy) - 5 * gappy.x - 0.5).mean() < 0.2
    assert model.predict_one({"x": 0.9}) == pytest.approx(model.predict({"x": [0.9], "z": [np.nan]})[0])
