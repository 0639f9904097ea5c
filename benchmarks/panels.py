"""Absorbed effects: agreement with fixest, the coverage of intervals, and the memory of a large fit from a file.

    python benchmarks/panels.py agreement coverage memory

Their speed is in `table.py panels`.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import panel_peers
import problems
from clock import process

import polyak

TRUTH = np.array([0.3, -0.2])
TARGETS = {"squared": "y", "poisson": "count"}
ERRORS = {  # by fixest's names
    "iid": {"inference": "classical"},
    "hetero": {},
    "firm": {"cluster": "firm"},
    "worker": {"cluster": "worker"},
    "firm + worker": {"cluster": ["firm", "worker"]},
}


def agreement(_):
    print("| Panel | Loss | Errors | Coefficients apart, in standard errors | Our errors over fixest's |")
    for few_moves in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            panel_peers.write_columns(data := problems.panel(40_000 if few_moves else 200_000, few_moves), folder)
            for loss, target in TARGETS.items():
                formula = f"{target} ~ x1 + x2 | worker + firm + year"
                for errors, options in ERRORS.items():
                    model = polyak.fit(data, formula=formula, loss=loss, **options)
                    _, coef, stderr = panel_peers.ask("fixest", folder, formula, loss, errors, repeats=1)
                    apart, name = np.abs((model.coef - coef) / stderr).max(), "few moves" if few_moves else "well mixed"
                    print(
                        f"| {name} | {loss} | {errors} | {apart:.1g} | {(model.stderr / stderr).round(3)} |", flush=True
                    )


def simulated(rng, periods, shocks, moving=1.0):
    """Noise grows with x2. With `shocks`, a firm's rows also share a slope of their own in x1, of mean zero."""
    size, firms = 4000, 200
    worker, year = np.divmod(np.arange(size), periods)
    firm = rng.integers(firms, size=size)
    if moving < 1:
        firm = np.where(rng.random(size) < moving, firm, firm[worker * periods])
    effects = rng.normal(size=size // periods)[worker] + rng.normal(size=firms)[firm] + year / periods
    x1, x2 = rng.normal(size=size) + effects / 2, rng.normal(size=size)
    z = TRUTH @ [x1, x2] + 0.4 * effects
    shared = shocks * rng.normal(size=firms)[firm] * np.tanh(x1 - effects / 2) / 3
    y = z + 2 * shared + rng.normal(size=size) * (0.5 + np.abs(x2))
    count = rng.poisson(np.exp(z + 1 + shared - shocks * np.tanh(x1 - effects / 2) ** 2 / 18))
    return pd.DataFrame({"y": y, "count": count, "x1": x1, "x2": x2, "worker": worker, "firm": firm, "year": year})


def coverage(arguments):
    print("| Periods | Rows at another firm | Loss | Errors | 95% intervals that cover x1, x2 |")
    cases = [(1.0, "poisson", "iid"), *((1.0, loss, errors) for loss in TARGETS for errors in list(ERRORS)[1:])]
    cases += [(0.1, loss, errors) for _, loss, errors in cases if "firm" in errors]
    for periods in (2, 10):
        for moving, loss, errors in cases:
            formula, rng = f"{TARGETS[loss]} ~ x1 + x2 | worker + firm + year", np.random.default_rng(periods)
            tables = (simulated(rng, periods, "firm" in errors, moving) for _ in range(arguments.runs))
            bounds = np.array(
                [polyak.fit(table, formula=formula, loss=loss, **ERRORS[errors]).intervals() for table in tables]
            )
            covered = ((bounds[..., 0] < TRUTH) & (bounds[..., 1] > TRUTH)).mean(axis=0)
            print(f"| {periods} | {moving:.0%} | {loss} | {errors} | {covered[0]:.1%}, {covered[1]:.1%} |", flush=True)


def memory(_):
    print("| Ten million rows, a million workers | Loss | Seconds | Peak MB of the whole process |")
    for few_moves in (False, True):
        with tempfile.TemporaryDirectory() as folder:
            problems.panel(10_000_000, few_moves).to_parquet(path := Path(folder, "panel.parquet"), index=False)
            for loss, target in TARGETS.items():
                options = {"formula": f"{target} ~ x1 + x2 | worker + firm + year", "loss": loss, "cluster": "firm"}
                code = f"import polyak; assert polyak.fit({str(path)!r}, **{options}).stderr.min() > 0"
                seconds, megabytes = process("-c", code, repeats=1, limit=600)
                print(
                    f"| {'few moves' if few_moves else 'well mixed'} | {loss} | {seconds:.1f} | {megabytes:.0f} |",
                    flush=True,
                )


if __name__ == "__main__":
    studies = {study.__name__: study for study in (agreement, coverage, memory)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("studies", nargs="+", choices=studies)
    parser.add_argument("--runs", type=int, default=1000, help="simulations for each line of the coverage")
    given = parser.parse_args()
    for study in given.studies:
        studies[study](given)
