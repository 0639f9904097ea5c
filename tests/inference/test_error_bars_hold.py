"""A small version of the coverage study, and the cases in which an interval must be withheld or refused."""

import pickle
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.sparse as sp
from scipy import stats

import polyak
from polyak.api import request
from polyak.engine.losses import Poisson
from polyak.engine.rows import Dense, frozen
from polyak.inference import clusters
from polyak.inference.estimate import Estimate
from polyak.inference.running import RunningSums
from polyak.inference.sums import Scorer
from polyak.io.block import Block
from polyak.objective.centring import Centring
from polyak.solvers.textbook.scaling import critical_value, tail_chance

STUDY = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "interval_coverage.py"))
CELLS = {cell.name: cell for cell in STUDY["cells"]()}


@pytest.mark.parametrize(
    ("name", "replications"),
    [
        ("squared, many passes", 120),
        ("poisson, sampling weights", 120),
        ("logistic, class weights", 120),
        ("squared, level of 2 rows", 200),
        ("poisson, level of 5 rows", 200),
        ("logistic, 3 events", 100),
        ("squared, 10 clusters, half", 100),
        ("logistic, one pass", 30),
        ("logistic, random scaling", 60),
        ("wide, random scaling", 2),
    ],
)
def test_coverage(name, replications):
    held, given = STUDY["coverage"](CELLS[name].trial, replications)
    assert 0.9 <= held <= CELLS[name].highest + 0.02
    assert given > (0.02 if "wide" in name else 0.95)


def rows(count=600, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, 3))
    return X, X @ [1.0, -0.5, 0] + rng.normal(size=count), rng


def notes(model):
    table = model.summary().to_dict()
    return {name: note for name, note in zip(table["name"], table["note"], strict=True) if note}


def test_one_pass_is_close_to_the_exact_fit_even_for_a_rare_column():
    X, _, rng = rows(60_000)
    X[:, 0], X[:, 2] = rng.lognormal(0, 1.5, len(X)), rng.random(len(X)) < 0.0005
    y = rng.random(len(X)) < 1 / (1 + np.exp(2 - X @ [0.5, -0.5, 1.5]))
    X, y = X[np.argsort(y)], np.sort(y)
    exact, single = polyak.fit(X, y), polyak.fit(X, y, passes=1)
    assert single.passes == 1
    assert np.mean(((single.coef - exact.coef) / exact.stderr) ** 2) < 0.1
    np.testing.assert_allclose(single.stderr, exact.stderr, rtol=0.05)
    for passes in range(2, 12):  # the sums then come from the first pass, a sample, one more pass, or two
        limited = polyak.fit(X, y, passes=passes)
        assert limited.passes <= passes
        if np.abs((limited.coef - exact.coef) / exact.stderr).max() < 0.3:
            np.testing.assert_allclose(limited.stderr[:2], exact.stderr[:2], rtol=0.1)
        else:
            assert np.isnan(limited.stderr).any()


def test_a_level_gets_students_interval():
    _, y, _ = rows(5000)
    y[:5] *= 10
    model = polyak.fit((np.arange(5000) < 5).astype(float)[:, None], y)
    expected = stats.ttest_ind(y[:5], y[5:], equal_var=False).confidence_interval()
    np.testing.assert_allclose(model.intervals()[0], expected, rtol=2e-3)


@pytest.mark.parametrize("storage", [np.asarray, sp.csr_matrix])
def test_robust_covariance_and_freedom_match_a_slow_twin(storage):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(400, 40)) * (rng.random((400, 40)) < 0.1)
    y, weights = rng.poisson(3, 400), rng.uniform(1, 2, 400)
    model = polyak.fit(storage(X), y, loss="poisson", weights=weights)
    U, mean = np.column_stack([np.ones(400), X]), model.predict(X)
    moves = U @ np.linalg.inv(U.T * (weights * mean) @ U)
    leverage, squares = weights * mean * (moves * U).sum(axis=1), (y - mean) ** 2
    floor = leverage**2 * mean * (weights**2 @ squares) / (weights**2 @ mean)
    covariance = moves.T * (weights**2 * np.maximum(squares / (1 - leverage), floor)) @ moves
    shares = moves.T**2 * weights**2 * mean
    freedom = shares.sum(axis=1) ** 2 / (shares**2 / (1 - leverage)).sum(axis=1)
    np.testing.assert_allclose(model.covariance, covariance, atol=1e-12)
    np.testing.assert_allclose(model.errors.df[0], np.maximum(freedom, 1), rtol=1e-6)


