"""A stream with a formula, crosses, prose, and columns that come or go."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
import statsmodels.formula.api as smf

import polyak
from polyak import InputError

ROWS = 600
rng = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "x": rng.lognormal(size=ROWS),
        "z": rng.normal(50, 5, ROWS),
        "g": rng.choice(list("abc"), ROWS),
        "h": rng.choice(list("uv"), ROWS),
        "n": rng.integers(3, size=ROWS),
        "flag": rng.random(ROWS) < 0.4,
    }
)
TABLE["y"] = 20 + TABLE.x * (TABLE.g == "a") + 2 * (TABLE.g == "b") * (TABLE.h == "u") + rng.normal(size=ROWS)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ("y ~ g*h + x*g", None),
        ("y ~ g:h + x:z", None),
        ("y ~ g + g:h + h:x - 1", None),
        ("y ~ g*h*C(n)", None),
        ("y ~ x:flag + z", None),
        ("log(y) ~ sqrt(x) + poly(z, 2, raw=True)", "np.log(y) ~ np.sqrt(x) + z + I(z**2)"),
        ("y ~ . - n + bins(z, [48, 52]):h", "y ~ x + z + g + h + flag + C(np.digitize(z, [48, 52])):h"),
    ],
)
def test_a_formula_gives_the_fit_and_the_errors_of_statsmodels(ours, theirs, tmp_path):
    reference = smf.ols(theirs or ours, TABLE).fit(cov_type="HC2")
    learner = polyak.Online("squared", formula=ours).update(TABLE[:3])
    learner.save(tmp_path / "learner")
    model = polyak.Online.load(tmp_path / "learner").update(TABLE[3:]).model
    errors = reference.get_prediction(TABLE).se_mean
    assert np.abs((model.predict(TABLE) - reference.fittedvalues) / errors).max() < 0.25
    assert len(model.coef) + model.has_intercept == np.linalg.matrix_rank(reference.model.exog)
    widths = np.diff(model.predict_interval(TABLE))[:, 0]
    assert np.nanmedian(widths / errors) == pytest.approx(2 * 1.96, rel=0.05)
    assert model.score(TABLE)["rmse"] == pytest.approx(np.sqrt(np.mean(reference.resid**2)), rel=0.01)


def test_a_named_reference_and_interactions_take_effect():
    model = polyak.Online("squared", formula="y ~ C(g, ref='c') + x").update(TABLE.sort_values("g")[::2]).model
    assert sorted(model.names) == ["g=a", "g=b", "x"]
    crossed = polyak.Online("squared", interactions=[("g", "h")], drop=["n", "z", "flag"]).update(TABLE, "y")
    assert crossed.predict(TABLE) == pytest.approx(smf.ols("y ~ x + g*h", TABLE).fit().fittedvalues, abs=0.02)


@pytest.mark.parametrize(
    ("formula", "message"),
    [
        ("y ~ s(x)", r"shrink s\(x\)"),
        ("y ~ re(g)", r"shrink re\(g\)"),
        ("y ~ poly(x, 2)", "raw=True"),
        ("y ~ text(g, min_rows=3)", "min_rows"),
        ("y ~ x | g", r"C\(g\)"),
        ("y ~ xx", "no column 'xx'"),
        ("y ~ log(g)", "needs numbers"),
        ("y ~ text(x)", "to hold text"),
        ("y ~ text(g):x", "cannot be crossed"),
        ("y ~ log(x - 1)", "not a finite number"),
    ],
)
def test_what_a_stream_cannot_learn_is_refused_by_name(formula, message):
    with pytest.raises(InputError, match=message):
        polyak.Online("squared", formula=formula).update(TABLE)


def test_a_derived_target_is_never_given_by_value():
    with pytest.raises(InputError, match="leave y out"):
        polyak.Online("squared", formula="log(y) ~ x").update(TABLE, TABLE.y)
    with pytest.raises(InputError, match="is the target"):
        polyak.Online("squared", formula="x + y").update(TABLE, "y")


def reviews(rows, seed):
    rng = np.random.default_rng(seed)
    liked = rng.random(rows) < 0.5
    words = [[f"word{k}" for k in rng.integers(200, size=8)] + ["fine" if own else "awful"] for own in liked]
    return pl.DataFrame(
        {"event": [f"{seed}-{k}e" for k in range(rows)], "body": list(map(" ".join, words)), "y": liked}
    )


@pytest.mark.parametrize("first", [1, 200])
def test_prose_is_learnt_and_identifiers_are_left_out_however_the_stream_begins(first, tmp_path):
    rows, later, learner = reviews(400, 0), reviews(100, 1), polyak.Online("logistic")
    for row in rows[:first].iter_rows(named=True) if first == 1 else ():
        learner.update_one(row, "y")
    for row in rows[1:200].iter_rows(named=True) if first == 1 else ():
        learner.update_one(row)
    model = (learner if first == 1 else learner.update(rows[:200], "y")).update(rows[200:]).model
    assert model.formula == "y ~ text(body)" and "'event'" in model.notes[0]
    assert model.score(later)["auc"] > 0.99
    assert [learner.predict_one(row) for row in later.to_dicts()] == pytest.approx(model.predict(later), abs=1e-9)


def test_a_vocabulary_stops_at_its_limit():
    learner = polyak.Online("logistic", formula="y ~ text(body, ngrams=2, max_words=30)").update(reviews(50, 0))
    assert len(learner.update_one(reviews(1, 1).row(0, named=True)).model.names) == 30


def test_rows_before_a_column_came_count_as_gaps_in_it():
    table = TABLE.assign(y=TABLE.y + TABLE.z + (TABLE.h == "u"))[["x", "z", "h", "y"]]
    learner = polyak.Online("squared").update(table[:300][["x", "y"]].to_dict("records"), "y")
    learner.update(table[300:].to_dict("records"))
    table.loc[:299, ["z", "h"]] = None
    filled = table.assign(z=table.z.fillna(0), h=table.h.fillna("none"))
    expected = smf.ols("y ~ x + z + h", filled).fit().fittedvalues
    assert learner.predict(table) == pytest.approx(expected, abs=0.05)
    assert learner.model.predict(table) == pytest.approx(learner.predict(table), abs=1e-9)


def test_a_row_with_no_target_is_only_predicted():
    gappy = TABLE.assign(y=TABLE.y.where(np.arange(ROWS) % 3 > 0))
    learner, twin = (polyak.Online("squared", formula="y ~ x*g") for _ in range(2))
    found, expected = learner.predict_and_update(gappy), []
    for row in gappy.to_dict("records"):
        expected.append(twin.predict_one(row))
        if not np.isnan(row["y"]):
            twin.update_one(row)
    assert found == pytest.approx(expected, abs=1e-8)
    assert (learner.rows, learner.model.dropped) == (400, 200)
