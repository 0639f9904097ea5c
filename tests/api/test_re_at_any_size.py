"""re() with too many levels for a matrix, and the default for categories that have many."""

import numpy as np
import polars as pl
import pytest
import scipy.sparse as sp
from scipy.optimize import minimize
from scipy.special import expit

import polyak
from polyak.api import wide_error_bars

pytestmark = pytest.mark.filterwarnings("ignore::polyak.UnseenLevelWarning")


def panel(seed=0, workers=400, years=5, related=0.0):
    """x is `related` to the workers' effects, w to nothing, and z is constant for each worker."""
    rng, size = np.random.default_rng(seed), workers * years
    worker, effects, z = np.arange(size) // years, rng.normal(size=workers), rng.normal(size=workers)
    x, w = rng.normal(size=size) + related * effects[worker], rng.normal(size=size)
    margin = 0.3 * x - 0.2 * w + 0.5 * z[worker] + 0.7 * effects[worker]
    names = [f"k{own:04}" for own in worker]
    table = {"worker": names, "x": x, "w": w, "z": z[worker], "y": margin + rng.normal(size=size)}
    return pl.DataFrame(table), margin, 0.7 * effects


def reml(y, X, groups):
    """The deviations that maximise the restricted likelihood, from Henderson's equations in full."""
    Z = sp.hstack([X, *(sp.eye(g.max() + 1, format="csr")[g] for g in groups)])
    gram, sums, sizes = (Z.T @ Z).toarray(), Z.T @ y, [g.max() + 1 for g in groups]

    def criterion(logs):
        matrix = gram + np.diag(np.r_[np.zeros(X.shape[1]), np.exp(logs).repeat(sizes)])
        variance = (y @ y - sums @ np.linalg.solve(matrix, sums)) / (len(y) - X.shape[1])
        return (len(y) - X.shape[1]) * np.log(variance) + np.linalg.slogdet(matrix)[1] - logs @ sizes, variance

    logs = minimize(lambda logs: criterion(logs)[0], np.zeros(len(groups)), tol=1e-2).x
    return np.sqrt(criterion(logs)[1] / np.exp(logs))


@pytest.mark.parametrize("terms", ["re(a) + re(b)", "re(a/b)"])
def test_crossed_and_nested_deviations_are_those_of_reml(terms):
    rng = np.random.default_rng(0)
    a, b, x = rng.integers(100, size=900), rng.integers(2 if "/" in terms else 150, size=900), rng.normal(size=900)
    cells = np.unique(2 * a + b, return_inverse=True)[1] if "/" in terms else b
    y = x + rng.normal(size=100)[a] + 0.7 * rng.normal(size=200)[cells] + rng.normal(size=900)
    model = polyak.fit({"a": a, "b": b, "x": x, "y": y}, formula=f"y ~ x + {terms}")
    assert np.any(model.l2), "these are meant to be too thin for a dense block"
    np.testing.assert_allclose(model.terms()["sd"][1:], reml(y, np.c_[np.ones(900), x], [a, cells]), rtol=0.05)


def test_the_default_shrinks_the_id_alone_and_its_formula_gives_the_same_model(tmp_path):
    table = panel()[0]
    model = polyak.fit(table, target="y")
    assert model.formula == "y ~ x + w + z + re(worker)" and not model.l2[:3].any()
    model.save(tmp_path / "model")
    table.write_csv(tmp_path / "rows.csv")
    renamed = table.with_columns(pl.col("worker").str.reverse()).sample(fraction=1, shuffle=True, seed=0)
    expected = model.predict(table)
    for other in (polyak.load(tmp_path / "model"), polyak.fit(tmp_path / "rows.csv", formula=model.formula)):
        np.testing.assert_allclose(other.predict(table), expected, atol=1e-6)
        np.testing.assert_allclose(other.stderr, model.stderr, rtol=1e-5)
    np.testing.assert_allclose(polyak.fit(table, target="y", l2=model.l2).predict(table), expected, atol=1e-4)
    np.testing.assert_allclose(polyak.fit(renamed, target="y").coef[:3], model.coef[:3], atol=1e-6)
    stranger = {"worker": ["new"], "x": [0.0], "w": [0.0], "z": [0.0]}
    assert model.predict(stranger)[0] == pytest.approx(model.intercept + model.effects("worker")["effect"].mean())


