"""Whole processes on files: the command line beside Vowpal Wabbit, and beside pandas with scikit-learn.

    python benchmarks/files.py FOLDER [flights claims large]

The files are written to FOLDER and reused. A tenth of each table is held out. Vowpal Wabbit gets its best learning rate
from a small grid, and its own text format is written for it beforehand, untimed.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
import polars as pl
import problems
from clock import duration, process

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
    trials = {rate: vw(*text, "-l", rate) for rate in (0.1, 0.5, 2)}
    rate = min(trials, key=lambda rate: trials[rate][1])
    header = ",".join("_label" if column == "y" else column for column in columns)
    csv = "--csv", "--csv_header", header, "-d", folder / "train.csv"
    show("Vowpal Wabbit, one pass, CSV", process("-c", VW, "--loss_function=logistic", "-b", 20, "-l", rate, *csv))
    show("Vowpal Wabbit, one pass, its own text", min(timing for timing, _ in trials.values()), trials[rate][1])
    show(
        "Vowpal Wabbit, 10 passes",
        *vw(*text, "-l", rate, "--passes", 10, "-k", "--cache_file", folder / "cache", "--holdout_off"),
    )
    ours("polyak, one pass, CSV", "train.csv", "--passes", 1)
    ours("polyak, one pass, Parquet", "train.parquet", "--passes", 1)
    model = ours("polyak, converged, CSV", "train.csv")
    strength = 1 / (model.rows * np.median(model.l2)) if np.any(model.l2) else 1e4
    for solver in ("lbfgs", "saga") if name == "large" else ("newton-cholesky", "lbfgs"):
        show(f"pandas and scikit-learn's {solver}", process("-c", PANDAS, folder / "train.csv", solver, strength))


def enlarged(folder):
    """The same rows eleven times over, which is 3 GB, to see how time and memory grow."""
    header, _, rows = (folder / "train.csv").read_bytes().partition(b"\n")
    with (folder / "enlarged.csv").open("wb") as file:
        file.writelines([header, b"\n", *[rows] * 11])
    seconds, megabytes = process("-m", "polyak", "fit", folder / "enlarged.csv", "--target", "y", repeats=1)
    (folder / "enlarged.csv").unlink()
    print(f"| large × 11 | polyak, converged, CSV | {duration(seconds)} | {megabytes:.0f} | |")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("tables", nargs="*", default=["flights", "claims", "large"])
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Table | Job | Time | Peak MB | Held-out loss |\n| --- | --- | --- | --- | --- |")
    for name in arguments.tables:
        folder = arguments.folder / name
        if not (folder / "test.csv").exists():
            folder.mkdir(parents=True, exist_ok=True)
            write(name, folder)
        compare(name, folder)
        if name == "large":
            enlarged(folder)


if __name__ == "__main__":
    main()
