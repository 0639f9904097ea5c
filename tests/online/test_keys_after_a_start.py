"""After a start, a new key becomes a column, and one that the start left out stays out."""

from dataclasses import replace

import numpy as np
import polars as pl
import pytest

import polyak
from polyak.cli import run

rng = np.random.default_rng(0)
TABLE = pl.DataFrame({name: rng.normal(size=800) for name in ("x", "z", "leak", "y")}).with_columns(
    y=pl.col("x") + 3 * pl.col("z") * (pl.int_range(800) >= 100) + pl.col("y") / 2,
    w=1.0,
    shop=pl.int_range(800) % 20,
    g=pl.Series(rng.choice(["a", "b"], 800)),
    event=pl.format("e{}", pl.int_range(800)),
)
OLD, NEW = TABLE[:100].drop("z"), TABLE[100:]
ROLES = {"weights": "w", "cluster": "shop"}


def feed(learner, rows, way, weight=None):
    if way != "dicts":
        return learner.update(rows if way == "frame" else rows.to_dicts(), "y", weights=weight and np.ones(len(rows)))
    for row in rows.to_dicts():
        learner.update_one(row, "y", weight=weight)
    return learner


def slope(model, name="z"):
    return model.coef[model.names.index(name)]


@pytest.mark.parametrize("way", ["dicts", "list", "frame"])
@pytest.mark.parametrize(
    "options",
    [
        {"target": "y", "drop": ["leak"]},
        {"formula": "y ~ . - leak + x:g"},
        {"formula": "y ~ . - leak - x + poly(x, 2)"},
    ],
)
def test_only_new_keys_are_added(options, way, tmp_path):
    polyak.fit(OLD, **options, **ROLES).save(tmp_path / "fit")
    start = polyak.load(tmp_path / "fit")
    feed(polyak.Online(start=start), OLD[:5], "dicts", 1.0).save(tmp_path / "learner")
    for learner in polyak.Online.load(tmp_path / "learner"), polyak.Online(start=tmp_path / "learner"):
        model = feed(learner, NEW, way, 1.0).model
        assert {*model.encoding.schema} == {"x", "g", "z"} and len(model.names) == len(start.names) + 2
        assert slope(model) == pytest.approx(3, abs=0.1)
        assert learner.predict_one(NEW.row(0, named=True)) == pytest.approx(model.predict(NEW[:1])[0])


@pytest.mark.parametrize("way", ["dicts", "frame"])
def test_a_formula_that_names_the_terms_holds_from_start_to_start(way):
    for start in polyak.fit(OLD, formula="y ~ x"), polyak.Online("squared", formula="y ~ x").update(OLD).model:
        for _ in range(2):
            start = feed(polyak.Online(start=start), NEW[:50], way).model
            assert start.names == ["x"] and not start.notes


def test_a_formula_brings_back_what_was_dropped():
    start = polyak.fit(OLD["x", "leak", "w", "y"], target="y", drop=["leak", "w"])
    model = polyak.Online(start=start, formula="y ~ . + leak").update(NEW["x", "leak", "w", "z", "y"]).model
    assert {*model.encoding.schema} == {"x", "leak", "z"}


@pytest.mark.parametrize("way", ["dicts", "frame"])
def test_another_spelling_of_a_column_is_not_new(way):
    start = polyak.fit(OLD["x", "y"], target="y")
    assert feed(polyak.Online(start=start), OLD.select("y", X="x"), way).model.names == ["x"]


def test_dicts_bring_new_keys_after_a_frame():
    learner = polyak.Online("squared").update(OLD["x", "y"], "y")
    assert slope(feed(learner, NEW["x", "z", "y"], "dicts").model) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("way", ["dicts", "frame"])
def test_a_start_that_cannot_tell_names_the_keys_that_are_ignored(way):
    start, rows = polyak.fit(OLD["x", "y"], target="y"), NEW["x", "z", "y"]
    start.encoding = replace(start.encoding, has_dot=None, left_out=())
    model = feed(polyak.Online(start=start), rows[:20], way).model
    assert model.names == ["x"] and "`formula`" in model.notes[0] and model.notes[0].endswith(": 'z'.")
    assert slope(feed(polyak.Online(start=model, formula="y ~ ."), rows, way).model) == pytest.approx(3, abs=0.1)


@pytest.mark.parametrize("first", ["fit", "learn"])
def test_the_command_takes_new_keys_when_its_flags_change(first, tmp_path):
    OLD["x", "leak", "y"].write_ndjson(old := tmp_path / "old.jsonl")
    NEW["x", "leak", "z", "y"].write_ndjson(new := tmp_path / "new.jsonl")
    flags = ["--target", "y", "--loss", "squared", "--output", str(tmp_path / "model")]
    assert run([first, str(old), "--drop", "leak", *flags]) == 0
    assert run(["learn", str(new), "--half-life", "10000", *flags]) == 0
    model = polyak.load(tmp_path / "model")
    assert "leak" not in model.names and slope(model) == pytest.approx(3, abs=0.1)
