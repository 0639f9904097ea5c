"""Seeded models of every kind of term, awkward rows for them, and the ways in which a database can hold the rows."""

import datetime
import sqlite3
from contextlib import closing
from dataclasses import replace

import numpy as np
import polars as pl

import polyak
from polyak.engine.losses import Logistic, Poisson, Softmax, Squared

ODD = 'o\'dd "name"; --'
LEVELS = [
    "male",
    "Écully",
    "it's",
    'a "b"',
    "x'); DROP TABLE t; --",
    "AB",
    "ab",
    "7",
    "1.5",
    "two\nlines",
    "%",
    "\\",
    "NA",
]
STRANGERS = ["MALE", " male ", "ÉCULLY", "E\u0301cully", "Ab", "7.0", " AB", "new", "", "null", "true"]
SIMPLE = ["x", "z", "n", "share", "price", "flag", "t", "day", "g", "C(h)", "many", f"`{ODD}`"]
TERMS = [
    *SIMPLE, "x:z", "x:g", "g:C(h)", "z:C(h):C(flag)", "poly(z, 5)", "poly(x, 2, raw=True):C(h)", "poly(t, 3)",
    "log(z)", "sqrt(abs(x))", "I(x**2 / z)", "I(n % 3 - x // 0.7)", "I(x > 0 and not n == 2)", "pmin(x, z)",
    "I(g == 'Male' or -1 < x <= 1)", "I(t > '2024-02-29')", "log1p(z):floor(x)", "bins(x, [-1, 0, 0.5])",
    "bins(log(z), [0]):C(h)", "C(I(n > 2))", "hour(t)", "weekday(t)", "month(t)", "year(t)",
    "month(day)", "I(sin(hour(t) / 4))", "s(x)", "s(z, by=g)", "s(x, z)", "s(t)", "s(share, C(h))", "s(g, C(h))",
    "re(many)",
]  # fmt: skip


def table(rng, rows):
    seconds = rng.integers(1_640_000_000, 1_740_000_000, rows) + rng.choice([0, 0.25], rows)
    times = [datetime.datetime(1970, 1, 1) + datetime.timedelta(seconds=s) for s in seconds]
    return {
        "x": rng.normal(size=rows).round(rng.choice([1, 12])).tolist(),
        "z": rng.lognormal(size=rows).tolist(),
        "n": rng.integers(-3, 7, rows).tolist(),
        "share": [f"{k}%" for k in rng.integers(0, 100, rows)],
        "price": [f"{x:,.2f} €".translate({44: 46, 46: 44}) for x in rng.normal(0, 2000, rows)],
        "flag": (rng.random(rows) < 0.4).tolist(),
        "t": times,
        "day": [time.strftime("%d/%m/%Y") for time in rng.permutation(times)],
        "g": rng.choice(LEVELS, rows).tolist(),
        "h": rng.integers(1, 4, rows).tolist(),
        "many": [f"id{k}" for k in rng.integers(0, 60, rows)],
        ODD: rng.choice(["up", "down"], rows).tolist(),
        "e": rng.uniform(0.1, 2, rows).tolist(),
    }


def with_gaps(rng, columns, names, share):
    return columns | {name: [None if rng.random() < share else v for v in columns[name]] for name in names}


def model(seed, terms=None):
    """The coefficients are drawn, so that every column counts and every link can be tried on one fit."""
    rng = np.random.default_rng(seed)
    columns = table(rng, 400)
    columns = with_gaps(rng, columns, rng.choice(list(columns)[:-1], 3), 0.05) | {"y": rng.normal(size=400)}
    terms = terms or list(rng.choice(TERMS, 5, replace=False))
    fitted = polyak.fit(columns, formula="y ~ " + " + ".join(terms), inference=None, tol=1e-2)
    loss = [Squared(), Logistic(), Poisson(), Softmax(3)][seed % 4]
    outputs = 3 if isinstance(loss, Softmax) else 1
    sizes = np.ones(fitted.theta.shape[1])
    for j, term in enumerate(fitted.encoding.numbers[: len(fitted.encoding.numbers) - len(fitted.encoding.hidden)], 1):
        sizes[j] = 1 / max(np.abs(term.extent or 1).max(), 1)
    theta, gap_theta = 0.2 * sizes * rng.normal(size=(2, outputs, len(sizes)))
    return replace(
        fitted,
        loss=loss,
        theta=theta,
        gap_theta=None if fitted.gap_theta is None else gap_theta,
        classes=np.array(["it's", '"', "+"]) if outputs > 1 else None,
        roles={"exposure": "e"} if loss.log_link else {"offset": "e"} if seed % 8 == 1 else {},
    )


def awkward(seed, rows=60):
    """Return new rows as a frame, with gaps everywhere, levels in other spellings, and numbers beyond the fit's."""
    rng = np.random.default_rng([seed, 1])
    columns = table(rng, rows)
    strange = {
        "x": [np.nan, -1.0, 0.0, 0.5, 9.0, -9.0],
        "z": [1.0, 1e-9],
        "share": ["1", "-3%", "(4%)", "NA", " 12 % ", "", "1e-1"],
        "price": ["1.200", "€ 3", "5-", "−7,5", "n/a", "1 000,5"],
        "t": [
            datetime.datetime(2024, 2, 29),
            datetime.datetime(2000, 12, 31, 23, 59, 59),
            datetime.datetime(1900, 3, 1),
        ],
        "day": ["01/02/2024", "2024-03-01", "31.12.2023", "2024-01-31T23:30:00-02:00", "2024-05-06 07:08Z", "NA"],
        "g": STRANGERS,
        "h": [9],
        "many": ["id999", "ID1"],
    }
    for name, values in strange.items():
        for row, value in zip(rng.permutation(rows), values, strict=False):
            columns[name][row] = value
    return pl.DataFrame(with_gaps(rng, columns, list(columns)[:-1], 0.06))


def in_duckdb(expression, frame):
    import duckdb

    with duckdb.connect(config={"threads": 1}) as database:
        database.register("new", frame.to_arrow())
        return np.array(database.execute(f"SELECT {expression} FROM new").fetchall(), float).squeeze()


def in_sqlite(expression, frame):
    """It has no type for dates, which it holds as text, nor for booleans."""
    names = ", ".join('"{}"'.format(name.replace('"', '""')) for name in frame.columns)
    rows = [[str(v) if isinstance(v, datetime.date) else v for v in row] for row in frame.rows()]
    with closing(sqlite3.connect(":memory:")) as database:
        database.execute(f"CREATE TABLE new ({names})")
        database.executemany(f"INSERT INTO new VALUES ({', '.join('?' * frame.width)})", rows)
        return np.array(database.execute(f"SELECT {expression} FROM new").fetchall(), float).squeeze()
