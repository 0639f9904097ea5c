"""The levels of a category: one spelling for each, their order, and a number for each as it is first seen.

Rows only ever meet a hash table. All tidying is done on the distinct values, which are far fewer.
"""

import numpy as np
import polars as pl

from polyak.errors import InputError

MISSING = frozenset({"", "?", "na", "n/a", "n.a.", "nan", "nat", "null", "#n/a", "<na>", "\\n"})
GAP = ""  # the level of a missing value
JOINT = "\x1f"  # stands between the halves of a pair of levels
_OTHER_WIDTHS = "[\u00a0\u2000-\u200a\u202f\u3000\uff01-\uff5e]"  # special spaces and full-width letters


class Vocabulary:
    """Numbers text values in order of arrival. A gap is 0."""

    def __init__(self) -> None:
        self._categories = pl.Categories.random()
        # Polars forgets the numbering once no series uses it.
        self._anchor = pl.Series([GAP], dtype=pl.Categorical(self._categories))

    def code(self, text: pl.Series) -> np.ndarray:
        """The code of each value. A categorical series may also bring in values that none of its rows has."""
        if isinstance(text.dtype, pl.Categorical) and not text.dtype.categories.is_global():
            distinct = text.dtype.categories.to_series()
            if len(distinct) < len(text):
                own = np.append(self.code(distinct), np.uint32(0))
                return own.take(text.to_physical().fill_null(len(distinct)).to_numpy())
        codes = as_text(text).cast(self._anchor.dtype).to_physical()
        return (codes.fill_null(0) if codes.has_nulls() else codes).to_numpy()

    def values(self) -> pl.Series:
        """The text of each code."""
        return self._categories.to_series().fill_null(GAP)

    def __reduce__(self) -> tuple[object, ...]:
        return Vocabulary, (), self.values()

    def __setstate__(self, values: pl.Series) -> None:
        self.code(values)


def factorise(text: pl.Series) -> tuple[np.ndarray, pl.Series]:
    """Codes, and the distinct values that they index."""
    vocabulary = Vocabulary()
    return vocabulary.code(text), vocabulary.values()


def as_text(values: pl.Series) -> pl.Series:
    try:
        return values if values.dtype == pl.String else values.cast(pl.String)
    except pl.exceptions.PolarsError:
        raise InputError(f"column {values.name!r} holds {values.dtype} values that are not text: see `drop`") from None


def paired(left: pl.Series, right: pl.Series) -> pl.Series:
    return as_text(left).fill_null(GAP) + JOINT + as_text(right).fill_null(GAP)


def halves(pairs: pl.Series) -> list[pl.Series]:
    return [half.fill_null(GAP) for half in pairs.str.splitn(JOINT, 2).struct.unnest()]


def tidy(values: pl.Series, *, pairs: bool = False) -> pl.Series:
    """The level that each value spells. A file's " 7", "TRUE" and "NA" equal a frame's 7.0, True and null."""
    if pairs:
        return paired(*map(tidy, halves(values)))
    text = values.str.normalize("NFC")
    if (wide := text.str.contains(_OTHER_WIDTHS)).any():  # not for all, as it would also turn m² into m2
        text = text.str.normalize("NFKC").zip_with(wide, text)
    text = text.str.strip_chars().str.replace(r"^(-?[0-9]+)\.0+$", "$1")
    text = text.str.replace_all("\r\n", "\n", literal=True)
    lower = text.str.to_lowercase()
    return lower.zip_with(lower.is_in(["true", "false"]), text).set(lower.is_in(list(MISSING)), GAP)


def is_word(levels: pl.Series) -> pl.Series:
    """Where letter case can be taken for an accident. In a short code, or one with digits, it may carry meaning."""
    return levels.str.contains(r"\pL{3}|^(?i:no)$") & ~levels.str.contains(r"\d")


def one_spelling(levels: pl.Series, counts: np.ndarray, *, pairs: bool = False) -> pl.Series:
    """Give "male", "Male" and "MALE" whichever spelling most rows have. Genotypes such as "AaBb" stay apart."""
    if pairs:
        return paired(*(one_spelling(half, counts) for half in halves(levels)))
    words = is_word(levels) & pl.Series(counts > 0)
    if len(spellings := levels.filter(words).unique()) == spellings.str.to_lowercase().n_unique():
        return levels
    level, folded = pl.col("level"), pl.col("level").str.to_lowercase()
    mixed = level.str.contains(r"\p{Ll}\p{Lu}|\p{Lu}\p{Lu}\p{Ll}")
    table = pl.DataFrame({"level": levels, "rows": counts}).filter(words).group_by("level").sum()
    table = table.filter(mixed.sum().over(folded) <= 1).sort("rows", "level", descending=True)
    return levels.replace(table["level"], table.select(level.first().over(folded)).to_series())


def in_order(levels: pl.Series) -> list[str]:
    """The distinct levels: by value if all are numbers, else alphabetically; a gap comes last."""
    distinct = levels.unique().sort()
    real = distinct.filter(distinct != GAP)
    numbers = real.cast(pl.Float64, strict=False)
    if not numbers.has_nulls():
        real = real.gather(np.argsort(numbers.to_numpy(), kind="stable"))
    return real.to_list() + [GAP] * (len(distinct) - len(real))
