"""Tests of several coefficients at once: of terms that are nested or recoded, and with few clusters."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import stats

import polyak
from polyak import InputError

EVENT_STUDY = "y ~ treat:C(t, ref=0) | s + t"


@pytest.fixture(scope="module")
def table():
    rng, row = np.random.default_rng(0), np.arange(240)
    frame = pd.DataFrame({"a": np.array(list("pqrs"))[row % 4], "b": np.array(list("uvw"))[row // 4 % 3]})
    frame = frame.assign(x=rng.normal(size=240), z=rng.normal(size=240), firm=rng.integers(40, size=240))
    frame = frame.assign(
        cell=frame.a + frame.b, size=(row % 4) ** 2.0, twice=2 * frame.x, kind=rng.choice(list("klm"), 240)
    )
    return frame.assign(y=3 + 2 * frame.x + (frame.cell == "rw") + rng.normal(size=240))


@pytest.mark.parametrize(
    ("small", "large", "same", "tested"),
    [
        ("x:a", "x*a", "x:a + a", r"^a\["),
        ("a - 1", "a + b", "a + b", r"^b\["),
        ("a - 1", "b + a - 1", "a + b", r"^b\["),
        ("a + a:b", "a*b + z", "a*b + z", "^z"),
        ("x:a", "x*a + x:b", "x:a + a + x:b", r"^a\[|x:b"),
        ("x:a:b", "x*a + x:a:b", "x:a:b + a", r"^a\["),
        ("a:b", "a*b + z", "a*b + z", "^z"),
        ("cell", "a + cell + z", "cell + z", "^z"),
        ("x", "x + a/cell", "x + cell", "^cell"),
        ("a", "a/cell", "a + a:b", "^a.*:b"),
        ("twice", "x + twice + z", "x + z", "^z"),
    ],
)
def test_compare_tests_what_is_added_however_the_shared_terms_are_coded(table, small, large, same, tested):
    found = polyak.compare(
        *(polyak.fit(table, formula=f"y ~ {f}", cluster="firm", inference="cr1") for f in (small, large))
    )
    exact = smf.ols(f"y ~ {same}", table).fit(cov_type="cluster", cov_kwds={"groups": table.firm})
    rows = np.eye(len(exact.params))[exact.params.index.str.contains(tested)]
    assert (found.test, found.df) == ("Wald", len(rows))
    assert found.statistic == pytest.approx(exact.wald_test(rows, use_f=False, scalar=True).statistic, rel=1e-5)


def test_compare_has_no_test_if_the_terms_do_not_show_the_restrictions(table, monkeypatch):
    monkeypatch.setattr("polyak.model.nesting._dependencies", lambda *_: [])
    small, large = (polyak.fit(table, formula=f, cluster="firm") for f in ("y ~ x:a", "y ~ x*a"))
    assert polyak.compare(small, large).test is None


@pytest.mark.filterwarnings("ignore:The design matrix is rank-deficient")
@pytest.mark.parametrize(
    ("rest", "term"), [("a", "a:cell"), ("a", "cell"), ("a + b", "cell"), ("size", "a"), ("x:a", "x:cell")]
)
def test_a_term_that_others_partly_determine_has_the_f_test_of_dropping_it(table, rest, term):
    model = polyak.fit(table, formula=f"y ~ {rest} + {term}", inference="classical")
    _, p, df = smf.ols(f"y ~ {rest} + {term}", table).fit().compare_f_test(smf.ols(f"y ~ {rest}", table).fit())
    assert model.terms().row(-1)[1::2] == pytest.approx((df, p), rel=1e-5)


@pytest.mark.parametrize(("target", "rows"), [("y", 48), ("kind", 240)])
def test_a_nested_category_has_one_test_whether_or_not_its_labels_repeat(table, target, rows):
    own, repeated = (polyak.fit(table[:rows], formula=f"{target} ~ a/{inner}").terms() for inner in ("cell", "b"))
    assert own["p"][-1] == pytest.approx(repeated["p"][-1], rel=0.1)


@pytest.mark.parametrize("effect", [0, 3])
def test_a_test_that_leaves_out_much_of_a_term_gives_only_a_small_p(effect):
    shops = np.r_[np.arange(60) % 2, 2:8]
    frame = pd.DataFrame({"shop": shops, "y": np.arange(66) // 2 % 3 + effect * (shops == 1) + 20 * (shops > 1)})
    p = polyak.fit(frame, formula="y ~ C(shop)", loss="squared").terms()["p"][0]
    assert p < 1e-6 if effect else np.isnan(p)


def panel(rng, treated, states=200, years=6):
    s, t = np.divmod(np.arange(states * years), years)
    return pd.DataFrame({"s": s, "t": t, "treat": 1 * (s < treated), "y": rng.normal(size=len(s))})


@pytest.mark.parametrize("formula", [EVENT_STUDY, "y ~ treat*C(t, ref=0)"])
def test_few_treated_clusters_get_hotellings_law_for_those_alone(formula):
    data = panel(np.random.default_rng(0), treated=8, states=400)
    changes = np.diff(data.y.to_numpy().reshape(400, 6))
    data.loc[data.treat == 1, "y"] += 0.8 * data.t
    found = polyak.fit(data, formula=formula, cluster="s").wald("treat:C(t, ref=0)")
    gap = changes[:8].mean(axis=0) + 0.8 - changes[8:].mean(axis=0)
    t_squared = gap @ np.linalg.solve(np.cov(changes[:8].T) / 8 + np.cov(changes[8:].T) / 392, gap)
    assert found.denominator_df == pytest.approx(3, abs=0.4)
    assert 0.5 < found.p / stats.f.sf(t_squared * 3 / (7 * 5), 5, 3) < 2


def test_too_few_treated_clusters_give_no_joint_test():
    data = panel(np.random.default_rng(0), treated=4)
    small, model = (polyak.fit(data, formula=f, cluster="s") for f in ("y ~ 1 | s + t", EVENT_STUDY))
    with pytest.raises(InputError, match="too few clusters"):
        model.wald(model.names)
    assert np.isnan(model.terms()["p"][0]) and model.wald(model.names[:2]).p > 0
    assert (found := polyak.compare(small, model)).test is None and "too few clusters" in found.notes[0]


def test_levels_that_each_have_their_own_few_clusters_keep_their_test():
    data = panel(np.random.default_rng(0), 0, states=60)
    data = data.assign(g=data.s // 5, y=data.y + data.s // 5 % 2 * 2)
    assert polyak.fit(data, formula="y ~ C(g)", cluster="s").terms()["p"][0] < 0.01


def test_compare_keeps_its_size_when_a_small_group_is_noisier():
    rng, g = np.random.default_rng(0), np.repeat(list("abc"), [100, 100, 20])
    tables = ({"g": g, "y": rng.normal(size=220) * np.where(g == "c", 3, 1)} for _ in range(100))
    tests = [polyak.compare(polyak.fit(table, formula="y ~ 1"), polyak.fit(table, formula="y ~ g")) for table in tables]
    assert np.mean([test.p < 0.05 for test in tests]) < 0.13  # the F test rejects 30%
