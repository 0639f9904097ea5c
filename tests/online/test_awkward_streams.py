"""Streams and budgets of passes, on data that could mislead them, against exact fits by statsmodels."""

import numpy as np
import polars as pl
import pytest
import statsmodels.api as sm
from scipy import sparse
from sklearn.metrics import mean_tweedie_deviance

import polyak


def parameters(model):
    return np.r_[model.intercept, model.coef]


@pytest.mark.parametrize("difference", [1e-2, 1e-3])
@pytest.mark.parametrize("route", ["stream", "one pass", "going on"])
def test_an_effect_of_the_difference_between_two_columns_is_not_shrunk(route, difference):
    rng = np.random.default_rng(0)
    common, own = rng.normal(size=(2, 20_000))
    X, y = np.c_[common, common + difference * own], own > rng.logistic(size=len(own))
    if route == "one pass":
        model = polyak.fit(X, y, passes=1)
    else:
        first = 5000 * (route == "going on")
        start = polyak.fit(X[:first], y[:first]) if first else None
        model = polyak.Online("logistic", start=start).update(X[first:], y[first:]).model
    exact = sm.Logit(y, sm.add_constant(X)).fit(disp=0)
    assert (np.abs(parameters(model) - exact.params) < exact.bse).all()


def test_a_stream_finds_the_effect_of_a_duration_from_start_and_end_times():
    rng = np.random.default_rng(1)
    start, minutes = 1.7e9 + rng.uniform(0, 1e8, 3000), rng.exponential(size=3000)
    model = polyak.Online("squared").update(np.c_[start, start + 60 * minutes], minutes + rng.normal(size=3000)).model
    np.testing.assert_allclose(60 * model.coef, [-1, 1], atol=0.06)


def test_a_stream_with_rare_events_lands_on_the_exact_fit():
    rng = np.random.default_rng(2)
    X, y = rng.normal(size=(100_000, 15)), rng.logistic(size=100_000) > 7
    model = polyak.Online("logistic").update(X, y).model
    exact = sm.Logit(y, sm.add_constant(X)).fit(disp=0, cov_type="HC0")
    assert (np.abs(parameters(model) - exact.params) < 0.4 * exact.bse).all()
    assert (model.stderr > 0.95 * exact.bse[1:]).all()


def test_a_stream_gives_no_intervals_beside_filled_gaps():
    rng = np.random.default_rng(3)
    age, noise, other = rng.normal(size=(3, 1000))
    weight = age + other
    table = pl.DataFrame({"age": age, "weight": np.where(rng.random(1000) < 0.3, np.nan, weight)})
    assert "filled gaps" in polyak.Online("squared").update(table, weight + noise).model.why_no_errors


@pytest.mark.parametrize("passes", [1, 3, 6, 8, 12])
@pytest.mark.parametrize("outlier", [100, 1e12])
@pytest.mark.parametrize("rows", [1500, 20_000])
def test_a_quantile_is_found_within_any_budget_of_passes(rows, outlier, passes):
    rng = np.random.default_rng(4)
    X = rng.normal(size=(rows, 2))
    y, is_far = X @ [1, 2] + rng.normal(size=rows), rng.random(rows) < 0.03
    exact = sm.QuantReg(np.where(is_far, 100, y), sm.add_constant(X)).fit(0.9)
    model = polyak.fit(X, np.where(is_far, outlier, y), loss=polyak.Quantile(0.9), passes=passes)
    assert model.passes <= passes
    assert (np.abs(parameters(model) - exact.params) < exact.bse).all()


@pytest.mark.parametrize("passes", [3, 6, 8, 12])
def test_more_passes_do_not_spoil_a_hinge_fit(passes):
    rng = np.random.default_rng(5)
    X = rng.normal(size=(20_000, 2))
    y = X @ [1, 2] + rng.normal(size=len(X)) > 1

    def hinge(model):
        return np.maximum(0, 1 - (2 * y - 1) * (X @ model.coef + model.intercept)).mean()

    assert hinge(polyak.fit(X, y, loss="hinge", passes=passes)) <= hinge(polyak.fit(X, y, loss="hinge", passes=1))


