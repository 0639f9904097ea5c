"""Small groups of a skewed target must not pass for sure effects."""

import numpy as np
import pytest
import statsmodels.api as sm

import polyak

SHARES = 1 / np.arange(1, 21) / np.sum(1 / np.arange(1, 21))


def _table(rng, amounts, size=3000):
    y = (rng.random(size) < 0.04) * (rng.lognormal(7, 1, size) if amounts else 1.0)
    return {"y": y, "g": rng.choice(20, size, p=SHARES), "unit": rng.integers(300, size=size)}


@pytest.mark.parametrize(
    ("loss", "absorbed", "cluster"),
    [("squared", "", None), ("squared", "", "unit"), ("squared", "| unit", "unit"), ("poisson", "", None)],
)
def test_a_category_with_no_effect_is_seldom_significant(loss, absorbed, cluster):
    rng, options = np.random.default_rng(0), {"formula": f"y ~ C(g) {absorbed}", "loss": loss, "cluster": cluster}
    p = [polyak.fit(_table(rng, loss == "poisson"), **options).terms()["p"][0] for _ in range(30)]
    assert np.mean(np.array(p) < 0.05) < 0.15  # the plain sandwich rejects about half


def test_a_flag_with_no_events_gets_half_the_pooled_variance_however_it_is_coded():
    y, flag = 1.0 * (np.arange(2000) % 25 == 0), np.arange(2000) % 50 == 1
    pooled = sm.OLS(y, sm.add_constant(1.0 * flag)).fit().bse[1]
    for X in flag, ~flag:
        assert polyak.fit(1.0 * X[:, None], y, loss="squared").stderr[0] == pytest.approx(pooled / 2**0.5, rel=0.05)


def test_a_quiet_group_keeps_its_own_variance_if_the_noise_is_symmetric():
    flag = np.arange(400) < 40
    y = np.tile([-1, 1], 200) * np.where(flag, 0.01, np.linspace(0, 10, 400))
    expected = sm.OLS(y, sm.add_constant(1.0 * flag)).fit(cov_type="HC2").bse[1]
    assert polyak.fit(1.0 * flag[:, None], y, loss="squared").stderr[0] == pytest.approx(expected, rel=0.01)


def test_the_floor_does_not_depend_on_how_a_flag_is_numbered():
    y, flag = 1.0 * (np.arange(2000) % 25 == 0), 1.0 * (np.arange(2000) % 50 == 1)
    errors = [polyak.fit(X[:, None], y, loss="squared").stderr[0] for X in (flag, flag + 1, flag - 0.5)]
    assert errors == pytest.approx([errors[0]] * 3, rel=0.03)


def test_a_group_that_is_quieter_than_luck_allows_keeps_most_of_its_precision():
    rng, is_poor = np.random.default_rng(0), np.arange(9000) < 900
    table = {"band": np.where(is_poor, "low", "high"), "y": rng.lognormal(0, 1.3, 9000) * np.where(is_poor, 0.02, 1)}
    model = polyak.fit(table, formula="y ~ 0 + band")
    assert "skewed" in str(model.summary())
    assert model.stderr[1] < 0.4 * table["y"].std() / 900**0.5  # the whole floor would give 0.7


def test_a_few_treated_clusters_of_very_unequal_size_are_seldom_significant():
    rng, county, p = np.random.default_rng(0), np.arange(5000) // 10, []
    y = rng.poisson(rng.lognormal(0, 1.7, 500)[county])
    for _ in range(60):
        table = {"y": y, "county": county, "treated": rng.permutation(500)[county] < 25}
        p.append(polyak.fit(table, formula="y ~ treated", loss="squared", cluster="county").wald("treated").p)
    assert np.mean(np.array(p) < 0.05) < 0.1  # the jackknife alone rejects about a quarter
