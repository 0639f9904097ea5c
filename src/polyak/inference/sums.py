"""The sums over rows from which every covariance is made: the Hessian, and the products of the rows' gradients.

They are sums and not means, in the coordinates of (1, x − shift). Softmax's first class is fixed, so it is left out.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import reduce
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from polyak.engine.gram import gram
from polyak.engine.loss import CURVATURE, MARGIN, SLOPE, Loss
from polyak.engine.rows import Coded, Sparse, frozen
from polyak.engine.sweep import fill_terms
from polyak.io.block import Block
from polyak.io.source import add_up
from polyak.objective.centring import Centring
from polyak.objective.problem import Problem
from polyak.objective.rows import DesignRows

_CACHED_VALUES = 1 << 18  # rows are read several times over, so take them in pieces that stay in the cache


class Scores(NamedTuple):
    """A row stands for `copies` observations, each with the gradient importance · slope · (direction ⊗ x)."""

    slopes: np.ndarray
    curvatures: np.ndarray  # along the direction
    directions: np.ndarray  # [output, row]; all ones but for softmax
    importance: np.ndarray
    copies: np.ndarray
    shares: np.ndarray | None  # softmax's probabilities


class Sums(NamedTuple):
    hessian: np.ndarray
    products: np.ndarray | None
    gradient: np.ndarray | None
    count: float  # type: ignore[assignment]  # of observations
    weight: float
    pearson: float  # the classical dispersion, before any allowance for the parameters, is this …
    information: float  # … divided by this
    squares: float  # Σ copies · importance² · slope²
    expected: float  # Σ copies · importance² · curvature
    curvature: float  # Σ copies · importance · curvature


@dataclass(frozen=True)
class Scorer:
    loss: Loss
    theta: np.ndarray
    shift: np.ndarray
    frequencies: bool = False  # whether the user's weights count observations
    class_weights: np.ndarray | None = None  # already in the rows' weights; they never count observations
    fisher: bool = False  # whether to take the curvature that the model expects, and not the observed one
    single: bool = False  # whether float32 products will do

    @property
    def outputs(self) -> int:
        return max(1, len(self.theta) - 1)

    def scores(self, rows: DesignRows) -> Scores:
        terms, ones = rows.terms(self.loss, rows.centring.centred(self.theta)), np.ones(len(rows.picks))
        importance, copies = rows.block.weights[rows.picks] if len(rows.block.weights) else ones, ones
        if self.frequencies:
            own = ones if self.class_weights is None else self.class_weights[rows.block.y[rows.picks].astype(int)]
            importance, copies = own, importance / own
        if len(self.theta) == 1:
            slopes = terms[SLOPE, 0]
            if self.fisher and self.loss.log_link:
                slopes = slopes.copy()
                fill_terms(self.loss.part, frozen(np.exp(terms[MARGIN, 0])), 0.0, terms)
            return Scores(slopes, terms[CURVATURE, 0], ones[None], importance, copies, None)
        # Along its own gradient, a row is a logistic one: its class against all the others.
        shares, own = self.loss.mean(terms[MARGIN].T).T, rows.block.y[rows.picks] == np.arange(len(self.theta))[:, None]
        miss = np.maximum((shares * ~own).sum(axis=0), 1e-300)
        directions = np.where(own, -1, shares / miss)
        return Scores(miss, miss * (shares * own).sum(axis=0), directions[1:], importance, copies, shares)

    def sums(self, with_products: bool, with_gradient: bool, block: Block, picks: np.ndarray | None = None) -> Sums:
        return reduce(
            add_up, (self._sums(with_products, with_gradient, rows) for rows in pieces(block, self.shift, picks))
        )

    def products(self, rows: DesignRows, directions: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Σ weight · uuᵀ for u = direction ⊗ (1, x − shift)."""
        if len(self.theta) == 1:
            return self._gram(rows, weights)
        return self._by_pair(rows, lambda a, b: weights * directions[a] * directions[b])

    def _sums(self, with_products: bool, with_gradient: bool, rows: DesignRows) -> Sums:
        slopes, curvatures, directions, importance, copies, shares = self.scores(rows)
        weights = importance * copies
        pulls, stiffness = weights * slopes, weights * curvatures
        squares = pulls * slopes * importance
        if shares is None:
            hessian = self._gram(rows, stiffness)
        else:
            hessian = self._by_pair(rows, lambda a, b: weights * shares[a + 1] * ((a == b) - shares[b + 1]))
        products = self.products(rows, directions, squares) if with_products else None
        gradient = None
        if with_gradient:
            gradient = rows.transposed(pulls * directions).ravel()
        count = copies.sum()
        if self.fisher and self.loss.log_link:
            pearson = pulls @ (slopes / np.maximum(curvatures, 1e-300)), count
        else:
            pearson = pulls @ slopes, copies @ curvatures
        totals = count, weights.sum(), *pearson, squares.sum(), stiffness @ importance, stiffness.sum()
        return Sums(hessian, products, gradient, *map(float, totals))

    def _by_pair(self, rows: DesignRows, weights: Callable[[int, int], np.ndarray]) -> np.ndarray:
        count, size = self.outputs, len(self.shift) + 1
        matrix = np.empty((count, size, count, size))
        for a, b in combinations_with_replacement(range(count), 2):
            matrix[a, :, b] = matrix[b, :, a] = self._gram(rows, weights(a, b))
        return matrix.reshape(count * size, count * size)

    def _gram(self, rows: DesignRows, weights: np.ndarray) -> np.ndarray:
        """For weights of either sign."""
        stored, negative = rows.block.rows, weights < 0
        if not negative.any():
            return gram(stored, rows.picks, weights, self.shift, self.single)
        total = gram(stored, rows.picks[~negative], weights[~negative], self.shift, self.single)
        total -= gram(stored, rows.picks[negative], -weights[negative], self.shift, self.single)
        return total


