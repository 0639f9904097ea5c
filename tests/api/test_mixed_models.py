"""What a user of lme4 would conclude from re(g): degrees of freedom, classical error bars and comparisons."""

import numpy as np
import polars as pl
import pytest
from scipy import stats

import polyak


def _sites(count, rows, arms=2):
    rng, site = np.random.default_rng(0), np.arange(count * rows) // rows
    effects, within = rng.normal(size=count)[site], rng.normal(size=len(site))
    y = effects + rng.normal(size=len(site))
    counts = rng.poisson(np.exp(2 + effects / 2) * rng.gamma(2, 1 / 2, len(site)))
    return pl.DataFrame({"site": site, "arm": site % arms, "within": within, "y": y, "counts": counts})


@pytest.mark.parametrize("inference", ["robust", "classical"])
def test_a_treatment_of_whole_sites_is_tested_as_their_means_are(inference):
    table = _sites(9, 40, arms=3)
    model = polyak.fit(table, formula="y ~ C(arm) + within + re(site)", inference=inference)
    means = table.group_by("site").mean()
    exact = polyak.fit(means, formula="y ~ C(arm)", inference="classical")
    df = dict(model.summary().to_polars().select("name", "df").rows())
    assert df["arm=1"] == pytest.approx(6, rel=0.05)
    assert df["within"] > 50
    contrast = model.wald({"arm=1": 1, "arm=2": -1})
    assert contrast.denominator_df == pytest.approx(6, rel=0.15)
    assert contrast.p == pytest.approx(exact.wald({"arm=1": 1, "arm=2": -1}).p, abs=0.03)


@pytest.mark.parametrize("count", [30, 400])
def test_classical_error_bars_of_overdispersed_counts_keep_the_spread_of_the_sites(count):
    table = _sites(count, 10)
    model = polyak.fit(table, formula="counts ~ arm + re(site)", loss="poisson", inference="classical")
    means = table.group_by("site").mean()
    exact = polyak.fit(means, formula="log(counts) ~ arm", inference="classical")
    assert model.stderr[0] == pytest.approx(exact.stderr[0], rel=0.1)


@pytest.mark.parametrize("count", [30, 400])
def test_a_comparison_finds_a_column_that_the_sites_could_stand_in_for(count):
    table = _sites(count, 30).with_columns(y=pl.col("y") + 2 * pl.col("arm"))
    small, large = (polyak.fit(table, formula=f"y ~ {more} re(site)") for more in ("", "arm +"))
    for found in polyak.compare(small, large), polyak.compare(large, small):
        assert found.test == "Wald"
        assert found.p == pytest.approx(large.wald("arm").p)
        assert found.p < 1e-3


def test_an_added_shrunk_term_is_compared_by_its_own_test():
    table = _sites(40, 30, arms=8).with_columns(y=pl.col("y") + pl.col("arm"))
    small, large = (polyak.fit(table, formula=f"y ~ {more} re(site)") for more in ("", "re(arm) +"))
    found = polyak.compare(small, large)
    assert found.p == large.shrinkage["re(arm)"]["p"] < 1e-3
    assert "shrunk term on" in str(found)


@pytest.mark.parametrize("count", [12, 100])
def test_sites_that_are_also_the_clusters_leave_every_column_its_interval(count):
    table = _sites(count, 10)
    model = polyak.fit(table, formula="y ~ arm + within + re(site)", cluster="site")
    exact = polyak.fit(table.group_by("site").mean(), formula="y ~ arm", inference="classical")
    assert np.isfinite(model.intervals()[:2]).all()
    assert model.stderr[0] == pytest.approx(exact.stderr[0], rel=0.1)


def test_classical_weights_are_precisions_as_in_reml():
    rng, table = np.random.default_rng(1), _sites(60, 5)
    site, weights = table["site"].to_numpy(), rng.lognormal(0, 2, len(table))
    y = rng.normal(0, 0.5, 60)[site] + rng.normal(size=len(site)) / np.sqrt(weights)
    X, same = np.c_[np.ones(len(site)), site % 2], site[:, None] == site

    def reml(ratio):
        inverse = np.linalg.inv(ratio * same + np.diag(1 / weights))
        information = X.T @ inverse @ X
        residuals = y - X @ np.linalg.solve(information, X.T @ inverse @ y)
        noise = residuals @ inverse @ residuals / (len(y) - 2)
        cost = (len(y) - 2) * np.log(noise) + np.linalg.slogdet(information)[1] - np.linalg.slogdet(inverse)[1]
        return cost, np.sqrt(noise * ratio), np.sqrt(noise * np.linalg.inv(information)[1, 1])

    _, sd, stderr = min(map(reml, np.geomspace(0.05, 2, 60)))
    model = polyak.fit(table.with_columns(y=y), formula="y ~ arm + re(site)", weights=weights, inference="classical")
    assert (model.shrinkage["re(site)"]["sd"], model.stderr[0]) == pytest.approx((sd, stderr), rel=0.04)


