"""`polyak learn`."""

import gzip
import io
import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import polyak
from polyak.cli import run

rng = np.random.default_rng(0)
TABLE = pl.DataFrame(
    {"id": [f"{k:04}" for k in range(300)], "x": rng.normal(size=300), "shop": rng.choice(list("abc"), 300)}
)
TABLE = TABLE.with_columns(y=pl.Series(TABLE["x"].to_numpy() + rng.logistic(size=300) > 0).cast(int))
LEARN = ["learn", "--formula", "y ~ x + shop", "--loss", "logistic", "--output", "model"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("log.csv")


def by_hand(rows):
    learner = polyak.Online("logistic", formula="y ~ x + shop")
    return [(learner.predict_one(row), learner.update_one(row))[0] for row in rows.to_dicts()], learner


def wait_for(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@pytest.mark.parametrize("form", ["csv", "json"])
def test_a_pipe_is_answered_row_by_row_and_saved_when_silent_and_when_stopped(form, monkeypatch):
    (inlet, outlet), answers = os.pipe(), io.TextIOWrapper(io.BytesIO())
    lines = (TABLE[:6].write_csv() if form == "csv" else TABLE[:6].write_ndjson()).encode().splitlines(keepends=True)

    def converse():
        try:
            for k, line in enumerate(lines, form == "json"):
                os.write(outlet, line)
                wait_for(lambda k=k: answers.buffer.getvalue().count(b"\n") >= k + (k > 0))
                if k == 3:
                    wait_for(lambda: Path("model").exists() and polyak.load("model").rows == 3)
        finally:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)

    with os.fdopen(inlet) as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys, "stdout", answers)
        threading.Thread(target=converse, daemon=True).start()
        status = run([*LEARN, "-", "--predictions", "-", "--keep", "id", "--save-seconds", "0.2"])
        os.close(outlet)
    found, (expected, learner) = (
        pl.read_csv(answers.buffer.getvalue(), schema_overrides={"id": str}),
        by_hand(TABLE[:6]),
    )
    assert status == 128 + signal.SIGTERM and found["id"].equals(TABLE["id"][:6])
    assert found["prediction"].to_list() == pytest.approx(expected)
    assert polyak.load("model").theta == pytest.approx(learner.model.theta)


def test_a_run_that_was_killed_resumes_with_no_row_lost_or_repeated(monkeypatch, capfd):
    command, save = [*LEARN, "log.csv", "--save-rows", "70", "--predictions", "said.csv"], polyak.Online.save

    def dying(learner, path):
        if learner.rows > 200:
            raise SystemExit(137)
        save(learner, path)

    with monkeypatch.context() as patch:
        patch.setattr(polyak.Online, "save", dying)
        assert run(command) == 137
    assert (polyak.load("model").rows, pl.read_csv("said.csv").height) == (140, 210)
    assert run([*command, "--json"]) == 0
    (expected, learner), output = by_hand(TABLE), capfd.readouterr()
    assert pl.read_csv("said.csv")["prediction"].to_list() == pytest.approx(expected)
    assert json.loads(output.out) == {"rows": 300, "progressive_loss": pytest.approx(learner.progressive_loss)}
    assert "Passing over the 140 rows" in output.err and "300 rows, progressive loss 0." in output.err


def test_a_log_that_has_grown_gives_its_new_rows_and_another_file_all():
    for rows, total in ((TABLE[:100], 100), (TABLE[:100], 100), (TABLE, 300), (TABLE.reverse(), 600)):
        rows.write_csv("log.csv")
        assert run([*LEARN, "log.csv"] if total == 100 else ["learn", "log.csv", "-o", "model"]) == 0
        assert polyak.load("model").rows == total


def test_it_goes_on_from_a_fit_and_with_other_options():
    TABLE[:200].write_csv("monday.csv")
    TABLE[200:].write_ndjson("tuesday.jsonl")
    assert run(["fit", "monday.csv", "--formula", "y ~ x + shop", "-o", "monday"]) == 0
    assert run(["learn", "tuesday.jsonl", "--start", "monday", "-o", "model"]) == 0
    exact = polyak.fit(TABLE, formula="y ~ x + shop")
    assert polyak.load("model").predict(TABLE) == pytest.approx(exact.predict(TABLE), abs=0.01)
    assert run(["learn", "monday.csv", "--half-life", "1000", "-o", "model"]) == 0
    assert (polyak.load("model").rows, polyak.load("model").details["half_life"]) == (500, 1000)


