"""What is remembered of one column as its batches go by. Tallies of separate parts of a table can be merged."""

import math
import re

import numpy as np
import polars as pl

from polyak.features.columns import refuse_infinite
from polyak.features.hashing import DistinctCount, buckets, hash_text, scramble
from polyak.features.levels import GAP, Vocabulary, factorise, one_spelling, tidy
from polyak.io.batch import Batch

# Names such as id, user_id, PassengerId and IDpol, and those that writers give to an unnamed index.
_IDENTIFIER_NAME = re.compile(
    r"(?i:^(index|idx|row|row_?(id|names?|num|number)|unnamed: 0|column_1|__index_level_0__|)$|(^|[\W_])id($|[\W_]))"
    r"|[a-z]I[dD]$|^ID[a-z]"
)


class NumberTally:
    def __init__(self, name: str) -> None:
        self.present = 0
        self.weight = self.total = 0.0
        self.least, self.most = math.inf, -math.inf
        # Kept only while the column could be a row number: a measurement is often distinct in every row too.
        self._distinct = DistinctCount() if _IDENTIFIER_NAME.search(name) else None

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
        if self._distinct is not None and (values == np.rint(values)).all():
            self._distinct.add(scramble(values.view(np.uint64)))
        else:
            self._distinct = None

    def merge(self, other: "NumberTally") -> None:
        self.present += other.present
        self.weight += other.weight
        self.total += other.total
        self.least, self.most = min(self.least, other.least), max(self.most, other.most)
        if self._distinct is not None and other._distinct is not None:
            self._distinct.add(other._distinct.smallest)
        else:
            self._distinct = None

    def mean(self) -> float:
        """Rounded at a billionth of the range, so that the order of summation leaves no trace."""
        if self.least == self.most:
            return self.least
        return round(self.total / self.weight, 9 - math.floor(math.log10(self.most - self.least)))

    def distinct(self) -> int:
        """How many distinct values, if they are whole numbers under an identifier's name; otherwise 0."""
        return 0 if self._distinct is None else self._distinct.count()


class LevelTally:
    """Counts the rows of each level, under codes that stand until the levels are all known and can be sorted."""

    def __init__(self, hash_bits: int | None = None, *, pairs: bool = False) -> None:
        self.hash_bits, self.pairs = hash_bits, pairs
        self.vocabulary = Vocabulary()
        self.counts = np.zeros(1, np.int64)
        self.unhashed = DistinctCount()

    def add(self, text: pl.Series) -> np.ndarray:
        """The code of each row."""
        if self.hash_bits is None:
            codes = self.vocabulary.code(text)
        else:
            positions, distinct = factorise(text)
            levels = tidy(distinct, pairs=self.pairs).scatter(0, GAP)
            hashes = hash_text(levels)
            is_used = np.bincount(positions, minlength=len(levels)) > 0
            self.unhashed.add(hashes[is_used & (levels != GAP).to_numpy()])
            codes = self.vocabulary.code(buckets(levels, hashes, self.hash_bits))[positions]
        counts = np.bincount(codes, minlength=len(self.counts))
        counts[: len(self.counts)] += self.counts
        self.counts = counts
        return codes

    def merge(self, other: "LevelTally") -> None:
        codes = self.vocabulary.code(other.vocabulary.values()[: len(other.counts)])
        self.counts = np.pad(self.counts, (0, max(0, int(codes.max()) + 1 - len(self.counts))))
        np.add.at(self.counts, codes, other.counts)
        self.unhashed.add(other.unhashed.smallest)

    def levels(self) -> pl.Series:
        """The level of each code. Several codes may spell the same one."""
        values = self.vocabulary.values()[: len(self.counts)]
        if self.hash_bits is not None:
            return values
        return one_spelling(tidy(values, pairs=self.pairs), self.counts, pairs=self.pairs)
