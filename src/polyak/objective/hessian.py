"""The Hessian of the mean loss, from all rows or from a sample that favours the rows that matter."""

from dataclasses import dataclass
from functools import partial, reduce
from itertools import combinations_with_replacement, pairwise
from typing import NamedTuple

import numpy as np

from polyak.engine.gram import add_moments, draw, gram, picked_margins
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, Loss
from polyak.engine.losses import Squared
from polyak.engine.rows import frozen
from polyak.engine.sweep import Survey, fill_terms
from polyak.engine.threads import in_parallel, thread_count
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.problem import Problem


class Picked(NamedTuple):
    """Some rows of a block, each standing for `multipliers` times its own weight."""

    block: Block
    picks: np.ndarray
    multipliers: np.ndarray | float = 1.0

    @classmethod
    def whole(cls, block: Block, multiplier: float = 1.0) -> "Picked":
        return cls(block, frozen(np.arange(block.size)), multiplier)

    def terms(self, loss: Loss, theta: np.ndarray, caution: float = 0.0) -> np.ndarray:
        """The rows' margins, losses, slopes and curvatures at theta, unweighted: [layer, output, row]."""
        tile = np.empty((4, len(theta), len(self.picks)))
        if not loss.quadratic or theta.any():
            picked_margins(self.block.rows, self.picks, frozen(theta), tile[MARGIN])
        else:
            tile[MARGIN] = 0
        if len(self.block.offsets):
            tile[MARGIN] += self.block.offsets[self.picks]
        fill_terms(loss.part, frozen(self.block.y[self.picks]), float(caution), tile)
        return tile

    def weights(self) -> np.ndarray | float:
        return self.multipliers * self.block.weights[self.picks] if len(self.block.weights) else self.multipliers


@dataclass(frozen=True)
class Curvature:
    """Sums of second derivatives at theta, in the coordinates of (1, x − shift), divided by the total weight."""

    loss: Loss
    theta: np.ndarray
    shift: np.ndarray
    weight: float
    caution: float = 0.0

    @classmethod
    def at(cls, problem: Problem, theta: np.ndarray, caution: float = 0.0) -> "Curvature":
        theta = np.zeros_like(theta) if problem.loss.quadratic else theta
        return cls(problem.loss, theta, problem.shift, problem.weight, caution)

    @classmethod
    def of_design(cls, problem: Problem, weight: float) -> "Curvature":
        """With unit curvature in every row, the sums are the columns' own weighted moments."""
        return cls(Squared(), np.zeros((1, problem.source.width + 1)), problem.shift, weight)

    def moments(self, rows: Picked) -> np.ndarray:
        """The first row and the diagonal of each output's own block: [output, 2, 1 + column]."""
        curvatures = rows.terms(self.loss, self.theta, self.caution)[CURVATURE] * rows.weights() / self.weight
        return weighted_moments(rows.block, rows.picks, curvatures, self.shift)

    def blocks(self, single: bool, rows: Picked) -> np.ndarray:
        """Each output's own block: [output, 1 + column, 1 + column]."""
        curvatures = rows.terms(self.loss, self.theta, self.caution)[CURVATURE] * rows.weights() / self.weight
        if len(curvatures) == 1:
            return gram(rows.block.rows, rows.picks, curvatures[0], self.shift, single)[None]
        # Most rows are in doubt between two or three classes, so the other classes need only a few of them.
        chances = np.minimum(1, 4 * curvatures / (curvatures.sum(axis=0) + 1e-300))
        kept = [choose(chance, rows.block.first) for chance in chances]
        return np.array([
            gram(rows.block.rows, rows.picks[keep], curvatures[k, keep] / chances[k, keep], self.shift, single)
            for k, keep in enumerate(kept)
        ])  # fmt: skip

    def whole(self, single: bool, rows: Picked) -> np.ndarray:
        """The matrix over all outputs, as the only block: [1, parameters, parameters]."""
        count, size = self.theta.shape
        if count == 1:
            return self.blocks(single, rows)
        terms, weights = rows.terms(self.loss, self.theta, self.caution), rows.weights() / self.weight
        shares = np.maximum(terms[SLOPE] + (rows.block.y[rows.picks] == np.arange(count)[:, None]), 0)
        matrix = np.empty((count, size, count, size))
        for a, b in combinations_with_replacement(range(count), 2):
            coupling = shares[a] * (shares[b] if a != b else np.delete(shares, a, axis=0).sum(axis=0))
            if a == b:  # 1 − p can round to zero while the other shares do not, and leave the matrix indefinite
                coupling = np.maximum(coupling, terms[CURVATURE, a])
            block = gram(rows.block.rows, rows.picks, weights * coupling, self.shift, single)
            matrix[a, :, b] = matrix[b, :, a] = block if a == b else -block
        return matrix.reshape(1, count * size, count * size)


