"""How often nominal 95% intervals hold the true coefficients.

    python benchmarks/interval_coverage.py [--replications 2000] [--only WORD]

Every cell is seeded. The command fails if a cell misses its target.
"""

import argparse
import sys
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
import scipy.sparse as sp

import polyak

LOSSES = ("squared", "logistic", "poisson")
SLOPES = np.array([0.5, -0.3, 0.2, 0.0, 0.1])
RARE_LEVELS = (2, 5, 20)

Trial = Callable[[np.random.Generator], tuple[np.ndarray, np.ndarray]]  # intervals, and what they should hold


class Cell(NamedTuple):
    name: str
    trial: Trial
    lowest: float = 0.93
    highest: float = 0.97
    share: float = 1.0  # of the replications; less where each gives hundreds of intervals


def columns(rng: np.random.Generator, rows: int) -> np.ndarray:
    """Every pair has correlation 0.5."""
    return (rng.normal(size=(rows, len(SLOPES))) + rng.normal(size=(rows, 1))) / np.sqrt(2)


def targets(rng: np.random.Generator, loss: str, margins: np.ndarray, X: np.ndarray) -> np.ndarray:
    """The mean follows the model. The noise of numbers and counts does not: it grows with the first column."""
    spread = 0.3 + np.abs(X[:, 0])
    if loss == "logistic":
        return (rng.random(len(X)) < 1 / (1 + np.exp(-margins))).astype(float)
    if loss == "poisson":
        return rng.poisson(np.exp(margins) * rng.gamma(4 / spread, spread / 4)).astype(float)
    return margins + spread * rng.normal(size=len(X))


def sample(rng: np.random.Generator, loss: str, rows: int) -> tuple[np.ndarray, np.ndarray]:
    X = columns(rng, rows)
    return X, targets(rng, loss, X @ SLOPES + 0.3, X)


def fitted(X: Any, y: np.ndarray, loss: Any, rng: np.random.Generator, **options: Any) -> Any:
    return polyak.fit(X, y, loss=loss, seed=int(rng.integers(2**31)), threads=1, **options)


def plain(loss: str, rows: int, options: dict[str, Any], rng: np.random.Generator) -> Any:
    return fitted(*sample(rng, loss, rows), loss, rng, **options).intervals(), SLOPES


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
    return fitted(X[drawn], y[drawn], loss, rng, weights=1 / chances[drawn]).intervals(), SLOPES


def class_weights(rng: np.random.Generator) -> Any:
    """One row in eight is positive. Weighting the classes moves only the intercept of a logistic model."""
    X = columns(rng, 3000)
    y = targets(rng, "logistic", X @ SLOPES - 2, X)
    return fitted(X, y, "logistic", rng, class_weight="balanced").intervals(), SLOPES


def clusters(loss: str, rng: np.random.Generator) -> Any:
    """Each row is there five times over, which would make unclustered intervals far too short."""
    X, y = sample(rng, loss, 1000)
    groups = np.repeat(np.arange(len(y)), 5)
    return fitted(X[groups], y[groups], loss, rng, cluster=groups).intervals(), SLOPES


def rare_level(loss: str, size: int, weighted: bool, rng: np.random.Generator) -> Any:
    X, level = columns(rng, 500), np.arange(500) < size
    y = targets(rng, loss, X @ SLOPES + 0.3 + 0.4 * level, X + 2 * level[:, None])  # noisier than the other rows
    options = {"weights": rng.lognormal(0, 0.7, len(y))} if weighted else {}
    return fitted(np.column_stack([X, level]), y, loss, rng, **options).intervals()[-1:], np.array([0.4])


def quantile(rng: np.random.Generator) -> Any:
    X = columns(rng, 20_000)
    noise = (0.3 + np.abs(X[:, 0])) * (rng.exponential(size=len(X)) - np.log(4))  # its upper quartile is zero
    return fitted(X, X @ SLOPES + noise, polyak.Quantile(0.75), rng, inference="random_scaling").intervals(), SLOPES


