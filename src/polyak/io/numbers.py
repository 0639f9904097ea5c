"""Numbers as people write them: decimal commas, grouped thousands, currencies and percentages."""

import re

import polars as pl

from polyak.io.widths import narrow, narrowed

_NO_CENTS = "--?|–"  # after the decimal mark, as in 25,- or 25.–
# A spreadsheet's accounting formats write zero as a dash. With no currency, only its padding tells it from a gap.
_NIL_AMOUNT = r"[$€£¥]\s*-|-\s*[$€£¥]"
PADDED_NIL = tuple(dash + " " * spaces for dash in ("-", " -") for spaces in range(3, 8))


def _number_pattern(mark: str, grouping: str) -> str:
    whole = rf"[1-9][0-9]{{0,2}}(?:[{grouping} '’\u00a0\u202f][0-9]{{3}})+|[0-9]+"
    whole += "|[1-9][0-9]?(?:,[0-9]{2})+,[0-9]{3}" * (grouping == ",")  # India writes 12,34,567
    digits = rf"(?:(?:{whole})(?:[{mark}](?:{_NO_CENTS}|[0-9]*))?|[{mark}][0-9]+)(?:[eE][+-]?[0-9]+)?"
    amount = rf"(?:[$€£¥]\s?-?)?{digits}(?:\s?[$€£¥%])?"
    return rf"^(?:[+−-]?{amount}|{amount}-|\({amount}\)|[$€£¥]\s?\({digits}\)|{_NIL_AMOUNT})$"


NUMBER_PATTERNS = {".": _number_pattern(".", ","), ",": _number_pattern(",", ".")}
_ADDRESS = r"[0-9]{1,3}(?:\.(?:1[0-9]{2}|2[0-4][0-9]|25[0-5])){3}$"  # 192.168.100.101 is no sign of grouped thousands
looks_like_number = re.compile(f"(?!{_ADDRESS})(?:{'|'.join(NUMBER_PATTERNS.values())})").match
_PROBE = 100  # values that tell whether a column is likely to be whole numbers; only its speed depends on this
_DRESSING = "$€£¥() \t\u00a0\u202f'’+−,."
UNDRESSED = {mark: dict.fromkeys(_DRESSING, "") | {mark: ".", "%": "e-2"} for mark in NUMBER_PATTERNS}
_NEGATIVE = r"^[−-]|\(|[^eE]-"  # accountants write (5) and 5-
_ROUND_SUM, _NIL = f"([.,])(?:{_NO_CENTS})", f"^(?:{_NIL_AMOUNT})$"
_FITS = {mark: re.compile(pattern).match for mark, pattern in NUMBER_PATTERNS.items()}
_TRANSLATIONS = {mark: str.maketrans(changes) for mark, changes in UNDRESSED.items()}


def parse_numbers(text: pl.Series, mark: str) -> pl.Series:
    """Return the numbers, with null where there is none."""
    numbers = _bare_numbers(text, mark)
    if numbers.null_count() == text.null_count():
        return numbers
    rows = numbers.is_null().arg_true()
    dressed = text.gather(rows)
    dressed = dressed.set(dressed.is_in(PADDED_NIL).fill_null(False), "0")
    if not (fits := dressed.str.contains(NUMBER_PATTERNS[mark])).all():
        fits = (dressed := narrowed(dressed)).str.contains(NUMBER_PATTERNS[mark])
    rows, dressed = rows.filter(fits), dressed.filter(fits)
    if not len(rows):
        return numbers
    if "-" in (whole := dressed.str.join().item()) or "–" in whole:
        dressed = dressed.str.replace(_ROUND_SUM, "$1").str.replace(_NIL, "0")
    sizes = dressed.str.strip_chars("-").str.replace_many(UNDRESSED[mark]).cast(pl.Float64, strict=False).abs()
    return numbers.scatter(rows, (-sizes).zip_with(dressed.str.contains(_NEGATIVE), sizes))


def parse_number(text: str, mark: str) -> float | None:
    """Do for one value what `parse_numbers` does for many."""
    if text.isascii() and "_" not in text and (mark == "." or "." not in text):
        try:
            return float(text.replace(mark, "."))
        except ValueError:
            pass
    if text in PADDED_NIL or re.match(_NIL, text := narrow(text)):
        return 0.0
    if not _FITS[mark](text):
        return None
    text = re.sub(_ROUND_SUM, r"\1", text)
    try:
        size = abs(float(text.strip("-").translate(_TRANSLATIONS[mark])))
    except ValueError:  # such as 1e3%
        return None
    return -size if re.search(_NEGATIVE, text) else size


def marks_of(text: str) -> list[str]:
    """List the decimal marks under which text that has a point or a comma is a number."""
    text = narrow(text)
    return [mark for mark, fits in _FITS.items() if fits(text)] if "." in text or "," in text else []


def _bare_numbers(text: pl.Series, mark: str) -> pl.Series:
    """Parse the numbers that have nothing but digits, a sign and a decimal mark, which is quick."""
    if mark == ".":
        return text.cast(pl.Float64, strict=False)
    if not text.head(_PROBE).str.contains(",", literal=True).any():
        return text.cast(pl.Int64, strict=False).cast(pl.Float64)
    numbers = text.str.replace(",", ".", literal=True).cast(pl.Float64, strict=False)
    has_points = "." in text.str.join().item()  # one long search is much quicker than many short ones
    return numbers.set(text.str.contains(".", literal=True), None) if has_points else numbers
