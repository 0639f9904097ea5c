"""What the values of a column show of how it should be read. Clues add up in any order, so rows may come in any."""

import unicodedata
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import polars as pl

from polyak.features.columns import BLANKS, Column, Kind
from polyak.features.dataset import Roles
from polyak.features.dates import DATE_SIGNS, looks_like_date, parse_dates, parse_formatted, short_years
from polyak.features.levels import narrowed
from polyak.features.numbers import NUMBER_SIGNS, looks_like_number
from polyak.io.batch import Batch

SAMPLE = 200  # values that are enough for a first guess at a column's kind
# The share of its values that make a column one of a kind. The rest are then more likely slips than levels.
_SHARES = {"number": 0.9, "date": 0.9, "boolean": 1.0, "category": 0.0}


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
        if kind == "date":
            distinct = narrowed(text.unique().drop_nulls())
            self.years |= short_years(distinct, date_format)
            if date_format and parse_formatted(distinct, date_format).count():
                self.signs["formatted"] = ""
            if not distinct.str.contains("^[0-9]{4}").all():
                self.find(DATE_SIGNS, text, text.arg_unique(), batch)
        for part in (text.head(SAMPLE), text)[: 1 + (len(text) > SAMPLE)] if kind == "number" else ():
            if not {"point", "comma"} & self.signs.keys():
                telling = "[.,．，]" if "amount" in self.signs else "^0[0-9]|[^0-9]"
                self.find(NUMBER_SIGNS, text, part.str.contains(telling).arg_true(), batch)

    def find(self, signs: dict[str, pl.Expr], text: pl.Series, rows: pl.Series, batch: Batch) -> None:
        """Note the first of these rows to show each sign that is new."""
        wanted = {sign: test.arg_true().first() for sign, test in signs.items() if sign not in self.signs}
        if wanted and len(rows):
            firsts = narrowed(text.gather(rows)).to_frame().select(**wanted).row(0, named=True)
            found = {sign: rows[first] for sign, first in firsts.items() if first is not None}
            self.signs |= {sign: f"{text[row]!r:.60} in {batch.place(row)}" for sign, row in found.items()}


def count_kinds(text: pl.Series, roles: Roles, counts: np.ndarray | None = None) -> Counter[Kind]:
    """Estimate the values of each kind, gaps aside, in text that has these counts or one row for each value."""
    ends = np.arange(1, len(text) + 1) if counts is None else np.cumsum(counts)
    step = max(1, int(ends[-1]) // (SAMPLE if counts is None else 5 * SAMPLE))
    sample = Counter(text.gather(np.searchsorted(ends, np.arange(0, ends[-1], step), "right")).drop_nulls().to_list())
    kinds: Counter[Kind] = Counter()
    dates: dict[str, int] = {}
    for written, count in sample.items():
        value = unicodedata.normalize("NFKC", written).strip()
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
