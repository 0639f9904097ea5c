"""The sums over rows from which every covariance is made: the Hessian, and the meat Σ ggᵀ of the rows' gradients.

They add across blocks, whether those come from memory, files, workers or a stream. They are in the design's centred
coordinates, and leave out softmax's first class, which is fixed.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple

import numpy as np

from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, Loss
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.classes import kronecker_gram
from polyak.objective.hessian import softmax_hessian
from polyak.objective.rows import DesignRows, loss_terms

TINY = 1e-300  # stands in for a divisor of zero
_CACHED_VALUES = 1 << 20  # rows are read several times over, so take them in pieces that stay in the cache
_ROW_SCRATCH = 40  # values for each row, counted more than once as they should stay in a nearer cache
_ROWS_A_COLUMN = 8  # in a piece of dense rows, to repay the matrices that it fills


class Scores(NamedTuple):
    """A row stands for `copies` observations, whose mean gradient is importance · slope · (direction ⊗ u)."""

    slopes: np.ndarray
    squares: np.ndarray  # the mean of the observations' squared slopes
    curvatures: np.ndarray  # along the direction
    importance: np.ndarray
    copies: np.ndarray
    directions: np.ndarray  # [output, row]; all ones but for softmax
    shares: np.ndarray  # softmax's probabilities as [class, row], or else the directions again

    def take(self, which: np.ndarray | slice) -> "Scores":
        return Scores(*[values[..., which] for values in self])


class Scatter(NamedTuple):
    """Sums that tell whether heavy rows scatter less than light ones. They are zero where that is ruled out."""

    squares: float = 0.0
    weighted_squares: float = 0.0
    curvature: float = 0.0
    log_weights: float = 0.0  # each times its row's curvature

    @property
    def weights_are_precisions(self) -> bool:
        """Whether the residuals are likelier with variances inverse to the weights than with ones that ignore them.

        Averaged by the squared residuals, precisions come to their harmonic mean and sampling weights to their
        arithmetic mean. Normal likelihoods of the two meet at the geometric mean.
        """
        if not (self.weighted_squares > 0 and self.curvature > 0):
            return False
        return bool(np.log(self.weighted_squares / self.squares) < self.log_weights / self.curvature)


class Skew(NamedTuple):
    """The powers of the rows' slopes, for a numeric target. See `skew.py`."""

    observations: float = 0.0
    squares: float = 0.0
    cubes: float = 0.0
    # The columns summed by observation and by their part in `Sums.expected`, or 0 where the Hessian has those sums.
    rows: np.ndarray | float = 0.0
    expected: np.ndarray | float = 0.0

    @property
    def rows_an_event(self) -> float:
        """The squared skewness."""
        is_known = self.squares > 0 and np.isfinite(self.squares + self.cubes)
        return self.observations * (self.cubes / self.squares / self.squares**0.5) ** 2 if is_known else 0.0


class Sums(NamedTuple):
    hessian: np.ndarray
    meat: np.ndarray | None
    gradient: np.ndarray | None
    observations: float
    weight: float
    squares: np.ndarray  # the meat's entries for the intercepts, as [output, output]
    expected: float  # the trace that those would have at a dispersion of 1
    pearson: float = 0.0  # the classical dispersion, before any allowance for the parameters, is this …
    information: float = 0.0  # … divided by this
    scatter: Scatter = Scatter()
    skew: Skew = Skew()

    @classmethod
    def of(
        cls, hessian: np.ndarray, meat: np.ndarray, gradient: np.ndarray, count: float, weight: float, outputs: int = 1
    ) -> "Sums":
        """Wrap the sums that a solver keeps, for so many outputs that are not fixed."""
        step = len(hessian) // outputs
        expected = hessian[::step, ::step].trace() * weight / max(count, 1)
        return cls(hessian, meat, gradient, count, weight, meat[::step, ::step], expected)

    @property
    def curvature(self) -> np.ndarray:
        """The Hessian's entries for the intercepts."""
        step = len(self.hessian) // len(self.squares)
        return self.hessian[::step, ::step]