@pytest.mark.parametrize(("target", "loss"), [("y", "squared"), ("counts", "poisson")])
def test_many_rows_to_a_site_do_not_cap_the_deviation(target, loss):
    table = _sites(10, 10_000)
    model = polyak.fit(table, formula=f"{target} ~ arm + re(site)", loss=loss)
    left = "log(counts)" if loss == "poisson" else "y"
    exact = polyak.fit(table.group_by("site").mean(), formula=f"{left} ~ arm", inference="classical")
    assert model.shrinkage["re(site)"]["sd"] == pytest.approx(np.sqrt(exact.deviance / 8), rel=0.04)
    assert model.stderr[0] == pytest.approx(exact.stderr[0], rel=0.04)


def test_nested_terms_of_well_known_levels_share_the_variance_as_their_means_do():
    rng, room = np.random.default_rng(0), np.arange(9000) // 10
    y = 1.3 * rng.normal(size=300)[room // 3] + rng.normal(size=900)[room] + 0.2 * rng.normal(size=9000)
    model = polyak.fit(pl.DataFrame({"y": y, "room": room, "site": room // 3}), formula="y ~ re(site) + re(room)")
    means = y.reshape(300, 3, 10).mean(axis=2)
    within = means.var(axis=1, ddof=1).mean()
    expected = np.sqrt([means.mean(axis=1).var(ddof=1) - within / 3, within])
    assert [term["sd"] for term in model.shrinkage.values()] == pytest.approx(expected, rel=0.04)


@pytest.mark.parametrize("nested", [False, True])
def test_beside_two_terms_only_a_column_that_is_related_to_the_effects_is_called_biased(nested):
    for seed in range(4):
        rng, size = np.random.default_rng(seed), 2000
        room = rng.integers(600, size=size)
        school = room // 3 if nested else rng.integers(200, size=size)
        (effects, seats), (quality, funds) = rng.normal(size=(2, 600))[:, room], rng.normal(size=(2, 200))[:, school]
        y, hours = (effects + quality) / 2 + rng.normal(size=size), effects + rng.normal(size=size)
        table = pl.DataFrame({"y": y, "hours": hours, "seats": seats, "funds": funds, "room": room, "school": school})
        assert not polyak.fit(table, formula="y ~ seats + funds + re(room) + re(school)").notes
    assert "related to hours" in polyak.fit(table, formula="y ~ hours + funds + re(room) + re(school)").notes[0]


@pytest.mark.parametrize("larger", ["within | site", "within + C(site)"])
def test_shrunk_levels_are_not_tested_against_free_ones(larger):
    """Shrinking costs about as much deviance as it saves degrees of freedom, so the ratio is always near 1."""
    shrunk, free = (polyak.fit(_sites(30, 10), formula=f"y ~ {terms}") for terms in ("within + re(site)", larger))
    assert polyak.compare(shrunk, free).test is polyak.compare(free, shrunk).test is None


def test_shrunk_levels_are_not_tested_against_free_ones_beside_a_curve():
    """The curve's size can then make the shrunk model the larger."""
    rng, site = np.random.default_rng(1), np.arange(2000) % 4
    x = rng.normal(0.3 * site)
    y = np.sin(2 * x) + site + rng.normal(size=2000)
    table = pl.DataFrame({"x": x, "site": [f"s{own}" for own in site], "y": y})
    shrunk, free = (polyak.fit(table, formula=f"y ~ s(x) + {term}") for term in ("re(site)", "site"))
    assert polyak.compare(free, shrunk).test is None


def test_many_unrelated_columns_are_seldom_said_to_be_biased():
    def has_note(rng):
        site, X = np.arange(2400) // 4, rng.normal(size=(2400, 20))
        table = pl.from_numpy(X + rng.normal(size=(600, 20))[site]).with_columns(site=site)
        formula = f"y ~ {' + '.join(table.columns[:-1])} + re(site)"
        y = 0.5 * rng.normal(size=600)[site] + rng.normal(size=2400)
        return any("related to" in note for note in polyak.fit(table.with_columns(y=y), formula=formula).notes)

    rng = np.random.default_rng(0)
    assert sum(has_note(rng) for _ in range(20)) <= 4


@pytest.mark.parametrize("schools", [6, 30, 200])  # no term is eliminated, the classes are, and both are
@pytest.mark.parametrize("inference", ["robust", "classical"])
def test_schools_are_tested_against_their_classes(schools, inference):
    rng, group = np.random.default_rng(0), np.arange(schools * 8) // 4
    effects, noise = rng.normal(size=(schools, 2)), rng.normal(size=(schools, 2, 4))
    classes = effects + noise.mean(axis=2)
    means = classes.mean(axis=1)
    # The schools' means are stretched to where the analysis of variance has a p-value of 0.002.
    ratio = 2 * means.var(ddof=1) / classes.var(axis=1, ddof=1).mean()
    stretch = np.sqrt(stats.f.isf(0.002, schools - 1, schools) / ratio) - 1
    y = (effects[:, :, None] + noise + stretch * means[:, None, None]).ravel()
    table = pl.DataFrame({"school": group // 2, "group": group, "y": y})
    model = polyak.fit(table, formula="y ~ re(school) + re(group)", inference=inference)
    assert 0.0007 < model.shrinkage["re(school)"]["p"] < 0.006


@pytest.mark.parametrize("spread", [0, 1])  # of the schools' effects
@pytest.mark.parametrize("inference", ["classical", "robust"])
def test_classes_are_compared_within_their_schools(spread, inference):
    rng, group = np.random.default_rng(0), np.arange(400) // 10
    effects = rng.normal(0, 0.5, (20, 2))
    effects += spread * rng.normal(size=(20, 1)) - effects.mean(axis=1, keepdims=True)
    y = effects[..., None] + rng.normal(size=(20, 2, 10))
    ratio = 10 * y.mean(axis=2).var(axis=1, ddof=1).mean() / y.var(axis=2, ddof=1).mean()
    table = pl.DataFrame({"school": group // 2, "group": group, "y": y.ravel()})
    p = polyak.fit(table, formula="y ~ re(school) + re(group)", inference=inference).shrinkage["re(group)"]["p"]
    assert np.log(p) == pytest.approx(stats.f.logsf(ratio, 20, 360), rel=0.05 if inference == "classical" else 0.3)


def test_schools_of_unequal_size_do_not_take_their_classes_differences_for_their_own():
    rng, found = np.random.default_rng(0), []
    for _ in range(20):
        school = np.repeat(np.arange(200), rng.geometric(1 / 2, 200))
        group = np.repeat(np.arange(len(school)), 4)
        y = rng.normal(size=len(school))[group] + rng.normal(size=len(group))
        table = pl.DataFrame({"school": school[group], "group": group, "y": y})
        found.append(polyak.fit(table, formula="y ~ re(school) + re(group)").shrinkage["re(school)"]["p"])
    assert np.mean(np.array(found) < 0.05) <= 0.1


def test_a_balanced_logistic_design_is_not_said_to_be_biased():
    rng, person, item = np.random.default_rng(0), np.arange(9600) // 24, np.arange(9600) % 3
    agrees = 1.3 * rng.normal(size=400)[person] + 1.2 * (item - 1) > rng.logistic(size=9600)
    table = pl.DataFrame({"agrees": agrees, "item": item, "person": person})
    assert not any("related to" in note for note in polyak.fit(table, formula="agrees ~ item + re(person)").notes)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("firms", [30, 50, 51])  # the last are eliminated
def test_a_biased_slope_is_named_however_few_the_levels(firms, weighted):
    def notes(seed, column):
        rng, firm = np.random.default_rng(seed), np.arange(6 * firms) // 6
        (quality, climate), noise = rng.normal(size=(2, firms))[:, firm], rng.normal(size=(3, len(firm)))
        table = pl.DataFrame({"y": quality + noise[0], "training": quality + noise[1], "rain": climate + noise[2]})
        weights = rng.uniform(900, 1100, len(firm)) if weighted else None
        return polyak.fit(table.with_columns(firm=firm), formula=f"y ~ {column} + re(firm)", weights=weights).notes

    assert all("y ~ training | firm" in notes(seed, "training")[0] for seed in range(3))
    assert sum(bool(notes(seed, "rain")) for seed in range(8)) <= 1


def test_a_survey_whose_rows_differ_by_chance_is_no_table_of_counts():
    rng = np.random.default_rng(0)
    score, school = rng.normal(50, 15, 180).round(), np.arange(180) // 3
    table = pl.DataFrame({"score": score, "school": school}).unique(maintain_order=True)
    weights = rng.integers(500, 3000, len(table))
    whole, scaled = (polyak.fit(table, formula="score ~ re(school)", weights=w) for w in (weights, weights / 1234.5))
    assert whole.shrinkage["re(school)"]["p"] > 0.05
    np.testing.assert_allclose(whole.predict(table), scaled.predict(table), atol=0.1)


def test_the_shrunk_cells_of_two_categories_are_not_offered_their_own_formula_as_a_cure():
    rng = np.random.default_rng(0)
    site, effects = rng.integers(20, size=2000), rng.normal(size=20)
    x = effects[site] + rng.normal(size=2000) / 2
    y = x + 3 * effects[site] + 3 * rng.normal(size=2000)
    table = pl.DataFrame({"site": site.astype(str), "shift": rng.choice(list("abc"), 2000), "x": x, "y": y})
    note = polyak.fit(table, formula="y ~ x + s(shift, site)").notes[-1]
    assert "related to x" in note and "s(shift, site)" not in note


@pytest.mark.parametrize("levels", [200, 1500])  # the last are eliminated
@pytest.mark.parametrize("loss", ["gamma", "tweedie"])
def test_shrunk_levels_with_few_claims_give_the_right_premium_in_all(loss, levels):
    totals, errors = [], []
    for seed in range(3 if levels > 200 else 12):
        rng, rows = np.random.default_rng(seed), 2 if loss == "gamma" else 50
        truth, zone = rng.lognormal(0, 0.7, levels), np.repeat(np.arange(levels), rows)
        claims = np.ones(len(zone)) if loss == "gamma" else rng.poisson(truth[zone] / rows)
        y = rng.gamma(claims) * (truth[zone] if loss == "gamma" else rows)
        model = polyak.fit({"zone": zone.astype(str), "y": y}, formula="y ~ re(zone)", loss=loss)
        premiums = model.predict({"zone": np.arange(levels).astype(str)})
        totals.append(premiums.sum() / y.reshape(levels, rows).mean(axis=1).sum())
        errors.append(np.log(premiums / truth).var() / np.log(truth).var())
    assert np.mean(totals) == pytest.approx(1, abs=0.01)
    assert np.mean(errors) < 0.85


def test_a_segment_of_small_levels_is_not_undercharged_beside_one_of_large_levels():
    rng, kind = np.random.default_rng(0), np.repeat(["car", "bike"], [6000, 4000])
    make = np.r_[rng.integers(20, size=6000), 20 + rng.integers(3000, size=4000)]
    cost = rng.gamma(1, rng.lognormal(0, 0.5, 3020)[make])
    claims = {"kind": kind, "make": make.astype(str), "cost": cost}
    premiums = polyak.fit(claims, formula="cost ~ kind + re(make)", loss="gamma").predict(claims)
    for own in (kind == "car", kind == "bike"):
        assert premiums[own].sum() == pytest.approx(cost[own].sum(), rel=0.025)


def test_a_ridge_that_was_not_asked_for_keeps_the_premiums_level():
    rng = np.random.default_rng(0)
    X = 1.0 * (rng.random((500, 260)) < 0.02)
    y = rng.gamma(2 * rng.poisson(0.3 * np.exp(X @ rng.normal(0, 0.7, 260))))
    model = polyak.fit(table := pl.from_numpy(X), y, loss="tweedie")
    assert model.predict(table).sum() == pytest.approx(y.sum())
    assert "to balance the targets" in model.notes[-1]
    assert polyak.fit(table, y, loss="tweedie", l2=model.l2).predict(table).sum() < 0.95 * y.sum()


@pytest.mark.parametrize("movers", [0, 0.03])
def test_shrunk_classes_share_the_shocks_of_the_schools_that_cluster_them(movers):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(200), 6)
    school = np.where(rng.random(1200) < movers, rng.integers(50, size=1200), group // 4)
    y = rng.normal(size=50)[school] + rng.normal(size=200)[group] / 2 + rng.normal(size=1200)
    table = pl.DataFrame({"group": group, "school": school, "treated": group // 4 % 2, "y": y})
    mixed, plain = (polyak.fit(table, formula=f"y ~ treated{more}", cluster="school") for more in (" + re(group)", ""))
    # The design is balanced, so both estimates are the same difference of means.
    assert mixed.stderr[0] == pytest.approx(plain.stderr[0], rel=0.1 if movers else 1e-3)


def test_a_faint_re_term_does_not_make_nested_absorbed_effects_count_as_crossed():
    rng = np.random.default_rng(0)
    firm, day = rng.integers(200, size=4000), rng.integers(400, size=4000)
    table = {"firm": firm, "day": day, "state": firm % 5, "x": rng.normal(size=4000) * (1 + 3 * (firm % 5 == 0))}
    table["y"] = rng.normal(size=4000) + 0.08 * rng.normal(size=400)[day]
    errors = [polyak.fit(table, formula=f"y ~ x{more} | firm", cluster="state").stderr[0] for more in ("", "+re(day)")]
    assert errors[1] == pytest.approx(errors[0], rel=0.2)
