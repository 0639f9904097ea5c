"""What a user does with a formula: its functions, its sources, its faces and its mistakes."""

import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf
from sklearn.model_selection import cross_val_score

import polyak
from polyak.cli import run
from polyak.engine.losses import LOSSES
from polyak.estimators import Classifier, Regressor
from polyak.model.statefile import read_state, write_state


def table(rows=400):
    rng = np.random.default_rng(1)
    x, z = rng.uniform(0.5, 4, rows), rng.normal(size=rows)
    columns = {"x": x, "z": z, "n": rng.integers(0, 4, rows), "flag": rng.random(rows) < 0.4}
    columns |= {name: rng.choice(list(levels), rows) for name, levels in {"g": "abc", "h": "pq", "k": "uv"}.items()}
    columns["t"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(30 * rng.integers(0, 17_000, rows), "min")
    return pd.DataFrame(columns | {"y": np.exp(2 + 0.3 * x + 0.2 * z + 0.3 * rng.normal(size=rows))})


FRAME = table()
GAPPY = FRAME.assign(x=FRAME.x.mask(FRAME.index % 9 == 0), g=FRAME.g.mask(FRAME.index % 7 == 0))
RICH = "log(y) ~ poly(x, 3)*C(g, ref='b') + g:h:k + bins(z, [-1, 0.5]) + weekday(t) + I(z**2 / x):C(flag) + C(n)"


def assert_same(model, other):
    assert (model.formula, model.names) == (other.formula, other.names)
    np.testing.assert_allclose(model.theta, other.theta, rtol=1e-6, atol=1e-8)


def fitted_values(formula, frame=FRAME):
    return smf.ols(formula, frame).fit().fittedvalues


# Functions


def test_poly_is_the_orthonormal_basis_of_the_fit_even_for_years():
    frame = FRAME.assign(year=2000 + 5 * FRAME.x)
    basis, triangle = np.linalg.qr(np.vander(frame.x - frame.x.mean(), 6, increasing=True))
    expected = (basis * np.sign(np.diag(triangle))).T[1:] @ frame.y
    batches = (frame.sort_values("year")[k : k + 3] for k in range(0, len(frame), 3))
    for model in (polyak.fit(data, formula="y ~ poly(year, 5)") for data in (frame, batches)):
        np.testing.assert_allclose(model.coef, expected, rtol=1e-7)
        np.testing.assert_allclose(model.predict(frame[:5]), model.predict(frame)[:5])


def test_raw_polynomials_are_powers():
    model = polyak.fit(FRAME, formula="y ~ poly(x, 2, raw=True)")
    np.testing.assert_allclose(model.coef, np.polyfit(FRAME.x, FRAME.y, 2)[1::-1])


def test_bands_hold_their_lower_edge():
    model = polyak.fit(FRAME, formula="y ~ 0 + bins(n, [1, 3])")
    assert [name.split("=")[1] for name in model.names] == ["(-inf, 1)", "[1, 3)", "[3, inf)"]
    np.testing.assert_allclose(model.coef, FRAME.y.groupby(FRAME.n.map({0: 0, 1: 1, 2: 1, 3: 2})).mean())


@pytest.mark.parametrize(("part", "first"), [("hour", "0"), ("weekday", "Mon"), ("month", "Jan"), ("year", "2024")])
def test_parts_of_a_date_are_categories_in_their_own_order(part, first):
    model = polyak.fit(FRAME.astype({"t": str}), formula=f"y ~ {part}(t) - 1")
    assert model.names[0] == f"{part}(t)={first}"
    np.testing.assert_allclose(
        model.coef, FRAME.y.groupby(getattr(FRAME.t.dt, part.replace("weekday", "day_of_week"))).mean()
    )


def test_dates_can_be_compared():
    model = polyak.fit(FRAME, formula="y ~ I(t >= '2024-07-01' & !(hour(t) < 9))")
    late = (FRAME.t >= "2024-07-01") & (FRAME.t.dt.hour >= 9)
    assert model.coef[0] == pytest.approx(FRAME.y[late].mean() - FRAME.y[~late].mean())


def test_a_reference_is_held_at_zero_in_crosses_too():
    model = polyak.fit(FRAME, formula="y ~ C(g, ref='b') * C(n, ref=2)")
    theirs = smf.ols("y ~ C(g, Treatment('b')) * C(n, Treatment(2))", FRAME).fit().params
    assert model.names[:3] == ["g=a", "g=c", "n=0"]
    np.testing.assert_allclose(np.sort(model.coef), np.sort(theirs[1:]))


def test_any_name_can_be_written():
    names = ["unit price", "a`b\\", "class", "Sepal.Length", "and", "1st", "größe", "log(x)", "a~b", ""]
    frame = pl.DataFrame(dict(zip(names, np.random.default_rng(0).normal(size=(10, 50)), strict=True)))
    model = polyak.fit(frame, target="a~b", numeric=[""])
    assert model.formula.startswith("`a~b` ~ `unit price` + `a\\`b\\\\` + class + Sepal.Length + `and` + `1st` + größe")
    assert_same(polyak.fit(frame, formula=model.formula), model)


def test_the_dot_is_every_column_without_a_role_that_could_be_a_feature():
    frame = FRAME.assign(id=np.arange(400), w=1.0)
    model = polyak.fit(frame, formula="log(y) ~ . - t - k + C(n) + x:h", weights="w", drop=["flag"])
    assert model.formula == "log(y) ~ x + z + C(n) + g + h + x:h"


def test_a_formula_may_have_thousands_of_terms():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(5, 1500))).add_prefix("c")
    model = polyak.fit(frame, target="c0", l2=1)
    assert_same(polyak.fit(frame, formula=model.formula, l2=1), model)