def test_frequencies_are_copies_but_class_weights_are_not():
    X, z, rng = rows()
    copies = rng.integers(1, 4, len(X))
    repeated = np.repeat(np.arange(len(X)), copies)
    options = {"class_weight": {True: 5}}
    counted = polyak.fit(X, z > 1, weights=copies, weight_kind="frequency", **options)
    np.testing.assert_allclose(counted.intervals(), polyak.fit(X[repeated], z[repeated] > 1, **options).intervals())


def test_a_table_of_counts_is_told_how_to_count_them():
    table = {"g": list("aabbcc"), "y": [0, 1] * 3, "n": [30, 10, 20, 20, 5, 35], "w": [0.3, 1.5, 2, 2, 0.5, 3]}
    options = [{"weights": "n"}, {"weights": "n", "weight_kind": "frequency"}, {"weights": "w"}]
    told = [any("weight_kind" in note for note in polyak.fit(table, formula="y ~ g", **own).notes) for own in options]
    assert told == [True, False, False]


@pytest.fixture(scope="module")
def cells():
    rng, n = np.random.default_rng(0), 60
    frame = pd.DataFrame({"x": rng.normal(size=n), "g": np.arange(n) % 4, "years": rng.lognormal(2, 1.3, n)})
    claims = rng.poisson(frame.years * np.exp(frame.x / 3 - 2 * (frame.g == 3)))
    return frame.assign(claims=claims, rate=claims / frame.years, root=frame.years**0.5)


@pytest.mark.parametrize("terms", ["x + C(g)", "x | g"])
@pytest.mark.parametrize(("loss", "weights"), [("poisson", "years"), ("tweedie", "root")])
def test_rates_with_weights_are_counts_with_an_exposure(cells, terms, loss, weights):
    rates = polyak.fit(cells, formula=f"rate ~ {terms}", loss=loss, weights=weights)
    counts = polyak.fit(cells, formula=f"claims ~ {terms}", loss=loss, exposure="years")
    np.testing.assert_allclose(rates.intervals(), counts.intervals(), atol=1e-4)
    np.testing.assert_allclose(rates.terms()["p"], counts.terms()["p"], rtol=1e-2)


def test_inverse_variances_give_the_intervals_of_scaled_rows():
    X, y, rng = rows(40)
    roots = rng.lognormal(0, 0.8, (40, 1))
    weighted = polyak.fit(X / roots, y / roots[:, 0], weights=roots[:, 0] ** 2, intercept=False)
    np.testing.assert_allclose(weighted.intervals(), polyak.fit(X, y, intercept=False).intervals())


def test_sampling_weights_cost_degrees_of_freedom_at_any_scale():
    X, y, rng = rows(200)
    weights = rng.lognormal(0, 1.5, 200)
    small, large = (polyak.fit(X, y, weights=scale * weights).errors.df for scale in (1e-3, 1e3))
    np.testing.assert_allclose(small, large)
    assert small.mean() < polyak.fit(X, y / weights**0.5, weights=weights).errors.df.mean() / 2


def test_clusters_may_take_turns(monkeypatch):
    X, y, rng = rows()
    groups = rng.integers(50, size=len(y))
    at_once = polyak.fit(X, y, cluster=groups).covariance
    monkeypatch.setattr(clusters, "_TABLE_VALUES", 30)
    np.testing.assert_allclose(polyak.fit(X, y, cluster=groups).covariance, at_once)
    assert polyak.fit(X, y, cluster=groups, passes=6).passes <= 6
    assert notes(polyak.fit(np.column_stack([X, groups == 0]), y, cluster=groups)) == {"x3": "one cluster"}


