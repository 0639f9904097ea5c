"""Settling how each column of a table is read, while reading it.

Rows are read as they come, by the clues so far. The schema that counts follows from the clues of all the rows, so
their order cannot matter. If some were read in another way, `settle` asks for the table to be read again.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable
from copy import deepcopy
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from msgspec import structs

from polyak.errors import InputError
from polyak.features.clues import MARKS, ORDERS, SAMPLE, Clues, Sign, count_kinds
from polyak.features.columns import (
    EXACT_INTEGERS,
    GAPS_BUT_NA,
    TEXT_TYPES,
    Column,
    Kind,
    Schema,
    Values,
    has_gap_word,
    has_words,
    is_text,
    keys_of,
    typed_kind,
)
from polyak.features.dataset import ReadAgain, Roles
from polyak.features.dates import hundred_years
from polyak.features.levels import GAP, as_text
from polyak.features.roles import ATTACHED, numeric_roles
from polyak.features.units import SIGNS, note_units, refuse_mixed
from polyak.io.batch import Batch, listing

is_named_id = re.compile(r"(?i:(^|[\W_])id($|[\W_]))|[a-z]I[dD]$|^ID[a-z]").search  # user_id, PassengerId, IDpol
_is_digits = re.compile(r"(%\w){2,}").fullmatch  # a date format with nothing between its fields
_is_decimal = re.compile(r"%\w\.%\w").fullmatch  # one whose dates a reader takes for numbers, such as 01.2024
_is_named_postcode = re.compile(r"(?i:(^|[\W_])(zip|zip.?code|post(al)?.?code)$)").search
# These tell how rows were read, and not what they hold.
_OF_ONE_READING = (Sign.PARSED, Sign.UNREAD, Sign.NA_AS_GAP, Sign.DOT_AS_GAP)


class SchemaReader:
    """Reads columns as `known` says, and works out the rest."""

    def __init__(self, roles: Roles, known: Schema | None = None, learns: bool = False) -> None:
        """It `learns` if the rows add to what `known` came from, and are not merely predicted or scored."""
        self.roles, self.known, self.learns = roles, dict(known or {}), learns or not known
        self.numeric = {*roles.numeric, *numeric_roles(roles)}
        self.na_values = None if roles.na_values is None else tuple(roles.na_values)
        self.clues: defaultdict[str, Clues] = defaultdict(Clues)
        for name, clues in (roles.hindsight or {}).items():
            signs = {sign: place for sign, place in clues.signs.items() if sign not in _OF_ONE_READING}
            self.clues[name] = Clues(
                clues.kind, True, signs, years=set(clues.years), by_separator=deepcopy(clues.by_separator)
            )

    def observe(self, batch: Batch, names: Collection[str]) -> Batch:
        """Gather the clues in these columns. In the batch returned, those whose spelling matters are text."""
        if _is_decimal(self.roles.date_format or ""):
            spelt = batch.as_written({name for name in names if _is_parsed(batch.columns[name], batch)})
            batch = replace(batch, frame=batch.frame.with_columns(spelt))
        columns = [batch.columns[name] for name in names]
        for values in columns:
            self._observe(values, batch)
        if not (parsed := [values for values in columns if _is_parsed(values, batch)]):
            return batch
        for values in parsed if Sign.DOUBTFUL_COMMA in self._shown() else ():
            if values.head(SAMPLE).abs().is_between(0, 1, "none").any():  # no grouping of thousands starts with "0."
                for signs in self.clues[values.name].signs, self.clues[values.name].signs_like(batch):
                    signs.setdefault(Sign.POINT, "numbers with a decimal point")
        shown = self._shown(), self._shown(batch.separator)
        if doubtful := [values.name for values in parsed if self._needs_spelling(values, batch, shown)]:
            batch = replace(batch, frame=batch.frame.with_columns(batch.as_written(set(doubtful))))
        for name in doubtful:
            self._observe(batch.frame[name], batch)
        return batch

    def schema(self) -> dict[str, Column]:
        """Say how to read each column that has had a value, going by the clues so far."""
        shown = self._shown()
        return self.known | {name: self._column(name, shown) for name, clues in self.clues.items() if clues.kind}

    def read(self, batch: Batch, names: Iterable[str], schema: Schema) -> Values:
        """A column that has had no value yet is left out."""
        series = {}
        for name in filter(schema.__contains__, names):
            column, values = schema[name], batch.columns[name]
            series[name], unread = (
                (keys_of(values), None) if column.kind == "category" else column.numbers(values, batch)
            )
            if clues := self.clues.get(name):
                clues.readings.add(column)
                if column.kind == "category" and series[name].count() and not _is_declared(values, batch):
                    clues.note(Sign.UNDECLARED)
            if clues and column.kind != "category":
                clues.rows[column.kind] += series[name].count()
                if _is_parsed(values, batch):
                    clues.note(Sign.PARSED)
                if column.kind == "number":
                    note_units(clues.units, values, series[name], batch, is_text(values))
                    if is_text(values):
                        clues.count_dashes(values, series[name], column)
                if unread is not None:
                    clues.count_unread(as_text(values), unread.arg_true(), batch, self.roles)
        return series

    def count_levels(self, name: str, keys: Callable[[], pl.Series], counts: np.ndarray) -> None:
        """Take the clues of a column that was read as a category from its distinct values, which is quicker."""
        clues = self.clues[name]
        if clues.has(Sign.NA):
            clues.look_for_places(keys().filter(counts > 0))
        if clues.has(Sign.TEXT) and not clues.has(Sign.WORD, Sign.TYPED) and has_words(keys().filter(counts > 0)):
            clues.note(Sign.WORD)
        if not (clues.has(Sign.DECLARED) or name in self.roles.categorical):
            clues.rows += count_kinds(keys(), self.roles, counts)
            if 2 * clues.rows["number"] > clues.rows.total():
                clues.look("number", keys().filter(counts > 0), Batch(pl.DataFrame()), None)

    def look_for_gap_words(self, unlisted: Values) -> None:
        """A model's list of levels vouches for "NA" in a text file. For these columns, the schema will have to."""
        for name, values in unlisted.items():
            clues = self.clues.get(name)
            if clues and clues.kind == "category" and clues.has(Sign.TYPED) and has_gap_word(values):
                clues.note(Sign.LIKE_GAP)

    def merge(self, other: "SchemaReader") -> None:
        for name, clues in other.clues.items():
            self.clues[name].merge(clues)

    def settle(self) -> dict[str, Column]:
        """Return the schema, unless some rows were read otherwise, were ambiguous or could not be read."""
        for name, clues in self.clues.items():
            # Only when they are read as levels do numbers among `true` and `false` show that they are all 1 and 0.
            are_truths = set(clues.rows) == {"boolean"} and not (name in self.known or self._stated_kind(name))
            if clues.rows.total() and (are_truths or not clues.is_final):
                clues.kind = clues.verdict(clues.rows)
        schema, shown = self.schema(), self._shown()
        seen = [(schema[name], clues) for name, clues in self.clues.items() if clues.kind]
        for column, clues in seen:
            if remedy := clues.misreading(column):
                raise self.read_again(column.name, remedy)
            is_open = column.kind == "number" and column.decimal is None and clues.has(Sign.DOUBTFUL_COMMA)
            if is_open and Sign.PARSED in shown and shown.isdisjoint(MARKS):  # their spelling may settle it
                raise self.read_again(column.name, "set `decimal`")
        for column, clues in seen:
            clues.refuse_doubts(column)
            if self.learns or not self.known.get(column.name, column).first_year:
                clues.refuse_leading_years(column)
            self._refuse_borrowed_mark(column, clues)
            refuse_mixed(column.name, column.unit, clues.units, self.learns)
        if self.roles.date_format and Sign.FORMATTED not in shown:
            raise InputError(f"no column has dates written as `date_format` says, {self.roles.date_format!r}")
        return schema | {column.name: column.for_all_sources() for column, clues in seen if clues.has(Sign.LIKE_GAP)}

    def notes(self, schema: Schema) -> list[str]:
        statements = defaultdict(list)
        for name, column in schema.items():
            for statement in self.clues[name].statements(column):
                statements[statement].append(name)
        return [f"{statement}: {listing(names)}." for statement, names in statements.items()]

    def read_again(self, name: str, remedy: str) -> ReadAgain:
        problem = f"later rows show that column {name!r} was misread, and these rows cannot be read twice"
        return ReadAgain(f"{problem}: {remedy}", dict(self.clues))

    def _observe(self, values: pl.Series, batch: Batch) -> None:
        known, dtype = self.known.get(values.name), batch.dtype(values.name)
        is_written = isinstance(dtype, TEXT_TYPES)
        if known and known.kind != "category" and not (is_written or known.unit or _is_parsed(values, batch)):
            return  # typed numbers leave nothing to work out
        clues = self.clues[values.name]
        if clues.kind is None and (kind := known.kind if known else self._stated_kind(values.name)):
            clues.kind, clues.is_final = kind, True
        if not clues.is_final and is_named_code(values.name) and values.name != self.roles.target:
            clues.note(Sign.CODE)
        if dtype in (pl.Time, pl.Duration):
            clues.note(Sign.CLOCK)
        if is_written:
            self._observe_text(values, clues, batch)
        elif not clues.is_final:
            self._observe_typed(values, clues, batch)

    def _observe_typed(self, values: pl.Series, clues: Clues, batch: Batch) -> None:
        may_be_code = (batch.untyped or clues.has(Sign.CODE)) and not clues.has(Sign.AMOUNT)
        if may_be_code and values.dtype.is_float() and _has_fractions(values):
            clues.note(Sign.AMOUNT)
        if clues.kind or _is_empty(values):
            return
        clues.note(Sign.SUM)
        rows = Counter({typed_kind(values): 1})
        if self.roles.date_format and _is_digits(self.roles.date_format) and keys_of(values).dtype.is_integer():
            rows = count_kinds(as_text(keys_of(values).drop_nulls()), self.roles) or rows  # such as 20240131
        clues.kind = clues.verdict(rows)
        if clues.kind == "date" and values.dtype.is_numeric():
            clues.note(Sign.FORMATTED)

    def _observe_text(self, values: pl.Series, clues: Clues, batch: Batch) -> None:
        known = self.known.get(values.name)
        if batch.untyped and not (known or clues.has(Sign.TEXT)):  # `count_levels` has the last word
            clues.note(*[Sign.WORD] * has_words(values.gather_every(max(1, len(values) // SAMPLE))))
        clues.note(Sign.TEXT, *[Sign.TYPED] * (not batch.untyped))
        if _is_declared(values, batch):
            dtype = batch.dtype(values.name)
            clues.note(Sign.DECLARED)
            clues.declare(tuple(dtype.categories.to_list()) if isinstance(dtype, pl.Enum) else ())
            clues.kind = clues.kind or "category"
        elif batch.untyped and clues.kind in (None, "category") and not (known or self.roles.na_values is not None):
            clues.look_for_places(values, values.name in batch.from_folders)
        rows = Counter[Kind]() if clues.kind else self._first_counts(values, batch)
        kind = rows.most_common(1)[0][0] if rows else clues.kind
        if kind in ("number", "date") and not (known and known.decimal):
            clues.look(kind, as_text(values), batch, self.roles.date_format)
        if rows:
            clues.kind = clues.verdict(rows)

    def _first_counts(self, values: pl.Series, batch: Batch) -> Counter[Kind]:
        """Count the kinds in a sample, which must not miss the values of a column that is nearly all gaps."""
        if rows := count_kinds(values, self.roles):
            return rows
        if self.clues[values.name].na_is_place:
            return Counter(["category"])
        distinct = as_text(values.unique(maintain_order=True)).head(SAMPLE)
        levels = Column(values.name, "category", na_values=self.na_values, typed=not batch.untyped).levels(distinct)
        return count_kinds(distinct, self.roles) or Counter(["category"] if (levels != GAP).any() else [])

    def _stated_kind(self, name: str) -> Kind | None:
        return "category" if name in self.roles.categorical else "number" if name in self.numeric else None

    def _needs_spelling(self, values: pl.Series, batch: Batch, shown: Iterable[set[Sign]]) -> bool:
        """Say whether parsing may have lost something: the last digits of a code, or that 150.000 has no fraction."""
        clues, known = self.clues[values.name], self.known.get(values.name)
        if clues.kind == "category":  # among known levels, 12e4 may be a code in hexadecimal
            return bool(known) or not (keys_of(values).dtype.is_integer() and (values.abs() < EXACT_INTEGERS).all())
        if clues.kind == "date":  # the month 01.2020 is not 1.202
            return not keys_of(values).dtype.is_integer()
        if mark := (known and known.decimal) or self.roles.decimal:
            return mark == ","
        may_be_comma = any(Sign.COMMA in s or (Sign.DOUBTFUL_COMMA in s and Sign.POINT not in s) for s in shown)
        return may_be_comma and Sign.POINT not in clues.signs_like(batch)

    def _shown(self, separator: str | None = None) -> set[Sign]:
        """Collect the signs of all the columns of numbers and dates, in any file or in those with this separator."""
        columns = (clues for clues in self.clues.values() if clues.kind != "category")
        return {sign for c in columns for sign in (c.signs if separator is None else c.by_separator.get(separator, ()))}

    def _refuse_borrowed_mark(self, column: Column, clues: Clues) -> None:
        """A value such as 14,290 may follow only files with its own file's separator."""
        known = self.known.get(column.name)
        if column.kind != "number" or self.roles.decimal or (known and known.decimal):
            return
        for separator, signs in clues.by_separator.items():
            doubtful = signs.get(Sign.DOUBTFUL_COMMA) or signs.get(Sign.DOUBTFUL_POINT)
            is_alone = all(other.by_separator.keys() <= {separator} for other in self.clues.values())
            if doubtful and not is_alone and _decimal_mark(signs, self._shown(separator)) != column.decimal:
                raise InputError(
                    f"column {column.name!r} has {doubtful}, where the mark may be for decimals or thousands, and "
                    "files with another separator cannot show which: write them alike, or set `decimal` if they agree"
                )

    def _column(self, name: str, shown: set[Sign]) -> Column:
        """What is known of a column stands. The options, its own signs and those of the others settle the rest."""
        clues, known, roles = self.clues[name], self.known.get(name), self.roles
        assert clues.kind
        na_values = GAPS_BUT_NA if clues.kind == "category" and clues.na_is_place else self.na_values
        clock = clues.kind == "number" and (name in roles.numeric or clues.has(Sign.CLOCK))
        column = known or Column(name, clues.kind, na_values=na_values, lenient=name in self.numeric, clock=clock)
        if clock and not known and clues.has(Sign.CLOCK):
            column = structs.replace(column, timed=True)
        if column.kind == "category":  # new data is taken at its word only as far as the data of the fit was
            typed = clues.has(Sign.TYPED) and (not known or known.typed)
            declared = clues.has(Sign.DECLARED) and (known.declared if known else roles.hash_bits is None)
            declared = declared and not clues.has(Sign.UNDECLARED)
            coded = known.coded if known else not clues.has(Sign.TYPED, Sign.WORD)
            return structs.replace(column, typed=typed, declared=declared, coded=coded)
        others = shown if clues.has(Sign.TEXT, Sign.PARSED) else set()  # typed values follow no convention
        if column.kind == "number" and not known and clues.has(Sign.TEXT) and (clues.has(Sign.AMOUNT) or clock):
            column = structs.replace(column, text=True)
        if column.kind == "number" and not column.unit and any(clues.units):
            column = structs.replace(column, unit=next(unit for unit in SIGNS if unit in clues.units))
        if column.kind == "number" and column.decimal is None:
            return structs.replace(column, decimal=roles.decimal or _decimal_mark(clues.signs, others))
        if column.kind != "date":
            return column
        day_first = _followed(ORDERS, clues.signs, others)
        if stated := re.search("%([dem]).*%[dem]", roles.date_format or ""):
            day_first = stated[1] != "m"
        return structs.replace(
            column,
            day_first=day_first if column.day_first is None else column.day_first,
            first_year=column.first_year or (hundred_years(clues.years) if clues.years else None),
            date_format=column.date_format or roles.date_format,
            text=column.text or (not known and (clues.has(Sign.LOOSE) or bool(clues.years and not roles.date_format))),
        )


def is_named_code(name: str) -> bool:
    """Say whether whole numbers under this name are codes, and not amounts."""
    return bool(is_named_id(name) or _is_named_postcode(name))


def _is_declared(values: pl.Series, batch: Batch) -> bool:
    return values.name not in batch.packed and isinstance(batch.dtype(values.name), pl.Categorical | pl.Enum)


def _is_parsed(values: pl.Series, batch: Batch) -> bool:
    """Say whether these numbers were text in a file, which its reader has already parsed."""
    return bool(batch.respell) and values.dtype == pl.Float64 and values.name not in (*ATTACHED, *batch.from_folders)


def _has_fractions(values: pl.Series) -> bool:
    """The first few values usually show one, if any does."""
    numbers = values.to_numpy()
    return any((np.floor(part) < part).any() for part in (numbers[:SAMPLE], numbers))


def _is_empty(values: pl.Series) -> bool:
    """Polars' least value is NaN only if all are."""
    return not values.count() or (values.dtype.is_float() and math.isnan(values.min()))  # type: ignore[arg-type]


def _decimal_mark(own: Collection[Sign], others: Collection[Sign]) -> Any:
    is_plain = Sign.DOUBTFUL_POINT in own and Sign.DOUBTFUL_COMMA not in own and Sign.COMMA not in own
    return _followed(MARKS, own, others) or ("." if is_plain else None)


def _followed(conventions: dict[Sign, Any], own: Collection[Sign], others: Collection[Sign]) -> Any:
    """A column follows the one convention that it shows, or if it shows none, the one that the others show."""
    shown = [sign for sign in conventions if sign in own] or [sign for sign in conventions if sign in others]
    return conventions[shown[0]] if len(shown) == 1 else None