def wide(rng: np.random.Generator, rows: int = 100_000, width: int = 5000) -> Any:
    """Too many columns for a covariance matrix. A few are common, and only those are given intervals."""
    chosen = (width * rng.random(5 * rows) ** 4).astype(int)
    X = sp.csr_matrix((rng.normal(size=len(chosen)), chosen, np.arange(rows + 1) * 5), (rows, width))
    X.sum_duplicates()
    truth = 0.5 * np.cos(np.arange(width))
    y = X @ truth + rng.normal(size=rows)
    return fitted(X, y, "squared", rng, l2=0, inference="random_scaling").intervals(), truth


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
    for loss in LOSSES:
        yield Cell(f"{loss}, many passes", partial(plain, loss, 2000, {}))
        yield Cell(f"{loss}, one pass", partial(plain, loss, 60_000, {"passes": 1}))
        yield Cell(f"{loss}, Online", partial(online, loss))
        yield Cell(f"{loss}, sampling weights", partial(sampling_weights, loss))
        yield Cell(f"{loss}, clusters", partial(clusters, loss))
    yield Cell("logistic, class weights", class_weights)
    for loss in LOSSES:
        for size in RARE_LEVELS:
            yield Cell(f"{loss}, level of {size} rows", partial(rare_level, loss, size, False), 0.92, 1)
    for size in RARE_LEVELS:
        yield Cell(f"squared, weighted level of {size} rows", partial(rare_level, "squared", size, True), 0.92, 1)
    for loss in LOSSES:
        yield Cell(f"{loss}, random scaling", partial(plain, loss, 20_000, {"inference": "random_scaling"}), 0.92, 1)
    yield Cell("quantile, random scaling", quantile, 0.92, 1)
    yield Cell("wide, random scaling", wide, 0.92, 1, share=0.05)
    yield Cell("minimize, random scaling", oracle, 0.92, 1)


def coverage(trial: Trial, replications: int) -> tuple[float, float]:
    """The share of the given intervals that hold the truth, and the share of coefficients that were given one."""
    held = given = asked = 0
    for rng in np.random.default_rng(0).spawn(replications):
        intervals, truth = trial(rng)
        held += np.count_nonzero((intervals[:, 0] <= truth) & (truth <= intervals[:, 1]))
        given, asked = given + np.count_nonzero(np.isfinite(intervals[:, 0])), asked + len(truth)
    return held / given if given else np.nan, given / asked


def variance_ratio(loss: str, replications: int, rows: int = 20_000) -> float:
    """The mean squared error of one-pass estimates over that of exact ones, for the worst coefficient."""
    squares = np.zeros((2, len(SLOPES)))
    for rng in np.random.default_rng(0).spawn(replications):
        X, y = sample(rng, loss, rows)
        squares += [(fitted(X, y, loss, rng, passes=limit, inference=None).coef - SLOPES) ** 2 for limit in (1, None)]
    return float((squares[0] / squares[1]).max())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replications", type=int, default=2000)
    parser.add_argument("--only", default="", help="run the cells whose name holds this")
    arguments, missed = parser.parse_args(), 0

    def report(name: str, result: str, met: bool) -> None:
        nonlocal missed
        missed += not met
        print(f"{name:36} {result}{'' if met else '  MISSED'}", flush=True)

    for cell in cells():
        if arguments.only in cell.name:
            held, given = coverage(cell.trial, max(1, round(cell.share * arguments.replications)))
            report(cell.name, f"covers {held:6.1%}, given for {given:6.1%}", cell.lowest <= held <= cell.highest)
    for loss in LOSSES:
        if arguments.only in (name := f"{loss}, variance of one pass"):
            ratio = variance_ratio(loss, arguments.replications)
            report(name, f"{ratio:.3f} times the exact fit's", ratio <= 1.15)
    return int(missed > 0)


if __name__ == "__main__":
    sys.exit(main())