def pieces(block: Block, shift: np.ndarray, picks: np.ndarray | None = None) -> Iterator[DesignRows]:
    """At least one piece, each long enough to repay the matrices that it fills."""
    picks = frozen(np.arange(block.size) if picks is None else picks, np.int64)
    values = max(_CACHED_VALUES, 8 * (block.rows.shape[1] + 1) ** 2)
    length = values // (8 + block.rows.stored // max(block.size, 1))
    return (
        DesignRows(block, Centring(shift), picks[start : start + length])
        for start in range(0, max(len(picks), 1), length)
    )


def scarce(problem: Problem, block: Block, least: float) -> np.ndarray:
    """The free parameters whose column, or its reference level, is unusual in fewer than so many of these rows."""
    rows, width = block.rows, block.rows.shape[1]
    if isinstance(rows, Sparse):
        stored = slice(rows.starts[0], rows.starts[-1])
        counts = np.bincount(rows.columns[stored].astype(np.intp), rows.values[stored] != 0, width)
    else:
        counts = np.bincount(rows.codes.ravel(), minlength=width) if isinstance(rows, Coded) else np.zeros(width, int)
        usual = np.sort(rows[0][:: max(1, block.size // 15)], axis=0)
        counts[: usual.shape[1]] = np.count_nonzero(rows[0] != usual[len(usual) // 2], axis=0)
    return (with_references(problem, np.r_[block.size, counts]) < least) & problem.free


def with_references(problem: Problem, support: np.ndarray) -> np.ndarray:
    """Lower, in place, the support of the intercept and of each level to that of the level they are measured from."""
    for category in problem.design.categories:
        if category.reference is not None and not problem.free[:, category.reference + 1].any():
            for affected in (slice(0, 1), slice(category.start + 1, category.stop + 1)):
                support[affected] = np.minimum(support[affected], support[category.reference + 1])
    return support
