"""polyak against itself: against another checkout, or with each of its shortcuts switched off in turn.

python benchmarks/regressions.py --against ../other/src
python benchmarks/regressions.py --shortcuts
"""

import argparse
import multiprocessing
import re
import sys
import tempfile
import time
import warnings
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from unittest.mock import patch

import numpy as np
import problems


def ridge(name, loss="logistic", **options):
    X, y = problems.BINARY[name]()
    return X, y, {"loss": loss, "l2": 1 / len(y), **options}


def shape(name):
    X, y = problems.shaped(name)
    return X, y, {"loss": "softmax" if y.max() > 1 else "logistic", "l2": 1 / len(y)}


def fit(X, y, options):
    import polyak

    return partial(polyak.fit, X, y, **options)


def path(X, y):
    import polyak

    return partial(polyak.path, X, 1.0 * y, loss="squared", ratio=0.01, folds=None, standardize=False, tol=1e-4)


def intervals(table):
    return partial(fit(table, "y", {})().predict_interval, table)


def clustered(name, count):
    X, y = problems.shaped(name)
    return fit(X, y, {"cluster": np.random.default_rng(0).integers(count, size=len(y))})


def predict(X, y):
    return partial(fit(X, y, {"inference": None})().predict, X)


def stream(X, y, size, calls):
    import polyak

    order = np.random.default_rng(0).permutation(len(y))
    batches = [(X[rows], y[rows]) for rows in np.split(order[: size * calls], calls)]

    def learn():
        learner = polyak.Online("logistic").update(*batches[0])
        return [(learner.predict(rows), learner.update(rows, labels)) for rows, labels in batches[1:]]

    return learn


@cache
def folder():
    return tempfile.TemporaryDirectory()


def on_file(table, name, layout=None, **options):
    import polars as pl

    file, frame = Path(folder().name, name), pl.from_pandas(table)
    frame.write_csv(file, **layout or {}) if file.suffix == ".csv" else frame.write_parquet(file)
    return fit(file, None, options)


def first(count, X, y):
    return X[:count], y[:count]


def few_rows():
    X, y = problems.shaped("more columns than rows")
    return X[:300] * np.geomspace(0.1, 10, X.shape[1]), y[:300]