def test_running_sums_survive_pickling_and_keep_rare_rows():
    X, z, rng = rows(30_000)
    X[:, 2] = np.arange(len(X)) < 6
    y = rng.poisson(np.exp(z / 4 + 1)).astype(float)
    exact = polyak.fit(X, y, loss="poisson")
    scorer, centring = Scorer(Poisson(), exact.theta), Centring(frozen(np.zeros(3)))
    sums, whole = RunningSums(scorer, centring), Block(Dense(frozen(X)), frozen(y))
    for start in range(0, len(y), 1500):
        sums(whole.between(start, start + 1500), exact.theta + np.array([0, 0, 0, start < 15_000]))
        sums = pickle.loads(pickle.dumps(sums))
    assert len(pickle.dumps(sums)) < X.nbytes / 3
    bars = sums.error_bars(Estimate(scorer, centring, np.ones((1, 4), bool)))
    np.testing.assert_allclose(bars.stderr, exact.errors.stderr, rtol=1e-3)
    assert bars.df[0, 3] == pytest.approx(exact.errors.df[0, 3], rel=1e-3)


def test_a_bad_column_costs_only_its_own_interval():
    X, z, _ = rows()
    table = pd.DataFrame({"a": X[:, 0], "twice": 2 * X[:, 0], "kind": np.where(X[:, 1] > 0, "p", "q"), "y": z})
    table.loc[0, "kind"] = "r"
    model = polyak.fit(table, target="y")
    assert notes(model) == {"a": "aliased", "twice": "aliased", "kind=r": "one row"}
    assert np.isfinite(model.stderr).tolist() == [False, False, True, False]
    assert np.isnan(model.predict_interval(table)[:, 0]).tolist() == [True] + [False] * 599
    assert model.wald("kind").left_out == ("kind=r",)
    with pytest.raises(polyak.InputError, match="no error bar: kind=r"):
        model.wald("kind=r")

    table["y"] = table["y"] > 0
    table.loc[:9, ["kind", "y"]] = "r", True
    assert notes(polyak.fit(table, target="y")) == {"a": "aliased", "twice": "aliased", "kind=r": "separated"}
    table.loc[:9, "kind"] = "o"  # now the reference, from which the intercept and the other levels are measured
    assert np.isfinite(polyak.fit(table, target="y", drop=["twice"]).summary().to_dict()["stderr"]).tolist() == [
        0,
        1,
        0,
        0,
    ]


def test_a_ridge_costs_the_intervals_that_it_moves():
    X, y, _ = rows()
    model = polyak.fit(X, y, l2=[1.0, 1e-6, 1e-6], inference="robust")
    assert notes(model)["x0"] == "shrunk"
    assert model.stderr[2] > 0


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"l1": 0.01}, "l1 penalty"),
        ({"l2": 0.01}, "ridge biases"),
        ({"lower": 0}, "bound"),
        ({"inference": None}, "turned off"),
        ({"method": polyak.SGD(step=1e-3), "passes": 1}, "too far from the optimum"),
    ],
)
def test_a_model_says_why_it_has_none(options, reason):
    model = polyak.fit(*rows()[:2], **options)
    assert reason in model.why_no_errors
    assert np.isnan(model.stderr).all() and np.isnan(model.intervals()).all() and np.isnan(model.covariance).all()
    with pytest.raises(polyak.InputError, match=reason):
        model.wald("x0")


def test_rounding_error_is_not_significant():
    X = rows(3000)[0]
    assert polyak.fit(X, X @ [1.0, 2, 3]).wald("intercept").p > 0.05


def test_too_few_rows_or_too_many_parameters(monkeypatch):
    X, y, _ = rows(6)
    assert "too few" in polyak.fit(X, y).why_no_errors
    monkeypatch.setattr(request, "MEMORY_BUDGET", 100)
    with pytest.raises(polyak.InputError, match="over the limit"):
        polyak.fit(X, y, inference="robust")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"l1": 0.01, "inference": "robust"}, "l1 penalty"),
        ({"loss": "quantile", "inference": "hc0"}, "no curvature"),
        ({"cluster": np.arange(600) // 3, "inference": "classical"}, "clusters need robust"),
        ({"inference": "random_scaling", "passes": 5}, "no row is reused"),
        ({"inference": "random_scaling", "method": polyak.SGD()}, "reuses rows"),
        ({"inference": "random_scaling", "method": polyak.SAGA()}, "reuses earlier gradients"),
        ({"inference": "random_scaling", "method": "adagrad"}, 'takes method="sgd"'),
        ({"inference": "random_scaling", "method": polyak.SGD(average=False)}, "average=True"),
    ],
)
def test_refusals(options, message):
    with pytest.raises(polyak.InputError, match=message):
        polyak.fit(*rows()[:2], **options)


