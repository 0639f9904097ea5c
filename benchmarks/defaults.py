"""What a fit with no formula makes of categories with many levels, beside another checkout.

    python benchmarks/defaults.py intervals prediction --against ../other/src

`intervals` fits panels in which x1 is related to the effects of workers and firms, and x2 is not. `prediction` holds
out a fifth of the rows of tables that have identifiers.
"""

import argparse
import multiprocessing
import sys
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import pandas as pd
import problems
from clock import duration

TRUTH = {"x1": 0.3, "x2": -0.2}
_PATIENCE, _MOST_CALLS = 3.0, 5  # seconds, and calls, after which a fit is not timed again


def flights(late):
    table = problems.flights_table("tailnum", "dest", "flight").astype({"flight": "category", "month": "category"})
    return table.assign(y=1 * (table.arr_delay > 15) if late else table.arr_delay).drop(columns="arr_delay")


def criteo():
    return pd.read_csv(problems.DATA / "criteo-sample.csv.gz").drop(columns="Id").rename(columns={"Label": "y"})


TABLES = {
    "criteo-sample": criteo,
    "flights, minutes": partial(flights, late=False),
    "flights, late": partial(flights, late=True),
    "clicks, 20,000": partial(problems.clicks_table, 20_000),
    "clicks, 200,000": partial(problems.clicks_table, 200_000),
    "clicks, 1,000,000": problems.clicks_table,
}


def use(source):
    sys.path[:0] = [source] if source else []
    warnings.simplefilter("ignore")


def panel_intervals(target, loss, rows, seed):
    import polyak

    ids = ["worker", "firm", "year"]
    model = polyak.fit(problems.panel(rows, seed=seed)[[target, *TRUTH, *ids]], target, loss=loss, categorical=ids)
    if model.why_no_errors:
        return np.full((len(TRUTH), 2), np.nan)
    return model.intervals()[[list(model.names).index(name) for name in TRUTH]]


def intervals(sides, arguments):
    print("| Panel | Checkout | x1: intervals given, and of those covering | x2 |\n| --- | --- | --- | --- |")
    for target, loss in (("y", "squared"), ("count", "poisson")):
        for side, pool in sides.items():
            runs = range(arguments.runs if side == "this" else max(1, arguments.runs // 10))
            lower, upper = np.array([*pool.map(partial(panel_intervals, target, loss, arguments.rows), runs)]).T
            truth = np.array([*TRUTH.values()])[:, None]
            counts = zip(np.isfinite(lower).sum(axis=1), ((lower < truth) & (truth < upper)).sum(axis=1), strict=True)
            cells = " | ".join(f"{given} of {len(runs)}, {covering}" for given, covering in counts)
            print(f"| {loss} | {side} | {cells} |", flush=True)


def held_out(name, clock):
    """Return the loss on the other rows, and the least seconds of a fit."""
    import polyak

    table = TABLES[name]().sample(frac=1, random_state=0)
    train, test = table[len(table) // 5 :], table[: len(table) // 5]
    polyak.fit(train[:20_000], "y")  # which loads the compiled loops
    times = []
    while len(times) < _MOST_CALLS and sum(times) < _PATIENCE:
        began, model = clock(), polyak.fit(train, "y")
        times.append(clock() - began)
    return model.score(test)["loss"], min(times)


def prediction(sides, arguments):
    print("| Table |", *(f"{side.title()} checkout: loss, time |" for side in sides))
    print("| --- " * (1 + len(sides)) + "|")
    clock = time.process_time if arguments.cpu else time.perf_counter
    for name in (name for name in TABLES if any(part in name for part in arguments.tables)):
        results = (pool.submit(held_out, name, clock).result() for pool in sides.values())
        print(f"| {name} |", *(f"{loss:.5g}, {duration(seconds)} |" for loss, seconds in results), flush=True)


if __name__ == "__main__":
    studies = {study.__name__: study for study in (intervals, prediction)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--against", metavar="SOURCE", help="the src folder of another checkout")
    parser.add_argument("--runs", type=int, default=200, help="panels, of which the other checkout fits a tenth")
    parser.add_argument("--rows", type=int, default=20_000, help="of each panel")
    parser.add_argument("--tables", nargs="+", default=[""], help="only those whose names hold one of these")
    parser.add_argument("--cpu", action="store_true", help="report processor time, as on a busy machine")
    given, spawn = parser.parse_args(), multiprocessing.get_context("spawn")
    sources = ({"that": given.against} if given.against else {}) | {"this": None}
    pools = {side: ProcessPoolExecutor(1, spawn, use, (source,)) for side, source in sources.items()}
    for study in given.studies:
        studies[study](pools, given)
