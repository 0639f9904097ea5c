"""The pieces of an SQL expression. Names and text from the data enter only through `identifier` and `text`."""

import math
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from polyak.errors import InputError

ZERO, ONE = "0e0", "1e0"
_LONGEST_CHAIN = 100  # of terms added in a row, as both databases refuse an expression that is 1,000 deep


class Numeric(NamedTuple):
    """How a number is read from a row."""

    value: str  # which means something only if the row has no gap and is readable
    is_gap: str
    is_readable: str


def guarded(numbers: Sequence[Numeric], value: str, at_gap: str) -> str:
    """Give a value that depends on some numbers. It is NULL if one of them cannot be read."""
    if not numbers:
        return value
    is_gap, is_readable = any_of(own.is_gap for own in numbers), all_of(own.is_readable for own in numbers)
    return case([(is_gap, at_gap), (is_readable, value)])


def number(value: float) -> str:
    """An exponent makes it a float, where a database would otherwise take it for a decimal of limited precision."""
    if not math.isfinite(value):
        return "NULL"
    written = repr(float(value) + 0.0).removesuffix(".0")
    written += "e0" * ("e" not in written)
    return f"({written})" if written[0] == "-" else written


def is_number(value: str) -> bool:
    return bool(re.fullmatch(r"\(?-?[0-9.]+e[-+]?[0-9]+\)?", value))


def identifier(name: str) -> str:
    return _quoted(name, '"')


def text(value: str) -> str:
    return _quoted(value, "'")


def _quoted(value: str, quote: str) -> str:
    if "\0" in value or not (value or quote == "'"):
        raise InputError(f"SQL cannot hold the {'text' if value else 'name'} {value!r:.60}")
    return quote + value.replace(quote, 2 * quote) + quote


def real(value: str) -> str:
    return f"CAST({value} AS DOUBLE PRECISION)"


def as_text(value: str) -> str:
    return f"CAST({value} AS VARCHAR)"


def is_among(value: str, words: Iterable[str]) -> str:
    return f"{value} IN ({', '.join(map(text, sorted(words)))})"


def any_of(tests: Iterable[str]) -> str:
    return _joined(" OR ", list(dict.fromkeys(tests)))


def all_of(tests: Iterable[str]) -> str:
    return _joined(" AND ", list(dict.fromkeys(tests)))


def total(terms: Sequence[str], separator: str = " + ") -> str:
    while len(terms) > _LONGEST_CHAIN:
        terms = [_joined(separator, terms[k : k + _LONGEST_CHAIN]) for k in range(0, len(terms), _LONGEST_CHAIN)]
    return _joined(separator, terms)


def _joined(separator: str, parts: Sequence[str]) -> str:
    return parts[0] if len(parts) == 1 else f"({separator.join(parts)})"


def case(branches: Iterable[tuple[str, str]], otherwise: str | None = None, of: str = "") -> str:
    """Each branch has a test, or a value for `of` to equal, and its result."""
    whens = (f"WHEN {test} THEN {result}" for test, result in branches)
    return " ".join(filter(None, ["CASE", of, *whens, otherwise and f"ELSE {otherwise}", "END"]))