# The model


def test_every_source_gives_one_model_which_survives_its_file(tmp_path):
    model, ordered = polyak.fit(GAPPY, formula=RICH), GAPPY.sort_values(["x", "g"], na_position="first")
    ordered.to_csv(tmp_path / "t.csv", index=False)
    batches = (ordered[k : k + 30] for k in range(0, 400, 30))  # in the first, x has no value at all
    for data in (tmp_path / "t.csv", dd.from_pandas(GAPPY, 3), batches):
        assert_same(polyak.fit(data, formula=RICH), model)
    assert_same(polyak.fit(GAPPY, formula=model.formula), model)
    model.save(tmp_path / "m")
    loaded = polyak.load(tmp_path / "m")
    assert_same(loaded, model)
    np.testing.assert_allclose(loaded.predict(ordered.drop(columns="y")), model.predict(tmp_path / "t.csv"))
    assert loaded.score(tmp_path / "t.csv") == pytest.approx(model.score(GAPPY))


def test_a_transformed_target_is_scored_from_raw_rows():
    model = polyak.fit(FRAME, formula="log(y) ~ x")
    assert model.score(FRAME)["rmse"] == pytest.approx(np.std(np.log(FRAME.y) - fitted_values("np.log(y) ~ x")))
    assert model.score(FRAME, "y") == model.score(FRAME) == pytest.approx(model.score(FRAME, np.log(FRAME.y)))
    model = polyak.fit(FRAME, formula="I(y > 15) ~ x")
    assert model.loss.name == "logistic"
    assert model.score(FRAME)["accuracy"] == pytest.approx(np.mean((model.margins(FRAME) > 0) == (FRAME.y > 15)))


@pytest.mark.parametrize("options", [{}, {"intercept": False}, {"l2": 0.1}, {"hash_bits": 4}], ids=str)
def test_the_formula_that_polyak_chose_gives_the_same_model(options):
    chosen = {"target": "y", "categorical": ["n"], "interactions": [("g", "h"), ("n", "z"), ("x", "flag")]}
    model = polyak.fit(GAPPY, **chosen, **options)
    assert model.formula.startswith("y ~ x + z + flag + t + x:flag + C(n) + g + h + k + g:h + z:C(n)")
    assert_same(polyak.fit(GAPPY, formula=model.formula, **options), model)


def test_a_stream_and_a_matrix_have_a_formula_if_they_have_names():
    learner = polyak.Online("squared", categorical=["n"]).update(FRAME[["x", "n", "y"]], "y")
    assert learner.model.formula.endswith("~ x + C(n)")
    assert polyak.fit(FRAME[["x"]].to_numpy(), FRAME.y).formula is None


