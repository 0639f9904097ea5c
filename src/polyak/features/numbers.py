"""Numbers as people write them: decimal commas, grouped thousands, currencies and percentages."""

import re

import polars as pl

from polyak.features.levels import narrowed


def _number_pattern(mark: str, grouping: str) -> str:
    whole = rf"[1-9][0-9]{{0,2}}(?:[{grouping} '’\u00a0\u202f][0-9]{{3}})+|[0-9]+"
    digits = rf"(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    amount = rf"(?:[$€£¥]\s?-?)?{digits}(?:\s?[$€£¥%])?"
    return rf"^(?:[+−-]?{amount}|{amount}-|\({amount}\))$"


NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
looks_like_number = re.compile("|".join(NUMBER_PATTERNS.values())).match
_VALUE = pl.first()


def parse_numbers(text: pl.Series, mark: str) -> pl.Series:
    """Return the numbers, with null where there is none."""
    numbers = text if mark == "." else text.str.replace(".", "?", literal=True).str.replace(",", ".", literal=True)
    numbers = numbers.cast(pl.Float64, strict=False)
    if numbers.null_count() == text.null_count():
        return numbers
    rows = numbers.is_null().arg_true()
    if not len(rows := rows.filter(text.gather(rows).str.contains(r"\d"))):
        return numbers
    signed = _VALUE.str.replace(r"^[(−](.*)|(.*)-$", "-$1$2")  # accountants write (5) and 5-
    bare = signed.str.replace_all(rf"[^0-9eE{mark}-]", "").str.replace(",", ".")
    bare = pl.when(_VALUE.str.ends_with("%")).then(bare + "e-2").otherwise(bare)
    dressed = pl.when(_VALUE.str.contains(NUMBER_PATTERNS[mark])).then(bare).cast(pl.Float64, strict=False)
    return numbers.scatter(rows, narrowed(text.gather(rows)).to_frame().select(dressed).to_series())
