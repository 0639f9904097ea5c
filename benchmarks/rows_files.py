"""One pass over a CSV file of about 250 MB, as a whole process, against Vowpal Wabbit reading the same file."""

import tempfile
from pathlib import Path

import files
import polars as pl
from clock import process
from contest import Outcome, Row

BYTES = 250e6
TABLES = ("large", "flights", "claims")


def race(name):
    """The real tables are repeated to reach the size. `files.py` compares the held-out losses."""
    table = pl.from_pandas(files.table_of(name))
    header, _, rows = table.write_csv().encode().partition(b"\n")
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "rows.csv")).write_bytes(header + b"\n" + rows * round(BYTES / len(rows)))
        command = "-m", "polyak", "fit", path, "--target", "y", "--passes", 1, "--output", Path(folder, "ours")
        process(*command, repeats=1)  # which compiles the loops
        ours, _ = process(*command)
        labelled = ",".join("_label" if column == "y" else column for column in table.columns)
        options = "--loss_function=logistic", "-b", 20, "--csv", "--csv_header", labelled, "-f", Path(folder, "theirs")
        return Outcome(name, ours, "Vowpal Wabbit", process("-c", files.VW, *options, "-d", path, repeats=2)[0])


ROWS = [Row("`polyak fit --passes 1` on a 250 MB CSV file", 2, lambda wanted: map(race, filter(wanted, TABLES)))]