def test_a_bad_row_stops_the_run_once_the_rows_before_it_are_saved(capfd):
    Path("bad.csv").write_text("x,shop,y\n1.5,a,\nmany,b,1\n")
    assert run([*LEARN, "log.csv", "bad.csv"]) == 2
    assert "'many' in row 2 of bad.csv" in capfd.readouterr().err and polyak.load("model").rows == 300


def lines_of(form, fault=None):
    """The fault, if any, comes after 200 rows."""
    lines = getattr(TABLE, f"write_{form}")().encode().splitlines(keepends=True)
    return b"".join([*lines[:-100], fault + b"\n", *lines[-100:]] if fault else lines)


FAULTS = [
    ("csv", b"1,2"),
    ("csv", b"1,many,a,1"),
    ("csv", b"1,0.5,a,2"),
    ("ndjson", b'{"x": 0.'),
    ("ndjson", b'{"x": 1, "shop": "\xe9", "y": 1}'),
    ("ndjson", b'{"x": "many", "shop": "a", "y": 1}'),
]


@pytest.mark.parametrize(("form", "fault"), FAULTS)
def test_the_rows_of_a_pipe_before_a_bad_one_are_learnt_and_answered(form, fault, monkeypatch, capfd):
    expected, learner = by_hand(TABLE[:200])
    for command, right in [
        ([*LEARN, "-", "--predictions", "-"], expected),
        (["predict", "model", "-"], learner.predict(TABLE[:200])),
    ][: 1 + (fault != b"1,0.5,a,2")]:  # `predict` reads no label
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines_of(form, fault))))
        assert run([*command, "--keep", "id"]) == 2
        said = pl.read_csv((output := capfd.readouterr()).out.encode(), schema_overrides={"id": str})
        assert said["id"].equals(TABLE["id"][:200]) and said["prediction"].to_list() == pytest.approx(list(right))
        assert "row 201 of standard input" in output.err and polyak.load("model").rows == 200


@pytest.mark.parametrize("pack", [bytes, gzip.compress])
@pytest.mark.parametrize(("form", "fault"), FAULTS[1:4])
def test_a_file_goes_on_from_a_bad_row_that_has_been_mended(form, fault, pack):
    command = [*LEARN, "log", "--save-rows", "70", "--predictions", "said.csv"]
    Path("log").write_bytes(pack(lines_of(form, fault)))
    assert run(command) == 2 and polyak.load("model").rows >= 140
    Path("log").write_bytes(pack(lines_of(form)))
    assert run(command) == 0 and polyak.load("model").rows == 300
    assert pl.read_csv("said.csv")["prediction"].to_list() == pytest.approx(by_hand(TABLE)[0])


def test_stray_text_can_be_made_a_gap_when_going_on():
    assert run([*LEARN, "log.csv"]) == 0
    Path("log.csv").write_bytes(lines_of("csv") + b"1,many,a,1\n")
    assert run([*LEARN, "log.csv"]) == 2
    assert run([*LEARN, "log.csv", "--numeric", "x"]) == 0
    assert polyak.load("model").rows == 301 and "x=(missing)" in polyak.load("model").names


@pytest.mark.parametrize("terms", [["--target", "y", "--drop", "id"], ["--formula", "y ~ . - id"]])
def test_a_column_that_is_not_learnt_can_be_kept(terms):
    assert run(["learn", "log.csv", *terms, "--loss", "logistic", "--predictions", "said.csv", "--keep", "id"]) == 0
    said = pl.read_csv("said.csv", schema_overrides={"id": str})
    assert said["id"].equals(TABLE["id"]) and said["prediction"].to_list() == pytest.approx(by_hand(TABLE)[0])