def test_intervals_cover_for_the_columns_and_the_levels():
    errors, levels = [], []
    for seed in range(40):
        table, _, effects = panel(seed, workers=120)
        model = polyak.fit(table, formula="y ~ x + w + z + re(worker)", cluster="worker" if seed % 2 else None)
        errors.append((model.coef[:3] - [0.3, -0.2, 0.5]) / model.stderr[:3])
        found = model.effects("re(worker)")
        levels.append(np.mean((found["lower"].to_numpy() < effects) & (effects < found["upper"].to_numpy())))
    np.testing.assert_allclose(np.sqrt(np.mean(np.square(errors), axis=0)), 1, atol=0.25)
    assert np.mean(levels) == pytest.approx(0.95, abs=0.015)


def test_a_large_class_is_known_no_better_than_its_school():
    rng = np.random.default_rng(0)
    schools = np.repeat(np.arange(300), 3)
    room = np.repeat(np.arange(900), rng.lognormal(1.7, 1.2, 900).astype(int) + 1)
    y = rng.normal(size=300)[schools[room]] + rng.normal(size=900)[room] + rng.normal(size=len(room))
    model = polyak.fit({"school": schools[room], "room": room, "y": y}, formula="y ~ re(school) + re(room)")
    assert np.any(model.l2), "these are meant to be too thin for a dense block"
    Z = sp.hstack([np.ones((len(y), 1)), sp.eye(300, format="csr")[schools[room]], sp.eye(900, format="csr")[room]])
    ridges = np.repeat([0, *(model.shrinkage[f"re({name})"]["sd"] ** -2 for name in ("school", "room"))], [1, 300, 900])
    exact = np.sqrt(np.linalg.inv((Z.T @ Z).toarray() + np.diag(ridges)).diagonal()[301:])
    found = model.effects("re(room)", at={"room": np.arange(900)})
    np.testing.assert_allclose((found["upper"] - found["lower"]) / 3.92, exact, rtol=0.15)


def test_an_interval_that_shrinking_moves_is_withheld_and_the_summary_says_how_to_absorb():
    table = panel(related=0.6)[0]
    model, absorbing = polyak.fit(table.drop("z"), target="y"), "y ~ x + w | worker"
    (x, w, *_), stated = model.intervals(), polyak.fit(table, formula=model.formula)
    assert model.coef[0] > 0.4 and np.isnan(x).all() and w[0] < -0.2 < w[1]
    assert absorbing in model.notes[-1] and absorbing in stated.notes[-1] and stated.stderr[0] > 0
    for options in ({"cluster": table["worker"].to_numpy()}, {"inference": "robust"}):
        absorbed = polyak.fit(table.drop("z"), target="y", **options)
        assert absorbed.formula == absorbing and absorbed.intervals()[0, 0] < 0.3 < absorbed.intervals()[0, 1]


def test_levels_of_noise_leave_a_real_effect_alone():
    rng = np.random.default_rng(0)
    rare, noise = rng.random(6000) < 0.01, rng.integers(3000, size=6000)
    table = {"kind": np.where(rare, "rare", "common"), "id": noise, "y": 2.6 * rare + rng.normal(size=6000)}
    model = polyak.fit(table, target="y", categorical=["id"])
    assert model.coef[0] == pytest.approx(2.6, abs=0.3)
    assert model.shrinkage["re(id)"]["sd"] < 0.2 and model.shrinkage["re(id)"]["p"] > 0.01


