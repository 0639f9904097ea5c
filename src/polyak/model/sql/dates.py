"""Dates in SQL. Databases share no function of dates, so these are worked out from the text of one.

SQLite before 3.46 parses only 100 levels of nesting, so sums are kept flat and the deepest operand comes first.
"""

import re
from datetime import datetime

from polyak.features.columns import Column
from polyak.features.dates import MILLISECONDS_A_DAY
from polyak.model.sql.syntax import all_of, any_of, as_text, case, is_among, number, real, text

_MARCH_OF_YEAR_0 = 719_468  # days before 1970. A year that starts in March has its leap day last.
_CENTURIES = number((_MARCH_OF_YEAR_0 + 0.875) / 36524.25)
_DIGITS = "'0123456789'"
_WIDTHS = {"%Y": "YYYY", "%y": "YY", "%m": "MM", "%d": "DD"}


def days_since_1970(written: str, column: Column) -> tuple[str, str]:
    """Read a date or a timestamp, or its text in digits. Also return the test of whether that works."""
    readings = [_reading(written, layout, column.first_year) for layout in _layouts(column)]
    if column.text:  # only then, since this reading nests more deeply
        readings.insert(-1, _loose_reading(written, column))
    return readings[0][1] if len(readings) == 1 else case(readings), any_of(test for test, _ in readings)


def instant(written: str) -> str:
    """Give every standard spelling of a moment, in any zone, one key: its milliseconds since 1970, as text."""
    is_readable, days = _reading(written, "YYYY-MM-DD")
    return case([(is_readable, as_text(f"CAST(ROUND({days} * {MILLISECONDS_A_DAY}) AS BIGINT)"))])


def instant_of(time: str) -> str:
    return str(round(datetime.fromisoformat(time).timestamp() * 1000))


def calendar(part: str, days: str) -> str:
    """Find the hour, the weekday from 1 for Monday, the month or the year, in UTC."""
    since = f"{days} + {number(0.5 / MILLISECONDS_A_DAY)}"  # times are rounded to milliseconds
    julian = f"CEIL(FLOOR(FLOOR({since}) / 36524.25e0 + {_CENTURIES}) * 0.75e0) + FLOOR({since}) + {_MARCH_OF_YEAR_0}"
    return {  # `julian` counts the days as if every fourth year were a leap year
        "hour": f"MOD(FLOOR(({since}) * 24) + {24 * _MARCH_OF_YEAR_0}, 24)",
        "weekday": f"(MOD(FLOOR({since}) + {_MARCH_OF_YEAR_0 + 2}, 7) + 1)",
        "month": f"(MOD(FLOOR(FLOOR(MOD({julian} + 0.75e0, 365.25e0)) / 30.6e0 + 2.016e0), 12) + 1)",
        "year": f"FLOOR(({julian} + 60) / 365.25e0)",
    }[part]


def seconds(written: str) -> str:
    """Read a time of day or a duration, such as 14:30 or 2 days 01:00:00."""
    colon, has_days = f"INSTR({written}, ':')", f"{written} LIKE '%day%'"
    days = case([(has_days, real(f"SUBSTR({written}, 1, INSTR({written}, ' ') - 1)"))], "0")
    hours = case([(has_days, f"SUBSTR({written}, {colon} - 2, 2)")], f"SUBSTR({written}, 1, {colon} - 1)")
    minutes, rest = _digits(f"SUBSTR({written}, {colon} + 1, 2)"), _digits(f"SUBSTR({written}, {colon} + 4)")
    return f"(60 * (60 * (24 * {days} + {real(hours)}) + {minutes}) + {rest})"


def _layouts(column: Column) -> list[str]:
    """The fit's own layouts come before the standard one, in which a database writes its dates."""
    stated = re.match(r"(?:%[Yymd][-/.]?){2}%[Yymd]", column.date_format or "")
    layouts = [re.sub("%.", lambda found: _WIDTHS[found[0]], stated[0])] if stated else []
    if column.day_first is not None and not column.text:
        layouts += ["DD.MM.YYYY", "DD_MM_YYYY" if column.day_first else "MM_DD_YYYY"]
    usable = (layout for layout in layouts if {*"YMD"} <= {*layout} and (column.first_year or "YYYY" in layout))
    return [*usable, "YYYY_MM_DD"]


