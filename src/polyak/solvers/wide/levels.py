"""Solve the Hessian's block over the wide levels, for many right sides at once.

A category's own part of it is diagonal, so the largest is eliminated exactly. Conjugate gradients solve for the rest.
Where the groups mix well, a few steps are enough. Where they do not, the links are few, and are factorised.
"""

from typing import NamedTuple

import numpy as np

from polyak.engine.jit import kernel
from polyak.engine.lanes import spread
from polyak.engine.rows import frozen
from polyak.objective.quads import QUAD, in_quads, load_quad, new_table, store_quad
from polyak.solvers.wide.laplacian import LaplacianFactor
from polyak.solvers.wide.links import Links, rest_spans

ROUNDING = 1e-14  # the share of a column's energy that rounding hides
_MOST_STEPS = 2000
_WATCHED_STEPS = 3  # over which the rate of progress is measured
_FACTOR_STEPS = 20  # that still lie ahead when factorising, and the steps that follow it, would cost less
_FEW_LEVELS = 50  # of a category that can hold up only a few steps, however it is linked


class LevelSolution(NamedTuple):
    """For the system W·x = b. An energy is a quadratic form in W."""

    values: np.ndarray  # [level, column]
    energies: np.ndarray  # [column, column]: bᵀW⁻¹b, less the energy of the error
    errors: np.ndarray  # an estimate of that energy, for each column


class LevelSystem:
    """It is singular if several categories are absorbed, and any solution then gives the same margins."""

    def __init__(
        self, links: Links, diagonal: np.ndarray, ridge: np.ndarray, earlier: "LevelSystem | None" = None
    ) -> None:
        """All are sums over the rows. An earlier system lends its factors, for as long as they serve."""
        self.links, self.ridge = links, ridge
        self.largest = links.layout.spans[links.layout.by_size[0]]
        total = diagonal + ridge
        inverse = np.divide(1, total, out=np.zeros(len(total)), where=total > np.finfo(float).tiny)
        self.inverse, self._rest_inverse = inverse[self.largest], self._rest(inverse)
        self._rest_ridge = self._rest(ridge)[:, None]
        self.factors: dict[int, LaplacianFactor] = earlier.factors if earlier else {}
        self._has_factorised = False
        # Raising all of one category's levels and lowering another's moves no margin, so only the ridges resist it.
        own = [self._rest_ridge[span].sum() for span in rest_spans(links.layout).values()]
        shared = (diagonal[self.largest] * self.inverse) @ ridge[self.largest] if ridge.any() else 0.0
        self._heights = np.linalg.pinv(np.diag(own) + shared, hermitian=True) if own and ridge.any() else None

    def solve(
        self,
        right: np.ndarray,
        tolerance: np.ndarray | float,
        start: np.ndarray | None = None,
        totals: np.ndarray | float = np.nan,
    ) -> LevelSolution:
        """Stop when each error is this share of its column's energy, or of what that leaves of its total if known."""
        count = right.shape[1]
        right, values = _padded(right), new_table(len(right), in_quads(count))
        own, rest = values[self.largest], self._rest(values if start is None else _padded(start))
        _add_scaled(frozen(right[self.largest]), self.inverse, np.ones(own.shape[1]), own)
        energies, errors = own.T @ right[self.largest], np.zeros(count)
        if len(rest):
            if start is not None:
                _add_scaled(frozen(self.links.to_largest(rest)), self.inverse, -np.ones(own.shape[1]), own)
            residual = self._rest(right) + self.links.to_rest(own, -rest) - self._rest_ridge * rest

            def captured() -> np.ndarray:
                return np.asarray(own.T @ right[self.largest] + rest.T @ (self._rest(right) + residual))

            known = (energies if start is None else captured()).diagonal()
            errors = self._refine(own, rest, residual, known[:count], tolerance, totals)
            values[: self.largest.start], values[self.largest.stop :] = np.split(rest, [self.largest.start])
            energies = captured()
        return LevelSolution(values[:, :count], (energies + energies.T)[:count, :count] / 2, errors)

    def _refine(
        self,
        own: np.ndarray,
        rest: np.ndarray,
        residual: np.ndarray,
        captured: np.ndarray,
        tolerance: np.ndarray | float,
        totals: np.ndarray | float,
    ) -> np.ndarray:
        """Take conjugate gradient steps in place, and return the errors."""
        count, direction, reach = len(captured), new_table(*rest.shape), np.ones(len(captured))
        previous, lengths, active = (
            np.full(rest.shape[1], np.inf),
            np.zeros(rest.shape[1]),
            np.zeros(rest.shape[1], bool),
        )
        excesses: list[float] = []
        for _ in range(_MOST_STEPS):
            smoothed = self._preconditioned(residual)
            sizes = np.einsum("lc,lc->c", residual, smoothed)
            # A residual understates an error along directions of low curvature. Long steps show that there are some.
            errors = np.abs(sizes[:count]) * reach
            scale = np.maximum(np.where(np.isnan(totals), captured, totals - captured), 0)
            allowed = tolerance * scale + ROUNDING * np.fmax(totals, scale)
            active[:count] = errors > allowed
            if not active.any():
                break
            excesses.append(float(np.log(errors[active[:count]] / (allowed[active[:count]] + 1e-300)).max()))
            if _is_slow(excesses) and self._factorise():
                previous[:] = np.inf
                continue
            direction *= np.divide(sizes, previous, out=0 * sizes, where=active)
            direction += smoothed
            carried = self.links.to_largest(direction)
            _scale(self.inverse, carried)
            product = self.links.to_rest(carried, direction) + self._rest_ridge * direction
            curvatures = np.einsum("lc,lc->c", direction, product)
            lengths[:] = 0
            np.divide(sizes, curvatures, out=lengths, where=active & (curvatures > 0))
            rest += lengths * direction
            residual -= lengths * product
            _add_scaled(frozen(carried), self.inverse[:0], -lengths, own)
            captured, reach = captured + (lengths * sizes)[:count], reach + lengths[:count]
            previous = np.where(active, sizes, np.inf)
        return errors

    def _preconditioned(self, residual: np.ndarray) -> np.ndarray:
        smoothed, spans = residual * self._rest_inverse[:, None], rest_spans(self.links.layout)
        for category, factor in self.factors.items():
            smoothed[spans[category]] = factor.solve(residual[spans[category]])
        if self._heights is not None:
            raised = self._heights @ [residual[span].sum(axis=0) for span in spans.values()]
            smoothed += raised.repeat([span.stop - span.start for span in spans.values()], axis=0)
        return smoothed

    def _factorise(self) -> bool:
        """Factorise each category's links with the largest, once only, and say whether that changed anything."""
        if self._has_factorised:
            return False
        self._has_factorised, self.factors, layout = True, {}, self.links.layout
        for category in layout.by_size[1:]:
            span = layout.spans[category]
            if span.stop - span.start > _FEW_LEVELS and (pairs := self.links.pairs(category)) is not None:
                self.factors[category] = LaplacianFactor.of(pairs, self.ridge[self.largest], self.ridge[span])
        return bool(self.factors)

    def _rest(self, table: np.ndarray) -> np.ndarray:
        return np.concatenate([table[: self.largest.start], table[self.largest.stop :]])


