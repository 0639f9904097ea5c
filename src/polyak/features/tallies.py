"""What is remembered of one column as its batches go by. Tallies of separate parts of a table can be merged."""

import math
import zlib

import numpy as np
import polars as pl

from polyak.features.columns import Column, Schema, refuse_infinite
from polyak.features.hashing import DistinctCount
from polyak.features.levels import GAP, Vocabulary, factorise
from polyak.features.terms import Factor, Hashed
from polyak.io.batch import Batch

MOST_LEVELS = 1_000_000
# An identifier has nine distinct values in ten rows. Fewer rows than the first bound cannot show that, and at the
# second its values are no longer kept, so that they do not fill the memory.
_FEWEST_IDENTIFIERS, _ENOUGH_IDENTIFIERS, _IDENTIFIER_SHARE = 20, 250_000, 0.9


def is_identifier(distinct: int, present: int, fewest: int = _FEWEST_IDENTIFIERS) -> bool:
    return distinct >= max(fewest, _IDENTIFIER_SHARE * present)


class NumberTally:
    def __init__(self, may_count_rows: bool = False) -> None:
        self.present = 0
        self.weight = self.total = 0.0
        self.least, self.most = math.inf, -math.inf
        # Kept only while the column could be a row number: a measurement is often distinct in every row too.
        self.distinct = DistinctCount() if may_count_rows else None

    def add(self, numbers: pl.Series, weights: np.ndarray, batch: Batch) -> None:
        values = numbers.to_numpy()
        least, most = values.min(), values.max()
        if not (np.isfinite(least) and np.isfinite(most)):
            refuse_infinite(numbers, batch)
            known = ~np.isnan(values)
            values, weights = values[known], weights[known] if len(weights) else weights
            least, most = values.min(initial=math.inf), values.max(initial=-math.inf)
        self.present += len(values)
        self.weight += float(weights.sum()) if len(weights) else len(values)
        self.total += float((values * weights if len(weights) else values).sum())
        self.least, self.most = min(self.least, float(least)), max(self.most, float(most))
        if self.distinct is not None and (values == np.rint(values)).all():
            self.distinct.add(pl.Series(values), seed=zlib.crc32(ascii(batch.origin).encode()))  # files count afresh
        else:
            self.distinct = None

    def merge(self, other: "NumberTally") -> None:
        self.present += other.present
        self.weight += other.weight
        self.total += other.total
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        if self.distinct is not None and other.distinct is not None:
            self.distinct.merge(other.distinct.smallest)
        else:
            self.distinct = None

    def mean(self) -> float:
        """It is rounded at a billionth of the range, so that the order of summation leaves no trace."""
        if self.least == self.most:
            return self.least
        return round(self.total / self.weight, 9 - math.floor(math.log10(self.most - self.least)))


class LevelTally:
    """Counts the rows of each key of a term, under codes that stand until its levels are all known.

    The keys of a hashed term become buckets at once. Keys that are too many to keep are abandoned, and only counted.
    """

    def __init__(self, term: Factor, may_identify: bool = False) -> None:
        self.term, self.may_identify = term, may_identify
        self.vocabulary = Vocabulary()
        self.counts = np.zeros(1, np.int64)
        self.present = 0
        self.is_abandoned = False
        self.unkept = DistinctCount()  # the keys that are not in the vocabulary

    def add(self, keys: pl.Series, schema: Schema) -> np.ndarray | None:
        """Return the code of each row, unless the keys have been abandoned."""
        on_trial = self.may_identify and not self.present and keys.dtype.is_integer()  # quick to count, slow to keep
        self.present += keys.count()
        if self.is_abandoned or on_trial:
            self.unkept.add(keys)
            self.is_abandoned = self.is_abandoned or is_identifier(self.unkept.count(), self.present)
        if self.is_abandoned:
            return None
        if isinstance(self.term, Hashed):
            positions, distinct = factorise(keys)
            self.unkept.add(distinct.filter(np.bincount(positions, minlength=len(distinct)) > 0))
            codes = self.vocabulary.code(self.term.spell(distinct, schema))[positions]
        else:
            codes = self.vocabulary.code(keys)
        counts = np.bincount(codes, minlength=len(self.counts))
        counts[: len(self.counts)] += self.counts
        self.counts = counts
        self._limit()
        return codes

    def merge(self, other: "LevelTally") -> None:
        codes = self.vocabulary.code(other.keys())
        self.counts = np.pad(self.counts, (0, max(0, int(codes.max()) + 1 - len(self.counts))))
        np.add.at(self.counts, codes, other.counts)
        self.present += other.present
        self.is_abandoned |= other.is_abandoned
        self.unkept.merge(other.unkept.smallest)
        self._limit()

    def keys(self) -> pl.Series:
        """Return the key of each code, or its bucket."""
        return self.vocabulary.values()[: len(self.counts)]

    def distinct(self) -> int:
        """Count the keys. Beyond 65,536, the count is an estimate if they were hashed or abandoned."""
        is_kept = not (self.is_abandoned or isinstance(self.term, Hashed))
        return int(np.count_nonzero(self.counts[1:])) if is_kept else self.unkept.count()

    def identifies(self, column: Column, is_named: bool) -> bool:
        """Say whether nearly every value is distinct. Under the name of an identifier, a few are enough to show it."""
        distinct, present = self.distinct(), self.present
        fewest = 2 if is_named else _FEWEST_IDENTIFIERS
        if fewest <= distinct < present and len(common := np.flatnonzero(self.counts[1:] > 1) + 1):
            keys = self.keys().gather(common)  # a word for gaps may be among these, and is no value
            gaps = (keys if isinstance(self.term, Hashed) else column.levels(keys)) == GAP
            present = min(present, int(self.counts[1:].sum() - self.counts[common[gaps.to_numpy()]].sum()))
        return is_identifier(distinct, present, fewest)

    def positions(self, term: Factor, schema: Schema) -> np.ndarray:
        """Find each code's position among the levels of the finished term."""
        levels = self.keys().fill_null(GAP) if isinstance(term, Hashed) else term.spell(self.keys(), schema)
        return term.positions(levels.to_list())

    def _limit(self) -> None:
        distinct, is_hashed = self.distinct(), isinstance(self.term, Hashed)
        identifies = self.may_identify and is_identifier(distinct, self.present, _ENOUGH_IDENTIFIERS)
        if self.is_abandoned or identifies or (distinct > MOST_LEVELS and not is_hashed):
            if not is_hashed:
                self.unkept.add(self.keys().filter(self.counts > 0))
            self.vocabulary, self.counts, self.is_abandoned = Vocabulary(), np.zeros(1, np.int64), True
