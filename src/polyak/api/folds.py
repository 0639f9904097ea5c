"""Cross-validation folds that depend on what the rows hold, and not on their order, storage or units."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from polyak.io.block import ABSENT, Block
from polyak.objective.centring import Centring
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows, block_margins
from polyak.solvers.monitor import Monitor

_MOST_ROWS, _MOST_VALUES = 200_000, 12_000_000  # a penalty is chosen on a sample of at most this size


class Fold(NamedTuple):
    training: Problem
    validation: Problem
    scale: float  # multiplies a ridge meant for all rows, so that it stands for the same prior on the training rows


@dataclass(frozen=True)
class Spread:
    """The weighted mean and variance of each column."""

    means: np.ndarray
    variances: np.ndarray

    @classmethod
    def of(cls, problem: Problem) -> "Spread":
        sums, squares = (
            problem.design.source.reduce(partial(_moments, problem.design.centring))[0, :, 1:] / problem.design.weight
        )
        if not np.isfinite(squares).all():
            problem.design.check_finite()
        variances = squares - sums**2 * problem.design.has_intercept
        return cls(problem.design.centring.centre + sums, np.where(variances > 1e-12 * squares, variances, 0))

    def units(self, problem: Problem) -> np.ndarray:
        """Each numeric column's variance, and 1 for each level. A ridge in this proportion ignores units."""
        units = np.where(self.variances > 0, self.variances, np.where(self.means != 0, self.means**2, 1))
        for category in problem.design.categories:
            units[category.start : category.stop] = 1
        return units


class Splits:
    """A bounded sample of the rows, in an order and with fold numbers that their contents decide."""

    def __init__(self, problem: Problem, monitor: Monitor, count: int = 5) -> None:
        self.problem, self.count = problem, count
        source = problem.design.source
        limit = min(_MOST_ROWS, max(_MOST_VALUES * source.size // max(source.stored, 1), 5000))
        read = problem
        if source.size > limit and monitor.budget < 10:  # too few passes to spend two on being independent of order
            read = problem.on(problem.design.sample(limit).block)
        self.spread = Spread.of(read)

        # A random projection of the standardised columns is a hash that rounding and units cannot change.
        direction = np.random.default_rng(problem.seed).normal(size=source.width + 1)
        deviations = np.sqrt(self.spread.variances)
        w = np.divide(direction[1:], deviations, out=np.zeros(source.width), where=deviations > 0)
        theta = np.r_[-w @ self.spread.means * problem.design.has_intercept, w][None]
        weight, totals, squares = read.design.targets[:3]
        on_y = direction[0] / np.sqrt(
            max(squares / weight - (totals[0] / weight) ** 2 * (problem.outputs == 1), 1e-300)
        )
        keyed = partial(_keyed, theta, on_y, limit / read.design.size)
        resident = read.design.source.resident if read.design.size <= limit else None
        blocks, x_keys, keys = zip(*(keyed(resident) if resident else read.design.source.reduce(keyed)), strict=True)
        self.block = Block.join(blocks)
        x_key, key = np.concatenate(x_keys), np.concatenate(keys)
        self.order = np.argsort(key)
        self.distinct = _count_distinct(key[self.order])
        # Copies of a row share a fold. But where rows with the same columns differ in their targets, copies are
        # separate draws, and keeping them together would set every fold against the others.
        by_rank = _count_distinct(np.sort(x_key)) < 0.8 * self.distinct
        shares = np.random.default_rng(problem.seed).random(len(key)) if by_rank else key[self.order] * 7919 % 1
        self.labels = (shares * count).astype(int)

    def folds(self, enough: float = np.inf, restated: Problem | None = None) -> list[Fold]:
        """As many folds as it takes to hold out `enough` distinct rows. `restated` has the sample in other columns."""
        whole, folds = restated or self.problem.on(self.block), []
        rows = whole.design.source.resident
        assert rows is not None
        for k in range(self.count):
            held = self.labels == k
            if held.any() and not held.all():
                training, validation = (whole.on(rows.take(self.order[side])) for side in (~held, held))
                folds.append(Fold(training, validation, self.problem.design.weight / training.design.weight))
            if len(folds) * self.distinct >= 0.9 * enough * self.count:
                break
        return folds


def _moments(centring: Centring, block: Block) -> np.ndarray:
    return DesignRows(block, centring).moments(block.full_weights()[None])


def _keyed(theta: np.ndarray, on_y: float, share: float, block: Block) -> list[tuple[Block, np.ndarray, np.ndarray]]:
    x_key = block_margins(block._replace(offsets=ABSENT), theta)[:, 0]
    key = x_key + on_y * block.y + (block.offsets if len(block.offsets) else 0)
    if share >= 1:
        return [(block, x_key, key)]
    kept = np.flatnonzero(key * 1009 % 1 < share)
    return [(block.take(kept), x_key[kept], key[kept])]


def _count_distinct(ordered: np.ndarray) -> int:
    return 1 + int(np.count_nonzero(np.diff(ordered) > 1e-11))
