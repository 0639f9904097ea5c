"""The terms of a model, each of which turns columns of a table into features.

A term is a product of `slopes`, `factors` and `curves`. A slope gives each row a value, a factor gives it a level, and
a curve gives it a few neighbouring splines. The term has a column for each combination of levels and splines. So a new
term only lists its shapes. Fitting, prediction of many rows or one, SQL, growing and saving are the same for all.
"""

from collections.abc import Mapping, Sequence
from functools import cached_property, reduce
from itertools import repeat

import numpy as np
import polars as pl
from msgspec import Struct

from polyak.features.columns import Cells, Schema
from polyak.features.formula.variables import quoted
from polyak.features.levels import GAP, JOINT, factorise, in_order
from polyak.features.shapes import GapMark, Numbers, Pieces, Slope

UNSEEN = -1

Keys = Mapping[str, pl.Series]  # the categories of some rows, as they were written
Labels = Mapping[str, str]  # how a formula writes each column that is not written by its name


class Term(Struct, tag=str.lower, dict=True, omit_defaults=True, forbid_unknown_fields=True):
    """A term's fields are plain data, and are what a model file holds of it."""

    @property
    def columns(self) -> tuple[str, ...]:
        """These are the columns that it reads, whether the table holds them or a formula derives them."""
        raise NotImplementedError

    @property
    def factor(self) -> "Factor | None":
        """If it has a column for each of some levels, this finds the level of a row."""
        return None

    @property
    def factors(self) -> tuple["Factor", ...]:
        """These find the levels that it needs of each row."""
        return () if self.factor is None else (self.factor,)

    @property
    def slopes(self) -> Sequence[Slope | GapMark]:
        """Their product is its value."""
        return ()

    @property
    def curves(self) -> Sequence[Pieces]:
        return ()

    @property
    def slots(self) -> int:
        """This many of its columns are stored in each row."""
        return 1

    @property
    def width(self) -> int:
        return 1 if self.factor is None else len(self.factor.levels)

    def names(self) -> list[str]:
        return [":".join(self.columns)]

    def level_names(self) -> Sequence[str | None]:
        """Give the level of each column, if it has one."""
        if self.factor is None:
            return [None] * self.width
        return [":".join(part or "(missing)" for part in level.split(JOINT)) for level in self.factor.levels]

    def label(self, written: Labels) -> str:
        """Write it as a term of a formula."""
        return ":".join(written.get(name) or quoted(name) for name in self.columns)

    @property
    def multipliers(self) -> list[str]:
        """These name the numbers whose product is its value."""
        return [] if self.factor else self.names()

    def values(self, numbers: Numbers) -> np.ndarray | float:
        return reduce(np.multiply, [slope.values(numbers) for slope in self.slopes]) if self.slopes else 1.0

    def write(self, numbers: Numbers, positions: Sequence[np.ndarray], columns: np.ndarray, values: np.ndarray) -> None:
        """Write its slots of some rows. `columns` arrive holding its first, and `positions` are those in `factors`."""
        columns[:, 0] = np.where(positions[0] == UNSEEN, UNSEEN, columns[:, 0] + positions[0])
        values[:, 0] = self.values(numbers)


class OfColumn(Term):
    column: str

    @property
    def columns(self) -> tuple[str, ...]:
        return (self.column,)


class Number(OfColumn):
    """A column of numbers, booleans or dates."""

    fill: float  # stands in for a gap
    extent: tuple[float, float] | None = None  # the least and the greatest value in the fit

    @property
    def slopes(self) -> Sequence[Slope]:
        return [Slope(self.column, self.fill)]


