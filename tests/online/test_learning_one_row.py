"""`predict_one` and `update_one`."""

import csv
import datetime
import io
import os
import pickle

import numpy as np
import polars as pl
import pytest

import polyak
from polyak import InputError
from polyak.features.encoding import TableEncoding
from polyak.model.statefile import read_state

ROWS = 300


def table(seed):
    """Gaps, levels and spellings turn up at any time after the first row."""
    rng = np.random.default_rng(seed)

    def gappy(values):
        return [None if k and rng.random() < 0.03 else value for k, value in enumerate(values.tolist())]

    x, start = rng.normal(size=ROWS), datetime.datetime(2024, 1, 1)
    return pl.DataFrame(
        {
            "x": gappy(x),
            "size": gappy(rng.lognormal(5, size=ROWS)),
            "shop": gappy(rng.choice(["north", "North ", "south", "east", "NA"], ROWS)),
            "user_id": rng.integers(1 + np.arange(ROWS) // 25),
            "member": rng.random(ROWS) < 0.5,
            "when": [start + datetime.timedelta(hours=int(k)) for k in rng.integers(500, size=ROWS)],
            "days": rng.choice([0.5, 2.0], ROWS),
            "count": rng.poisson(np.exp(x / 2)),
        }
    ).with_columns(said=pl.Series(np.where(x + rng.logistic(size=ROWS) > 0, "yes", "no")))


CASES = [
    ({"loss": "logistic", "drop": ["count"]}, {"y": "said"}),
    (
        {
            "loss": "logistic",
            "method": "diagonal",
            "l2": 0.01,
            "hash_bits": 2,
            "formula": "said ~ shop*user_id + member",
        },
        {},
    ),
    ({"loss": "logistic", "formula": "I(count > 1) ~ x*shop + log(size):member + weekday(when)"}, {}),
    ({"loss": "poisson", "formula": "count ~ shop*member + x:size"}, {"exposure": "days"}),
    ({"loss": "softmax", "classes": range(12), "formula": "user_id ~ x + member"}, {}),
    ({"loss": "squared", "half_life": 50, "formula": "count ~ shop + x - 1"}, {"offset": "days"}),
]


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_rows_one_by_one_give_the_model_of_the_frame(seed):
    (options, roles), rows = CASES[seed], table(seed)
    whole, single = polyak.Online(**options).update(rows, **roles), polyak.Online(**options)
    for k, row in enumerate(rows.iter_rows(named=True)):
        single = pickle.loads(pickle.dumps(single)) if k in (0, 1, 100) else single
        single.update_one(row, **roles)
    assert sorted(single.model.names) == sorted(whole.model.names)
    assert single.progressive_loss == pytest.approx(whole.progressive_loss, rel=1e-6)
    new = table(99).with_columns(shop=pl.col("shop").replace("east", "west"), member=pl.col("member").shift())
    with pytest.warns(UserWarning):
        expected = whole.model.predict(new)
    assert np.array([single.predict_one(row) for row in new.to_dicts()]) == pytest.approx(expected, rel=1e-5)
    assert single.predict(new) == pytest.approx(expected, rel=1e-5)


def test_the_text_of_a_csv_reader_is_read_as_the_file_would_be(tmp_path):
    table(0).drop("said").write_csv(path := tmp_path / "rows.csv")
    learner = polyak.Online("poisson")
    for row in csv.DictReader(io.StringIO(path.read_text())):
        learner.update_one(row, row.pop("count"))
    exact = polyak.fit(path, target="count", loss="poisson", missing="fill", l2=0)
    assert {own.name: own.kind for own in learner.model.encoding.columns} == {
        own.name: own.kind for own in exact.encoding.columns
    }
    assert np.corrcoef(learner.model.predict(path), exact.predict(path))[0, 1] > 0.99


def test_a_learner_predicts_before_its_first_update():
    assert polyak.Online("logistic").predict_one({"x": 1}) == 0.5
    assert polyak.Online("poisson", formula="y ~ log(x)").predict_one({"days": 3}, exposure="days") == pytest.approx(3)
    assert polyak.Online("softmax", classes=list("abcd")).predict_one({}).tolist() == [0.25] * 4
    assert polyak.Online("logistic").predict(table(0)).tolist() == [0.5] * ROWS


def test_a_key_that_the_formula_may_misspell_is_pointed_out():
    with pytest.warns(polyak.UnusualValueWarning, match="no key 'prce'"):
        learner = polyak.Online("squared", formula="y ~ prce").update_one({"price": 1, "y": 2})
    assert "'prce'" in learner.model.notes[0]


def test_a_stream_of_a_matrix_takes_rows_of_numbers():
    X = np.random.default_rng(0).normal(size=(20, 2))
    learner = polyak.Online("squared")
    for row in X:
        learner.update_one(row, row.sum(), weight=2.0)
    expected = polyak.Online("squared").update(X, X.sum(axis=1), weights=np.full(20, 2.0)).predict(X[:1])
    assert learner.predict_one(X[0].tolist()) == pytest.approx(expected[0])


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_learns_from_its_first_row():
    rows = table(0).to_dicts()

    def predicted():
        learner = polyak.Online("logistic", formula="said ~ . + hour(when) + shop:x")
        return [learner.update_one(row).predict_one(rows[0]) for row in rows[:60]][-1]

    expected = predicted()
    if not (child := os.fork()):
        try:
            pl.DataFrame.lazy = None  # any query may wait for ever on the threads that the fork lost
            os._exit(int(predicted() != expected))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0


@pytest.mark.parametrize(
    ("row", "y", "options", "message"),
    [
        ({"x": "many", "shop": "new"}, 1, {}, "'x' has 'many'"),
        ({"x": np.inf, "shop": "new"}, 1, {}, "finite"),
        ({"x": 1e200, "shop": "new"}, 1, {}, "too large"),
        ({"x": 1, "shop": "new", "tags": [1]}, 1, {}, "'tags' holds a list"),
        ({"x": 1, "shop": "new", "more": 1e200}, 1, {}, "too large"),
        ({"x": 1, "shop": ["new"]}, 1, {}, "cannot be a level"),
        ({"x": 1, 7: 1}, 1, {}, "names of columns"),
        ({"x": 1, "shop": "new"}, 2, {}, "label 2"),
        ({"x": 1, "shop": "new"}, np.nan, {}, "nan"),
        ({"x": 1, "shop": "new"}, [1], {}, "a label must be"),
        ({"x": 1, "shop": "new"}, None, {}, "no target"),
        ({"x": 1, "shop": "new"}, 1, {"weight": -1}, "negative"),
        ({"x": 1, "shop": "new"}, 1, {"exposure": 1}, "log link"),
        ([1, "new"], 1, {}, "must be a dict"),
    ],
)
def test_a_bad_row_changes_nothing(row, y, options, message, tmp_path):
    learner = polyak.Online("logistic").update_one({"x": 1.0, "shop": "a"}, 0).update_one({"x": 2.0, "shop": "b"}, 1)
    learner.save(tmp_path / "before")
    with pytest.raises(InputError, match=message):
        learner.update_one(row, y, **options)
    learner.save(tmp_path / "after")
    before, after = (read_state(tmp_path / name) for name in ("before", "after"))
    np.testing.assert_equal(after, before)


def _learn_rows(rows, route, **options):
    learner = polyak.Online("squared", **options)
    for k, row in enumerate(rows):
        if k == 2:
            learner = pickle.loads(pickle.dumps(learner))
        if route == "dict":
            learner.predict_one(row)
            learner.update_one(row, "y")
        else:
            table = [row] if route == "list" else pl.DataFrame([row])
            if k:
                learner.predict(table)
            learner.update(table, "y")
    return learner


@pytest.mark.parametrize("route", ["dict", "list", "frame"])
@pytest.mark.parametrize("formula", [None, "y ~ x * z"])
@pytest.mark.parametrize("word", ["N/A", "-", ""])
def test_words_for_gaps_before_the_first_number_are_gaps(route, formula, word):
    x, z, noise = np.random.default_rng(0).normal(size=(3, 80))
    rows = [{"x": a, "z": b, "y": 2 * a + b + c / 10} for a, b, c in zip(x, z, noise, strict=True)]
    worded, plain = (
        _learn_rows([row | {"x": gap} for row in rows[:3]] + rows[3:], route, formula=formula).model
        for gap in (word, None)
    )
    assert worded.names == plain.names
    assert worded.coef == pytest.approx(plain.coef, abs=0.01)


@pytest.mark.parametrize("route", ["dict", "list", "frame"])
def test_a_word_for_a_gap_stays_a_level_among_other_text(route):
    rows = [{"dose": dose, "z": k % 3, "y": k % 5} for k, dose in enumerate(["none", None, "none", "low", "2.5"] * 9)]
    found, stated = (_learn_rows(rows, route, categorical=listed).model for listed in ([], ["dose"]))
    assert found.names == stated.names and found.coef == pytest.approx(stated.coef)


def test_nan_is_a_gap_in_a_row_of_text():
    learner = polyak.Online("squared")
    learner.update_one({"note": float("nan"), "age": "41"}, 1.0)
    assert learner.model.names == ["age"]


@pytest.mark.parametrize("classes", [None, ["ham", "spam"]])
def test_a_target_that_is_named_like_one_of_its_labels_is_still_a_name(classes):
    rows = [{"x": k % 7, "spam": "spam" if k % 5 == 0 else "ham"} for k in range(200)]
    singly = polyak.Online("logistic", classes=classes)
    for row in rows:
        singly.update_one(row, "spam")
    assert singly.predict_one({"x": 3}) == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize("in_batches", [False, True])
def test_the_terms_are_renewed_no_more_often_for_many_new_keys_than_for_one(in_batches, monkeypatch):
    renewals, renew = [], TableEncoding.__init__
    monkeypatch.setattr(TableEncoding, "__init__", lambda *own, **named: (renewals.append(1), renew(*own, **named))[1])

    def renewals_for(count):
        renewals.clear()
        learner = polyak.Online("squared")
        for k in range(3):
            row = {f"w{k}x{j}": 1.5 for j in range(count)}
            if in_batches:
                learner.update([{f"w{i}x{j}": None for i in range(k) for j in range(count)} | row], [k + 0.5])
            else:
                learner.update_one(row, k + 0.5)
        return len(renewals)

    assert renewals_for(8) == renewals_for(1)
