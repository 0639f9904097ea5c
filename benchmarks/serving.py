"""How far `predict_one` and the SQL, in DuckDB and in SQLite, are from `predict`. The aim is 1e-9.

    python benchmarks/serving.py [GENERATED MODELS]

It tries generated models on awkward rows, and then fitted ones on public data. `rows_serving.py` has the speeds.
"""

import sys
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
from problems import DATA, california_table
from rows_serving import flights_with_ids

import polyak

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import served

ROUTES = ("predict_one", "DuckDB", "SQLite")
ROWS = 2000


def distances(model, frame):
    """Each route's largest error, relative to the prediction where that is above 1. A NULL counts as infinite."""
    expected, expression = model.predict(frame), model.to_sql()
    found = [
        np.array([model.predict_one(row) for row in frame.to_dicts()]),
        served.in_duckdb(expression, frame),
        served.in_sqlite(expression, frame),
    ]
    errors = [np.where(own == expected, 0, abs(own - expected) / np.maximum(abs(expected), 1)) for own in found]
    return [np.nan_to_num(own, nan=np.inf).max() for own in errors]  # a mean that overflows must do so on every route


def fitted():
    """Yield a name, a model and some rows for it. Those from a file are all text, as it has them."""
    adult = DATA / "adult.csv.gz"
    rows = pl.read_csv(DATA / "adult-test.csv.gz", infer_schema=False, n_rows=ROWS)
    yield "adult", polyak.fit(adult, target="income"), rows
    yield "adult, smooth", polyak.fit(adult, target="income", smooth=True), rows
    homes = california_table()
    yield (
        "California, smooth",
        polyak.fit(homes, target="median_house_value", smooth=True),
        pl.from_pandas(homes[:ROWS]),
    )
    flights = flights_with_ids()
    flights["t"] = pd.to_datetime(flights[["month", "day", "hour"]].assign(year=2013))
    formula = "y ~ s(dep_delay) + s(t) + hour(t) + weekday(t) + carrier * origin + re(tailnum) + re(flight)"
    model = polyak.fit(flights[::5], formula=formula, inference=None)
    yield "flights, with ids and dates", model, pl.from_pandas(flights.sample(ROWS, random_state=0))


def report(name, errors):
    print(
        f"{name}: " + ", ".join(f"{route} {error:.0e}" for route, error in zip(ROUTES, errors, strict=True)), flush=True
    )


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    count = int(sys.argv[1]) if sys.argv[1:] else 40
    generated = [distances(served.model(seed), served.awkward(seed)) for seed in range(count)]
    report(f"{count} generated models", np.max(generated, axis=0))
    for name, model, frame in fitted():
        report(name, distances(model, frame))
