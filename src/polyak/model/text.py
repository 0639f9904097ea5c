"""Numbers and names as people read them. Text that came from the data is never more than text."""

import math
import unicodedata
from collections.abc import Iterable, Sequence

_MOST_DECIMALS, _MOST_DIGITS = 7, 9  # after and before the point; beyond these an exponent is easier to read


def printable(text: str) -> str:
    """Spell out escape codes, line breaks and the like."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def cells(text: str) -> int:
    """Measure the width of the text in a terminal."""
    if text.isascii():
        return len(text)
    return sum(0 if unicodedata.combining(c) else 1 + (unicodedata.east_asian_width(c) in "WF") for c in text)


def listing(names: Sequence[str], most: int = 6) -> str:
    return ", ".join(map(printable, names[:most])) + (f" and {len(names) - most:,} more" if len(names) > most else "")


def distinct_names(names: Iterable[str], taken: Sequence[str]) -> list[str]:
    """Add primes to a name from the data that clashes with one of ours, or with an earlier one."""
    seen, found = set(taken), []
    for name in names:
        while name in seen:
            name += "'"
        seen.add(name)
        found.append(name)
    return found


def number_text(value: float, error: float = math.nan) -> str:
    """Write a number down to the third digit of its error, or to five digits of its own if it has none."""
    if not math.isfinite(value):
        return ""
    if value == 0 and not error > 0:
        return "0"
    size = _exponent(value) if value else _exponent(error)
    last = max(_exponent(error) - 2, size - 9) if 0 < error < math.inf else size - 4
    if last < -_MOST_DECIMALS or max(size, last) >= _MOST_DIGITS:
        return f"{value:.{max(size - last, 1)}e}"
    return f"{value:.{max(-last, 0)}f}"


def total_text(total: float) -> str:
    """Write a sum over the rows, such as a deviance, whose differences matter down to about a tenth."""
    return "" if math.isnan(total) else f"{total:,.1f}" if 1e4 <= abs(total) < 1e12 else f"{total:.6g}"


def p_text(p: float, equals: str = "") -> str:
    if math.isnan(p):
        return ""
    return "<1e-16" if p < 1e-16 else equals + (f"{p:.3f}" if p >= 0.001 else f"{p:.0e}")


def _exponent(value: float) -> int:
    return math.floor(math.log10(abs(value)))
