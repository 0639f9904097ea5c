"""The Hessian of the loss, from all rows or from a sample that favours the rows that matter."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce

import numpy as np

from polyak.engine.gram import draw
from polyak.engine.loss import CURVATURE, SLOPE, Loss
from polyak.engine.rows import frozen
from polyak.engine.sweep import RowCurvatures
from polyak.engine.threads import in_parallel, thread_count
from polyak.io.block import ABSENT
from polyak.io.source import add_up
from polyak.objective.classes import cached_pieces, is_narrow, kronecker_gram, output_grams
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows

_WORTH_THREADS = 300_000  # nanoseconds of work that repay waking the threads
_CLASSES_A_ROW = 4  # most rows are in doubt between two or three classes, and tell little about the others
_ROWS_A_COLUMN = 6  # that even a rare class's block is summed over; with under one it would be singular
_LATENT_CURVATURE = 0.1  # the share of the mean that each row is credited with, as a step may bring it into play
_SHORTFALL = 1.2  # how far under its size a sample may fall before its chances are raised


@dataclass(frozen=True)
class Hessian:
    """Sums of the loss's second derivatives at theta, divided by `weight`. Each method is a task for `reduce`."""

    loss: Loss
    theta: np.ndarray
    weight: float = 1.0
    damping: float = 0.0  # each row gets at least this share of its safe curvature
    single: bool = False  # whether float32 products will do
    floor: float = 0.0  # under the curvature of each class in each row

    @classmethod
    def at(cls, problem: Problem, theta: np.ndarray, damping: float = 0.0, single: bool = False) -> "Hessian":
        """The Hessian of the problem's mean loss."""
        theta = np.zeros_like(theta) if problem.loss.quadratic else theta  # which spares the margins
        return cls(problem.loss, theta, problem.design.weight, damping, single)

    def curvatures(self, rows: DesignRows) -> np.ndarray:
        """Each row's weighted share, as [output, row]."""
        return self._terms(rows)[CURVATURE] * (rows.weights / self.weight)

    def moments(self, rows: DesignRows) -> np.ndarray:
        """The first row and the diagonal of each output's own block, as [output, 2, 1 + column]."""
        return rows.moments(self.curvatures(rows))

    def blocks(self, rows: DesignRows) -> np.ndarray:
        """Each output's own block, as [output, 1 + column, 1 + column]. Those of wide classes are estimates."""
        if (count := len(self.theta)) > 1 and is_narrow(rows):
            return reduce(np.add, (output_grams(own, self.curvatures(own)) for own in cached_pieces(rows, count)))
        curvatures = self.curvatures(rows)
        if len(curvatures) == 1:
            return rows.gram(curvatures[0], self.single)[None]
        shares = curvatures / (curvatures.sum(axis=0) + 1e-300)
        fewest = _ROWS_A_COLUMN * self.theta.shape[1] * rows.weights.sum() / self.weight  # from this part of the rows
        enough = fewest / (shares.sum(axis=1, keepdims=True) + 1e-200)
        chances = np.minimum(1, shares * np.maximum(_CLASSES_A_ROW, enough))
        kept = enumerate(choose(chance, rows.block.first) for chance in chances)
        return np.array([rows.take(own).gram(curvatures[k, own] / chances[k, own], self.single) for k, own in kept])

    def whole(self, rows: DesignRows) -> np.ndarray:
        """The matrix over the flattened parameters of all outputs."""
        if len(self.theta) == 1:
            return self.blocks(rows)[0]
        terms = self._terms(rows)
        shares = np.maximum(terms[SLOPE] + (rows.y == np.arange(len(self.theta))[:, None]), 0)
        return softmax_hessian(rows, shares, rows.weights / self.weight, terms[CURVATURE], single=self.single)

    def _terms(self, rows: DesignRows) -> np.ndarray:
        terms = rows.terms(self.loss, self.theta, self.damping)
        if self.floor:
            np.maximum(terms[CURVATURE], self.floor, out=terms[CURVATURE])
        return terms


