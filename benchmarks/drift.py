"""Streams that drift, and intervals that are looked at again and again. Nothing here is timed.

    python benchmarks/drift.py losses [--streams flip bank]   # half_life="auto" beside river and Vowpal Wabbit
    python benchmarks/drift.py anytime [--runs 100]           # how often the anytime intervals ever miss
    python benchmarks/drift.py alarms [--runs 100]            # when a stream loses its error bars

Each peer is credited with the best of a grid of learning rates, chosen afterwards for each stream.
"""

import argparse
import subprocess
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import problems
from files import VW
from interval_coverage import SLOPES, columns, sample, targets

import polyak

LOSSES = ("squared", "logistic")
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


def watched(loss, rng, rows=100_000, step=100):
    """Return which anytime and which fixed intervals ever missed, and the ratio of their last widths.

    Error bars are dear, so a look works them out only if the rows have grown by a tenth since they last were, or if
    some estimate is over 2.5 of those standard errors out. An anytime interval is always wider than 3.
    """
    learner, missed, seen, errors = polyak.Online(loss), np.zeros((2, len(SLOPES)), bool), 0, 0.0
    X, y = sample(rng, loss, rows)
    for stop in range(step, rows + 1, step):
        model = learner.update(X[stop - step : stop], y[stop - step : stop]).model
        if stop > 1.1 * seen or stop == rows or not (np.abs(model.coef - SLOPES) < 2.5 * errors).all():
            lower, upper = np.stack([model.intervals(anytime=True), model.intervals()]).transpose(2, 0, 1)
            missed |= (lower > SLOPES) | (upper < SLOPES)
            seen, errors = stop, model.stderr
    return *missed, (upper - lower)[0] / (upper - lower)[1]


def anytime(arguments):
    print("| Loss | Anytime intervals ever miss | Fixed ones, at least | Widest last ratio |\n" + "| --- " * 4 + "|")
    for loss in LOSSES:
        runs = np.array([watched(loss, rng) for rng in np.random.default_rng(0).spawn(arguments.runs)])
        print(
            f"| {loss} | {runs[:, 0].mean():.1%} | {runs[:, 1].mean():.0%} | {np.nanmax(runs[:, 2]):.2f} |", flush=True
        )


def alarms(arguments):
    """The first slope moves at a steady pace, by so many of its last standard errors in all."""
    moves, rows = (0, 10, 20, 40), 30_000
    print("| Loss |", *(f"A move of {move} |" for move in moves), "\n" + "| --- " * 5 + "|")
    for loss in LOSSES:
        error = polyak.fit(*sample(np.random.default_rng(0), loss, rows), loss=loss).stderr[0]
        shares = np.zeros(len(moves))
        for rng in np.random.default_rng(1).spawn(arguments.runs):
            X = columns(rng, rows)
            for k, move in enumerate(moves):
                y = targets(rng, loss, X @ SLOPES + X[:, 0] * np.linspace(0, move * error, rows), X)
                shares[k] += polyak.Online(loss).update(X, y).model.errors is None
        print(f"| {loss} |", *(f"{share / arguments.runs:.1%} |" for share in shares), flush=True)


def main():
    studies = {study.__name__: study for study in (losses, anytime, alarms)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("study", choices=studies)
    parser.add_argument("--streams", nargs="+", choices=STREAMS, default=STREAMS)
    parser.add_argument("--runs", type=int, default=100)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    studies[arguments.study](arguments)


if __name__ == "__main__":
    main()
