"""What is remembered of one column as its batches go by. Tallies of separate parts of a table can be merged."""

import math
import zlib

import numpy as np
import polars as pl

from polyak.errors import InputError
from polyak.features.columns import Column, Schema, refuse_infinite
from polyak.features.factors import Hashed, OneHot
from polyak.features.hashing import DistinctCount
from polyak.features.identifiers import is_identifier
from polyak.features.integer_codes import with_counted
from polyak.features.levels import GAP, Vocabulary, factorise
from polyak.features.terms import UNSEEN, Factor
from polyak.features.text.prose import Sentences
from polyak.io.batch import Batch

MOST_LEVELS = 1_000_000
_ENOUGH_IDENTIFIERS = 250_000  # from so many on, their values are not kept, so that they do not fill the memory


class NumberTally:
    def __init__(self, is_suspect: bool) -> None:
        self.present = 0
        self.weight = self.total = 0.0
        self.least, self.most = math.inf, -math.inf
        # Kept only while the column could be a row number: a measurement is often distinct in every row too.
        self.distinct = DistinctCount() if is_suspect else None

    def add(self, numbers: pl.Series, weights: np.ndarray, batch: Batch) -> None:
        values = numbers.to_numpy()
        least, most = values.min(), values.max()
        if not (math.isfinite(least) and math.isfinite(most)):
            known = ~np.isnan(values)
            values, weights = values[known], weights[known] if len(weights) else weights
            least, most = values.min(initial=math.inf), values.max(initial=-math.inf)
            if least == -math.inf or most == math.inf:
                refuse_infinite(numbers, batch)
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
        self.unkept_sentences = Sentences()
        self._placed: tuple[list[str], np.ndarray] | None = None

    def add(self, keys: pl.Series, schema: Schema) -> np.ndarray | None:
        """Return the code of each row, unless the keys have been abandoned."""
        on_trial = self.may_identify and not self.present and keys.dtype.is_integer()  # quick to count, slow to keep
        self.present += keys.count()
        if self.is_abandoned or on_trial:
            self._pass_over(keys)
            self.is_abandoned = self.is_abandoned or is_identifier(self.unkept.count(), self.present)
        if self.is_abandoned:
            return None
        if isinstance(self.term, Hashed):
            positions, distinct = factorise(keys)
            self._pass_over(distinct, np.bincount(positions, minlength=len(distinct)))
            codes = self.vocabulary.code(self.term.spell(distinct, schema))[positions]
        else:
            codes = self.vocabulary.code(keys)
        self.counts = with_counted(self.counts, codes)
        self._limit()
        return codes

    def merge(self, other: "LevelTally") -> None:
        codes = self.vocabulary.code(other.vocabulary.keys()[: len(other.counts)])
        self.counts = np.pad(self.counts, (0, max(0, int(codes.max()) + 1 - len(self.counts))))
        np.add.at(self.counts, codes, other.counts)
        self.present += other.present
        self.is_abandoned |= other.is_abandoned
        self.unkept.merge(other.unkept.smallest)
        self.unkept_sentences += other.unkept_sentences
        self._limit()

    def finish(self, rows: int) -> None:
        """Make it a tally of all the rows. Those that came before the column had any value are gaps."""
        if self.is_abandoned:
            problem = f"column {':'.join(self.term.columns)!r} has more than {MOST_LEVELS:,} levels, which is the limit"
            raise InputError(f"{problem}: set `hash_bits`, or list it under `drop`")
        self.counts[0] += rows - self.counts.sum()

    def keys(self) -> pl.Series:
        """Return the key of each code, or its bucket."""
        return self.vocabulary.values()[: len(self.counts)]

    def has_integers(self, column: Column) -> bool:
        """Say whether the keys are whole numbers that need no spelling."""
        return self.vocabulary.integers is not None and not column.na_values and isinstance(self.term, OneHot)

    def integer_levels(self) -> list[str]:
        """List such keys as levels, in order. Their positions are then known without looking up any text."""
        codes = self.vocabulary.integers
        assert codes is not None
        numbers, has_gaps = np.sort(codes.numbers), bool(self.counts[0])
        positions = np.full(len(numbers) + 1, len(numbers) if has_gaps else UNSEEN, np.int32)
        positions[codes.code(numbers)] = np.arange(len(numbers))
        levels = pl.Series(numbers).cast(pl.String).to_list()
        levels += [GAP] * has_gaps
        self._placed = levels, positions
        return levels

    def distinct(self) -> int:
        """Count the keys. Beyond 65,536, the count is an estimate if they were hashed or abandoned."""
        is_kept = not (self.is_abandoned or isinstance(self.term, Hashed))
        return int(np.count_nonzero(self.counts[1:])) if is_kept else self.unkept.count()

    def count_values(self, column: Column) -> tuple[int, int]:
        """Count the distinct values and the rows that have one, leaving out gaps however they are spelt."""
        if self.is_abandoned or self.has_integers(column):
            return self.distinct(), self.present
        is_hashed = isinstance(self.term, Hashed)
        counts = self.counts[
            ((self.keys() if is_hashed else column.levels(self.keys())).fill_null(GAP) != GAP).to_numpy()
        ]
        return self.distinct() if is_hashed else int(np.count_nonzero(counts)), int(counts.sum())

    @property
    def gave_up_early(self) -> bool:
        """This is true if the keys were abandoned as identifiers, though they would have fitted in memory."""
        fits = isinstance(self.term, Hashed) or self.distinct() <= MOST_LEVELS
        return self.is_abandoned and self.may_identify and fits

    def levels(self, term: Factor, schema: Schema) -> pl.Series:
        """Spell the key of each code as a level of the finished term."""
        return self.keys().fill_null(GAP) if isinstance(term, Hashed) else term.spell(self.keys(), schema)

    def positions(self, term: Factor, schema: Schema) -> np.ndarray:
        if self._placed and term.levels is self._placed[0] and len(self.counts) == len(self._placed[1]):
            return self._placed[1]
        is_hashed = isinstance(term, Hashed)
        return term.positions(self.levels(term, schema).to_list()) if is_hashed else term.locate(self.keys(), schema)

    def sentences(self) -> Sentences:
        kept = Sentences() if isinstance(self.term, Hashed) else Sentences.among(self.keys(), self.counts)
        return kept + self.unkept_sentences

    def abandon(self) -> None:
        if not isinstance(self.term, Hashed):
            self._pass_over(self.keys(), self.counts)
        self.vocabulary, self.counts, self.is_abandoned = Vocabulary(), np.zeros(1, np.int64), True

    def _limit(self) -> None:
        distinct, is_hashed = self.distinct(), isinstance(self.term, Hashed)
        identifies = self.may_identify and distinct >= _ENOUGH_IDENTIFIERS and is_identifier(distinct, self.present)
        if self.is_abandoned or identifies or (distinct > MOST_LEVELS and not is_hashed):
            self.abandon()

    def _pass_over(self, keys: pl.Series, counts: np.ndarray | None = None) -> None:
        """Count keys that will not be kept. Each stands for one row, or for its count of them."""
        self.unkept.add(keys if counts is None else keys.filter(counts > 0))
        if self.may_identify:
            self.unkept_sentences += Sentences.among(keys, counts)