@pytest.mark.parametrize("mean", [3, 100])
@pytest.mark.parametrize("route", ["matrix", "frame", "going on", "saved"])
def test_the_rounding_of_a_sum_in_float32_is_not_fitted(route, mean, tmp_path):
    rng = np.random.default_rng(0)
    X = rng.normal(mean, size=(50_000, 3)).astype(np.float32)
    X[:, 2] = X[:, 0] + X[:, 1]
    y = X[:, 0] - X[:, 1] + rng.normal(size=len(X))
    rows = pl.DataFrame(X) if route == "frame" else X
    learner = polyak.Online("squared").update(rows[:5000], y[:5000])
    if route == "going on":
        learner = polyak.Online(start=polyak.fit(X[:5000], y[:5000]))
    elif route == "saved":
        learner.save(tmp_path / "learner.polyak")
        learner = polyak.Online.load(tmp_path / "learner.polyak")
    exact = sm.OLS(y, sm.add_constant(X[:, :2].astype(float))).fit().params
    assert learner.update(rows[5000:], y[5000:]).model.coef == pytest.approx([*exact[1:], 0], abs=0.02)


@pytest.mark.parametrize("store", [np.asarray, pl.DataFrame])
@pytest.mark.parametrize(("sigma", "share"), [(0.5, 0.2), (2, 1)], ids=["mostly zero", "skewed"])
def test_the_rounding_of_a_sum_is_not_fitted_where_the_usual_value_has_little(sigma, share, store):
    for rng in map(np.random.default_rng, range(3)):
        X = (rng.lognormal(0, sigma, (12_000, 3)) * (rng.random((12_000, 3)) < share)).astype(np.float32)
        X[:, 2] = X[:, 0] + X[:, 1]
        learner = polyak.Online("squared").update(store(X), X[:, 0] + rng.normal(size=len(X)))
        assert np.abs(learner.model.coef).max() < 2


def test_one_row_with_a_code_for_a_number_does_not_drag_a_classifier():
    rng = np.random.default_rng(0)
    X = rng.normal(size=(2000, 1)) + 0.3 * rng.normal(size=(2000, 5))
    y = 2 * X[:, 0] - X[:, 1] > rng.logistic(size=2000)
    X[1100, 0], y[1100] = 999_999, False
    learner = polyak.Online("logistic")
    learner.update(X[:1100], y[:1100])
    before = learner.model.score(X[1200:], y[1200:])["loss"]
    learner.update(X[1100:1200], y[1100:1200])
    assert learner.model.score(X[1200:], y[1200:])["loss"] < 1.02 * before


@pytest.mark.parametrize(("rows", "columns", "seed"), [(1000, 5, 0), (200, 50, 0), (200, 50, 1)])
def test_outliers_under_a_log_link_leave_the_rows_learnt_with_sane_predictions(rows, columns, seed, tmp_path):
    rng = np.random.default_rng(seed)
    logs = rng.normal(size=(rows, columns))
    X, y = np.exp(2 * logs), rng.poisson(np.exp(1 + logs @ rng.normal(size=columns) / columns**0.5))
    learner = polyak.Online("poisson")
    for stop in range(10, rows + 1, 10):
        learner.update(X[stop - 10 : stop], y[stop - 10 : stop])
        assert learner.margins(X[:stop]).max() < np.log(y.max()) + 8
        if stop == rows - 30:
            learner.save(tmp_path / "model")
            learner = polyak.Online.load(tmp_path / "model")
    assert learner.model.theta == pytest.approx(polyak.Online("poisson").update(X, y).model.theta)


def test_softmax_that_outgrows_the_full_form_at_once_does_not_run_away():
    rng = np.random.default_rng(0)
    X, levels = rng.lognormal(size=(600, 38)), rng.integers(12, size=(600, 40))
    y = (np.log(X[:, :6]) + rng.gumbel(size=(600, 6))).argmax(axis=1)
    table = pl.DataFrame(X).hstack(pl.DataFrame({f"g{j}": levels[:, j].astype(str) for j in range(40)}))
    assert polyak.Online("softmax", classes=range(6)).update(table, y).model.score(table, y)["loss"] < 1.2


def test_one_pass_of_softmax_under_a_weak_ridge_does_not_run_away():
    rng = np.random.default_rng(0)
    X = sparse.csr_array(rng.random((1500, 2000)) * (rng.random((1500, 2000)) < 0.02))
    y = (X @ rng.normal(size=(2000, 10)) + np.arange(10) + rng.gumbel(size=(1500, 10))).argmax(axis=1)
    assert polyak.fit(X, y, loss="softmax", passes=1, l2=1e-5).score(X, y)["loss"] < 0.5