@pytest.mark.parametrize("loss", ["logistic", "poisson", "softmax", "quantile"])
def test_other_losses_recover_the_margins(loss):
    (table, margin, _), rng = panel(workers=320, years=20), np.random.default_rng(1)
    draws = {
        "logistic": margin + rng.logistic(size=len(margin)) > 0,
        "poisson": rng.poisson(np.exp(margin)),
        "softmax": np.argmax(np.outer(margin, [0, 1, -1]) + rng.gumbel(size=(len(margin), 3)), axis=1),
        "quantile": table["y"],
    }
    model = polyak.fit(table.with_columns(y=draws[loss]), formula="y ~ x + w + z + re(worker)", loss=loss)
    theta = model.theta[1] - model.theta[0] if loss == "softmax" else model.theta[0]
    assert model.converged and model.shrinkage["re(worker)"]["sd"] == pytest.approx(0.62, abs=0.13)
    np.testing.assert_allclose(theta[1:4], [0.3, -0.2, 0.5], atol=0.12)


def test_aliased_and_separated_columns_beside_the_levels_are_named():
    table, margin, _ = panel()
    kiosk = np.arange(2000) % 200 == 0
    sold = (margin + np.random.default_rng(0).logistic(size=2000) > 0) & ~kiosk
    model = polyak.fit(table.with_columns(twice=2 * pl.col("x"), kiosk=kiosk, y=sold), target="y")
    assert [model.names[j] for j in (*model.aliased, *model.separated)] == ["twice", "kiosk"]
    assert -6 < model.coef[model.separated[0]] < -1 and np.isnan(model.stderr[model.separated]).all()
    assert model.stderr[1] > 0


@pytest.mark.parametrize("levels", ["+ re(worker)", "| worker"])
def test_a_curve_beside_the_levels_is_smoothed_for_the_noise_that_they_leave(levels):
    table = panel()[0].with_columns(y=pl.col("y") + (2 * pl.col("w")).sin() / 4 + 5 * pl.col("z"))
    model, dummies = (polyak.fit(table, formula=f"y ~ x + s(w) {own}") for own in (levels, "+ worker"))
    assert model.shrinkage["s(w)"]["df"] == pytest.approx(dummies.shrinkage["s(w)"]["df"], abs=0.3)
    np.testing.assert_allclose(model.effects("s(w)")["effect"], dummies.effects("s(w)")["effect"], atol=0.03)


def test_frequencies_and_gaps_give_the_fit_of_the_rows_that_they_stand_for():
    table = panel()[0].with_columns(k=np.arange(2000) % 2 + 1)
    counted = polyak.fit(table, target="y", weights="k", weight_kind="frequency")
    copied = polyak.fit(table[np.arange(2000).repeat(table["k"])].drop("k"), target="y")
    np.testing.assert_allclose(counted.coef, copied.coef, atol=0.01)
    np.testing.assert_allclose(counted.stderr, copied.stderr, rtol=0.01)
    gappy = table.drop("k").with_columns(w=pl.when(pl.col("x") < 1).then("w"))
    model, complete = polyak.fit(gappy, target="y"), polyak.fit(gappy.drop_nulls(), target="y")
    np.testing.assert_allclose(model.intervals()[:3], complete.intervals()[:3], atol=1e-3)
    assert model.score(gappy)["r2"] > 0.4


@pytest.mark.parametrize("size", [45, 1500])
@pytest.mark.parametrize("loss", ["poisson", "binomial"])
def test_a_level_for_each_row_takes_up_the_overdispersion_of_counts(loss, size):
    rng = np.random.default_rng(0)
    effects, trials = rng.normal(0, 0.7, size), rng.integers(20, 40, size)
    y = rng.poisson(np.exp(2 + effects)) if loss == "poisson" else rng.binomial(trials, expit(effects)) / trials
    table, weights = {"row": [f"r{k}" for k in range(size)], "y": y}, trials if loss == "binomial" else None
    model = polyak.fit(table, formula="y ~ re(row)", loss=loss, weights=weights)
    assert model.shrinkage["re(row)"]["sd"] == pytest.approx(effects.std(), rel=1.5 / size**0.5 + 0.03)


