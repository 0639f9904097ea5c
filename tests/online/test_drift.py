"""Streams that forget, streams whose truth moves, and intervals that are looked at again and again."""

import pickle

import numpy as np
import pytest
import scipy.sparse as sp
import statsmodels.api as sm
from scipy import integrate, stats
from sklearn.linear_model import Lasso

import polyak
from polyak.engine.losses import Squared
from polyak.io.block import ABSENT
from polyak.solvers.stream import experts

TRUTH = np.array([1.0, -0.5, 0.25])
FORMS = pytest.mark.parametrize("method", ["auto", "diagonal"])


def stream(rows, signs=1.0, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(rows, 3))
    return X, X @ TRUTH * signs + rng.normal(size=rows)


def flipped(rows):
    return stream(rows, np.where(np.arange(rows) < rows / 2, 1, -1))


@pytest.mark.parametrize("rows", [3000, 9300])
@pytest.mark.parametrize("loss", ["squared", "logistic"])
def test_a_half_life_gives_the_fit_with_halving_weights_and_its_sandwich(loss, rows):
    X, y = stream(rows, np.linspace(1, 0.8, rows))
    y, family = (y, sm.families.Gaussian()) if loss == "squared" else (1.0 * (y > 0), sm.families.Binomial())
    weights, table = 0.5 ** (np.arange(rows)[::-1] / 700), sm.add_constant(X)
    exact = sm.GLM(y, table, family, var_weights=weights).fit()
    bread = np.linalg.inv(table.T * weights * family.variance(exact.mu) @ table)
    stderr = np.linalg.norm(bread @ table.T * weights * (y - exact.mu), axis=1)[1:]
    model = polyak.Online(loss, half_life=700).update(X, y).model
    assert (np.abs(model.coef - exact.params[1:]) < 0.3 * stderr).all()
    assert model.stderr == pytest.approx(stderr, rel=0.1)
    with pytest.raises(polyak.InputError, match="one fixed truth"):
        model.intervals(anytime=True)


def test_a_sparse_column_forgets_by_the_rows_that_pass_and_not_by_its_own():
    rng = np.random.default_rng(0)
    X = sp.csr_array(1.0 * (rng.random((8000, 3)) < 0.03))
    y = X @ TRUTH * np.repeat([1, -1], 4000) + 0.1 * rng.normal(size=8000)
    model = polyak.Online("squared", method="diagonal", half_life=500).update(X, y).model
    assert model.coef == pytest.approx(-TRUTH, abs=0.1)


@FORMS
def test_a_ridge_keeps_its_strength_under_a_half_life(method):
    model = polyak.Online("squared", method=method, half_life=1000, l2=1.0).update(*stream(8000)).model
    assert model.coef == pytest.approx(TRUTH / 2, abs=0.06)


@FORMS
def test_auto_recovers_from_a_flip_and_costs_a_steady_stream_nothing(method):
    learner = polyak.Online("squared", method=method, half_life="auto").update(*flipped(6000))
    assert learner.progressive_loss < 0.6  # the noise alone gives 0.5
    assert learner.model.coef == pytest.approx(-TRUTH, abs=0.2)  # the shortest half-life has errors of 0.06
    assert learner.predict(X := stream(5)[0]) == pytest.approx(learner.model.predict(X))
    assert learner.model.errors is None
    plain, auto = (polyak.Online("squared", method=method, half_life=h).update(*stream(6000)) for h in (None, "auto"))
    assert auto.progressive_loss == pytest.approx(plain.progressive_loss, rel=0.01)
    np.testing.assert_allclose(auto.model.intervals(anytime=True), plain.model.intervals(anytime=True))


@FORMS
@pytest.mark.parametrize("half_life", [300, "auto"])
def test_a_learner_that_forgets_resumes_exactly_however_its_rows_are_cut(tmp_path, method, half_life):
    X, y = flipped(2000)
    whole, cut = (polyak.Online("squared", method=method, half_life=half_life) for _ in range(2))
    cut.update(X[:1237], y[:1237]).save(tmp_path / "learner")
    cut = pickle.loads(pickle.dumps(polyak.Online.load(tmp_path / "learner").update(X[1237:1300], y[1237:1300])))
    assert cut.update(X[1300:], y[1300:]).model.theta == pytest.approx(whole.update(X, y).model.theta, abs=1e-9)
    assert cut.progressive_loss == pytest.approx(whole.progressive_loss)


@FORMS
def test_a_half_life_forgets_the_model_that_it_started_from(method):
    start = polyak.fit(*stream(50_000))
    learner = polyak.Online("squared", method=method, start=start, half_life=300).update(*stream(2500, -1, seed=1))
    assert learner.model.coef == pytest.approx(-TRUTH, abs=0.12)


@FORMS
def test_going_on_from_each_day_s_model_forgets_no_faster_than_the_half_life(method):
    X, y = stream(12_000, np.linspace(1, 0, 12_000))
    model = None
    for day in np.split(np.arange(len(y)), 24):
        model = polyak.Online("squared", method=method, start=model, half_life=3000).update(X[day], y[day]).model
    exact = sm.WLS(y, sm.add_constant(X), 0.5 ** (np.arange(len(y))[::-1] / 3000)).fit(cov_type="HC0")
    assert model.rows == len(y) and model.coef == pytest.approx(exact.params[1:], abs=0.01)
    assert method == "diagonal" or model.stderr == pytest.approx(exact.bse[1:], rel=0.1)


