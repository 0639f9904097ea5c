"""How one column is read. A model's schema holds one of these for each column that it uses."""

import datetime
import math
import re
from collections.abc import Mapping
from decimal import Decimal
from functools import lru_cache
from numbers import Real
from typing import Any, Literal

import numpy as np
import polars as pl
from msgspec import Struct, structs

from polyak.errors import InputError
from polyak.features import dates
from polyak.features.levels import GAP, MAYBE_UNTIDY, as_text, factorise, tidy
from polyak.features.units import Unit, refuse_mixed, units_of
from polyak.io.arrays import plain_value
from polyak.io.batch import Batch
from polyak.io.numbers import marks_of, parse_number, parse_numbers
from polyak.io.widths import narrow, narrowed

Kind = Literal["number", "boolean", "date", "category"]

GAP_WORDS = ["", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "#n/a", "<na>", "\\n"]
# These also mean "no value" among numbers and dates, but may be real levels of a category.
DASHES = ["-", "--", "–", "—"]
DOT = "."  # the gap of Stata and SAS, which they write only among numbers
_GAP_MARKS = [*DASHES, DOT, "..", ":"]  # the last two are the World Bank's and Eurostat's
BLANKS = frozenset([*GAP_WORDS, *_GAP_MARKS, "none", "nil", "missing", "#div/0!", "#num!", "#value!"])
# The gaps of a column in which NA is a place.
GAPS_BUT_NA = tuple(sorted({"NaN", *GAP_WORDS, *map(str.upper, GAP_WORDS)} - {"NA"}))
_FEW_KEYS = 100  # which are all spelt in less time than Polars takes to compile the pattern below
_GAP_WORD = f"(?i:{'|'.join(map(re.escape, filter(None, GAP_WORDS)))})"
_MAYBE_ODD = f"{MAYBE_UNTIDY}|^({_GAP_WORD}|[.])?$"
EMPTY = "(empty)"  # the level of blank text, in a source that has nulls for its gaps
BAND = r"^\s*([0-9]+-|\([0-9]+\))\s*$"  # 50- and (1) are negative among amounts, and otherwise a band and a code
EXACT_INTEGERS = 2.0**53  # from here on, a float has lost digits of the code that it was made from
TEXT_TYPES = (pl.String, pl.Categorical, pl.Enum)
TRUTH = {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0}
CONVENTIONS = {"number": "decimal", "date": "day_first"}  # the part of a `Column` that values may leave in doubt
DOUBTS = {
    "number": "the comma may mark decimals or thousands: set `decimal`",
    "date": "either the day or the month may come first: set `date_format`",
}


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
    text: bool = False  # the fit had text such as 45% or 25.3.24, which exported SQL must then read too
    unit: Unit | None = None  # the sign that such text had, so that any other is refused
    clock: bool = False  # text such as 14:30:00 is a number of seconds
    timed: bool = False  # the fit's numbers had the type of a duration or a time of day
    typed: bool = False  # the source has nulls for its gaps, so "NA" is a level like any other
    declared: bool = False  # the levels are those of a categorical type, and are not tidied
    coded: bool = False  # the levels are numbers, so a lone point is a gap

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
            numbers = numbers.fill_null(dates.parse_clocks(text))
        if numbers.null_count() == text.null_count():
            return self._without_sentinels(numbers), None
        unread = numbers.is_null() & text.is_not_null()
        words = text.filter(unread).unique().to_list()
        blanks = [word for word in words if tidy(word).lower() in BLANKS]
        return self._without_sentinels(numbers), unread & ~text.is_in(blanks) if len(blanks) < len(words) else None

    def number(self, value: Any) -> float:
        """Do for one value what `numbers` does for many. A gap is NaN, and what cannot be read is refused."""
        if type(value) is not str and (value := plain_value(value)) is None:
            return math.nan
        if self.kind == "date" and self.date_format and isinstance(value, Real):
            value = key_of(value, self.name)
        number = self._text_number(value) if isinstance(value, str) else self._typed_number(value)
        if number is None or math.isinf(number):
            problem = f"is expected to hold {self.kind}s" if number is None else "numbers must be finite"
            raise InputError(f"column {self.name!r} has {value!r:.60}, but {problem}")
        is_sentinel = self.na_values and self.kind == "number" and number in sentinels(self.na_values)
        return math.nan if is_sentinel else number

    def conventions(self, value: Any) -> list[Any]:
        """List the decimal marks, or the orders of day and month, that a value allows, if its spelling shows any."""
        if not isinstance(value, str):
            return []
        return marks_of(value) if self.kind == "number" else dates.orders_of(value) if self.kind == "date" else []

    @property
    def is_settled(self) -> bool:
        """Say whether the fit showed the convention that its text follows."""
        return self.decimal is not None or self.day_first is not None

    def level(self, key: str) -> str:
        """Spell a value of a category as a level."""
        level = key if self.declared else tidy(key)
        if level in (self.na_values or ()) or (
            self.na_values is None and not self.typed and (level.lower() in GAP_WORDS or (self.coded and level == DOT))
        ):
            return GAP
        return EMPTY if self.typed and not level else level

    def levels(self, keys: pl.Series) -> pl.Series:
        """Spell many distinct values, of which only the few that could change are looked at one by one."""
        if len(keys) <= _FEW_KEYS:
            return pl.Series(keys.name, [GAP if key is None else self.level(key) for key in keys.to_list()], pl.String)
        maybe_odd = keys.str.contains(_MAYBE_ODD)
        odd = (maybe_odd | keys.is_in(self.na_values) if self.na_values else maybe_odd).arg_true()
        levels = keys.fill_null(GAP)
        return levels.clone().scatter(odd, list(map(self.level, keys.gather(odd).to_list()))) if len(odd) else levels

    def for_all_sources(self) -> "Column":
        """Keep "NA" a value in text files too. This is for a column that `has_gap_word` and no list of its levels."""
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
            return dates.days_since_1970(values)
        if values.dtype == pl.Time:
            values = values.cast(pl.Duration("ns"))
        return values.dt.total_microseconds() / 1e6 if values.dtype == pl.Duration else values.cast(pl.Float64)

    def _typed_number(self, value: Any) -> float | None:
        if isinstance(value, datetime.date) or self.kind == "date":
            return dates.days_of(value) if isinstance(value, datetime.date) and self.kind == "date" else None
        if isinstance(value, datetime.time):
            value = datetime.datetime.combine(datetime.date.min, value, None) - datetime.datetime.min
        if isinstance(value, datetime.timedelta):
            return value.total_seconds()
        return float(Decimal(value) if isinstance(value, int) else value) if isinstance(value, Real | Decimal) else None

    def _text_number(self, text: str) -> float | None:
        if self.na_values and text.strip() in self.na_values:
            return math.nan
        shown = [] if self.is_settled else self.conventions(text)
        if len(shown) > 1 and (self.kind == "date" or "," in text):
            raise InputError(f"column {self.name!r} has {text!r:.60}, where {DOUBTS[self.kind]}")
        if self.kind == "number":
            number = parse_number(text, self.decimal or (shown[0] if shown else "."))
            if self.unit and number is not None and (units := units_of(text)) not in ([], [self.unit]):
                refuse_mixed(self.name, self.unit, {own: f"{text!r:.60}" for own in units if own != self.unit}, False)
        elif self.kind == "date":
            year = None if self.first_year else dates.short_year(narrow(text))
            first_year = self.first_year if year is None else dates.hundred_years([year])
            number = dates.parse_date(narrow(text), self.day_first or any(shown), first_year, self.date_format)
        else:
            number = TRUTH.get(tidy(text))
        if number is None and self.clock:
            number = dates.parse_clock(text)
        return math.nan if number is None and (self.lenient or tidy(text).lower() in BLANKS) else number

    def _parse_distinct(self, text: pl.Series) -> pl.Series:
        codes, distinct = factorise(text)
        if self.kind == "date":
            numbers = dates.parse_dates(narrowed(distinct), bool(self.day_first), self.first_year, self.date_format)
        else:
            numbers = pl.Series([TRUTH.get(tidy(value or "")) for value in distinct.to_list()], dtype=pl.Float64)
        return numbers.gather(codes).alias(text.name)

    def _without_sentinels(self, numbers: pl.Series) -> pl.Series:
        """Blank the numbers, such as -999, that `na_values` lists."""
        if not (self.na_values and self.kind == "number"):
            return numbers
        return numbers.set(numbers.is_in(sentinels(self.na_values)).fill_null(False), float("nan"))