def test_rows_that_repeat_a_level_show_the_overdispersion_of_large_counts():
    rng = np.random.default_rng(0)
    player, team = np.r_[np.arange(400), rng.integers(400, size=100)], rng.integers(30, size=500)
    table = {"y": rng.poisson(rng.gamma(0.7, 45, 500)), "player": player, "team": team}
    model = polyak.fit(table, formula="y ~ re(player) + re(team)", loss="poisson")
    assert model.shrinkage["re(team)"]["p"] > 0.01
    assert model.shrinkage["re(player)"]["sd"] < 0.6  # it is 1.3 if the players take up all of it


def test_the_rows_are_scanned_once_to_see_if_a_term_lies_within_the_clusters(monkeypatch):
    scans, rng, is_nested = [], np.random.default_rng(0), wide_error_bars.is_nested
    monkeypatch.setattr(wide_error_bars, "is_nested", lambda *args: scans.append(args) or is_nested(*args))
    g, (x, noise) = rng.integers(0, 200, 2000), rng.normal(size=(2, 2000))
    data = pl.DataFrame({"y": x + np.sin(g) + noise, "x": x, "g": g, "region": g // 4})
    assert polyak.fit(data, formula="y ~ x + re(g)", cluster="region").stderr[0] > 0
    assert len(scans) == 1


@pytest.mark.parametrize(("off", "on"), [(0, 1e-5), (0, 2), (1, 2)])
def test_the_prior_on_a_separated_flag_ignores_how_it_is_coded(off, on):
    rng, flag = np.random.default_rng(0), np.arange(4000) < 8
    g = rng.integers(0, 500, 4000)
    data = pl.DataFrame({"y": (np.sin(g) > rng.logistic(size=4000)) & ~flag, "g": g})
    plain, coded = (
        polyak.fit(data.with_columns(flag=values), formula="y ~ flag + re(g)")
        for values in (1.0 * flag, np.where(flag, float(on), off))
    )
    assert -4 < plain.coef[0] < -2
    assert coded.coef[0] * (on - off) == pytest.approx(plain.coef[0], rel=1e-3)


@pytest.mark.parametrize("inference", ["robust", "classical"])
@pytest.mark.parametrize("rounded", [False, True])
def test_the_sizes_of_means_are_not_taken_for_frequencies(inference, rounded):
    rng, state = np.random.default_rng(0), np.arange(30) // 3
    claims = rng.integers(100, 300, 30)
    average = 5000 + rng.normal(0, 300, 10)[state] + rng.normal(0, 6000 / np.sqrt(claims))
    table = {"state": state, "average": average.round() if rounded else average}
    options = {"formula": "average ~ re(state)", "loss": "squared", "inference": inference}
    whole, scaled = (polyak.fit(table, weights=own, **options) for own in (claims, claims / np.pi))
    assert whole.shrinkage["re(state)"]["df"] == pytest.approx(scaled.shrinkage["re(state)"]["df"], abs=0.3)


@pytest.mark.parametrize(
    ("target", "options"),
    [
        ("lapses", {"loss": "poisson", "exposure": "policies"}),
        ("rate", {"loss": "poisson", "weights": "policies"}),
        ("rate", {"loss": "logistic", "weights": "policies"}),
    ],
)
def test_the_effect_of_one_large_cell_is_not_taken_for_overdispersion(target, options):
    rng, month = np.random.default_rng(0), np.arange(210) // 3
    policies, effects = np.r_[2000, rng.integers(10, 40, 209)], np.r_[0.3, rng.normal(0, 0.2, 69)]
    lapses = rng.binomial(policies, 0.4 * np.exp(effects[month]))
    table = {"month": month, "policies": policies, "lapses": lapses, "rate": lapses / policies}
    shrinkage = polyak.fit(table, formula=f"{target} ~ re(month)", **options).shrinkage["re(month)"]
    assert 30 < shrinkage["df"] < 45 and shrinkage["p"] < 1e-3  # a dispersion of 1 gives 40 for the proportions