def exact_hessian(problem: Problem, theta: np.ndarray) -> np.ndarray:
    """The Hessian of the mean loss over all parameters, in the coordinates of (1, x − problem.shift). One pass."""
    return over_all(problem, partial(Curvature.at(problem, theta).whole, False))[0]


def over_all(problem: Problem, task: partial[np.ndarray]) -> np.ndarray:
    return problem.source.reduce(partial(_on_whole, task))


def over_sample(sample: list[Picked], task: partial[np.ndarray], cost: float) -> np.ndarray:
    """Sum a task over a sample, on all threads if its cost in nanoseconds repays them."""
    pieces = thread_count() if cost > 300_000 else 1
    if len(sample) % pieces:
        sample = [piece for rows in sample for piece in _split(rows, pieces)]
    return reduce(add_up, in_parallel(task, sample) if pieces > 1 else map(task, sample))


def weighted_moments(block: Block, picks: np.ndarray, weights: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """For each row of `weights`, Σ v·u and Σ v·u² of u = (1, x − shift): [output, 2, 1 + column]."""
    out = np.zeros((len(weights), 2, block.rows.shape[1]))
    shift = shift if shift.any() else shift[:0]
    for row, sums in zip(weights, out, strict=True):
        add_moments(block.rows, picks, frozen(row), shift, sums)
    totals = np.broadcast_to(weights.sum(axis=1)[:, None, None], (len(weights), 2, 1))
    return np.concatenate([totals, out], axis=2)


def choose(chances: np.ndarray, key: int) -> np.ndarray:
    picks = np.empty(len(chances) + 1, np.int64)
    return frozen(picks[: draw(chances, key, picks)].copy())


@dataclass(frozen=True)
class LeverageSampler:
    """Draws rows during a pass, in proportion to two estimates of their leverage.

    A uniform sample misses outliers and columns that few rows use. A row's share of the Hessian's diagonal finds
    those. It does not find a rare reference level, which is a rare combination of columns; a random direction with
    covariance H⁻¹ does, as the square of a row's length along it is its leverage on average.
    """

    outputs: int
    shift: np.ndarray
    precision: np.ndarray  # 1 / the diagonal summed over outputs, intercept first, for sums over rows
    size: int  # rows wanted in all
    rows: int  # rows in the source
    caution: float
    key: int
    in_place: bool  # whether the blocks outlive the pass
    probe: np.ndarray | None = None  # that random direction, for (1, x)

    def prepare(self, block: Block) -> Survey:
        curvatures = np.empty((self.outputs, block.size))
        probe = frozen(np.zeros(len(self.precision)) if self.probe is None else self.probe)
        return Survey(self.shift, frozen(self.precision[1:]), curvatures, np.empty(block.size), self.caution, probe)

    def digest(self, block: Block, survey: Survey) -> list[Picked]:
        chances = survey.sizes
        chances += self.precision[0]
        chances *= survey.curvatures.sum(axis=0) if self.outputs > 1 else survey.curvatures[0]
        chances *= self.size / len(self.precision) / (1 if self.probe is None else 2)
        np.minimum(chances, 1, out=chances)
        # The diagonal is an old one. If the curvature has since fallen, make up the numbers.
        if (shortfall := self.size * block.size / self.rows / (chances.sum() + 1e-300)) > 1.2:
            np.minimum(chances * shortfall, 1, out=chances)
        picks = choose(chances, self.key + block.first)
        if self.in_place:
            return [Picked(block, picks, 1 / chances[picks])]
        return [Picked(block.take(picks), frozen(np.arange(len(picks))), 1 / chances[picks])]


def _on_whole(task: partial[np.ndarray], block: Block) -> np.ndarray:
    return task(Picked.whole(block))


def _split(rows: Picked, pieces: int) -> list[Picked]:
    cuts = [len(rows.picks) * k // pieces for k in range(pieces + 1)]
    multipliers = np.broadcast_to(rows.multipliers, rows.picks.shape)
    return [Picked(rows.block, rows.picks[a:b], multipliers[a:b]) for a, b in pairwise(cuts)]
