"""Solve the Hessian's block over the wide levels, for many right sides at once.

A category's own part of it is diagonal, so the largest is eliminated exactly. Conjugate gradients solve for the rest.
Where the groups mix well, a few steps are enough. Where they do not, the links are few, and are factorised.
"""

from typing import NamedTuple

import numpy as np

from polyak.objective.quads import in_quads, new_table
from polyak.solvers.wide.links import Links, rest_spans
from polyak.solvers.wide.pairs import PairSystem
from polyak.solvers.wide.tables import add_scaled, inner, padded, ratio, scale

ROUNDING = 1e-14  # the share of a column's energy that rounding hides
_MOST_STEPS = 2000
_WATCHED_STEPS = 2  # over which the rate of progress is measured
_FACTOR_STEPS = 8  # that still lie ahead when factorising, and the steps that follow it, would cost less
_FEW_LEVELS = 50  # of a category that can hold up only a few steps, however it is linked


class LevelSolution(NamedTuple):
    """For the system W·x = b. An energy is a quadratic form in W."""

    values: np.ndarray  # [level, column]
    energies: np.ndarray  # [column, column]: bᵀW⁻¹b, less the energy of the error
    errors: np.ndarray  # an estimate of that energy, for each column
    rest: np.ndarray  # the values but for the largest category's, which are all that a later start needs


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
        self.factors: dict[int, PairSystem] = earlier.factors if earlier else {}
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
        right, values = padded(right), new_table(len(right), in_quads(count))
        own, rest = values[self.largest], self._rest(values) if start is None else start.copy()
        add_scaled(right[self.largest], np.ones(own.shape[1]), own, self.inverse)
        energies, errors = own.T @ right[self.largest], np.zeros(count)
        if len(rest):
            if start is not None:
                add_scaled(self.links.to_largest(rest), -np.ones(own.shape[1]), own, self.inverse)
            residual = self._rest(right) + self.links.to_rest(own, -rest) - self._rest_ridge * rest

            def captured() -> np.ndarray:
                return np.asarray(own.T @ right[self.largest] + rest.T @ (self._rest(right) + residual))

            known = (energies if start is None else captured()).diagonal()
            errors = self._refine(own, rest, residual, known[:count], tolerance, totals)
            values[: self.largest.start], values[self.largest.stop :] = np.split(rest, [self.largest.start])
            energies = captured()
        return LevelSolution(values[:, :count], (energies + energies.T)[:count, :count] / 2, errors, rest)

    def _refine(
        self,
        own: np.ndarray,
        rest: np.ndarray,
        residual: np.ndarray,
        captured: np.ndarray,
        tolerance: np.ndarray | float,
        totals: np.ndarray | float,
    ) -> np.ndarray:
        """Take conjugate gradient steps in place, and return the errors. The preconditioner may change as they go."""
        count, (direction, product) = len(captured), (new_table(*rest.shape) for _ in range(2))
        reach, active, excesses = np.ones(count), np.zeros(rest.shape[1], bool), list[float]()
        for _ in range(_MOST_STEPS):
            sizes = inner(residual, smoothed := self._preconditioned(residual))
            # A residual understates an error along directions of low curvature. Long steps show that there are some.
            errors = np.abs(sizes[:count]) * reach
            energies = np.maximum(np.where(np.isnan(totals), captured, totals - captured), 0)
            allowed = tolerance * energies + ROUNDING * np.fmax(totals, energies)
            active[:count] = errors > allowed
            if not active.any():
                break
            excesses.append(float(np.log(errors[active[:count]] / (allowed[active[:count]] + 1e-300)).max()))
            if _is_slow(excesses) and self._factorise():
                reach[:] = 1
                continue
            direction *= -ratio(inner(smoothed, product), inner(direction, product))
            direction += smoothed
            scale(carried := self.links.to_largest(direction), self.inverse)
            product = self.links.to_rest(carried, direction) + self._rest_ridge * direction
            lengths = ratio(active * inner(residual, direction), inner(direction, product))
            add_scaled(direction, lengths, rest)
            add_scaled(product, -lengths, residual)
            add_scaled(carried, -lengths, own)
            del carried  # before the next is made
            captured, reach = captured + (lengths * sizes)[:count], reach + lengths[:count]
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
                self.factors[category] = PairSystem(pairs, self.ridge[self.largest], self.ridge[span])
        return bool(self.factors)

    def _rest(self, table: np.ndarray) -> np.ndarray:
        return np.concatenate([table[: self.largest.start], table[self.largest.stop :]])


def _is_slow(excesses: list[float]) -> bool:
    """Judge by the logarithm of the error over its allowance, at each step so far."""
    if len(excesses) <= _WATCHED_STEPS:
        return False
    return excesses[-1] > _FACTOR_STEPS * (excesses[-1 - _WATCHED_STEPS] - excesses[-1]) / _WATCHED_STEPS