def _padded(table: np.ndarray) -> np.ndarray:
    """Add columns of zeros, up to a whole number of quads."""
    spare = -table.shape[1] % QUAD
    return np.pad(table, [(0, 0), (0, spare)]) if spare else np.ascontiguousarray(table)


def _is_slow(excesses: list[float]) -> bool:
    """Judge by the logarithm of the error over its allowance, at each step so far."""
    if len(excesses) <= _WATCHED_STEPS:
        return False
    return excesses[-1] > _FACTOR_STEPS * (excesses[-1 - _WATCHED_STEPS] - excesses[-1]) / _WATCHED_STEPS


@kernel
def _add_scaled(table: np.ndarray, by_line: np.ndarray, by_column: np.ndarray, out: np.ndarray) -> None:
    """NumPy is slow to broadcast over so few columns. An empty `by_line` is all ones."""
    for c in range(0, out.shape[1], QUAD):
        for line in range(len(out)):
            at, factors = line * out.shape[1] + c, spread(by_line[line] if len(by_line) else 1.0)
            store_quad(out, at, load_quad(out, at) + factors * load_quad(by_column, c) * load_quad(table, at))


@kernel
def _scale(by_line: np.ndarray, table: np.ndarray) -> None:
    for c in range(0, table.shape[1], QUAD):
        for line in range(len(table)):
            at = line * table.shape[1] + c
            store_quad(table, at, spread(by_line[line]) * load_quad(table, at))