@pytest.mark.parametrize("half_life", [500, 4000, None])
def test_a_start_that_had_another_half_life_counts_as_much_as_both_leave(half_life):
    X, y = stream(10_500, np.repeat([1, -1], [10_000, 500]))
    start = polyak.Online("squared", half_life=1000).update(X[:10_000], y[:10_000]).model
    model = polyak.Online(start=start, half_life=half_life).update(X[10_000:], y[10_000:]).model
    age, later = np.arange(len(y))[::-1], half_life or np.inf
    weights = 0.5 ** (np.minimum(age, 500) / later + np.maximum(age - 500, 0) / min(later, 1000))
    assert model.coef == pytest.approx(sm.WLS(y, sm.add_constant(X), weights).fit().params[1:], abs=0.05)


@pytest.mark.parametrize("half_life", [0, 0.5, -3, np.nan, np.inf, True, "fast"])
def test_a_half_life_must_be_a_count_of_rows(half_life):
    with pytest.raises(polyak.InputError, match="`half_life` must be a number of rows"):
        polyak.Online("squared", half_life=half_life)


def test_a_slow_drift_costs_the_error_bars_and_a_steady_stream_keeps_them():
    drifting = polyak.Online("squared").update(*stream(20_000, np.linspace(1, 1.25, 20_000))).model
    assert np.isnan(drifting.intervals()).all() and "`half_life`" in drifting.why_no_errors
    assert all(polyak.Online("squared").update(*stream(8000, seed=seed)).model.errors for seed in range(10))


def test_error_bars_with_three_events_are_about_those_of_a_fit():
    y, ratios = np.isin(np.arange(2000), [400, 1800, 1950]), []
    for X in (stream(2000, seed=seed)[0] for seed in range(5)):
        ratios.append(polyak.Online("logistic").update(X, y).model.stderr / polyak.fit(X, y).stderr)
    assert np.isfinite(ratios).mean() >= 0.8 and np.nanmin(ratios) > 0.85


@FORMS
def test_a_lasso_has_the_zeros_of_the_exact_fit_on_correlated_columns(method):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 8)) + 0.7 * rng.normal(size=(20_000, 1))
    y = X[:, :3] @ [1, 1, 0.5] + rng.normal(size=len(X))
    exact, learner = Lasso(0.1).fit(X, y), polyak.Online("squared", method=method, l1=0.1).update(X, y)
    assert np.array_equal(learner.model.coef == 0, exact.coef_ == 0)
    assert learner.predict(X[:50]) == pytest.approx(exact.predict(X[:50]), abs=0.1)


def test_an_anytime_interval_ends_where_the_mixture_likelihood_ratio_reaches_twenty():
    model = polyak.fit(*stream(40), inference="classical")
    df, t = 36, (model.intervals(anytime=True)[0, 1] - model.coef[0]) / model.stderr[0]

    def weighted_ratio(shift):
        return stats.nct.pdf(t, df, shift) / stats.t.pdf(t, df) * stats.norm.pdf(shift, scale=(df / 50) ** 0.5)

    assert integrate.quad(weighted_ratio, -4, 9)[0] == pytest.approx(20, rel=1e-3)


def test_anytime_intervals_are_unbounded_at_first_and_end_under_twice_as_wide():
    assert np.isinf(polyak.fit(*stream(8)).intervals(anytime=True)).all()
    model = polyak.fit(*stream(100_000))
    ratios = np.diff(model.intervals(anytime=True)) / np.diff(model.intervals())
    assert ratios.min() > 1.5 and ratios.max() < 2


def test_the_experts_against_a_slow_twin():
    rng, gains = np.random.default_rng(0), np.array([0.0, 0.0, 0.1])
    y, blends = rng.normal(size=60), np.array([[1.0, 0.0, 0.5], [0.0, 1.0, 0.5]])
    forecasts = y[:, None] + rng.normal(size=(2, 60, 1)) * [[[2.0]], [[1.0]]]
    standing, totals = np.array([[0.0, 0, 0], [1, 0, 0], [0, 0, 0]]), np.zeros(2)
    state = experts.Panel(blends, gains, 0.05), standing, np.zeros(4), np.empty((5, 1, 4)), totals
    experts.weigh_experts(Squared().part, np.frombuffer(y.tobytes()), ABSENT, forecasts, *state)

    regrets, shares, levels, squares, start = np.zeros(3), np.eye(3)[0], np.zeros(3), [], np.array([9, 0, 0])
    for target, own in zip(y, forecasts[..., 0].T, strict=True):
        residuals = own @ blends + levels - target
        squares.append((shares @ residuals) ** 2)
        levels -= gains * residuals / (1 + gains)
        regrets += 0.6 * residuals**2 / 2 / np.mean(squares)
        regrets = np.minimum(regrets - regrets.min(), 5 + start)
        shares = np.maximum(np.exp((regrets - start).min() - (regrets - start)) - np.exp(-4), 0)
        shares /= shares.sum()
    assert standing == pytest.approx(np.array([regrets, shares, levels])) and shares[0] < 0.5
    assert totals == pytest.approx([60, sum(squares) / 2])