@dataclass(frozen=True)
class Scorer:
    loss: Loss
    theta: np.ndarray
    frequencies: bool = False  # whether the user's weights count observations
    class_weights: np.ndarray | None = None  # already in the rows' weights; they never count observations
    fisher: bool = False  # whether to take the curvature that the model expects, and not the observed one
    single: bool = False  # whether float32 products will do
    rates: bool = False  # whether the targets are counts over their weights, which are then exposures
    exposures: bool = False  # whether those counts are whole, so that the rows are scored as counts with an exposure

    @property
    def outputs(self) -> int:
        return max(1, len(self.theta) - 1)

    def for_curvature(self) -> "Scorer":
        """Return a scorer with the same curvatures, which spares the margins if it can."""
        return replace(self, theta=0 * self.theta) if self.loss.quadratic else self

    def most_stiffness(self, rows: DesignRows) -> float:
        """Return a bound on importance times curvature, which may be infinite."""
        if self.frequencies:
            importance = 1.0 if self.class_weights is None else self.class_weights.max()
        else:
            importance = rows.weights.max(initial=TINY) if len(rows.block.weights) else 1.0
        return float(importance * (self.loss.max_curvature or np.inf))

    def scores(self, rows: DesignRows) -> Scores:
        terms, ones = rows.terms(self.loss, self.theta), np.ones((1, rows.size))
        counts = rows.weights if len(rows.block.weights) else ones[0], ones[0]
        if self.frequencies:
            own = ones[0] if self.class_weights is None else self.class_weights[rows.y.astype(int)]
            counts = own, counts[0] / own
        if len(self.theta) > 1:  # along its own gradient, a row is a logistic one: its class against all the others
            shares, own = self.loss.mean(terms[MARGIN].T).T, rows.y == np.arange(len(self.theta))[:, None]
            miss = np.maximum((shares * ~own).sum(axis=0), TINY)
            directions = np.where(own, -1, shares / miss)[1:]
            return Scores(miss, miss**2, miss * (shares * own).sum(axis=0), *counts, directions, shares)
        slopes, squares = terms[SLOPE, 0], terms[SLOPE, 0] ** 2
        if self.frequencies and self.loss.name == "binomial":  # the trials are zeros and ones, spread about their mean
            squares += rows.y * (1 - rows.y)
        if self.fisher and self.loss.log_link:
            terms = loss_terms(self.loss, np.exp(terms[MARGIN, 0]), terms[MARGIN])
        curvatures = terms[CURVATURE, 0]
        if self.exposures:
            slopes, curvatures, counts = slopes * counts[0], curvatures * counts[0], (ones[0], ones[0])
            squares = slopes**2
        return Scores(slopes, squares, curvatures, *counts, ones, ones)

    def sums(self, rows: DesignRows, meat: bool = True, gradient: bool = True, hessian: bool = True) -> Sums:
        return reduce(add_up, (self._sums(piece, meat, gradient, hessian) for piece in pieces(rows)))

    def hessian(self, rows: DesignRows, scores: Scores) -> np.ndarray:
        weights = scores.copies * scores.importance
        if len(self.theta) == 1:
            return rows.gram(weights * scores.curvatures, self.single)
        return softmax_hessian(rows, scores.shares, weights, first=1, single=self.single)

    def outer(self, rows: DesignRows, directions: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """Return Σ factor · vvᵀ for v = direction ⊗ u."""
        if len(self.theta) == 1:
            return rows.gram(factors, self.single)
        return kronecker_gram(rows, directions, factors, self.single)

    def pearson(self, scores: Scores) -> tuple[float, float]:
        """Return the two sums whose ratio is the classical dispersion."""
        weights = scores.copies * scores.importance
        if self.fisher and self.loss.log_link:
            return weights @ (scores.squares / np.maximum(scores.curvatures, TINY)), scores.copies.sum()
        return weights @ scores.squares, scores.copies @ scores.curvatures

    def may_have_precisions(self, block: Block) -> bool:
        """Labels and whole counts have the variance of their law, and the weights of frequencies are known."""
        is_lawful = self.loss.classifies or (self.loss.log_link and self.loss.unit_dispersion and not self.rates)
        return len(block.weights) > 0 and not (self.frequencies or self.exposures or is_lawful)

    def scatter(self, block: Block, scores: Scores) -> Scatter:
        if not self.may_have_precisions(block):
            return Scatter()
        _, squares, curvatures, weights, *_ = scores
        return Scatter(squares.sum(), weights @ squares, curvatures.sum(), curvatures @ np.log(weights))

    @property
    def may_be_skewed(self) -> bool:
        """The events of classes and proportions are counted as they are."""
        return not (self.loss.classifies or self.loss.name == "binomial")

    def skew(self, block: Block, scores: Scores, sum_columns: Callable[[np.ndarray], np.ndarray]) -> Skew:
        if not self.may_be_skewed:
            return Skew()
        slopes, _, curvatures, importance, copies, *_ = scores
        is_uneven = len(block.weights) > 0 and not (self.frequencies or self.exposures)
        pulls = importance * slopes if is_uneven else slopes
        weighted = copies * pulls if self.frequencies else pulls
        with np.errstate(over="ignore", invalid="ignore"):
            powers = float(copies.sum()), float(weighted @ pulls), float(weighted @ (pulls * pulls))
        rows = sum_columns(copies[None])[0] if is_uneven or not self.loss.quadratic else 0.0
        return Skew(*powers, rows, sum_columns((importance**2 * curvatures)[None])[0] if is_uneven else 0.0)

    def _sums(self, rows: DesignRows, with_meat: bool, with_gradient: bool, with_hessian: bool) -> Sums:
        slopes, squares, curvatures, importance, copies, directions, shares = scores = self.scores(rows)
        weights, count = copies * importance, float(copies.sum())
        factors = weights * importance * squares
        own = curvatures if len(self.theta) == 1 else (shares[1:] * (1 - shares[1:])).sum(axis=0)
        return Sums(
            self.hessian(rows, scores) if with_hessian else np.zeros(()),
            self.outer(rows, directions, factors) if with_meat else None,
            rows.transposed(weights * slopes * directions).ravel() if with_gradient else None,
            count,
            float((rows.weights if self.exposures else weights).sum()),
            (directions * factors) @ directions.T if len(directions) > 1 else factors.sum().reshape(1, 1),
            float((weights * importance) @ own),
            *self.pearson(scores),
            self.scatter(rows.block, scores),
            self.skew(rows.block, scores, rows.transposed),
        )


def pieces(rows: DesignRows, length: int = 0) -> list[DesignRows]:
    """Cut rows into at least one piece. By default each is long enough to repay the matrices that it fills."""
    block = rows.block
    values = max(_CACHED_VALUES, _ROWS_A_COLUMN * (block.rows.shape[1] + 1) ** 2)
    length = length or values // (_ROW_SCRATCH + block.rows.stored // max(block.size, 1))
    if rows.size <= length:
        return [rows]
    if rows.subset is not None:
        return rows.split(1 + rows.size // length)
    # Consecutive rows are quicker to multiply than picked ones.
    return [replace(rows, block=block.between(start, start + length)) for start in range(0, rows.size, length)]


def estimated(array: np.ndarray) -> np.ndarray:
    """Flatten something that is shaped like theta, without softmax's first class."""
    return array[len(array) > 1 :].ravel()
