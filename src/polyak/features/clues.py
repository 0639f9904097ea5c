"""What the values of a column show of how it should be read. Clues add up in any order, so rows may come in any."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.columns import BLANKS, Column, Kind
from polyak.features.dataset import Roles
from polyak.features.dates import DATE_SIGNS, looks_like_date, parse_dates, parse_formatted, short_years
from polyak.features.levels import narrowed, tidy
from polyak.features.numbers import NUMBER_SIGNS, looks_like_number
from polyak.io.batch import Batch

SAMPLE = 200  # values that are enough for a first guess at a column's kind
_KEYS = 1000  # those that are enough for the last word on it
# The share of its values that make a column one of a kind. The rest are then more likely slips than levels.
_SHARES = {"number": 0.9, "date": 0.9, "boolean": 1.0, "category": 0.0}

# Numbers that can show nothing new: plain digits and, after the first amount, those with no mark or a familiar one.
_PLAIN, _UNMARKED = r"^([1-9][0-9]*|0|\D*)$", "^[^.,．，]*$"
_GROUPED = "|^[$€£¥-]*[1-9][0-9]?[0-9]?[{}][0-9][0-9][0-9]$"
MARKS, ORDERS = {"point": ".", "comma": ","}, {"day first": True, "month first": False}  # what each sign shows
_DOUBTS: dict[str, tuple[Iterable[str], str, str]] = {
    "number": (MARKS, "1,234", "the comma may mark decimals or thousands: set `decimal`"),
    "date": (ORDERS, "01/02", "either the day or the month may come first: set `date_format`"),
}
_SLIPS = {
    "number": "which is not a number like the rest: list the column under `categorical`, or under `numeric` to read "
    "such values as missing, or see `decimal` and `na_values`",
    "date": "which is not a date like the rest: list the column under `categorical`, or see `date_format`",
    "boolean": "which is neither true nor false like the rest: list the column under `categorical`",
}


@dataclass
class Clues:
    kind: Kind | None = None  # as which the column is being read, once it has had a value
    is_final: bool = False  # whether an option, a model or an earlier reading has settled the kind
    rows: Counter[Kind] = field(default_factory=Counter)  # the values of each kind
    signs: dict[str, str] = field(default_factory=dict)  # each with the first value that showed it, and its place
    years: set[int] = field(default_factory=set)  # those written with two digits
    orders: set[tuple[str, ...]] = field(default_factory=set)  # the levels as each batch declared them
    readings: set[Column] = field(default_factory=set)  # every way in which some rows have been read
    unread: int = 0

    def merge(self, other: "Clues") -> None:
        self.kind, self.signs = self.kind or other.kind, other.signs | self.signs
        self.is_final |= other.is_final
        self.rows += other.rows
        self.years |= other.years
        self.orders |= other.orders
        self.readings |= other.readings
        self.unread += other.unread

    def declared_order(self) -> tuple[str, ...]:
        """Parts of a table may each declare only the levels that they have, so the fullest list is taken."""
        return max(self.orders, key=lambda order: (len(order), order), default=())

    def verdict(self, rows: Counter[Kind]) -> Kind:
        """Decide the kind of a column that has so many values of each."""
        [(kind, count)] = rows.most_common(1)
        is_code = kind == "number" and "amount" not in self.signs and bool({"padded", "code"} & self.signs.keys())
        return "category" if is_code or "declared" in self.signs or count < _SHARES[kind] * rows.total() else kind

    def look(self, kind: Kind | None, text: pl.Series, batch: Batch, date_format: str | None) -> None:
        """Find the signs in text of this kind. The first values often settle its decimal mark, and spare the rest."""
        if kind == "date" and (date_format or not text.str.contains(r"^([0-9]{4}|\D*$)").all()):
            distinct = narrowed(text.unique().drop_nulls())
            self.years |= short_years(distinct, date_format)
            if date_format and parse_formatted(distinct, date_format).count():
                self.signs["formatted"] = ""
            if not {"day first", "month first"} & self.signs.keys():
                self.find(DATE_SIGNS, text, text.arg_unique(), batch)
        for part in (text.head(SAMPLE), text)[: 1 + (len(text) > SAMPLE)] if kind == "number" else ():
            if not {"point", "comma"} & self.signs.keys():
                grouping = "".join(sign[1] for sign in ("1.234", "1,234") if sign in self.signs)
                dull = _PLAIN if "amount" not in self.signs else _UNMARKED + _GROUPED.format(grouping) * bool(grouping)
                self.find(NUMBER_SIGNS, text, (~part.str.contains(dull)).arg_true(), batch)

    def find(self, signs: dict[str, pl.Expr], text: pl.Series, rows: pl.Series, batch: Batch) -> None:
        """Note the first of these rows to show each sign that is new."""
        wanted = {sign: test.arg_true().first() for sign, test in signs.items() if sign not in self.signs}
        if wanted and len(rows):
            firsts = narrowed(text.gather(rows)).to_frame().select(**wanted).row(0, named=True)
            found = {sign: rows[first] for sign, first in firsts.items() if first is not None}
            self.signs |= {sign: f"{text[row]!r:.60} in {batch.place(row)}" for sign, row in found.items()}

    def misreading(self, column: Column) -> str | None:
        """If some values were read otherwise than `column` says, tell how the user could have prevented it."""
        signs = self.signs.keys()
        for reading in self.readings - {column}:
            firsts = list(filter(None, [reading.first_year, column.first_year]))
            if reading.kind != column.kind:
                return "list it under `categorical` or `numeric`"
            if (reading.typed, reading.declared) != (column.typed, column.declared) and "spelt" in signs:
                return "give it the same type throughout"
            if (reading.decimal or ".") != (column.decimal or ".") and signs & {"1.234", "1,234", "parsed"}:
                return "set `decimal`"
            if bool(reading.day_first) != bool(column.day_first) and "01/02" in signs:
                return "set `date_format`"
            if any(len({first + (year - first) % 100 for first in firsts}) > 1 for year in self.years):
                return "write its years with four digits"
        return None

    def refuse_doubts(self, column: Column) -> None:
        """Raise an error if some values contradict each other, are ambiguous or could not be read."""
        start, signs = f"column {column.name!r} has", self.signs
        if {"number": column.decimal, "date": column.day_first}.get(column.kind, "") is None:
            (one, other), doubtful, doubt = _DOUBTS[column.kind]
            if one in signs and other in signs:
                raise InputError(f"{start} {signs[one]} but {signs[other]}: write them alike, or see `categorical`")
            if doubtful in signs:
                raise InputError(f"{start} {signs[doubtful]}, where {doubt}")
        if column.kind != "category" and "unread" in signs and not column.lenient:
            raise InputError(f"{start} {signs['unread']}, {_SLIPS[column.kind]}")

    def statements(self, column: Column) -> Iterator[str]:
        """State whatever the user might not expect of how the column was read."""
        if column.kind == "category" and 2 * self.rows["number"] > self.rows.total():
            yield "Read as categories, though most levels are numbers (see `numeric`)"
        if column.kind == "number" and self.unread:
            yield f"Values read as gaps for not being numbers, {self.unread:,} in all"
        if column.decimal == "," and self.signs.keys() & {"comma", "1.234", "1,234"}:
            yield "Read with a decimal comma"
        if column.kind == "date":
            yield "Dates are counted in days since 1970"
        if column.day_first is not None and "01/02" in self.signs:
            yield f"Read with the {'day' if column.day_first else 'month'} first"
        if self.years and column.first_year:
            yield f"Years of two digits are read as {column.first_year} to {column.first_year + 99}"


def count_kinds(text: pl.Series, roles: Roles, counts: np.ndarray | None = None) -> Counter[Kind]:
    """Estimate the values of each kind, gaps aside, in text that has these counts or one row for each value."""
    if counts is None:
        step = max(1, len(text) // SAMPLE)
        sample: Mapping[str, int] = Counter(text.gather_every(step).to_list())
    elif len(text) <= _KEYS:
        step, sample = 1, dict(zip(text.to_list(), counts.tolist(), strict=True))
    else:
        step, ends = max(1, int(counts.sum()) // _KEYS), np.cumsum(counts)
        sample = Counter(text.gather(np.searchsorted(ends, np.arange(0, ends[-1], step), "right")).to_list())
    kinds: Counter[Kind] = Counter()
    dates: dict[str, int] = {}
    for written, count in sample.items():
        value = tidy(written) if written and not written.isascii() else (written or "").strip()
        if value.lower() in BLANKS or value in (roles.na_values or ()):
            continue
        if roles.date_format or looks_like_date(value):
            dates[value] = dates.get(value, 0) + count * step
        kinds[_kind_of(value)] += count * step
    if dates:  # only the calendar tells a date from a version number
        days = [parse_dates(pl.Series(list(dates)), first, None, roles.date_format) for first in (True, False)]
        for value in pl.Series(list(dates)).filter(days[0].is_not_null() | days[1].is_not_null()):
            kinds.update({"date": dates[value], _kind_of(value): -dates[value]})
    return +kinds


def _kind_of(value: str) -> Kind:
    return "number" if looks_like_number(value) else "boolean" if value.lower() in ("true", "false") else "category"
