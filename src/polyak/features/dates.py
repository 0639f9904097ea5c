"""Dates and timestamps in their common spellings, as days since 1970 in UTC."""

import datetime
import re
from collections.abc import Collection

import polars as pl

from polyak.errors import InputError

_YEAR_FIRST = r"[0-9]{4}[-/.][0-9]{1,2}[-/.][0-9]{1,2}"
# A short year needs slashes or full pairs of digits, or version numbers would pass for dates.
_YEAR_LAST = r"[0-9]{1,2}[-/.][0-9]{1,2}[-/.][0-9]{4}|[0-9]{1,2}/[0-9]{1,2}/[0-9]{2}|(?:[0-9]{2}[-.]){2}[0-9]{2}"
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_NAMED = rf"(?:[0-9]{{1,2}}[-/. ]+{_MONTH}|{_MONTH}[-/. ]+[0-9]{{1,2}})[-/., ]+(?:[0-9]{{4}}|[0-9]{{2}})"
_TIME = (
    r"(?P<hour>[01]?[0-9]|2[0-4]):(?P<minute>[0-5][0-9])(?::(?P<second>[0-6][0-9](?:\.[0-9]+)?))? ?(?P<half>[ap]m)?"
    r" ?(?:z|utc|gmt|(?P<sign>[+-])(?P<zone_hour>[0-9]{2}):?(?P<zone_minute>[0-9]{2})?)?"
)
_PATTERN = rf"(?i)^(?P<date>{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED})(?:[t, ]+{_TIME})?$"
_SHORT_YEAR = r"^\w{1,2}[-/. ]+\w+[-/., ]+([0-9]{2})(?:[tT, ]|$)|^\pL+[-/. ]+[0-9]{1,2}[-/., ]+([0-9]{2})(?:[tT, ]|$)"
_CLOCK = r"^ *(?:(-?[0-9]+) days?,? \+?)?([0-9]+):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))? *$"
_USUAL_FIRST_YEAR = 1970  # of the hundred years in which most software puts a year of two digits

looks_like_date = re.compile(_PATTERN).match


def parse_dates(text: pl.Series, day_first: bool, first_year: int | None, date_format: str | None) -> pl.Series:
    """Return the days, or null for what is no date. A year of two digits falls in the hundred from `first_year`."""
    first_year = first_year or _USUAL_FIRST_YEAR
    parts = text.str.extract_groups(_PATTERN).struct.unnest()
    date = pl.col("date")
    dashed = date.str.replace_all(r"[-/., ]+", "-").str.replace(r"([A-Za-z]{3})[A-Za-z]*", "$1")
    dotted = date.str.contains(".", literal=True)  # nobody writes 12.31.2024
    parts = parts.with_columns(date=dashed, day_first=dotted | day_first)
    year = date.str.extract(r"^\w{1,3}-\w+-([0-9]{2})$").cast(pl.Int32)
    widened = date.str.head(-2) + (first_year + (year - first_year) % 100).cast(pl.String)
    parts = parts.with_columns(date=pl.coalesce(widened, date))
    numbered = pl.when("day_first").then(_days("%d-%m-%Y")).otherwise(_days("%m-%d-%Y"))
    year_last = pl.coalesce(numbered, _days("%d-%b-%Y"), _days("%b-%d-%Y"))
    days = pl.when(date.str.contains("^[0-9]{4}")).then(_days("%Y-%m-%d")).otherwise(year_last)
    found = parts.select(days + _time_of_day()).to_series()
    if date_format is None:
        return found
    stated = parse_formatted(text, date_format)
    if "%y" in date_format:
        stated = stated.dt.offset_by(((stated.dt.year() - first_year) // 100 * -100).cast(pl.String) + "y")
    return days_since_1970(stated).fill_null(found)


def parse_formatted(text: pl.Series, date_format: str) -> pl.Series:
    try:
        dates = text.str.to_datetime(date_format.replace(".%f", "%.f"), time_unit="us", strict=False)
    except pl.exceptions.PolarsError as error:
        raise InputError(f"`date_format` {date_format!r} cannot be used: {str(error).splitlines()[0]}") from None
    return dates.set((dates.dt.year() < 100).fill_null(False), None)  # %Y is no licence for two digits


def parse_clocks(text: pl.Series) -> pl.Series:
    """Return the seconds in times of day and durations, such as "14:30" and "2 days 01:00:00", or else null."""
    days, hours, minutes, seconds = text.str.extract_groups(_CLOCK).struct.unnest().cast(pl.Float64)
    return 60 * (60 * (24 * days.fill_null(0) + hours) + minutes) + seconds.fill_null(0)


def short_years(text: pl.Series, date_format: str | None) -> set[int]:
    """Find the years that are written with two digits."""
    years = list(text.str.extract_groups(_SHORT_YEAR).struct.unnest())
    if date_format and "%y" in date_format:
        years = [parse_formatted(text, date_format).dt.year() % 100]
    return {int(year) for some in years for year in some.drop_nulls().unique()}


def hundred_years(short: Collection[int]) -> int:
    """Choose the first of the hundred years that these stand for, centred on them to leave room for new data.

    None of them is taken to be in the future, unless that would tear them apart, as it would the years 20 to 45.
    """
    firsts = (datetime.date.today().year - 99, _USUAL_FIRST_YEAR)
    readings = [[first + (year - first) % 100 for year in short] for first in firsts]
    years = min(readings, key=lambda years: max(years) - min(years))
    return (min(years) + max(years)) // 2 - 49


def days_since_1970(dates: pl.Series) -> pl.Series:
    if dates.dtype == pl.Date:
        return dates.to_physical().cast(pl.Float64)
    days, microseconds = dates.dt.epoch("us") // 86_400_000_000, dates.dt.epoch("us") % 86_400_000_000
    return days + microseconds / 1e6 / 86_400  # rounded as `parse_dates` rounds, so files and frames agree


def _days(layout: str) -> pl.Expr:
    return pl.col("date").str.to_date(layout, strict=False).to_physical().cast(pl.Float64)


def _time_of_day() -> pl.Expr:
    hour, minute, second, zone_hour, zone_minute = (
        pl.col(part).cast(pl.Float64).fill_null(0) for part in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    half = pl.col("half").str.to_lowercase()
    hour = pl.when(half == "am").then(hour % 12).when(half == "pm").then(hour % 12 + 12).otherwise(hour)
    zone = pl.when(pl.col("sign") == "-").then(-1).otherwise(1) * (60 * zone_hour + zone_minute)
    return (60 * (60 * hour + minute - zone) + second) / 86_400