Schema = Mapping[str, Column]
Values = dict[str, pl.Series]  # columns that have been read: float64 for numbers, and keys for categories
Cells = dict[str, Any]  # the same for one row: a float, with NaN for a gap, or a category's key, with None for one


@lru_cache
def sentinels(na_values: tuple[str, ...]) -> list[float]:
    """Find the numbers, such as -999, among the words for gaps."""
    return [float(word) for word in na_values if re.fullmatch(r"(?i)[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf)", word)]


def has_gap_word(values: pl.Series) -> bool:
    """Say whether any of these is a word that a text file would have for a gap."""
    text = values if values.dtype == pl.String else as_text(values.unique())
    pattern = rf"^\s*{_GAP_WORD}\s*$"
    if len(text) <= _FEW_KEYS:  # such as a formula's words, in a forked worker that has lost Polars' threads
        return any(re.match(pattern, word or "") for word in text.to_list())
    return bool(text.str.contains(pattern).any())


def has_words(keys: pl.Series) -> bool:
    """Say whether any of these values of a category is neither a number nor a gap among codes."""
    if not is_text(keys):
        return False
    text = as_text(keys).str.strip_chars()
    words = text.filter(text.cast(pl.Float64, strict=False).is_null()).drop_nulls()
    return not words.str.to_lowercase().is_in([*GAP_WORDS, DOT]).all()


def is_text(values: pl.Series) -> bool:
    return isinstance(values.dtype, TEXT_TYPES)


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
    if typed_kind(values) != "number" or not values.dtype.is_float():  # the first refuses lists and the like
        return values
    values = values.fill_nan(None)
    whole = values.cast(pl.Int64, strict=False)
    return whole if whole.eq_missing(values).all() else values


def key_of(value: Any, name: str) -> str | None:
    """Write one value of a category as Polars writes the result of `keys_of`, or return None for a gap."""
    match value := plain_value(value):
        case str() | None:
            return value
        case bool():
            return str(value).lower()
        case float() if value.is_integer() and abs(value) < 2**63:
            return str(int(value))
        case float():
            return format(Decimal(repr(value)), "f") if 1e-5 <= abs(value) < 1 else repr(value).replace("e-0", "e-")
        case datetime.datetime():
            zoned = value if value.utcoffset() is None else value.astimezone(datetime.UTC)
            return zoned.isoformat(" ", "microseconds")
        case datetime.time():
            return value.strftime("%H:%M:%S")
        case int() | Decimal() | datetime.date():
            return str(value)
        case bytes() if value.isascii():
            return value.decode()
    raise InputError(f"column {name!r} has {value!r:.60}, but a {type(value).__name__} cannot be a level")


def refuse_infinite(numbers: pl.Series, batch: Batch) -> None:
    batch.refuse(np.isinf(numbers.to_numpy()), numbers, "but numbers must be finite")
