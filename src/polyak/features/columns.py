"""How one column is read. A model's schema holds one of these for each column that it uses."""

import re
from collections.abc import Mapping
from typing import Literal

import numpy as np
import polars as pl
from msgspec import Struct, structs

from polyak.errors import InputError
from polyak.features.dates import days_since_1970, parse_clocks, parse_dates
from polyak.features.levels import GAP, MAYBE_UNTIDY, as_text, factorise, narrowed, tidy
from polyak.features.numbers import parse_numbers
from polyak.io.batch import Batch

Kind = Literal["number", "boolean", "date", "category"]

_GAP_WORDS = ["", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "#n/a", "<na>", "\\n"]
# These also mean "no value" among numbers and dates, but may be real levels of a category.
BLANKS = frozenset([*_GAP_WORDS, "none", "nil", "missing", "-", "--", "–", "—", ".", "#div/0!", "#num!", "#value!"])
# The gaps of a column in which NA is a place.
GAPS_BUT_NA = tuple(sorted({"NaN", *_GAP_WORDS, *map(str.upper, _GAP_WORDS)} - {"NA"}))
_MAYBE_ODD = f"{MAYBE_UNTIDY}|(?i:^({'|'.join(map(re.escape, _GAP_WORDS))})$)"
_TRUTH = {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0}


class Column(Struct, frozen=True, omit_defaults=True, forbid_unknown_fields=True):
    """A part that is None was not shown by any value, and is left for new data to show."""

    name: str
    kind: Kind
    decimal: Literal[".", ","] | None = None
    day_first: bool | None = None  # how 01/02/2024 is read
    first_year: int | None = None  # of the hundred in which a year of two digits falls
    date_format: str | None = None
    na_values: tuple[str, ...] | None = None  # the words for gaps, if they are not the usual ones
    lenient: bool = False  # text that is not a number counts as a gap
    clock: bool = False  # text such as 14:30:00 is a number of seconds
    typed: bool = False  # the source has nulls for its gaps, so "NA" is a level like any other
    declared: bool = False  # the levels are those of a categorical type, and are not tidied

    def numbers(self, values: pl.Series, batch: Batch) -> tuple[pl.Series, pl.Series | None]:
        """Return float64 with null or NaN for gaps, and a mask of the text that could not be read, if any."""
        if self.kind == "date" and self.date_format and values.dtype.is_numeric():
            values = as_text(keys_of(values))
        if not is_text(values):
            return self._without_sentinels(self._typed_numbers(values, batch)), None
        text = as_text(values)
        if self.na_values:
            text = text.set(text.str.strip_chars().is_in(self.na_values).fill_null(False), None)
        numbers = parse_numbers(text, self.decimal or ".") if self.kind == "number" else self._parse_distinct(text)
        if self.clock and numbers.null_count() > text.null_count():
            numbers = numbers.fill_null(parse_clocks(text))
        if numbers.null_count() == text.null_count():
            return self._without_sentinels(numbers), None
        unread = numbers.is_null() & text.is_not_null()
        words = text.filter(unread).unique().to_list()
        blanks = [word for word in words if tidy(word).lower() in BLANKS]
        return self._without_sentinels(numbers), unread & ~text.is_in(blanks) if len(blanks) < len(words) else None

    def level(self, key: str) -> str:
        """Spell a value of a category as a level."""
        level = key if self.declared else tidy(key)
        if level in (self.na_values or ()) or (
            self.na_values is None and not self.typed and level.lower() in _GAP_WORDS
        ):
            return GAP
        return "(empty)" if self.typed and not level else level

    def levels(self, keys: pl.Series) -> pl.Series:
        """Spell many distinct values, of which only the few that could change are looked at one by one."""
        maybe_odd = keys.str.contains(_MAYBE_ODD)
        odd = (maybe_odd | keys.is_in(self.na_values) if self.na_values else maybe_odd).arg_true()
        levels = keys.fill_null(GAP)
        return levels.clone().scatter(odd, list(map(self.level, keys.gather(odd).to_list()))) if len(odd) else levels

    def for_all_sources(self) -> "Column":
        """Keep "NA" a level in text files too, where there is no list of known levels to vouch for it."""
        return structs.replace(self, na_values=()) if self.typed and self.na_values is None else self

    def _typed_numbers(self, values: pl.Series, batch: Batch) -> pl.Series:
        if isinstance(values.dtype, pl.Float64) and self.kind == "number":
            return values
        kind = typed_kind(values)
        if kind == "category" or (kind == "date") != (self.kind == "date"):
            batch.refuse(keys_of(values).is_not_null(), values, f"but is expected to hold {self.kind}s")
            return pl.repeat(None, len(values), dtype=pl.Float64, eager=True).alias(values.name)
        if kind == "date":
            limit = 2**31 - 1 if values.dtype == pl.Date else 2**63 - 1  # how DuckDB and Postgres write infinity
            ticks = values.to_physical()
            batch.refuse((ticks >= limit) | (ticks <= -limit), ticks, "which is an infinite date")
            return days_since_1970(values)
        if values.dtype == pl.Time:
            values = values.cast(pl.Duration("ns"))
        return values.dt.total_microseconds() / 1e6 if values.dtype == pl.Duration else values.cast(pl.Float64)

    def _parse_distinct(self, text: pl.Series) -> pl.Series:
        codes, distinct = factorise(text)
        if self.kind == "date":
            numbers = parse_dates(narrowed(distinct), bool(self.day_first), self.first_year, self.date_format)
        else:
            numbers = pl.Series([_TRUTH.get(tidy(value or "")) for value in distinct.to_list()], dtype=pl.Float64)
        return numbers.gather(codes).alias(text.name)

    def _without_sentinels(self, numbers: pl.Series) -> pl.Series:
        """Blank the numbers, such as -999, that `na_values` lists."""
        if not (self.na_values and self.kind == "number"):
            return numbers
        sentinels = pl.Series(self.na_values).cast(pl.Float64, strict=False).drop_nulls().to_list()
        return numbers.set(numbers.is_in(sentinels).fill_null(False), float("nan"))


Schema = Mapping[str, Column]
Values = dict[str, pl.Series]  # columns that have been read: float64 for numbers, and keys for categories


def is_text(values: pl.Series) -> bool:
    return isinstance(values.dtype, (pl.String, pl.Categorical, pl.Enum))


def typed_kind(values: pl.Series) -> Kind:
    dtype = values.dtype
    if dtype.is_numeric():
        return "number"
    if dtype.is_nested() or dtype == pl.Object:
        raise InputError(f"column {values.name!r} holds {dtype} values, which cannot be fitted: list it under `drop`")
    if dtype == pl.Boolean:
        return "boolean"
    if dtype in (pl.Date, pl.Datetime):
        return "date"
    return "number" if dtype.is_temporal() else "category"


def keys_of(values: pl.Series) -> pl.Series:
    """Prepare the values of a category for a `Vocabulary`: NaN becomes null, and whole numbers lose their point."""
    typed_kind(values)  # which refuses lists and the like
    if not values.dtype.is_float():
        return values
    values = values.fill_nan(None)
    whole = values.cast(pl.Int64, strict=False)
    return whole if whole.eq_missing(values).all() else values


def refuse_infinite(numbers: pl.Series, batch: Batch) -> None:
    batch.refuse(np.isinf(numbers.to_numpy()), numbers, "but numbers must be finite")
