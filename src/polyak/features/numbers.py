"""Numbers as people write them: decimal commas, grouped thousands, currencies and percentages."""

import re

import polars as pl

from polyak.features.levels import narrowed


def _number_pattern(mark: str, grouping: str) -> str:
    whole = rf"[1-9][0-9]{{0,2}}(?:[{grouping} '’\u00a0\u202f][0-9]{{3}})+|[0-9]+"
    whole += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" * (grouping == ",")  # India writes 12,34,567
    digits = rf"(?:(?:{whole})(?:[{mark}][0-9]*)?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    amount = rf"(?:[$€£¥]\s?-?)?{digits}(?:\s?[$€£¥%])?"
    return rf"^(?:[+−-]?{amount}|{amount}-|\({amount}\))$"


NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
looks_like_number = re.compile("|".join(NUMBER_PATTERNS.values())).match
_PROBE = 100  # values that tell whether a column is likely to be whole numbers; only its speed depends on this
_DRESSING = "$€£¥() \t\u00a0\u202f'’+−,."


def parse_numbers(text: pl.Series, mark: str) -> pl.Series:
    """Return the numbers, with null where there is none."""
    numbers = _bare_numbers(text, mark)
    if numbers.null_count() == text.null_count():
        return numbers
    rows = numbers.is_null().arg_true()
    dressed = text.gather(rows)
    if not (fits := dressed.str.contains(NUMBER_PATTERNS[mark])).all():
        fits = (dressed := narrowed(dressed)).str.contains(NUMBER_PATTERNS[mark])
    rows, dressed = rows.filter(fits), dressed.filter(fits)
    if not len(rows):
        return numbers
    changes = dict.fromkeys(_DRESSING, "") | {mark: ".", "%": "e-2"}
    sizes = dressed.str.strip_chars("-").str.replace_many(changes).cast(pl.Float64, strict=False).abs()
    is_negative = dressed.str.contains(r"^[(−-]|[^eE]-|-$")  # accountants write (5) and 5-
    return numbers.scatter(rows, (-sizes).zip_with(is_negative, sizes))


def _bare_numbers(text: pl.Series, mark: str) -> pl.Series:
    """Parse the numbers that have nothing but digits, a sign and a decimal mark, which is quick."""
    if mark == ".":
        return text.cast(pl.Float64, strict=False)
    if not text.head(_PROBE).str.contains(",", literal=True).any():
        return text.cast(pl.Int64, strict=False).cast(pl.Float64)
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    has_points = "." in text.str.join().item()  # one long search is much quicker than many short ones
    return numbers.set(text.str.contains(".", literal=True), None) if has_points else numbers
