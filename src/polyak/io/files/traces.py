"""Finding a log's rows in a file that does not begin as the log did, from a few numbers that are kept of it.

Each run of ten rows has a checksum, and a longer stretch has the sum of its runs' checksums.
"""

import zlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import polars as pl
from msgspec import Struct

from polyak.engine.jit import inline, kernel

RUN = 10  # with fewer rows, another file may well have the same by chance
_ENDINGS = [1 << power for power in range(11)]  # the numbers of runs, at a log's end, whose sums are kept
_LEAD_IN = _ENDINGS[-1] + RUN  # rows before a batch, which are needed for the sums that end in it
# Rows that take few values recur by chance, so a match is weighed by the bits that it would take to guess it.
_SUSPECT_BITS, _CERTAIN_BITS = 30, 60  # ten distinct rows have 33, and sixteen have 64
_ODD, _HALF = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)


class LogTrace(Struct, frozen=True, forbid_unknown_fields=True):
    first: int  # the checksum of the first run
    total: int
    endings: tuple[int, ...]  # the sums of the last 1, 2, 4 and more runs


class Sighting(NamedTuple):
    """A stretch of rows that are those of a log."""

    start: int
    stop: int
    is_certain: bool = False  # chance cannot explain it, and it is the only one
    is_whole: bool = False  # it has all the log's rows


class Trail:
    """The checksums of a batch's rows, with as many of those before it as a trace needs."""

    def __init__(self, rows: np.ndarray | None = None, before: "Trail | None" = None) -> None:
        self.rows = np.empty(0, np.uint64) if rows is None else rows
        self.start, self._first, total = 0, None, np.zeros(1, np.uint64)
        if before:
            dropped = max(len(before.rows) - _LEAD_IN, 0)
            self.rows = np.concatenate([before.rows[dropped:], self.rows])
            self.start, self._first, total = before.start + dropped, before._first, before._sums[[dropped]]
        self.runs = np.zeros(max(len(self.rows) - RUN + 1, 0), np.uint64)
        _hash_runs(self.rows, self.runs)
        self._sums: np.ndarray = np.concatenate([total, self.runs]).cumsum()
        if self._first is None and len(self.runs):
            self._first = int(self.runs[0])

    def trace(self, rows: int) -> LogTrace | None:
        """Describe the file's first so many rows, of which the last is in this batch."""
        if self._first is None or (end := rows - self.start - RUN + 1) < 1:
            return None
        endings = self._sums[end] - self._sums[[end - count for count in _ENDINGS if count <= end]]
        return LogTrace(self._first, int(self._sums[end]), tuple(endings.tolist()))

    def among(self, runs: list[int]) -> set[int]:
        """Return those of these runs that it has, which rules out most logs at once."""
        own = pl.Series(self.runs)
        return set(own.filter(own.is_in(pl.Series(runs, dtype=pl.UInt64).implode())).unique())

    def sightings(self, trace: LogTrace, rows: int) -> Iterator[Sighting]:
        """Yield the places of the first and the last rows of a log that had so many, unless they may be chance."""
        sums, runs = self._sums, rows - RUN + 1
        for start in np.flatnonzero(self.runs == trace.first)[:1].tolist():
            if self._bits(start, start + RUN) >= _SUSPECT_BITS:
                yield Sighting(self.start + start, self.start + start + RUN)
        ends, matched = np.flatnonzero(self.runs == trace.endings[0]) + 1, 0
        for count, total in (*zip(_ENDINGS, trace.endings, strict=False), (runs, trace.total)):
            within = ends[ends >= count]
            if not len(alike := within[sums[within] - sums[within - count] == total]):
                break
            ends, matched = alike, count
        end = int(ends[-1]) if matched else 0
        start, stop = end - matched, end + RUN - 1
        if matched and (bits := self._bits(start, stop)) >= _SUSPECT_BITS:
            is_certain = bits >= _CERTAIN_BITS and len(ends) == 1
            yield Sighting(self.start + start, self.start + stop, is_certain, matched == runs)

    def _bits(self, start: int, stop: int) -> float:
        counts = np.unique(self.rows[max(start, stop - _LEAD_IN) : stop], return_counts=True)[1]
        return float(counts @ np.log2(counts.sum() / counts))


def row_checksums(frame: pl.DataFrame) -> np.ndarray:
    """They are the same whether or not numbers have been parsed, in any order of columns, and with more empty ones."""
    rows = np.zeros(frame.height, np.uint64)
    for values in frame:
        if values.null_count() == len(values) or values.dtype.is_nested():
            continue
        salt = np.uint64(zlib.crc32(values.name.encode()))
        is_text = isinstance(values.dtype, pl.String | pl.Categorical | pl.Enum)
        plain = values.cast(pl.String).fill_null("") if is_text else values.to_physical()
        numbers = plain.cast(pl.Float64, strict=False).to_numpy(writable=True)
        _add_numbers(numbers, numbers.view(np.uint64), salt, rows)
        if is_text:  # Polars' own hash varies with its version
            content = np.frombuffer(plain.str.join("").item().encode(), np.uint8)
            _add_words(content, plain.str.len_bytes().to_numpy(), numbers, salt, rows)
    return rows


@kernel
def _add_numbers(numbers: np.ndarray, bits: np.ndarray, salt: np.uint64, rows: np.ndarray) -> None:
    for k in range(len(rows)):
        if not np.isnan(numbers[k]):
            rows[k] += _mixed(bits[k] ^ salt)


@kernel
def _add_words(
    content: np.ndarray, lengths: np.ndarray, numbers: np.ndarray, salt: np.uint64, rows: np.ndarray
) -> None:
    start = 0
    for k in range(len(rows)):
        word, stop = salt, start + np.int64(lengths[k])
        if stop > start and np.isnan(numbers[k]):
            for place in range(start, stop):
                word = (word ^ np.uint64(content[place])) * _ODD
            rows[k] += _mixed(word)
        start = int(stop)


@kernel
def _hash_runs(rows: np.ndarray, runs: np.ndarray) -> None:
    for k in range(len(runs)):
        word = rows[k]
        for later in range(1, RUN):
            word = word * _ODD + rows[k + later]
        runs[k] = _mixed(word)


@inline
def _mixed(word: np.uint64) -> np.uint64:
    """Spread each bit over the others, so that unlike words do not have like sums."""
    word = (word ^ (word >> _HALF)) * _ODD
    return (word ^ (word >> _HALF)) * _ODD
