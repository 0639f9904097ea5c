"""The commonest model and row, plain numbers and categories with nothing amiss, in the fewest steps of Python."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from polyak.features.columns import key_of
from polyak.features.encoding import TableEncoding
from polyak.features.factors import OneHot
from polyak.features.one_row import MOST_SPELLINGS, RowEncoder
from polyak.features.terms import GapFlag, Number


def plain_sum(
    encoding: TableEncoding, encoder: RowEncoder, theta: np.ndarray, gap_columns: frozenset[int]
) -> Callable[[dict[str, Any]], float | None] | None:
    """Return a function for a row's margin, if the model is so plain. It gives None for a row that is not."""
    if (
        encoding.derived
        or encoding.hidden
        or not all(isinstance(term, Number | GapFlag | OneHot) for term in encoding.terms)
    ):
        return None
    intercept, coefficients = float(theta[0]), theta[1:]

    def share(k: int, term: OneHot, value: Any) -> float | None:
        place = encoder.place(k, term, {term.column: key_of(value, term.column)})
        if place is None:
            return 0.0
        return None if (column := encoding.starts[k] + place) in gap_columns else coefficients.item(column)

    numbers, categories = [], []
    for k, term in enumerate(encoding.terms):
        if isinstance(term, Number):
            numbers.append((term.column, *encoder.plain_ranges[term.column], coefficients.item(k)))
        elif isinstance(term, OneHot):
            categories.append((term.column, _Shares(partial(share, k, term), term.width + MOST_SPELLINGS)))

    def margin(row: dict[str, Any]) -> float | None:
        z = intercept
        try:
            for name, lower, upper, slope in numbers:
                if not lower < (x := row[name]) < upper:
                    return None
                z += slope * x
            for name, shares in categories:
                z += shares[row[name]]
        except (KeyError, TypeError, ValueError, ArithmeticError):  # a key is absent, or a value is no plain number
            return None
        return z if type(z) is float else None  # NumPy's float32 would have lost digits

    return margin


class _Shares(dict[Any, Any]):
    """What each raw value of a category adds to the margin, worked out when it is first met."""

    def __init__(self, share: Callable[[Any], float | None], room: int) -> None:
        self._share, self._room = share, room

    def __missing__(self, value: Any) -> float | None:
        share = self._share(value)
        # A dict takes True for 1, though they are different levels.
        if len(self) < self._room and (value is None or type(value) is str or (type(value) is int and value > 1)):
            self[value] = share
        return share