def test_a_saturated_table_has_classical_errors_where_no_dispersion_is_estimated():
    """They are the roots of sums of reciprocal counts, as in Woolf's formula for a log odds ratio."""
    cells = pd.DataFrame({"y": [18, 17, 15, 20], "a": list("uuvv"), "b": list("xyxy")})
    woolf = np.sqrt((1 / cells.y).sum())
    counts = polyak.fit(cells, formula="y ~ a * b", loss="poisson", inference="classical")
    shares = polyak.fit([[0.0], [1.0]], [18 / 35, 15 / 35], loss="logistic", weights=[35, 35], inference="classical")
    assert [counts.stderr[-1], shares.stderr[0]] == pytest.approx([woolf, woolf], rel=1e-4)
    for options in {"loss": "gamma", "inference": "classical"}, {"loss": "poisson"}:
        assert "too few" in polyak.fit(cells, formula="y ~ a * b", **options).why_no_errors


def scaled_quantile(level, count, seed=0, observed=np.positive, **options):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(count, 2))
    y = observed(X.sum(axis=1) + rng.normal(size=count))
    return polyak.fit(X, y, loss=polyak.Quantile(level), inference="random_scaling", **options)


def test_a_quantile_has_no_intervals_that_would_not_cover():
    for level, count in (0.99, 3000), (0.01, 3000), (0.95, 500):
        assert "beyond the quantile" in scaled_quantile(level, count).why_no_errors
    assert "beyond the quantile" in scaled_quantile(0.95, 3000, weights=0.99 ** np.arange(3000)).why_no_errors
    assert "tied at 0" in scaled_quantile(0.1, 3000, observed=lambda y: np.maximum(y, 0)).why_no_errors


def test_the_intervals_that_a_far_quantile_keeps_cover():
    low, high = np.concatenate([scaled_quantile(0.95, 3000, seed).intervals() for seed in range(50)]).T
    assert np.mean(given := low < high) > 0.9 and np.mean(((low < 1) & (high > 1))[given]) > 0.88


def test_random_scaling_has_the_published_critical_values():
    """Abadir & Paruolo's, as tabulated by Lee, Liao, Seo & Shin."""
    for level, published in ((0.8, 3.875), (0.9, 5.323), (0.95, 6.747), (0.98, 8.613)):
        assert critical_value(level) * np.sqrt(6) == pytest.approx(published, abs=2e-3)
        assert tail_chance(np.array(critical_value(level))) == pytest.approx(1 - level)


def test_minimize_gives_intervals_only_where_they_hold():
    def gradient(x, rng):
        return x - 3 + rng.normal()

    result = polyak.minimize(gradient, 0.0, polyak.SGD(step=1, decay=0.55), 400, replications=50)
    lower, upper = result.intervals()[:, 0].T
    assert np.mean((lower < 3) & (upper > 3)) >= 0.9
    assert np.sqrt(np.mean(result.stderr**2)) == pytest.approx(400**-0.5, rel=0.4)
    assert np.isnan(polyak.minimize(gradient, 0.0, polyak.SGD(step=0.01), 400).stderr).all()
    with pytest.raises(polyak.InputError, match="steps that shrink"):
        polyak.minimize(gradient, 0.0, polyak.SGD(step=0.1, decay=0), 400).intervals()


def test_a_joint_test_of_many_true_restrictions_rejects_as_often_as_it_says():
    def p_value(rng):
        return polyak.fit(rng.normal(size=(200, 30)), rng.normal(size=200)).wald(np.eye(31)[1:]).p

    rng = np.random.default_rng(0)
    assert 0.015 < np.mean([p_value(rng) < 0.05 for _ in range(300)]) < 0.09


def test_the_test_of_a_category_is_welchs_or_a_little_safer():
    from statsmodels.stats.oneway import anova_oneway

    rng, group = np.random.default_rng(1), np.arange(400) % 10
    y = 0.06 * group + rng.normal(size=400) * (1 + group / 10)
    model = polyak.fit(pd.DataFrame({"g": group, "y": y}), formula="y ~ C(g)")
    assert 1 < model.terms()["p"][0] / anova_oneway(y, group).pvalue < 1.5