def test_each_file_of_predictions_goes_on_and_keeps_its_columns(capfd):
    for stop, name in [(100, "a.csv"), (200, "b.csv"), (300, "a.csv")]:
        TABLE[:stop].write_csv("log.csv")
        assert run([*LEARN, "log.csv", "--predictions", name, "--keep", "id"]) == 0
    assert pl.read_csv("a.csv")["id"].to_list() == [*range(100), *range(200, 300)]
    for keep in ([], ["--keep", "shop"], ["--keep", "id,shop"]):
        assert run([*LEARN, "log.csv", "--predictions", "a.csv", *keep]) == 2
        assert "the same --keep" in capfd.readouterr().err


def test_a_log_is_known_after_another_has_taken_its_name():
    for rows in (TABLE[:100], TABLE[100:]):
        rows.write_csv("log.csv")
        assert run([*LEARN, "log.csv"]) == 0
    TABLE[:100].write_csv("log.1.csv")
    assert run([*LEARN, "log.1.csv", "log.csv"]) == 0 and polyak.load("model").rows == 300


@pytest.mark.parametrize("copy", ["log.csv", "log.csv.gz"])
def test_a_log_and_its_copy_in_one_command_are_learnt_once(copy, capfd):
    Path("log.csv.gz").write_bytes(gzip.compress(Path("log.csv").read_bytes()))
    for _ in range(2):
        assert run([*LEARN, "log.csv", copy]) == 0
        assert polyak.load("model").rows == 300
        assert f"Passing over the 300 rows already read of {Path(copy).resolve()}." in capfd.readouterr().err


@pytest.mark.parametrize(
    ("rows", "write", "warnings"),
    [(TABLE[:100], "write_csv", 1), (TABLE, "write_parquet", 1), (TABLE, "write_csv", 1), (TABLE[5:], "write_csv", 1)],
)
def test_a_copy_that_cannot_be_passed_over_is_warned_of(rows, write, warnings, capfd):
    getattr(rows, write)("copy")
    for _ in range(2):
        assert run([*LEARN, "log.csv", "copy"]) == 0
    assert capfd.readouterr().err.count("any rows that they share count twice") == warnings


def rows_after_writing(rows, name="log.csv", *flags):
    getattr(rows, "write_csv" if name.endswith("csv") else "write_ndjson")(name)
    assert run([*LEARN, name, *flags]) == 0
    return polyak.load("model").rows


@pytest.mark.parametrize("kind", ["csv", "jsonl"])
def test_logs_that_are_joined_or_added_to_on_top_are_learnt_once(kind, capfd):
    a, b, joined, flags = f"a.{kind}", f"b.{kind}", f"all.{kind}", ["--predictions", "said.csv", "--keep", "id"]
    steps = [(TABLE[:80], a, 80), (TABLE[100:180], b, 160), (TABLE[:200], joined, 200)]
    steps += [(pl.concat([TABLE[280:], TABLE[:280]]), joined, 300)] * 2
    for rows, name, total in steps:
        assert rows_after_writing(rows, name, *flags, "--save-rows", "35") == total
    assert sorted(pl.read_csv("said.csv")["id"]) == list(range(300)) and "warning" not in capfd.readouterr().err


def test_logs_of_many_batches_are_refused_when_trimmed_and_found_when_joined(monkeypatch, capfd):
    monkeypatch.setattr("polyak.io.files.content.CHUNK_BYTES", 20_000)
    rows = pl.concat([TABLE] * 40).with_columns(x=np.random.default_rng(1).normal(size=12_000))
    assert rows_after_writing(rows[:6000]) == 6000
    rows[1000:8000].write_csv("log.csv")
    assert run([*LEARN, "log.csv"]) == 2 and "its rows up to 5,000" in capfd.readouterr().err
    assert rows_after_writing(pl.concat([rows[6000:], rows[:6000]]), "all.csv") == 12_000


def test_a_new_day_that_begins_and_ends_like_the_last_loses_no_rows():
    minute = np.arange(1440)
    events = np.random.default_rng(0).poisson(3, (2, 1440)) * (minute > 20) * (minute < 300) > 2
    days = [pl.DataFrame({"x": minute, "shop": "a", "y": own.astype(int)}) for own in events]
    assert rows_after_writing(days[0]) == 1440
    Path("log.csv").replace("log.csv.1")
    days[1][1:].write_csv("log.csv")
    assert run([*LEARN, "log.csv"]) == 2
    days[1].write_csv("log.csv")
    assert run([*LEARN, "log.csv.1", "log.csv"]) == 0 and polyak.load("model").rows == 2880


