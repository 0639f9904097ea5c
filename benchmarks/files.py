"""Whole processes on files: the command line beside Vowpal Wabbit, and beside pandas with scikit-learn.

    python benchmarks/files.py FOLDER [flights claims large]

The files are written to FOLDER and reused. A tenth of each table is held out. Vowpal Wabbit gets its best learning rate
from a small grid, and its own text format is written for it beforehand, untimed.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import polars as pl
import problems
from clock import duration

import polyak

VW = "import sys, vowpalwabbit; vowpalwabbit.Workspace(arg_list=['--quiet', *sys.argv[1:]]).finish()"
PANDAS = """
import sys, pandas as pd, scipy.sparse as sp
from sklearn import linear_model, preprocessing
table = pd.read_csv(sys.argv[1], engine="pyarrow")
y = table.pop("y")
numbers = preprocessing.scale(table.select_dtypes("number"))
levels = preprocessing.OneHotEncoder().fit_transform(table.select_dtypes(exclude="number"))
X = sp.hstack([numbers, levels], format="csr")
linear_model.LogisticRegression(solver=sys.argv[2], C=float(sys.argv[3]), tol=1e-5, max_iter=1000).fit(X, y)
"""


def table_of(name):
    """With a target `y` of ±1."""
    if name == "large":
        return problems.large_table(3_000_000 + 300_000)
    if name == "claims":
        table = problems.claims_table().rename(columns={"ClaimNb": "y"})
        return table.assign(y=2 * (table.y > 0) - 1)
    table = problems.flights_table().rename(columns={"arr_delay": "y"})
    return table.assign(y=2 * (table.y > 15) - 1, month="m" + table.month.astype(str))


def write(name, folder):
    table = pl.from_pandas(table_of(name))
    held = pl.int_range(pl.len()) % 11 == 5
    for part, rows in (("train", table.filter(~held)), ("test", table.filter(held))):
        features = [
            pl.lit(f" {c}{':' if kind.is_numeric() else '='}") + pl.col(c).cast(str)
            for c, kind in rows.schema.items()
            if c != "y"
        ]
        rows.select(pl.concat_str(pl.col("y").cast(str), pl.lit(" |"), *features)).write_csv(
            folder / f"{part}.vw", include_header=False
        )
        rows.write_parquet(folder / f"{part}.parquet")
        rows.write_csv(folder / f"{part}.csv")


def process(*command, repeats=3):
    """The least wall time, and the peak megabytes."""
    times = []
    while len(times) < repeats and sum(times) < 8:
        began = time.perf_counter()
        _, status, usage = os.wait4(
            subprocess.Popen([sys.executable, *map(str, command)], stdout=subprocess.DEVNULL).pid, 0
        )
        times.append(time.perf_counter() - began)
        assert status == 0, command
    return min(times), usage.ru_maxrss / 1024


def compare(name, folder):
    labels, columns = (
        pl.read_parquet(folder / "test.parquet")["y"].to_numpy(),
        pl.read_parquet_schema(folder / "test.parquet"),
    )

    def show(job, timing, loss=np.nan):
        print(
            f"| {name} | {job} | {duration(timing[0])} | {timing[1]:.0f} | {loss:.5f} |".replace("nan", ""), flush=True
        )

    def ours(job, file, *options):
        timing = process("-m", "polyak", "fit", folder / file, "--target", "y", "--output", folder / "model", *options)
        model = polyak.load(folder / "model")
        show(job, timing, model.score(folder / "test.parquet")["loss"])
        return model

    def vw(*options, repeats=1):
        timing = process(
            "-c", VW, "--loss_function=logistic", "-b", 20, "-f", folder / "vw.model", *options, repeats=repeats
        )
        process(
            "-c", VW, "-t", "-i", folder / "vw.model", "-d", folder / "test.vw", "-p", folder / "margins", repeats=1
        )
        return timing, np.logaddexp(0, -labels * np.loadtxt(folder / "margins")).mean()

    text = "-d", folder / "train.vw"
    rate = min((0.1, 0.5, 2), key=lambda rate: vw(*text, "-l", rate)[1])
    header = ",".join("_label" if column == "y" else column for column in columns)
    csv = "--csv", "--csv_header", header, "-d", folder / "train.csv"
    show("Vowpal Wabbit, one pass, CSV", process("-c", VW, "--loss_function=logistic", "-b", 20, "-l", rate, *csv))
    show("Vowpal Wabbit, one pass, its own text", *vw(*text, "-l", rate, repeats=3))
    show(
        "Vowpal Wabbit, 10 passes",
        *vw(*text, "-l", rate, "--passes", 10, "-k", "--cache_file", folder / "cache", "--holdout_off"),
    )
    ours("polyak, one pass, CSV", "train.csv", "--passes", 1)
    ours("polyak, one pass, Parquet", "train.parquet", "--passes", 1)
    model = ours("polyak, converged, CSV", "train.csv")
    strength = 1 / (model.rows * np.median(model.l2)) if np.any(model.l2) else 1e4
    for solver in ("newton-cg", "lbfgs") if name == "large" else ("newton-cholesky", "lbfgs"):
        show(f"pandas and scikit-learn's {solver}", process("-c", PANDAS, folder / "train.csv", solver, strength))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", default=["flights", "claims", "large"])
    parser.add_argument("--write-only", action="store_true")
    arguments = parser.parse_args()
    for name in arguments.tables:
        folder = arguments.folder / name
        if arguments.write_only:
            folder.mkdir(parents=True, exist_ok=True)
            write(name, folder)
            continue
        if not (folder / "test.csv").exists():  # elsewhere, as a child's peak memory starts from its parent's
            process(__file__, arguments.folder, name, "--write-only", repeats=1)
        compare(name, folder)


if __name__ == "__main__":
    main()
