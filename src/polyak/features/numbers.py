"""Numbers as people write them: decimal commas, grouped thousands, currencies, percentages and gaps."""

import re
from collections.abc import Iterable, Mapping, Sequence

import polars as pl

from polyak.features.levels import MISSING

# These also mean "no value" among numbers and dates, but may be real levels of a category.
BLANKS = MISSING | {"none", "nil", "missing", "-", "--", "–", "—", "."}


def _number_pattern(mark: str, grouping: str) -> str:
    whole = rf"[1-9][0-9]{{0,2}}(?:[{grouping} '’\u00a0\u202f][0-9]{{3}})+|[0-9]+"
    digits = rf"(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    amount = rf"(?:[$€£¥]\s?-?)?{digits}(?:\s?[$€£¥%])?"
    return rf"^(?:[+−-]?{amount}|{amount}-|\({amount}\))$"


_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_WITH_POINT, _WITH_COMMA = (re.compile(pattern).match for pattern in _PATTERNS.values())


def present(values: Iterable[str | None]) -> list[str]:
    """The values that are not some spelling of a gap, without their padding."""
    stripped = (value.strip() for value in values if value is not None)
    return [value for value in stripped if value.lower() not in BLANKS]


def mostly_numbers(values: Sequence[str]) -> bool:
    """Whether nine in ten are numbers. The rest are then more likely slips than levels, and are worth an error."""
    return bool(values) and sum(bool(_WITH_POINT(v) or _WITH_COMMA(v)) for v in values) >= 0.9 * len(values)


def decimal_marks(samples: Mapping[str, Iterable[str | None]]) -> dict[str, str]:
    """Each column's decimal mark. "1,234" fits either, so a column of such values follows the other columns."""
    own = {}
    for name, sample in samples.items():
        values = present(set(sample))
        points, commas = (sum(map(bool, map(fits, values))) for fits in (_WITH_POINT, _WITH_COMMA))
        if points != commas and mostly_numbers(values):
            own[name] = "." if points > commas else ","
    shown = set(own.values())
    return dict.fromkeys(samples, shown.pop()) if len(shown) == 1 else own


def parse_numbers(text: pl.Series, mark: str | None) -> tuple[pl.Series, pl.Series]:
    """The numbers, null where there is none, and which of the values were neither a number nor a gap."""
    numbers = text if mark != "," else text.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
    numbers = numbers.cast(pl.Float64, strict=False)
    odd = numbers.is_null() & text.is_not_null()
    if not odd.any():
        return numbers, odd
    rows = odd.arg_true()
    rest = text.gather(rows).str.strip_chars()
    repaired = _dressed_numbers(rest, mark)
    unread = repaired.is_null() & ~rest.str.to_lowercase().is_in(list(BLANKS))
    return numbers.scatter(rows, repaired), odd.scatter(rows, unread)


def _dressed_numbers(text: pl.Series, mark: str | None) -> pl.Series:
    value = pl.first()
    fits = value.str.contains(_PATTERNS[mark or "."])
    if mark is None:
        fits &= ~value.str.contains(_PATTERNS[","]) | ~value.str.contains(",", literal=True)
    signed = value.str.replace(r"^[(−](.*)|(.*)-$", "-$1$2")  # accountants write (5) and 5-
    bare = signed.str.replace_all(rf"[^0-9eE{mark or '.'}-]", "").str.replace(",", ".")
    bare = pl.when(value.str.ends_with("%")).then(bare + "e-2").otherwise(bare)
    return text.to_frame().select(pl.when(fits).then(bare).cast(pl.Float64, strict=False)).to_series()