def test_a_log_whose_first_rows_were_edited_is_refused(capfd):
    assert rows_after_writing(TABLE) == 300
    TABLE.with_columns(x=TABLE["x"].clone().scatter(3, 9.0)).write_csv("log.csv")
    assert run([*LEARN, "log.csv"]) == 2 and "would count twice" in capfd.readouterr().err


@pytest.mark.parametrize(("rate", "name", "fewest"), [(0.5, "log.csv", 12), (0.01, "{}.csv", 300)])
def test_rows_that_recur_by_chance_are_all_learnt(rate, name, fewest):
    random, total = np.random.default_rng(2), 0
    for count in (400, fewest, 3000, 2 * fewest, 2000, 1500):
        rows = pl.DataFrame({"x": 1.0, "shop": "a", "y": (random.random(count) < rate).astype(int)})
        total += count
        assert rows_after_writing(rows, name.format(count)) == total


def test_parts_with_equal_contents_are_each_learnt_once():
    def rows_after(*files):
        assert run([*LEARN, *files]) == 0
        return polyak.load("model").rows

    (parts := Path("parts")).mkdir()
    for name in "bcd":
        TABLE[:50].write_csv(parts / f"{name}.csv")
    assert rows_after("parts/c.csv") == rows_after("parts/d.csv") == 50
    assert rows_after("parts") == rows_after("parts") == polyak.fit("parts", formula="y ~ x").rows == 150
    TABLE[:50].write_csv(parts / "a.csv")
    assert rows_after("parts") == 200
    (parts / "a.csv").replace(parts / "e.csv")
    (parts / "f.csv.gz").write_bytes(gzip.compress((parts / "b.csv").read_bytes()))
    TABLE[100:120].write_csv(parts / "b.csv")
    TABLE[:60].write_csv(parts / "c.csv")
    assert rows_after("parts") == rows_after("parts") == polyak.fit("parts", formula="y ~ x").rows == 230


def test_a_flag_of_one_value_cannot_be_given_two(capfd):
    assert run([*LEARN, "log.csv", "--formula", "y ~ x"]) == 2
    assert "--formula takes one value, but was given y ~ x + shop and y ~ x" in capfd.readouterr().err
    assert run([*LEARN, "log.csv", "--loss", "logistic"]) == 0


def test_a_log_that_is_rotated_and_then_compressed_is_learnt_once():
    TABLE[:100].write_ndjson("log")
    assert run([*LEARN, "log"]) == 0
    TABLE[:150].write_ndjson("log.1")
    TABLE[150:200].write_ndjson("log")
    assert run([*LEARN, "log", "log.1"]) == 0 and polyak.load("model").rows == 200
    Path("log.2.gz").write_bytes(gzip.compress(Path("log.1").read_bytes()))
    Path("log").replace("log.1")
    TABLE[200:].write_ndjson("log")
    assert run([*LEARN, "log.2.gz", "log.1", "log"]) == 0 and polyak.load("model").rows == 300


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target y", "name one"),
        ("--loss logistic", "no target"),
        ("--target y --loss logistic --save-rows 5", "need --output"),
        ("--target y --loss logistic --keep id", "needs --predictions"),
        ("--target y --loss logistic --predictions log.csv", "one of the inputs"),
        ("--target y --loss logistic --predictions said.parquet", "must be CSV"),
        ("--target y --loss logistic --output notes.txt", "not a polyak file"),
    ],
)
def test_what_cannot_take_effect_is_refused(flags, message, capfd):
    Path("notes.txt").write_text("Keep this.")
    assert run(["learn", "log.csv", *flags.split()]) == 2
    assert message in capfd.readouterr().err and Path("notes.txt").read_text() == "Keep this."


