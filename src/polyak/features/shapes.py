"""The shapes of which every term is a product, beside the lookup of a level: a slope, a flag and piecewise polynomials.

Each is evaluated here for many rows and for one, and `model/sql` writes it out, so a term itself needs none of these.
"""

from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from polyak.engine.jit import kernel
from polyak.engine.rows import frozen
from polyak.features.columns import Cells

Numbers = Mapping[str, np.ndarray]  # the numeric columns of some rows, with NaN for gaps


@dataclass(frozen=True)
class Slope:
    """A number, or `fill` at a gap, measured from `origin` in steps of `unit`."""

    column: str
    fill: float
    origin: float = 0.0
    unit: float = 1.0

    def values(self, numbers: Numbers) -> np.ndarray:
        x = np.where(np.isnan(numbers[self.column]), self.fill, numbers[self.column])
        return x if (self.origin, self.unit) == (0, 1) else (x - self.origin) / self.unit

    def value(self, cells: Cells) -> float:
        x = cells[self.column]
        return ((x if x == x else self.fill) - self.origin) / self.unit


@dataclass(frozen=True)
class GapMark:
    """This is 1 where a number is missing, and otherwise 0."""

    column: str

    def values(self, numbers: Numbers) -> np.ndarray:
        return np.isnan(numbers[self.column])

    def value(self, cells: Cells) -> float:
        return 0.0 if cells[self.column] == cells[self.column] else 1.0


@dataclass(frozen=True, eq=False)
class Pieces:
    """Functions of a number, of which only a few are not zero between two knots, where each is a polynomial.

    On piece k, function k + j is the sum over p of polynomials[k, j, p] × tᵖ, as t runs from 0 to 1 along the piece.
    Beyond the outer knots the functions stay as they are there, and at a gap they are as at `fill`, or else zero.
    """

    column: str
    knots: list[float]
    polynomials: np.ndarray
    fill: float = np.nan

    @property
    def width(self) -> int:
        return len(self.knots) - 2 + self.polynomials.shape[1]

    def values(self, numbers: Numbers) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's piece, and the values of the functions that are not zero on it, as [function, row]."""
        x = numbers[self.column]
        x = frozen(x if np.isnan(self.fill) else np.where(np.isnan(x), self.fill, x), np.float64)
        pieces, values = np.empty(len(x), np.int32), np.empty((self.polynomials.shape[1], len(x)))
        _evaluate(frozen(self.knots, np.float64), frozen(self.polynomials), x, pieces, values)
        return pieces, values

    def entries(self, cells: Cells) -> list[tuple[int, float]]:
        """List the functions that are not zero in one row, each with its value."""
        x, knots, found = cells[self.column], self.knots, []
        if (x := x if x == x else self.fill) == x:
            k = bisect_right(knots, x, 1, len(knots) - 1) - 1
            t = (x - knots[k]) / (knots[k + 1] - knots[k])
            t = 0.0 if t < 0 else 1.0 if t > 1 else t
            for j, coefficients in enumerate(self._highest_first[k], k):
                value = 0.0
                for coefficient in coefficients:
                    value = value * t + coefficient
                found.append((j, value))
        return found

    @cached_property
    def _highest_first(self) -> list[list[list[float]]]:
        return self.polynomials[..., ::-1].tolist()


@kernel
def _evaluate(
    knots: np.ndarray, polynomials: np.ndarray, x: np.ndarray, pieces: np.ndarray, values: np.ndarray
) -> None:
    for i in range(len(x)):
        present = x[i] == x[i]
        at, k = min(max(x[i], knots[0]), knots[-1]) if present else knots[0], 0
        for j in range(1, len(knots) - 1):
            k += knots[j] <= at
        t, pieces[i] = (at - knots[k]) / (knots[k + 1] - knots[k]), k
        for j in range(len(values)):
            value = 0.0
            for p in range(len(values) - 1, -1, -1):
                value = value * t + polynomials[k, j, p]
            values[j, i] = present * value
