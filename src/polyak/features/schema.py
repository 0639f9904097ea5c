"""Settling how each column of a table is read, while reading it.

Rows are read as they come, by the clues so far. The schema that counts follows from the clues of all the rows, so
their order cannot matter. If some were read in another way, `settle` asks for the table to be read again.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np
import polars as pl
from msgspec import structs

from polyak.errors import InputError
from polyak.features.clues import MARKS, ORDERS, SAMPLE, Clues, count_kinds
from polyak.features.columns import Column, Kind, Schema, is_declared, is_text, keys_of, typed_kind
from polyak.features.dataset import ReadAgain, Roles
from polyak.features.dates import hundred_years
from polyak.features.levels import GAP, as_text
from polyak.features.numbers import NUMBER_SIGNS
from polyak.io.batch import Batch, listing

T = TypeVar("T")

is_named_id = re.compile(r"(?i:(^|[\W_])id($|[\W_]))|[a-z]I[dD]$|^ID[a-z]").search  # user_id, PassengerId, IDpol
_EXACT_INTEGERS = 2.0**53  # beyond this, a float has lost digits of the code that it was parsed from


class SchemaReader:
    """Reads columns as `known` says, and works out the rest."""

    def __init__(self, roles: Roles, known: Schema | None = None) -> None:
        self.roles, self.known = roles, dict(known or {})
        self.clues: defaultdict[str, Clues] = defaultdict(Clues)
        for name, clues in (roles.hindsight or {}).items():
            signs = {sign: place for sign, place in clues.signs.items() if sign not in ("parsed", "unread")}
            self.clues[name] = Clues(clues.kind, True, signs=signs, years=set(clues.years))

    def observe(self, batch: Batch, names: Collection[str]) -> Batch:
        """Gather the clues in these columns. In the batch returned, those whose spelling matters are text."""
        columns = map(batch.frame.get_column, names)
        parsed = [values.name for values in columns if self._observe(values, batch)]
        shown = self._shown(MARKS, "1,234") if parsed else ()
        doubtful = [name for name in parsed if self._needs_spelling(batch.frame[name], shown)]
        if doubtful:
            batch = replace(batch, frame=batch.frame.with_columns(batch.as_written(doubtful)))
        for name in doubtful:
            self._observe(batch.frame[name], batch)
        return batch

    def schema(self) -> dict[str, Column]:
        """Say how to read each column that has had a value, going by the clues so far."""
        if not self.clues:
            return self.known
        marks, orders = self._shown(MARKS), self._shown(ORDERS)
        if self.roles.date_format and re.search("%[dem].*%[dem]", self.roles.date_format):
            orders = {bool(re.search("%[de].*%m", self.roles.date_format))}
        return self.known | {name: self._column(name, marks, orders) for name, c in self.clues.items() if c.kind}

    def read(self, batch: Batch, names: Iterable[str], schema: Schema) -> dict[str, pl.Series]:
        """Return float64 for numbers and keys for categories. A column that has had no value yet is left out."""
        series = {}
        for name in filter(schema.__contains__, names):
            column, clues, values = schema[name], self.clues.get(name), batch.frame.get_column(name)
            if clues is None:
                series[name] = keys_of(values) if column.kind == "category" else column.numbers(values, batch)[0]
                continue
            clues.readings.add(column)
            if column.kind == "category":
                series[name] = keys_of(values)
                clues.signs |= {"spelt": ""} if self.roles.hash_bits else {}
                continue
            series[name], unread = column.numbers(values, batch)
            if batch.respell and not is_text(values):
                clues.signs["parsed"] = ""
            clues.rows[column.kind] += series[name].count()
            if unread is not None:
                text, rows = as_text(values), unread.arg_true()
                clues.find(NUMBER_SIGNS | {"unread": pl.first().is_not_null()}, text, rows, batch)
                clues.rows += count_kinds(text.gather(rows), self.roles)
                clues.unread += len(rows)
        return series

    def count_levels(self, name: str, keys: pl.Series, counts: np.ndarray) -> None:
        """Take the clues of a column that was read as a category from its distinct values, which is quicker."""
        clues = self.clues[name]
        if (
            "declared" not in clues.signs
            and name not in self.roles.categorical
            and (rows := count_kinds(keys, self.roles, counts))
        ):
            clues.rows += rows
            if (kind := rows.most_common(1)[0][0]) == "number" and "amount" not in clues.signs:
                clues.look(kind, keys.filter(counts > 0), Batch(pl.DataFrame()), None)

    def merge(self, other: "SchemaReader") -> None:
        for name, clues in other.clues.items():
            self.clues[name].merge(clues)

    def settle(self) -> dict[str, Column]:
        """Return the schema, unless some rows were read otherwise, were ambiguous or could not be read."""
        for clues in self.clues.values():
            if clues.rows.total() and not clues.is_final:
                clues.kind = clues.verdict(clues.rows)
        schema = self.schema()
        seen = [(schema[name], clues) for name, clues in self.clues.items() if clues.kind]
        for column, clues in seen:
            if remedy := clues.misreading(column):
                raise self.read_again(column.name, remedy)
            is_open = column.kind == "number" and column.decimal is None and "1,234" in clues.signs
            if is_open and any("parsed" in other.signs for _, other in seen):  # as text, those may settle it
                raise self.read_again(column.name, "set `decimal`")
        for column, clues in seen:
            clues.refuse_doubts(column)
        if self.roles.date_format and not any("formatted" in clues.signs for clues in self.clues.values()):
            raise InputError(f"no column has dates written as `date_format` says, {self.roles.date_format!r}")
        return schema

    def notes(self, schema: Schema) -> list[str]:
        """State each reading that the user might not expect."""
        statements = defaultdict(list)
        for name, column in schema.items():
            for statement in self.clues[name].statements(column):
                statements[statement].append(name)
        return [f"{statement}: {listing(names)}." for statement, names in statements.items()]

    def read_again(self, name: str, remedy: str) -> ReadAgain:
        problem = f"later rows show that column {name!r} was misread, and these rows cannot be read twice"
        return ReadAgain(f"{problem}: {remedy}", dict(self.clues))

    def _observe(self, values: pl.Series, batch: Batch) -> bool:
        """Returns whether the reader of a text file has already made numbers of the values."""
        name, date_format, is_written = values.name, self.roles.date_format, is_text(values)
        if name in self.known and not (is_written or batch.respell):
            return False  # typed values of a known column leave nothing to work out
        clues = self.clues[name]
        if clues.kind is None and (kind := self._stated_kind(name)):
            clues.kind, clues.is_final = kind, True
        if not is_written:
            if not clues.is_final:
                self._observe_typed(values, clues)
            return batch.respell is not None and values.dtype == pl.Float64
        clues.signs["text"] = ""
        if not batch.untyped:  # whoever stores whole numbers as text in a frame means them as codes
            clues.signs |= {"typed": "", "code": ""}
        if is_declared(values, batch):
            clues.signs["declared"] = ""
            clues.kind = clues.kind or "category"
            if isinstance(values.dtype, pl.Enum):
                clues.orders.add(tuple(values.dtype.categories.to_list()))
        if clues.kind is None and len(values):
            self._guess(values, batch)
        elif clues.kind in ("number", "date"):
            clues.look(clues.kind, as_text(values), batch, date_format)
        return False

    def _observe_typed(self, values: pl.Series, clues: Clues) -> None:
        if is_named_id(values.name) and values.name != self.roles.target and values.dtype.is_numeric():
            clues.signs["code" if keys_of(values).dtype.is_integer() else "amount"] = ""
        if clues.kind or not values.count() or (values.dtype.is_float() and np.isnan(values.to_numpy()).all()):
            return
        rows = Counter([typed_kind(values)])
        if re.fullmatch(r"(%\w){2,}", self.roles.date_format or "") and keys_of(values).dtype.is_integer():
            rows = count_kinds(as_text(keys_of(values).drop_nulls()), self.roles) or rows  # such as 20240131
        clues.kind = clues.verdict(rows)
        if clues.kind == "date" and values.dtype.is_numeric():
            clues.signs["formatted"] = ""

    def _guess(self, values: pl.Series, batch: Batch) -> None:
        """Choose how to read text from the first batch in which it has values."""
        clues = self.clues[values.name]
        if not (rows := count_kinds(values, self.roles)):
            distinct = as_text(values.unique(maintain_order=True))
            rows = count_kinds(distinct.head(SAMPLE), self.roles)
            plain = Column(values.name, "category", na_values=self._na_values(), typed=not batch.untyped)
            if not rows and (plain.levels(distinct) != GAP).any():
                rows["category"] = 1
        if rows:
            if (kind := rows.most_common(1)[0][0]) in ("number", "date"):
                clues.look(kind, as_text(values), batch, self.roles.date_format)
            clues.kind = clues.verdict(rows)

    def _stated_kind(self, name: str) -> Kind | None:
        if name in self.known:
            return self.known[name].kind
        return "category" if name in self.roles.categorical else "number" if name in self.roles.numeric else None

    def _needs_spelling(self, values: pl.Series, shown: Collection[str]) -> bool:
        """Say whether parsing may have lost something: the last digits of a code, or that 150.000 has no fraction."""
        clues, known = self.clues[values.name], self.known.get(values.name)
        if clues.kind == "category":
            return not (keys_of(values).dtype.is_integer() and (values.abs() < _EXACT_INTEGERS).all())
        if mark := (known and known.decimal) or self.roles.decimal:
            return mark == ","
        return "point" not in clues.signs and ("," in shown or ("1,234" in shown and "." not in shown))

    def _shown(self, conventions: dict[str, T], *others: str) -> set[Any]:
        """Find the conventions, and any of these other signs, that some column of numbers or dates has shown."""
        signs = {sign for clues in self.clues.values() if clues.kind != "category" for sign in clues.signs}
        return {conventions.get(sign, sign) for sign in signs.intersection([*conventions, *others])}

    def _column(self, name: str, marks: set[str], orders: set[bool]) -> Column:
        clues, known, roles = self.clues[name], self.known.get(name), self.roles
        signs = clues.signs
        assert clues.kind
        column = known or Column(name, clues.kind, na_values=self._na_values(), lenient=name in roles.numeric)
        if column.kind == "category":  # new data is taken at its word only as far as the data of the fit was
            typed = "typed" in signs and (not known or known.typed)
            return structs.replace(column, typed=typed, declared="declared" in signs and (not known or known.declared))
        if not {"text", "parsed"} & signs.keys():  # typed values follow no convention
            marks = orders = set()
        if column.kind == "number" and column.decimal is None:
            usual = "." if "1.234" in signs and not {"1,234", "comma"} & signs.keys() else None
            return structs.replace(column, decimal=roles.decimal or _followed(signs, MARKS, marks) or usual)
        if column.kind == "date":
            day_first = _followed({} if roles.date_format else signs, ORDERS, orders)
            return structs.replace(
                column,
                day_first=day_first if column.day_first is None else column.day_first,
                first_year=column.first_year or (hundred_years(clues.years) if clues.years else None),
                date_format=column.date_format or roles.date_format,
            )
        return column

    def _na_values(self) -> tuple[str, ...] | None:
        return None if self.roles.na_values is None else tuple(self.roles.na_values)


def _followed(signs: Collection[str], conventions: dict[str, T], shown: set[T]) -> T | None:
    """A column follows the convention that it shows, or failing that the one which all the others show."""
    own = {convention for sign, convention in conventions.items() if sign in signs} or shown
    return next(iter(own)) if len(own) == 1 else None
