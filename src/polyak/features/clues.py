"""What the values of a column show of how it should be read. Clues add up in any order, so rows may come in any."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import IntEnum, auto

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.columns import BAND, BLANKS, DASHES, DOUBTS, GAPS_BUT_NA, TRUTH, Column, Kind
from polyak.features.dataset import Roles
from polyak.features.dates import leading_years, looks_like_date, parse_dates, parse_formatted, short_years
from polyak.features.levels import as_text, tidy
from polyak.io.batch import Batch
from polyak.io.numbers import NUMBER_PATTERNS, PADDED_NIL, looks_like_number
from polyak.io.widths import narrowed


class Sign(IntEnum):
    TEXT = auto()  # some values came as text
    PARSED = auto()  # some were text in a file, and were read as the numbers that its reader had made of them
    TYPED = auto()  # some were text in a source that has types and nulls
    DECLARED = auto()  # some had a categorical type
    UNDECLARED = auto()  # some levels had none
    CODE = auto()  # its whole numbers are codes, as 007 is
    AMOUNT = auto()  # no code is written like 1.5 or $5
    BAND = auto()  # 50- or (1)
    SUM = auto()  # a number beside which those are negative amounts
    POINT = auto()  # 2.5
    COMMA = auto()  # 2,5
    DOUBTFUL_POINT = auto()  # 1.234
    DOUBTFUL_COMMA = auto()  # 1,234
    DAY_FIRST = auto()  # 13/01/2024
    MONTH_FIRST = auto()  # 01/13/2024
    DOUBTFUL_DATE = auto()  # 01/02/2024
    YEAR_LAST = auto()  # 25/03/2024, whose year cannot be its first part
    LOOSE = auto()  # 1/3/2024 or 01.03.2024, which no other sign tells exported SQL to read
    FORMATTED = auto()  # a date follows `date_format`
    CLOCK = auto()  # some had the type of a time of day or a duration
    NA = auto()  # some were "NA" in a text file
    NA_AS_GAP = auto()  # and were read before anything showed them to be a place
    WORD = auto()  # some levels are not numbers, so a lone point may be a level too
    DOT_AS_GAP = auto()  # rows were left out for a lone point
    LIKE_GAP = auto()  # it has no list of levels, and some typed values were words that a text file has for gaps
    PLACE = auto()  # some were in the company that shows "NA" to be North America or Namibia
    UNREAD = auto()  # a value is not of the kind as which it was read
    SPELT = auto()  # values were spelt as levels while they were read, to be hashed or to drop rows
    REPEATS = auto()  # it looked like a row identifier at first, and is none
    PROSE = auto()  # it looked like labels at first, and is prose


MARKS, ORDERS = {Sign.POINT: ".", Sign.COMMA: ","}, {Sign.DAY_FIRST: True, Sign.MONTH_FIRST: False}
SAMPLE, _KEYS = 200, 500  # values that are enough for a first guess at a column's kind, and for the last word on it
# The share of its values that make a column one of a kind. The rest are then more likely slips than levels.
_SHARES = {"number": 0.9, "date": 0.9, "boolean": 1.0, "category": 0.0}
# R writes NA for a gap, even among capitals such as YES and NO, so only these neighbours make it a place.
_PLACES = {"EU", "EMEA", "APAC", "APJ", "ANZ", "ASIA", "LATAM", "MEA", "MENA", "OC", "ZA"}

_TEXT = pl.first().str
_WITH_POINT, _WITH_COMMA = map(_TEXT.contains, NUMBER_PATTERNS.values())
_NUMBER_SIGNS = {
    Sign.CODE: _TEXT.contains("^0[0-9]+$"),
    Sign.AMOUNT: (_WITH_POINT | _WITH_COMMA) & ~_TEXT.contains("^[+-]?[0-9]+([eE][0-9]+)?$"),
    Sign.POINT: _WITH_POINT & ~_WITH_COMMA,
    Sign.COMMA: _WITH_COMMA & ~_WITH_POINT,
    Sign.DOUBTFUL_POINT: _WITH_POINT & _WITH_COMMA & _TEXT.contains(".", literal=True),
    Sign.DOUBTFUL_COMMA: _WITH_POINT & _WITH_COMMA & _TEXT.contains(",", literal=True),
}
_FIRST, _SECOND = (_TEXT.extract(r"^([0-9]{1,2})[-/]([0-9]{1,2})[-/]", part).cast(pl.Int8) for part in (1, 2))
_DATE_SIGNS = {
    Sign.DAY_FIRST: _FIRST.is_between(13, 31) & (_SECOND <= 12),
    Sign.MONTH_FIRST: _SECOND.is_between(13, 31) & (_FIRST <= 12),
    Sign.DOUBTFUL_DATE: (_FIRST <= 12) & (_SECOND <= 12) & (_FIRST != _SECOND),
}
_DAYS_OF_A_MONTH = 20  # different values, from which a part of some dates is more like their day than their year
_OPEN_BAND = r"^\s*-[0-9]+\s*$"  # the band below 20- may be written -19
_LOOSE = r"^([0-9][-/.]|[0-9]{2}[-/][0-9][-/]|[0-9]{2}\.)[0-9]"
_YEAR_FIRST = r"^([0-9]{4}|\D*$)"  # such a date, like a word, can show no sign
_NOT_PLAIN = r"(?m)[^0-9A-Za-z\n-]|.-|^0[0-9]"  # among lines that are otherwise whole numbers and words
# Once a sign has been seen, numbers like these can show nothing new. One pattern then spares most rows the others.
_PLAIN, _GROUPED = r"^(-?[1-9][0-9]*|0|[A-Za-z]*)$", "^[$€£¥-]*[1-9][0-9]?[0-9]?[{}][0-9][0-9][0-9]$".format
_DULL = {Sign.AMOUNT: "^[^.,．，]*$", Sign.DOUBTFUL_POINT: _GROUPED("."), Sign.DOUBTFUL_COMMA: _GROUPED(",")}

_DOUBTS: dict[Kind, tuple[Iterable[Sign], Sign]] = {
    "number": (MARKS, Sign.DOUBTFUL_COMMA),
    "date": (ORDERS, Sign.DOUBTFUL_DATE),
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
    signs: dict[Sign, str] = field(default_factory=dict)  # each with the first value that showed it, and its place
    units: dict[str, str] = field(default_factory=dict)  # likewise
    years: set[int] = field(default_factory=set)  # those written with two digits
    leads: set[int] = field(default_factory=set)  # what they would be if they came first, unless `YEAR_LAST`
    rows: Counter[Kind] = field(default_factory=Counter)  # the values of each kind
    order: tuple[str, ...] = ()  # the levels as declared
    readings: set[Column] = field(default_factory=set)  # every way in which some rows have been read
    unread: int = 0
    dashes: int = 0  # read as gaps among numbers, though their writer may have meant zero
    # The signs of numbers again, for files with each separator. Files that differ in it may differ in decimal mark.
    by_separator: dict[str, dict[Sign, str]] = field(default_factory=dict)

    def has(self, *signs: Sign) -> bool:
        return not self.signs.keys().isdisjoint(signs)

    def note(self, *signs: Sign) -> None:
        for sign in signs:
            self.signs.setdefault(sign, "")

    def declare(self, order: tuple[str, ...]) -> None:
        """Parts of a table may each declare only the levels that they have, so the fullest list is taken."""
        self.order = max(self.order, order, key=lambda levels: (len(levels), levels))

    def merge(self, other: "Clues") -> None:
        self.kind, self.signs = self.kind or other.kind, other.signs | self.signs
        self.is_final |= other.is_final
        self.units |= {unit: place for unit, place in other.units.items() if unit not in self.units}
        self.years |= other.years
        self.leads |= other.leads
        self.rows += other.rows
        self.declare(other.order)
        self.readings |= other.readings
        self.unread += other.unread
        self.dashes += other.dashes
        for separator, signs in other.by_separator.items():
            self.by_separator[separator] = signs | self.by_separator.get(separator, {})

    def signs_like(self, batch: Batch) -> dict[Sign, str]:
        """Return the signs of numbers in files that have this one's separator, or all if it is no file."""
        return self.by_separator.setdefault(batch.separator, {}) if batch.origin else self.signs

    def look(self, kind: Kind | None, text: pl.Series, batch: Batch, date_format: str | None) -> None:
        """Find the signs in text of this kind. The first values often settle a question, and spare the rest."""
        parts = (text.head(SAMPLE), text)[: 1 + (len(text) > SAMPLE)]
        if kind == "date" and (date_format or not all(part.str.contains(_YEAR_FIRST).all() for part in parts)):
            distinct = narrowed(text.gather(firsts := text.arg_unique()).drop_nulls())
            self.years |= short_years(distinct, date_format)
            self.note(*[Sign.LOOSE] * distinct.str.contains(_LOOSE).any())
            if not self.has(Sign.YEAR_LAST):
                self.leads |= (leads := leading_years(distinct)) or set()
                self.note(*[Sign.YEAR_LAST] * (leads is None))
            if date_format and parse_formatted(distinct, date_format).count():
                self.note(Sign.FORMATTED)
            if not self.has(*ORDERS):
                self._find(_DATE_SIGNS, text, firsts, batch)
        for part in parts if kind == "number" else ():
            if not self.has(Sign.SUM):
                self._look_for_bands(part)
            alike = Clues(signs=self.signs_like(batch))
            if not alike.has(*MARKS) and part.str.join("\n").str.contains(_NOT_PLAIN).item():
                dull = "|".join([_PLAIN, *(pattern for sign, pattern in _DULL.items() if alike.has(sign))])
                alike._find(_NUMBER_SIGNS, text, (~part.str.contains(dull)).arg_true(), batch)
                self.signs = alike.signs | self.signs

    def _look_for_bands(self, text: pl.Series) -> None:
        is_band = text.str.contains(BAND)
        others = text.filter(~is_band & ~text.str.contains(_OPEN_BAND)).unique()
        has_sums = any(own in PADDED_NIL or looks_like_number(tidy(own)) for own in others)
        self.note(*[Sign.BAND] * is_band.any(), *[Sign.SUM] * has_sums)

    def look_for_places(self, text: pl.Series, is_folder: bool = False) -> None:
        """Find whether "NA" is a level of text from a file. In a folder's name it is, as Hive spells gaps otherwise."""
        if is_folder or not _PLACES.isdisjoint(text.gather_every(max(1, len(text) // _KEYS)).to_list()):
            self.note(Sign.PLACE)
        if not self.has(Sign.NA) and (text == "NA").any():
            self.note(Sign.NA, *[Sign.NA_AS_GAP] * (not self.has(Sign.PLACE)))

    @property
    def na_is_place(self) -> bool:
        return self.has(Sign.NA) and self.has(Sign.PLACE) and not self.has(Sign.TYPED)

    def count_unread(self, text: pl.Series, rows: pl.Series, batch: Batch, roles: Roles) -> None:
        self._find(_NUMBER_SIGNS | {Sign.UNREAD: pl.first().is_not_null()}, text, rows, batch)
        self.rows += count_kinds(text.gather(rows), roles)
        self.unread += len(rows)

    def count_dashes(self, text: pl.Series, numbers: pl.Series, column: Column) -> None:
        if numbers.null_count() > text.null_count():
            unlisted = [dash for dash in DASHES if dash not in (column.na_values or ())]
            self.dashes += int(as_text(text.filter(numbers.is_null())).str.strip_chars().is_in(unlisted).sum())

    def verdict(self, rows: Counter[Kind]) -> Kind:
        """Decide the kind of a column that has so many values of each."""
        count = rows[kind := max(rows, key=rows.__getitem__)]
        is_code = kind == "number" and self.has(Sign.CODE, Sign.TYPED) and not self.has(Sign.AMOUNT)
        is_code |= kind == "number" and self.has(Sign.BAND) and not self.has(Sign.SUM)
        return "category" if is_code or self.has(Sign.DECLARED) or count < _SHARES[kind] * rows.total() else kind

    def misreading(self, column: Column) -> str | None:
        """If some values were read otherwise than `column` says, tell how the user could have prevented it."""
        if column.na_values == GAPS_BUT_NA and self.has(Sign.NA_AS_GAP):
            return "set `na_values`"
        if self.has(Sign.DOT_AS_GAP) and column.kind == "category" and not column.coded:
            return "set `na_values`"
        for reading in self.readings - {column}:
            firsts = list(filter(None, [reading.first_year, column.first_year]))
            has_other_mark = (reading.decimal or ".") != (column.decimal or ".")
            if reading.kind != column.kind:
                return "list it under `categorical` or `numeric`"
            if (reading.typed, reading.declared) != (column.typed, column.declared) and self.has(Sign.SPELT):
                return "give it the same type throughout"
            if has_other_mark and self.has(Sign.DOUBTFUL_POINT, Sign.DOUBTFUL_COMMA, Sign.PARSED):
                return "set `decimal`"
            if bool(reading.day_first) != bool(column.day_first) and self.has(Sign.DOUBTFUL_DATE):
                return "set `date_format`"
            if any(len({first + (year - first) % 100 for first in firsts}) > 1 for year in self.years):
                return "write its years with four digits"
        return None

    def refuse_doubts(self, column: Column) -> None:
        """Raise an error if some values contradict each other, are ambiguous or could not be read."""
        start, signs = f"column {column.name!r} has", self.signs
        if column.kind in _DOUBTS and not column.is_settled:
            (one, other), doubtful = _DOUBTS[column.kind]
            if one in signs and other in signs:
                raise InputError(f"{start} {signs[one]} but {signs[other]}: write them alike, or see `categorical`")
            if doubtful in signs:
                raise InputError(f"{start} {signs[doubtful]}, where {DOUBTS[column.kind]}")
        if column.kind != "category" and Sign.UNREAD in signs and not column.lenient:
            raise InputError(f"{start} {signs[Sign.UNREAD]}, {_SLIPS[column.kind]}")

    def year_may_lead(self, column: Column) -> bool:
        """Say whether dates such as 19-03-25 can be read from either end, and do not plainly start with days."""
        is_open = column.kind == "date" and not (column.date_format or self.has(Sign.YEAR_LAST))
        return is_open and 0 < len(self.leads) < max(_DAYS_OF_A_MONTH, len(self.years))

    def refuse_leading_years(self, column: Column) -> None:
        if self.year_may_lead(column) and len(self.years) >= _DAYS_OF_A_MONTH:
            raise InputError(
                f"column {column.name!r} has dates with three parts of two digits, and the last varies like a day, so "
                "the year may come first or last: set `date_format`, as in '%y-%m-%d' or '%d-%m-%y'"
            )

    def statements(self, column: Column) -> Iterator[str]:
        """State whatever the user might not expect of how the column was read."""
        if column.kind == "category" and 2 * self.rows["number"] > self.rows.total():
            yield "Read as categories, though most levels are numbers (see `numeric`)"
        if column.kind == "number" and self.unread:
            yield f"Values read as gaps for not being numbers, {self.unread:,} in all"
        if column.kind == "number" and self.dashes:
            yield f"Lone dashes read as gaps and not as zeros, {self.dashes:,} in all"
        if column.decimal == "," and self.has(Sign.COMMA, Sign.DOUBTFUL_POINT, Sign.DOUBTFUL_COMMA):
            yield "Read with a decimal comma"
        if column.decimal == "." and self.has(Sign.DOUBTFUL_POINT) and not self.has(Sign.POINT):
            yield "Read with a decimal point, though it may group thousands (see `decimal`)"
        if column.na_values == GAPS_BUT_NA:
            yield "'NA' is read as a level, and not as a gap (see `na_values`)"
        if column.kind == "date":
            yield "Dates are counted in days since 1970"
        if column.kind == "number" and self.has(Sign.CLOCK):
            yield "Durations and times of day are counted in seconds"
        if column.day_first is not None and self.has(Sign.DOUBTFUL_DATE):
            yield f"Read with the {'day' if column.day_first else 'month'} first"
        if self.year_may_lead(column):
            yield "Read with the year last, though it may come first (see `date_format`)"
        if column.first_year:
            yield f"Years of two digits are read as {column.first_year} to {column.first_year + 99}"

    def _find(self, tests: dict[Sign, pl.Expr], text: pl.Series, rows: pl.Series, batch: Batch) -> None:
        """Note the first of these rows to show each sign that is new."""
        if len(rows) and (wanted := [sign for sign in tests if sign not in self.signs]):
            firsts = (tests[sign].arg_true().first().alias(sign.name) for sign in wanted)
            for sign, first in zip(wanted, narrowed(text.gather(rows)).to_frame().select(firsts).row(0), strict=True):
                if first is not None:
                    self.signs[sign] = f"{text[rows[first]]!r:.60} in {batch.place(rows[first])}"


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
    values = [tidy(value) if value and not value.isascii() else (value or "").strip() for value in sample]
    kinds, dates = Counter[Kind](), _dates_among(values, roles.date_format)
    are_truths = True
    for value, count in zip(values, sample.values(), strict=True):
        if value.lower() not in BLANKS and value not in (roles.na_values or ()):
            kinds["date" if value in dates else _kind_of(value)] += count * step
            are_truths = are_truths and tidy(value) in TRUTH
    if are_truths and kinds["boolean"]:  # one program has written True where another wrote 1
        kinds["boolean"] += kinds.pop("number", 0)
    return +kinds


def _dates_among(values: list[str], date_format: str | None) -> set[str]:
    """Only the calendar tells a date from a version number. Either the day or the month may come first."""
    unread = candidates = set(values if date_format else filter(looks_like_date, values))
    for day_first in (False, True):
        if unread:
            text = pl.Series(list(unread))
            unread = set(text.filter(parse_dates(text, day_first, None, date_format).is_null()))
    return candidates - unread


def _kind_of(value: str) -> Kind:
    return "number" if looks_like_number(value) else "boolean" if value.lower() in ("true", "false") else "category"
