"""Fit seeded hostile problems and check every claim against other solvers.

python benchmarks/stress.py 10000            # matrices
python benchmarks/stress.py 2000 --tables    # tables, with formulas and schemas, saved and loaded again
"""

import argparse
import signal
import sys
import tempfile
from collections import Counter
from pathlib import Path

from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import hostile, hostile_tables
from support.reference import JudgeError


def hung(*_):
    raise TimeoutError


def matrix(seed):
    outcome, model = hostile.verdict(seed)
    X, _, options, traps = hostile.problem(seed)
    posed = X.shape, options["loss"], [name for name in ("l1", "l2") if name in options], traps
    return outcome, f"{posed} {model.method}, {model.passes:.0f} passes, gap {model.gap:.1g}, {model.reason}"


def table(seed):
    with tempfile.TemporaryDirectory() as folder:
        case = hostile_tables.case(seed)
        return hostile_tables.verdict(seed, Path(folder)), f"{case.route} {case.options}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--tables", action="store_true")
    parser.add_argument("--patience", type=int, default=120, help="seconds after which a fit counts as hung")
    arguments = parser.parse_args()
    signal.signal(signal.SIGALRM, hung)
    tally = Counter()
    for seed in range(arguments.first, arguments.first + arguments.count):
        signal.alarm(arguments.patience)
        try:
            outcome, detail = (table if arguments.tables else matrix)(seed)
        except JudgeError as error:
            outcome, detail = "unjudged", str(error)
        except Exception as error:  # a crash is a finding too
            outcome, detail = "crash", repr(error)
        tally[outcome.split(":")[0]] += 1
        if outcome != "converged":
            print(seed, outcome, detail, flush=True)
    print(dict(tally), flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
