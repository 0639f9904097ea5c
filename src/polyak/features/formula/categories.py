"""The functions of a formula that make a category: `C`, `bins`, and the parts of a date."""

import ast
from bisect import bisect_right
from collections.abc import Mapping
from itertools import pairwise
from math import isfinite, isnan
from operator import itemgetter
from typing import Any

import numpy as np
import polars as pl
from msgspec import structs

from polyak.errors import InputError
from polyak.features.columns import EXACT_INTEGERS, Cells, Column, Schema, Values, key_of, keys_of, refuse_infinite
from polyak.features.dates import MICROSECONDS_A_DAY, MONTHS
from polyak.features.formula.expressions import Expression
from polyak.features.formula.variables import Derived, Deriver, TermFunction, Variable, WrongKind
from polyak.io.batch import Batch

_PARTS = {  # the number of the first level, and all of them in order
    "hour": (0, [str(hour) for hour in range(24)]),
    "weekday": (1, ["Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun"]),
    "month": (1, MONTHS),
    "year": (0, []),
}
_TOO_LONG = "which as a number has lost the digits that tell levels apart: give the category a column of its own"


class AsCategory(Derived):
    """`C(x, ref="b")` has a level for each value."""

    def __init__(self, x: Variable, ref: str | bool | int | float | None = None) -> None:
        self.levels, self.reference = x.levels, x.reference if ref is None else str(ref)

    def derive(self, series: Values, schema: Schema, batch: Batch) -> tuple[Column, pl.Series]:
        column, values = schema[self.arguments[0].name], series[self.arguments[0].name]
        if column.kind == "category":
            return structs.replace(column, name=self.name), values
        if column.kind == "date":
            return _listed(self), _written_dates(values.to_numpy())
        keys = keys_of(values)
        if column.kind == "boolean":
            return _listed(self), keys.cast(pl.Boolean)
        batch.refuse(np.abs(values.to_numpy()) >= EXACT_INTEGERS, values, _TOO_LONG)
        return _listed(self), keys

    def deriver(self, schema: Schema) -> tuple[Column, Deriver]:
        if (column := schema[name := self.arguments[0].name]).kind == "category":
            return structs.replace(column, name=self.name), itemgetter(name)

        def key(x: float) -> str | None:
            if column.kind == "date":
                return _written_dates(np.array([x])).item()
            if abs(x) >= EXACT_INTEGERS:
                raise InputError(f"column {name!r} has {x}, {_TOO_LONG}")
            return key_of(bool(x) if column.kind == "boolean" else x, name)

        return _listed(self), lambda cells: None if isnan(x := cells[name]) else key(x)


def as_category(variable: Variable) -> AsCategory:
    """Read a variable as C() of it, while the formula goes on writing it as it was."""
    category = AsCategory(variable)
    category.label, category.name = variable.label, f"C({variable.label})"
    category.arguments = (variable,)
    return category


class Groups(TermFunction):
    """A category, or a cross of some, whose levels are all fitted in one special way."""

    form: str  # how a formula writes it
    flag: str  # the field of `Factor` that says how

    def __init__(self, *groups: Variable) -> None:
        self.arguments = groups
        self.label = self.name = self.form.format(":".join(group.label for group in groups))
        if len(groups) == 1:
            self.replaces = (groups[0].arguments[0] if isinstance(groups[0], AsCategory) else groups[0]).label

    def terms(self, mains: Mapping[str, Any], tally: None, notes: list[str]) -> list[Any]:
        """Return the categories, which are then crossed like any others."""
        if numbers := [group.label for group in self.arguments if not mains[group.name].factor]:
            written = self.form.format(f"C({numbers[0]})")
            raise InputError(f"{self.label} needs a category, and {numbers[0]} is a number: write {written}")
        return [mains[group.name] for group in self.arguments]


class AbsorbedGroups(Groups):
    """`| g` gives each level an effect with no penalty, and `| g:h` each cell that occurs."""

    form, flag = "| {}", "absorbed"


class Bins(Derived):
    """`bins(x, [18, 30, 65])` has a band below the first edge, and one that starts at each."""

    def __init__(self, x: Variable, edges: list[float]) -> None:
        if not edges or not all(map(isfinite, edges)) or any(a >= b for a, b in pairwise(edges)):
            raise InputError("the edges must be finite numbers in rising order")
        self.edges, ends = edges, [repr(edge).removesuffix(".0") for edge in edges]
        self.levels = [f"(-inf, {ends[0]})", *(f"[{a}, {b})" for a, b in pairwise([*ends, "inf"]))]

    def derive(self, series: Values, schema: Schema, batch: Batch) -> tuple[Column, pl.Series]:
        refuse_infinite(values := series[self._number(schema)], batch)
        numbers = values.to_numpy()
        return _numbered(self, np.where(np.isnan(numbers), np.nan, np.searchsorted(self.edges, numbers, "right")))

    def deriver(self, schema: Schema) -> tuple[Column, Deriver]:
        name = self._number(schema)

        def level(cells: Cells) -> str | None:
            return None if isnan(x := cells[name]) else self.levels[bisect_right(self.edges, x)]

        return _listed(self), level

    def _number(self, schema: Schema) -> str:
        if schema[name := self.arguments[0].name].kind == "category":
            raise WrongKind(f"{self.label} needs numbers, but {name!r} is a category: see `numeric`")
        return name


class DatePart(Expression):
    """`weekday(t)` and the like are categories when they stand alone, and numbers in arithmetic."""

    def __init__(self, tree: ast.expr, part: str) -> None:
        super().__init__(tree)
        self.first, self.levels = _PARTS[part]

    def derive(self, series: Values, schema: Schema, batch: Batch) -> tuple[Column, pl.Series]:
        numbers = super().derive(series, schema, batch)[1]
        if not self.levels:
            return _listed(self), keys_of(numbers)
        return _numbered(self, numbers.to_numpy() - self.first)

    def deriver(self, schema: Schema) -> tuple[Column, Deriver]:
        number = super().deriver(schema)[1]
        return _listed(self), lambda cells: None if isnan(x := number(cells)) else self.level(int(x))

    def level(self, number: int) -> str:
        return self.levels[number - self.first] if self.levels else str(number)


def _written_dates(days: np.ndarray) -> pl.Series:
    """Write days since 1970 in ISO's notation, with no more of the time than each has."""
    distinct, places = np.unique(days, return_inverse=True)
    fractions, whole = np.modf(distinct)  # apart, as their sum in microseconds could be off by one
    times = whole.astype("M8[D]") + np.rint(fractions * MICROSECONDS_A_DAY).astype("m8[us]")
    return pl.Series(np.datetime_as_string(times, "auto")).replace("NaT", None).gather(places)


def _listed(variable: Variable) -> Column:
    """Its levels are ours, so none of them is a word for a gap."""
    return Column(variable.name, "category", typed=True)


def _numbered(variable: Variable, places: np.ndarray) -> tuple[Column, pl.Series]:
    """Give each row the level at its place, or a gap for NaN."""
    levels = pl.Series(variable.levels, dtype=pl.Enum(variable.levels))
    return _listed(variable), levels.gather(pl.Series(places).cast(pl.UInt32, strict=False))
