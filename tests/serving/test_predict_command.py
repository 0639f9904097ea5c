"""What `polyak predict` writes must join to its input, and must come as soon as the rows do."""

import io
import json
import os
import queue
import sys
import threading
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import polyak
from polyak.cli import run

rng = np.random.default_rng(0)
IDS = ["007", "1.50", "-4a", "+44 20", "=x", "NA", "9007199254740993", 'say "a, b"', "two\nlines", "@home"]
TABLE = pl.DataFrame(
    {"id": IDS * 10, "x": rng.normal(size=100), "shop": rng.choice(["a", "b\nc"], 100), "label": ["+", "-"] * 50}
)


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    TABLE.write_csv("t.csv")
    (fitted := polyak.fit(TABLE, formula="label ~ x + shop")).save("m")
    return fitted


@pytest.mark.parametrize("source", ["csv", "parquet", "ndjson"])
@pytest.mark.parametrize("output", ["out.csv", "out.parquet"])
def test_kept_columns_and_labels_join_to_the_input(model, source, output):
    getattr(TABLE, f"write_{source}")("new")
    assert run(["predict", "m", "new", "--keep", "id,label", "--keep", "x", "-o", output]) == 0
    written = pl.read_csv(output, infer_schema=False) if output == "out.csv" else pl.read_parquet(output)
    assert written.columns == ["id", "label", "x", "prediction", "label'"]
    assert written["id", "label"].equals(TABLE["id", "label"])
    assert written["x"].cast(float).equals(TABLE["x"])
    assert written["label'"].to_list() == model.classify(TABLE).tolist()
    np.testing.assert_allclose(written["prediction"].cast(float), model.predict(TABLE), rtol=1e-12)


def test_each_line_of_an_explanation_keeps_its_row(model):
    polyak.fit(TABLE.with_columns(label=pl.Series(rng.choice(list("abc"), 100))), formula="label ~ x").save("m")
    assert run(["predict", "m", "t.csv", "t.csv", "--explain", "--keep", "id", "-o", "out.parquet"]) == 0
    assert pl.read_parquet("out.parquet")["id"].to_list() == np.repeat(IDS * 20, 3).tolist()


def test_a_model_of_a_matrix_passes_over_the_kept_columns(model):
    (fitted := polyak.fit(TABLE[["x"]].to_numpy(), np.arange(100.0))).save("m")
    TABLE["id", "x"].write_csv("new.csv")
    assert run(["predict", "m", "new.csv", "--keep", "id", "-o", "out.parquet"]) == 0
    np.testing.assert_allclose(pl.read_parquet("out.parquet")["prediction"], fitted.predict(TABLE[["x"]].to_numpy()))


def test_a_kept_column_that_is_absent_is_named_and_nothing_is_written(model, capfd):
    assert run(["predict", "m", "t.csv", "--keep", "idd", "-o", "out.parquet"]) == 2
    assert "no column 'idd' (listed under --keep); did you mean 'id'?" in capfd.readouterr().err
    assert sorted(path.name for path in Path().iterdir()) == ["m", "t.csv"]


class Lines(io.RawIOBase):
    """Stands in for standard output, and hands over each write as it is made."""

    def __init__(self):
        self.writes, self.buffer = queue.SimpleQueue(), self

    def write(self, content):
        self.writes.put(content)


@pytest.mark.parametrize("form", ["csv", "json"])
def test_a_pipe_is_answered_row_by_row(model, monkeypatch, form):
    rows, (inlet, outlet), answers = TABLE[:4]["x", "shop"], os.pipe(), Lines()
    with os.fdopen(inlet) as stdin, os.fdopen(outlet, "wb", 0) as pipe:
        monkeypatch.setattr(sys, "stdin", stdin)
        monkeypatch.setattr(sys, "stdout", answers)
        monkeypatch.setattr("signal.siginterrupt", lambda *_: None)
        (command := threading.Thread(target=run, args=[["predict", "m", "-"]], daemon=True)).start()
        pipe.write(b"x,shop\n" * (form == "csv"))
        for k, expected in enumerate(model.predict(rows)):
            line = rows[k].write_csv(include_header=False) if form == "csv" else json.dumps(rows.row(k, named=True))
            pipe.write(line.rstrip("\n").encode() + b"\n")
            answer = answers.writes.get(timeout=300).splitlines()[-1]  # the next row is sent only after this one's
            assert float(answer.split(b",")[0]) == pytest.approx(expected, rel=1e-12)
        pipe.close()
        command.join()


def test_ids_of_64_bits_in_json_are_kept_in_parquet(model):
    ids = [2**64 - 1 - k for k in range(100)]
    TABLE.with_columns(id=pl.Series(ids, dtype=pl.UInt64)).write_ndjson("new")
    assert run(["predict", "m", "new", "--keep", "id", "-o", "out.parquet"]) == 0
    assert pl.read_parquet("out.parquet")["id"].to_list() == ids