class PolyColumn(Term):
    """One column of `poly`, given by the three-term recurrence of orthogonal polynomials."""

    call: str  # as the formula has it
    of: Number
    centres: list[float]  # one for each degree
    norms: list[float]  # and one more
    raw: bool = False  # if so, the recurrence lacks its last term, and gives plain powers

    def __post_init__(self) -> None:
        if not self.centres or len(self.norms) != len(self.centres) + 1 or min(self.norms) <= 0:
            raise ValueError(f"the recurrence of {self.call} is impossible")

    @property
    def columns(self) -> tuple[str, ...]:
        return self.of.columns

    def names(self) -> list[str]:
        return [f"{self.call}[{len(self.centres)}]"]

    def label(self, written: Labels) -> str:
        return self.call

    @cached_property
    def slopes(self) -> Sequence[Slope]:
        """A polynomial is a product over its roots, which are the eigenvalues of its recurrence."""
        middle, units = self.centres[0], [self.norms[0] * self.norms[1], *self.norms[2:]]
        recurrence = np.diag(np.subtract(self.centres, middle)) + (not self.raw) * np.diag(self.norms[1:-1], -1)
        roots = (middle + np.linalg.eigvalsh(recurrence)).tolist()
        return [Slope(self.of.column, self.of.fill, root, unit) for root, unit in zip(roots, units, strict=True)]


class GapFlag(OfColumn):
    """This is 1 where a number is missing."""

    def names(self) -> list[str]:
        return [f"{self.column}=(missing)"]

    def label(self, written: Labels) -> str:
        return self.names()[0]

    @cached_property
    def slopes(self) -> Sequence[GapMark]:
        return [GapMark(self.column)]


class Factor(Term, kw_only=True):
    """A term with a column for each level. The first level is the reference of an unpenalised fit.

    Its keys are each row's raw text, and only the distinct ones are spelt as levels.
    """

    levels: list[str] = []
    shrunk: bool = False  # whether its levels have a prior, as in re(g)
    absorbed: bool = False  # whether they are fixed effects, as in `| g`

    @property
    def factor(self) -> "Factor":
        return self

    def names(self) -> list[str]:
        return [f"{':'.join(self.columns)}={level or '(missing)'}" for level in self.levels]

    def label(self, written: Labels) -> str:
        """Within re() and after |, any column is a category with no need of C()."""
        if not (self.shrunk or self.absorbed):
            return super().label(written)
        needed = {name: own for name in self.columns if (own := written.get(name, "")) != f"C({quoted(name)})"}
        return f"re({super().label(needed)})" if self.shrunk else super().label(needed)

    @property
    def parts(self) -> "list[Factor]":
        """These are the categories that it crosses, each with its own levels."""
        return [self]

    def keys(self, table: Keys) -> pl.Series:
        raise NotImplementedError

    def spell(self, keys: pl.Series, schema: Schema) -> pl.Series:
        raise NotImplementedError

    def level(self, cells: Cells, schema: Schema) -> str:
        """Spell the level of one row, as `spell` does for many."""
        raise NotImplementedError

    def sort(self, levels: pl.Series) -> list[str]:
        """Put distinct levels in the order of their columns."""
        return in_order(levels.filter(levels != GAP)).to_list() + [GAP] * (GAP in levels)

    def positions(self, levels: list[str]) -> np.ndarray:
        """Say where each of these stands among the levels, with `UNSEEN` for one that is not there."""
        return np.fromiter(map(self.places.get, levels, repeat(UNSEEN)), np.int32, len(levels))

    def locate(self, keys: pl.Series, schema: Schema) -> np.ndarray:
        """Find the position of the level that each of these distinct keys spells."""
        return self.positions(self.spell(keys, schema).to_list())

    def locate_rows(self, table: Keys, schema: Schema) -> np.ndarray:
        """Find the position of each row's level."""
        codes, keys = factorise(self.keys(table))
        return self.locate(keys, schema).take(codes)

    def grow(self, level: str, schema: Schema) -> str:
        """Add a level at the end, unless it is there by now. Returns the spelling under which it is."""
        if level not in self.places:
            self.places[level] = len(self.levels)
            self.levels.append(level)
        return level

    @cached_property
    def places(self) -> dict[str, int]:
        return dict(zip(self.levels, range(len(self.levels)), strict=True))
