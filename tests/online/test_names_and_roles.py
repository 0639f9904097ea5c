"""A stream keeps track of its columns and their roles through other spellings, starts, saves and files."""

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import polyak
from polyak.cli import run

rng = np.random.default_rng(0)
TABLE = pl.DataFrame({"x": rng.normal(size=600), "z": rng.normal(size=600), "w": rng.uniform(0.1, 3, 600)})
TABLE = TABLE.with_columns(y=pl.col("x") + 3 * pl.col("z") + pl.col("w") * rng.normal(size=600) / 4)
OLD, NEW = TABLE[:100], TABLE[100:]
WAYS = ["polars", "pandas", "list", "dicts"]
LEARN = ["learn", "--start", "start", "--output", "model"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def feed(learner, rows, way, y="y", **roles):
    if way != "dicts":
        return learner.update({"polars": rows, "pandas": rows.to_pandas(), "list": rows.to_dicts()}[way], y, **roles)
    for row in rows.to_dicts():
        learner.update_one(row, y, **{role.removesuffix("s"): name for role, name in roles.items()})
    return learner


def reloaded(learner):
    learner.save("learner")
    return polyak.Online.load("learner")


@pytest.mark.parametrize("way", WAYS)
def test_a_stream_is_scored_with_its_weights_in_any_case(way):
    model = reloaded(feed(polyak.Online("squared"), OLD, way, weights="w")).model
    expected = np.average((model.predict(NEW) - NEW["y"].to_numpy()) ** 2, weights=NEW["w"]) / 2
    for rows in NEW, NEW.rename({"w": "W"}), NEW.rename({"w": "W"}).to_pandas(), NEW.rename({"w": "W"}).to_dicts():
        assert model.score(rows)["loss"] == pytest.approx(expected)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("blank", ["", "N/A", "-"])
@pytest.mark.parametrize("formula", [None, "y ~ x + z"])
def test_numbers_may_follow_a_start_of_blanks(way, blank, formula):
    start = polyak.fit(
        OLD.drop("w").with_columns(z=pl.lit(blank)), **{"formula": formula} if formula else {"target": "y"}
    )
    learner = reloaded(polyak.Online(start=start, formula=formula if blank else None))
    assert learner.predict(NEW[:3]) == pytest.approx(start.intercept + start.coef[0] * NEW["x"][:3].to_numpy())
    model = feed(learner, NEW.drop("w"), way).model
    assert len(model.names) == 3 and model.coef[model.names.index("z")] == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("way", ["polars", "dicts"])
def test_identifiers_may_follow_a_start_of_blanks(way):
    start = polyak.fit(OLD.with_columns(request=pl.lit("")), target="y")
    rows = NEW.with_columns(request=pl.format("r{}", pl.int_range(500)))
    assert feed(polyak.Online(start=start), rows, way).model.names == ["x", "z", "w"]


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("role", ["weights", "offset"])
@pytest.mark.parametrize("spell", [str.upper, str.lower])
def test_another_case_changes_nothing(way, role, spell):
    start = polyak.fit(OLD, target="y", **{role: "w"})
    expected = feed(polyak.Online(start=start), NEW[:40], way, **{role: "w"}).model
    learner, rows = polyak.Online(start=start), NEW[:40].rename(str.upper)
    for part in rows[:20], rows[20:]:
        learner = reloaded(feed(learner, part, way, spell("y"), **{role: spell("w")}))
    assert learner.model.names == ["x", "z"] and learner.model.coef == pytest.approx(expected.coef)


@pytest.mark.parametrize("options", [{"drop": ["w"]}, {"formula": "y ~ x + z"}])
def test_keys_may_change_case_midway(options):
    same = OLD.with_columns(z=pl.when(pl.int_range(100) >= 50).then("z"))
    rows = same[:50].to_dicts() + same[50:].rename(str.upper).to_dicts()
    expected, single = (polyak.Online("squared", **options) for _ in range(2))
    for k, row in enumerate(rows):
        expected.update_one(same.row(k, named=True), "y")
        single.update_one(row, row.get("y", row.get("Y")) if k else "y")
    assert single.model.names == expected.model.names and single.model.coef == pytest.approx(expected.model.coef)
    whole, expected = (polyak.Online("squared", **options).update(own, "y") for own in (rows, same.to_dicts()))
    assert whole.model.names == expected.model.names and whole.predict(rows) == pytest.approx(expected.predict(same))


@pytest.mark.parametrize("way", WAYS)
def test_two_spellings_in_one_row_are_two_columns(way):
    rows = OLD.rename({"z": "X"}).with_columns(W=pl.col("w") ** 2)
    assert feed(polyak.Online("squared", drop=["w"]), rows, way).model.names == ["x", "X", "W"]


def test_dicts_that_all_lack_the_target_are_refused():
    learner, rows = polyak.Online("squared").update(OLD, "y"), NEW.drop("y").to_dicts()
    with pytest.raises(polyak.InputError, match="'y'"):
        learner.update(rows)
    assert learner.model.dropped == 0 and len(learner.predict_and_update(rows)) == 500
    assert learner.update([rows[0] | {"y": None}]).rows == 100


@pytest.mark.parametrize("flags", [[], ["--predictions", "said.csv"]])
def test_a_file_with_a_renamed_target_is_learnt_by_the_corrected_command(flags, capfd):
    polyak.fit(OLD, target="y").save("start")
    NEW.rename({"y": "label"}).write_ndjson("log.jsonl")
    assert run([*LEARN, "log.jsonl", *flags]) == (0 if flags else 2)
    assert Path("model").exists() == bool(flags) and ("'y'" in capfd.readouterr().err) != bool(flags)
    for _ in range(2):
        assert run([*LEARN, "log.jsonl", "--target", "label"]) == 0 and polyak.load("model").rows == 600


@pytest.mark.parametrize("loss", ["squared", "quantile"])
def test_a_start_with_bounds_is_refused(loss):
    polyak.fit(OLD, target="y", loss=loss, upper={"z": 1}).save("start")
    with pytest.raises(polyak.InputError, match="bounds"):
        polyak.Online(start="start")


def test_a_column_that_comes_too_late_is_named_once(capfd):
    polyak.fit(OLD.drop("z"), target="y").save("start")
    for k, rows in enumerate([NEW[:100].drop("z"), NEW[100:200], NEW[200:]]):
        rows.write_csv(f"{k}.csv")
    assert run([*LEARN, "0.csv", "1.csv"]) == run([*LEARN, "2.csv"]) == 0
    assert capfd.readouterr().err.count("'z'") == 1 and "'z'" in polyak.load("model").notes[0]
    assert "z" in polyak.Online(start="model").update(NEW).model.names


@pytest.mark.parametrize("role", ["exposure", "offset"])
def test_an_exposure_that_came_as_values_is_not_then_taken_to_be_one(role):
    rng = np.random.default_rng(0)
    rows = pl.DataFrame({"x": rng.normal(size=200), "n": rng.poisson(3, 200)})
    learner = polyak.Online(start=polyak.fit(rows, target="n", loss="poisson", **{role: np.full(200, 2.0)}))
    for learn in (learner.update, learner.predict_and_update, lambda rows: learner.update_one(rows.row(0, named=True))):
        with pytest.raises(polyak.InputError, match=f"pass `{role}`"):
            learn(rows)
    assert learner.update(rows, **{role: 2.0}).rows == 400


def test_a_code_for_a_gap_is_no_target():
    rows = pl.DataFrame({"y": [1.0, -999.0, 3.0, 2.0]})
    learner = polyak.Online("squared", na_values=[-999]).update(rows, "y")
    assert (learner.rows, learner.model.dropped) == (3, 1)
    with pytest.raises(polyak.InputError, match="na_values"):
        learner.update_one({"y": -999})


@pytest.mark.parametrize("is_start", [False, True])
def test_a_targets_decimal_comma_holds_for_later_chunks(is_start):
    first = pl.DataFrame({"y": ["1.500,50", "2.499,50"] * 20})
    learner = polyak.Online("squared", start=polyak.fit(first, formula="y ~ 1", loss="squared") if is_start else None)
    if not is_start:
        learner.update(first, "y")
    learner.update(pl.DataFrame({"y": ["2.000"] * 40}))
    assert learner.model.intercept == pytest.approx(2000, rel=0.05)


def test_a_model_keeps_how_its_stream_read_the_target():
    first = pl.DataFrame({"x": [1.0, 2.0], "y": ["1000,5", "2000,5"]})
    later = pl.DataFrame({"x": [3.0, 4.0], "y": ["3.000", "4.001"]})
    model = polyak.Online("squared").update(first, "y").model
    assert model.score(later) == model.score(later.with_columns(y=np.array([3000.0, 4001.0])))
    by_frame = polyak.Online(start=model).update(later)
    by_row = polyak.Online(start=model)
    for row in later.to_dicts():
        by_row.update_one(row)
    plain = polyak.Online(start=model).update(later.with_columns(y=np.array([3000.0, 4001.0])))
    for learner in by_frame, by_row:
        assert learner.predict(later) == pytest.approx(plain.predict(later))


@pytest.mark.parametrize("role", ["weight", "exposure", "offset"])
def test_one_row_does_not_take_a_code_for_a_gap_as_a_weight_or_an_offset(role):
    learner = polyak.Online("poisson", na_values=["9"]).update_one({"x": 1.0, "y": 1, "w": 2}, "y", **{role: "w"})
    with pytest.raises(polyak.InputError, match="'w' has"):
        learner.update_one({"x": 2.0, "y": 1, "w": 9}, "y", **{role: "w"})
    assert learner.rows == 1


@pytest.mark.parametrize("formula", ["y ~ .", "y ~ price + g"])
@pytest.mark.parametrize("in_file", [False, True])
def test_a_fit_joins_keys_that_change_their_letter_case(tmp_path, formula, in_file):
    rng = np.random.default_rng(0)
    rows = [{"price": rng.normal(), "g": "abc"[k % 3], "y": rng.normal()} for k in range(60)]
    mixed = [{key.upper() if k % 4 == 1 else key: value for key, value in row.items()} for k, row in enumerate(rows)]
    if in_file:
        (path := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, mixed)))
        mixed = path
    model = polyak.fit(mixed, formula=formula)
    assert model.rows == 60
    assert model.predict(mixed) == pytest.approx(polyak.fit(rows, formula=formula).predict(rows))
