"""Fit seeded hostile problems and check every claim against other solvers.

python benchmarks/stress.py 10000
"""

import argparse
import signal
import sys
from collections import Counter
from pathlib import Path

from threadpoolctl import threadpool_limits

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.hostile import problem, verdict
from support.reference import JudgeError


def hung(*_):
    raise TimeoutError


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--slow", type=float, default=float("inf"), help="also list fits that took more passes")
    parser.add_argument("--patience", type=int, default=120, help="seconds after which a fit counts as hung")
    arguments = parser.parse_args()
    signal.signal(signal.SIGALRM, hung)
    tally = Counter()
    for seed in range(arguments.first, arguments.first + arguments.count):
        signal.alarm(arguments.patience)
        try:
            outcome, model = verdict(seed)
            detail = f"{model.method}, {model.passes:.0f} passes, gap {model.gap:.1g}, {model.reason}"
        except JudgeError as error:
            outcome, model, detail = "unjudged", None, str(error)
        except Exception as error:  # a crash is a finding too
            outcome, model, detail = "crash", None, repr(error)
        tally[outcome.split(":")[0]] += 1
        if outcome != "converged" or model.passes > arguments.slow:
            X, _, options, traps = problem(seed)
            penalty = [name for name in ("l1", "l2") if name in options]
            print(seed, outcome, X.shape, options["loss"], penalty, traps, detail, flush=True)
    print(dict(tally), flush=True)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
