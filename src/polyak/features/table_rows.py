"""From a table's numbers, levels and words to its encoded rows, in the cheapest storage that can hold them."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
import polars as pl

from polyak.engine.rows import Coded, Dense, Rows, Sparse, frozen
from polyak.features.encoding import TableEncoding
from polyak.features.integer_codes import write_shifted
from polyak.features.terms import UNSEEN
from polyak.features.text.term import side_by_side
from polyak.features.text.tokens import Bags

_BAND = 3000  # rows that stay in cache while their columns are read in turn; a power of two would collide there
_BAND_VALUES, _LEAST_BAND = 100_000, 4096  # the same for the slots that they write, unless Python would then cost more
_CODED_BAND = 20_000  # and for codes, whose compiled loop is dearer to call


def number_matrix(columns: Sequence[pl.Series], size: int) -> np.ndarray:
    """Put float64 columns side by side in C order, with NaN for gaps."""
    matrix, vectors = np.empty((size, len(columns))), [values.to_numpy() for values in columns]
    for start in range(0, size if vectors else 0, _BAND):
        matrix[start : start + _BAND] = np.array([vector[start : start + _BAND] for vector in vectors]).T
    return frozen(matrix)


def encoded_rows(
    encoding: TableEncoding,
    numbers: np.ndarray,
    positions: Sequence[np.ndarray],
    bags: Sequence[Bags] = (),
    *,
    complete: bool,
) -> Rows:
    """Make rows from the encoding's numbers, `complete` if free of NaN, and a position in each of its factors."""
    if encoding.texts:
        others = encoding.without_text
        words = (term.rows(own) for term, own in zip(encoding.texts, bags, strict=True))
        return side_by_side([compressed(others, *entries(others, numbers, positions)), *words])
    if encoding.singles == len(encoding.terms):
        return Dense(frozen(_dense(encoding, numbers, complete)))
    is_coded = encoding.singles + len(encoding.categories) == len(encoding.terms)
    if not is_coded or any(position.min() == UNSEEN for position in positions):
        return compressed(encoding, *entries(encoding, numbers, positions))
    codes = np.empty((len(numbers), len(positions)), np.int32)
    for band in (slice(start, start + _CODED_BAND) for start in range(0, len(numbers), _CODED_BAND)):
        for k, category in enumerate(encoding.categories):
            write_shifted(positions[k][band], category.start, codes[band], k)
    return Coded(frozen(_dense(encoding, numbers, complete)), frozen(codes.view(np.uint32)), encoding.width)


def entries(
    encoding: TableEncoding, numbers: np.ndarray, positions: Sequence[np.ndarray]
) -> tuple[np.ndarray, np.ndarray]:
    """Return the column, or `UNSEEN`, and the value in each slot of each row."""
    slots = list(accumulate((term.slots for term in encoding.terms), initial=0))
    columns, values = np.empty((len(numbers), slots[-1]), np.int32), np.empty((len(numbers), slots[-1]))
    firsts = np.repeat(encoding.starts[:-1], np.diff(slots))
    length = max(_LEAST_BAND, _BAND_VALUES // max(slots[-1], 1))
    for band in (slice(start, start + length) for start in range(0, len(numbers), length)):
        by_name, remaining = _by_name(encoding, numbers[band]), (position[band] for position in positions)
        columns[band], values[band, : encoding.singles] = firsts, _dense(encoding, numbers[band], False)
        for k, term in enumerate(encoding.terms[encoding.singles :], encoding.singles):
            own = band, slice(slots[k], slots[k + 1])
            term.write(by_name, [next(remaining) for _ in term.factors], columns[own], values[own])
    return columns, values


def compressed(encoding: TableEncoding, columns: np.ndarray, values: np.ndarray) -> Sparse:
    """This is the only storage in which a row can lack a level, or hold something other than 1 in it."""
    counts = np.full(len(columns), columns.shape[1])
    if columns.min(initial=0) == UNSEEN:
        stored = columns != UNSEEN
        counts, columns, values = stored.sum(axis=1), columns[stored], values[stored]
    starts = frozen(np.r_[0, np.cumsum(counts)], np.uint64)
    return Sparse(frozen(values.ravel()), frozen(columns.ravel(), np.int32).view(np.uint32), starts, encoding.width)


def _dense(encoding: TableEncoding, numbers: np.ndarray, complete: bool) -> np.ndarray:
    """Evaluate the terms that have one column each."""
    count, terms = numbers.shape[1] - len(encoding.hidden), encoding.terms[: encoding.singles]
    if complete and len(terms) == count == numbers.shape[1]:
        return numbers
    dense, fills = np.empty((len(numbers), len(terms))), np.array([term.fill for term in encoding.numbers[:count]])
    for start in range(0, len(numbers), _BAND):
        band, out = numbers[start : start + _BAND], dense[start : start + _BAND]
        out[:, :count], by_name = band[:, :count], _by_name(encoding, band)
        np.copyto(out[:, :count], fills, where=np.isnan(band[:, :count]))
        for j, term in enumerate(terms[count:], count):
            out[:, j] = term.values(by_name)
    return dense


def _by_name(encoding: TableEncoding, numbers: np.ndarray) -> dict[str, np.ndarray]:
    return {term.column: values for term, values in zip(encoding.numbers, numbers.T, strict=True)}