CLAIMS = {"target": "ClaimNb", "loss": "poisson", "exposure": "Exposure"}
LAYOUTS = {
    "plain": {},
    "quoted TSV": {"separator": "\t", "quote_style": "always"},
    "US dates": {"datetime_format": "%m/%d/%Y"},
    "German": {"separator": ";", "decimal_comma": True, "datetime_format": "%d.%m.%Y"},
}
JOBS = {
    **{
        f"ridge, {loss}, {name}": lambda name=name, loss=loss: fit(*ridge(name, loss))
        for name in problems.BINARY
        for loss in ("logistic", "squared")
    },
    "ridge, logistic, imdb, one thread": lambda: fit(*ridge("imdb", threads=1)),
    **{f"ridge, {name}": lambda name=name: fit(*shape(name)) for name in problems.SHAPES},
    **{
        f"default, {name}": lambda name=name: fit(*problems.BINARY[name](), {})
        for name in ("flights", "wishart", "a9a", "imdb", "clicks")
    },
    **{f"default, {name}": lambda name=name: fit(*problems.shaped(name), {}) for name in list(problems.SHAPES)[:2]},
    "default, least squares, flights": lambda: fit(*problems.flight_delays(), {}),
    "default, more columns than rows": lambda: fit(*problems.shaped("more columns than rows"), {}),
    "default, claims frame": lambda: fit(problems.claims_table(), None, CLAIMS),
    "default, 200-row frame": lambda: fit(problems.one_category(200, 5), "y", {}),
    "default, one large category": lambda: fit(problems.one_category(1_000_000, 20_000), "y", {}),
    "default, gaps, California": lambda: fit(problems.california_table(), "median_house_value", {}),
    **{
        f"no error bars, {name}": lambda name=name: fit(*problems.shaped(name), {"inference": None})
        for name in list(problems.SHAPES)[:2]
    },
    "chosen ridge, a9a": lambda: fit(*problems.libsvm("a9a"), {"l2": "auto"}),
    "40 clusters, 2,000 rows": lambda: clustered("2,000 rows", 40),
    **{f"{count} clusters, heavy tails": lambda count=count: clustered("heavy tails", count) for count in (50, 5000)},
    "softmax, reuters": lambda: fit(*problems.libsvm("reuters-r8"), {"loss": "softmax", "l2": 2e-4}),
    "softmax, fashion": lambda: fit(*first(20_000, *problems.fashion_classes()), {"loss": "softmax", "l2": 1e-3}),
    "hinge, imdb": lambda: fit(*ridge("imdb", "hinge", tol=1e-4)),
    "hinge, a9a": lambda: fit(*ridge("a9a", "hinge", tol=1e-4)),
    "hinge, few rows": lambda: fit(*few_rows(), {"loss": "hinge", "l2": 1.0}),
    "quantile, flights": lambda: fit(*first(50_000, *problems.flight_delays()), {"loss": "quantile"}),
    "quantile, 1,000 rows": lambda: fit(*first(1000, *problems.flight_delays()), {"loss": "quantile"}),
    "huber, flights": lambda: fit(*problems.flight_delays(), {"loss": "huber"}),
    "lasso, flights": lambda: fit(*problems.flight_delays(), {"l1": 0.1}),
    "lasso, logistic, imdb": lambda: fit(*problems.libsvm("imdb"), {"l1": 4e-5}),
    "path, flights": lambda: path(*problems.flight_delays()),
    "path, wishart": lambda: path(*problems.wishart(200_000)),
    "path, imdb": lambda: path(*problems.libsvm("imdb")),
    "one pass, flights": lambda: fit(*problems.flights(), {"passes": 1}),
    "one pass, imdb": lambda: fit(*ridge("imdb", passes=1)),
    "sgd epoch, flights": lambda: fit(*ridge("flights", method="sgd", passes=1)),
    "sgd, 100 rows": lambda: fit(*problems.shaped("100 rows"), {"method": "sgd", "passes": 5}),
    "saga epoch, imdb": lambda: fit(*ridge("imdb", method="saga", passes=1)),
    **{f"Online, flights, {size}": lambda size=size: stream(*problems.flights(), size, 300) for size in (1, 1000)},
    "Online, imdb, 100": lambda: stream(*problems.libsvm("imdb"), 100, 250),
    "kernel, every row": lambda: fit(*first(8000, *problems.libsvm("a9a")), {"kernel": "rbf"}),
    "kernel, centres": lambda: fit(*problems.wishart(120_000, 8), {"kernel": "rbf"}),
    "CSV, claims": lambda: on_file(problems.claims_table(), "claims.csv", **CLAIMS),
    **{
        f"CSV, {name}": lambda layout=layout: on_file(problems.one_category(300_000, 5), "t.csv", layout, target="y")
        for name, layout in LAYOUTS.items()
    },
    "Parquet, claims": lambda: on_file(problems.claims_table(), "claims.parquet", **CLAIMS),
    "CSV, large table, one pass": lambda: on_file(problems.large_table(1_000_000), "large.csv", target="y", passes=1),
    "predict, claims frame": lambda: partial(fit(t := problems.claims_table(), None, CLAIMS)().predict, t),
    "predict, 200-row frame": lambda: predict(problems.one_category(200, 5), "y"),
    "predict intervals, 900 levels": lambda: intervals(problems.one_category(100_000, 900)),
    "predict, wishart": lambda: predict(*problems.wishart()),
}


def never(*_):
    return None


def no_fields(*_):
    return []


