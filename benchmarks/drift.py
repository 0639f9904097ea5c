"""Streams that drift, and intervals that are looked at again and again. Nothing here is timed.

    python benchmarks/drift.py losses [--streams flip bank]   # half_life="auto" beside river and Vowpal Wabbit
    python benchmarks/drift.py anytime [--runs 200]           # how often the anytime intervals ever miss
    python benchmarks/drift.py alarms [--runs 200]            # when a stream loses its error bars

Each peer is credited with the best of a grid of learning rates, chosen afterwards for each stream.
"""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import problems
from files import VW

import polyak

RIVER_RATES = (0.001, 0.003, 0.01, 0.03, 0.1)
VW_SETTINGS = [
    *(("-l", rate) for rate in (0.1, 0.5, 2, 10)),
    *(("-l", rate, "--power_t", 0) for rate in (0.003, 0.01, 0.03, 0.1, 0.3)),  # its setting for drift
]


def made_up(truth, rows=40_000, width=10):
    """`truth(a, b, t)` gives the coefficients at the times t in [0, 1), from two random vectors."""
    rng = np.random.default_rng(0)
    X, (a, b) = rng.normal(size=(rows, width)), rng.normal(size=(2, width)) * 2 / width**0.5
    margins = np.vecdot(X, truth(a, b, np.arange(rows)[:, None] / rows))
    return pd.DataFrame(X).add_prefix("x"), problems.coin_flips(rng, margins)


def bank():
    table = pd.read_csv(problems.DATA / "bank-full.csv.gz", sep=";")
    return table.drop(columns="y"), (table.y == "yes").to_numpy(int)


def flights():
    table = problems.flights_table()
    return table.drop(columns="arr_delay").astype({"month": str}), (table.arr_delay > 15).to_numpy(int)


STREAMS = {
    "steady": partial(made_up, lambda a, b, t: a),
    "flip": partial(made_up, lambda a, b, t: np.where(t < 0.5, a, -a)),
    "slow drift": partial(made_up, lambda a, b, t: a * np.cos(np.pi * t) + b * np.sin(np.pi * t)),
    "bank": bank,
    "flights": flights,
}


def log_loss(y, margins):
    return float(np.logaddexp(0, (1 - 2 * y) * np.asarray(margins)).mean())


def river_loss(table, y):
    """Numbers are standardised as they come, and levels are flags. The intercept's rate is tried both ways."""
    from river import linear_model, optim, preprocessing

    scaler, rows = preprocessing.StandardScaler(), []
    numbers, levels = table.select_dtypes("number"), table.select_dtypes(exclude="number")
    for own, names in zip(numbers.to_dict("records"), levels.to_numpy().tolist(), strict=True):
        scaler.learn_one(own)
        rows.append(scaler.transform_one(own) | dict.fromkeys(enumerate(names), 1))

    def loss(rate, intercept_rate):
        model, chances = linear_model.LogisticRegression(optim.SGD(rate), intercept_lr=intercept_rate), []
        for row, label in zip(rows, y.tolist(), strict=True):
            chances.append(model.predict_proba_one(row)[bool(label)])
            model.learn_one(row, label)
        return float(-np.log(np.maximum(chances, 1e-15)).mean()), rate

    best = min(loss(rate, rate) for rate in RIVER_RATES)
    return min(best, loss(best[1], 0.01))


def vw_loss(table, y):
    line = pd.Series(2 * y - 1).astype(str) + " |"
    for name, column in table.items():
        line += f" {name}{':' if column.dtype.kind in 'if' else '='}" + column.astype(str)
    with tempfile.TemporaryDirectory() as folder:
        rows, margins = Path(folder, "rows"), Path(folder, "margins")
        rows.write_text("\n".join(line))

        def loss(settings):
            options = "--loss_function=logistic", "-d", rows, "-p", margins, *settings
            subprocess.run([sys.executable, "-c", VW, *map(str, options)], check=True)
            return log_loss(y, np.loadtxt(margins)), " ".join(map(str, settings))

        return min(map(loss, VW_SETTINGS))


def losses(arguments):
    print('| Stream | No half-life | "auto" | river | Vowpal Wabbit |\n' + "| --- " * 5 + "|")
    for name in arguments.streams:
        table, y = STREAMS[name]()
        ours = (polyak.Online("logistic", half_life=h).update(table, y).progressive_loss for h in (None, "auto"))
        theirs = ("{:.4f} ({})".format(*peer(table, y)) for peer in (river_loss, vw_loss))
        print("", name, *(f"{loss:.4f}" for loss in ours), *theirs, "", sep=" | ", flush=True)
