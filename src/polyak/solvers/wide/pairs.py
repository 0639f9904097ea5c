"""Solve the Hessian over two categories from their distinct pairs of levels, with no pass over the rows."""

from typing import Any

import numpy as np

from polyak.engine.jit import kernel
from polyak.engine.lanes import spread
from polyak.objective.quads import QUAD, load_quad, store_quad
from polyak.solvers.wide.laplacian import LaplacianFactor
from polyak.solvers.wide.tables import add_scaled, inner, ratio

_FALL, _MOST_STEPS = 1e-4, 50  # of the residual's energy, which is about what one step gains where groups mix well


class PairSystem:
    """The system for the second category once the first is eliminated, which is small enough to iterate on."""

    def __init__(self, pairs: Any, first_ridge: np.ndarray, second_ridge: np.ndarray) -> None:
        """`pairs` is a CSR matrix of the weights between the first category's levels and the second's."""
        # A level with one link passes on only what its ridge holds. Most are such, or the groups would mix well.
        totals, linking = pairs.sum(axis=1), np.diff(pairs.indptr) > 1
        held = np.divide(first_ridge, totals + first_ridge, out=np.zeros(len(totals)), where=~linking & (totals > 0))
        second_ridge = second_ridge + held @ pairs
        self.pairs, self.inverses = pairs[linking], 1 / np.maximum((totals + first_ridge)[linking], 1e-300)
        self.diagonal = self.pairs.sum(axis=0) + second_ridge
        self.factor = LaplacianFactor.of(self.pairs, first_ridge[linking], second_ridge)

    def solve(self, right: np.ndarray) -> np.ndarray:
        """Take conjugate gradient steps until the residual's energy has fallen far enough in every column."""
        solution, residual = np.zeros(right.shape), right.copy()
        direction = self.factor.solve(residual)
        sizes = first = inner(residual, direction)
        for _ in range(_MOST_STEPS):
            product = self.diagonal[:, None] * direction
            _subtract_links(self.pairs.indptr, self.pairs.indices, self.pairs.data, self.inverses, direction, product)
            lengths = ratio(sizes, inner(direction, product))
            add_scaled(direction, lengths, solution)
            add_scaled(product, -lengths, residual)
            smoothed, previous = self.factor.solve(residual), sizes
            if ((sizes := inner(residual, smoothed)) <= _FALL * first).all():
                break
            add_scaled(direction, ratio(sizes, previous), smoothed)
            direction = smoothed
        return solution


@kernel
def _subtract_links(
    starts: np.ndarray, ends: np.ndarray, weights: np.ndarray, inverses: np.ndarray, table: np.ndarray, out: np.ndarray
) -> None:
    """Each level of the first category takes a weighted mean of its neighbours' lines, and hands it back to them."""
    width = table.shape[1]
    for c in range(0, width, QUAD):
        for level in range(len(inverses)):
            mean = spread(0.0)
            for k in range(starts[level], starts[level + 1]):
                mean += spread(weights[k] * inverses[level]) * load_quad(table, ends[k] * width + c)
            for k in range(starts[level], starts[level + 1]):
                at = ends[k] * width + c
                store_quad(out, at, load_quad(out, at) - spread(weights[k]) * mean)