def test_a_formula_gets_no_penalty_that_was_not_asked_for():
    frame = FRAME[["x", "y"]].assign(shop=[f"s{k % 80}" for k in range(400)])
    chosen, exact = polyak.fit(frame, target="y"), polyak.fit(frame, formula="y ~ x + shop")
    assert np.any(chosen.l2) and not np.any(exact.l2)
    np.testing.assert_allclose(exact.predict(frame), fitted_values("y ~ x + shop", frame))
    again = polyak.fit(frame, formula=chosen.formula)
    np.testing.assert_allclose(again.predict(frame), chosen.predict(frame), rtol=1e-3)


def test_a_penalty_treats_levels_alike_and_can_spare_a_term():
    one, other = (polyak.fit(FRAME, formula=f"y ~ C(g, ref='{ref}')*h*x", l2=0.1, tol=1e-12) for ref in "ac")
    np.testing.assert_allclose(one.predict(FRAME), other.predict(FRAME), rtol=1e-5)
    spared = polyak.fit(FRAME, formula="y ~ poly(x, 2) + z", l1=1e3, exempt=["poly(x, 2)"])
    np.testing.assert_allclose(spared.predict(FRAME), fitted_values("y ~ x + I(x**2)"), rtol=1e-4)


@pytest.mark.parametrize("loss", sorted({*LOSSES} - {"ridged_logistic"}))
def test_every_loss_fits_as_if_the_table_held_the_derived_columns(loss):
    left = "I(y > 15)" if LOSSES[loss].classifies or loss == "binomial" else "sqrt(y)"
    by_hand = pd.DataFrame({"a": np.log(FRAME.x), "g": FRAME.g, "y": FRAME.y > 15 if "I" in left else FRAME.y**0.5})
    model = polyak.fit(FRAME, formula=f"{left} ~ log(x) + g", loss=loss, l2=0.01)
    np.testing.assert_allclose(model.theta, polyak.fit(by_hand, target="y", loss=loss, l2=0.01).theta, atol=1e-9)


def test_columns_that_are_not_named_are_not_read():
    frame = pl.from_pandas(FRAME[["x", "y"]]).with_columns(bad=pl.lit([1, 2]), worse=np.inf)
    assert polyak.fit(frame, formula="y ~ x").names == polyak.fit(frame, formula="y ~ . - bad - worse").names == ["x"]


def test_a_matrix_of_new_rows_has_its_columns_in_the_order_of_the_table():
    model = polyak.fit(FRAME, formula="y ~ x + bins(z, [0])")
    np.testing.assert_array_equal(model.predict(FRAME[["x", "z"]].to_numpy()), model.predict(FRAME))


def test_a_column_with_a_role_can_be_in_a_term_too():
    model = polyak.fit(FRAME, formula="n ~ log(x)", loss="poisson", exposure="x", tol=1e-12)
    assert model.coef[0] == pytest.approx(smf.poisson("n ~ np.log(x)", FRAME).fit(disp=0).params.iloc[1] - 1, abs=1e-5)
    assert model.predict(FRAME).mean() == pytest.approx(FRAME.n.mean())


def test_gaps_leave_the_coefficients_to_the_complete_rows():
    model, complete = polyak.fit(GAPPY, formula="y ~ x + log(x) + I(z / x)"), GAPPY.dropna(subset="x")
    np.testing.assert_allclose(model.predict(complete), fitted_values("y ~ x + np.log(x) + I(z / x)", complete))
    assert [name for name in model.encoding.names() if "missing" in name] == ["x=(missing)"]
    assert model.predict(GAPPY)[GAPPY.x.isna()].mean() == pytest.approx(GAPPY.y[GAPPY.x.isna()].mean())


@pytest.mark.parametrize("right", ["I(n - 1):g", "g:h", "I(g == 'a') + x:z"])
def test_gaps_are_found_in_a_column_that_has_no_term_of_its_own(right):
    model = polyak.fit(GAPPY, formula=f"y ~ {right}", missing="drop")
    complete = GAPPY.dropna(subset=["g", "x"] if "x" in right else "g")
    assert model.rows == len(complete)
    np.testing.assert_allclose(model.predict(complete), fitted_values(f"y ~ {right}", complete))
    with pytest.raises(polyak.InputError, match="gaps in"):
        polyak.fit(GAPPY, formula=f"y ~ {right}", missing="error")


