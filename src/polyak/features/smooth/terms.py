"""Terms whose columns are products of splines and levels, and whose coefficients have a prior."""

import math
from collections.abc import Sequence
from dataclasses import replace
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
    means: list[float]  # of each of its splines, over the rows

    def __post_init__(self) -> None:
        if len(self.knots) < 2 or not (np.isfinite(self.knots).all() and (np.diff(self.knots) > 0).all()):
            raise ValueError(f"the knots of {self.column!r} do not rise")
        if not (np.isfinite(self.means).all() and sum(self.means) > 0):
            raise ValueError(f"the splines of {self.column!r} have no means")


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
        if any(len(axis.means) != len(axis.knots) + self.degree - 1 for axis in self.axes):
            raise ValueError(f"the parts of {self.call} disagree")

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
        """A surface fills a gap with the number's mean, or it would lose what its other side says."""
        fills = (float(np.dot(axis.knots, axis.means)) if self.degree == 1 else np.nan for axis in self.axes)
        bases = (splines.basis(axis.column, axis.knots, self.degree) for axis in self.axes)
        return [replace(basis, fill=fill) for basis, fill in zip(bases, fills, strict=True)]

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

    def prior(self, terms: Sequence[Term]) -> tuple[np.ndarray, np.ndarray]:
        """Return the precision of its coefficients, up to a factor, and the combinations that are held at zero.

        It leaves to the model's other `terms` whatever varies along one side alone, if one of them can take that. Or
        one prior would take both main effects for the price of one, and pass them off as an interaction.
        """
        along = [*(np.eye(group.width) for group in self.groups), *(splines.axis_precision(a.knots) for a in self.axes)]
        if len(along) == 1 or not self.axes:  # the cells of two categories are a component of the variance
            return reduce(np.kron, along), np.empty((0, self.width))
        mains = {own.columns for own in terms if isinstance(own, Factor)}
        mains |= {(own.axes[0].column,) for own in terms if isinstance(own, Spline)}
        sides = [*(group.columns for group in self.groups), *((axis.column,) for axis in self.axes)]
        means = [*(_even(group.width) for group in self.groups), *(np.array(axis.means) for axis in self.axes)]
        held = [own if other in mains else None for own, other in zip(means, sides[::-1], strict=True)]
        if all(own is None for own in held):  # it still leaves its height to the intercept
            shares = np.kron(*(np.ones(1) if own is None else own for own in means))
            return _centred(np.kron(*along), shares), shares[None]
        return np.kron(*map(_centred, along, held)), _held_means(self.sizes, *held)

    def write(self, numbers: Numbers, positions: Sequence[np.ndarray], columns: np.ndarray, values: np.ndarray) -> None:
        # A level that the fit never saw has no effect.
        parts = [(np.maximum(own, 0), 1.0 * (own >= 0)[None]) for own in positions]
        parts += [curve.values(numbers) for curve in self.curves]
        if len(parts) == 1:
            parts.append((np.zeros(len(values), np.int32), np.ones((1, len(values)))))
        first_a, a, first_b, b = map(frozen, (*parts[0], *parts[1]))
        _multiply(first_a, a, first_b, b, self.width // self.sizes[0], columns, values)


class Spline(Smooth):
    """A quadratic spline in one number, or one for each level of a category. Each has a mean of zero over the rows."""

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.axes) != 1:
            raise ValueError(f"the parts of {self.call} disagree")

    @property
    def degree(self) -> int:
        return 2

    def prior(self, terms: Sequence[Term]) -> tuple[np.ndarray, np.ndarray]:
        """Beside a curve for all rows, the levels' curves are their departures from it."""
        count, (axis,) = self.width // self.sizes[-1], self.axes
        departs = any(isinstance(own, Spline) and own.columns == (axis.column,) for own in terms)
        shares = _even(count) if departs else None
        precision = np.kron(_centred(np.eye(count), shares), splines.curve_precision(axis.knots, count))
        return precision, _held_means([count, self.sizes[-1]], shares, np.array(axis.means))


def _even(levels: int) -> np.ndarray | None:
    """Weigh the levels alike. One alone could not average zero and still vary."""
    return np.full(levels, 1 / levels) if levels > 1 else None


def _centred(precision: np.ndarray, shares: np.ndarray | None) -> np.ndarray:
    """Make a prior say nothing of a common level, if their mean by these shares is held."""
    centring = np.eye(len(precision)) - (0 if shares is None else shares)
    return np.asarray(centring.T @ precision @ centring)


def _held_means(sizes: list[int], down: np.ndarray | None, across: np.ndarray | None) -> np.ndarray:
    """List the weighted means of a table of coefficients, down each column and across each row, with none implied."""
    rows = np.empty((0, math.prod(sizes))) if across is None else np.kron(np.eye(sizes[0]), across)
    if down is None:
        return rows
    columns = np.kron(down, np.eye(sizes[1]))
    return np.vstack([rows, columns if across is None else np.delete(columns, across.argmax(), axis=0)])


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
