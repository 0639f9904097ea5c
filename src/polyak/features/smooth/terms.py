"""Terms whose columns are products of splines and levels, and whose coefficients have a prior."""

import math
from collections.abc import Sequence
from functools import cached_property, reduce
from itertools import product

import numpy as np
from msgspec import Struct

from polyak.engine.jit import kernel
from polyak.engine.rows import frozen
from polyak.features.factors import Hashed, OneHot
from polyak.features.levels import GAP
from polyak.features.shapes import Numbers, Pieces
from polyak.features.smooth import splines
from polyak.features.terms import Factor, Labels, Term


class Axis(Struct, forbid_unknown_fields=True):
    column: str
    knots: list[float]

    def __post_init__(self) -> None:
        if len(self.knots) < 2 or not (np.isfinite(self.knots).all() and (np.diff(self.knots) > 0).all()):
            raise ValueError(f"the knots of {self.column!r} do not rise")


class Smooth(Term):
    """A surface over two numbers or categories, with a column for each cell.

    Along a number it is piecewise linear. Its prior is the product of a random walk along each number, and of
    independent levels in each category.
    """

    call: str
    groups: tuple[OneHot | Hashed, ...] = ()
    axes: tuple[Axis, ...] = ()

    def __post_init__(self) -> None:
        if len(self.groups) + len(self.axes) not in (1, 2):
            raise ValueError(f"{self.call} must have one or two columns")

    @property
    def degree(self) -> int:
        return 1

    @property
    def columns(self) -> tuple[str, ...]:
        return (*(name for group in self.groups for name in group.columns), *(axis.column for axis in self.axes))

    @property
    def factors(self) -> tuple[Factor, ...]:
        return self.groups

    @cached_property
    def curves(self) -> Sequence[Pieces]:
        return [splines.basis(axis.column, axis.knots, self.degree) for axis in self.axes]

    @property
    def sizes(self) -> list[int]:
        return [*(group.width for group in self.groups), *(curve.width for curve in self.curves)]

    @property
    def width(self) -> int:
        return math.prod(self.sizes)

    @property
    def slots(self) -> int:
        return (self.degree + 1) ** len(self.axes)

    @property
    def multipliers(self) -> list[str]:
        return [self.call]

    def label(self, written: Labels) -> str:
        return self.call

    def names(self) -> list[str]:
        if len(self.groups) == len(self.sizes):
            return list(map(":".join, product(*(group.names() for group in self.groups))))
        parts = [[level or "(missing)" for level in group.levels] for group in self.groups]
        parts += [list(map(str, range(1, size + 1))) for size in self.sizes[len(parts) :]]
        return [f"{self.call}[{', '.join(cell)}]" for cell in product(*parts)]

    def level_names(self) -> Sequence[str | None]:
        if self.axes:
            return super().level_names()
        return [":".join(map(str, cell)) for cell in product(*(group.level_names() for group in self.groups))]

    def cells_with_gaps(self) -> list[int]:
        parts = [*(group.levels for group in self.groups), *map(range, self.sizes[len(self.groups) :])]
        return [k for k, cell in enumerate(product(*parts)) if GAP in cell]

    def prior(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the precision of its coefficients, up to a factor, and the combinations that are held at zero."""
        along = [*(np.eye(group.width) for group in self.groups), *(splines.axis_precision(a.knots) for a in self.axes)]
        return reduce(np.kron, along), np.empty((0, self.width))

    def write(self, numbers: Numbers, positions: Sequence[np.ndarray], columns: np.ndarray, values: np.ndarray) -> None:
        # A level that the fit never saw, like a gap in a number, has no effect.
        parts = [(np.maximum(own, 0), 1.0 * (own >= 0)[None]) for own in positions]
        parts += [curve.values(numbers) for curve in self.curves]
        if len(parts) == 1:
            parts.append((np.zeros(len(values), np.int32), np.ones((1, len(values)))))
        first_a, a, first_b, b = map(frozen, (*parts[0], *parts[1]))
        _multiply(first_a, a, first_b, b, self.width // self.sizes[0], columns, values)


class Spline(Smooth, kw_only=True):
    """A quadratic spline in one number, or one for each level of a category. Each has a mean of zero over the rows."""

    means: list[float]  # of each spline

    def __post_init__(self) -> None:
        if len(self.axes) != 1 or len(self.groups) > 1 or len(self.means) != self.sizes[-1]:
            raise ValueError(f"the parts of {self.call} disagree")

    @property
    def degree(self) -> int:
        return 2

    def prior(self) -> tuple[np.ndarray, np.ndarray]:
        levels = np.eye(self.width // self.sizes[-1])
        return np.kron(levels, splines.curve_precision(self.axes[0].knots, len(levels))), np.kron(levels, self.means)


@kernel
def _multiply(
    first_a: np.ndarray,
    a: np.ndarray,
    first_b: np.ndarray,
    b: np.ndarray,
    size_b: int,
    columns: np.ndarray,
    values: np.ndarray,
) -> None:
    """Write each row's products of the values a[:, row] and b[:, row], and add their cells to `columns`."""
    for i in range(len(values)):
        for j in range(len(a)):
            for k in range(len(b)):
                columns[i, j * len(b) + k] += (first_a[i] + j) * size_b + first_b[i] + k
                values[i, j * len(b) + k] = a[j, i] * b[k, i]