def test_cells_that_no_row_has_cost_no_other_cell_its_effect():
    frame = FRAME[(FRAME.g != "a") | (FRAME.h == "q") & (FRAME.k == "v")]
    model = polyak.fit(frame, formula="y ~ h + g:h:k")
    np.testing.assert_allclose(model.predict(frame), frame.groupby(["g", "h", "k"]).y.transform("mean"))


def test_the_left_side_needs_no_value_in_a_row_of_weight_zero():
    frame = FRAME.assign(amount=FRAME.n * FRAME.x)
    claims = frame[frame.n > 0]
    model = polyak.fit(frame, formula="I(amount / n) ~ g", loss="gamma", weights="n")
    totals = claims.groupby("g")[["amount", "n"]].transform("sum")
    np.testing.assert_allclose(model.predict(claims), totals.amount / totals.n, rtol=1e-3)
    assert model.score(frame) == pytest.approx(model.score(claims))
    with pytest.raises(polyak.InputError, match="where amount / n is not a finite number"):
        polyak.fit(frame, formula="I(amount / n) ~ g", weights="x")


def test_new_rows_are_checked_as_those_of_the_fit_were():
    model = polyak.fit(FRAME, formula="y ~ log(x) + g:h")
    with pytest.raises(polyak.InputError, match=r"'x' has 0.0 in row 0, where log\(x\) is not a finite number"):
        model.predict(FRAME.assign(x=0.0))
    with pytest.warns(polyak.UnseenLevelWarning, match="'g:h' in 400 of the rows, such as 'new:"):
        model.predict(FRAME.assign(g="new"))


@pytest.mark.parametrize("call", ["print(x)", "exp(y)", "x", "poly(x, 2)"])
def test_a_file_can_hold_no_other_call(call, tmp_path):
    polyak.fit(FRAME, formula="y ~ log(x)").save(tmp_path / "m")
    encoding = (state := read_state(tmp_path / "m"))["model"]["encoding"]
    encoding["derived"][0]["name"] = encoding["terms"][0]["column"] = call
    write_state(tmp_path / "m", state)
    with pytest.raises(polyak.InputError, match="damaged"):
        polyak.load(tmp_path / "m")


# Faces


def test_a_path_and_the_command_line_take_a_formula(tmp_path):
    formula, file, saved = "log(y) ~ log(x)*g", str(tmp_path / "t.csv"), str(tmp_path / "m")
    FRAME.to_csv(file, index=False)
    assert run(["fit", file, "--formula", formula, "--output", saved]) == 0
    assert_same(polyak.load(saved), polyak.fit(FRAME, formula=formula))
    path = polyak.path(file, formula=formula, penalty="l2", strengths=[1.0, 1e-10], folds=None, tol=1e-12)
    np.testing.assert_allclose(path.models[-1].predict(FRAME), polyak.load(saved).predict(FRAME), rtol=1e-5)


def test_in_an_estimator_the_left_side_only_names_y():
    X, expected = FRAME.drop(columns="y"), fitted_values("y ~ np.log(x)*g")
    for formula, data in [("log(x)*g", X), ("~ log(x)*g", X), ("y ~ log(x)*g", X), ("y ~ log(x)*g", FRAME)]:
        np.testing.assert_allclose(Regressor(formula=formula).fit(data, FRAME.y).predict(data), expected)
    assert Regressor(formula="y ~ .").fit(FRAME[["x", "y"]], FRAME.y).model_.formula == "y ~ x"
    assert cross_val_score(Classifier(formula="poly(x, 2) + z"), X, FRAME.y > 15, cv=2).min() > 0.65
    assert not hasattr(Regressor(formula="x"), "partial_fit")
    with pytest.raises(polyak.InputError, match="TransformedTargetRegressor"):
        Regressor(formula="log(y) ~ x").fit(X, FRAME.y)


# Mistakes

