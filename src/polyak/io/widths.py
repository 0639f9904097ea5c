"""Full-width characters and special spaces, which read as the plain ones."""

import re
import unicodedata

import polars as pl

_OTHER_WIDTHS = "[\u00a0\u2000-\u200a\u202f\u3000\uff01-\uff5e]"  # special spaces and full-width characters
_is_wide = re.compile(_OTHER_WIDTHS).search


def narrowed(text: pl.Series) -> pl.Series:
    """Make full-width characters and special spaces plain, and strip outer spaces."""
    if (wide := text.str.contains(_OTHER_WIDTHS)).any():  # not for all, as it would also turn m² into m2
        text = text.str.normalize("NFKC").zip_with(wide, text)
    return text.str.strip_chars()


def narrow(value: str) -> str:
    """Do for one value what `narrowed` does for many."""
    return (value if value.isascii() or not _is_wide(value) else unicodedata.normalize("NFKC", value)).strip()
