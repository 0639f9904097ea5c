"""What a column holds, and how its values become numbers."""

import re
from dataclasses import dataclass
from typing import Literal

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.dates import days_since_1970, looks_like_date, parse_dates
from polyak.features.levels import GAP, as_text, factorise, tidy
from polyak.features.numbers import BLANKS, decimal_marks, mostly_numbers, parse_numbers, present
from polyak.io.batch import Batch

Kind = Literal["number", "boolean", "date", "category"]

_SAMPLE = 200
_TRUTH = {"true": 1.0, "false": 0.0, "1": 1.0, "0": 0.0}


@dataclass
class Column:
    name: str
    kind: Kind
    lenient: bool = False  # text that is not a number counts as missing
    day_first: bool | None = None  # how 01/02/2024 is read, once some value has shown it

    def numbers(self, values: pl.Series, batch: Batch) -> pl.Series:
        """The values as float64, with null or NaN for gaps."""
        dtype = values.dtype
        if isinstance(dtype, pl.Float64) and self.kind == "number":
            return values
        if values.null_count() == len(values):
            return pl.repeat(None, len(values), dtype=pl.Float64, eager=True).alias(values.name)
        if isinstance(dtype, pl.String | pl.Categorical | pl.Enum):
            read = {"date": self._dates, "boolean": self._booleans}.get(self.kind, self._numbers)
            return read(as_text(values), batch).alias(values.name)
        is_date = dtype in (pl.Date, pl.Datetime)
        if is_date != (self.kind == "date") or _typed_kind(values) == "category":
            given = values.is_not_nan() if dtype.is_float() else values.is_not_null()
            batch.refuse(given, values, f"but is expected to hold {self.kind}s")
        if is_date:
            return days_since_1970(values)
        if dtype == pl.Time:
            values = values.cast(pl.Duration("ns"))
        if values.dtype == pl.Duration:
            return values.dt.total_microseconds() / 1e6
        return values.cast(pl.Float64)

    def _numbers(self, text: pl.Series, batch: Batch) -> pl.Series:
        mark = batch.marks.get(text.name) or decimal_marks({"": _sample(text)}).get("")
        numbers, unread = parse_numbers(text, mark)
        if unread.any():
            if mark is None:
                either = unread & text.str.contains(r"^[^,0-9]*[0-9]{1,3},[0-9]{3}[^,0-9]*$")
                batch.refuse(either, text, "where the comma may mark decimals or thousands: write it without one")
            if not self.lenient:
                advice = "list the column under `categorical`, or under `numeric` to read such values as missing"
                batch.refuse(unread, text, f"which is not a number like the rest: {advice}")
        return numbers

    def _booleans(self, text: pl.Series, batch: Batch) -> pl.Series:
        codes, distinct = factorise(text)
        truth = tidy(distinct).replace_strict(_TRUTH, default=None, return_dtype=pl.Float64)
        advice = "which is neither true nor false like the rest: list the column under `categorical`"
        batch.refuse(_unread(truth, distinct)[codes], text, advice)
        return truth.gather(codes)

    def _dates(self, text: pl.Series, batch: Batch) -> pl.Series:
        codes, distinct = factorise(text)
        day_first, month_first = parse_dates(distinct)
        if self.day_first is None and day_first.null_count() != month_first.null_count():
            self.day_first = day_first.null_count() < month_first.null_count()
        if self.day_first is None:
            advice = "where either the day or the month may come first: write dates as 2024-01-31"
            batch.refuse((day_first != month_first).fill_null(False).to_numpy()[codes], text, advice)
        days = day_first if self.day_first else month_first
        advice = "which is not a date like the rest: correct it, or list the column under `categorical`"
        batch.refuse(_unread(days, distinct)[codes], text, advice)
        return days.gather(codes)


def recognise(values: pl.Series, batch: Batch) -> Kind | None:
    """What the column holds, or None while it has shown nothing but gaps."""
    if values.null_count() == len(values) or (values.dtype.is_float() and np.isnan(values.to_numpy()).all()):
        return None
    if values.dtype != pl.String and values.name not in batch.packed:
        return _typed_kind(values)
    sample = _sample(values)
    if not sample:
        return None if (tidy(as_text(values.drop_nulls().unique())) == GAP).all() else "category"
    if all(value.lower() in ("true", "false") for value in sample):
        return "boolean"
    if not re.search("[0-9]", "".join(sample)):
        return "category"
    if mostly_numbers(sample):
        # Whoever stores whole numbers as text in a frame means them as codes.
        return "number" if batch.untyped or re.search("[0-9][.,][0-9]", " ".join(sample)) else "category"
    if sum(map(bool, map(looks_like_date, sample))) >= 0.9 * len(sample):
        failures = min(reading.null_count() for reading in parse_dates(pl.Series(sample)))
        return "date" if failures <= 0.5 * len(sample) else "category"
    return "category"


def level_text(values: pl.Series) -> pl.Series:
    """The values in a form that a `Vocabulary` takes."""
    _typed_kind(values)  # which refuses lists and the like
    return values if isinstance(values.dtype, pl.Categorical) else as_text(values)


def refuse_infinite(numbers: pl.Series, batch: Batch) -> None:
    batch.refuse(numbers.is_infinite(), numbers, "but numbers must be finite")


def _typed_kind(values: pl.Series) -> Kind:
    dtype = values.dtype
    if dtype.is_nested() or dtype == pl.Object:
        raise InputError(f"column {values.name!r} holds {dtype} values, which cannot be fitted: list it under `drop`")
    if dtype == pl.Boolean:
        return "boolean"
    if dtype in (pl.Date, pl.Datetime):
        return "date"
    return "number" if dtype.is_numeric() or dtype.is_temporal() else "category"


def _sample(text: pl.Series) -> list[str]:
    """Real values from all over the column."""
    sample = present(text.gather_every(max(1, len(text) // _SAMPLE)).to_list())
    if len(sample) < _SAMPLE // 10 and len(text) >= 2 * _SAMPLE:
        return present(text.unique(maintain_order=True).head(_SAMPLE).to_list())
    return sample


def _unread(numbers: pl.Series, text: pl.Series) -> np.ndarray:
    return (numbers.is_null() & ~text.str.strip_chars().str.to_lowercase().is_in(list(BLANKS))).to_numpy()