@pytest.mark.parametrize("classes", [2, 3])
def test_a_classifier_keeps_a_far_row_on_its_side(classes):
    for rng in map(np.random.default_rng, range(4)):
        X, y = rng.normal(size=(1000, 5)), rng.integers(classes, size=1000)
        learner = polyak.Online("softmax" if classes > 2 else "logistic", classes=range(classes))
        X[512, 0] = 999_999
        y[512] = learner.update(X[:512], y[:512]).model.classify(X[512:513])[0]
        for stop in range(528, 1000, 16):
            learner.update(X[stop - 16 : stop], y[stop - 16 : stop])
            assert learner.model.score(X[:stop], y[:stop])["loss"] < 1.05 * np.log(classes)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("method", ["auto", "diagonal"])
def test_overdispersed_counts_with_skewed_columns_are_learnt_better_than_by_a_constant(method, seed):
    rng = np.random.default_rng(seed)
    sizes = rng.lognormal(4, 2, (300, 1))
    counts = rng.poisson(sizes * rng.lognormal(size=(300, 21))).astype(float)
    X, y = counts[:, 1:], counts[:, 0]
    model = polyak.Online("poisson", method=method).update(X, y).model
    assert model.score(X, y)["loss"] < np.mean(y * np.log(np.maximum(y, 1) / y.mean()))


def growing_panel(seed):
    """Shops by month. Stock is heavy-tailed, and in the second half it runs down while sales rise."""
    rng = np.random.default_rng(seed)
    shop, age = np.tile(np.arange(300), 24), np.repeat(np.linspace(0, 1, 24), 300)
    size, boom = rng.lognormal(5, 1.3, 300)[shop], np.maximum(2 * age - 1, 0)
    stock = 6 * size * np.exp(rng.normal(0, 0.1, len(shop)) - boom)
    sales = rng.poisson(size * np.exp(rng.normal(0, 0.2, len(shop)) + boom))
    return pl.DataFrame({"shop": [f"s{own}" for own in shop], "stock": stock, "y": sales})


def rising_posts(seed):
    """Posts with three tags each, whose likes and shares rise a thousandfold."""
    rng = np.random.default_rng(seed)
    reach = np.exp(np.linspace(2, 9, 6000) + rng.normal(size=6000))
    tags = {name: [f"t{own}" for own in rng.integers(1000, size=6000)] for name in "abc"}
    return pl.DataFrame(tags | {"shares": reach * rng.lognormal(0, 0.3, 6000), "y": rng.poisson(3 * reach)})


@pytest.mark.parametrize(
    ("rows", "loss"), [(growing_panel, "tweedie"), (rising_posts, "poisson"), (rising_posts, "tweedie")]
)
@pytest.mark.parametrize("seed", range(2))
def test_a_wide_stream_of_large_counts_in_time_order_ends_better_than_a_constant(rows, loss, seed):
    table = rows(seed)
    y, power = table["y"].to_numpy(), 1 if loss == "poisson" else 1.5
    ours = mean_tweedie_deviance(y, polyak.Online(loss).update(table, "y").predict(table), power=power)
    assert ours < 0.9 * mean_tweedie_deviance(y, np.full(len(y), y.mean()), power=power)


def test_a_slope_that_steepens_still_answers_to_an_outlier_long_before():
    rng = np.random.default_rng(0)
    x = rng.normal(size=6000)
    y = rng.poisson(20 * np.exp(x * np.linspace(0, 1.5, 6000)))
    x[500] = 300
    assert polyak.Online("poisson", method="diagonal").update(x[:, None], y).predict([[300.0]])[0] < 20 * y.max()


def test_a_wide_stream_of_large_counts_does_not_depend_on_its_chunks_or_on_being_saved(tmp_path):
    table, learner = rising_posts(0), polyak.Online("poisson")
    for part in table[:5500].iter_slices(1100):
        learner.update(part, "y").save(tmp_path / "model")
        learner = polyak.Online.load(tmp_path / "model")
    for row in table[5500:].iter_rows(named=True):
        learner.update_one(row, "y")
    assert learner.margins(table) == pytest.approx(polyak.Online("poisson").update(table, "y").margins(table))


@pytest.mark.parametrize("loss", ["quantile", "huber"])
def test_the_large_levels_of_a_skewed_target_are_reached(loss):
    rng = np.random.default_rng(0)
    levels = rng.integers(300, size=15_000)
    y = rng.lognormal(20, 2, 300)[levels] * rng.lognormal(0, 0.2, len(levels))
    table = pl.DataFrame({"level": levels.astype(str), "y": y})
    errors = polyak.Online(loss).update(table, "y").predict(table) - y
    assert np.abs(errors).mean() < 0.4 * np.abs(y - np.median(y)).mean()


