"""How often nominal 95% intervals hold the true coefficients, and how wide they are beside another version's.

    python benchmarks/interval_coverage.py [--replications 1000] [--only WORD] [--beside FOLDER_THAT_HOLDS_POLYAK]

Every cell is seeded. The command fails if a cell misses its target.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product
from typing import Any, NamedTuple

import numba
import numpy as np
import polars as pl
import scipy.sparse as sp

import polyak

LOSSES = ("squared", "logistic", "poisson")
SLOPES = np.array([0.5, -0.3, 0.2, 0.0, 0.1])
LOWEST, WIDEST = 0.93, 1.03  # the targets for coverage, and for widths on ample data

Trial = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]  # intervals, and what they should hold


class Cell(NamedTuple):
    name: str
    trial: Trial
    highest: float = 1.0  # where data is scarce, an interval may hold the truth more often than it promises
    share: float = 1.0  # of the replications; less where each is slow and gives several intervals


def columns(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Every pair has correlation 0.5."""
    return (rng.normal(size=(rows, len(SLOPES))) + rng.normal(size=(rows, 1))) / np.sqrt(2)


def targets(rng: np.random.Generator, loss: str, margins: np.ndarray, X: np.ndarray) -> np.ndarray:
    """The mean follows the model. The noise of numbers and counts does not: it grows with the first column."""
    spread = 0.3 + np.abs(X[:, 0])
    if loss == "softmax":  # the margins are the last class's, and the first two classes are alike
        return (np.outer(margins, [0, 0, 1]) + rng.gumbel(size=(len(X), 3))).argmax(axis=1)
    if loss == "logistic":
        return (rng.random(len(X)) < 1 / (1 + np.exp(-margins))).astype(float)
    if loss == "poisson":
        return rng.poisson(np.exp(margins) * rng.gamma(4 / spread, spread / 4)).astype(float)
    return margins + spread * rng.normal(size=len(X))