# For each shortcut: what to replace in `polyak.solvers` to switch it off, and the jobs that take it.
SHORTCUTS = {
    "pilot on a sample": ({"pilot._LARGEST_SHARE": 0}, "logistic, (flights|wishart|fashion)|1e7"),
    "float32 Hessians": ({"newton._SINGLE_COLUMNS": np.inf}, "ridge.*fashion"),
    "a Hessian for each class": ({"plan.prefers_matrix": never}, "100 classes"),
    "an exact Hessian of sparse least squares": ({"costs._EXACT_PASSES": 0}, "squared, (a9a|w8a)"),
    "a last step with no pass": ({"descent._SURE_LANDING": 0}, "squared, (a9a|w8a|fashion)"),
    "exact line search on a quadratic": ({"descent._FURTHEST": 0}, "squared, (imdb|clicks)"),
    "longer steps down a tail": ({"newton._TAIL_STRIDE": 1}, "five rows|default, (a9a|flights|claims)"),
    "one-hot fields": ({"diagonal._one_hot_fields": no_fields}, "ridge.*clicks|million"),
    "leading subspace": ({"subspace.Subspace.of": never}, "5,000 columns|million"),
    "dual ascent": ({"plan._prefers_dual": never}, "hinge, (imdb|a9a)|one thread"),
    "row space": ({"row_space._MOST_ROWS": 0}, "more columns|few rows"),
    "working sets": ({"plan._LASSO_COLUMNS": np.inf}, "lasso, logistic"),
    "interior points first": ({"plan._INTERIOR_ROWS": 0}, "quantile, 1,000"),
    "compressed least squares": ({"sequence.compressed": never}, "path, (flights|wishart)"),
    "one Hessian along a path": ({"sequence._continues": never}, "path, (flights|wishart)"),
}


def serve(pipe, source):
    """Time calls of jobs in this process, with the polyak in `source`."""
    sys.path[:0] = [source] if source else []
    warnings.simplefilter("ignore")
    current = None, None
    for name, changes in iter(pipe.recv, None):
        if name != current[0]:
            current = name, JOBS[name]()
            current[1]()  # loads the compiled loops
        with ExitStack() as stack:
            for target, value in changes.items():
                stack.enter_context(patch(f"polyak.solvers.{target}", value))
            began, used = time.perf_counter(), time.process_time()
            result = current[1]()
            pipe.send((time.perf_counter() - began, time.process_time() - used, getattr(result, "passes", np.nan)))


def started(source=None):
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.get_context("spawn").Process(target=serve, args=(theirs, source), daemon=True).start()
    return ours


def race(label, name, sides, arguments):
    """Alternate the two sides, and print the least time of each."""
    runs = [], []
    while not runs[0] or (sum(run[0] for side in runs for run in side) < arguments.seconds and len(runs[0]) < 300):
        for (pipe, changes), own in zip(sides, runs, strict=True):
            pipe.send((name, changes))
            own.append(pipe.recv())
    (a, a_passes), (b, b_passes) = (min(run[arguments.cpu :][:: 2 - arguments.cpu] for run in own) for own in runs)
    print(
        f"| {label} | {1e3 * a:.4g} ms, {a_passes:.3g} | {1e3 * b:.4g} ms, {b_passes:.3g} | {b / a:.2f} |", flush=True
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("pattern", nargs="?", default="", help="run only the jobs, or shortcuts, that match")
    parser.add_argument("--against", metavar="SOURCE", help="the src folder of another checkout")
    parser.add_argument("--shortcuts", action="store_true")
    parser.add_argument("--seconds", type=float, default=1.5, help="how long to go on repeating each job")
    parser.add_argument("--cpu", action="store_true", help="report processor time, as on a busy machine")
    arguments, here = parser.parse_args(), started()
    if arguments.against:
        print("| Job | That checkout: time, passes | This one | Ratio |\n| --- | --- | --- | --- |")
        there = started(arguments.against)
        for job in filter(partial(re.search, arguments.pattern), JOBS):
            race(job, job, [(there, {}), (here, {})], arguments)
    for shortcut in filter(partial(re.search, arguments.pattern), SHORTCUTS) if arguments.shortcuts else ():
        changes, pattern = SHORTCUTS[shortcut]
        for job in filter(partial(re.search, pattern), JOBS):
            race(f"{shortcut} | {job}", job, [(here, {}), (here, changes)], arguments)