def test_a_stream_that_outgrows_the_full_form_at_once_still_measures_its_target():
    rng = np.random.default_rng(0)
    table = pl.DataFrame({f"g{j}": rng.integers(10, size=300).astype(str) for j in range(150)})
    learner = polyak.Online("huber").update(table, rng.normal(0, 1000, 300))
    assert learner.model.loss.delta == pytest.approx(1345, rel=0.3)


def test_least_squares_recovers_when_a_column_that_was_constant_but_for_rounding_varies():
    rng = np.random.default_rng(0)
    price = rng.integers(500, 9000, 20_000) / 100
    rate = np.r_[np.full(10_000, 0.1), rng.choice([0.1, 0.2, 0.3], 10_000)]
    X, y = np.c_[price, 1 - price * (1 - rate) / price], 0.05 * price + 5 * rate + rng.normal(size=20_000)
    exact = sm.OLS(y, sm.add_constant(X)).fit()
    assert (np.abs(parameters(polyak.Online("squared").update(X, y).model) - exact.params) < 0.3 * exact.bse).all()


@pytest.mark.parametrize("route", ["stream", "one pass"])
def test_small_rates_weighted_by_exposure_give_the_exact_fit(route):
    rng = np.random.default_rng(0)
    X, days = rng.normal(size=(20_000, 3)), rng.uniform(2e4, 1e5, 20_000)
    claims = rng.poisson(1e-6 * days * np.exp(X[:, 0] / 2))
    exact = sm.GLM(claims, sm.add_constant(X), sm.families.Poisson(), exposure=days).fit()
    if route == "stream":
        model = polyak.Online("poisson").update(X, claims / days, weights=days).model
    else:
        model = polyak.fit(X, claims / days, weights=days, loss="poisson", passes=1)
    assert np.all(np.abs(parameters(model) - exact.params) < 0.3 * exact.bse)


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
@pytest.mark.parametrize("method", ["auto", "diagonal"])
@pytest.mark.parametrize("quiet", [0, 300])
def test_a_stream_of_small_rates_does_not_depend_on_their_unit(loss, method, quiet):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(20_000, 3))
    y = rng.poisson(0.1 * np.exp(X[:, 0] / 2)) * (np.arange(len(X)) >= quiet)
    counted, tiny = (polyak.Online(loss, method=method).update(X, unit * y).model for unit in (1, 1e-6))
    assert tiny.coef == pytest.approx(counted.coef, abs=0.05)
    assert tiny.intercept - np.log(1e-6) == pytest.approx(counted.intercept, abs=0.1)


@pytest.mark.parametrize("loss", ["poisson", "tweedie"])
@pytest.mark.parametrize("levels", [400, 100_000])
def test_small_rates_are_learnt_when_levels_outgrow_a_stream_before_its_first_event(loss, levels):
    rng = np.random.default_rng(0)
    x, level = rng.normal(size=20_000), [f"l{own}" for own in rng.integers(0, levels, 20_000)]
    y = rng.poisson(0.1 * np.exp(x / 2)) * (np.arange(len(x)) >= 600)
    frames = (pl.DataFrame({"y": unit * y, "x": x, "level": level}) for unit in (1.0, 1e-6))
    counted, tiny = (polyak.Online(loss, formula="y ~ x + level").update(own).predict(own.drop("y")) for own in frames)
    assert np.abs(np.log(tiny / 1e-6 / counted)).mean() < 0.1


@pytest.mark.parametrize("is_listed", [False, True])
def test_a_number_that_is_first_logged_late_gets_its_slope_at_once(is_listed, tmp_path):
    rng = np.random.default_rng(0)
    x, z = rng.normal(size=(2, 22_000))
    z[20_600] = 3.0  # the first value fills the gaps, so one far from the mean ties the number to its flag
    rows = pl.DataFrame({"x": x, "z": z, "y": x + 2 * z + rng.normal(size=len(x))})
    early, late = rows[:20_600], rows[20_600:]
    early = early.with_columns(z=np.nan) if is_listed else early.drop("z")
    whole, parts = (polyak.Online("squared").update(early if is_listed else early.to_dicts(), "y") for _ in range(2))
    for part in (late[:2], late[2:30], late[30:]):
        parts.update(part.to_dicts()).save(tmp_path / "learner")
        parts = polyak.Online.load(tmp_path / "learner")
    model = whole.update(late.to_dicts()).model
    assert model.coef[model.names.index("z")] == pytest.approx(2, abs=0.15)
    assert parts.model.coef == pytest.approx(model.coef, abs=1e-8)
