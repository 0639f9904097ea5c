"""Print a line for each problem behind the table of docs/benchmarks.md, and then a row for each call.

    python benchmarks/table.py                  # every row
    python benchmarks/table.py dense paths      # those of rows_dense.py and rows_paths.py
    python benchmarks/table.py --matching wide --problems genes

Each `rows_*.py` beside this file has a list `ROWS`.
"""

import argparse
import importlib
import statistics
import warnings
from pathlib import Path

from clock import duration

MODULES = sorted(path.stem.removeprefix("rows_") for path in Path(__file__).parent.glob("rows_*.py"))


def ratio(outcome):
    return f"{'over ' if outcome.cut_off else ''}{outcome.ratio:.2g}" if outcome.ratio < 99 else f"{outcome.ratio:.0f}"


def summary(row, outcomes):
    mean = statistics.geometric_mean(outcome.ratio for outcome in outcomes)
    met = (mean if row.in_mean else min(outcome.ratio for outcome in outcomes)) >= row.target
    cells = [
        row.call,
        ", ".join(dict.fromkeys(outcome.peer for outcome in outcomes)),
        ", ".join(f"{outcome.problem} {ratio(outcome)}" for outcome in outcomes),
        f"{mean:.2g}",
        f"{row.target:g}{' in mean' if row.in_mean else ''}{'' if met else ', missed'}",
    ]
    return f"| {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("modules", nargs="*", default=MODULES, help=", ".join(MODULES))
    parser.add_argument("--matching", default="", help="text that a row's call must hold")
    parser.add_argument("--problems", nargs="+", help="race only the problems whose names hold one of these")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")

    def wanted(problem):
        return any(part in problem for part in arguments.problems or [""])

    lines = ["| Call | Fastest peer | Its time over ours | Geometric mean | Aim |", "| --- " * 5 + "|"]
    for module in arguments.modules:
        for row in importlib.import_module(f"rows_{module}").ROWS:
            outcomes = []
            for found in row.outcomes(wanted) if arguments.matching in row.call else ():
                outcomes.append(found)
                times = f"polyak {duration(found.ours)}, {found.peer} {duration(found.theirs)}"
                print(f"{row.call}; {found.problem}: {times}, ratio {ratio(found)}", flush=True)
            lines += [summary(row, outcomes)] if outcomes else []
    print("", *lines, sep="\n")


if __name__ == "__main__":
    main()
