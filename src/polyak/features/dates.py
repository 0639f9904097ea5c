"""Dates and timestamps in their common spellings, as days since 1970 in UTC."""

import datetime
import re
from collections.abc import Collection
from contextlib import suppress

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
_TIME_FIELDS = ("hour", "minute", "second", "zone_hour", "zone_minute")
_PATTERN = rf"(?i)^(?P<date>{_YEAR_FIRST}|{_YEAR_LAST}|{_NAMED})(?:[t, ]+{_TIME})?$"
_SHORT_YEAR = (
    r"^\w{1,2}[-/. ]+\w+[-/., ]+([0-9]{2})(?:[tT, ]|$)|^[^\W\d]+[-/. ]+[0-9]{1,2}[-/., ]+([0-9]{2})(?:[tT, ]|$)"
)
_YEAR_AT_EITHER_END = r"^([0-9]{2})[-/.](?:0[1-9]|1[0-2])[-/.](?:0[1-9]|[12][0-9]|3[01])\b"
_CLOCK = r"^ *(?:(-?[0-9]+) days?,? \+?)?([0-9]+):([0-5][0-9])(?::([0-5][0-9](?:\.[0-9]+)?))? *$"
_USUAL_FIRST_YEAR = 1970  # of the hundred years in which most software puts a year of two digits
MILLISECONDS_A_DAY = 86_400_000  # days in a float64 keep no finer time exactly
MICROSECONDS_A_DAY = 1000 * MILLISECONDS_A_DAY
EPOCH = datetime.datetime(1970, 1, 1)
MONTHS = ["Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec"]
# How Python's `strptime` writes the directives that only Polars knows.
_DIRECTIVES = {
    "%F": "%Y-%m-%d", "%T": "%H:%M:%S", "%R": "%H:%M", "%D": "%m/%d/%y", "%e": "%d", "%k": "%H", "%l": "%I", "%h": "%b",
    "%P": "%p", "%.f": ".%f", "%:z": "%z", "%#z": "%z", "%+": "%Y-%m-%dT%H:%M:%S.%f%z", "%B": "%b",
}  # fmt: skip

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


def parse_date(text: str, day_first: bool, first_year: int | None, date_format: str | None) -> float | None:
    """Do for one value what `parse_dates` does for many."""
    first_year = first_year or _USUAL_FIRST_YEAR
    if date_format and (stated := _parse_one_formatted(text, date_format)):
        if "%y" in date_format:
            stated = stated.replace(year=first_year + (stated.year - first_year) % 100)
        return days_of(stated)
    if not (parts := looks_like_date(text)):
        return None
    fields = re.split(r"[-/., ]+", parts["date"])
    if len(fields[0]) == 4 and fields[0].isdigit():
        year, month, day = fields
    elif fields[0].isdigit() and (day_first or "." in parts["date"] or not fields[1].isdigit()):
        day, month, year = fields
    else:
        month, day, year = fields
    try:
        date = datetime.datetime(
            first_year + (int(year) - first_year) % 100 if len(year) == 2 else int(year),
            int(month) if month.isdigit() else MONTHS.index(month[:3].title()) + 1,
            int(day),
        )
    except ValueError:
        return None
    hour, minute, second, zone_hour, zone_minute = (float(parts[field] or 0) for field in _TIME_FIELDS)
    hour = hour % 12 + 12 * (parts["half"].lower() == "pm") if parts["half"] else hour
    zone = (-1 if parts["sign"] == "-" else 1) * (60 * zone_hour + zone_minute)
    return (date - EPOCH).days + (60 * (60 * hour + minute - zone) + second) / 86_400


def orders_of(text: str) -> list[bool]:
    """List the values of `day_first` under which a date such as 01/02/2024 is possible, if they would differ."""
    if not (fields := re.match(r"\s*([0-9]{1,2})[-/]([0-9]{1,2})[-/]", text)) or int(fields[1]) == int(fields[2]):
        return []
    return [day_first for day_first, month in ((True, fields[2]), (False, fields[1])) if int(month) <= 12]


def _parse_one_formatted(text: str, date_format: str) -> datetime.datetime | None:
    layout = re.sub(r"%[-_0]?([.:#]?)[369]?(.)", lambda m: _DIRECTIVES.get(f"%{m[1]}{m[2]}", f"%{m[2]}"), date_format)
    if layout == "%s":
        return EPOCH + datetime.timedelta(seconds=int(text)) if re.fullmatch("-?[0-9]{1,11}", text) else None
    text = re.sub(rf"(?i)\b{_MONTH}", lambda name: name[0][:3], text)  # Polars takes a month's name in either form
    for own in dict.fromkeys([layout, layout.replace(".%f", "")]):  # and lets a fraction of a second be absent
        with suppress(ValueError):
            return datetime.datetime.strptime(text, own)
    return None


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


def parse_clock(text: str) -> float | None:
    """Do for one value what `parse_clocks` does for many."""
    if not (fields := re.match(_CLOCK, text)):
        return None
    days, hours, minutes, seconds = map(float, fields.groups("0"))
    return 60 * (60 * (24 * days + hours) + minutes) + seconds


def short_year(text: str) -> int | None:
    """Find the year of one date, if it is written with two digits."""
    found = re.match(_SHORT_YEAR, text)
    return None if found is None else int(found[1] or found[2])


def short_years(text: pl.Series, date_format: str | None) -> set[int]:
    """Find the years that are written with two digits."""
    years = list(text.str.extract_groups(_SHORT_YEAR).struct.unnest())
    if date_format and "%y" in date_format:
        years = [parse_formatted(text, date_format).dt.year() % 100]
    return {int(year) for some in years for year in some.drop_nulls().unique()}


def leading_years(text: pl.Series) -> set[int] | None:
    """Find the years of dates such as 19-03-25 if they came first, or return None if some date rules that out."""
    years = text.filter(text.str.contains(_PATTERN)).str.extract(_YEAR_AT_EITHER_END)
    return None if years.has_nulls() else set(map(int, years.unique()))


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
    days, microseconds = dates.dt.epoch("us") // MICROSECONDS_A_DAY, dates.dt.epoch("us") % MICROSECONDS_A_DAY
    return days + microseconds / 1e6 / 86_400  # rounded as `parse_dates` rounds, so files and frames agree


def days_of(date: datetime.date) -> float:
    """Do for one value what `days_since_1970` does for many. A time with no zone is in UTC."""
    if not isinstance(date, datetime.datetime):
        return float((date - EPOCH.date()).days)
    since = date - (EPOCH if date.utcoffset() is None else EPOCH.replace(tzinfo=datetime.UTC))
    return since.days + (since.seconds * 1_000_000 + since.microseconds) / 1e6 / 86_400


def _days(layout: str) -> pl.Expr:
    return pl.col("date").str.to_date(layout, strict=False).to_physical().cast(pl.Float64)


def _time_of_day() -> pl.Expr:
    hour, minute, second, zone_hour, zone_minute = (
        pl.col(field).cast(pl.Float64).fill_null(0) for field in _TIME_FIELDS
    )
    half = pl.col("half").str.to_lowercase()
    hour = pl.when(half == "am").then(hour % 12).when(half == "pm").then(hour % 12 + 12).otherwise(hour)
    zone = pl.when(pl.col("sign") == "-").then(-1).otherwise(1) * (60 * zone_hour + zone_minute)
    return (60 * (60 * hour + minute - zone) + second) / 86_400