def _reading(written: str, layout: str, first_year: int | None = None) -> tuple[str, str]:
    """Return the test of whether text has this layout, and its days if it has."""
    fields = [f"SUBSTR({written}, {layout.index(letter) + 1}, {layout.count(letter)})" for letter in "YMD"]
    year, month, day = map(real, fields)
    days = _days(year if "YYYY" in layout else _widened(year, first_year), month, day)
    at, shape = len(layout) + 2, re.sub("[YMD]", "_", layout)
    tests = [
        any_of([f"{written} LIKE {text(shape)}", f"{written} LIKE {text(shape + '___:__%')}"]),
        f"LTRIM({' || '.join(fields)}, {_DIGITS}) = ''",
        f"{fields[1]} BETWEEN '01' AND '12'",
        *_has_no_half(written),
    ]
    return all_of(tests), f"({_time_of_day(written, at)} + {days})"


def _loose_reading(written: str, column: Column) -> tuple[str, str]:
    """Do the same for dates such as 1/3/24, whose parts are found by the marks between them."""
    from_second = f"LTRIM({written}, {_DIGITS})"
    from_third = f"LTRIM(SUBSTR({from_second}, 2), {_DIGITS})"
    time = f"LTRIM({written}, '0123456789-/.')"
    first, second = (f"RTRIM({own}, '-/.')" for own in (f"SUBSTR({written}, 1, 2)", f"SUBSTR({from_second}, 2, 2)"))
    year = f"SUBSTR({from_third}, 2, LENGTH({from_third}) - LENGTH({time}) - 1)"
    day, month = (second, first) if column.day_first is False else (first, second)
    marks = {True: "-/.", False: "-/", None: "."}[column.day_first]  # nobody puts the month first with points
    mark = f"SUBSTR({from_second}, 1, 1)"
    tests = [
        is_among(mark, marks),
        f"{written} = {' || '.join([first, mark, second, mark, year, time])}",
        f"LTRIM({first} || {second} || {year}, {_DIGITS}) = ''",
        f"LENGTH({year}) IN ({'2, 4' if column.first_year else '4'})",
        is_among(f"LTRIM({month}, '0')", map(str, range(1, 13))),
        f"{day} <> ''",
        any_of([f"{time} = ''", f"{time} LIKE '___:__%'"]),
        *_has_no_half(written),
    ]
    whole_year = real(year)
    if column.first_year:
        whole_year = case([(f"LENGTH({year}) = 2", _widened(whole_year, column.first_year))], whole_year)
    return all_of(tests), f"({_time_of_day(time, 2)} + {_days(whole_year, real(month), real(day))})"


def _days(year: str, month: str, day: str) -> str:
    months = f"({year} * 12 + {month} - 3)"
    leaps = f"FLOOR({months} / 48) - FLOOR({months} / 1200) + FLOOR({months} / 4800)"
    days = f"FLOOR({months} / 12) * 365 + {leaps} + FLOOR(MOD({month} + 9, 12) * 30.6e0 + 0.5e0) + {day}"
    return f"({days} - {_MARCH_OF_YEAR_0 + 1})"


def _widened(short_year: str, first_year: int | None) -> str:
    assert first_year
    return f"(MOD({short_year} + {-first_year % 100}, 100) + {first_year})"


def _has_no_half(written: str) -> list[str]:
    return [f"LOWER({written}) NOT LIKE '%{half}%'" for half in ("am", "pm")]


def _time_of_day(written: str, at: int) -> str:
    hour, minute = (_digits(f"SUBSTR({written}, {start}, 2)") for start in (at, at + 3))
    rest = f"SUBSTR({written}, {at + 5})"  # such as :07.5+02:00
    after = f"LTRIM({rest}, ':.0123456789')"
    second = _digits(f"SUBSTR({written}, {at + 6}, LENGTH(LTRIM({rest}, ':')) - LENGTH({after}))")
    zone = f"TRIM({after}, ' +-ZUTCGMzutcgm')"
    hours, minutes = _digits(f"SUBSTR({zone}, 1, 2)"), _digits(f"LTRIM(SUBSTR({zone}, 3), ':')")
    behind = case([(f"{rest} LIKE '%-%'", "60")], "-60")
    return f"(({minutes} + {hours} * 60) * {behind} + {hour} * 3600 + {minute} * 60 + {second}) / 86400"


def _digits(written: str) -> str:
    """Text that is empty counts as zero."""
    return real(f"'0' || {written}")
