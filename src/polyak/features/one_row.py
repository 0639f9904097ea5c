"""One row, given as a mapping, in the columns of a model. It is plain Python, so it needs no frame and no thread."""

import math
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np
from msgspec import structs

from polyak.errors import InputError
from polyak.features.columns import CONVENTIONS, Cells, Column, Schema, key_of
from polyak.features.encoding import TableEncoding
from polyak.features.factors import OneHot
from polyak.features.formula.variables import derivers
from polyak.features.levels import GAP, tidy
from polyak.features.terms import Factor, GapFlag, Number, Term
from polyak.features.text.term import Words
from polyak.features.units import units_of
from polyak.io.reading import folded

Row = Mapping[str, Any]
_LARGEST = sys.float_info.max  # Python's whole numbers go further
MOST_SPELLINGS = 10_000  # of one category's levels that are remembered, so that no stream of them fills the memory


class RowEncoder:
    """It reads the factors' levels and `columns` afresh for each row, so both may grow."""

    def __init__(
        self,
        encoding: TableEncoding,
        columns: Sequence[Sequence[int]] | None = None,
        unseen: Callable[[int, Factor, str], None] = lambda *_: None,
        unusual: Callable[[str, float], None] = lambda *_: None,
    ) -> None:
        """`columns` lists each term's columns, if they are not the encoding's own. A negative one is left out.

        `unseen` is told of a level that has no column, with the place of its term and its factor, and may add it.
        `unusual` is told of a number that is missing or far outside the fit's range.
        """
        columns = columns or list(map(range, encoding.starts, encoding.starts[1:]))
        self.schema = {name: _as_given(column) for name, column in encoding.schema.items()}
        self._unseen, self._unusual, self._inputs = unseen, unusual, encoding.schema
        self.signed: set[str] = set()  # the columns with no unit in which it has met a currency or percent sign
        self._derived = derivers(encoding.variables.values(), self.schema)
        ranges = dict(
            zip((term.column for term in encoding.numbers), np.nan_to_num(encoding.usual_ranges).tolist(), strict=True)
        )
        ranges |= encoding.binned_ranges
        self._ranges = {name: ranges.get(name, (-_LARGEST, _LARGEST)) for name in self.schema}
        self._categories = [column.name for column in encoding.columns if column.kind == "category"]
        # A number strictly within these bounds needs no more reading. No date or word for a gap is ever so simple.
        self.plain_ranges: dict[str, tuple[float, float]] = {
            column.name: (0, 0) if column.kind == "date" or column.na_values else self._ranges[column.name]
            for column in encoding.columns
            if column.kind != "category"
        }
        self._numbers = [(name, lower, upper) for name, (lower, upper) in self.plain_ranges.items()]
        # Most terms are plain numbers and categories, which are spared the work of a product.
        terms = list(zip(range(len(columns)), encoding.terms, columns, strict=True))
        self._slopes = [(term.column, term.fill) for _, term, _ in terms if isinstance(term, Number)]
        self._slope_columns = [own[0] for _, _, own in terms[: len(self._slopes)]]
        self._lookups = [
            (k, t, t.column, t.places, dict[Any, int](), own) for k, t, own in terms if isinstance(t, OneHot)
        ]
        self._flags = [(term.column, own) for _, term, own in terms if isinstance(term, GapFlag)]
        self._products = [entry for entry in terms if not isinstance(entry[1], Number | OneHot | GapFlag)]

    def extend(self, other: "RowEncoder") -> None:
        """Take on the terms of another, which are only numbers and their flags, and so come before every factor."""
        self.schema |= other.schema
        self._inputs = {**self._inputs, **other._inputs}
        self._ranges |= other._ranges
        self.plain_ranges |= other.plain_ranges
        self._numbers += other._numbers
        self._slopes += other._slopes
        self._slope_columns += other._slope_columns
        self._flags += other._flags
        count = len(other._slopes) + len(other._flags)
        self._lookups = [(entry[0] + count, *entry[1:]) for entry in self._lookups]
        self._products = [(k + count, term, own) for k, term, own in self._products]

    def telling(self, unseen: Callable[[int, Factor, str], None]) -> "RowEncoder":
        """Return a twin that tells another of its unseen levels, which is quicker than making one afresh."""
        twin = copy(self)
        twin._unseen = unseen
        return twin

    def read(self, row: Row) -> Cells:
        """Read the columns that the terms need, as a table's are read. A key that is absent is a gap."""
        cells, get, has_only_inputs = dict[str, Any](), row.get, False
        for name, lower, upper in self._numbers:
            x: Any = get(name)
            if (type(x) is float or type(x) is int) and lower < x < upper:
                cells[name] = x + 0.0
            elif x is None and (has_only_inputs := has_only_inputs or self._inputs.keys() >= row.keys()):
                cells[name] = self._checked(name, math.nan)  # as no other key can answer for it
            else:
                cells[name] = self._checked(name, self.number(row, self.schema[name]))
        for name in self._categories:
            if type(x := get(name)) is not str:
                x = str(x) if type(x) is int else key_of(find(row, name, self._inputs), name)
            cells[name] = x
        for name, derive in self._derived.items():
            cells[name] = x = derive(cells)
            if type(x) is float:
                self._checked(name, x)
        return cells

    def number(self, row: Row, column: Column) -> float:
        """Read a number. If neither the fit nor its own spelling shows how it is written, the row's others may."""
        value = find(row, column.name, self._inputs)
        if isinstance(value, str) and not column.unit and units_of(value):
            self.signed.add(column.name)
        if not column.is_settled and len(column.conventions(value)) > 1:
            others = (other for other in self._inputs.values() if other.kind == column.kind and other.decimal is None)
            possible = (other.conventions(find(row, other.name, self._inputs)) for other in others)
            if len(shown := {own[0] for own in possible if len(own) == 1}) == 1:
                column = structs.replace(column, **{CONVENTIONS[column.kind]: shown.pop()})
        return column.number(value)

    def entries(self, cells: Cells) -> tuple[list[int], list[float]]:
        """Return columns and their values, led by the plain numbers. Other terms leave out what has no effect."""
        columns = self._slope_columns.copy()
        values = [x if (x := cells[name]) == x else fill for name, fill in self._slopes]
        for k, factor, name, places, spelt, own in self._lookups:
            key = cells[name]
            place = places.get(key) if key else None  # empty text is not spelt as the level of a gap is
            if place is None and (place := spelt.get(key)) is None:
                if (place := self.place(k, factor, cells)) is None:
                    continue
                if len(spelt) < MOST_SPELLINGS and factor.levels[place] in (GAP, tidy(key or GAP)):
                    spelt[key] = place  # which no later level can change
            if (column := own[place]) >= 0:
                columns.append(column)
                values.append(1.0)
        for name, own in self._flags:
            if cells[name] != cells[name] and own[0] >= 0:
                columns.append(own[0])
                values.append(1.0)
        for k, term, own in self._products:
            for place, value in self._product(k, term, cells):
                if (column := own[place]) >= 0:
                    columns.append(column)
                    values.append(value)
        return columns, values

    def place(self, k: int, factor: Factor, cells: Cells) -> int | None:
        """Find a row's level among those of a factor of term k."""
        if (level := factor.level(cells, self.schema)) not in factor.places:
            self._unseen(k, factor, level)
        return factor.places.get(level)

    def _product(self, k: int, term: Term, cells: Cells) -> list[tuple[int, float]]:
        if isinstance(term, Words):
            return term.entries(cells[term.column], self.schema[term.column])
        place, value = 0, 1.0
        for slope in term.slopes:
            value *= slope.value(cells)
        for factor in term.factors:
            if (own := self.place(k, factor, cells)) is None:
                return []
            place = place * len(factor.levels) + own
        found = [(place, value)] if value else []
        for curve in term.curves:
            width, along = curve.width, curve.entries(cells)
            found = [(place * width + j, value * share) for place, value in found for j, share in along]
        return found

    def _checked(self, name: str, number: float) -> float:
        lower, upper = self._ranges[name]
        if not lower < number < upper:
            self._unusual(name, number)
        return number