MISTAKES = {
    "y ~ x + log(n)": "column 'n' has 0.0 in row",
    "sqrt(z) ~ x": "where sqrt(z) is not a finite number",
    "y ~ I(x / n > 1)": "where x / n is not a finite number",
    "y ~ x + log(g)": "log(g) needs numbers, but column 'g' is a category",
    "log(g) ~ x": "log(g) needs numbers",
    "y ~ hour(x)": "hour(x) needs a column of dates",
    "y ~ x + log(flga)": "no column 'flga' (in the formula's term log(flga)); did you mean 'flag'?",
    "y ~ . - w": "no column 'w' (which the formula removes)",
    "y ~ z + np.log(x)": "term 'np.log(x)' is faulty: there is no function np.log(); did you mean log()?",
    "y ~ I(x.sum())": "x.sum() cannot be used",
    "y ~ x^2": "is written I(x ** 2)",
    "y ~ x > 1": "inside I()",
    "y ~ I(x:z)": "a colon",
    "y ~ unit price": "backquotes",
    "y ~ g + log(x": "term 'log(x' is faulty: its brackets do not match",
    "y ~ x +": "lacks a term",
    "y ~ x + (1 | g)": "write re(g) for random effects",
    "y ~ offset(x)": "the option `offset`",
    "y ~ C(g, ref='d')": "names a level that no row has; there are 'a', 'b', 'c'",
    "y ~ C(g, ref='a') + C(g, ref='b'):x": "two references",
    "y ~ poly(n, 4)": "needs over 4 distinct values, but has 4",
    "y ~ poly(x, deg=2)": "it is called as poly(x, degree=",
    "y ~ poly(x, 1.5)": "`degree` cannot be 1.5",
    "y ~ bins(x, [2, 1])": "rising order",
    "y ~ y + x": "on both sides",
    "y + z ~ x": "the left side is one column or one call",
    "x + z": "there is no target",
}


@pytest.mark.parametrize("formula", MISTAKES)
def test_an_error_points_at_the_faulty_term(formula):
    with pytest.raises(polyak.InputError, match=re.escape(MISTAKES[formula])):
        polyak.fit(FRAME, formula=formula)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: polyak.fit(FRAME, "y ~ x"), "write formula='y ~ x'"),
        (lambda: polyak.fit(FRAME, target="y~x"), "write formula='y~x', or --formula"),
        (lambda: polyak.fit("y ~ x", FRAME), "write formula='y ~ x'"),
        (lambda: polyak.fit("y ~ x", data=FRAME), "write formula='y ~ x'"),
        (lambda: polyak.path("y ~ x", data=FRAME), "write formula='y ~ x'"),
        (lambda: polyak.Online("y ~ x"), "write formula='y ~ x'"),
        (lambda: polyak.fit(formula="y ~ x"), "give the data"),
        (lambda: polyak.fit(formula="y ~ nothing", data=FRAME), "no column 'nothing'"),
        (lambda: polyak.fit(FRAME, FRAME.y, formula="y ~ x"), "give the target once"),
        (lambda: polyak.fit(FRAME, target="y", formula="x + log(y)"), "'y' is the target"),
        (lambda: polyak.fit(FRAME, formula="y ~ x", drop=["x"]), "but the formula uses it"),
        (lambda: polyak.fit(FRAME, formula="y ~ x", interactions=[("x", "z")]), "write each pair in the formula"),
        (lambda: polyak.fit(iter([FRAME]), formula="y ~ x:flag"), r"write C\(flag\)"),
        (lambda: polyak.fit(np.eye(3), np.ones(3), formula="x0"), "needs named columns"),
        (lambda: polyak.Online("squared", formula="y ~ s(x)"), "cannot choose how far to shrink"),
    ],
)
def test_what_cannot_go_with_a_formula_is_refused(call, message):
    with pytest.raises(polyak.InputError, match=message):
        call()