def softmax_hessian(
    rows: DesignRows,
    shares: np.ndarray,
    weights: np.ndarray,
    least: np.ndarray | None = None,
    first: int = 0,
    single: bool = False,
) -> np.ndarray:
    """Σ weight·(diag p − ppᵀ) ⊗ uuᵀ over the classes from `first` on, for the probabilities p = shares[class, row].

    `least` is a floor under each class's own curvature.
    """
    # 1 − p can round to zero while the other shares do not, which would leave the matrix indefinite.
    is_top = np.arange(len(shares))[:, None] == shares.argmax(axis=0)
    own = shares * np.where(is_top, (shares * ~is_top).sum(axis=0), shares.sum(axis=0) - shares)
    own = weights * (own if least is None else np.maximum(own, least))[first:]
    matrix, count = kronecker_gram(rows, shares[first:], weights, single), len(own)
    matrix *= -1
    matrix.reshape(count, -1, count, len(matrix) // count)[range(count), :, range(count)] = output_grams(rows, own)
    return matrix


def over_sample(sample: list[DesignRows], task: Callable[[DesignRows], np.ndarray], cost: float) -> np.ndarray:
    """Sum a task over a sample, on all threads if its cost in nanoseconds repays them."""
    pieces = thread_count() if cost > _WORTH_THREADS else 1
    if len(sample) % pieces:
        sample = [piece for rows in sample for piece in rows.split(pieces)]
    return reduce(add_up, in_parallel(task, sample) if pieces > 1 else map(task, sample))


def choose(chances: np.ndarray, key: int) -> np.ndarray:
    """Keep each position with its own chance."""
    picks = np.empty(len(chances) + 1, np.int64)
    return frozen(picks[: draw(chances, key, picks)].copy())


@dataclass(frozen=True)
class MomentCollector:
    """Sums what `Hessian.moments` does during a pass, without dividing by the weight."""

    outputs: int
    damping: float

    def prepare(self, rows: DesignRows) -> RowCurvatures:
        return RowCurvatures(ABSENT, ABSENT, np.empty((self.outputs, rows.size)), np.empty(0), self.damping)

    def digest(self, rows: DesignRows, found: RowCurvatures) -> np.ndarray:
        return rows.moments(found.curvatures)


@dataclass(frozen=True)
class LeverageSampler:
    """Draws rows during a pass, in proportion to two estimates of their leverage.

    A uniform sample misses outliers and columns that few rows use. A row's share of the Hessian's diagonal finds
    those. It does not find a rare reference level, which is a rare combination of columns; a random direction with
    covariance H⁻¹ does, as the square of a row's length along it is its leverage on average.
    """

    outputs: int
    precision: np.ndarray  # 1 / the diagonal summed over outputs, intercept first, for sums over rows
    size: int  # rows wanted in all
    rows: int  # rows in the design
    damping: float
    key: int
    in_place: bool  # whether the blocks outlive the pass
    probe: np.ndarray | None = None  # that random direction

    def prepare(self, rows: DesignRows) -> RowCurvatures:
        probe = np.zeros(len(self.precision)) if self.probe is None else rows.centring.uncentred(self.probe)
        curvatures, sizes = np.empty((self.outputs, rows.size)), np.empty(rows.size)
        precision = frozen(self.precision[1:])
        return RowCurvatures(rows.centring.centre, precision, curvatures, sizes, self.damping, frozen(probe))

    def digest(self, rows: DesignRows, found: RowCurvatures) -> list[DesignRows]:
        chances = found.sizes
        chances += self.precision[0]
        curvatures = found.curvatures.sum(axis=0) if self.outputs > 1 else found.curvatures[0]
        curvatures += _LATENT_CURVATURE * curvatures.sum() / max(len(curvatures), 1)
        chances *= curvatures
        chances *= self.size / len(self.precision) / (1 if self.probe is None else 2)
        np.minimum(chances, 1, out=chances)
        # The diagonal is an old one. If the curvature has since fallen, make up the numbers.
        if (shortfall := self.size * rows.size / self.rows / (chances.sum() + 1e-300)) > _SHORTFALL:
            np.minimum(chances * shortfall, 1, out=chances)
        picks = choose(chances, self.key + rows.block.first)
        if self.in_place:
            return [DesignRows(rows.block, rows.centring, picks, 1 / chances[picks])]
        return [DesignRows(rows.block.take(picks), rows.centring, None, 1 / chances[picks])]
