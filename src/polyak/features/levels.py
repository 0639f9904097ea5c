"""The levels of a category: one spelling for each, their order, and a number for each as it is first seen.

Rows only ever meet a hash table. All tidying is done on the distinct values, which are far fewer.
"""

import re
import unicodedata
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from decimal import Decimal
from functools import cached_property, reduce

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.integer_codes import MANY_ROWS, IntegerCodes
from polyak.io.widths import narrow

GAP = ""  # the level of a missing value
NEGATIVE_ZERO = "-0"  # which rounding a small negative number leaves
JOINT = "\x1f"  # stands between the levels of categories that are crossed
_NULL = "\0"  # stands for null where only text will do, since typed data may hold empty text as well
# A level is tidy unless it matches this, which spares nearly all of them the work.
MAYBE_UNTIDY = r"[^ -~]|^ | $|\.0+$|(?i:^(true|false)$)"
_WHOLE = re.compile(r"(-?[0-9]+)\.0+")
_WORD = re.compile(r"\D*[^\W\d_]{3}\D*|no", re.IGNORECASE)
_is_iso = re.compile(r"\d{4}-\d\d-\d\d([T ]\d\d:\d\d(:\d\d(\.\d{1,6}0*)?)?(Z|[+-]\d\d(:?\d\d)?)?)?").fullmatch
# A program gives an exponent a sign, which a code in hexadecimal such as 12e4 lacks.
_SCIENTIFIC = r"^-?[1-9](\.[0-9]{1,17})?[eE][+-][0-9]{1,3}$"
is_scientific = re.compile(_SCIENTIFIC).match
AS_TRUTHS, AS_DIGITS = {"1": "true", "0": "false"}, {"true": "1", "false": "0"}
_NO_VALUES = pl.Series([None], dtype=pl.String)


class Vocabulary:
    """Numbers text values in order of arrival. Null is 0. While all are whole numbers, they are kept as such."""

    def __init__(self) -> None:
        self._values, self._size = _NO_VALUES, 1
        self.integers: IntegerCodes | None = None

    @cached_property
    def _anchor(self) -> pl.Series:
        """Polars forgets the numbering once no series uses it."""
        return pl.Series([_NULL], dtype=pl.Categorical(pl.Categories.random()))

    def code(self, text: pl.Series) -> np.ndarray:
        """Return the code of each value. A categorical series may also bring in values that none of its rows has."""
        may_be_integers = self.integers is not None or (self._size == 1 and len(text) >= MANY_ROWS)
        dtype = text.dtype  # which for an Enum copies and checks all its levels each time
        if may_be_integers and dtype.is_integer() and dtype not in (pl.UInt64, pl.Int128):
            return self._code_integers(text)
        if self.integers is not None:
            known, self.integers = self.values(), None
            self.code(known)
        if isinstance(dtype, pl.Categorical | pl.Enum) and text.count():
            given = text.to_physical().cast(pl.UInt32)
            if (size := int(given.max()) + 1) < len(text):  # type: ignore[arg-type]
                own = np.append(self.code(_numbered(text, size)), np.uint32(0))
                return own.take(given.fill_null(size).to_numpy())
        coded = as_text(text).cast(self._anchor.dtype).to_physical()
        codes = (coded.fill_null(0) if coded.has_nulls() else coded).to_numpy()
        self._size = max(self._size, int(codes.max(initial=0)) + 1)
        return codes

    def values(self) -> pl.Series:
        """Return the text of each code."""
        if len(self._values) < self._size and self.integers is not None:
            self._values = self.keys().cast(pl.String)
        elif len(self._values) < self._size:
            self._values = _numbered(self._anchor, self._size).scatter(0, None)
        return self._values

    def keys(self) -> pl.Series:
        """Return the same in whichever form is quickest to code again."""
        return self.values() if self.integers is None else pl.Series(np.r_[0, self.integers.numbers]).scatter(0, None)

    def _code_integers(self, numbers: pl.Series) -> np.ndarray:
        self.integers = self.integers or IntegerCodes()
        codes = found = self.integers.code(numbers.drop_nulls().to_numpy())
        if numbers.has_nulls():
            codes = np.zeros(len(numbers), np.uint32)
            codes[numbers.is_not_null().to_numpy()] = found
        self._size = self.integers.count + 1
        return codes

    def __reduce__(self) -> tuple[object, ...]:
        return Vocabulary, (), self.keys()

    def __setstate__(self, values: pl.Series) -> None:
        self.code(values)


