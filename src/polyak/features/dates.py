"""Dates and timestamps in their common spellings, as days since 1970 in UTC."""

import re

import polars as pl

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

looks_like_date = re.compile(_PATTERN).match


def parse_dates(text: pl.Series) -> tuple[pl.Series, pl.Series]:
    """Two readings, null where they fail: with the day before the month in 01/02/2024, and with it after."""
    parts = text.str.strip_chars().str.extract_groups(_PATTERN).struct.unnest()
    date = pl.col("date").str.replace_all(r"[-/., ]+", "-").str.replace(r"([A-Za-z]{3})[A-Za-z]*", "$1")
    parts = parts.with_columns(date, dotted=pl.col("date").str.contains(".", literal=True))
    either = [_days(r"^[0-9]{4}", "%Y-%m-%d"), *_year_last("%d-%b"), *_year_last("%b-%d")]
    day_first, month_first = pl.coalesce(_year_last("%d-%m")), pl.coalesce(_year_last("%m-%d"))
    month_first = pl.when("dotted").then(day_first).otherwise(month_first)  # nobody writes 12.31.2024
    readings = parts.select(
        day_first=pl.coalesce(*either, day_first) + _time_of_day(),
        month_first=pl.coalesce(*either, month_first) + _time_of_day(),
    )
    return readings["day_first"], readings["month_first"]


def days_since_1970(dates: pl.Series) -> pl.Series:
    if dates.dtype == pl.Date:
        return dates.to_physical().cast(pl.Float64)
    days, microseconds = dates.dt.epoch("us") // 86_400_000_000, dates.dt.epoch("us") % 86_400_000_000
    return days + microseconds / 1e6 / 86_400  # rounded as `parse_dates` rounds, so files and frames agree


def _days(shape: str, layout: str) -> pl.Expr:
    date = pl.when(pl.col("date").str.contains(shape)).then("date")
    return date.str.to_date(layout, strict=False).to_physical().cast(pl.Float64)


def _year_last(layout: str) -> list[pl.Expr]:
    return [_days(r"-[0-9]{4}$", f"{layout}-%Y"), _days(r"^\w{1,3}-\w+-[0-9]{2}$", f"{layout}-%y")]


def _time_of_day() -> pl.Expr:
    hour, minute, second, zone_hour, zone_minute = (
        pl.col(part).cast(pl.Float64).fill_null(0) for part in ("hour", "minute", "second", "zone_hour", "zone_minute")
    )
    half = pl.col("half").str.to_lowercase()
    hour = pl.when(half == "am").then(hour % 12).when(half == "pm").then(hour % 12 + 12).otherwise(hour)
    zone = pl.when(pl.col("sign") == "-").then(-1).otherwise(1) * (60 * zone_hour + zone_minute)
    return (60 * (60 * hour + minute - zone) + second) / 86_400