@pytest.mark.parametrize("kind", ["csv", "ndjson", "parquet"])
@pytest.mark.parametrize("formula", ["y ~ x + shop", "I(y > 0) ~ x + shop"])
def test_filling_in_labels_does_not_learn_the_other_rows_twice(kind, formula, capfd):
    command = ["learn", "--formula", formula, "--loss", "logistic", "--output", "model", f"log.{kind}"]
    early = TABLE.with_columns(y=pl.when(pl.int_range(300) % 3 > 0).then(pl.col("y").cast(float)))
    getattr(early, f"write_{kind}")(f"log.{kind}")
    assert run(command) == 0
    TABLE[-30:].write_csv("other.csv")
    assert run([*command, "other.csv"]) == 0
    getattr(TABLE, f"write_{kind}")(f"log.{kind}")
    assert run(command) == 2
    assert "would count twice" in capfd.readouterr().err and polyak.load("model").rows == 230


def test_a_log_that_was_only_predicted_is_learnt_once_it_has_labels():
    assert run([*LEARN, "log.csv"]) == 0
    for rows, total in ((TABLE.reverse().with_columns(y=None), 300), (TABLE.reverse(), 600)):
        rows.write_csv("today.csv")
        assert run([*LEARN, "today.csv"]) == 0
        assert polyak.load("model").rows == total


def test_a_code_keeps_its_spelling_in_a_file_whose_codes_all_look_like_numbers():
    Path("a.csv").write_text("site,y\n" + "af3c,0.5\n12e4,5.5\n0071,9.5\n" * 20)
    Path("b.csv").write_text("site,y\n12e4,5.5\n0071,9.5\n")
    command = ["learn", "a.csv", "b.csv", "--target", "y", "--loss", "squared", "-o", "model"]
    assert run([*command, "--predictions", "said.csv"]) == 0
    assert len(polyak.load("model").names) == 2
    assert pl.read_csv("said.csv")["prediction"][-2:].to_list() == pytest.approx([5.5, 9.5], abs=0.5)
    for files in (["a.csv", "b.csv"], ["b.csv", "a.csv"]):
        assert polyak.fit(files, target="y").names == ["site=12e4", "site=af3c"]


AMOUNTS = pl.DataFrame({"x": ["1.250", "-", "850", "2.400"] * 25, "y": ["900", "1.100", "-", "14.300", "-"] * 20})
LEARN_AMOUNTS = ["learn", "amounts.csv", "--target", "y", "--loss", "squared", "--output", "model"]


def test_doubtful_numbers_and_rows_with_no_target_are_told_as_in_a_fit(capsys):
    AMOUNTS.write_csv("amounts.csv", separator=";")
    run([*LEARN_AMOUNTS, "--save-rows", "30"])
    told = capsys.readouterr().err.splitlines()
    assert "Read with a decimal point, though it may group thousands (see `decimal`): 'x', 'y'." in told
    assert "Lone dashes read as gaps and not as zeros, 25 in all: 'x'." in told
    assert "Lone dashes read as gaps and not as zeros, 40 in all: 'y'." in told
    assert told[-1] == "Rows left out for having no target: 40 of 100."
    run([*LEARN_AMOUNTS[:-1], "other", "--predictions", "answers.csv"])
    assert "no target" not in capsys.readouterr().err


def test_the_notes_on_frames_add_up_across_a_save():
    polyak.Online("squared").update(AMOUNTS[:50], "y").save("model")
    learner = polyak.Online.load("model")
    learner.predict(AMOUNTS)
    notes = learner.update(AMOUNTS[50:]).model.notes
    assert len(notes) == 3
    assert "Lone dashes read as gaps and not as zeros, 40 in all: 'y'." in notes


def test_a_stated_decimal_mark_holds_for_the_target():
    AMOUNTS.write_csv("amounts.csv", separator=";")
    run([*LEARN_AMOUNTS, "--decimal", ","])
    assert polyak.load("model").predict("amounts.csv").mean() == pytest.approx((900 + 1100 + 14300) / 3, rel=0.1)


def test_a_closing_total_that_is_left_out_is_told_once(capsys):
    rows = [f"{'ab'[k % 2]},{k * k}" for k in range(40)]
    Path("amounts.csv").write_text("\n".join(["shop,y", *rows, f"Total,{sum(k * k for k in range(40))}\n"]))
    run([*LEARN_AMOUNTS, "--save-rows", "10"])
    told, note = capsys.readouterr().err, polyak.fit("amounts.csv", target="y").notes[0]
    assert "total" in note
    assert told.count(note) == 1
