"""How a column is read, going by the first value that a single row gives it. `schema` does this for a table."""

import datetime
import re
from contextlib import suppress
from typing import Any

from msgspec import structs

from polyak.errors import InputError
from polyak.features.columns import BAND, BLANKS, DOT, Column, Kind
from polyak.features.dataset import Roles
from polyak.features.dates import parse_date
from polyak.features.levels import GAP, tidy
from polyak.features.schema import is_named_code
from polyak.features.units import units_of
from polyak.io.arrays import plain_value
from polyak.io.numbers import looks_like_number
from polyak.io.widths import narrow

_is_whole, _has_leading_zero = re.compile(r"[+-]?[0-9]+").fullmatch, re.compile(r"0[0-9]+").fullmatch
_is_band = re.compile(BAND).match


def column_for(name: str, value: Any, roles: Roles, is_untyped: bool) -> Column | None:
    """Return None for a gap. A row is untyped if all its values are text, as those of a CSV reader are."""
    na_values = None if roles.na_values is None else tuple(roles.na_values)
    category, value = Column(name, "category", na_values=na_values, typed=not is_untyped), plain_value(value)
    if is_untyped and (not isinstance(value, str) or tidy(value) in (GAP, DOT) or _is_whole(tidy(value))):
        category = structs.replace(category, coded=True)
    if name in roles.categorical:
        return category
    timed = isinstance(value, datetime.time | datetime.timedelta)
    if name in roles.numeric:
        column = Column(name, "number", roles.decimal, na_values=na_values, lenient=True, clock=True, timed=timed)
        return with_unit(column, value)
    if value is None or (isinstance(value, str) and (category.level(value) == GAP or not tidy(value))):
        return None
    if is_blank(value):
        return None if is_untyped else category
    kind = (
        _kind_of_text(name, narrow(value), roles, is_untyped) if isinstance(value, str) else _kind(name, value, roles)
    )
    if kind == "category":
        return category
    own: dict[str, dict[str, Any]] = {"date": {"date_format": roles.date_format}, "number": {"decimal": roles.decimal}}
    return with_unit(Column(name, kind, na_values=na_values, clock=timed, timed=timed, **own.get(kind, {})), value)


def with_unit(column: Column, value: Any) -> Column:
    """Give a column of numbers the currency or percent sign of this value, if it has one."""
    is_amount = column.kind == "number" and isinstance(value, str) and looks_like_number(narrow(value))
    return structs.replace(column, unit=units[0]) if is_amount and (units := units_of(value)) else column


def is_blank(value: Any) -> bool:
    """Say whether this would be a gap among numbers."""
    return tidy(value).lower() in BLANKS if isinstance(value, str) else plain_value(value) is None


def is_doubtful(value: Any) -> bool:
    """Say whether this is a level in one column, but a gap or a negative amount in a column that has numbers."""
    return is_blank(value) or (isinstance(value, str) and bool(_is_band(value)))


def _kind(name: str, value: Any, roles: Roles) -> Kind:
    if isinstance(value, list | tuple | set | dict):
        raise InputError(
            f"column {name!r} holds a {type(value).__name__}, which cannot be fitted: list it under `drop`"
        )
    if isinstance(value, bool):
        return "boolean"
    if isinstance(value, datetime.date):
        return "date"
    with suppress(TypeError, ValueError, OverflowError):
        if value == int(value):
            return _kind_of_text(name, str(int(value)), roles, True)
    return "category" if isinstance(value, bytes) else "number"


def _kind_of_text(name: str, text: str, roles: Roles, is_untyped: bool) -> Kind:
    """Whole numbers are codes if their name, a leading zero or their being the only text in a row says so."""
    if any(parse_date(text, day_first, None, roles.date_format) is not None for day_first in (False, True)):
        return "date"
    if _is_band(text):
        return "category"
    if _is_whole(text):
        return "category" if is_named_code(name) or _has_leading_zero(text) or not is_untyped else "number"
    return "number" if looks_like_number(text) else "boolean" if text.lower() in ("true", "false") else "category"
