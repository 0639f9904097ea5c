"""Damage CSV, LIBSVM and model files and formulas at random, and list whatever is neither read nor clearly refused.

python benchmarks/fuzz.py 3000     # files of each kind, with 10 s and 4 GB of data memory each; needs a Unix
"""

import resource
import signal
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support.fuzz import attempt


def hung(*_):
    raise TimeoutError


def main(count):
    signal.signal(signal.SIGALRM, hung)
    resource.setrlimit(resource.RLIMIT_DATA, (4 << 30, 4 << 30))
    with tempfile.TemporaryDirectory() as folder:
        for kind in ("csv", "svm", "polyak", "formula"):
            tally = Counter()
            for seed in range(count):
                signal.alarm(10 if seed > 10 else 60)  # the first ones compile
                try:
                    tally["read" if attempt(kind, seed, Path(folder)) else "refused"] += 1
                except BaseException as error:
                    tally["faults"] += 1
                    place = [frame for frame in traceback.extract_tb(error.__traceback__) if "polyak" in frame[0]][-1:]
                    print(kind, seed, f"{error!r:.150}", *(f"{Path(at[0]).name}:{at[1]}" for at in place), flush=True)
            print(kind, dict(tally), flush=True)


if __name__ == "__main__":
    main(int(sys.argv[1]))