def test_ids_too_long_for_a_float_are_not_merged_by_their_use_as_a_number():
    rng = np.random.default_rng(0)
    data = pl.DataFrame({"g": 2**60 + np.arange(200) % 5, "x": rng.normal(size=200), "y": rng.normal(size=200)})
    for formula in ("y ~ I(x * (g > 0)) + C(g)", "y ~ I(x * (g > 0)) | g"):
        with pytest.raises(polyak.InputError, match="a column of its own"):
            polyak.fit(data, formula=formula)
    assert len(polyak.fit(data.with_columns(h="g"), formula="y ~ I(x * (g > 0)) + C(h)").names) == 5


@pytest.mark.parametrize("last", ["2024-01-03", "2024-01-03T14:30", "2024-01-03T14:30:05.123457"])
def test_a_date_that_is_also_used_as_a_number_has_dates_for_levels(last):
    rng, days = np.random.default_rng(0), ["1969-12-30T06:00", "2024-01-02", last]
    data = pl.DataFrame(
        {"day": np.array([*days, "NaT"] * 50, "M8[us]"), "x": rng.normal(size=200), "y": rng.normal(size=200)}
    )
    absorbed = polyak.fit(data.drop_nulls(), formula="y ~ x:weekday(day) | day")
    assert absorbed.effects("day").to_series().to_list() == days
    model = polyak.fit(data, formula="y ~ x:weekday(day) + C(day, ref='2024-01-02')")
    np.testing.assert_allclose([model.predict_one(row) for row in data.iter_rows(named=True)], model.predict(data))
    database = pytest.importorskip("duckdb").connect()
    found = database.register("rows", data.to_arrow()).sql(f"SELECT {model.to_sql()} FROM rows").fetchall()
    np.testing.assert_allclose(np.ravel(found), model.predict(data))


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("2 * a %% 3", "2 * (a % 3)"),
        ("(2 * a) %% 3", "2 * a % 3"),
        ("a / 2 * a %% 5 %% 3", "a / 2 * (a % 5 % 3)"),
        ("-a^2 %% 7", "-a ** 2 % 7"),
    ],
)
def test_a_remainder_written_as_in_r_binds_as_in_r(written, meant):
    model = polyak.fit({"a": np.arange(30), "y": np.sin(np.arange(30))}, formula=f"y ~ I({written})")
    assert model.names == [f"I({meant})"]


def test_a_pandas_category_of_truths_can_be_tested():
    flags = np.arange(30) % 3 == 0
    model = polyak.fit(
        pd.DataFrame({"g": pd.Categorical(flags), "y": 2.5 * flags}), formula="y ~ I(g == TRUE)", loss="squared"
    )
    np.testing.assert_allclose(model.coef, [2.5])


def test_dates_and_durations_mix_only_in_one_unit():
    rng = np.random.default_rng(0)
    start = np.datetime64("2020-01-01", "ms") + rng.integers(0, 300, 200).astype("timedelta64[D]")
    term, wait = rng.integers(30, 365, (2, 200)).astype("timedelta64[D]").astype("timedelta64[ms]")
    policies = pl.DataFrame({"start": start, "term": term, "seen": start + wait, "y": 2 * (wait / term)})
    for mixed in ["I((seen - start) / term)", "I(seen > start + term)", "pmin(abs(start - seen), term)"]:
        with pytest.raises(polyak.InputError, match="mixes dates, which are counted in days"):
            polyak.fit(policies, formula=f"y ~ {mixed}")
    model = polyak.fit(policies, formula="y ~ I((seen - start) / (term / 86400))")
    assert model.coef[0] == pytest.approx(2)
    assert model.predict_one(policies.row(0, named=True)) == pytest.approx(policies["y"][0])
    assert "Durations and times of day are counted in seconds: 'term'." in model.notes


@pytest.mark.parametrize("formula", ["y ~ g*h", "y ~ g:h", "y ~ g/h"])
def test_a_prediction_for_an_empty_cell_warns_however_the_cross_is_written(formula):
    table = {"g": list("aaaabb"), "h": list("uuvvuu"), "y": [1.5, 2, 3, 4, 5, 7]}
    for route, rows in (("predict", {"g": ["b"], "h": ["v"]}), ("predict_one", {"g": "b", "h": "v"})):
        with pytest.warns(polyak.UnseenLevelWarning, match="g:h"):
            getattr(polyak.fit(table, formula=formula), route)(rows)