def _numbered(categorical: pl.Series, size: int) -> pl.Series:
    """Return the text for which a categorical series has the first so many codes."""
    codes = pl.Series(np.arange(size)).cast(categorical.to_physical().dtype)
    return codes.cat.to(categorical.dtype, strict=False).cast(pl.String)


def factorise(text: pl.Series) -> tuple[np.ndarray, pl.Series]:
    """Return codes, and the distinct values that they index."""
    vocabulary = Vocabulary()
    return vocabulary.code(text), vocabulary.values()


def as_text(values: pl.Series) -> pl.Series:
    try:
        return values if values.dtype == pl.String else values.cast(pl.String)
    except pl.exceptions.PolarsError:
        raise InputError(f"column {values.name!r} holds {values.dtype} values that are not text: see `drop`") from None


def joined(parts: Iterable[pl.Series]) -> pl.Series:
    return reduce(lambda left, right: left + JOINT + right, (as_text(part).fill_null(_NULL) for part in parts))


def separated(cells: pl.Series, count: int) -> list[pl.Series]:
    return [part.set(part == _NULL, None) for part in cells.str.splitn(JOINT, count).struct.unnest()]


def tidy(value: str) -> str:
    """Spell a value so that a file's " 7" and "TRUE" equal a frame's 7.0 and True."""
    text = (value.strip() if value.isascii() else unicodedata.normalize("NFC", narrow(value))).replace("\r\n", "\n")
    if "." in text and (whole := _WHOLE.fullmatch(text)):
        return whole[1]
    return text.lower() if text.lower() in ("true", "false") else text


def moment(level: str) -> str | None:
    """Write an ISO date or timestamp in one way, since each type and each program has its own. No zone means UTC."""
    if not _is_iso(level):
        return None
    try:
        time = datetime.fromisoformat(level)
        return (time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)).isoformat()
    except (ValueError, OverflowError):
        return None


def written_out(level: str) -> str:
    """Write a number such as 1e-07 with no exponent, since programs differ in when and how they use one."""
    return format(Decimal(level).normalize(), "f") if is_scientific(level) else level


def _one_per_value(levels: pl.Series, counts: np.ndarray) -> pl.Series:
    """Give the spellings of one moment or number whichever of them most rows have."""
    times = levels.filter(levels.str.slice(13, 1) == ":").to_list()  # only a time has two spellings
    if not (any(map(_is_iso, times)) or levels.str.contains(_SCIENTIFIC).any()):
        return levels
    table = pl.DataFrame({"level": levels, "rows": counts}).group_by("level").sum()
    ranked = table.sort("rows", "level", descending=[True, False])["level"]
    commonest: dict[str, str] = {}
    chosen = {level: commonest.setdefault(moment(level) or written_out(level), level) for level in ranked.to_list()}
    return levels if len(commonest) == len(chosen) else levels.replace(chosen)


def are_one_word(spellings: Collection[str]) -> bool:
    """Say whether levels that differ only in case are accidents of typing, as "male", "Male" and "MALE" are.

    Case may carry meaning in a short code, in one with digits, and among genotypes such as "AaBb" and "AAbb".
    """
    shapes = ("".join("A" if c.isupper() else "a" if c.islower() else " " for c in text) for text in spellings)
    return all(map(_WORD.fullmatch, spellings)) and sum("aA" in shape or "AAa" in shape for shape in shapes) <= 1


def one_spelling(levels: pl.Series, counts: np.ndarray) -> pl.Series:
    """Give the spellings of one word or value whichever of them most rows have. Zero has no sign."""
    levels = _one_per_value(levels.replace(NEGATIVE_ZERO, "0"), counts)
    if levels.is_in(list(AS_DIGITS)).any() and levels.is_in([*AS_DIGITS, *AS_TRUTHS, GAP]).all():
        return levels.replace(AS_TRUTHS)  # one program has written true where another wrote 1
    if len(used := levels.unique()) == used.str.to_lowercase().n_unique():
        return levels
    table = pl.DataFrame({"level": levels, "rows": counts}).group_by("level").sum()
    folded = pl.col("level").str.to_lowercase().alias("folded")
    table = table.filter(folded.is_duplicated()).sort("rows", "level", descending=True)
    twins = table.group_by(folded).agg("level")["level"].to_list()
    return levels.replace({level: group[0] for group in filter(are_one_word, twins) for level in group})


def in_order(levels: pl.Series) -> pl.Series:
    """Sort distinct levels by value if all are numbers, and otherwise alphabetically."""
    levels = levels.sort()
    numbers = levels.cast(pl.Float64, strict=False)
    return levels if numbers.has_nulls() else levels.gather(np.argsort(numbers.to_numpy(), kind="stable"))
