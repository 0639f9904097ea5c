"""Hold the bounds against real tables and against many simulated runs.

python benchmarks/guarantees.py            # both studies, in about a minute of one core
python benchmarks/guarantees.py tables     # or: runs
"""

import sys
from itertools import product
from pathlib import Path

import numpy as np
import polars as pl
from problems import DATA

import polyak

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.single_runs import CASES, CONFIDENCES, cells

PASSES, REPLICATIONS = 20, 10
RUNS, CHECKPOINTS = 10_000, [1, 10, 100, 1000]
LAWS = list(product((0.03, 0.3, 1.5), (0, 0.5, 1)))  # C and alpha


def wine(colour):
    table = pl.read_csv(DATA / f"winequality-{colour}.csv.gz", separator=";", infer_schema_length=None)
    return table.with_columns(pl.col("quality") >= 6)


def tables():
    """Yield each raw table's name, loss, data and options."""
    claims = {"drop": ["id", "claim", "nclaims", "amount", "average", "postcode"]}
    yield "red wine", "squared", DATA / "winequality-red.csv.gz", {"target": "quality"}
    yield "white wine", "squared", DATA / "winequality-white.csv.gz", {"target": "quality"}
    yield "California", "squared", DATA / "california-housing.csv.gz", {"target": "median_house_value"}
    yield "adult, hours", "squared", DATA / "adult.csv.gz", {"target": "hours_per_week"}
    yield "bank, balance", "squared", DATA / "bank-full.csv.gz", {"target": "balance"}
    yield "Belgian, power", "squared", DATA / "beMTPL97.parquet", {"target": "power", **claims}
    yield "red wine, 6 or more", "logistic", wine("red"), {"target": "quality"}
    yield "white wine, 6 or more", "logistic", wine("white"), {"target": "quality"}
    yield "bank", "logistic", DATA / "bank-full.csv.gz", {"target": "y"}
    yield "adult", "logistic", DATA / "adult.csv.gz", {"target": "income"}
    yield (
        "Belgian, any claim",
        "logistic",
        DATA / "beMTPL97.parquet",
        {"target": "claim", "drop": ["id", *claims["drop"][2:]]},
    )


def study_tables():
    print("| Table | Loss | Rows × parameters | At the start | Bound | Observed | ± | Bound ÷ observed | 99% ÷ bound |")
    passed = True
    for name, loss, data, options in tables():
        report = polyak.guarantee(data, loss=loss, passes=PASSES, replications=REPLICATIONS, threads=1, **options)
        known, bound, observed = report.constants.assumptions, report.bound, report.observed[-1]
        single = polyak.bounds.plan(known, n=bound.n, confidence=0.99).bound.value
        error = report.stderr[-1]
        numbers = (
            bound.start,
            bound.value,
            observed,
            float(f"{error:.1g}"),
            bound.value / observed,
            single / bound.value,
        )
        figures = " | ".join(f"{number:.3g}" for number in numbers)
        print(f"| {name} | {loss} | {report.model.rows:,} × {known.dimension:.0f} | {figures} |", flush=True)
        # The bound for least squares is so sharp that the mean of a few runs may pass it by chance.
        passed &= observed - 3 * error <= bound.value < (30 * observed if loss == "squared" else bound.start)
    return passed


def study_runs():
    print("| Problem | Theorems | Cells | Exceeded ÷ allowed | Quantile ÷ bound | 99% ÷ mean: 2, 5, 7 | any |")
    passed = True
    for name, case in CASES.items():
        found = list(cells(case, LAWS, CHECKPOINTS, RUNS))
        exceeded = max(cell.exceeded / (1 - cell.confidence) for cell in found)
        at_99 = [cell for cell in found if cell.confidence == CONFIDENCES[2]]
        martingale = [cell.ratio for cell in at_99 if cell.theorem in (2, 5, 7)]
        ratios = (
            f"{max(martingale):.1f}" if martingale else "",
            f"{np.nanmax([cell.ratio_to_best for cell in at_99]):.1f}",
        )
        theorems, tightest = sorted({cell.theorem for cell in found}), np.nanmax([cell.tightness for cell in found])
        row = name, str(theorems)[1:-1], len(found), f"{exceeded:.2f}", f"{tightest:.2f}", *ratios
        print("|", " | ".join(map(str, row)), "|", flush=True)
        passed &= exceeded <= 1 and max(martingale, default=0) < 20
    return passed


if __name__ == "__main__":
    studies = {"tables": study_tables, "runs": study_runs}
    results = [studies[name]() for name in sys.argv[1:] or studies]
    sys.exit(0 if all(results) else "a figure missed its target")
