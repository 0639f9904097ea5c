"""`poly(x, 3)`: polynomials that are orthonormal over the rows of the fit, as in R.

Sums of powers would lose every digit on a column of years. So the rows are kept as a Gauss quadrature: a few weighted
points with the same moments, up to those that the polynomials depend on. Two of them merge by pooling their points.
"""

from collections.abc import Mapping
from typing import Annotated, Any

import numpy as np
from msgspec import Meta

from polyak.errors import InputError
from polyak.features.columns import Schema, Values
from polyak.features.formula.variables import TermFunction, Variable
from polyak.features.terms import Number, PolyColumn

_MOST_DEGREE = 20  # far beyond any that a smooth would not serve better
_ROUNDING = 1e-10  # as a share of the range, the step of the recurrence at which the distinct values have run out


class Poly(TermFunction):
    crosses = True

    def __init__(
        self, x: Variable, degree: Annotated[int, Meta(ge=1, le=_MOST_DEGREE)] = 1, *, raw: bool = False
    ) -> None:
        self.x, self.degree, self.raw = x, degree, raw

    def tally(self) -> "Quadrature":
        return Quadrature(self.x.name, self.degree + 1)

    def terms(self, mains: Mapping[str, Any], tally: "Quadrature", notes: list[str]) -> list[PolyColumn]:
        if not isinstance(number := mains[self.x.name], Number):
            raise InputError(f"{self.label} needs numbers, but {self.x.name!r} is a category: see `numeric`")
        if len(tally.points) <= self.degree:
            raise InputError(f"{self.label} needs over {self.degree} distinct values, but has {len(tally.points)}")
        if self.raw:
            return self.powers(number)
        centres, norms = (part.tolist() for part in recurrence(tally.points, tally.masses, tally.size))
        return [PolyColumn(self.label, number, centres[:k], norms[: k + 1]) for k in range(1, self.degree + 1)]

    def powers(self, number: Number) -> list[PolyColumn]:
        return [PolyColumn(self.label, number, [0.0] * k, [1.0] * (k + 1), True) for k in range(1, self.degree + 1)]


class Quadrature:
    """At most `size` points, which share their first 2·size moments with all the values of a column."""

    def __init__(self, name: str, size: int) -> None:
        self.name, self.size = name, size
        self.points: np.ndarray = np.empty(0)
        self.masses: np.ndarray = np.empty(0)

    def add(self, series: Values, schema: Schema, weights: np.ndarray, complete: np.ndarray | None) -> None:
        if self.name in series and schema[self.name].kind != "category":
            values = series[self.name].to_numpy()
            values = values[~np.isnan(values)]
            self._pool(values, np.ones(len(values)))

    def merge(self, other: "Quadrature") -> None:
        self._pool(other.points, other.masses)

    def _pool(self, points: np.ndarray, masses: np.ndarray) -> None:
        points, masses = np.r_[self.points, points], np.r_[self.masses, masses]
        if len(distinct := np.unique(points[: 2 * self.size])) <= self.size and np.isin(points, distinct).all():
            self.points, self.masses = distinct, np.bincount(np.searchsorted(distinct, points), masses)
            return
        middle = points.mean()  # Golub and Welsch (1969): the points are the eigenvalues of the recurrence
        centres, norms = recurrence(points - middle, masses, self.size)
        nodes, vectors = np.linalg.eigh(np.diag(centres) + np.diag(norms[1:], -1))
        self.points, self.masses = nodes + middle, masses.sum() * vectors[0] ** 2


def recurrence(points: np.ndarray, masses: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Find the centres a and norms b of b[k+1]·p[k+1] = (x − a[k])·p[k] − b[k]·p[k−1], with p[0] = 1/b[0]."""
    middle = np.average(points, weights=masses)
    points, norms, centres = points - middle, [np.sqrt(masses.sum())], []
    basis = [np.sqrt(masses) / norms[0]]
    while True:
        residual = points * basis[-1]
        centres.append(middle + residual @ basis[-1])
        if len(basis) == size:
            break
        for earlier in 2 * basis:  # twice is enough to keep them orthogonal
            residual -= (residual @ earlier) * earlier
        if (norm := np.linalg.norm(residual)) <= _ROUNDING * np.ptp(points):
            break
        norms.append(norm)
        basis.append(residual / norm)
    return np.array(centres), np.array(norms)