def find(row: Row, name: str, names: Container[str]) -> Any:
    """One of `names` that is absent is answered by the one other key that matches it but for case and outer spaces."""
    if name in row:
        return row[name]
    wanted = folded(name)
    alike = [key for key in row if key not in names and folded(key) == wanted]
    return row[alike[0]] if len(alike) == 1 else None


def row_offset(row: Any, schema: Schema, offset: Any, exposure: Any) -> float:
    """Add the offset to the logarithm of the exposure. Each is a number, the name of a column, or None."""
    total = 0.0
    for role, given in (("offset", offset), ("exposure", exposure)):
        if given is None:
            continue
        name, value = (given, find(check_row(row), given, schema)) if isinstance(given, str) else (role, given)
        if math.isnan(number := (schema.get(name) or Column(name, "number")).number(value)):
            raise InputError(f"{name!r} has no value, but every row needs a finite number as {role}")
        if role == "exposure" and number < 0:
            raise InputError(f"{name!r} has {value!r:.60}, but exposure must not be negative")
        total += number if role == "offset" else math.log(number) if number else -math.inf
    return total


def check_row(row: Any) -> Row:
    """Take a mapping, or anything else with `keys`, such as a pandas Series or a database's row."""
    if isinstance(row, Mapping):
        return row
    if not hasattr(row, "keys"):
        raise InputError(f"a row must be a dict from the names of columns to values, not a {type(row).__name__}")
    return dict(row)


def _as_given(column: Column) -> Column:
    """No single value has a categorical type."""
    return structs.replace(column, declared=False) if column.declared else column