def sample(rng: np.random.Generator, loss: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    X = columns(rng, rows)
    return X, targets(rng, loss, X @ SLOPES + 0.3, X)


def intervals(X: Any, y: np.ndarray, loss: Any, rng: np.random.Generator, **options: Any) -> np.ndarray:
    found = polyak.fit(X, y, loss=loss, seed=int(rng.integers(2**31)), threads=1, **options).intervals()
    return found[-1] if loss == "softmax" else found


def plain(loss: str, rows: int, options: dict[str, Any], rng: np.random.Generator) -> Any:
    return intervals(*sample(rng, loss, rows), loss, rng, **options), SLOPES


def online(loss: str, rng: np.random.Generator) -> Any:
    learner = polyak.Online(loss=loss)
    for _ in range(10):
        learner.update(*sample(rng, loss, 1000))
    return learner.model.intervals(), SLOPES


def sampling_weights(loss: str, rng: np.random.Generator) -> Any:
    """Rows with a high target are drawn four times as often, and weighted down to match."""
    X, y = sample(rng, loss, 4000)
    chances = np.where(y > 0.5, 0.8, 0.2)
    drawn = rng.random(len(y)) < chances
    return intervals(X[drawn], y[drawn], loss, rng, weights=1 / chances[drawn]), SLOPES


def class_weights(rng: np.random.Generator) -> Any:
    """One row in eight is positive. Weighting the classes moves only the intercept of a logistic model."""
    X = columns(rng, 3000)
    y = targets(rng, "logistic", X @ SLOPES - 2, X)
    return intervals(X, y, "logistic", rng, class_weight="balanced"), SLOPES


def gaps(loss: str, at_random: bool, rng: np.random.Generator) -> Any:
    """The first column has gaps, at random or mostly where the second is high. The others are correlated with it."""
    X, y = sample(rng, loss, 1000)
    X[rng.random(len(X)) < (0.25 if at_random else np.where(X[:, 1] > 0, 0.45, 0.05)), 0] = np.nan
    return intervals(pl.DataFrame(X), y, loss, rng)[: len(SLOPES)], SLOPES


def events(loss: str, count: int, rng: np.random.Generator) -> Any:
    """So many events fall on 500 rows, which have a normal and a skewed column. For softmax they are the last class."""
    X, truth = np.column_stack([rng.normal(size=500), rng.exponential(size=500)]), np.array([0.5, 0.2])
    rates = np.exp(X @ truth)
    y = np.bincount(rng.choice(len(X), count, replace=loss == "poisson", p=rates / rates.sum()), minlength=len(X))
    return intervals(X, np.where(y, 2, np.arange(len(X)) % 2) if loss == "softmax" else y, loss, rng), truth


def clusters(loss: str, count: int, sizes: str, nested: bool, rng: np.random.Generator) -> Any:
    """Every other cluster is treated, unless each has a nested effect. Each has noise in its level and its trend."""
    rows = {
        "equal": [20] * count,
        "1/k": 10 * count // np.arange(1, count + 1),
        "half": [10 * count] + [10] * (count - 1),
    }
    group = np.repeat(np.arange(count), rows[sizes])
    trend, (level, slope) = rng.normal(size=len(group)), 0.4 * rng.normal(size=(2, count))[:, group]
    y = targets(rng, loss, level + slope * trend, np.ones((len(group), 1)))
    table = {"trend": trend} | ({"group": group.astype(str)} if nested else {"treated": 1.0 * (group % 2 == 0)})
    return intervals(pl.DataFrame(table), y, loss, rng, cluster=group)[: 2 - nested], np.zeros(2 - nested)


def rare_level(loss: str, size: int, weighted: bool, rng: np.random.Generator) -> Any:
    X, level = columns(rng, 500), np.arange(500) < size
    y = targets(rng, loss, X @ SLOPES + 0.3 + 0.4 * level, X + 2 * level[:, None])  # noisier than the other rows
    options = {"weights": rng.lognormal(0, 0.7, len(y))} if weighted else {}
    return intervals(np.column_stack([X, level]), y, loss, rng, **options)[-1:], np.array([0.4])


def quantile(rng: np.random.Generator) -> Any:
    X = columns(rng, 20_000)
    noise = (0.3 + np.abs(X[:, 0])) * (rng.exponential(size=len(X)) - np.log(4))  # its upper quartile is zero
    return intervals(X, X @ SLOPES + noise, polyak.Quantile(0.75), rng, inference="random_scaling"), SLOPES


def wide(rng: np.random.Generator, rows: int = 100_000, width: int = 5000) -> Any:
    """Too many columns for a covariance matrix. A few are common, and only those are given intervals."""
    chosen = (width * rng.random(5 * rows) ** 4).astype(int)
    X = sp.csr_matrix((rng.normal(size=len(chosen)), chosen, np.arange(rows + 1) * 5), (rows, width))
    X.sum_duplicates()
    truth = 0.5 * np.cos(np.arange(width))
    y = X @ truth + rng.normal(size=rows)
    return intervals(X, y, "squared", rng, l2=0, inference="random_scaling"), truth


def oracle(rng: np.random.Generator) -> Any:
    method, seed = polyak.SGD(step=0.5, decay=0.55), int(rng.integers(2**31))
    result = polyak.minimize(_noisy_gradient(), [0.0, 0.0], method, 20_000, checkpoints=[], seed=seed, threads=1)
    return result.intervals(), np.array([1.0, -2.0])


@cache
def _noisy_gradient() -> Any:
    @numba.njit
    def gradient(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        return np.array([2 * (x[0] - 1) + (x[1] + 2) + rng.normal(), (x[0] - 1) + (x[1] + 2) + 2 * rng.normal()])

    return gradient


def cells() -> Iterator[Cell]:
    for loss in (*LOSSES, "softmax"):
        yield Cell(f"{loss}, many passes", partial(plain, loss, 2000, {}), 0.97, 0.5)
    for loss in LOSSES:
        yield Cell(f"{loss}, one pass", partial(plain, loss, 60_000, {"passes": 1}), 0.97, 0.25)
        yield Cell(f"{loss}, Online", partial(online, loss), 0.97, 0.25)
        yield Cell(f"{loss}, sampling weights", partial(sampling_weights, loss), 0.97, 0.5)
        yield Cell(f"{loss}, gaps at random", partial(gaps, loss, True), 0.97, 0.4)
        yield Cell(f"{loss}, gaps by another column", partial(gaps, loss, False), 0.97, 0.4)
        yield Cell(f"{loss}, random scaling", partial(plain, loss, 20_000, {"inference": "random_scaling"}), share=0.25)
    yield Cell("logistic, class weights", class_weights, 0.97, 0.5)
    for (loss, weighted), size in product([*product(LOSSES, [False]), ("squared", True)], (2, 5, 20)):
        yield Cell(f"{loss}, {'weighted ' * weighted}level of {size} rows", partial(rare_level, loss, size, weighted))
    for loss, count in product(("logistic", "poisson", "softmax"), (1, 2, 3, 5, 10, 20)):
        yield Cell(f"{loss}, {count} events", partial(events, loss, count), share=0.4)
    for count, sizes in product((5, 10, 50, 200), ("equal", "1/k", "half")):
        yield Cell(f"squared, {count} clusters, {sizes}", partial(clusters, "squared", count, sizes, False), share=0.6)
    for (loss, nested), count in product([("logistic", False), ("poisson", False), ("squared", True)], (5, 50)):
        name = f"{loss}, {count} clusters, 1/k{', nested effects' * nested}"
        yield Cell(name, partial(clusters, loss, count, "1/k", nested), share=1.0 if nested else 0.5)
    yield Cell("quantile, random scaling", quantile, share=0.25)
    yield Cell("wide, random scaling", wide, share=0.02)
    yield Cell("minimize, random scaling", oracle, share=0.5)


def coverage(trial: Trial, replications: int) -> tuple[float, float]:
    """The share of the given intervals that hold the truth, and the share of coefficients that were given one."""
    held = given = asked = 0
    for rng in np.random.default_rng(0).spawn(replications):
        ends, truth = trial(rng)
        held += np.count_nonzero((ends[:, 0] <= truth) & (truth <= ends[:, 1]))
        given, asked = given + np.count_nonzero(np.isfinite(ends[:, 0])), asked + len(truth)
    return held / given if given else np.nan, given / asked


def widths() -> dict[str, list[float]]:
    """The mean width of each interval, on ample and complete data."""
    trials = {cell.name: cell.trial for cell in cells() if cell.highest < 1 and "gaps" not in cell.name}
    trials |= {f"{count} equal clusters": partial(clusters, "squared", count, "equal", False) for count in (50, 200)}
    return {
        name: np.mean([np.diff(trial(rng)[0])[:, 0] for rng in np.random.default_rng(0).spawn(10)], axis=0).tolist()
        for name, trial in trials.items()
    }


def variance_ratio(loss: str, replications: int, rows: int = 20_000) -> float:
    """The mean squared error of one-pass estimates over that of exact ones, for the worst coefficient."""
    squares = np.zeros((2, len(SLOPES)))
    for rng in np.random.default_rng(0).spawn(replications):
        fit = partial(polyak.fit, *sample(rng, loss, rows), loss=loss, threads=1, inference=None)
        squares += [(fit(passes=limit).coef - SLOPES) ** 2 for limit in (1, None)]
    return float((squares[0] / squares[1]).max())


def results(replications: int, only: str, beside: str | None) -> Iterator[tuple[str, str, bool]]:
    for cell in cells():
        if only in cell.name:
            held, given = coverage(cell.trial, max(1, round(cell.share * replications)))
            yield cell.name, f"covers {held:6.1%}, given for {given:6.1%}", not given or LOWEST <= held <= cell.highest
    for loss in LOSSES:
        if only in (name := f"{loss}, variance of one pass"):
            ratio = variance_ratio(loss, max(1, replications // 10))
            yield name, f"{ratio:.3f} times the exact fit's", ratio <= 1.15
    if beside:
        code = f"import json, runpy; print(json.dumps(runpy.run_path({__file__!r})['widths']()))"
        theirs = json.loads(
            subprocess.check_output([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": beside})
        )
        for name, ours in widths().items():
            ratio = np.divide(ours, theirs[name]).max()
            yield name, f"at most {ratio:.3f} times as wide", ratio <= WIDEST


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--only", default="", help="run the cells whose name holds this")
    parser.add_argument("--beside", help="compare widths with the version of polyak that this folder holds")
    missed = False
    for name, result, met in results(**vars(parser.parse_args())):
        print(f"{name:44} {result}{'' if met else '  MISSED'}", flush=True)
        missed |= not met
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
